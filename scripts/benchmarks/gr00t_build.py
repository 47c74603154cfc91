"""One cold build of a GR00T checkpoint: its time against that of its own exports and builds, and its peak memory.

As a command, in an environment with the extra `gr00t`: python scripts/benchmarks/gr00t_build.py CHECKPOINT FOLDER
"""

from __future__ import annotations

import collections
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import measure

BUILD = Path(__file__).parent.parent / "build_trt_pipeline.py"
MOST_RATIO = 2.5
MOST_GIB = 14
#: The build is ended here, before the machine stalls.
STOP_AT_GIB = 20
#: The cache and the output each hold the graphs and the engines, which are larger than the checkpoint.
DISK_PER_BYTE = 5.5


def verdicts(python: Path, checkpoint: Path, folder: Path, log: IO[bytes] | None) -> Iterator[tuple[bool, str]]:
    folder.mkdir(parents=True)
    need = DISK_PER_BYTE * sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    free = shutil.disk_usage(folder).free
    if free < need:
        sys.exit(f"the build needs {need / 2**30:.0f} GiB in {folder}, which has {free / 2**30:.0f}. Make room.")
    places = ["--output-dir", folder / "out", "--cache-dir", folder / "cache"]
    command = [python, BUILD, "--model-path", checkpoint, *places, "--backend", "tensorrt-rtx"]
    began = time.perf_counter()
    peak = measure.peak_bytes(command, log, STOP_AT_GIB * 2**30, pause=2) / 2**30
    wall = time.perf_counter() - began
    own = exports_and_builds((folder / "out/pipeline.log").read_text())
    figures = f"{wall:.0f} s / {own:.0f} s = {wall / own:.2f}"
    yield wall / own <= MOST_RATIO, f"time of GR00T's build / its exports and builds: {figures}, target {MOST_RATIO}"
    yield peak <= MOST_GIB, f"memory of GR00T's build: {peak:.1f} GiB, target {MOST_GIB}"


def exports_and_builds(log: str) -> float:
    """In seconds. The time of an export includes its traces, and its proof, which is a comparison."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for step, taken in re.findall(r"\d (export|prove|build) [\w ]+: done in ([\d.]+) s", log):
        seconds[step] += float(taken)
    return seconds["export"] - seconds["prove"] + seconds["build"]


if __name__ == "__main__":
    for _, words in verdicts(Path(sys.executable), Path(sys.argv[1]), Path(sys.argv[2]), None):
        print(words)
