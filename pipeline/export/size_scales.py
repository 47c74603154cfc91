"""An exact form of a size that is scaled by floats, as in a letterbox's `round(h * min(640 / h, 640 / w))`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch import fx

from pipeline.backends.arrays import Array
from pipeline.export.intervals import value_of
from pipeline.export.resizing.nodes import Operand, Value, where
from pipeline.export.resizing.scaling import Rounding, scaled
from pipeline.export.size_forms import Forms

#: For each of the tracer's symbols, its axis's sizes, along a dimension of that axis's own.
Grid = Mapping[sympy.Symbol, Array]

_ROUNDINGS: dict[object, tuple[Rounding, Callable[[float], int]]] = {
    math.floor: ("down", math.floor),
    math.trunc: ("down", math.trunc),
    math.ceil: ("up", math.ceil),
    round: ("to_even", round),
}
_IN_NUMPY: dict[object, Callable[..., Array]] = {
    operator.add: np.add,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    torch.sym_float: np.asarray,
    torch.sym_min: np.minimum,
    torch.sym_max: np.maximum,
}
#: `scaled` holds for any operands below this.
_LIMIT = 1 << 15


class _Formed(Value):
    """A value whose arithmetic adds its nodes to some `Forms`."""

    def __init__(self, value: ir.Value, forms: Forms) -> None:
        super().__init__(value)
        self._forms = forms

    def new(self, kind: str, *operands: Operand) -> Value:
        inputs = [operand.value if isinstance(operand, Value) else operand for operand in operands]
        return _Formed(self._forms.op(kind, *inputs), self._forms)  # type: ignore[arg-type]


def scaled_size(node: fx.Node, values: Mapping[fx.Node, ir.Value], grid: Grid, forms: Forms) -> ir.Value | None:
    """The form of a rounded product of an integer and a ratio: a quotient of integers, or the least or most of some.

    Before it is rounded, the product may be divided by a whole number, and may have a half added.

    Args:
        node: A result of arithmetic on sizes.
        values: The ONNX value of each traced node.
        grid: The sizes of the axes on which it depends.
        forms: Gets the new nodes.

    Returns:
        `None` for any other result.
    """
    has_digits = any(digits is not None for digits in node.args[1:])
    if node.target not in _ROUNDINGS or has_digits:
        return None
    rounding, in_python = _ROUNDINGS[node.target]
    product: object = node.args[0]
    if rounding == "down" and _is_call(product, operator.add) and 0.5 in _operands(product):
        rounding = "half_up"
        (product,) = (operand for operand in _operands(product) if operand != 0.5)
    unit = 1
    if _is_call(product, operator.truediv):
        product, divisor = _operands(product)
        if not (isinstance(divisor, int | float) and divisor % 1 == 0 and 0 < divisor < _LIMIT):
            return None
        unit = int(divisor)
    unrounded = _on_grid(node.args[0], grid) if _is_call(product, operator.mul) else None
    if unrounded is None:
        return None

    def whole(operand: object) -> Value | None:
        if _is_call(operand, torch.sym_float):
            return whole(*_operands(operand))
        numbers = _on_grid(operand, grid)
        if numbers is None or isinstance(value_of(operand), torch.SymFloat):
            return None
        if not 0 < numbers.min() <= numbers.max() < _LIMIT or numbers.max() % 1:
            return None
        return _Formed(values[operand] if isinstance(operand, fx.Node) else forms.op("Identity", int(numbers)), forms)

    def ratio(operand: object) -> tuple[Value, Value] | None:
        if _is_call(operand, operator.truediv):
            dividend, divisor = map(whole, _operands(operand))
        elif _is_call(operand, torch.sym_min) or _is_call(operand, torch.sym_max):
            first, second = map(ratio, _operands(operand))
            if not (first and second):
                return None
            # Rounding to float64 keeps the order of two quotients.
            is_less = first[0] * second[1] < second[0] * first[1]
            chosen, other = (first, second) if _is_call(operand, torch.sym_min) else (second, first)
            dividend = where(is_less, chosen[0], other[0])
            divisor = where(is_less, chosen[1], other[1])
        else:
            dividend = whole(operand)
            divisor = whole(1)
        return (dividend, divisor) if dividend and divisor else None

    left, right = _operands(product)
    size, scale = (left, right) if whole(left) else (right, left)
    factor = whole(size)
    quotient = ratio(scale)
    if not (factor and quotient):
        return None
    exact = scaled(*quotient, factor, rounding, unit).value
    # TensorRT reserves memory by what it can tell of a size.
    at_least = forms.op("Max", exact, in_python(float(unrounded.min())))
    return forms.op("Min", at_least, in_python(float(unrounded.max())))


def _on_grid(operand: object, grid: Grid) -> Array | None:
    """What Python computes at every size; `None` for any other arithmetic than that of a scale."""
    if not isinstance(operand, fx.Node):
        return np.asarray(operand)
    if operand.target not in _IN_NUMPY:
        size = value_of(operand)
        return grid.get(size.node.expr) if isinstance(size, torch.SymInt) else None
    arguments = [_on_grid(argument, grid) for argument in operand.args]
    return None if any(argument is None for argument in arguments) else _IN_NUMPY[operand.target](*arguments)


def _is_call(operand: object, function: object) -> bool:
    return isinstance(operand, fx.Node) and operand.target is function


def _operands(operand: object) -> tuple[object, ...]:
    return operand.args if isinstance(operand, fx.Node) else ()
