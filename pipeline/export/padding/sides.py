"""Showing that a trace holds on both sides of its branches on a count, whatever the inputs' values.

The code is traced again with some branches flipped to their side for few rows. Given that those rows are few, the usual
trace must have the same terms for its results. Where it has not, `joins` may add what the other side gives.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pipeline.errors import StageError, summary
from pipeline.export import torch_private
from pipeline.export.guards import branches_on_sizes
from pipeline.export.intervals import name_of, value_of
from pipeline.export.padding.emptiness import Branch, Flip, Place, taking_sides
from pipeline.export.padding.joins import Join, add_join, find_joins
from pipeline.export.padding.selections import counted_symbols
from pipeline.export.padding.sizes import SYMBOLIC
from pipeline.export.padding.terms import Table, Terms

_BRANCHES = "branches on whether something was found"
#: Each branch is flipped, and each that only a flip leads to. Of further combinations, so many are.
_MOST_COMBINATIONS = 11


@dataclass(frozen=True)
class _Path:
    """One way through the code."""

    program: ExportedProgram
    branches: Sequence[Branch]

    @property
    def flipped(self) -> list[Branch]:
        return [branch for branch in self.branches if branch.is_flipped]


def with_both_sides(name: str, export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Trace code that may branch on how many rows it has selected.

    Args:
        name: The component's.
        export: Makes a trace. What its last call leaves behind belongs to the result.

    Raises:
        StageError: One graph cannot stand for both sides of a branch.
    """
    usual = _traced(name, export, ())
    if usual.branches:
        proof = _Proof(name, export, usual)
        proof.explore()
        usual = _traced(name, export, ())
        for join in proof.joins:
            add_join(usual.program.graph, join)
        _remove_questions(usual.program)
    lines = [branch.line for branch in usual.branches if branch.threshold.asks_for_any]
    usual.program.graph_module.meta[_BRANCHES] = lines
    return usual.program


def branches_of(program: ExportedProgram) -> list[str]:
    """The lines that ask whether a selection found anything."""
    return list(program.graph_module.meta[_BRANCHES])


def _remove_questions(program: ExportedProgram) -> None:
    """Remove each `nonzero` that has only steered a branch. The assertions of its evident range would keep it."""
    asserted = set().union(*(condition.free_symbols for condition in torch_private.assertions_of(program)))
    graph = program.graph
    for question in graph.find_nodes(op="call_function", target=torch.ops.aten.nonzero.default):
        following = {question: None}
        for node in graph.nodes:
            if not following.keys().isdisjoint(node.all_input_nodes):
                following[node] = None
        _, *users = following
        is_idle = all(name_of(user) == "_assert_scalar" or isinstance(value_of(user), SYMBOLIC) for user in users)
        if is_idle and asserted.isdisjoint(torch_private.sizes_from_values(value_of(question))):
            for node in reversed(following):
                graph.erase_node(node)
    program.graph_module.recompile()


def _traced(name: str, export: Callable[[], ExportedProgram], flips: Collection[Flip]) -> _Path:
    with taking_sides(flips) as branches:
        program = export()
    counted = counted_symbols(program.graph) if branches and not flips else None
    for branch in branches:
        if counted is not None and not branch.threshold.limits.keys() <= counted:
            raise StageError(
                f"{name} cannot be exported: its Python code branches on, or reads, the values of a tensor.\n"
                f"  {branch.line}",
                "Write that with torch.where or other tensor operations.",
            )
    return _Path(program, branches)


class _Proof:
    """Adds joins to the usual trace as it needs them."""

    def __init__(self, name: str, export: Callable[[], ExportedProgram], usual: _Path) -> None:
        self.joins: list[Join] = []
        self._name = name
        self._export = export
        self._usual = usual
        self._paths: list[_Path] = []

    def explore(self) -> None:
        """Flip each place in all its runs, and then together with the places that the code comes to after it."""
        usual_places = _places(self._usual.branches)
        waiting = collections.deque(frozenset([place]) for place in usual_places)
        seen = set(waiting)
        combinations = 0
        while waiting:
            places = waiting.popleft()
            path = self._flipped([(place, None) for place in places])
            if len(places) == 1:
                self._join_runs(path)
            first = path.branches.index(path.flipped[0])
            for place in _places(path.branches[first:]):
                more = places | {place}
                if more not in seen and (place not in usual_places or combinations < _MOST_COMBINATIONS):
                    combinations += 1
                    seen.add(more)
                    waiting.append(more)
        # A join must also hold on the paths that were traced before it was added.
        for path in self._paths:
            self._assert_agrees(path)

    def _join_runs(self, all_runs: _Path) -> None:
        """Flip a place's first run alone, and the next ones for as long as all its runs together disagree."""
        runs = [branch for branch in self._usual.branches if branch.place == all_runs.flipped[0].place]
        for run in runs:
            path = all_runs if len(runs) == 1 else self._flipped([(run.place, run.turn)])
            self._join(run, path)
            self._assert_agrees(path)
            if self._agrees(all_runs):
                return

    def _join(self, run: Branch, path: _Path) -> None:
        """One join at a time, since each may make later ones needless."""
        if len(run.threshold.limits) > 1:
            return
        ((size, most),) = run.threshold.limits.items()
        graph = self._usual.program.graph
        found = find_joins(graph, *self._terms(path), size, most)
        for _ in range(len(found)):
            if found:
                add_join(graph, found[0])
                self.joins.append(found[0])
                found = find_joins(graph, *self._terms(path), size, most)

    def _flipped(self, flips: Sequence[Flip]) -> _Path:
        try:
            path = _traced(self._name, self._export, flips)
        except (GuardOnDataDependentSymNode, MemoryError):
            raise
        except Exception as error:
            raise self._refusal(f"it fails ({summary(error)})", [place for place, _ in flips]) from error
        self._paths.append(path)
        return path

    def _terms(self, path: _Path) -> tuple[Terms, Terms]:
        """Those of the usual trace and of another, where the rows are few that the other takes to be."""
        table = Table()
        # What is learned of a mask also holds for its uses before the selection.
        while True:
            known = len(table.limits)
            other = Terms(path.program, table, path.branches)
            if len(table.limits) == known:
                return Terms(self._usual.program, table, ()), other

    def _agrees(self, path: _Path) -> bool:
        usual, other = self._terms(path)
        return usual.results is other.results

    def _assert_agrees(self, path: _Path) -> None:
        places = _places(path.flipped)
        if not branches_on_sizes(path.program) <= branches_on_sizes(self._usual.program):
            raise self._refusal("it branches on an input's size too", places)
        if not self._agrees(path):
            raise self._refusal("it computes something that its usual code does not", places)

    def _refusal(self, fault: str, places: Sequence[Place]) -> StageError:
        lines = "".join(f"\n  {line}" for line in dict.fromkeys(line for line, _ in places))
        return StageError(
            f"{self._name} cannot be exported: it branches on how many rows it selects. Where it finds nothing, or "
            f"few, {fault}.{lines}",
            "On that side give empty tensors, a constant of the usual shape, or a tensor as it was before the branch. "
            "Or write the branch with torch.where.",
        )


def _places(branches: Sequence[Branch]) -> list[Place]:
    return list(dict.fromkeys(branch.place for branch in branches))
