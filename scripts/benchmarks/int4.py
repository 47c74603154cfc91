"""SmolLM2 in INT4 on ONNX Runtime: the time and the quality of its build, and its speed beside fp32 and llama.cpp.

As a command: python scripts/benchmarks/int4.py [--bundles FOLDER] [--gguf FILE]
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import measure
import psutil
import quantization

CASE = quantization.CASES["smollm2"]
LEAST_SPEED_UP = 1.5
#: Version 0.1.0 took 44 minutes on two cores, in fp16 for TensorRT-RTX, for a quality of 0.878.
MOST_MINUTES = 11
LEAST_QUALITY = 0.878
#: The search stops a little above its budget, and so near that quality.
BUDGET = 0.87
PROMPT_TOKENS = 32
#: As many as `generate.py` times.
NEW_TOKENS = 128


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the case int4")
    group.add_argument("--bundles", type=Path, metavar="FOLDER", help="keeps and reuses bundles, of generation too")
    group.add_argument("--gguf", type=Path, metavar="FILE", help="the model for llama.cpp, which is else left out")
    group.add_argument(
        "--llama-bench",
        default="llama-bench",
        metavar="PROGRAM",
        help="one built for this processor: conda-forge's has no AVX2, and is far too slow to compare with",
    )
    group.add_argument("--decoder", default=CASE.model, metavar="MODEL", help="in place of SmolLM2")


def verdicts(scratch: Path, options: argparse.Namespace, repeats: int, log: IO[bytes]) -> Iterator[tuple[bool, str]]:
    """The build of INT4 comes first, with an empty cache. That of fp32 then reuses its trace."""
    folder = options.bundles or scratch
    folder.mkdir(parents=True, exist_ok=True)
    text = folder / "sentences.txt"
    text.write_text("\n".join(quantization.sentences()), encoding="utf-8")
    flags = ["--quantize", "int4", "--data", text, "--min-quality", BUDGET]
    minutes = seconds_to_build(options.decoder, folder / "int4", flags, scratch, log) / 60
    quality = json.loads((folder / "int4/engines/manifest.json").read_text())["quality"]
    share = json.loads((folder / "int4/onnx/export_metadata.json").read_text())["mixed_precision"]["share"]
    print(f"INT4 took {minutes:.1f} min, for a quality of {quality['value']:.4f} with {share:.0%} in INT4", flush=True)
    yield minutes <= MOST_MINUTES, f"minutes of the build in INT4: {minutes:.1f}, target {MOST_MINUTES}"
    yield quality["value"] >= LEAST_QUALITY, f"{quality['measure']}: {quality['value']:.4f}, target {LEAST_QUALITY}"
    print(f"fp32 took {seconds_to_build(options.decoder, folder / 'fp32', [], scratch, log) / 60:.1f} min", flush=True)

    speeds: dict[str, list[float]] = {}
    for _ in range(repeats):
        for name in ("fp32", "int4"):
            speeds.setdefault(name, []).append(speed_of_bundle(folder / name, log))
        if options.gguf:
            speeds.setdefault("llama.cpp", []).append(speed_of_llama(options.llama_bench, options.gguf, log))
    for name, runs in speeds.items():
        print(f"{name:10}{statistics.median(runs):7.1f} tokens a second{min(runs):10.1f}..{max(runs):.1f}", flush=True)
    speed_up = statistics.median(speeds["int4"]) / statistics.median(speeds["fp32"])
    yield speed_up >= LEAST_SPEED_UP, f"tokens a second in INT4 / fp32: {speed_up:.2f}, target {LEAST_SPEED_UP}"


def seconds_to_build(model: str, bundle: Path, flags: list[object], scratch: Path, log: IO[bytes]) -> float:
    """For a bundle that an earlier run has left, the time that it took then."""
    record = bundle.with_suffix(".seconds")
    if not record.exists():
        command = [sys.executable, "-m", "pipeline", "build", "--model", model, "--backend", "onnxruntime", *CASE.flags]
        record.write_text(str(measure.seconds([*command, *flags, "-o", bundle, "--cache-dir", scratch / "cache"], log)))
    return float(record.read_text())


def speed_of_bundle(bundle: Path, log: IO[bytes]) -> float:
    command = [sys.executable, Path(__file__).with_name("generate.py"), "bundle", bundle, PROMPT_TOKENS]
    (_, seconds), _ = json.loads(subprocess.check_output(list(map(str, command)), stderr=log))
    return NEW_TOKENS / seconds


def speed_of_llama(program: str, gguf: Path, log: IO[bytes]) -> float:
    """With as many threads as ONNX Runtime starts. Unlike the bundles' figures, this leaves out choosing the token."""
    sizes = ["-p", 0, "-d", PROMPT_TOKENS, "-n", NEW_TOKENS]
    command = [program, "-m", gguf, *sizes, "-t", psutil.cpu_count(logical=False), "-r", 1, "-o", "json"]
    (result,) = json.loads(subprocess.check_output(list(map(str, command)), stderr=log))
    return result["avg_ts"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    add_options(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for is_met, sentence in verdicts(Path(temporary), arguments, arguments.repeats, sys.stderr.buffer):
            print("met   " if is_met else "MISSED", sentence, flush=True)
