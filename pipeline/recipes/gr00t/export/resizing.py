"""Resizing uint8 images to the very pixels that OpenCV and torchvision give, in operations that can be traced.

Both libraries round between their passes, each in a way of its own. A resize in floats would be a level off in a large
share of the pixels. Images are int32 here, as `[..., height, width, 3]`, since TensorRT does not compute in uint8.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

#: For each pixel of a new row or column: the old pixels that it is made of, and the weight of each.
Taps = Sequence[Sequence[tuple[int, float]]]
Size = tuple[int, int]

_HEIGHT = -3
_WIDTH = -2
#: OpenCV's linear weights are whole multiples of 1/2048.
_OPENCV_UNIT = 2048
#: OpenCV ignores an old pixel of which a new one covers less than this.
_OPENCV_LEAST_OVERLAP = 1e-3


def size_of(images: Tensor) -> Size:
    return images.shape[_HEIGHT], images.shape[_WIDTH]


def cropped(images: Tensor, top: int, left: int, size: Sequence[int]) -> Tensor:
    return images[..., top : top + size[0], left : left + size[1], :]


def resize_by_area(images: Tensor, size: Size) -> Tensor:
    """As `cv2.resize` with `INTER_AREA`, which has one method each for enlarging, whole factors, and the rest."""
    height, width = size_of(images)
    if (height, width) == size:
        return images
    if height < size[0] or width < size[1]:
        return _enlarged(images, size)
    if height % size[0] == 0 and width % size[1] == 0:
        return _block_means(images, size)
    rows = _weighted(images.float(), _WIDTH, _covered(width, size[1]))
    return _weighted(rows, _HEIGHT, _covered(height, size[0])).round().int()


def resize_bilinear(images: Tensor, size: Size) -> Tensor:
    """As torchvision resizes uint8 on a CPU, with antialiasing."""
    return _antialiased(images, size, "bilinear")


def resize_bicubic(images: Tensor, size: Size) -> Tensor:
    """As torchvision resizes uint8 on a CPU, with antialiasing."""
    return _antialiased(images, size, "bicubic")


def _weighted(images: Tensor, dim: int, taps: Taps) -> Tensor:
    """Adds the terms one by one and in their order, as a sum of floats must be to round as OpenCV's does."""
    if dim == _WIDTH:
        # ONNX Runtime is several times slower on single pixels than on whole rows.
        return _weighted(images.transpose(_HEIGHT, _WIDTH), _HEIGHT, taps).transpose(_HEIGHT, _WIDTH)
    terms = []
    for rank in range(max(map(len, taps))):
        pairs = [pixel[rank] if rank < len(pixel) else (0, 0) for pixel in taps]
        places = torch.tensor([place for place, _ in pairs], device=images.device)
        weights = torch.tensor([weight for _, weight in pairs], dtype=images.dtype, device=images.device)
        terms.append(images.index_select(dim, places) * weights[:, None, None])
    return sum(terms[1:], terms[0])


def _divided(values: Tensor, divisor: int) -> Tensor:
    """Rounded down, for values that are not negative."""
    return torch.div(values, divisor, rounding_mode="trunc")


def _covered(old: int, new: int) -> Taps:
    """The share of each new pixel that each old one covers."""
    scale = 1 / (new / old)
    taps = []
    for index in range(new):
        start = index * scale
        end = start + scale
        extent = min(scale, old - start)
        last = min(math.floor(end), old - 1)
        first = min(math.ceil(start), last)
        pixel = [(place, 1 / extent) for place in range(first, last)]
        if first - start > _OPENCV_LEAST_OVERLAP:
            pixel.insert(0, (first - 1, (first - start) / extent))
        if end - last > _OPENCV_LEAST_OVERLAP:
            pixel.append((last, min(end - last, 1, extent) / extent))
        taps.append(pixel)
    return taps


def _block_means(images: Tensor, size: Size) -> Tensor:
    height, width = size_of(images)
    rows = height // size[0]
    columns = width // size[1]
    blocks = images.reshape(-1, size[0], rows, size[1], columns, 3).float()
    sums = blocks.sum((2, 4)).reshape(*images.shape[:_HEIGHT], *size, 3)
    if rows == columns == 2:
        return _divided(sums.int() + 2, 4)
    return (sums * (1 / (rows * columns))).round().int()


def _enlarged(images: Tensor, size: Size) -> Tensor:
    """OpenCV drops low bits of each term before it adds the two."""
    height, width = size_of(images)
    rows = _divided(_weighted(images, _WIDTH, _neighbours(width, size[1])), 1 << 4)
    taps = _neighbours(height, size[0])
    upper = _divided(_weighted(rows, _HEIGHT, [pixel[:1] for pixel in taps]), 1 << 16)
    lower = _divided(_weighted(rows, _HEIGHT, [pixel[1:] for pixel in taps]), 1 << 16)
    return _divided(upper + lower + 2, 4)


def _neighbours(old: int, new: int) -> Taps:
    factor = new / old
    taps = []
    for index in range(new):
        place = math.floor(index * (1 / factor))
        share = max(np.float32((index + 1) - (place + 1) * factor), np.float32(0)) % np.float32(1)
        own = round(float(np.float32(1) - share) * _OPENCV_UNIT)
        following = round(float(share) * _OPENCV_UNIT)
        taps.append([(min(place, old - 1), own), (min(place + 1, old - 1), following)])
    return taps


def _antialiased(images: Tensor, size: Size, mode: str) -> Tensor:
    """`export/resizing/` has the graph of this operator."""
    if size_of(images) == size:
        return images
    levels = images.reshape(-1, *images.shape[_HEIGHT:]).to(torch.uint8).movedim(-1, 1)
    resized = torch.nn.functional.interpolate(levels, size, mode=mode, antialias=True)
    return resized.movedim(1, -1).int().reshape(*images.shape[:_HEIGHT], *size, 3)
