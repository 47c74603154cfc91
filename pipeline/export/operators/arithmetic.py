"""Functions that have no stock translation, or one that differs from PyTorch for some values."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import NotImplementedType

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.export.operators.integers import as_tensors
from pipeline.export.operators.table import rewrite

_aten = torch.ops.aten


def scan(combine: Callable[[Tensor, Tensor], Tensor], values: Tensor, dim: int) -> Tensor:
    """Combine each element with all before it, in steps that double."""
    row = values.movedim(dim, -1)
    places = torch.arange(row.shape[-1])
    step = 1
    while not statically_known_true(row.shape[-1] <= step) and step < 1 << 31:
        row = torch.where(places >= step, combine(row.index_select(-1, (places - step).clamp(min=0)), row), row)
        step *= 2
    return row.movedim(-1, dim).clone()


@rewrite(_aten._cdist_forward.default)
def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """It has no stock translation."""
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@rewrite(_aten.cummax.default)
def cummax(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """It has no stock translation."""
    row = self.movedim(dim, -1)
    places = torch.arange(self.shape[dim])
    earlier = places <= places[:, None]
    highest = torch.where(earlier, row[..., None, :], row[..., :1, None]).amax(-1)
    last = torch.where(earlier & (row[..., None, :] == highest[..., None]), places, 0).amax(-1)
    return highest.movedim(-1, dim), last.movedim(-1, dim)


@rewrite(_aten.cumprod.default)
def cumprod(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """It has no stock translation."""
    return scan(torch.mul, self.to(dtype or (self.dtype if self.is_floating_point() else torch.int64)), dim)


@rewrite(_aten.remainder.Scalar, _aten.remainder.Tensor, _aten.remainder.Scalar_Tensor)
def remainder(self: Tensor | float, other: Tensor | float) -> Tensor | NotImplementedType:
    """The stock form takes no length as the divisor, and of a large float it leaves only the rounding error."""
    dividend, divisor = as_tensors(self, other)
    if not dividend.is_floating_point():
        return dividend % divisor if isinstance(other, torch.SymInt) else NotImplemented
    rest = dividend.fmod(divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@rewrite(_aten.floor_divide.default)
def floor_divide(self: Tensor, other: Tensor | float) -> Tensor | NotImplementedType:
    """The stock form rounds the quotient of floats down, and PyTorch takes the remainder off first: `1 // 0.1` is 9."""
    dividend, divisor = as_tensors(self, other)
    if not dividend.is_floating_point():
        # The stock form takes no number as the dividend.
        return NotImplemented if isinstance(self, Tensor) else dividend // divisor
    rest = dividend.fmod(divisor)
    is_below = (rest != 0) & ((rest < 0) != (divisor < 0))
    return torch.where(
        divisor == 0, dividend / divisor, ((dividend - rest) / divisor).round() - is_below.to(rest.dtype)
    )


@rewrite(_aten.div.Tensor_mode, _aten.div.Scalar_mode)
def rounded_division(self: Tensor, other: Tensor | float, *, rounding_mode: str | None) -> Tensor:
    """The stock form divides integers as fp32, which is wrong above 2^24."""
    dividend, divisor = as_tensors(self, other)
    if rounding_mode == "floor":
        return dividend // divisor
    if rounding_mode is None:
        return dividend / divisor
    return (
        (dividend / divisor).trunc() if dividend.is_floating_point() else (dividend - dividend.fmod(divisor)) // divisor
    )


@rewrite(_aten.signbit.default)
def signbit(self: Tensor) -> Tensor:
    """The stock form misses minus zero."""
    return (self < 0) | (1 / self < 0)


@rewrite(_aten.copysign.Tensor)
def copysign(self: Tensor, other: Tensor) -> Tensor:
    """It has no stock translation."""
    return torch.where(signbit(other), -1, 1) * (self.abs() * 1.0)


@rewrite(_aten.atan2.default)
def atan2(self: Tensor, other: Tensor) -> Tensor:
    """The stock form gives -pi for pi."""
    rise = self.abs()
    run = other.abs()
    angle = torch.where(rise == run, rise.sign(), rise / run).atan()
    return copysign(torch.where(signbit(other), math.pi - angle, angle), self)


@rewrite(_aten.hypot.default)
def hypot(self: Tensor, other: Tensor) -> Tensor:
    """It has no stock translation. This squares only a ratio, which cannot overflow."""
    long = self.abs().maximum(other.abs())
    short = self.abs().minimum(other.abs())
    return long * (1 + torch.where(long == short, 1, short / long) ** 2).sqrt()


@rewrite(_aten.rsub.Scalar)
def rsub(self: Tensor, other: Tensor | float, alpha: float = 1) -> Tensor:
    """Torch's decomposition of `1.0 - mask` puts the number first, where its own type promotion then fails."""
    dtype = torch.result_type(self, 0.0 if isinstance(other, float | torch.SymFloat) else 0)
    return torch.sub(_aten.full((), other, dtype=dtype), self.to(dtype), alpha=alpha)
