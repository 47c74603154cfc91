"""One pass of an antialiasing filter, with the libraries' own rounding.

The weights are computed in int64, and each sum is of whole numbers that float32 holds exactly. So every backend gives
the same pixels, in whatever order it adds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from pipeline.export.resizing.nodes import Value, arange, as_float, clipped, node, reshaped, size_of, where

#: Pillow's weights have 22 bits. Those of PyTorch's uint8 kernels have as many as fit in an int16. Both round each
#: pass to uint8. In `float`, as torchvision computes on some CPUs, only the last pass is rounded.
Arithmetic = Literal["pillow", "torch", "float"]

#: A kernel's values are whole multiples of the inverse of this.
_ONE = 1 << 38
_MOST_BITS = 22
#: So many new pixels share one window of old ones, and so one small product of matrices.
_BLOCK = 16
#: A weight is split into a multiple of this and a rest, which keeps both sums below 2**24.
_SPLIT = 128
_LANCZOS_DEGREE = 14


def _lanczos(start: int) -> list[float]:
    fitted = Chebyshev.interpolate(lambda x: np.sinc(x + start) * np.sinc((x + start) / 3), _LANCZOS_DEGREE, [0, 1])
    return [float(coefficient.real) for coefficient in fitted.convert(kind=Polynomial).coef]


#: For each whole pixel of distance: the kernel, as a polynomial in the rest of that distance, the constant first.
KERNELS = {
    "bilinear": [[1.0, -1.0]],
    "bicubic": [[1.0, 0.0, -2.5, 1.5], [0.0, -0.5, 1.0, -0.5]],
    "lanczos": [_lanczos(start) for start in range(3)],
}


@dataclass(frozen=True)
class Side:
    """The height or the width: `old` pixels become `new` ones, of which `count` from `first` on are wanted."""

    old: Value
    new: Value
    first: Value
    count: Value
    #: If it is known: `old` is never more than so many times `new`.
    most_shrinking: int | None = None


def filtered(rows: Value, side: Side, kernel: str, arithmetic: Arithmetic) -> Value:
    """From `[batch, old, length]` to `[batch, count, length]`, in float32. Rows outside repeat the nearest one."""
    places, weights, totals = _weights(side, side.first, side.count, kernel)
    windows = node("Gather", rows, places, axis=1)
    if arithmetic == "float":
        sums = node("MatMul", node("Div", as_float(weights), as_float(totals)), windows)
    else:
        unit = _unit_of_int16(side, kernel) if arithmetic == "torch" else 1 << _MOST_BITS
        sums = _rounded_sums(_in_units(weights, totals, unit), windows, unit)
    every = reshaped(sums, size_of(rows, 0), -1, size_of(rows, 2))
    return node("Slice", every, [0], reshaped(side.count, 1), [1])


def _weights(side: Side, first: Value | int, count: Value, kernel: str) -> tuple[Value, Value, Value]:
    """The old pixels as `[blocks, window]`, the kernel's values as `[blocks, block, window]`, and their sums."""
    radius = len(KERNELS[kernel])
    # Distances count in 1 / (2 * new) of an old pixel, and this many make a pixel of the kernel.
    stretch = 2 * node("Max", side.old, side.new)
    blocks = (count + (_BLOCK - 1)) // _BLOCK
    # TensorRT bounds each size by itself, so `new` must not stand both above and below the line.
    span = (_BLOCK - 1) * side.old // side.new + node("Max", 2 * radius * side.old // side.new, 2 * radius)
    if side.most_shrinking:
        span = node("Min", span, (_BLOCK - 1 + 2 * radius) * side.most_shrinking)
    window = node("Min", span + 3, side.old)
    wanted = clipped(reshaped(arange(blocks * _BLOCK), -1, _BLOCK, 1) + first, 0, side.new - 1)
    centres = (2 * wanted + 1) * side.old
    starts = (node("Gather", centres, [0], axis=1) - radius * stretch) // (2 * side.new)
    places = clipped(starts, 0, side.old - window) + arange(window)
    distances = node("Abs", (2 * places + 1) * side.new - centres)
    weights = _kernel_at(distances, stretch, kernel)
    return node("Squeeze", places, [1]), weights, node("ReduceSum", weights, [2])


def _kernel_at(distances: Value, stretch: Value, kernel: str) -> Value:
    pieces = np.array(KERNELS[kernel])
    coefficients = np.rint(np.pad(pieces, ((0, 1), (0, 0))) * _ONE).astype(np.int64)
    piece = node("Min", distances // stretch, len(pieces))
    rest = distances % stretch
    highest, *lower = coefficients.T[::-1]
    values = node("Gather", highest, piece)
    for column in lower:
        values = values * rest // stretch + node("Gather", column, piece)
    return values


def _in_units(weights: Value, totals: Value, unit: Value | int) -> Value:
    """Each weight's share of its total, rounded away from zero at a half."""
    magnitudes = (2 * unit * node("Abs", weights) + totals) // (2 * totals)
    return where(weights < 0, magnitudes * -1, magnitudes)


def _unit_of_int16(side: Side, kernel: str) -> Value:
    """PyTorch chooses it by the greatest weight of the whole side, whichever pixels are then cropped."""
    _, weights, totals = _weights(side, 0, side.new, kernel)
    units = node("Identity", 2 ** np.arange(_MOST_BITS + 1))
    greatest = node("ReduceMax", _in_units(node("ReduceMax", weights, [2]), totals, units), [0, 1], keepdims=0)
    return node("ReduceMax", where(greatest < 1 << 15, units, 1), [0], keepdims=0)


def _rounded_sums(weights: Value, windows: Value, unit: Value | int) -> Value:
    """`(weights @ windows + unit / 2) // unit`, as a pixel's level. Scaling by powers of two changes no digit."""
    low = (weights + (2 << _MOST_BITS) + _SPLIT // 2) % _SPLIT - _SPLIT // 2
    high = (weights - low) // _SPLIT
    carry = node("Floor", node("MatMul", as_float(low) * (1 / _SPLIT), windows))
    steps = as_float(node("Identity", unit // _SPLIT))
    levels = node("Floor", node("Div", node("MatMul", as_float(high), windows) + carry + steps * 0.5, steps))
    return node("Clip", levels, 0.0, 255.0)
