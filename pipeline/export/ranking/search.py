"""Running the reference with its near ties decided otherwise, to find all that a right engine may give."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pipeline.backends.arrays import Array
from pipeline.errors import EnginesmithError
from pipeline.export.ranking import variations
from pipeline.export.ranking.candidates import Gathering
from pipeline.export.ranking.decisions import Choose, Deciding, Decision
from pipeline.export.ranking.layouts import Layouts, dropping, find_layouts, shuffling
from pipeline.export.ranking.margins import Following, Margin, Pair, measure_margins, measure_shifts
from pipeline.measures.rows import lists_of
from pipeline.pace import counted
from pipeline.store.rankings import Ranking
from pipeline.store.samples import Arrays, Sample

Run = Callable[[], Arrays]
Vary = Callable[[Decision, Margin], Array]

#: The most runs in which the tied entries of one place take turns. An entry that gets no turn is not allowed.
_TURNS = 32
#: Where a list is cut at an unknown place, they go on until so many in a row have shown nothing new.
_QUIET_TURNS = 4
#: What a model raises for choices that it cannot go on with.
_REFUSALS = (RuntimeError, ValueError, TypeError, AssertionError, IndexError, EnginesmithError)


@dataclass(frozen=True)
class Reruns:
    """Ways to compute one sample again in PyTorch. Each gives the same whenever it is called."""

    #: As the sample's outputs were computed.
    exact: Run
    #: With the rounding of an engine.
    inexact: Run


def with_rankings(samples: Sequence[Sample], reruns: Sequence[Reruns], precision: str) -> Sequence[Sample]:
    """Note with each sample what its near ties allow.

    Args:
        samples: With their whole outputs.
        reruns: For each sample.
        precision: The engine's, as `compare.limits_for` takes it.

    Returns:
        The samples with their `rankings`. If no output is a ranked list, as with a router of experts, `samples` itself.
    """
    filled = [sum(np.count_nonzero(value) for value in sample.outputs.values()) for sample in samples]
    fullest = filled.index(max(filled))
    layouts = _layouts(samples[fullest].outputs, reruns[fullest].exact)
    if not layouts:
        return samples
    noted = []
    for sample, rerun in counted(list(zip(samples, reruns, strict=True)), "samples searched for near ties"):
        rankings = _Search(sample.outputs, rerun, layouts, precision).rankings()
        noted.append(dataclasses.replace(sample, rankings=rankings))
    return noted


def _layouts(expected: Arrays, exact: Run) -> list[Layouts]:
    shuffled = Deciding(shuffling())
    layouts = find_layouts(expected, _attempt(exact, shuffled))
    if not layouts and any(decision.kind == "threshold" for decision in shuffled.decisions):
        return find_layouts(expected, _attempt(exact, Deciding(dropping)))
    return layouts


def _attempt(run: Run, deciding: Deciding) -> Arrays:
    """A run that fails allows nothing more, so the comparison only stays stricter."""
    try:
        with deciding:
            return run()
    except _REFUSALS:
        return {}


class _Search:
    """For one sample."""

    def __init__(self, expected: Arrays, reruns: Reruns, layouts: Sequence[Layouts], precision: str) -> None:
        self._exact = reruns.exact
        self._gatherings = []
        for shared in layouts:
            lists = lists_of(expected, shared)
            if lists:
                self._gatherings.append(Gathering(expected, shared, lists))
        self._products: list[Tensor] = []
        reference = Deciding(lambda decision: decision.chosen, self._products)
        _attempt(reruns.exact, reference)
        self._decisions = reference.decisions
        self._tried = {_digest(decision.chosen for decision in self._decisions)}
        self._margins = measure_margins(self._followed(reruns.inexact), precision)
        self._allow_for_shifts()

    def rankings(self) -> list[Ranking]:
        is_cut = False
        for offset in (0, 1):
            is_cut |= self._try(functools.partial(variations.reversed_ties, offset=offset), is_reordered=True)
        for to_more in (True, False):
            self._try(functools.partial(variations.leaning, to_more=to_more))
        for doubtful in ("all", "none", "others"):
            self._try(functools.partial(variations.surviving, doubtful=doubtful), is_possible=False)
        places = list(dict.fromkeys(decision.place for decision in self._decisions))
        # One place at a time, since a later one may drop what an earlier one brought in. Then all together.
        for varied in (*([place] for place in places), places):
            self._take_turns(varied, is_cut)
        rankings = [gathering.ranking() for gathering in self._gatherings]
        return [ranking for ranking in rankings if ranking]

    def _followed(self, run: Run, choices: dict[int, Array] | None = None) -> list[Pair]:
        following = Following(self._decisions, choices)
        _attempt(run, Deciding(following, self._products if run is self._exact else None))
        return following.pairs

    def _allow_for_shifts(self) -> None:
        """Where the entries of a top-k attend to each other, a change at its boundary moves all later keys."""
        for index, decision in enumerate(self._decisions[:-1]):
            chosen = variations.across_boundary(decision, self._margin(decision), turn=1)
            if not np.array_equal(chosen, decision.chosen):
                for place, shift in measure_shifts(self._followed(self._exact, {index: chosen})).items():
                    self._margins[place] = dataclasses.replace(self._margins.get(place, Margin()), shift=shift)
                return

    def _take_turns(self, places: Sequence[str], is_cut: bool) -> None:
        def vary(turn: int, decision: Decision, margin: Margin) -> Array:
            if decision.place not in places:
                return decision.chosen
            return variations.in_turn(decision, margin, turn=turn, is_cut=is_cut)

        decisions = [decision for decision in self._decisions if decision.place in places]
        needed = max((variations.turns_needed(decision, self._margin(decision)) for decision in decisions), default=0)
        quiet = 0
        for turn in range(1, _TURNS + 1):
            if turn > needed and (quiet >= _QUIET_TURNS or not is_cut):
                return
            quiet = 0 if self._try(functools.partial(vary, turn)) else quiet + 1

    def _try(self, vary: Vary, *, is_possible: bool = True, is_reordered: bool = False) -> bool:
        """Run a variation, unless it chooses as an earlier one did. Returns whether that showed anything new."""

        def choose(decision: Decision) -> Array:
            return vary(decision, self._margin(decision))

        digest = _digest(map(choose, self._decisions))
        if digest in self._tried:
            return False
        self._tried.add(digest)
        outputs = self._run(choose)
        news = [
            gathering.add(outputs, is_possible=is_possible, is_reordered=is_reordered) for gathering in self._gatherings
        ]
        return any(news)

    def _run(self, choose: Choose) -> Arrays:
        return _attempt(self._exact, Deciding(choose, self._products))

    def _margin(self, decision: Decision) -> Margin:
        return self._margins.get(decision.place, Margin())


def _digest(choices: Iterable[Array]) -> bytes:
    digest = hashlib.sha256()
    for chosen in choices:
        digest.update(repr(chosen.shape).encode() + chosen.tobytes())
    return digest.digest()
