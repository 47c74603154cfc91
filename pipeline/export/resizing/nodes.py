"""ONNX nodes, written as arithmetic. A formula in these runs on NumPy's integers too, and so can be checked there."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnxscript import opset18 as op


class Value:
    """A value of the graph that is being translated. `//` and `%` are for integers that are not negative."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def new(self, kind: str, *operands: Operand) -> Value:
        """Add a node to this value's graph."""
        return node(kind, *operands)

    def __add__(self, other: Operand) -> Value:
        return self.new("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.new("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self.new("Mul", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        return self.new("Div", self, other)

    def __rfloordiv__(self, other: int) -> Value:
        return self.new("Div", other, self)

    def __mod__(self, other: Operand) -> Value:
        return self - self // other * other

    def __lt__(self, other: Operand) -> Value:
        return self.new("Less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.new("Greater", self, other)

    def __and__(self, other: Value) -> Value:
        return self.new("And", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


#: A Python `int` stands for an int64, and a `float` for a float32.
Operand = Value | ArrayLike
#: One size in the graph, or many in NumPy.
Sizes = TypeVar("Sizes", Value, NDArray[np.int64])


def node(kind: str, *operands: Operand, **attributes: object) -> Value:
    """Add a node with one output."""
    inputs = [operand.value if isinstance(operand, Value) else constant(operand).value for operand in operands]
    return Value(getattr(op, kind)(*inputs, **attributes))


def constant(numbers: ArrayLike) -> Value:
    """Add some numbers, in int64 or in float32."""
    array = np.asarray(numbers)
    made: Any = op.Constant(value=ir.tensor(array.astype(np.float32 if array.dtype.kind == "f" else np.int64)))
    return Value(made)


def where(condition: Sizes | NDArray[np.bool_], chosen: Sizes | int, otherwise: Sizes | int) -> Sizes:
    """As `numpy.where`."""
    choose: Any = functools.partial(condition.new, "Where") if isinstance(condition, Value) else np.where
    return choose(condition, chosen, otherwise)


def clipped(value: Value, least: Operand, most: Operand) -> Value:
    """As `numpy.clip`. TensorRT's own `Clip` takes only constant bounds."""
    return node("Min", node("Max", value, least), most)


def size_of(tensor: Value, dimension: int) -> Value:
    """The size of one dimension, as a number."""
    return node("Gather", node("Shape", tensor), dimension)


def reshaped(tensor: Value, *sizes: Value | int) -> Value:
    """As `numpy.reshape`."""
    return node("Reshape", tensor, node("Concat", *(node("Reshape", size, [1]) for size in sizes), axis=0))


def arange(count: Value | int) -> Value:
    """As `numpy.arange`."""
    return node("Range", 0, count, 1)


def as_float(value: Value) -> Value:
    """In float32."""
    return node("Cast", value, to=ir.DataType.FLOAT)
