"""Recognizing the rows of one run among those of earlier runs, and noting how far they have moved."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.measures.rows import Indices, distances
from pipeline.store.rankings import Rows

#: Distances between two runs' rows: within the first they are equal, and within the second plainly the same row.
EQUAL = 1e-9
SAME = 1e-6
#: In place of an index, for a row that no earlier run had.
NEW = -1
#: Where rows affect each other, one may have moved this many times as far as the calm ones did, in distance squared.
_SPREAD = 1000.0
#: But the next candidate must be twice as far.
_CLEARLY_NEARER = 0.25
#: Unrelated rows lie at least about so far apart.
_FAR = 0.01


def recognize(rows: Rows, candidates: Rows) -> tuple[Indices, NDArray[np.float64]]:
    """For each row, the index of the candidate that it is, or `NEW`; and its distance from that."""
    gaps = distances(rows, candidates)
    indices = np.full(len(gaps), NEW)
    moves = np.full(len(gaps), np.inf)
    if not gaps.size:
        return indices, moves
    gaps[gaps <= EQUAL] = 0  # Equal rows are taken in their order.
    nearest = gaps.min(1)
    furthest_move = _SPREAD * np.quantile(nearest, 0.1)
    integers = [name for name, value in rows.items() if value.dtype.kind != "f"]
    is_free = np.ones(gaps.shape[1], bool)
    for row in np.argsort(nearest, kind="stable"):
        candidate = int(np.where(is_free, gaps[row], np.inf).argmin())
        gap = gaps[row, candidate]
        next_gap = np.delete(gaps[row], candidate).min(initial=_FAR)
        is_same = gap <= SAME or gap <= min(furthest_move, _CLEARLY_NEARER * next_gap)
        has_its_integers = all(np.array_equal(rows[name][row], candidates[name][candidate]) for name in integers)
        if is_free[candidate] and is_same and has_its_integers:
            indices[row] = candidate
            moves[row] = gap
            is_free[candidate] = False
    return indices, moves


class Moves:
    """How far the elements of a list's candidates move when other rows come or go, as under attention."""

    def __init__(self) -> None:
        #: By output, the furthest that each candidate and each column moved.
        self._of_rows: dict[str, dict[int, float]] = {}
        self._of_columns: dict[str, Array] = {}

    def add(self, rows: Rows, candidates: Rows, indices: Indices) -> None:
        """Note some rows that have moved. `indices` says which of the candidates each is."""
        for name, value in rows.items():
            if value.dtype.kind != "f" or not value.size:
                continue
            with np.errstate(invalid="ignore"):
                moves = np.nan_to_num(np.abs(value - candidates[name][indices]), posinf=0)
            self._of_columns[name] = np.maximum(self._of_columns.get(name, 0), moves.max(0))
            of_rows = self._of_rows.setdefault(name, {})
            for index, move in zip(indices.tolist(), moves.max(1).tolist(), strict=True):
                of_rows[index] = max(of_rows.get(index, 0.0), move)

    def leeway(self, candidate_count: int, reference_count: int) -> Rows:
        """As `Candidates.leeway`. The first `reference_count` candidates are the reference's rows."""
        leeway = {}
        for name, moved in self._of_rows.items():
            moves = np.zeros(candidate_count, np.float32)
            moves[list(moved)] = list(moved.values())
            # An engine swaps other entries than the runs did, and a row that stayed put in those may move then.
            usual = np.median(moves[:reference_count]) if reference_count else 0
            of_rows = np.maximum(moves, usual)
            of_columns = compare.OWN_ERROR_MULTIPLE * self._of_columns[name]
            leeway[name] = (compare.OWN_ERROR_MULTIPLE * np.minimum(of_rows[:, None], of_columns)).astype(np.float32)
        return leeway
