"""Running the reference with its near ties decided otherwise, to find all that a right engine may give."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.errors import EnginesmithError
from pipeline.export.ranking import variations
from pipeline.export.ranking.candidates import Gathering
from pipeline.export.ranking.decisions import Deciding, Decision
from pipeline.export.ranking.layouts import Layouts, dropping, find_layouts, shuffling
from pipeline.export.ranking.margins import Following, Margin, measure_margins, measure_shifts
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
        self._inexact = reruns.inexact
        #: How many runs have shown a new row, or the loss of one.
        self._news = 0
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
        following = Following(self._decisions)
        self._expected = expected
        self._rounded = _attempt(reruns.inexact, Deciding(following))
        self._margins = measure_margins(following.pairs, precision)
        self._allow_for_shifts()

    def rankings(self) -> list[Ranking]:
        for offset in (0, 1):
            self._try(functools.partial(variations.reversed_ties, offset=offset), self._decisions, is_reordered=True)
        # A row comes or goes with a change of order alone where the model keeps only the first so many.
        is_cut = self._news > 0
        for to_more in (True, False):
            self._try(functools.partial(variations.leaning, to_more=to_more), self._decisions)
        for doubtful in ("all", "none", "others"):
            self._try(functools.partial(variations.surviving, doubtful=doubtful), self._decisions, is_possible=False)
        # One place at a time, since a later one may drop what an earlier one brought in.
        runs = []
        for place in dict.fromkeys(decision.place for decision in self._decisions):
            runs += self._take_turns(_unchanged, self._decisions, {place}, is_cut)
        # What it brought in may have near ties of its own at a later place.
        last_run = len(self._tried) + 2 * _TURNS
        for vary, decisions in runs:
            if len(self._tried) < last_run:
                self._take_turns(vary, decisions, self._places_reached(decisions), is_cut=False)
        self._try_as_pytorch_rounds()
        rankings = [gathering.ranking() for gathering in self._gatherings]
        return [self._with_own_errors(ranking) for ranking in rankings if ranking]

    def _try_as_pytorch_rounds(self) -> None:
        """The choices that set the margins are near ties too. Were they missed, they would widen the limits."""
        if all(margin.is_rounding for margin in self._margins.values()):
            rounded = Deciding(lambda decision: decision.chosen)
            _attempt(self._inexact, rounded)
            if _digest(rounded.choices) not in self._tried:
                self._gather(Deciding(Following(rounded.decisions), self._products))

    def _with_own_errors(self, ranking: Ranking) -> Ranking:
        names = {name for candidates in ranking.lists for name in candidates.leeway} & self._rounded.keys()
        errors = {name: compare.measure(self._rounded[name], self._expected[name]).to_json() for name in sorted(names)}
        return dataclasses.replace(ranking, own_errors=errors)

    def _allow_for_shifts(self) -> None:
        """Where the entries of a top-k attend to each other, a change at its boundary moves all later keys."""
        for index, decision in enumerate(self._decisions[:-1]):
            chosen = variations.across_boundary(decision, self._margin(decision), turn=1)
            if not np.array_equal(chosen, decision.chosen):
                following = Following(self._decisions, {index: chosen})
                _attempt(self._exact, Deciding(following, self._products))
                for place, shift in measure_shifts(following.pairs).items():
                    self._margins[place] = dataclasses.replace(self._margins.get(place, Margin()), shift=shift)
                return

    def _places_reached(self, decisions: Sequence[Decision]) -> set[str]:
        """Those at which a run has other keys than the reference."""
        return {
            decision.place
            for decision, original in itertools.zip_longest(decisions, self._decisions[: len(decisions)])
            if original is None or not np.array_equal(decision.keys, original.keys)
        }

    def _take_turns(
        self, elsewhere: Vary, decisions: Sequence[Decision], places: Collection[str], is_cut: bool
    ) -> list[tuple[Vary, Sequence[Decision]]]:
        """Vary some places of the run that `elsewhere` and `decisions` describe. Returns those of each new run."""

        def vary(turn: int, decision: Decision, margin: Margin) -> Array:
            if decision.place not in places:
                return elsewhere(decision, margin)
            return variations.in_turn(decision, margin, turn=turn, is_cut=is_cut)

        varied = [decision for decision in decisions if decision.place in places]
        needed = max((variations.turns_needed(decision, self._margin(decision)) for decision in varied), default=0)
        runs: list[tuple[Vary, Sequence[Decision]]] = []
        quiet = 0
        for turn in range(1, _TURNS + 1):
            if turn > needed and (quiet >= _QUIET_TURNS or not is_cut):
                break
            news = self._news
            made = self._try(functools.partial(vary, turn), decisions)
            if made:
                runs.append((functools.partial(vary, turn), made))
            quiet = quiet + 1 if self._news == news else 0
        return runs

    def _try(
        self, vary: Vary, decisions: Sequence[Decision], *, is_possible: bool = True, is_reordered: bool = False
    ) -> list[Decision]:
        """Run a variation of the run with these decisions, and return its own. None runs that was tried before."""

        def choose(decision: Decision) -> Array:
            return vary(decision, self._margin(decision))

        digest = _digest(map(choose, decisions))
        if digest in self._tried:
            return []
        self._tried.add(digest)
        deciding = Deciding(choose, self._products)
        self._gather(deciding, is_possible=is_possible, is_reordered=is_reordered)
        return deciding.decisions

    def _gather(self, deciding: Deciding, *, is_possible: bool = True, is_reordered: bool = False) -> None:
        outputs = _attempt(self._exact, deciding)
        self._tried.add(_digest(deciding.choices))
        for gathering in self._gatherings:
            self._news += gathering.add(outputs, is_possible=is_possible, is_reordered=is_reordered)

    def _margin(self, decision: Decision) -> Margin:
        return self._margins.get(decision.place, Margin())


def _unchanged(decision: Decision, _: Margin) -> Array:
    return decision.chosen


def _digest(choices: Iterable[Array]) -> bytes:
    digest = hashlib.sha256()
    for chosen in choices:
        digest.update(repr(chosen.shape).encode() + chosen.tobytes())
    return digest.digest()
