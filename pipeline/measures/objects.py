"""The objects that a detector finds in a photo, and how they are recognized among a model's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.rows import PADDING_VALUES

#: The outputs that make a model a detector.
NAMES = ("boxes", "scores", "labels")
COUNT = "count"
_MASKED = -1e4


@dataclass(frozen=True)
class Detections:
    """Those of one photo, best first."""

    #: As x1, y1, x2, y2.
    boxes: Array
    scores: Array
    labels: Array
    #: Where each stands in the model's outputs.
    rows: Array

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Array]) -> Detections:
        """From an item of `by_photo`, without its padding."""
        scores = outputs["scores"].astype(np.float64)
        order = np.argsort(-scores, kind="stable")
        rows = order[_is_row(scores[order])]
        corners = outputs["boxes"][rows].astype(np.float64).reshape(-1, 2, 2)
        return cls(np.sort(corners, 1).reshape(-1, 4), scores[rows], outputs["labels"][rows].astype(np.int64), rows)

    def __getitem__(self, chosen: Array | slice) -> Detections:
        return Detections(self.boxes[chosen], self.scores[chosen], self.labels[chosen], self.rows[chosen])


def by_photo(outputs: Mapping[str, Array], photo_count: int) -> list[dict[str, Array]] | None:
    """Each photo's outputs, with `NAMES` among them. `None` if they are no detector's.

    A detector gives those three by name, or in that order in a tuple: for a batch, for its only photo, or for each
    photo in a list. Scores past a `count` become zeros.
    """
    if len(outputs) in (3, 4) and list(outputs) == [f"output_{place}" for place in range(len(outputs))]:
        outputs = dict(zip((*NAMES, COUNT), outputs.values(), strict=False))
    candidates = [name.removesuffix("boxes") for name in outputs if name.rpartition(".")[2] == "boxes"]
    prefixes = tuple(prefix for prefix in candidates if holds_detections(_below(prefix, outputs)))
    others = {name: values for name, values in outputs.items() if not name.startswith(prefixes)}
    groups = [others | _below(prefix, outputs) for prefix in prefixes]
    if len(groups) == 1 and groups[0]["scores"].shape[:-1] == (photo_count,):
        groups = [_row_of(groups[0], row, photo_count) for row in range(photo_count)]
    if len(groups) != photo_count or any(group["scores"].ndim != 1 for group in groups):
        return None
    return [_without_count(group) for group in groups]


def holds_detections(outputs: Mapping[str, Array]) -> bool:
    if not set(NAMES) <= outputs.keys():
        return False
    boxes, scores, labels = (outputs[name] for name in NAMES)
    has_shapes = scores.ndim > 0 and boxes.shape == (*scores.shape, 4) and labels.shape == scores.shape
    return has_shapes and scores.dtype.kind == "f" and bool((labels == np.round(labels)).all())


def has_lost_numbers(outputs: Mapping[str, Array]) -> bool:
    """Whether a row that is no padding has NaN or an infinity."""
    is_row = _is_row(outputs["scores"])
    return not all(np.isfinite(outputs[name][is_row]).all() for name in NAMES)


def overlaps(boxes: Array, others: Array, is_crowd: Array | None = None) -> Array:
    """The intersection over union of each box with each of `others`. With a crowd, it is over the box's own area."""
    starts = np.maximum(boxes[:, None, :2], others[None, :, :2])
    ends = np.minimum(boxes[:, None, 2:], others[None, :, 2:])
    shared = np.maximum(ends - starts, 0).prod(-1)
    areas = _areas(boxes)[:, None]
    unions = areas + _areas(others) - shared
    if is_crowd is not None:
        unions = np.where(is_crowd, areas, unions)
    # A box that was clipped to the photo's edge may have no area.
    is_equal = (boxes[:, None] == others[None]).all(-1)
    return np.where(is_equal, 1.0, shared / np.maximum(unions, 1e-30))


def _is_row(scores: Array) -> Array:
    """Padding has a score of 0 or -1, or a masked one. Any other may be a logit."""
    return ~(np.isin(scores, PADDING_VALUES) | (scores <= _MASKED))


def _areas(boxes: Array) -> Array:
    return (boxes[:, 2:] - boxes[:, :2]).prod(-1)


def _below(prefix: str, outputs: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): values for name, values in outputs.items() if name.startswith(prefix)}


def _row_of(outputs: Mapping[str, Array], row: int, row_count: int) -> dict[str, Array]:
    return {name: values[row, ...] if values.shape[:1] == (row_count,) else values for name, values in outputs.items()}


def _without_count(outputs: Mapping[str, Array]) -> dict[str, Array]:
    own = dict(outputs)
    if COUNT in own and own[COUNT].size == 1 and own[COUNT].dtype.kind in "iu":
        is_counted = np.arange(len(own["scores"])) < own.pop(COUNT).item()
        own["scores"] = np.where(is_counted, own["scores"], 0)
    return own
