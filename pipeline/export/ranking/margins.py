"""How near two keys must be to count as tied. That follows from how far PyTorch's own rounding moves them."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.export.ranking import overlaps
from pipeline.export.ranking.decisions import Decision

#: Beside the chosen keys, the errors of so many that come nearest to being chosen are measured.
_NEIGHBOURS = 32
#: Larger keys are fill, which each precision writes in its own way.
_FILL = 1e4
#: About four standard deviations, in medians.
_MEDIANS = 6.0


@dataclass(frozen=True)
class Margin:
    """For the decisions of one place."""

    #: The largest error of a key, and the largest relative to its size. An engine may err a multiple of them.
    absolute: float = 0.0
    relative: float = 0.0
    #: The precision's least and greatest tolerance, and the mean size of a key.
    floor: float = 0.0
    ceiling: float = 0.0
    typical: float = 0.0
    #: The largest error of an overlap, over that pair's sensitivity.
    boxes: float = 0.0
    #: How far the keys move when an earlier top-k takes other entries.
    shift: float = 0.0

    def at(self, sizes: Array) -> Array:
        """The widest gap that is a near tie, between keys of these sizes."""
        sizes = np.where(sizes < _FILL, sizes, 0)
        error = np.minimum(self.absolute, self.relative * sizes) if np.isfinite(self.relative) else self.absolute
        # Keys that rounding leaves as they are, such as positions, tie only where they are equal.
        least = self.floor * sizes if self.absolute else 0 * sizes
        return np.clip(compare.OWN_ERROR_MULTIPLE * error, least, self.ceiling * (sizes + self.typical)) + self.shift

    @property
    def is_rounding(self) -> bool:
        """Whether the keys err no more than an output may in this precision."""
        return self.absolute <= self.ceiling * self.typical

    def of_overlaps(self, sensitivities: Array) -> Array:
        return np.clip(compare.OWN_ERROR_MULTIPLE * self.boxes * sensitivities, self.floor, self.ceiling)


Margins = Mapping[str, Margin]
#: A decision of the reference, and the same one in another run.
Pair = tuple[Decision, Decision]


class Following:
    """Chooses as the reference did, so that another run's keys stay where the reference has them.

    Args:
        reference: Its decisions.
        choices: Other choices, by the index of a decision.
    """

    def __init__(self, reference: Sequence[Decision], choices: Mapping[int, Array] | None = None) -> None:
        self.pairs: list[Pair] = []
        self._waiting: dict[str, collections.deque[tuple[Decision, Array]]] = collections.defaultdict(collections.deque)
        for index, decision in enumerate(reference):
            self._waiting[decision.place].append((decision, (choices or {}).get(index, decision.chosen)))

    def __call__(self, decision: Decision) -> Array:
        if not self._waiting[decision.place]:
            return decision.chosen
        original, chosen = self._waiting[decision.place].popleft()
        if original.keys.shape != decision.keys.shape:
            return decision.chosen
        self.pairs.append((original, decision))
        return chosen


def measure_margins(pairs: Sequence[Pair], precision: str) -> dict[str, Margin]:
    """By place, from the reference's decisions beside those of runs with an engine's rounding."""
    floor, ceiling = compare.bounds_of(precision)
    margins = {}
    for place, its_pairs in _by_place(pairs).items():
        errors, sizes = _errors(its_pairs)
        is_unsigned = all(original.is_unsigned for original, _ in its_pairs)
        shares = errors[sizes > 0] / sizes[sizes > 0]
        margins[place] = Margin(
            absolute=float(errors.max(initial=0)),
            relative=float(shares.max(initial=0)) if is_unsigned else np.inf,
            floor=floor.relative,
            ceiling=ceiling.relative,
            typical=float(sizes.mean()) if sizes.size else 0.0,
            boxes=max(overlaps.box_error(*pair) for pair in its_pairs),
        )
    return margins


def measure_shifts(pairs: Sequence[Pair]) -> dict[str, float]:
    """By place, from a run in which a top-k took other entries. A median leaves out the keys of those themselves."""
    shifts = {}
    for place, its_pairs in _by_place(pairs).items():
        errors = _errors(its_pairs)[0]
        shifts[place] = _MEDIANS * float(np.median(errors)) if errors.size else 0.0
    return shifts


def _by_place(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    grouped = collections.defaultdict(list)
    for pair in pairs:
        grouped[pair[0].place].append(pair)
    return grouped


def _errors(pairs: Sequence[Pair]) -> tuple[Array, Array]:
    """The errors of the keys that matter, and their sizes."""
    errors = []
    sizes = []
    for original, other in pairs:
        if original.kind == "threshold":
            entries = np.argsort(np.where(original.keys == 0, np.inf, np.abs(original.keys)))[:, :_NEIGHBOURS]
        elif original.kind == "suppression":
            entries = original.best_first
        else:
            entries = original.best_first[:, : original.chosen.shape[1] + _NEIGHBOURS]
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.take_along_axis(np.abs(original.keys - other.keys), entries, axis=1)
        size = np.take_along_axis(original.sizes, entries, axis=1)
        is_ordinary = np.isfinite(error) & (size < _FILL)
        errors.append(error[is_ordinary])
        sizes.append(size[is_ordinary])
    return np.concatenate(errors), np.concatenate(sizes)
