"""Operators over sliding windows: pooling, folding and smooth resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline import patches
from pipeline.export.operators.resampling import resampled
from pipeline.export.operators.table import rewrite, substitute

_aten = torch.ops.aten


@rewrite(_aten._adaptive_avg_pool2d.default, _aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(self: Tensor, output_size: Sequence[int]) -> Tensor:
    """Torch's decomposition fixes the sizes. Along each side, this is a product with a matrix that averages."""
    for dim, count in zip(range(-len(output_size), 0), output_size, strict=True):
        size = self.shape[dim]
        places = torch.arange(size)[:, None]
        windows = torch.arange(count)
        inside = (((places + 1) * count > windows * size) & (places * count < (windows + 1) * size)).float()
        self = (self.movedim(dim, -1) @ (inside / inside.sum(0)).to(self.dtype)).movedim(-1, dim)
    return self


@substitute(patches.MAX_POOL_1D)
def max_pool1d(
    original: Callable[..., Tensor],
    input: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Its two-dimensional form keeps the length dynamic."""
    has_stride = not isinstance(stride, Sequence) or len(stride) > 0
    settings = zip((1, 1, 0, 1), (kernel_size, stride if has_stride else kernel_size, padding, dilation), strict=True)
    kernel, step, pad, spacing = (
        [flat, setting[0] if isinstance(setting, Sequence) else setting] for flat, setting in settings
    )
    return torch.max_pool2d(input.unsqueeze(-2), kernel, step, pad, spacing, ceil_mode).squeeze(-2)


@rewrite(_aten.max_pool1d_with_indices.default)
def max_pool1d_with_indices(self: Tensor, *settings: Any, **named: Any) -> tuple[Tensor, Tensor]:
    """TensorRT's pooling gives no indices."""
    return _max_pool(1, self, *settings, **named)


@rewrite(_aten.max_pool2d_with_indices.default)
def max_pool2d_with_indices(self: Tensor, *settings: Any, **named: Any) -> tuple[Tensor, Tensor]:
    """As for `max_pool1d_with_indices`."""
    return _max_pool(2, self, *settings, **named)


@rewrite(_aten.max_pool3d_with_indices.default)
def max_pool3d_with_indices(self: Tensor, *settings: Any, **named: Any) -> tuple[Tensor, Tensor]:
    """As for `max_pool1d_with_indices`."""
    return _max_pool(3, self, *settings, **named)


def _max_pool(
    rank: int,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Along each side from the last, take the first largest of each window."""
    indices = torch.arange(math.prod(self.shape[-rank:])).view(self.shape[-rank:]).expand(self.shape)
    for dim in range(-1, -rank - 1, -1):
        kernel, step, pad, gap = (
            setting[dim % len(setting)] for setting in (kernel_size, stride or kernel_size, padding, dilation)
        )
        size = self.shape[dim]
        last = size + 2 * pad - gap * (kernel - 1) - 1
        count = (torch.sym_min(last + step - 1, size + pad - 1) if ceil_mode else last) // step + 1
        places = torch.arange(count)[:, None] * step - pad + torch.arange(kernel) * gap
        # In place of padding, a window repeats its first element.
        first = torch.where(places[:, :1] < 0, places[:, :1] % gap, places[:, :1])
        places = torch.where((places >= 0) & (places < size), places, first)
        windows, sources = (tensor.movedim(dim, -1)[..., places] for tensor in (self, indices))
        best = windows.argmax(-1, keepdim=True)
        self, indices = (tensor.gather(-1, best)[..., 0].movedim(-1, dim) for tensor in (windows, sources))
    return self.contiguous(), indices.contiguous()


@rewrite(_aten.col2im.default)
def fold(
    self: Tensor,
    output_size: Sequence[int],
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    """TensorRT has no Col2Im."""
    sides = list(zip(output_size, stride, padding, dilation, strict=True))
    counts = [
        (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for (size, step, pad, gap), kernel in zip(sides, kernel_size, strict=True)
    ]
    blocks = self.reshape(*self.shape[:-2], self.shape[-2] // math.prod(kernel_size), *kernel_size, *counts)
    rows = overlap_add(blocks.movedim(-3, -1), *sides[1])
    return overlap_add(rows.transpose(-1, -3), *sides[0]).transpose(-1, -2).contiguous()


def overlap_add(frames: Tensor, size: int, stride: int, padding: int, dilation: int = 1) -> Tensor:
    """Sum frames of shape (..., count, width) into (..., size). Each place gathers from the frames that cover it."""
    count, width = frames.shape[-2:]
    span = dilation * (width - 1) + 1
    places = torch.arange(size) + padding
    frame = places // stride - torch.arange((span + stride - 1) // stride)[:, None]
    offset = places - frame * stride
    covers = (frame >= 0) & (frame < count) & (offset < span) & (offset % dilation == 0)
    gathered = frames.flatten(-2)[..., torch.where(covers, frame * width + offset // dilation, 0)]
    return torch.where(covers, gathered, 0).sum(-2)


@rewrite(_aten._upsample_bilinear2d_aa.vec)
def antialiased_linear_resize(
    self: Tensor, output_size: Sequence[int], align_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    """TensorRT does not antialias, and ONNX does it in another way."""
    if _is_photo(self, align_corners, factors):
        return resampled("bilinear", self, output_size)
    return _filtered(lambda away: (1 - away).clamp(min=0), self, output_size, align_corners, factors)


@rewrite(_aten._upsample_bicubic2d_aa.vec)
def antialiased_cubic_resize(
    self: Tensor, output_size: Sequence[int], align_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    """As for `antialiased_linear_resize`."""

    def keys(away: Tensor) -> Tensor:
        outer = torch.where(away < 2, ((5 - away) * away - 8) * away / 2 + 2, 0)
        return torch.where(away < 1, (1.5 * away - 2.5) * away * away + 1, outer)

    if _is_photo(self, align_corners, factors):
        return resampled("bicubic", self, output_size)
    return _filtered(keys, self, output_size, align_corners, factors)


def _is_photo(self: Tensor, align_corners: bool, factors: Sequence[float] | None) -> bool:
    """Whether it has levels, which PyTorch rounds, or may be so large that a whole matrix of weights would be slow."""
    has_any_size = self.dtype == torch.float32 and all(isinstance(size, torch.SymInt) for size in self.shape[2:])
    return (self.dtype == torch.uint8 or has_any_size) and not (align_corners or factors)


def _filtered(
    kernel: Callable[[Tensor], Tensor],
    self: Tensor,
    counts: Sequence[int],
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Tensor:
    """Along each side, a product with a matrix of weights."""
    if not self.is_floating_point():
        raise NotImplementedError("antialiased resizing of uint8 is exported for a `size`, without `align_corners`")
    for side, dim in enumerate((2, 3)):
        size = self.shape[dim]
        count = math.floor(size * factors[side]) if factors else counts[side]
        old = torch.full((), size).float()
        new = torch.full((), count).float()
        if align_corners:
            stride = torch.where(new > 1, (old - 1) / (new - 1), 0)
        else:
            stride = torch.where(old == new, 1, torch.full((), 1 / factors[side]) if factors else old / new)
        away = torch.arange(size)[:, None] + 0.5 - (torch.arange(count) + 0.5) * stride
        weights = kernel(away.abs() / stride.clamp(min=1))
        self = (self.movedim(dim, -1) @ (weights / weights.sum(0)).to(self.dtype)).movedim(-1, dim)
    return self
