"""GPT-2 with a KV cache on ONNX Runtime, against PyTorch's `generate` and optimum-onnx's."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import measure

GPT2 = "openai-community/gpt2"
_LEAST_SPEED_UP, _MOST_GROWTH = 1.3, 1.1


def verdicts(work: Path, optimum: Path | None, repeats: int, log: IO[bytes]) -> Iterator[tuple[bool, str]]:
    """`optimum` is the folder of that environment's programs."""
    build = [Path(sys.executable).with_name("enginesmith"), "build", "--model", GPT2, "--backend", "onnxruntime"]
    for name, flags in (("plain", []), ("cached", ["--kv-cache"])):
        measure.seconds([*build, *flags, "-o", work / name, "--cache-dir", work / "cache"], log)
    sides = {"pytorch": (sys.executable, GPT2), "bundle": (sys.executable, work / "cached")}
    if optimum:
        measure.seconds([optimum / "optimum-cli", "export", "onnx", "--model", GPT2, work / "optimum"], log)
        sides["optimum"] = optimum / "python", work / "optimum"
    times, tokens = {name: [] for name in sides}, {}
    for name in [*sides] * repeats:
        command = [sides[name][0], Path(__file__).with_name("generate.py"), name, sides[name][1]]
        seconds, tokens[name] = json.loads(subprocess.check_output(list(map(str, command)), stderr=log))
        times[name].append(seconds)
    for name, each in times.items():
        print(f"generate, {name:8}{statistics.median(each):5.2f} s{min(each):10.2f}..{max(each):.2f} s")
    speed_up = statistics.median(times["pytorch"]) / statistics.median(times["bundle"])
    cached, plain = (
        sum(path.stat().st_size for path in work.glob(f"{name}/engines/*")) for name in ("cached", "plain")
    )
    yield tokens["bundle"] == tokens["pytorch"], "the bundle gives PyTorch's tokens"
    yield speed_up >= _LEAST_SPEED_UP, f"speed of generation / PyTorch's: {speed_up:.2f}, target {_LEAST_SPEED_UP}"
    yield cached / plain <= _MOST_GROWTH, f"size with a cache / without: {cached / plain:.3f}, target {_MOST_GROWTH}"
