"""Resizing a picture with no torch, to the very pixels that either backend of transformers' processors gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: As `[height, width, 3]`.
Pixels = NDArray[np.uint8]

#: How far each filter reaches, in pixels.
_RADII = {Image.Resampling.BILINEAR: 1, Image.Resampling.BICUBIC: 2, Image.Resampling.LANCZOS: 3}
#: torch's weights are whole numbers below 2 to this power, and have at most `_MOST_BITS` after the point.
_WEIGHT_BITS = 15
_MOST_BITS = 22


@dataclass(frozen=True)
class Resizing:
    """The two backends have the same filters, and round their weights differently."""

    backend: Literal["pillow", "torch"]
    #: One of Pillow's `Resampling`.
    filter: int

    def resized(self, pixels: Pixels, height: int, width: int) -> Pixels:
        resampling = Image.Resampling(self.filter)
        if self.backend == "pillow":
            return np.asarray(Image.fromarray(pixels).resize((width, height), resampling))
        columns = _with_rows(np.ascontiguousarray(pixels.swapaxes(0, 1)), width, resampling)
        return _with_rows(np.ascontiguousarray(columns.swapaxes(0, 1)), height, resampling)


def _with_rows(pixels: Pixels, count: int, resampling: Image.Resampling) -> Pixels:
    if len(pixels) == count:
        return pixels
    scale = len(pixels) / count
    stretch = max(scale, 1)
    centres = scale * (np.arange(count)[:, None] + 0.5)
    firsts = np.maximum((centres - _RADII[resampling] * stretch + 0.5).astype(int), 0)
    ends = np.minimum((centres + _RADII[resampling] * stretch + 0.5).astype(int), len(pixels))
    rows = firsts + np.arange((ends - firsts).max())
    weights = _filter(np.abs((rows - centres + 0.5) * (1 / stretch)), resampling) * (rows < ends)
    weights /= weights.sum(1, keepdims=True)
    bits = 0
    while bits < _MOST_BITS and int(0.5 + weights.max() * (2 << bits)) < 1 << _WEIGHT_BITS:
        bits += 1
    whole = (weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32)
    sums = np.full((count, *pixels.shape[1:]), 1 << (bits - 1), np.int32)
    for tap in range(rows.shape[1]):
        sums += pixels.take(rows[:, tap], 0, mode="clip") * whole[:, tap, None, None]
    return (sums >> bits).clip(0, 255).astype(np.uint8)


def _filter(distance: NDArray[np.float64], resampling: Image.Resampling) -> NDArray[np.float64]:
    if resampling == Image.Resampling.BILINEAR:
        values = 1 - distance
    elif resampling == Image.Resampling.BICUBIC:
        near = (1.5 * distance - 2.5) * distance * distance + 1
        values = np.where(distance < 1, near, ((-0.5 * distance + 2.5) * distance - 4) * distance + 2)
    else:
        values = np.sinc(distance) * np.sinc(distance / 3)
    return np.where(distance < _RADII[resampling], values, 0)
