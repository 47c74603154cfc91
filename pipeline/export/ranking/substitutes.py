"""A box that loses a near tie in a suppression loses it to another box. That one must then be in the result.

Several boxes on one object often score alike, so that none of them is required. But the object is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.export.ranking import overlaps
from pipeline.export.ranking.decisions import Decision
from pipeline.export.ranking.margins import Margin
from pipeline.measures.rows import Indices, count_of
from pipeline.store.rankings import Rows


@dataclass(frozen=True)
class Suppression:
    """One call in one run."""

    decision: Decision
    #: The indices of the boxes that this run kept.
    kept: Indices
    margin: Margin

    @property
    def scores(self) -> Array:
        return self.decision.keys[0]

    def winners_over(self, losers: Indices) -> Array:
        """As `[losers, kept]`, which kept boxes may suppress each of these. One that was kept also counts itself."""
        assert self.decision.boxes is not None
        own = self.decision.boxes[losers, None]
        kept = self.decision.boxes[self.kept]
        least_overlaps = self.decision.overlap - self.margin.of_overlaps(overlaps.sensitivity(own, kept))
        least_scores = self.scores[losers, None] - self.margin.at(self.decision.sizes[0, self.kept])
        may_suppress = (self.scores[self.kept] >= least_scores) & (overlaps.overlap(own, kept) >= least_overlaps)
        return np.asarray(may_suppress | (losers[:, None] == self.kept))


class Substitutes:
    """For each of the reference's rows in one list, the candidates that may take its place.

    A row is traced to its box by its score, so this needs an output that holds the scores as the suppression got them.
    """

    def __init__(self, reference: Rows) -> None:
        self._reference = reference
        #: The output and the column of the scores.
        self._column: tuple[str, int] | None = None
        self._pairs: set[tuple[int, int]] = set()
        #: The rows that may go for another cause too, such as a threshold, or that cannot be traced.
        self._needs_none = np.zeros(count_of(reference), bool)

    def add(self, rows: Rows, indices: Indices, suppressions: Sequence[Suppression], *, is_possible: bool) -> None:
        """Take in a run. The first is the reference's own.

        Args:
            rows: Its list.
            indices: The candidate that each of those is.
            suppressions: All that it made.
            is_possible: Whether an engine may give just this list.
        """
        scores = np.concatenate([np.empty(0), *(suppression.scores for suppression in suppressions)])
        self._column = self._column or _column_among(self._reference, scores)
        if self._column is None:
            self._needs_none[:] = True
            return
        name, column = self._column
        own = self._reference[name][:, column]
        given = rows[name][:, column]
        distinct, counts = np.unique(scores, return_counts=True)
        self._needs_none |= ~np.isin(own, distinct[counts == 1])
        for suppression in suppressions:
            places, boxes = np.nonzero((own[:, None] == suppression.scores) & ~self._needs_none[:, None])
            for place, is_winner in zip(places.tolist(), suppression.winners_over(boxes), strict=True):
                # As `[winners, rows]`.
                is_shown = suppression.scores[suppression.kept[is_winner], None] == given
                # The model may drop a winner later, as where it keeps only some classes, or only its best rows.
                if not is_shown.any(1).all() or (is_possible and not is_winner.any()):
                    self._needs_none[place] = True
                self._pairs.update((place, index) for index in indices[is_shown.any(0)].tolist() if index != place)

    def pairs(self, is_required: Array) -> Indices:
        """As `Candidates.substitutes`. `is_required` is of the reference's rows."""
        needs_one = ~is_required & ~self._needs_none
        return np.array(sorted(pair for pair in self._pairs if needs_one[pair[0]]), np.int64).reshape(-1, 2)


def _column_among(rows: Rows, scores: Array) -> tuple[str, int] | None:
    """The output and the column whose every value is one of these scores."""
    for name, values in rows.items():
        if values.dtype.kind != "f" or not values.size:
            continue
        for place in np.flatnonzero(np.isin(values[0], scores)):
            if np.isin(values[:, place], scores).all():
                return name, int(place)
    return None
