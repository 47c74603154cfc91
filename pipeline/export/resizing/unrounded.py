"""Resizing to a fixed size with no rounding to uint8, as a processor does that rescales a photo first."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_PLAIN_BILINEAR = "bilinear without antialiasing"
UNROUNDED_KERNELS = ("bilinear", "bicubic", _PLAIN_BILINEAR)


def resized_unrounded(image: Tensor, size: Sequence[int], kernel: str) -> Tensor:
    """From uint8 `[batch, height, width, 3]` to levels in float32 `[batch, 3, *size]`, by one of those kernels."""
    levels = image.float()
    if kernel == _PLAIN_BILINEAR:
        rows = _between_neighbours(levels, size[0]).transpose(1, 2)
        return _between_neighbours(rows, size[1]).permute(0, 3, 2, 1)
    resized: Tensor = functional.interpolate(levels.permute(0, 3, 1, 2), tuple(size), mode=kernel, antialias=True)
    return resized


def _between_neighbours(levels: Tensor, count: int) -> Tensor:
    """Resizes the second dimension. ONNX's `Resize` rounds its places otherwise, which shows in a large photo."""
    old = torch.full((), levels.shape[1]).float()
    places = ((torch.arange(count) + 0.5) * (old / count) - 0.5).clamp(min=0)
    before = places.floor()
    after = torch.minimum(before + 1, old - 1)
    share = (places - before)[:, None, None]
    return levels.index_select(1, before.long()) * (1 - share) + levels.index_select(1, after.long()) * share
