"""Operators that compute a size or a position from another size. `size_arithmetic` then makes their floats exact."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType
from torch import Tensor

from pipeline import patches
from pipeline.export.operators.table import fixes, rewrite, substitute, translation

_aten = torch.ops.aten
_NEAREST = (_aten.upsample_nearest1d.vec, _aten.upsample_nearest2d.vec, _aten.upsample_nearest3d.vec)
_NEAREST_EXACT = (
    _aten._upsample_nearest_exact1d.vec,
    _aten._upsample_nearest_exact2d.vec,
    _aten._upsample_nearest_exact3d.vec,
)
_LINEAR = (_aten.upsample_linear1d.vec, _aten.upsample_bilinear2d.vec, _aten.upsample_trilinear3d.vec)
_CUBIC_SLOPE = -0.75
#: For an image whose sides sum to no more than this, PyTorch takes another kernel for the nearest element.
_SMALL_IMAGE = 128

Sizes = Sequence[int] | None
Factors = Sequence[float] | None


@torch.library.custom_op(
    "enginesmith::spaced",
    mutates_args=(),
    schema="(SymInt count, Scalar start, Scalar end, Scalar step, bool closed, ScalarType dtype) -> Tensor",
)
def _spaced(count: int, start: float, end: float, step: float, closed: bool, dtype: torch.dtype) -> Tensor:
    """`linspace` if `closed`, else `arange`, as one node whose values PyTorch can give for any size."""
    return torch.linspace(start, end, count, dtype=dtype) if closed else torch.arange(start, end, step, dtype=dtype)


_spaced.register_fake(lambda count, start, end, step, closed, dtype: torch.empty(count, dtype=dtype))
SPACED = torch.ops.enginesmith.spaced.default


def _is_symbolic(*numbers: object) -> bool:
    return any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers)


@substitute(patches.FLOOR_DIVISION)
def float_floor_division(original: Callable[..., float], dividend: float, divisor: float) -> float:
    """As Python does, it takes the remainder off first."""
    if isinstance(divisor, Tensor) or not any(
        isinstance(operand, float | torch.SymFloat) for operand in (dividend, divisor)
    ):
        return original(dividend, divisor)
    return torch.sym_float(round((dividend - torch.sym_float(dividend) % torch.sym_float(divisor)) / divisor))


@substitute(patches.REFLECTED_FLOOR_DIVISION)
def reflected_floor_division(original: Callable[..., float], divisor: float, dividend: float) -> float:
    """As for `float_floor_division`."""
    return float_floor_division(lambda *_: original(divisor, dividend), dividend, divisor)


@substitute(patches.MIN_AND_MAX)
def least_or_most_float(original: Callable[..., object], *operands: Any, **options: Any) -> object:
    """With no branch. The result is a float, also where Python's is the integer of `min(scale, 1)`."""
    are_numbers = all(isinstance(operand, int | float | torch.SymFloat) for operand in operands)
    if not (are_numbers and len(operands) > 1 and _is_symbolic(*operands)) or "key" in options:
        return original(*operands, **options)
    choose = torch.sym_max if options["tensor_callable"] is torch.maximum else torch.sym_min
    return functools.reduce(choose, map(torch.sym_float, operands))


@substitute(patches.LINSPACE)
def linspace(
    original: Callable[..., Tensor], start: Tensor | float, end: Tensor | float, steps: int, **options: Any
) -> Tensor:
    """As one `spaced` node, where it depends on a size."""
    if not _is_symbolic(start, end, steps):
        return original(start, end, steps, **options)
    dtype = options.get("dtype") or torch.float32
    if isinstance(start, Tensor) or isinstance(end, Tensor):
        return (start + torch.linspace(0, 1, steps) * (end - start)).to(dtype)
    return SPACED(steps, start, end, (end - start) / torch.sym_max(steps - 1, 1), True, dtype)


def _counts_in_floats(*bounds: float, dtype: torch.dtype | None = None, **_: object) -> bool:
    has_float = any(isinstance(bound, float | torch.SymFloat) for bound in bounds)
    return _is_symbolic(*bounds) and has_float and (dtype is None or dtype.is_floating_point)


@rewrite(_aten.arange.default, _aten.arange.start, _aten.arange.start_step, when=_counts_in_floats)
def float_arange(*bounds: float, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    """ONNX counts the elements in fp32, and adds up the error of the step."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return SPACED(math.ceil((end - start) / step), start, end, step, False, dtype or torch.float32)


@translation(SPACED)
def spaced(
    count: TensorType | int,
    start: TensorType | float,
    end: TensorType | float,
    step: TensorType | float,
    closed: bool,
    dtype: int,
) -> TensorType:
    """The form of `linspace` and `float_arange` that holds but for the last bits."""
    places = _float(op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1)))
    return op.Cast(op.Add(_float(start), op.Mul(places, _float(step))), to=dtype)


@translation(round)
def round_size(number: TensorType, digits: int | None = None) -> TensorType:
    """Python's `round` has no stock form."""
    if digits is None:
        return op.Cast(op.Round(_float(number)), to=ir.DataType.INT64)
    return op.Div(op.Round(op.Mul(_float(number), _float(10**digits))), _float(10**digits))


def _float(number: ir.Value | float) -> ir.Value:
    if isinstance(number, int | float):
        return op.Constant(value_float=float(number))
    return op.Cast(number, to=ir.DataType.FLOAT)


@rewrite(_aten.roll.default, when=lambda self, shifts, dims=(): _is_symbolic(*shifts))
def roll_by_a_size(self: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """The stock form takes a literal shift only."""
    rolled = self if dims else self.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.shape[dim]
        rolled = rolled.index_select(dim, (torch.arange(size) + -shift % size) % size)
    return rolled.reshape(self.shape)


@substitute(patches.ADAPTIVE_AVG_POOL_1D)
def average_to_a_size(original: Callable[..., Tensor], input: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """Its two-dimensional form keeps the size of the result dynamic."""
    (count,) = output_size if isinstance(output_size, Sequence) else [output_size]
    if not _is_symbolic(count):
        return original(input, output_size)
    return _aten._adaptive_avg_pool2d(input.unsqueeze(-2), [1, count]).squeeze(-2)


@rewrite(_aten.adaptive_max_pool2d.default, _aten.adaptive_max_pool3d.default)
def adaptive_max_pool(self: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """ONNX has none. Along each side, this gathers windows of the widest width, each padded with its last element."""
    sides = self.shape[-len(output_size) :]
    indices = torch.arange(math.prod(sides)).reshape(sides).expand(self.shape)
    for dim, count in zip(range(-1, -len(sides) - 1, -1), reversed(output_size), strict=True):
        size = self.shape[dim]
        windows = torch.arange(count)[:, None]
        places = windows * size // count + torch.arange((size - 1) // count + 2)
        places = places.minimum(((windows + 1) * size - 1) // count)
        highest, best = self.movedim(dim, -1)[..., places].max(-1)
        picked = indices.movedim(dim, -1)[..., places].gather(-1, best[..., None])[..., 0]
        self = highest.movedim(-1, dim)
        indices = picked.movedim(-1, dim)
    return self, indices


@substitute(patches.RESIZING)
def resize_by_dynamic_factors(original: Callable[..., Tensor], *arguments: Any, **named: Any) -> Tensor:
    """The operator's factors are plain numbers. Its rewrite takes any, so that is traced in its place."""
    factors = arguments[-1] if arguments else None
    if not (isinstance(factors, list | tuple) and _is_symbolic(*factors)):
        return original(*arguments, **named)
    operator = getattr(_aten, original.__name__).vec
    rewrites = (fix for fix in fixes("rewrite") if operator in fix.operators and fix.applies(*arguments))
    return cast(Tensor, next(rewrites).function(*arguments))


def _is_uneven(self: Tensor, output_size: Sizes, factors: Factors) -> bool:
    """Whether a resize may do more than multiply each side by a whole number."""
    if factors:
        return any(_is_symbolic(factor) or factor % 1 for factor in factors)
    sides = zip(self.shape[2:], output_size or (), strict=True)
    return any(_is_symbolic(size, count) or count % size for size, count in sides)


def _sides(self: Tensor, output_size: Sizes, factors: Factors) -> list[tuple[int, int, int, float]]:
    """For each dimension that is resized: its index, its old size, its new one, and the stride between new elements."""
    sides = list(enumerate(self.shape))[2:]
    if factors:
        return [(dim, size, math.floor(size * by), 1 / by) for (dim, size), by in zip(sides, factors, strict=True)]
    return [(dim, size, count, size / count) for (dim, size), count in zip(sides, output_size or (), strict=True)]


def _take(self: Tensor, dim: int, places: Tensor) -> Tensor:
    return self.index_select(dim, places.long().clamp(min=0).minimum(torch.full((), self.shape[dim] - 1)))


@rewrite(*_NEAREST, when=_is_uneven)
def nearest_resize(self: Tensor, output_size: Sizes, factors: Factors) -> Tensor:
    """ONNX divides where PyTorch multiplies, so at some sizes it picks the neighbour, or gives another length."""
    sides = _sides(self, output_size, factors)
    for dim, size, count, stride in sides:
        places = torch.arange(count).float()
        picked = places * stride
        if factors and len(sides) == 2:
            # That kernel ignores the factor if it leaves a side as it is, or doubles it.
            is_small = torch.full((), sides[0][2] + sides[1][2]) <= _SMALL_IMAGE
            new = torch.full((), count)
            for whole in (1, 2):
                picked = torch.where(is_small & (new == whole * size), places / whole, picked)
        self = _take(self, dim, picked)
    return self


@rewrite(*_NEAREST_EXACT)
def nearest_exact_resize(self: Tensor, output_size: Sizes, factors: Factors) -> Tensor:
    """Torch's decomposition computes the stride in another way than its kernel."""
    for dim, _, count, stride in _sides(self, output_size, factors):
        self = _take(self, dim, (torch.arange(count).float() + 0.5) * stride)
    return self


def _has_uneven_factor(self: Tensor, output_size: Sizes, align_corners: bool, factors: Factors) -> bool:
    return bool(factors) and _is_uneven(self, None, factors)


@rewrite(*_LINEAR, when=_has_uneven_factor)
def linear_resize(self: Tensor, output_size: Sizes, align_corners: bool, factors: Factors) -> Tensor:
    """ONNX computes the new size in fp32, and takes the stride from that size where PyTorch keeps the factor's."""
    dtype = self.dtype
    self = self.float()
    for dim, size, count, stride in _sides(self, None, factors):
        places = _source_places(size, count, stride, align_corners).clamp(min=0)
        places = torch.where(torch.full((), count) == size, torch.arange(count), places)
        past = _along(places - places.floor(), dim, self)
        self = _take(self, dim, places.floor()) * (1 - past) + _take(self, dim, places.floor() + 1) * past
    return self.to(dtype)


@rewrite(_aten.upsample_bicubic2d.vec, when=_has_uneven_factor)
def cubic_resize(self: Tensor, output_size: Sizes, align_corners: bool, factors: Factors) -> Tensor:
    """As for `linear_resize`."""
    dtype = self.dtype
    self = self.float()
    for dim, size, count, stride in _sides(self, None, factors):
        places = _source_places(size, count, stride, align_corners)
        parts = []
        for shift in (-1, 0, 1, 2):
            away = (places.floor() + shift - places).abs()
            if shift in (0, 1):
                weight = ((_CUBIC_SLOPE + 2) * away - (_CUBIC_SLOPE + 3)) * away * away + 1
            else:
                weight = (((away - 5) * away + 8) * away - 4) * _CUBIC_SLOPE
            parts.append(_take(self, dim, places.floor() + shift) * _along(weight, dim, self))
        self = sum(parts[1:], parts[0])
    return self.to(dtype)


def _source_places(size: int, count: int, stride: float, align_corners: bool) -> Tensor:
    places = torch.arange(count).float()
    return places * ((size - 1) / torch.sym_max(count - 1, 1)) if align_corners else (places + 0.5) * stride - 0.5


def _along(values: Tensor, dim: int, like: Tensor) -> Tensor:
    return values[(..., *[None] * (like.ndim - 1 - dim))]
