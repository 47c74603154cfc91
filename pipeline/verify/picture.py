"""PyTorch's boxes and the bundle's on one of its stored photos, for the report. No such photo is the user's."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import TypedDict

from PIL import Image

from pipeline.backends.arrays import Array
from pipeline.contract.program import Program
from pipeline.family.end_to_end import IMAGE, takes_photo
from pipeline.measures.objects import Detections, by_photo
from pipeline.runtime.photo_answers import name_of
from pipeline.store.samples import Sample
from pipeline.verify.replay import Run

_LONGEST_EDGE = 400
_MOST_BOXES = 20


class Box(TypedDict):
    label: str
    score: float
    #: As x1, y1, x2, y2, in the pixels of the picture.
    box: list[float]


class Picture(TypedDict):
    #: In base64.
    jpeg: str
    width: int
    height: int
    reference: list[Box]
    bundle: list[Box]


def picture_of(program: Program, run: Run, samples: Sequence[Sample]) -> Picture | None:
    """That of the sample which shows the most. `None` unless the program takes a photo and gives boxes."""
    if not takes_photo(program):
        return None
    shown = []
    for sample in samples:
        found = _detections(sample.outputs, sample)
        if found:
            shown.append((sample, found))
    if not shown:
        return None
    sample, expected = max(shown, key=lambda pair: _merit(*pair))
    actual = _detections(run(sample.inputs), sample)
    assert actual is not None
    photo = Image.fromarray(sample.inputs[IMAGE][0])
    scale = _LONGEST_EDGE / max(photo.size)
    picture = photo.resize((max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=60)
    return Picture(
        jpeg=base64.b64encode(encoded.getvalue()).decode(),
        width=picture.width,
        height=picture.height,
        reference=_boxes(expected, scale, program.labels),
        bundle=_boxes(actual, scale, program.labels),
    )


def _detections(outputs: Mapping[str, Array], sample: Sample) -> Detections | None:
    photos = by_photo(outputs, len(sample.inputs[IMAGE]))
    return Detections.from_outputs(photos[0])[:_MOST_BOXES] if photos else None


def _merit(sample: Sample, found: Detections) -> tuple[bool, ...]:
    """A large photo is stored as a strip that repeats, and a tiny or a thin one shows little."""
    least, most = sorted(sample.inputs[IMAGE].shape[1:3])
    return len(found.scores) > 0, not sample.periods, most <= 2 * least, 2 * least >= _LONGEST_EDGE


def _boxes(found: Detections, scale: float, labels: Sequence[str]) -> list[Box]:
    rows = zip(found.labels.tolist(), found.scores.tolist(), (found.boxes * scale).round(1).tolist(), strict=True)
    return [Box(label=name_of(labels, label), score=round(score, 2), box=box) for label, score, box in rows]
