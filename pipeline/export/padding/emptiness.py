"""Tracing code that asks how many rows were found: `if boxes.numel() == 0`, and `len(boxes)`.

The trace takes the side for "some". Verification then shows that this side gives the other's answer for none.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    statically_known_false,
    statically_known_true,
)

from pipeline import patches
from pipeline.errors import StageError
from pipeline.export.frames import current_line, is_framework
from pipeline.export.padding.selections import counted_symbols, shortened_symbols

T = TypeVar("T")
_BRANCHES = "branches on whether something was found"


@dataclass(frozen=True)
class Branch:
    """One that was taken as if something had been found."""

    line: str
    #: The tracer's node of its condition.
    condition: Any


def answer_for_some(condition: sympy.Basic) -> bool | None:
    """A condition's value, if that is the same for any number of rows but none."""
    if not isinstance(condition, sympy.core.relational.Relational):
        return None
    total, limit = condition.args if condition.rhs.is_Integer else condition.args[::-1]
    kinds = {type(part).__name__ for part in sympy.preorder_traversal(total) if part.args}
    grows = kinds <= {"Add", "Mul", "Min"} and all(number > 0 for number in total.atoms(sympy.Number))
    if not (grows and limit in (0, 1)):
        return None
    none, one, many = (bool(condition.xreplace({total: sympy.Integer(size)})) for size in (0, 1, 2))
    return one if none != one == many else None


@contextlib.contextmanager
def assuming_some() -> Iterator[list[Branch]]:
    """Within the block, the tracer takes such branches, and learns nothing from them. Gives those that it took."""
    branches: list[Branch] = []

    def answering(original: Any) -> property:
        # A wrapper would lie on the stack, where the tracer looks for the line of each guard.
        def guard_bool(condition: Any) -> Callable[..., bool]:
            answer = _open_answer(condition)
            if answer is None:
                return original.__get__(condition)
            branches.append(Branch(current_line(), condition))
            return lambda *_: answer

        return property(guard_bool)

    with patches.applied(patches.BRANCH_ON_A_SIZE, answering):
        yield branches


def _open_answer(condition: Any) -> bool | None:
    """The answer for "some", unless the tracer knows it, or will make an assertion of it."""
    if condition.has_hint():
        return None
    answer = answer_for_some(condition.expr)
    ranges = [condition.shape_env.var_to_range[symbol] for symbol in condition.expr.free_symbols]
    if answer is None or any(known.lower < 0 for known in ranges):
        return None
    value = torch.SymBool(condition)
    is_known = statically_known_true(value) or statically_known_false(value)
    return None if is_known or re.search(r":\d+ +assert\b", current_line()) else answer


def note_branches(name: str, branches: Sequence[Branch], program: ExportedProgram) -> None:
    """Keep the branches' lines with their trace.

    Raises:
        StageError: One is on a number that emptying the selections would not prove.
    """
    counted = counted_symbols(program.graph) if branches else set()
    shortened = shortened_symbols(program.graph) if branches else set()
    for branch in branches:
        if not branch.condition.expr.free_symbols <= counted:
            raise StageError(
                f"{name} cannot be exported: its Python code branches on, or reads, the values of a tensor.\n"
                f"  {branch.line}",
                "Write that with torch.where or other tensor operations.",
            )
        if branch.condition.expr.free_symbols & shortened:
            raise StageError(
                f"{name} cannot be exported: it branches on the size of a part of the rows that it selects.\n"
                f"  {branch.line}",
                "Ask only whether the selection itself is empty, or write that branch with torch.where.",
            )
    program.graph_module.meta[_BRANCHES] = [branch.line for branch in branches]


def branches_of(program: ExportedProgram) -> list[str]:
    """The lines that ask whether a selection found anything. The trace has only their sides for "yes"."""
    return list(program.graph_module.meta[_BRANCHES])


def with_dynamic_len(export: Callable[[], T]) -> T:
    """Trace again for each module that calls `len` on selected rows. Python makes its own give a plain number."""
    with contextlib.ExitStack() as stack:
        while True:
            try:
                return export()
            except GuardOnDataDependentSymNode as error:
                scope = _scope_calling_len(error)
                if scope is None or "len" in scope:
                    raise
                scope["len"] = _len
                stack.callback(scope.pop, "len")


def _scope_calling_len(error: BaseException) -> dict[str, object] | None:
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not is_framework(file):
            line = traceback.FrameSummary(file, number, "").line or ""
            return frame.f_globals if re.search(r"(?<![\w.])len\(", line) else None
    return None


def _len(value: Sized) -> int:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)
