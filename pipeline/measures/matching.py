"""Matching ranked outputs, such as detections, with their reference as sets. This imports no torch.

Matching passes nothing. Of the lists that the reference's near ties allow, it finds the one nearest to the result, and
the two are then measured like any other output. So a row that is wrong, lost, repeated or out of order meets a row that
it does not resemble.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.measures.rows import (
    Indices,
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
from pipeline.store.samples import Sample

Arrays = Mapping[str, Array]

#: Where two candidates look alike, the one that has to appear goes first.
_OPTIONAL_PENALTY = 2.0
#: The usual row gets at most this many times as much leeway as it has used.
_LEEWAY_PER_MOVE = 9.0


@dataclass(frozen=True)
class Tally:
    """What matching found in the lists of one ranking."""

    outputs: Sequence[str]
    #: The reference's rows, and those of them that a near tie may take away.
    rows: int
    optional: int
    #: The result's rows that stand elsewhere in the reference, and those that it does not have.
    moved: int
    new: int


@dataclass(frozen=True)
class Matched:
    """A result and what it is to be measured against."""

    actual: Arrays
    expected: Arrays
    tallies: Sequence[Tally]
    #: The ranked outputs whose shapes or lengths no near tie explains. They are left as they are.
    unexplained: Sequence[str]
    #: By output of integers, how many of its values differ where there is no near tie, if any do.
    wrong_values: Mapping[str, int]


def errors_in(matched: Matched, name: str, sample: Sample, floor: float, *, strict: bool) -> compare.Errors:
    """Measure one output of a result that was matched with `sample`. The rest is as for `compare.measure`."""
    expected = matched.expected[name]
    if name in sample.masks:
        errors = compare.measure_mask(matched.actual[name], expected)
    else:
        errors = compare.measure(matched.actual[name], expected, floor, strict=strict)
    is_matched = any(name in tally.outputs for tally in matched.tallies)
    has_wrong_label = is_matched and expected.dtype.kind in "iu" and expected.shape[1:] == (1,) and errors.worst > 0
    if has_wrong_label or name in matched.wrong_values:
        # Near ties are allowed for already, so one wrong label is a fault, however many there are.
        return compare.Errors(errors.relative, max(errors.worst, 1.0), errors.cosine)
    return errors


def match(outputs: Arrays, sample: Sample) -> Matched:
    """Pair a result with a sample's outputs.

    Args:
        outputs: The whole result.
        sample: The reference. Its other integers take the result's values where near ties allow those.

    Returns:
        Both sides, with each ranked output as a matrix of rows.
    """
    actual = sample.subsets_of(outputs)
    expected = dict(sample.outputs)
    tallies = []
    unexplained: list[str] = []
    wrong_values = {}
    ranked = {name for ranking in sample.rankings for name in (*ranking.layouts, *ranking.counts)}
    for name in expected.keys() & actual.keys() & (sample.alternatives.keys() - ranked):
        other = sample.alternatives[name]
        if actual[name].shape != other.shape:
            continue
        if name in sample.totals:
            is_allowed = np.abs(actual[name].astype(np.int64) - expected[name]) <= other - expected[name]
            wrong = np.count_nonzero(~is_allowed)
        else:
            is_allowed = actual[name] == other
            wrong = np.count_nonzero((actual[name] != expected[name]) & (other == expected[name]))
        if wrong:
            wrong_values[name] = int(wrong)
        elif name not in sample.masks:  # A mask's borders are all near ties, so its share counts as well.
            expected[name] = np.where(is_allowed, actual[name], expected[name]).astype(expected[name].dtype)
    for ranking in sample.rankings:
        found = match_lists(outputs, ranking)
        if found is None:
            unexplained += [*ranking.layouts, *ranking.counts]
            continue
        # `subsets_of` keeps nothing of an output with NaN, which may lie in a column that the ranking leaves out.
        if any(np.isnan(outputs[name]).any() for name in ranking.layouts):
            continue
        given = [rows for rows, _ in found]
        wanted = [
            _expected_rows(rows, candidates, picks, ranking.padding)
            for (rows, picks), candidates in zip(found, ranking.lists, strict=True)
        ]
        actual |= joined(*given)
        expected |= joined(*wanted)
        for name in expected.keys() & ranking.counts:
            expected[name] = counts_in(found, ranking).astype(expected[name].dtype).reshape(expected[name].shape)
        tallies.append(_tally(ranking, [picks for _, picks in found]))
    return Matched(actual, expected, tallies, unexplained, wrong_values)


def match_lists(outputs: Arrays, ranking: Ranking) -> list[tuple[Rows, Indices]] | None:
    """For each list, its rows, and the candidate that each one before the padding stands for.

    `None` if their shapes or lengths are none that near ties allow.
    """
    lists = lists_of(outputs, ranking.layouts)
    if lists is None:
        return None
    for name, layout in ranking.layouts.items():
        if list(ranking.shapes[name]) not in (list(outputs[name].shape), shape_of_rows(outputs[name], layout)):
            return None
    found = []
    for rows, candidates in zip(lists, ranking.lists, strict=True):
        picks = _picks(without_padding(rows, ranking.padding), candidates)
        if picks is None:
            return None
        found.append((rows, picks))
    return found


def counts_in(found: Sequence[tuple[Rows, Indices]], ranking: Ranking) -> Indices:
    """What a count must say of the lists that `match_lists` gave."""
    return np.array([len(real_rows(rows, ranking.padding)) for rows, _ in found], np.int64)


def _picks(rows: Rows, candidates: Candidates) -> Indices | None:
    length = count_of(rows)
    if not candidates.shortest <= length <= candidates.longest:
        return None
    costs = distances(rows, candidates.rows) * np.where(candidates.required, 1, _OPTIONAL_PENALTY)
    nearest = _nearest_allowed(costs, candidates)
    options = [np.arange(length)] if length == candidates.length else []
    if nearest is not None and not _loses_an_object(nearest, candidates):
        options.append(nearest)
    return min(options, key=lambda picks: costs[np.arange(length), picks].sum(), default=None)


def _loses_an_object(picks: Indices, candidates: Candidates) -> bool:
    """Whether a box is missing that only a suppression can take away, and so are all that may suppress it."""
    rows, substitutes = candidates.substitutes.T
    is_shown = np.isin(rows, picks) | np.isin(substitutes, picks)
    return not np.isin(rows, rows[is_shown]).all()


def _nearest_allowed(costs: NDArray[np.float64], candidates: Candidates) -> Indices | None:
    """Give each row in turn the nearest candidate that may come next."""
    picks: list[int] = []
    is_free = np.ones(len(candidates.required), bool)
    for row_costs in costs:
        is_due = is_free & candidates.required
        may_follow = is_due if is_due.sum() >= len(costs) - len(picks) else is_free
        if is_due.any():
            may_follow = may_follow & (candidates.earliest <= candidates.latest[is_due].min())
        if not may_follow.any():
            return None
        pick = int(np.where(may_follow, row_costs, np.inf).argmin())
        picks.append(pick)
        is_free = is_free & (candidates.latest >= candidates.earliest[pick])
        is_free[pick] = False
    return None if (is_free & candidates.required).any() else np.array(picks, np.int64)


def _expected_rows(rows: Rows, candidates: Candidates, picks: Indices, padding: Rows) -> Rows:
    expected = dict(taken(candidates.rows, picks))
    for name, leeway in taken(candidates.leeway, picks).items():
        with np.errstate(invalid="ignore"):
            gap = np.nan_to_num(rows[name][: len(picks)].astype(np.float32) - expected[name])
        # The leeway is for a change that moves all rows. Where most stayed put, none has it.
        usual = np.median(leeway.max(1)) if leeway.size else 0
        share = min(_LEEWAY_PER_MOVE * np.median(np.abs(gap).max(1)) / usual, 1) if usual else 1
        expected[name] = expected[name] + gap.clip(-share * leeway, share * leeway)
    return joined(expected, taken(padding, np.zeros(count_of(rows) - len(picks), np.int64)))


def _tally(ranking: Ranking, picks: Sequence[Indices]) -> Tally:
    rows = 0
    optional = 0
    moved = 0
    new = 0
    for candidates, picked in zip(ranking.lists, picks, strict=True):
        is_new = picked >= candidates.length
        rows += candidates.length
        optional += candidates.length - int(candidates.required.sum())
        moved += int((~is_new & (picked != np.arange(len(picked)))).sum())
        new += int(is_new.sum())
    return Tally([*ranking.layouts, *ranking.counts], rows, optional, moved, new)
