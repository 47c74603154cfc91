"""Non-maximum suppression, on scores and overlaps that rounding has moved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.export.ranking.decisions import Decision

#: One flip may free a box that then suppresses another, so the outcomes are drawn, not derived.
_DRAWS = 64
#: Pairs whose overlap lies further below the threshold than this share of it are never in doubt.
_REACH = 0.3
_BLOCK = 256


@dataclass(frozen=True)
class _Pairs:
    """The boxes that overlap by about the threshold or more."""

    first: Array
    second: Array
    overlaps: Array
    sensitivities: Array


def box_error(original: Decision, other: Decision) -> float:
    """The largest error of an overlap between two runs of a suppression, over that pair's sensitivity."""
    if original.boxes is None or other.boxes is None:
        return 0.0
    pairs = _pairs(original.boxes, original.overlap)
    errors = np.abs(overlap(other.boxes[pairs.first], other.boxes[pairs.second]) - pairs.overlaps)
    return float(np.nan_to_num(errors / pairs.sensitivities).max(initial=0))


def outcomes(decision: Decision, score_margins: Array, overlap_margins: Callable[[Array], Array]) -> Array:
    """Which boxes survive, as `[outcomes, boxes]`: first in PyTorch, then with scores and overlaps moved at random.

    Args:
        decision: A suppression.
        score_margins: For each box, the widest gap to another's score that is a near tie.
        overlap_margins: Gives the same for overlaps, from their sensitivities.
    """
    assert decision.boxes is not None
    scores = decision.keys[0].astype(np.float64)
    pairs = _pairs(decision.boxes, decision.overlap)
    margins = overlap_margins(pairs.sensitivities)
    found = [np.isin(np.arange(len(scores)), decision.chosen)]
    is_tied = np.abs(scores[pairs.first] - scores[pairs.second]) <= score_margins[pairs.first]
    is_in_doubt = is_tied.any() or (np.abs(pairs.overlaps - decision.overlap) <= margins).any()
    generator = np.random.default_rng(0)
    for _ in range(_DRAWS if is_in_doubt else 0):
        moved = scores + score_margins * generator.uniform(-0.5, 0.5, len(scores))
        suppresses = pairs.overlaps + margins * generator.uniform(-1, 1, len(margins)) > decision.overlap
        found.append(_survivors(moved, pairs.first[suppresses], pairs.second[suppresses]))
    return np.stack(found)


def _survivors(scores: Array, first: Array, second: Array) -> Array:
    """Each round settles at least one more box, so this ends where the greedy algorithm does."""
    first_wins = scores[first] >= scores[second]
    winners = np.where(first_wins, first, second)
    losers = np.where(first_wins, second, first)
    kept = np.ones(len(scores), bool)
    while True:
        following = np.ones(len(scores), bool)
        following[losers[kept[winners]]] = False
        if np.array_equal(following, kept):
            return kept
        kept = following


def _pairs(boxes: Array, threshold: float) -> _Pairs:
    found = []
    for start in range(0, len(boxes), _BLOCK):
        overlaps = overlap(boxes[start : start + _BLOCK, None], boxes[None, start:])
        found.append(np.argwhere(np.triu(overlaps > (1 - _REACH) * threshold, 1)) + start)
    first, second = np.concatenate(found).T
    return _Pairs(first, second, overlap(boxes[first], boxes[second]), sensitivity(boxes[first], boxes[second]))


def sensitivity(boxes: Array, others: Array) -> Array:
    """How far the overlap of each pair moves with an edge: more for small boxes."""
    with np.errstate(divide="ignore"):
        return np.sum(1 / np.maximum(boxes[..., 2:] - boxes[..., :2], others[..., 2:] - others[..., :2]), axis=-1)


def overlap(boxes: Array, others: Array) -> Array:
    """Intersection over union."""

    def area(low: Array, high: Array) -> Array:
        return (high[..., 0] - low[..., 0]).clip(0) * (high[..., 1] - low[..., 1]).clip(0)

    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        shared = area(np.maximum(boxes[..., :2], others[..., :2]), np.minimum(boxes[..., 2:], others[..., 2:]))
        return shared / (area(boxes[..., :2], boxes[..., 2:]) + area(others[..., :2], others[..., 2:]) - shared)
