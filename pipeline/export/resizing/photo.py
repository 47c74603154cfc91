"""A photo's whole way to the pixels that a model sees: resizing, and then cropping or padding."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pipeline.export.resizing.filters import Arithmetic, Side, filtered
from pipeline.export.resizing.nearest import NEAREST, nearest_rows
from pipeline.export.resizing.nodes import (
    Sizes,
    Value,
    arange,
    as_float,
    clipped,
    constant,
    node,
    reshaped,
    size_of,
    where,
)
from pipeline.export.resizing.rules import Rule, halved_to_even, resized

#: Where a window lies on the resized photo. The centred ones differ in how they round half a pixel.
Anchor = Literal["corner", "centre_down", "centre_to_zero", "centre_to_even"]


@dataclass(frozen=True)
class Geometry:
    """How a photo is resized, and which of its pixels are kept."""

    rule: Rule
    #: A key of `KERNELS`, or one of `NEAREST`.
    kernel: str
    arithmetic: Arithmetic
    #: The height and the width that it is cropped or padded to, if it is.
    window: tuple[int, int] | None = None
    anchor: Anchor = "corner"
    #: For the height and the width: the least and the most that photos in range are resized to.
    bounds: tuple[tuple[int, int], ...] = ()
    #: The longest edge of a photo in range.
    longest: int = 0

    def to_text(self) -> str:
        """As an operator's argument."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Geometry:
        """What `to_text` wrote."""
        fields = json.loads(text)
        return cls(**fields | {"rule": Rule(**fields["rule"])})


def start_of(anchor: Anchor, size: Sizes, window: int) -> Sizes:
    """The pixel of the resized photo at which a window starts. It is negative where the window is the larger."""
    if anchor == "corner":
        return size * 0
    spare = size - window
    lacking = spare * -1
    inside = halved_to_even(spare) if anchor == "centre_to_even" else spare // 2
    outside = (lacking + 1) // 2 if anchor == "centre_down" else lacking // 2
    return where(spare < 0, outside * -1, inside)


def resized_photo(image: Value, geometry: Geometry) -> tuple[Value, Value]:
    """From uint8 `[batch, height, width, 3]` to levels in float32 `[batch, 3, rows, columns]`.

    Also returns `[rows, columns]`, which is false where the window lies outside the photo.
    """
    olds = size_of(image, 1), size_of(image, 2)
    sides = []
    for index, new in enumerate(resized(geometry.rule, *olds)):
        least, most = geometry.bounds[index]
        # TensorRT reserves memory by what it can tell of a size.
        new = constant(least) if least == most else clipped(new, least, most)
        if geometry.window:
            count = geometry.window[index]
            sides.append(Side(olds[index], new, start_of(geometry.anchor, new, count), constant(count)))
        else:
            sides.append(Side(olds[index], new, constant(0), new))

    def one_pass(rows: Value, index: int) -> Value:
        if geometry.kernel in NEAREST:
            new = geometry.bounds[index][0]
            return nearest_rows(rows, sides[index], new, geometry.longest, geometry.kernel, geometry.arithmetic)
        return filtered(rows, sides[index], geometry.kernel, geometry.arithmetic)

    pixels = in_two_passes(image, one_pass)
    if geometry.arithmetic == "float":
        pixels = node("Clip", node("Round", pixels), 0.0, 255.0)
    return pixels, reshaped(_is_inside(sides[0]), -1, 1) & _is_inside(sides[1])


def in_two_passes(image: Value, one_pass: Callable[[Value, int], Value]) -> Value:
    """From `[batch, height, width, channels]` to `[batch, channels, rows, columns]`, the width first.

    `one_pass(rows, index)` resizes the first dimension of a matrix, which is the height for 0 and the width for 1.
    Whole rows are gathered, and matrices transposed, many times faster than single pixels.
    """
    batch, height, width, channels = (size_of(image, dimension) for dimension in range(4))
    columns = one_pass(reshaped(_transposed(reshaped(as_float(image), batch * height, -1)), width, -1), 1)
    rows = one_pass(_transposed(reshaped(columns, -1, height)), 0)
    pixels = reshaped(rows, size_of(rows, 0), size_of(columns, 0), channels, batch)
    return node("Transpose", pixels, perm=[3, 2, 0, 1])


def _transposed(matrix: Value) -> Value:
    return node("Transpose", matrix, perm=[1, 0])


def _is_inside(side: Side) -> Value:
    places = arange(side.count) + side.first
    return (places > -1) & (places < side.new)
