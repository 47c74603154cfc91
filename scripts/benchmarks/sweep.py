"""Builds each architecture for TensorRT-RTX with no config, and prints the results as Markdown tables."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
import transformers
from architectures import ARCHITECTURES, KINDS, Architecture, save_tiny

_MOST_SECONDS = 400

#: By the name of a class: its `result`, and as `detail` its ranges or the cause.
Results = dict[str, dict[str, str]]


def build(architecture: Architecture, most_bytes: float) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+b", buffering=0) as log:
        model = Path(scratch, "model")
        out = Path(scratch, "out")
        try:
            save_tiny(architecture, model)
        except Exception as error:  # noqa: BLE001 (transformers refuses a config with errors of any type)
            return {"result": "no checkpoint", "detail": str(error)}
        command = ["timeout", _MOST_SECONDS, sys.executable, "-m", "pipeline", "build", "--backend", "tensorrt-rtx"]
        command += ["--model", model, "-o", out, "--cache-dir", Path(scratch, "cache"), *architecture.flags]
        try:
            measure.peak_bytes(command, log, most_bytes, pause=1)
        except subprocess.CalledProcessError as error:
            log.seek(0)
            _, found, message = log.read().decode(errors="replace").rpartition("\nerror: ")
            if found:
                return {"result": "refused", "detail": message}
            return {"result": "stopped", "detail": f"status {error.returncode}"}
        ranges = json.loads((out / "engines/export_metadata.json").read_text())["axis_ranges"]
        return {"result": "built", "detail": ", ".join(f"{axis} {low}..{high}" for axis, (low, high) in ranges.items())}


def tables(results: Results) -> str:
    lines = [f"{sum(row['result'] == 'built' for row in results.values())} of {len(results)} build."]
    for kind in KINDS:
        names = [architecture.name for architecture in ARCHITECTURES if architecture.kind == kind]
        rows = []
        for name in filter(results.__contains__, names):
            detail = re.sub(r"[|`<>]", " ", results[name]["detail"].partition("\n")[0])
            rows.append(f"| {name} | {results[name]['result']} | {detail} |")
        if rows:
            lines += ["", f"## {kind}", "", "| Class | Result | Ranges, or the cause |", "|---|---|---|", *rows]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file; a later run goes on from what it holds")
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", help="build these, also if they were built before")
    parser.add_argument("--kind", choices=KINDS, help="build only architectures of this kind")
    parser.add_argument("--batch", type=int, metavar="N", help="stop after this many; run again for the next")
    parser.add_argument("--memory", type=float, default=6, metavar="GIB", help="stop a build above this (default: 6)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {architecture.model_type for architecture in ARCHITECTURES}:
        parser.error(f"scripts/benchmarks/architectures.py does not list {', '.join(sorted(unknown))}")
    transformers.utils.logging.disable_progress_bar()
    results: Results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    wanted = [architecture for architecture in ARCHITECTURES if arguments.kind in (None, architecture.kind)]
    if arguments.names:
        wanted = [architecture for architecture in wanted if architecture.model_type in arguments.names]
    else:
        wanted = [architecture for architecture in wanted if architecture.name not in results]
    for architecture in wanted[: arguments.batch]:
        results[architecture.name] = build(architecture, arguments.memory * 2**30)
        arguments.results.write_text(json.dumps(results, indent=1))
        print(architecture.name, *results[architecture.name].values(), file=sys.stderr)
    print(tables(results))


if __name__ == "__main__":
    main()
