"""Mean average precision as COCO defines it: over ten overlaps from 0.5 to 0.95, and 101 levels of recall."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.objects import Detections, overlaps

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Targets:
    """The objects that are to be found in one photo."""

    #: As x1, y1, x2, y2.
    boxes: Array
    labels: Array
    #: Finding one of these is neither right nor wrong.
    is_ignored: Array
    #: An ignored region that holds any number of objects.
    is_crowd: Array


@dataclass(frozen=True)
class Matches:
    """How the detections of one photo fare."""

    scores: Array
    labels: Array
    #: Each has a row for each detection, and a column for each overlap.
    is_right: Array
    is_ignored: Array
    #: The label of each object that counts.
    wanted: Array


def match(found: Detections, targets: Targets) -> Matches:
    """Let each detection, best first, take the free object of its class that it overlaps most."""
    shared = overlaps(found.boxes, targets.boxes, targets.is_crowd) * (found.labels[:, None] == targets.labels)
    is_right = np.zeros((len(found.scores), len(_OVERLAPS)), bool)
    is_ignored = np.zeros_like(is_right)
    is_free = np.ones((len(_OVERLAPS), len(targets.labels)), bool)
    for row in np.flatnonzero((shared >= _OVERLAPS[0]).any(1)):
        is_open = is_free & (shared[row] >= _OVERLAPS[:, None])
        # An object that counts comes before any that is ignored.
        merits = np.where(is_open, shared[row] + ~targets.is_ignored, 0)
        levels = np.flatnonzero(is_open.any(1))
        chosen = merits[levels].argmax(1)
        is_free[levels, chosen] = targets.is_crowd[chosen]
        is_ignored[row, levels] = targets.is_ignored[chosen]
        is_right[row, levels] = ~targets.is_ignored[chosen]
    return Matches(found.scores, found.labels, is_right, is_ignored, targets.labels[~targets.is_ignored])


def mean_average_precision(photos: Sequence[Matches]) -> float:
    """Over the classes that have an object which counts. It is 0 if none has."""
    scores = np.concatenate([photo.scores for photo in photos])
    order = np.argsort(-scores, kind="stable")
    labels = np.concatenate([photo.labels for photo in photos])[order]
    is_right = np.concatenate([photo.is_right for photo in photos])[order]
    is_ignored = np.concatenate([photo.is_ignored for photo in photos])[order]
    classes, counts = np.unique(np.concatenate([photo.wanted for photo in photos]), return_counts=True)
    precisions = []
    for label, count in zip(classes, counts, strict=True):
        is_own = labels == label
        for rights, ignored in zip(is_right[is_own].T, is_ignored[is_own].T, strict=True):
            precisions.append(_average_precision(rights[~ignored], count))
    return float(np.mean(precisions)) if precisions else 0.0


def _average_precision(is_right: Array, object_count: int) -> float:
    hits = is_right.cumsum()
    precisions = np.append(hits / np.arange(1, len(hits) + 1), 0)
    best_from_here = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(best_from_here[np.searchsorted(hits / object_count, _RECALLS)].mean())
