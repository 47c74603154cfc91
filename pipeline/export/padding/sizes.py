"""The bound and the true count of each size in a traced graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.types import IntLikeType

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NoRule(Exception):
    """An operation that cannot be computed on padded rows. Its text, if it has one, is a remedy."""


def formula_of(size: object) -> sympy.Basic:
    """A size of the old trace. Computing with the size itself would add to the trace that is under way."""
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def as_tensor(number: Any) -> Tensor:
    return number if isinstance(number, Tensor) else torch.full((), number, dtype=torch.int64)


def lesser(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return torch.minimum(as_tensor(first), as_tensor(second))
    return torch.sym_min(first, second)


def greater(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return torch.maximum(as_tensor(first), as_tensor(second))
    return torch.sym_max(first, second)


#: By the name of the tracer's function. A count of 0 as a divisor would stop an engine.
_OF_TWO: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": lesser,
    "Max": greater,
    "FloorDiv": lambda first, second: first // greater(second, 1),
    "CleanDiv": lambda first, second: first // greater(second, 1),
    "Mod": lambda first, second: first % greater(second, 1),
    "PythonMod": lambda first, second: first % greater(second, 1),
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Pow": operator.pow,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
}
_OF_ONE: dict[str, Callable[[Any], Any]] = {"ToFloat": lambda number: number * 1.0, "Not": torch.logical_not}


class Sizes:
    """What the formulas of the old trace stand for in the new one. Dimensions of one formula have one bound."""

    def __init__(self) -> None:
        self._bounds: dict[sympy.Basic, IntLikeType] = {}
        #: A number for a formula that follows from shapes, and a tensor for one that is counted.
        self._values: dict[sympy.Basic, Any] = {}

    def is_counted(self, formula: sympy.Basic) -> bool:
        return not self._bounds.keys().isdisjoint(formula.free_symbols)

    def is_new(self, formula: sympy.Basic) -> bool:
        return bool(formula.is_Symbol) and formula not in self._values

    def add_count(self, symbol: sympy.Basic, count: Tensor, bound: IntLikeType) -> None:
        self._bounds[symbol] = bound
        self._values[symbol] = count

    def add_number(self, formula: sympy.Basic, number: object) -> None:
        if formula.free_symbols:
            self._values.setdefault(formula, number)

    def value(self, formula: sympy.Basic) -> Any:
        """The true value: a tensor if it is counted, and else a number. Raises `NoRule` for an unknown function."""
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if formula in (sympy.true, sympy.false):
            return bool(formula)
        if formula not in self._values:
            name = type(formula).__name__
            operands = [self.value(operand) for operand in formula.args]
            if name in _OF_ONE:
                self._values[formula] = _OF_ONE[name](*operands)
            elif name in _OF_TWO:
                self._values[formula] = functools.reduce(_OF_TWO[name], operands)
            else:
                raise NoRule("Compute with a tensor in place of that number, such as mask.sum().")
        return self._values[formula]

    def bound(self, formula: sympy.Basic, *, is_upper: bool = True) -> Any:
        """The most, or else the least, that a size can be. Raises `NoRule` if that is not evident."""
        if not self.is_counted(formula):
            return self.value(formula)
        if formula.is_Symbol:
            return self._bounds[formula] if is_upper else 0
        name = type(formula).__name__
        if formula.could_extract_minus_sign() and formula.is_Mul:
            return -self.bound(-formula, is_upper=not is_upper)
        if name in ("Add", "Mul", "Min", "Max"):
            return functools.reduce(_OF_TWO[name], [self.bound(part, is_upper=is_upper) for part in formula.args])
        if name in ("FloorDiv", "CleanDiv"):
            dividend, divisor = formula.args
            return _OF_TWO[name](self.bound(dividend, is_upper=is_upper), self.bound(divisor, is_upper=not is_upper))
        raise NoRule("Compute that size with sums, products, min and max.")
