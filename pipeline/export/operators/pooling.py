"""Pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.export.operators.table import rewrite, substitute

_aten = torch.ops.aten


@rewrite(_aten._adaptive_avg_pool2d.default, _aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(self: Tensor, output_size: Sequence[int]) -> Tensor:
    """Torch's decomposition fixes the sizes. Along each side, this is a product with a matrix that averages."""
    for dim, count in zip(range(-len(output_size), 0), output_size, strict=True):
        size = self.shape[dim]
        places, windows = torch.arange(size)[:, None], torch.arange(count)
        inside = (((places + 1) * count > windows * size) & (places * count < (windows + 1) * size)).float()
        self = (self.movedim(dim, -1) @ (inside / inside.sum(0)).to(self.dtype)).movedim(-1, dim)
    return self


@substitute((torch, "max_pool1d"))
def max_pool1d(
    original: Callable[..., Any],
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """In torch 2.13 this fixes the length, and its two-dimensional form does not."""
    settings = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    kernel, step, pad, spacing = ([flat, each if isinstance(each, int) else each[0]] for flat, each in settings)
    return torch.max_pool2d(input.unsqueeze(-2), kernel, step, pad, spacing, ceil_mode).squeeze(-2)
