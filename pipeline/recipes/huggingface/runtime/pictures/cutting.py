"""The ways in which processors cut a picture up for a vision tower, with NumPy and Pillow alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.recipes.huggingface.runtime.pictures.resizing import Pixels, Resizing

#: Qwen-VL's processor refuses a picture that is more times as long as it is wide. Others would fill the memory.
_MOST_SLENDER = 200


@dataclass(frozen=True)
class Whole:
    """One tile, as LLaVA takes it.

    Attributes:
        size: The tile's height and width.
        resized: The height and the width before its middle is cut out, or the shorter of the two alone.
        background: The colour with which it is first filled up to a square, if it is.
    """

    size: tuple[int, int]
    resized: tuple[int, int] | int
    background: tuple[int, int, int] | None = None

    def cut(self, pixels: Pixels, resizing: Resizing) -> Pixels:
        if self.background is not None:
            square = np.full((max(pixels.shape[:2]),) * 2 + (3,), self.background, np.uint8)
            _middle(square, *pixels.shape[:2])[...] = pixels
            pixels = square
        height, width = pixels.shape[:2]
        if isinstance(self.resized, int):
            _assert_not_slender(height, width)
            shorter = min(height, width)
            height, width = int(self.resized * height / shorter), int(self.resized * width / shorter)
        else:
            height, width = self.resized
        return _middle(resizing.resized(pixels, height, width), *self.size)


@dataclass(frozen=True)
class Tiles:
    """Square tiles line by line, and then the whole picture as one more, as SmolVLM takes them.

    Attributes:
        edge: A tile's.
        longest: The picture's longer edge is first brought to this.
        splits: Without it, there is only the whole picture.
    """

    edge: int
    longest: int
    splits: bool

    def cut(self, pixels: Pixels, resizing: Resizing) -> tuple[list[Pixels], str]:
        """The tiles, and their rows and columns, such as `3x4`."""
        edge = self.edge
        shorter = _shorter_edge(pixels, self.longest)
        pixels = _oriented(pixels, resizing, self.longest, max(shorter + shorter % 2, 1))
        if self.splits:
            longer = math.ceil(self.longest / edge) * edge
            pixels = _oriented(pixels, resizing, longer, math.ceil(_shorter_edge(pixels, longer) / edge) * edge)
        whole = resizing.resized(pixels, edge, edge)
        rows = len(pixels) // edge
        columns = pixels.shape[1] // edge
        if not self.splits or rows == columns == 1:
            return [whole], ""
        tiles = pixels.reshape(rows, edge, columns, edge, 3).swapaxes(1, 2).reshape(-1, edge, edge, 3)
        return [*tiles, whole], f"{rows}x{columns}"


@dataclass(frozen=True)
class Patches:
    """A picture near its own size, as a list of patches, as Qwen-VL takes it.

    Attributes:
        edge: A patch's.
        merge: How many patches lie along a token's edge.
        frames: A patch spans so many, and a picture is repeated for each.
        least, most: The picture's count of pixels is brought between these.
    """

    edge: int
    merge: int
    frames: int
    least: int
    most: int

    def fitted(self, pixels: Pixels, resizing: Resizing) -> Pixels:
        """With edges of whole tokens."""
        height, width = pixels.shape[:2]
        _assert_not_slender(height, width)
        token = self.edge * self.merge
        tokens = [round(edge / token) for edge in (height, width)]
        if math.prod(tokens) * token**2 > self.most:
            shrink = math.sqrt(height * width / self.most)
            tokens = [max(math.floor(edge / shrink / token), 1) for edge in (height, width)]
        elif math.prod(tokens) * token**2 < self.least:
            grow = math.sqrt(self.least / (height * width))
            tokens = [math.ceil(edge * grow / token) for edge in (height, width)]
        return resizing.resized(pixels, tokens[0] * token, tokens[1] * token)

    def listed(self, values: NDArray[np.float32]) -> tuple[NDArray[np.float32], list[int]]:
        """The patches of `[3, height, width]` token by token, and their grid."""
        rows = values.shape[1] // self.edge
        columns = values.shape[2] // self.edge
        merge = self.merge
        split = values.reshape(3, 1, rows // merge, merge, self.edge, columns // merge, merge, self.edge)
        patches = split.repeat(self.frames, 1).transpose(2, 5, 3, 6, 0, 1, 4, 7)
        return patches.reshape(rows * columns, -1), [1, rows, columns]


def _assert_not_slender(height: int, width: int) -> None:
    if max(height, width) > _MOST_SLENDER * min(height, width):
        raise InputError(
            f"a picture of {width}x{height} pixels is more than {_MOST_SLENDER} times as long as it is wide.",
            "Give a part of it.",
        )


def _middle(pixels: Pixels, height: int, width: int) -> Pixels:
    top = (pixels.shape[0] - height) // 2
    left = (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width]


def _shorter_edge(pixels: Pixels, longer: int) -> int:
    """If the picture's longer edge were that. The proportion is rounded as transformers rounds it."""
    proportion = pixels.shape[1] / pixels.shape[0]
    return int(longer / proportion if proportion >= 1 else longer * proportion)


def _oriented(pixels: Pixels, resizing: Resizing, longer: int, shorter: int) -> Pixels:
    is_wide = pixels.shape[1] >= pixels.shape[0]
    return resizing.resized(pixels, shorter, longer) if is_wide else resizing.resized(pixels, longer, shorter)
