"""Tracing code that branches on how many rows were found: `if boxes.numel() == 0`, or `if len(boxes) > 300`.

The usual trace takes the side for many rows. `sides` traces the side for few too, and shows that the two agree.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_false, statically_known_true

from pipeline import patches
from pipeline.export import torch_private
from pipeline.export.frames import current_instruction, current_line

#: A branch's line, and its instruction among those of that line's function.
Place = tuple[str, int]
#: A place, and which of its runs, or with `None` all of them.
Flip = tuple[Place, int | None]


@dataclass(frozen=True)
class Threshold:
    """A condition that has one value for few rows, and the other for more."""

    #: The most that each size can be on the side for few.
    limits: Mapping[sympy.Basic, int]
    answer_for_many: bool

    @property
    def asks_for_any(self) -> bool:
        return not any(self.limits.values())


@dataclass(frozen=True)
class Branch:
    """One run of a branch in a trace."""

    place: Place
    #: How often the trace had come to that place before.
    turn: int
    threshold: Threshold
    #: Whether the trace took the side for few rows.
    is_flipped: bool

    @property
    def line(self) -> str:
        return self.place[0]


def threshold_of(condition: sympy.Basic) -> Threshold | None:
    """`None` unless a condition compares one size with a number, or asks whether some sizes are all zero."""
    if not isinstance(condition, sympy.core.relational.Relational):
        return None
    total, number = condition.args if condition.rhs.is_Integer else condition.args[::-1]
    if not number.is_Integer or number < 0:
        return None
    sizes = range(max(number - 1, 0), number + 2)
    answers = [bool(condition.xreplace({total: sympy.Integer(size)})) for size in sizes]
    few = [size for size, answer in zip(sizes, answers, strict=True) if answer != answers[-1]]
    if sizes[0] not in few:
        return None
    most = max(few)
    # `rows[:300]` has few rows just where `rows` has.
    uncut = [part for part in total.args if not (part.is_Integer and part > most)]
    if type(total).__name__ == "Min" and len(uncut) == 1:
        total = uncut[0]
    if not (total.is_Symbol or (most == 0 and _is_zero_only_for_zeros(total))):
        return None
    return Threshold(dict.fromkeys(total.free_symbols, most), answers[-1])


def _is_zero_only_for_zeros(total: sympy.Basic) -> bool:
    kinds = {type(part).__name__ for part in sympy.preorder_traversal(total) if part.args}
    if not kinds <= {"Add", "Mul", "Min"} or any(number <= 0 for number in total.atoms(sympy.Number)):
        return False
    zeros = dict.fromkeys(total.free_symbols, sympy.Integer(0))
    return total.xreplace(zeros) == 0 and all(total.xreplace(zeros | {symbol: sympy.Integer(1)}) for symbol in zeros)


@contextlib.contextmanager
def taking_sides(flips: Collection[Flip] = (), *, only_for_any: bool = False) -> Iterator[list[Branch]]:
    """Within the block, the tracer takes the side for many rows of each branch, and learns nothing from that.

    Args:
        flips: Where it takes the side for few, and learns that they are few.
        only_for_any: Whether to leave the branches that ask for more than "any" to the tracer, which refuses them.

    Yields:
        The branches that it took, without those that ask the same as an earlier one.
    """
    branches: list[Branch] = []

    def answer(condition: Any, threshold: Threshold) -> bool:
        if any(branch.threshold.limits == threshold.limits and not branch.is_flipped for branch in branches):
            return threshold.answer_for_many
        place = current_line(), current_instruction()
        turn = sum(branch.place == place for branch in branches)
        is_flipped = (place, turn) in flips or (place, None) in flips
        branches.append(Branch(place, turn, threshold, is_flipped))
        if is_flipped:
            torch_private.assume_at_most(condition.shape_env, threshold.limits)
        return threshold.answer_for_many != is_flipped

    def answering(original: Any) -> property:
        # A wrapper would lie on the stack, where the tracer looks for the line of each guard.
        def guard_bool(condition: Any) -> Callable[..., bool]:
            threshold = _open_threshold(condition)
            if threshold is None or (only_for_any and not threshold.asks_for_any):
                return original.__get__(condition)
            return lambda *_: answer(condition, threshold)

        return property(guard_bool)

    with patches.applied(patches.BRANCH_ON_A_SIZE, answering):
        yield branches


def _open_threshold(condition: Any) -> Threshold | None:
    """That of a condition, unless the tracer knows the answer, or will make an assertion of it."""
    if condition.has_hint():
        return None
    threshold = threshold_of(condition.expr)
    ranges = [condition.shape_env.var_to_range[symbol] for symbol in condition.expr.free_symbols]
    if threshold is None or any(known.lower < 0 for known in ranges):
        return None
    value = torch.SymBool(condition)
    is_known = statically_known_true(value) or statically_known_false(value)
    return None if is_known or re.search(r":\d+ +assert\b", current_line()) else threshold
