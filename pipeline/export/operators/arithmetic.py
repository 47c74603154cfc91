"""Functions that have no stock translation, or one that loses small results or overflows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pipeline.export.operators.table import rewrite

_aten = torch.ops.aten
#: Below this, four terms of a series are exact in fp32, while `1 + x` has lost digits.
_SMALL = 0.03


@rewrite(_aten.log1p.default)
def log1p(self: Tensor) -> Tensor:
    """The stock form is `log(1 + x)`, which loses a small x."""
    x = self.float()
    result = torch.where(x.abs() < _SMALL, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), (1 + x).log())
    return result.to(self.dtype) if self.is_floating_point() else result


@rewrite(_aten.expm1.default)
def expm1(self: Tensor) -> Tensor:
    """The stock form is `exp(x) - 1`, which loses a small x."""
    x = self.float()
    result = torch.where(x.abs() < _SMALL, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), x.exp() - 1)
    return result.to(self.dtype) if self.is_floating_point() else result


@rewrite(_aten.log_sigmoid.default)
def log_sigmoid(self: Tensor) -> Tensor:
    """The stock form gives minus infinity once the sigmoid rounds to 0."""
    return self.clamp(max=0) - log1p((-self.abs()).exp())


@rewrite(_aten._cdist_forward.default)
def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """It has no stock translation."""
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@rewrite(_aten.median.dim)
def median(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """It has no stock translation."""
    middle = (self.shape[dim] - 1) // 2
    picked = (each.select(dim, middle) for each in self.sort(dim))
    return tuple(each.unsqueeze(dim) if keepdim else each for each in picked)


@rewrite(_aten.cummax.default)
def cummax(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """It has no stock translation."""
    row, places = self.movedim(dim, -1), torch.arange(self.shape[dim])
    earlier = places <= places[:, None]
    highest = torch.where(earlier, row[..., None, :], row[..., :1, None]).amax(-1)
    last = torch.where(earlier & (row[..., None, :] == highest[..., None]), places, 0).amax(-1)
    return highest.movedim(-1, dim), last.movedim(-1, dim)


@rewrite(_aten.cumprod.default)
def cumprod(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """It has no stock translation."""
    row, places = self.movedim(dim, -1).to(dtype or self.dtype), torch.arange(self.shape[dim])
    return torch.where(places <= places[:, None], row[..., None, :], 1).prod(-1).movedim(-1, dim)


@rewrite(_aten.bitwise_and.Scalar)
def low_bits(self: Tensor, other: int) -> Any:
    """TensorRT has no bit operations on integers."""
    is_low_bits = (
        self.dtype != torch.bool
        and type(other) is int
        and 0 <= other < torch.iinfo(self.dtype).max
        and not other & (other + 1)
    )
    return self % (other + 1) if is_low_bits else NotImplemented


@rewrite(_aten.remainder.Scalar)
def remainder(self: Tensor, other: Any) -> Any:
    """The stock translation takes a literal only, not a length."""
    return self % _aten.full((), other, dtype=self.dtype) if isinstance(other, torch.SymInt) else NotImplemented


@rewrite(_aten.rsub.Scalar)
def rsub(self: Tensor, other: Any, alpha: float = 1) -> Tensor:
    """Torch's decomposition of `1.0 - mask` puts the number first, where its own type promotion then fails."""
    dtype = torch.result_type(self, 0.0 if isinstance(other, float | torch.SymFloat) else 0)
    return torch.sub(_aten.full((), other, dtype=dtype), self.to(dtype), alpha=alpha)


@rewrite(_aten.__rshift__.Scalar)
def right_shift(self: Tensor, other: int) -> Tensor:
    """TensorRT has no shifts."""
    return self // 2**other


@rewrite(_aten.__lshift__.Scalar)
def left_shift(self: Tensor, other: int) -> Tensor:
    """TensorRT has no shifts."""
    return self * 2**other
