"""Running the reference with its near ties decided otherwise, to find all that a right engine may give.

For each sample:

1. Run the reference, and note each of its decisions: a top-k, a sort, an argmax, a threshold or a suppression.
2. Run it with an engine's rounding. How far the keys of a decision move gives its margin (`margins.py`).
3. Run the reference again for each way to decide within those margins (`variations.py`).
4. Collect the rows of all these runs, and the orders in which they came (`candidates.py`).
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.export.ranking import variations
from pipeline.export.ranking.candidates import RankingCollector, RunKind
from pipeline.export.ranking.decisions import Deciding, Decision, as_pytorch
from pipeline.export.ranking.layouts import layouts_of
from pipeline.export.ranking.margins import Following, Margin, measure_margins, measure_shifts
from pipeline.export.ranking.reruns import Reruns, attempt
from pipeline.export.ranking.substitutes import Suppression
from pipeline.measures.rows import lists_of
from pipeline.pace import counted
from pipeline.store.rankings import Layouts, Ranking
from pipeline.store.samples import Arrays, Sample

#: Gives another choice for a decision, within its margin.
Vary = Callable[[Decision, Margin], Array]

#: The most runs in which the tied entries of one place take turns. An entry that gets no turn is not allowed.
_TURNS = 32
#: Where a list is cut at an unknown place, they go on until so many in a row have shown nothing new.
_QUIET_TURNS = 4


def with_rankings(samples: Sequence[Sample], reruns: Sequence[Reruns], precision: str) -> Sequence[Sample]:
    """Note with each sample what its near ties allow.

    Args:
        samples: With their whole outputs.
        reruns: For each sample.
        precision: The engine's, as `compare.limits_for` takes it.

    Returns:
        The samples with their `rankings`. If no output is a ranked list, as with a router of experts, `samples` itself.
    """
    if all(sample.outputs.keys() == set(sample.masks) for sample in samples):
        return samples  # They have no rows, and the search would keep each class's score for each pixel.
    filled = [sum(np.count_nonzero(value) for value in sample.outputs.values()) for sample in samples]
    fullest = filled.index(max(filled))
    layouts = layouts_of(samples[fullest].outputs, reruns[fullest].exact)
    if not layouts:
        return samples
    noted = []
    for sample, rerun in counted(list(zip(samples, reruns, strict=True)), "samples searched for near ties"):
        rankings = _Search(sample.outputs, rerun, layouts, precision).rankings()
        noted.append(dataclasses.replace(sample, rankings=rankings))
    return noted


@dataclass(frozen=True)
class _Run:
    """One that was made: how it chose, and the decisions that it met."""

    vary: Vary
    decisions: Sequence[Decision]


class _Search:
    """For one sample. Making it takes the first two of the module's steps, and `rankings` takes the others."""

    def __init__(self, expected: Arrays, reruns: Reruns, layouts: Sequence[Layouts], precision: str) -> None:
        self._expected = expected
        self._reruns = reruns
        self._collectors = []
        for shared in layouts:
            lists = lists_of(expected, shared)
            if lists:
                self._collectors.append(RankingCollector(expected, shared, lists))
        #: How many runs have shown a new row, or the loss of one.
        self._changed_runs = 0
        #: The results of the reference's layers, which later runs reuse.
        self._products: list[Tensor] = []

        reference = Deciding(as_pytorch, self._products)
        attempt(reruns.exact, reference)
        self._reference = _Run(lambda decision, _: decision.chosen, reference.decisions)
        #: A digest of the choices of each run so far.
        self._tried = {_digest(reference.choices)}

        following = Following(reference.decisions)
        #: The result with an engine's rounding, but with the reference's choices.
        self._rounded = attempt(reruns.inexact, Deciding(following))
        self._margins = measure_margins(following.pairs, precision)
        self._widen_margins_by_shifts()
        self._add(expected, reference, "possible")

    def rankings(self) -> list[Ranking]:
        self._try_other_orders()
        # A row comes or goes with a change of order alone where the model keeps only the first so many.
        is_cut = self._changed_runs > 0
        self._try_most_and_fewest_rows()
        runs = self._try_each_place(is_cut)
        self._try_later_places(runs)
        self._try_pytorchs_rounded_choices()
        rankings = [collector.ranking() for collector in self._collectors]
        return [self._with_own_errors(ranking) for ranking in rankings if ranking]

    def _widen_margins_by_shifts(self) -> None:
        """Where the entries of a top-k attend to each other, a change at its boundary moves all later keys."""
        decisions = self._reference.decisions
        for index, decision in enumerate(decisions[:-1]):
            chosen = variations.across_boundary(decision, self._margin(decision), turn=1)
            if np.array_equal(chosen, decision.chosen):
                continue
            following = Following(decisions, {index: chosen})
            attempt(self._reruns.exact, Deciding(following, self._products))
            for place, shift in measure_shifts(following.pairs).items():
                self._margins[place] = dataclasses.replace(self._margins.get(place, Margin()), shift=shift)
            return

    def _try_other_orders(self) -> None:
        for offset in (0, 1):
            self._try(functools.partial(variations.reversed_ties, offset=offset), self._reference, "reordered")

    def _try_most_and_fewest_rows(self) -> None:
        for to_more in (True, False):
            self._try(functools.partial(variations.leaning, to_more=to_more), self._reference, "possible")
        for doubtful in ("all", "none", "others"):
            self._try(functools.partial(variations.surviving, doubtful=doubtful), self._reference, "combined")

    def _try_each_place(self, is_cut: bool) -> list[_Run]:
        """One at a time, since a later one may drop what an earlier one brought in."""
        runs = []
        for place in dict.fromkeys(decision.place for decision in self._reference.decisions):
            runs += self._take_turns(self._reference, {place}, is_cut)
        return runs

    def _try_later_places(self, runs: Sequence[_Run]) -> None:
        """What one place brought in may have near ties of its own at a later one."""
        most_runs = len(self._tried) + 2 * _TURNS
        for run in runs:
            if len(self._tried) < most_runs:
                self._take_turns(run, _places_with_other_keys(run, self._reference), is_cut=False)

    def _try_pytorchs_rounded_choices(self) -> None:
        """The choices that set the margins are near ties too. Were they missed, they would widen the limits."""
        if not all(margin.is_rounding for margin in self._margins.values()):
            return
        rounded = Deciding(as_pytorch)
        attempt(self._reruns.inexact, rounded)
        if _digest(rounded.choices) not in self._tried:
            self._collect(Deciding(Following(rounded.decisions), self._products), "possible")

    def _take_turns(self, base: _Run, places: Collection[str], is_cut: bool) -> list[_Run]:
        """Choose as `base` did, but have the tied entries at some places take turns. Returns the new runs."""

        def vary(turn: int, decision: Decision, margin: Margin) -> Array:
            if decision.place not in places:
                return base.vary(decision, margin)
            return variations.in_turn(decision, margin, turn=turn, is_cut=is_cut)

        varied = [decision for decision in base.decisions if decision.place in places]
        needed = max((variations.turns_needed(decision, self._margin(decision)) for decision in varied), default=0)
        runs = []
        quiet_turns = 0
        for turn in range(1, _TURNS + 1):
            may_show_more = is_cut and quiet_turns < _QUIET_TURNS
            if turn > needed and not may_show_more:
                break
            changed_before = self._changed_runs
            run = self._try(functools.partial(vary, turn), base, "possible")
            if run:
                runs.append(run)
            quiet_turns = quiet_turns + 1 if self._changed_runs == changed_before else 0
        return runs

    def _try(self, vary: Vary, base: _Run, kind: RunKind) -> _Run | None:
        """Make a run, unless its choices for the decisions of `base` are those of an earlier one."""

        def choose(decision: Decision) -> Array:
            return vary(decision, self._margin(decision))

        digest = _digest(map(choose, base.decisions))
        if digest in self._tried:
            return None
        self._tried.add(digest)
        deciding = Deciding(choose, self._products)
        self._collect(deciding, kind)
        return _Run(vary, deciding.decisions)

    def _collect(self, deciding: Deciding, kind: RunKind) -> None:
        outputs = attempt(self._reruns.exact, deciding)
        self._tried.add(_digest(deciding.choices))
        self._add(outputs, deciding, kind)

    def _add(self, outputs: Arrays, deciding: Deciding, kind: RunKind) -> None:
        suppressions = [
            Suppression(decision, chosen[0], self._margin(decision))
            for decision, chosen in zip(deciding.decisions, deciding.choices, strict=False)
            if decision.kind == "suppression"
        ]
        changes = [collector.add(outputs, kind, suppressions) for collector in self._collectors]
        self._changed_runs += any(changes)

    def _margin(self, decision: Decision) -> Margin:
        return self._margins.get(decision.place, Margin())

    def _with_own_errors(self, ranking: Ranking) -> Ranking:
        """For the outputs with leeway, which would hide PyTorch's own error."""
        names = {name for candidates in ranking.lists for name in candidates.leeway} & self._rounded.keys()
        errors = {name: compare.measure(self._rounded[name], self._expected[name]).to_json() for name in sorted(names)}
        return dataclasses.replace(ranking, own_errors=errors)


def _places_with_other_keys(run: _Run, reference: _Run) -> set[str]:
    places = {decision.place for decision in run.decisions[len(reference.decisions) :]}
    for decision, original in zip(run.decisions, reference.decisions, strict=False):
        if not np.array_equal(decision.keys, original.keys):
            places.add(decision.place)
    return places


def _digest(choices: Iterable[Array]) -> bytes:
    digest = hashlib.sha256()
    for chosen in choices:
        digest.update(repr(chosen.shape).encode() + chosen.tobytes())
    return digest.digest()
