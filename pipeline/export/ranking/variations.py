"""Other choices that a decision's near ties allow. Each function here gives one, in the form of `Decision.chosen`."""

from __future__ import annotations

from typing import Literal

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.export.ranking import overlaps
from pipeline.export.ranking.decisions import ORDERING, Decision
from pipeline.export.ranking.margins import Margin

#: Of the boxes whose survival is in doubt: all, none, or those that PyTorch suppressed.
Doubtful = Literal["all", "none", "others"]
#: The values at a threshold all pass, then none does, and in the other turns they cross it at random.
_THRESHOLD_TURNS = 4


def reversed_ties(decision: Decision, margin: Margin, *, offset: int) -> Array:
    """The same entries, with each group of near ties reversed.

    The groups are two margins wide, and `offset` moves their edges by one. So two entries within a margin of each other
    change places at offset 0 or 1, and two that are more than two margins apart never do.
    """
    if decision.kind not in ORDERING:
        return decision.chosen
    start, end = _groups(decision, decision.chosen, margin, offset)
    return np.take_along_axis(decision.chosen, start + end - np.arange(start.shape[1]), axis=1)


def leaning(decision: Decision, margin: Margin, *, to_more: bool) -> Array:
    """Each comparison in doubt comes out true, and a suppression keeps as many as it may; or the opposite."""
    if decision.kind == "threshold":
        return np.where(_is_near_threshold(decision, margin), to_more, decision.chosen)
    if decision.kind == "suppression":
        outcomes = _outcomes(decision, margin)
        lengths = outcomes.sum(1)
        return _kept(decision, outcomes[lengths.argmax() if to_more else lengths.argmin()])
    return decision.chosen


def surviving(decision: Decision, margin: Margin, *, doubtful: Doubtful) -> Array:
    """No engine has to give this. It shows in one run what many outcomes of a suppression keep, or drop."""
    if decision.kind != "suppression":
        return decision.chosen if doubtful == "others" else leaning(decision, margin, to_more=doubtful == "all")
    outcomes = _outcomes(decision, margin)
    added = {"all": outcomes.any(0), "none": False, "others": outcomes.any(0) & ~outcomes[0]}
    return _kept(decision, outcomes.all(0) | added[doubtful])


def in_turn(decision: Decision, margin: Margin, *, turn: int, is_cut: bool) -> Array:
    """From turn 1 on, each of several tied entries gets to be chosen, and to be left out.

    `is_cut` says that the model goes on to keep only the first so many. Where it cuts is not known here, so each entry
    then also takes every place among those that it ties with.
    """
    if decision.kind == "threshold" and turn <= 2:
        return leaning(decision, margin, to_more=turn == 1)
    if decision.kind == "threshold":
        flips = np.random.default_rng(turn).random(decision.keys.shape) < 0.5
        return decision.chosen ^ (flips & _is_near_threshold(decision, margin))
    if decision.kind == "best":
        return np.take_along_axis(decision.best_first, turn % _tied_for_best(decision, margin), axis=1)
    chosen = across_boundary(decision, margin, turn=turn)
    if not np.array_equal(chosen, decision.chosen):
        keys = np.take_along_axis(decision.keys, chosen, axis=1)
        chosen = np.take_along_axis(chosen, np.argsort(-keys, kind="stable"), axis=1)
    if not is_cut:
        return chosen
    start, end = _groups(decision, chosen, margin, turn % 2)
    rotated = start + (np.arange(start.shape[1]) - start + (turn + 1) // 2) % (end - start + 1)
    return np.take_along_axis(chosen, rotated, axis=1)


def turns_needed(decision: Decision, margin: Margin) -> int:
    """After so many turns, `in_turn` has chosen and left out each entry that is in doubt."""
    if decision.kind == "threshold":
        return min(2 * int(_is_near_threshold(decision, margin).sum()), _THRESHOLD_TURNS)
    if decision.kind == "best":
        return int(_tied_for_best(decision, margin).max()) - 1
    inside, outside = _tied_at_boundary(decision, margin)
    turns = -(-np.maximum(inside, outside) // np.maximum(np.minimum(inside, outside), 1))
    return int(turns.max(initial=0, where=inside * outside > 0))


def across_boundary(decision: Decision, margin: Margin, *, turn: int) -> Array:
    """A top-k with entries that tie with its last ones in their places. The rest stay where they are."""
    count = decision.chosen.shape[1]
    inside, outside = _tied_at_boundary(decision, margin)
    chosen = decision.chosen.copy()
    for index in np.flatnonzero(inside * outside):
        tied = decision.best_first[index, count - inside[index] : count + outside[index]]
        winners = np.roll(tied, -turn * min(inside[index], outside[index]))[: inside[index]]
        losers = np.isin(chosen[index], np.setdiff1d(tied, winners))
        chosen[index, losers] = np.setdiff1d(winners, chosen[index])
    return chosen


def _tied_at_boundary(decision: Decision, margin: Margin) -> tuple[Array, Array]:
    """For each list of a top-k, how many chosen entries tie with one that is not, and the reverse."""
    count = decision.chosen.shape[1]
    if decision.kind != "top" or count == decision.keys.shape[1]:
        return np.zeros(len(decision.keys), int), np.zeros(len(decision.keys), int)
    keys = np.take_along_axis(decision.keys, decision.best_first, axis=1)
    last = keys[:, [count - 1]]
    gap = margin.at(np.abs(last))
    return (keys[:, :count] <= keys[:, [count]] + gap).sum(1), (keys[:, count:] >= last - gap).sum(1)


def _tied_for_best(decision: Decision, margin: Margin) -> Array:
    best = np.take_along_axis(decision.keys, decision.chosen, axis=1)
    return np.maximum((decision.keys >= best - margin.at(np.abs(best))).sum(1, keepdims=True), 1)


def _groups(decision: Decision, chosen: Array, margin: Margin, offset: int) -> tuple[Array, Array]:
    """For each place in a choice, the first and the last place of its group of near ties."""
    places = np.broadcast_to(np.arange(chosen.shape[1]), chosen.shape)
    if decision.order == "none":
        return np.zeros_like(places), np.full_like(places, chosen.shape[1] - 1)
    if decision.order == "stable" and not margin.absolute:
        return places, places
    keys = np.take_along_axis(decision.keys, chosen, axis=1).astype(np.float64)
    margins = margin.at(np.abs(keys))
    with np.errstate(invalid="ignore", divide="ignore"):
        gaps = (keys[:, :-1] - keys[:, 1:]) / np.maximum(margins[:, :-1], margins[:, 1:])
    gaps = np.where(keys[:, :-1] == keys[:, 1:], 0, np.fmin(gaps, 2))
    groups = (np.pad(gaps.cumsum(1), ((0, 0), (1, 0))) + offset) // 2
    is_first = np.diff(groups, prepend=-1) != 0
    is_last = np.diff(groups, append=np.inf) != 0
    start = np.maximum.accumulate(np.where(is_first, places, 0), axis=1)
    end = np.minimum.accumulate(np.where(is_last, places, chosen.shape[1])[:, ::-1], axis=1)[:, ::-1]
    return start, end


def _is_near_threshold(decision: Decision, margin: Margin) -> Array:
    """A value that equals the threshold was made to, as by a ReLU or a mask, and an engine makes the same."""
    return (decision.keys != 0) & (np.abs(decision.keys) <= margin.at(decision.sizes))


def _outcomes(decision: Decision, margin: Margin) -> Array:
    return overlaps.outcomes(decision, margin.at(decision.sizes[0]), margin.of_overlaps)


def _kept(decision: Decision, survives: Array) -> Array:
    return decision.best_first[:, survives[decision.best_first[0]]]
