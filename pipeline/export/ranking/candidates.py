"""Collecting the rows that a list may hold, and the order they must keep, from runs that decided ties otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from pipeline.export.ranking.recognition import EQUAL, NEW, SAME, Moves, recognize
from pipeline.export.ranking.substitutes import Substitutes, Suppression
from pipeline.measures.rows import (
    Indices,
    count_of,
    joined,
    lists_of,
    padding_in,
    real_rows,
    shape_of_rows,
    taken,
    without_padding,
)
from pipeline.store.rankings import Candidates, Layouts, Ranking, Rows
from pipeline.store.samples import Arrays

#: `possible`: an engine may give just that result.
#: `reordered`: a possible one that only changed orders. A row that it lacks was pushed past the end.
#: `combined`: it shows at once what several possible ones keep or drop, so the lengths of its lists mean nothing.
RunKind = Literal["possible", "reordered", "combined"]


class RankingCollector:
    """Makes one ranking of one sample.

    Args:
        expected: The reference's outputs.
        layouts: Those of the outputs that share these rows.
        lists: The reference's rows in each list.
    """

    def __init__(self, expected: Arrays, layouts: Layouts, lists: Sequence[Rows]) -> None:
        self._layouts = layouts
        self._expected = expected
        self._shapes = {name: list(expected[name].shape) for name in layouts}
        self._padding = padding_in(lists)
        self._lists = [_ListCollector(without_padding(rows, self._padding)) for rows in lists]
        #: The outputs that held the length of each list in every run.
        self._counts = self._counts_in(expected, lists)

    def add(self, outputs: Arrays, kind: RunKind, suppressions: Sequence[Suppression]) -> bool:
        """Take in the result of another run, and say whether it shows a new row, or the loss of a required one."""
        lists = lists_of(outputs, self._layouts)
        if lists is None or not self._has_the_same_columns(outputs):
            return False
        for name, layout in self._layouts.items():
            if outputs[name].shape != self._expected[name].shape:
                self._shapes[name] = shape_of_rows(outputs[name], layout)
        if not count_of(self._padding):
            self._padding = padding_in(lists)
        lists = [without_padding(rows, self._padding) for rows in lists]
        self._counts &= self._counts_in(outputs, lists)
        changes = [collector.add(rows, kind, suppressions) for collector, rows in zip(self._lists, lists, strict=True)]
        return any(changes)

    def ranking(self) -> Ranking | None:
        """`None` if no run changed anything, so that the outputs are compared as any other."""
        lists = [collector.candidates() for collector in self._lists]
        if not any(map(_has_near_ties, lists)):
            return None
        has_optional_rows = not all(candidates.required.all() for candidates in lists)
        counts = sorted(self._counts) if has_optional_rows else []
        return Ranking(self._layouts, self._shapes, self._padding, counts, lists)

    def _has_the_same_columns(self, outputs: Arrays) -> bool:
        return all(
            shape_of_rows(outputs[name], layout) == shape_of_rows(self._expected[name], layout)
            for name, layout in self._layouts.items()
        )

    def _counts_in(self, outputs: Arrays, lists: Sequence[Rows]) -> set[str]:
        lengths = [len(real_rows(rows, self._padding)) for rows in lists]
        return {
            name
            for name, value in outputs.items()
            if name not in self._layouts and value.dtype.kind in "iu" and np.array_equal(value.reshape(-1), lengths)
        }


class _ListCollector:
    """Makes the candidates of one list. The reference's rows come first, so the index of one is its place there."""

    def __init__(self, reference: Rows) -> None:
        self._length = count_of(reference)
        self._candidates = reference
        self._lengths = {self._length}
        self._required = np.ones(self._length, bool)
        #: For each of the reference's rows, the last one that came before it in any run.
        self._latest = np.arange(self._length)
        #: For each other row, the places of the reference's rows between which it stood.
        self._neighbours: dict[int, tuple[int, int]] = {}
        self._moves = Moves()
        self._substitutes = Substitutes(reference)

    def add(self, rows: Rows, kind: RunKind, suppressions: Sequence[Suppression]) -> bool:
        """As `RankingCollector.add`, for this list's rows."""
        indices, gaps = recognize(rows, self._candidates)
        moved = np.flatnonzero((indices != NEW) & (gaps > EQUAL))
        self._moves.add(taken(rows, moved), self._candidates, indices[moved])

        new = np.flatnonzero(indices == NEW)
        indices[new] = count_of(self._candidates) + np.arange(len(new))
        self._candidates = joined(self._candidates, taken(rows, new))
        self._note_neighbours(indices)
        self._substitutes.add(rows, indices, suppressions, is_possible=kind != "combined")

        is_lost = ~np.isin(np.arange(self._length), indices)
        loses_required_row = bool((is_lost & self._required).any())
        self._required &= ~is_lost
        if kind != "combined":
            self._lengths.add(len(indices))
        if kind == "reordered":
            self._latest[is_lost] = self._length
        # A row that has moved may have been mistaken, so it says nothing of the order.
        places = indices[(indices < self._length) & (gaps <= SAME)]
        self._latest[places] = np.maximum(self._latest[places], np.maximum.accumulate(places))
        return len(new) > 0 or loses_required_row

    def candidates(self) -> Candidates:
        count = count_of(self._candidates)
        earliest = list(range(self._length))
        latest = self._latest.tolist()
        for index in range(self._length, count):
            # It ties with whatever its neighbours tie with.
            before, after = self._neighbours[index]
            earliest.append(int(np.flatnonzero(self._latest >= before).min(initial=before)))
            latest.append(max(before, latest[after]) if after < self._length else self._length)
        return Candidates(
            rows=self._candidates,
            leeway=self._moves.leeway(count, self._length),
            required=np.pad(self._required, (0, count - self._length)),
            substitutes=self._substitutes.pairs(self._required),
            earliest=np.array(earliest, np.int64),
            latest=np.array(latest, np.int64),
            length=self._length,
            shortest=min(self._lengths),
            longest=max(self._lengths),
        )

    def _note_neighbours(self, indices: Indices) -> None:
        """`indices` has the candidate at each position of a run's list."""
        is_of_reference = indices < self._length
        for position in np.flatnonzero(~is_of_reference):
            before = int(indices[:position].max(initial=-1, where=is_of_reference[:position]))
            after = int(indices[position:].min(initial=self._length))
            candidate = int(indices[position])
            least, most = self._neighbours.get(candidate, (before, after))
            self._neighbours[candidate] = (min(least, before), max(most, after))


def _has_near_ties(candidates: Candidates) -> bool:
    has_one_order = (candidates.earliest == candidates.latest).all()
    return bool(candidates.leeway) or not (candidates.required.all() and has_one_order)
