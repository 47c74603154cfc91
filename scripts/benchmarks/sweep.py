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
from architectures import KINDS, save_tiny

_MOST_BYTES = 6 << 30
_MOST_SECONDS = 400


def build(model_type: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+b", buffering=0) as log:
        name, out = save_tiny(model_type, Path(scratch, "model")), Path(scratch, "out")
        command = ["timeout", _MOST_SECONDS, sys.executable, "-m", "pipeline", "build", "--backend", "tensorrt-rtx"]
        command += ["--model", Path(scratch, "model"), "-o", out, "--cache-dir", Path(scratch, "cache")]
        try:
            measure.peak_bytes(command, log, _MOST_BYTES, pause=1)
        except subprocess.CalledProcessError as error:
            log.seek(0)
            _, found, message = log.read().decode(errors="replace").rpartition("\nerror: ")
            return {"class": name, "error": message if found else f"stopped with status {error.returncode}"}
        ranges = json.loads((out / "engines/export_metadata.json").read_text())["axis_ranges"]
        return {"class": name, "ranges": ", ".join(f"{axis} {low}..{high}" for axis, (low, high) in ranges.items())}


def tables(results: dict[str, dict[str, str]]) -> str:
    lines = [f"{sum('ranges' in each for each in results.values())} of {len(results)} build."]
    for kind, names in KINDS.items():
        lines += ["", f"## {kind}", "", "| Class | Result | Ranges, or the cause |", "|---|---|---|"]
        for each in (results[name] for name in names.split() if name in results):
            cause = re.sub(r"[|`<>]", " ", each.get("error", "").partition("\n")[0])
            lines.append(f"| {each['class']} | {'refused' if cause else 'built'} | {cause or each['ranges']} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file; a later run goes on from what it holds")
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", help="build these, also if they were built before")
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for name in arguments.names or [name for names in KINDS.values() for name in names.split() if name not in results]:
        results[name] = build(name)
        arguments.results.write_text(json.dumps(results, indent=1))
        print(name, *results[name].values(), file=sys.stderr)
    print(tables(results))


if __name__ == "__main__":
    main()
