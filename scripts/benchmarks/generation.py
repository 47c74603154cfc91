"""DistilGPT-2 with a KV cache on ONNX Runtime, against PyTorch's `generate` and optimum-onnx's."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import measure

GPT2 = "distilbert/distilgpt2"
#: Against PyTorch, in the order in which `generate.py` gives the times.
_LEAST_SPEED_UPS = {"the first token": 1.2, "the next 128": 1.75}
_MOST_GROWTH = 1.1


def verdicts(work: Path, optimum: Path | None, repeats: int, log: IO[bytes]) -> Iterator[tuple[bool, str]]:
    """`optimum` is the folder of that environment's programs."""
    build = [Path(sys.executable).with_name("enginesmith"), "build", "--model", GPT2, "--backend", "onnxruntime"]
    for name, flags in (("plain", []), ("cached", ["--kv-cache"])):
        measure.seconds([*build, *flags, "-o", work / name, "--cache-dir", work / "cache"], log)
    sides = {"pytorch": (sys.executable, GPT2), "bundle": (sys.executable, work / "cached")}
    if optimum:
        if not (work / "optimum/model.onnx").exists():
            measure.seconds([optimum / "optimum-cli", "export", "onnx", "--model", GPT2, work / "optimum"], log)
        sides["optimum"] = optimum / "python", work / "optimum"
    times, tokens = {name: [] for name in sides}, {}
    for name in [*sides] * repeats:
        command = [sides[name][0], Path(__file__).with_name("generate.py"), name, sides[name][1]]
        seconds, tokens[name] = json.loads(subprocess.check_output(list(map(str, command)), stderr=log))
        times[name].append(seconds)
    for index, (part, least) in enumerate(_LEAST_SPEED_UPS.items()):
        medians = {}
        for name, runs in times.items():
            taken = [seconds[index] for seconds in runs]
            medians[name] = statistics.median(taken)
            print(f"{part}, {name:8}{medians[name]:5.2f} s{min(taken):10.2f}..{max(taken):.2f} s")
        speed_up = medians["pytorch"] / medians["bundle"]
        yield speed_up >= least, f"speed of {part} / PyTorch's: {speed_up:.2f}, target {least}"
        if optimum:
            lead = medians["optimum"] / medians["bundle"]
            yield lead > 1, f"speed of {part} / optimum-onnx's: {lead:.2f}, target above 1"
    cached, plain = (
        sum(path.stat().st_size for path in work.glob(f"{name}/engines/*")) for name in ("cached", "plain")
    )
    yield tokens["bundle"] == tokens["pytorch"], "the bundle gives PyTorch's tokens"
    yield cached / plain <= _MOST_GROWTH, f"size with a cache / without: {cached / plain:.3f}, target {_MOST_GROWTH}"
