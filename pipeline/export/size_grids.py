"""Evaluating the tracer's expressions in NumPy, at more combinations of sizes than Python could go through."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import sympy
from numpy.typing import NDArray

from pipeline.export.torch_private import SizePrinter

#: As many as there are photos of up to 16,384 pixels an edge.
MOST_COMBINATIONS = 1 << 28
#: So many are evaluated at once, and of those at most `_MOST_FOUND` are reported for each kind of failure.
_BLOCK = 1 << 18
_MOST_FOUND = 256
#: What an expression raises that has a function with no form for arrays, or no result at some sizes.
_NOT_FOR_ARRAYS = (ArithmeticError, AttributeError, NameError, TypeError, ValueError)

Scalar = TypeVar("Scalar", bound=np.generic)
Integers = NDArray[np.int64]
#: For each axis, its sizes, along a dimension of its own.
Block = Sequence[Integers]


class _ArrayPrinter(SizePrinter):
    """Python's own logical operators take no arrays."""

    def _print_And(self, expression: sympy.Basic) -> str:
        return self._call("all", expression)

    def _print_Or(self, expression: sympy.Basic) -> str:
        return self._call("any", expression)

    def _print_Not(self, expression: sympy.Basic) -> str:
        return self._call("negated", expression)

    def _call(self, function: str, expression: sympy.Basic) -> str:
        return f"{function}({', '.join(map(self.doprint, expression.args))})"


def _of_many(function: np.ufunc) -> Callable[..., object]:
    return lambda *operands: functools.reduce(function, operands)


def _to_integers(function: np.ufunc) -> Callable[[object], Integers]:
    return lambda numbers: np.asarray(function(np.asarray(numbers))).astype(np.int64)


#: What the printed source calls, for arrays. Each gives Python's very result.
_FUNCTIONS = {
    "all": _of_many(np.logical_and),
    "any": _of_many(np.logical_or),
    "negated": np.logical_not,
    "min": _of_many(np.minimum),
    "max": _of_many(np.maximum),
    "round": _to_integers(np.rint),
    "math": types.SimpleNamespace(
        floor=_to_integers(np.floor), ceil=_to_integers(np.ceil), trunc=_to_integers(np.trunc), inf=math.inf
    ),
    "torch": types.SimpleNamespace(sym_float=np.float64, _sym_sqrt=np.sqrt),
}


def failing_sizes(
    condition: sympy.Basic,
    places: Mapping[sympy.Symbol, int],
    ranges: Sequence[range],
    excuses: Sequence[sympy.Basic] = (),
) -> list[tuple[int, ...]] | None:
    """Search every combination of some axes' sizes for those at which a condition is false.

    Args:
        condition: Over the tracer's symbols.
        places: For each symbol, the index of its axis.
        ranges: The sizes of each axis.
        excuses: Other conditions. If it fails anywhere that none of these holds, the result has such a place.

    Returns:
        All of them if they are few, and otherwise some from each part of the range. `None` if the combinations are too
        many, or if NumPy cannot compute the condition at all of them.
    """
    if math.prod(map(len, ranges)) > MOST_COMBINATIONS:
        return None
    holds = _on_blocks(condition, places, np.bool_)
    excusing = [_on_blocks(excuse, places, np.bool_) for excuse in excuses]
    found: set[tuple[int, ...]] = set()
    try:
        for block in _blocks(ranges):
            fails = ~holds(block)
            if fails.any():
                found.update(_some_of(block, fails))
                for is_excused in excusing:
                    fails &= ~is_excused(block)
                found.update(_some_of(block, fails))
    except _NOT_FOR_ARRAYS:
        return None
    return sorted(found)


def span_of(formula: sympy.Expr, places: Mapping[sympy.Symbol, int], ranges: Sequence[range]) -> range | None:
    """The integers from a formula's least value to its greatest. The rest is as for `failing_sizes`."""
    if math.prod(map(len, ranges)) > MOST_COMBINATIONS:
        return None
    ends = []
    try:
        for values in map(_on_blocks(formula, places, np.int64), _blocks(ranges)):
            ends += [int(values.min()), int(values.max())]
    except _NOT_FOR_ARRAYS:
        return None
    return range(min(ends), max(ends) + 1)


def _on_blocks(
    expression: sympy.Basic, places: Mapping[sympy.Symbol, int], dtype: type[Scalar]
) -> Callable[[Block], NDArray[Scalar]]:
    # The source holds only what torch's own printer wrote.
    source = compile(_ArrayPrinter().doprint(expression), "<sizes>", "eval")

    def evaluate(block: Block) -> NDArray[Scalar]:
        sizes = {str(symbol): block[places[symbol]] for symbol in expression.free_symbols}
        with np.errstate(divide="raise", over="raise", invalid="raise"):
            result = eval(source, _FUNCTIONS | sizes)
        return np.broadcast_to(np.asarray(result, dtype), [axis.size for axis in block])

    return evaluate


def _blocks(ranges: Sequence[range]) -> Iterator[Block]:
    if math.prod(map(len, ranges)) <= _BLOCK:
        yield np.ix_(*(np.arange(sizes.start, sizes.stop, sizes.step) for sizes in ranges))
        return
    lengths = list(map(len, ranges))
    longest = lengths.index(max(lengths))
    middle = lengths[longest] // 2
    for half in (ranges[longest][:middle], ranges[longest][middle:]):
        yield from _blocks([*ranges[:longest], half, *ranges[longest + 1 :]])


def _some_of(block: Block, is_wanted: NDArray[np.bool_]) -> Iterator[tuple[int, ...]]:
    wanted = np.flatnonzero(is_wanted)
    chosen = wanted[np.linspace(0, wanted.size - 1, min(wanted.size, _MOST_FOUND), dtype=np.int64)]
    indices = np.unravel_index(chosen, is_wanted.shape)
    columns = [axis.ravel()[index].tolist() for axis, index in zip(block, indices, strict=True)]
    return zip(*columns, strict=True)
