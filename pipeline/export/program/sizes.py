"""The sizes in the whole model's trace, as axes: each formula gets a name, and the range that it really takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import TensorSpec
from pipeline.export.axes import Sizes
from pipeline.export.guards import Domain, axes_of_symbols, function_of
from pipeline.export.size_grids import span_of

#: A number, or an expression of one symbol for each axis of the program's inputs.
Formula: TypeAlias = int | sympy.Expr


class Formulas:
    """Those of one trace. `taken` has the names that a new axis must not get.

    Each of the sizes in `ranged` has no formula, and counts as one more axis of the inputs.
    """

    def __init__(
        self,
        exported: ExportedProgram,
        inputs: Sequence[TensorSpec],
        domain: Domain,
        taken: Collection[str],
        ranged: Mapping[sympy.Expr, AxisRange],
    ) -> None:
        traced = axes_of_symbols(exported, inputs) if domain.ranges else {}
        for index, (symbol, axis) in enumerate(ranged.items(), start=1):
            name = traced[symbol] = f"program_output_{index}"
            observed = [sizes | {name: axis.opt} for sizes in domain.observed]
            domain = Domain({**domain.ranges, name: axis}, domain.derived, observed)
        self._domain = domain
        self._taken = taken
        symbols = {axis: symbol for symbol, axis in traced.items()}
        #: Inputs that share an axis have a symbol each.
        self._shared = {symbol: symbols[axis] for symbol, axis in traced.items()}
        self._axes = {symbol: axis for axis, symbol in symbols.items()}
        self._formulas: dict[str, sympy.Expr] = dict(symbols)
        #: Of the inputs' axes, and of all that were named since.
        self.ranges = dict(domain.ranges)

    def of(self, size: int | torch.SymInt) -> Formula | None:
        """`None` for a size that depends on values."""
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if not expression.free_symbols <= self._shared.keys():
            return None
        expression = expression.xreplace(self._shared)
        return expression if expression.free_symbols else int(expression)

    def shape_of(self, tensor: Tensor) -> tuple[Formula | None, ...]:
        return tuple(map(self.of, tensor.shape))

    def known_name(self, formula: Formula | None) -> int | str | None:
        """A number itself, or the name of an axis of the program's inputs."""
        return formula if isinstance(formula, int) else self._axes.get(formula)

    def name(self, formula: Formula) -> int | str:
        """The axis of a size that a graph takes; or a number, where it is the same over the whole range."""
        if isinstance(formula, int):
            return formula
        for name, known in self._formulas.items():
            if known == formula:
                return name
        axes = self._axes_in([formula])
        sizes = {*self._values(formula, axes, self._points(axes)), *self._ends(formula, axes)}
        if len(sizes) == 1:
            return sizes.pop()
        (usual,) = self._values(formula, axes, [[self._domain.ranges[axis].opt for axis in axes]])
        least = min(sizes)
        step = math.gcd(*(size - least for size in sizes))
        names = (f"program_{axes[0]}_{number}" for number in itertools.count(1))
        name = next(name for name in names if name not in self.ranges and name not in self._taken)
        self._formulas[name] = formula
        self.ranges[name] = AxisRange(least, usual or least + step, max(sizes), step)
        return name

    def domain_of(self, names: Sequence[str]) -> Domain:
        """The sizes that a graph with these axes must accept."""
        derived = [name for name in names if name not in self._domain.ranges or name in self._domain.derived]
        observed = [{name: self._size_at(name, sizes) for name in names} for sizes in self._domain.observed]
        return Domain({name: self.ranges[name] for name in names}, derived, observed)

    def leading_to(self, sizes: Mapping[str, int]) -> Sizes | None:
        """Sizes of the inputs' axes at which a graph's have these; `None` if there are none."""
        axes = self._axes_in(self._formulas[name] for name in sizes)
        points = self._points(axes)
        for name, size in sizes.items():
            values = self._values(self._formulas[name], axes, points)
            points = [point for point, value in zip(points, values, strict=True) if value == size]
        return dict(zip(axes, points[0], strict=True)) if points else None

    def _size_at(self, name: str, sizes: Sizes) -> int:
        return self._values(self._formulas[name], list(sizes), [list(sizes.values())])[0]

    def _axes_in(self, formulas: Iterable[sympy.Expr]) -> list[str]:
        return sorted({self._axes[symbol] for formula in formulas for symbol in formula.free_symbols})

    def _points(self, axes: Sequence[str]) -> Sequence[Sequence[int]]:
        """Axes of the inputs that are tied to each other meet only as they were observed to."""
        if len(self._domain.groups(axes)) < len(axes):
            return [[sizes[axis] for axis in axes] for sizes in self._domain.observed]
        return list(self._domain.product(axes))

    def _ends(self, formula: sympy.Expr, axes: Sequence[str]) -> list[int]:
        """Its least and greatest size, which a spread of points may miss."""
        if self._domain.has_tied(axes):
            return []
        places = {symbol: axes.index(axis) for symbol, axis in self._axes.items() if axis in axes}
        span = span_of(formula, places, [self._domain.ranges[axis].sizes for axis in axes])
        return [span[0], span[-1]] if span else []

    def _values(self, formula: sympy.Expr, axes: Sequence[str], points: Iterable[Sequence[int]]) -> list[int]:
        function = function_of(formula, self._axes, axes)
        return [int(function(*point)) for point in points]
