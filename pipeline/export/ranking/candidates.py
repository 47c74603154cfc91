"""Gathering, from runs that decided near ties otherwise, the rows that a list may hold and the order they must keep."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.export.ranking.layouts import Layouts
from pipeline.measures.rows import (
    count_of,
    distances,
    joined,
    lists_of,
    real_rows,
    shape_of_rows,
    taken,
    without_padding,
)
from pipeline.store.rankings import Candidates, Ranking, Rows
from pipeline.store.samples import Arrays

#: Distances between two runs' rows: within the first they are equal, and within the second plainly the same row.
_EQUAL = 1e-9
_SAME = 1e-6
#: Where rows affect each other, one may have moved this many times as far as the calm ones did, in distance squared.
_SPREAD = 1000.0
#: But the next candidate must be twice as far.
_CLEARLY_NEARER = 0.25
#: Unrelated rows lie at least about so far apart.
_FAR = 0.01
_PADDING_VALUES = (0, -1)
_NEW = -1


class Gathering:
    """The candidates of one ranking in one sample.

    Args:
        expected: The reference's outputs.
        layouts: Those of the outputs that share these rows.
        lists: The reference's rows in each list.
    """

    def __init__(self, expected: Arrays, layouts: Layouts, lists: list[Rows]) -> None:
        self._layouts = layouts
        self._shapes = {name: list(expected[name].shape) for name in layouts}
        self._expected = expected
        self._padding = _padding_in(lists)
        self._lists = [_List(without_padding(rows, self._padding)) for rows in lists]
        self._counts = self._counts_in(expected, lists)

    def add(self, outputs: Arrays, *, is_possible: bool, is_reordered: bool) -> bool:
        """Take in another run, and say whether it shows a new row, or the loss of one that had to appear.

        Args:
            outputs: Its result.
            is_possible: Whether an engine may give just that. Otherwise the lengths of its lists mean nothing.
            is_reordered: Whether it only changed orders. A row that it lacks was then pushed past the end.
        """
        lists = lists_of(outputs, self._layouts)
        if lists is None or any(
            shape_of_rows(outputs[name], layout) != shape_of_rows(self._expected[name], layout)
            for name, layout in self._layouts.items()
        ):
            return False
        for name, layout in self._layouts.items():
            if outputs[name].shape != self._expected[name].shape:
                self._shapes[name] = shape_of_rows(outputs[name], layout)
        if not count_of(self._padding):
            self._padding = _padding_in(lists)
        lists = [without_padding(rows, self._padding) for rows in lists]
        self._counts &= self._counts_in(outputs, lists)
        news = [one.add(rows, is_possible, is_reordered) for one, rows in zip(self._lists, lists, strict=True)]
        return any(news)

    def ranking(self) -> Ranking | None:
        """`None` if no run changed anything, so that the outputs are compared as any other."""
        lists = [one.candidates() for one in self._lists]
        if all(map(_is_settled, lists)):
            return None
        has_counts = not all(one.required.all() for one in lists)
        return Ranking(self._layouts, self._shapes, self._padding, sorted(self._counts) if has_counts else [], lists)

    def _counts_in(self, outputs: Arrays, lists: list[Rows]) -> set[str]:
        lengths = [len(real_rows(rows, self._padding)) for rows in lists]
        return {
            name
            for name, value in outputs.items()
            if name not in self._layouts and value.dtype.kind in "iu" and np.array_equal(value.reshape(-1), lengths)
        }


class _List:
    """The candidates of one list. The reference's rows come first, and a place is an index among those."""

    def __init__(self, rows: Rows) -> None:
        self.length = count_of(rows)
        self._rows = rows
        self._lengths = {self.length}
        self._required = np.ones(self.length, bool)
        #: For each of the reference's rows, the last one that came before it in any run.
        self._latest = np.arange(self.length)
        #: For each other row, the places of the reference's rows between which it stood.
        self._neighbours: dict[int, tuple[int, int]] = {}
        #: By output, the furthest that each candidate and each column moved.
        self._row_moves: dict[str, dict[int, float]] = {}
        self._column_moves: dict[str, Array] = {}

    def add(self, rows: Rows, is_possible: bool, is_reordered: bool) -> bool:
        known, gaps = _identify(rows, self._rows)
        self._note_moves(rows, known, (known != _NEW) & (gaps > _EQUAL))
        new = np.flatnonzero(known == _NEW)
        known[new] = count_of(self._rows) + np.arange(len(new))
        self._rows = joined(self._rows, taken(rows, new))
        is_lost = ~np.isin(np.arange(self.length), known)
        has_news = bool(len(new) or (is_lost & self._required).any())
        self._required &= ~is_lost
        if is_possible:
            self._lengths.add(len(known))
        if is_reordered:
            self._latest[is_lost] = self.length
        # A row that has moved may have been mistaken, so it says nothing of the order.
        places = known[(known < self.length) & (gaps <= _SAME)]
        self._latest[places] = np.maximum(self._latest[places], np.maximum.accumulate(places))
        self._note_neighbours(known)
        return has_news

    def candidates(self) -> Candidates:
        earliest = list(range(self.length))
        latest = self._latest.tolist()
        for index in range(self.length, count_of(self._rows)):
            # It ties with whatever its neighbours tie with.
            before, after = self._neighbours[index]
            earliest.append(int(np.flatnonzero(self._latest >= before).min(initial=before)))
            latest.append(max(before, latest[after]) if after < self.length else self.length)
        return Candidates(
            self._rows,
            {name: self._leeway(name) for name in self._row_moves},
            np.pad(self._required, (0, len(latest) - self.length)),
            np.array(earliest, np.int64),
            np.array(latest, np.int64),
            self.length,
            min(self._lengths),
            max(self._lengths),
        )

    def _note_neighbours(self, known: NDArray[np.int64]) -> None:
        for position in np.flatnonzero(known >= self.length):
            before = int(known[:position].max(initial=-1, where=known[:position] < self.length))
            after = int(known[position:].min(initial=self.length))
            least, most = self._neighbours.get(int(known[position]), (before, after))
            self._neighbours[int(known[position])] = (min(least, before), max(most, after))

    def _note_moves(self, rows: Rows, known: NDArray[np.int64], has_moved: NDArray[np.bool_]) -> None:
        for name, value in rows.items():
            if value.dtype.kind != "f" or not (has_moved.any() and value.size):
                continue
            with np.errstate(invalid="ignore"):
                moves = np.nan_to_num(np.abs(value[has_moved] - self._rows[name][known[has_moved]]), posinf=0)
            self._column_moves[name] = np.maximum(self._column_moves.get(name, 0), moves.max(0))
            row_moves = self._row_moves.setdefault(name, {})
            for index, move in zip(known[has_moved].tolist(), moves.max(1).tolist(), strict=True):
                row_moves[index] = max(row_moves.get(index, 0.0), move)

    def _leeway(self, name: str) -> Array:
        """An engine swaps other entries than the runs did, and an element that stayed put in those may move then."""
        moves = np.zeros(count_of(self._rows), np.float32)
        moves[list(self._row_moves[name])] = list(self._row_moves[name].values())
        of_rows = np.maximum(moves, np.median(moves[: self.length]) if self.length else 0)
        of_columns = compare.OWN_ERROR_MULTIPLE * self._column_moves[name]
        return (compare.OWN_ERROR_MULTIPLE * np.minimum(of_rows[:, None], of_columns)).astype(np.float32)


def _identify(rows: Rows, candidates: Rows) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each row, the candidate that it is, or `_NEW`; and its distance from that."""
    gaps = distances(rows, candidates)
    known = np.full(len(gaps), _NEW)
    found = np.full(len(gaps), np.inf)
    if not gaps.size:
        return known, found
    gaps[gaps <= _EQUAL] = 0  # Equal rows are taken in their order.
    nearest = gaps.min(1)
    reach = _SPREAD * np.quantile(nearest, 0.1)
    integers = [name for name, value in rows.items() if value.dtype.kind != "f"]
    is_free = np.ones(gaps.shape[1], bool)
    for row in np.argsort(nearest, kind="stable"):
        candidate = int(np.where(is_free, gaps[row], np.inf).argmin())
        gap = gaps[row, candidate]
        is_same = gap <= _SAME or gap <= min(reach, _CLEARLY_NEARER * np.delete(gaps[row], candidate).min(initial=_FAR))
        has_its_integers = all(np.array_equal(rows[name][row], candidates[name][candidate]) for name in integers)
        if is_free[candidate] and is_same and has_its_integers:
            known[row] = candidate
            found[row] = gap
            is_free[candidate] = False
    return known, found


def _padding_in(lists: list[Rows]) -> Rows:
    """The first last row that holds nothing but padding's values, or no row."""
    for rows in lists:
        last = taken(rows, slice(-1, None))
        if count_of(last) and all(np.isin(value, _PADDING_VALUES).all() for value in last.values()):
            return last
    return taken(lists[0], slice(0))


def _is_settled(candidates: Candidates) -> bool:
    return (
        bool(candidates.required.all() and (candidates.earliest == candidates.latest).all()) and not candidates.leeway
    )
