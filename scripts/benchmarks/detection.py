"""From a photo to DETR's boxes: a bundle on onnxruntime, beside transformers' processor, model and postprocessing.

As a command, where timm is installed: python scripts/benchmarks/detection.py [BUNDLE]
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import measure
import numpy as np
from numpy.typing import NDArray
from PIL import Image

MODEL = "facebook/detr-resnet-50"
PHOTO = Path(__file__).parents[2] / "pipeline/loading/coffee.jpg"
SIZES = ((640, 480), (1920, 1080))
LEAST_SPEEDUP = 1.3
RUNS = 5

Pixels = NDArray[np.uint8]
#: Gives a photo's boxes, best first.
Detect = Callable[[Pixels], list[list[float]]]


def verdicts(
    python: Path, folder: Path, repeats: int, log: IO[bytes], bundle: Path | None = None
) -> Iterator[tuple[bool, str]]:
    """`python` has timm, which DETR needs. Without a `bundle`, it builds one."""
    if bundle is None:
        options = ["--end-to-end", "--backend", "onnxruntime", "-o", folder / "out", "--cache-dir", folder / "cache"]
        measure.seconds([python, "-m", "pipeline", "build", "--model", MODEL, *options], log)
        bundle = folder / "out/engines"
    # Each has a process of its own, so that neither's idle threads take the other's cores. They take turns.
    results: dict[str, list[list[dict[str, list[float]]]]] = {"library": [], str(bundle): []}
    for side in [*results] * repeats:
        printed = subprocess.check_output([python, __file__, "--time", side], stderr=log)
        results[side].append(json.loads(printed))
    for index, (width, height) in enumerate(SIZES):
        theirs, ours = ([process[index] for process in processes] for processes in results.values())
        np.testing.assert_allclose(ours[0]["boxes"], theirs[0]["boxes"], atol=0.5)
        slow, fast = (statistics.median(run for result in side for run in result["seconds"]) for side in (theirs, ours))
        words = f"a photo of {width}x{height} to DETR's boxes: {fast:.2f} s, and {slow:.2f} s with transformers"
        yield slow / fast >= LEAST_SPEEDUP, f"{words}, {slow / fast:.2f} times as fast, target {LEAST_SPEEDUP}"


def with_library() -> Detect:
    import torch
    import transformers

    from pipeline import cgroup

    torch.set_num_threads(cgroup.cpus())
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForObjectDetection.from_pretrained(MODEL)

    @torch.inference_mode()
    def detect(pixels: Pixels) -> list[list[float]]:
        outputs = model(**processor(images=pixels, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, target_sizes=[pixels.shape[:2]])
        return found["boxes"][found["scores"].argsort(descending=True)].tolist()

    return detect


def with_bundle(path: str) -> Detect:
    from pipeline import load_bundle

    bundle = load_bundle(path)

    def detect(pixels: Pixels) -> list[list[float]]:
        found = bundle.run({"image": pixels[None]})
        return found["boxes"][0, : found["count"][0]].tolist()

    return detect


def timed(detect: Detect, size: tuple[int, int]) -> dict[str, object]:
    """The first run is not timed."""
    pixels = np.array(Image.open(PHOTO).resize(size))
    boxes = detect(pixels)
    seconds = []
    for _ in range(RUNS):
        began = time.perf_counter()
        detect(pixels)
        seconds.append(time.perf_counter() - began)
    return {"boxes": boxes, "seconds": seconds}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        detector = with_library() if sys.argv[2] == "library" else with_bundle(sys.argv[2])
        print(json.dumps([timed(detector, size) for size in SIZES]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for is_met, sentence in verdicts(
                Path(sys.executable), Path(scratch), 1, sys.stderr.buffer, *map(Path, sys.argv[1:])
            ):
                print("met   " if is_met else "MISSED", sentence)
