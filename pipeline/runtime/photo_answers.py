"""What a program that takes a photo says of one: labels, boxes or a mask. This needs neither torch nor its family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.contract.metadata import Metadata
from pipeline.contract.program import Program
from pipeline.errors import InputError, listing
from pipeline.family.end_to_end import IMAGE
from pipeline.family.protocol import Answer, Question
from pipeline.measures.masks import mask_name
from pipeline.measures.objects import Detections, by_photo
from pipeline.runtime.images import read_image
from pipeline.runtime.program import LoadedProgram

_TOP = 5


def answer_photo(loaded: LoadedProgram, metadata: Metadata, question: Question) -> Answer:
    """`labels`, best first. Each has a `score` and perhaps a `box`, or else its `share` of the `mask`.

    Raises:
        InputError: The question is more than a photo, the photo is unreadable or out of range, or the outputs are none
            of those.
    """
    if question.image is None or question != Question(image=question.image):
        raise InputError("this bundle takes one photo, and nothing else.", "Pass --image and no more.")
    program = loaded.program
    pixels = np.asarray(read_image(question.image, drops_alpha=True))
    _assert_in_range(question.image, pixels, program, metadata)
    count = metadata.batch_sizes[0]
    outputs = loaded.run({IMAGE: np.stack([pixels] * count)})

    photos = by_photo(outputs, count)
    if photos:
        return _objects(Detections.from_outputs(photos[0]), program.labels)
    mask = mask_name(outputs)
    if mask:
        return _regions(outputs[mask][0], program.labels)
    scores = outputs.get("scores", outputs.get("output"))
    if scores is not None and scores.ndim == 2 and len(outputs) == 1:
        return _classes(scores[0], program.labels)
    raise InputError(
        f"the bundle gives {listing(outputs)}, which is no label, box or mask.",
        "Call bundle.run from Python, or have `postprocess` return scores; boxes, scores and labels; or a mask.",
    )


def _assert_in_range(path: Path, pixels: Array, program: Program, metadata: Metadata) -> None:
    height, width, _ = pixels.shape
    (photo,) = (tensor for tensor in program.inputs if tensor.name == IMAGE)
    ranges = metadata.ranges_of([photo])
    for side, size, axis in zip(("height", "width"), (height, width), photo.shape[1:3], strict=True):
        fits = ranges[axis].holds(size) if isinstance(axis, str) else size == axis
        if not fits:
            taken = ranges[axis] if isinstance(axis, str) else axis
            raise InputError(
                f"{path} is {width} pixels wide and {height} high, and the bundle takes a {side} of {taken}.",
                f"Resize the photo, or build again with a range under axes.image_{side} that holds {size}.",
            )


def _objects(found: Detections, labels: Sequence[str]) -> Answer:
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    return {"labels": [{"label": name_of(labels, label), "score": score, "box": box} for label, score, box in rows]}


def _regions(mask: Array, labels: Sequence[str]) -> Answer:
    classes, counts = np.unique(mask, return_counts=True)
    rows: list[Mapping[str, object]] = []
    for place in np.argsort(-counts, kind="stable"):
        index = int(classes[place])
        rows.append({"label": name_of(labels, index), "share": float(counts[place] / mask.size), "index": index})
    return {"labels": rows, "mask": mask}


def _classes(scores: Array, labels: Sequence[str]) -> Answer:
    """The best few, and with them each label that applies."""
    count = max(_TOP, int((scores > 0.5).sum()))
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return {"labels": [{"label": name_of(labels, index), "score": float(scores[index])} for index in best]}


def name_of(labels: Sequence[str], index: int) -> str:
    return labels[index] if 0 <= index < len(labels) else f"LABEL_{index}"
