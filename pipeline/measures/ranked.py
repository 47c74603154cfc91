"""The measure of ranked lists of which nothing is declared: do they keep their rows, and the best ones first?"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.figures import Figure, jackknife, main_budget
from pipeline.measures.rows import Indices, count_of, distances, lists_of, padding_in, real_rows, shape_of_rows, taken
from pipeline.store.rankings import Layouts, RowLayout, Rows
from pipeline.store.samples import Arrays

_BUDGET = 0.95
#: A row is the same one within this share of the usual distance between two rows of its list, or within the next.
_SAME_SHARE = 0.05
_SAME_DISTANCE = 0.01
#: Of equal rows, the one at the nearest place is taken.
_DISTANCE_PER_PLACE = 1e-12


@dataclass(frozen=True)
class RankedOutputs:
    """Outputs of one example that share their rows."""

    layouts: Layouts
    #: The number of dimensions of each.
    ranks: Mapping[str, int]


class RankedMeasure:
    """Pairs the rows of two results. A row weighs 1 at the head of its list, 1/2 in second place, and so on."""

    def __init__(self, outputs: RankedOutputs) -> None:
        self._layouts = outputs.layouts
        self._ranks = outputs.ranks
        #: For each example, the weight that both sides give to the same rows, and the mean weight of a side.
        self._weights: list[tuple[float, float]] = []

    def add(self, expected: Arrays, actual: Arrays) -> tuple[Arrays, Arrays]:
        """Count an example, and return both sides with only the rows that they share, in the same order.

        An output that counts the rows is left out. Results that are not such lists, or have NaN, stay as they are.
        """
        before = self._ranked(expected)
        after = self._ranked(actual)
        old_lists = lists_of(before, self._layouts)
        new_lists = lists_of(after, self._layouts)
        if not (old_lists and new_lists and self._are_comparable(before, after)):
            return expected, actual
        padding = padding_in([*old_lists, *new_lists])
        old_rows = [real_rows(rows, padding) for rows in old_lists]
        new_rows = [real_rows(rows, padding) for rows in new_lists]
        others = expected.keys() - (_counts_in(expected, old_rows) & _counts_in(actual, new_rows))

        shared = 0.0
        total = 0.0
        for index, (old, new) in enumerate(zip(old_lists, new_lists, strict=True)):
            old_places, new_places = _pairs(taken(old, old_rows[index]), taken(new, new_rows[index]))
            shared += _weight(np.maximum(old_places, new_places))
            total += (_weight(np.arange(len(old_rows[index]))) + _weight(np.arange(len(new_rows[index])))) / 2
            old_rows[index] = old_rows[index][old_places]
            new_rows[index] = new_rows[index][new_places]
        self._weights.append((shared, total))

        old_side = {name: value for name, value in expected.items() if name in others}
        new_side = dict(actual)
        for name, layout in self._layouts.items():
            old_side[name] = _stacked(before[name], layout, old_rows)
            new_side[name] = _stacked(after[name], layout, new_rows)
        return old_side, new_side

    def figures(self, budget: float | None) -> list[Figure]:
        """None, if all lists were empty."""
        if not any(total for _, total in self._weights):
            return []
        agreement = Figure(
            next(iter(self._layouts)),
            "agreement of the rows and their order",
            _agreement(self._weights),
            main_budget(_BUDGET, budget),
            standard_error=jackknife(_agreement, self._weights),
            is_main=True,
        )
        return [agreement]

    def cost(self) -> float:
        """Squared, as the errors of the paired rows are."""
        return (1 - _agreement(self._weights)) ** 2

    def _ranked(self, outputs: Arrays) -> Arrays:
        """A list of one row may have lost that dimension, as if it were a batch's."""
        names = outputs.keys() & self._layouts.keys()
        return {name: np.array(outputs[name], ndmin=self._ranks[name]) for name in names}

    def _are_comparable(self, before: Arrays, after: Arrays) -> bool:
        return all(
            shape_of_rows(before[name], layout) == shape_of_rows(after[name], layout)
            and not np.isnan(after[name]).any()
            for name, layout in self._layouts.items()
        )


def _pairs(old: Rows, new: Rows) -> tuple[Indices, Indices]:
    """The places of the rows that both lists have. Two rows are a pair if each is the nearest that is left."""
    partners = np.full(count_of(old), -1)
    if count_of(old) and count_of(new):
        gaps = distances(new, old).T
        gaps[gaps > max(_SAME_SHARE * float(np.median(distances(old, old))), _SAME_DISTANCE)] = np.inf
        places = np.arange(count_of(old))
        gaps += _DISTANCE_PER_PLACE * np.abs(places[:, None] - np.arange(count_of(new)))
        while np.isfinite(gaps).any():
            nearest = gaps.argmin(1)
            is_mutual = (gaps.argmin(0)[nearest] == places) & np.isfinite(gaps[places, nearest])
            partners[is_mutual] = nearest[is_mutual]
            gaps[is_mutual] = np.inf
            gaps[:, nearest[is_mutual]] = np.inf
    return np.flatnonzero(partners >= 0), partners[partners >= 0]


def _counts_in(outputs: Arrays, rows: Sequence[Indices]) -> set[str]:
    lengths = [len(indices) for indices in rows]
    integers = [name for name, value in outputs.items() if value.dtype.kind in "iu"]
    return {name for name in integers if np.array_equal(outputs[name].reshape(-1), lengths)}


def _stacked(value: Array, layout: RowLayout, rows: Sequence[Indices]) -> Array:
    """Some rows of each list, one after another along the first dimension."""
    moved = np.moveaxis(value, layout.axis, layout.lead)
    lists = moved.reshape(math.prod(moved.shape[: layout.lead]), *moved.shape[layout.lead :])
    return np.concatenate([whole[indices] for whole, indices in zip(lists, rows, strict=True)])


def _weight(places: Indices) -> float:
    return float((1 / (places + 1)).sum())


def _agreement(weights: Sequence[tuple[float, float]]) -> float:
    total = sum(total for _, total in weights)
    return sum(shared for shared, _ in weights) / total if total else 1.0
