"""Resizing to the nearest pixel. Where two are as near, the last bit of a float decides, so the library is asked."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pipeline.export.resizing.filters import Arithmetic, Side
from pipeline.export.resizing.nodes import Value, arange, clipped, node

#: Pillow's own takes the pixel under the centre, as `nearest-exact` does. PyTorch's `nearest` takes the corner's.
NEAREST = ("nearest", "nearest-exact")
#: How far the library's choice lies from the exact one, plus 1, is a digit in this base.
_BASE = 3
_DIGITS = 39


def nearest_rows(rows: Value, side: Side, new: int, most: int, kernel: str, arithmetic: Arithmetic) -> Value:
    """From `[batch, old, length]` to `[batch, count, length]`, for a fixed `new` and any `old` up to `most`."""
    half = int(kernel == "nearest-exact")
    every = np.arange(new)
    digits = np.ones((most + 1, -(-new // _DIGITS) * _DIGITS), np.int64)
    for old in range(1, most + 1):
        digits[old, :new] += _chosen(old, new, kernel, arithmetic) - (2 * every + half) * old // (2 * new)
    powers = _BASE ** np.arange(_DIGITS)
    words = node("Gather", digits.reshape(most + 1, -1, _DIGITS) @ powers, side.old, axis=0)
    wanted = clipped(arange(side.count) + side.first, 0, new - 1)
    digit = node("Gather", words, wanted // _DIGITS) // node("Gather", powers, wanted % _DIGITS) % _BASE
    return node("Gather", rows, (2 * wanted + half) * side.old // (2 * new) + digit - 1, axis=1)


def _chosen(old: int, new: int, kernel: str, arithmetic: Arithmetic) -> NDArray[np.int64]:
    """The old pixel that the library takes for each new one."""
    ramp = np.arange(old, dtype=np.float32)[None]
    if arithmetic == "pillow":
        chosen = np.asarray(Image.fromarray(ramp).resize((new, 1), Image.Resampling.NEAREST))
    else:
        chosen = torch.nn.functional.interpolate(torch.from_numpy(ramp)[None, None], (1, new), mode=kernel).numpy()
    return chosen.reshape(new).astype(np.int64)
