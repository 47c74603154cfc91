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
#: For which photos the height is resized before the width. Pillow 12.3 does that for very narrow `strips`, and
#: Pillow 13 wherever the height is `shrinking` by more than twice as many pixels.
HeightFirst = Literal["never", "strips", "shrinking"]
#: Resizes the middle dimension of three.
Pass = Callable[[Value], Value]


@dataclass(frozen=True)
class Geometry:
    """How a photo is resized, and which of its pixels are kept."""

    rule: Rule
    #: A key of `KERNELS`, or one of `NEAREST`.
    kernel: str
    arithmetic: Arithmetic
    height_first: HeightFirst = "never"
    #: The height and the width that it is cropped or padded to, if it is.
    window: tuple[int, int] | None = None
    anchor: Anchor = "corner"
    #: For the height and the width: the least and the most that photos in range are resized to.
    bounds: tuple[tuple[int, int], ...] = ()
    #: The longest edge of a photo in range.
    longest: int = 0
    #: For the height and the width: no photo in range shrinks by more than this factor, if that is known.
    most_shrinking: tuple[int | None, ...] = (None, None)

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
            first = start_of(geometry.anchor, new, geometry.window[index])
            count = constant(geometry.window[index])
        else:
            first = constant(0)
            count = new
        sides.append(Side(olds[index], new, first, count, geometry.most_shrinking[index]))

    height, width = sides
    levels = as_float(image)
    if geometry.height_first == "never":
        pixels = width_first(levels, _pass(geometry, 0, height), _pass(geometry, 1, width))
    else:
        pixels = _in_either_order(levels, geometry, height, width)
    if geometry.arithmetic == "float":
        pixels = node("Clip", node("Round", pixels), 0.0, 255.0)
    pixels = reshaped(pixels, size_of(image, 0), 3, height.count, width.count)
    return pixels, reshaped(_is_inside(height), -1, 1) & _is_inside(width)


def width_first(levels: Value, of_height: Pass, of_width: Pass) -> Value:
    """From `[batch, height, width, channels]` to `[batch, channels, rows, columns]`.

    Whole rows are gathered, and matrices transposed, many times faster than single pixels.
    """
    batch, height, width, channels = (size_of(levels, dimension) for dimension in range(4))
    columns = of_width(reshaped(_transposed(levels, batch * height), 1, width, -1))
    rows = of_height(reshaped(_transposed(columns, size_of(columns, 1) * channels * batch), 1, height, -1))
    pixels = reshaped(rows, size_of(rows, 1), size_of(columns, 1), channels, batch)
    return node("Transpose", pixels, perm=[3, 2, 0, 1])


def _height_first(levels: Value, of_height: Pass, of_width: Pass) -> Value:
    batch, height, width, channels = (size_of(levels, dimension) for dimension in range(4))
    rows = of_height(reshaped(levels, batch, height, -1))
    columns = of_width(reshaped(_transposed(rows, batch * size_of(rows, 1)), 1, width, -1))
    pixels = reshaped(columns, size_of(columns, 1), channels, batch, size_of(rows, 1))
    return node("Transpose", pixels, perm=[2, 1, 3, 0])


def _in_either_order(levels: Value, geometry: Geometry, height: Side, width: Side) -> Value:
    """Each pass rounds, so their order shows. The graph has no branch: the other order computes a single pixel."""
    shrinking = height.old - height.new
    if geometry.height_first == "strips":
        is_height_first = (shrinking > 0) & (height.old > 100 * width.old)
    else:
        is_height_first = (shrinking > 0) & (shrinking > 2 * (width.old - width.new))
    if_height_first = []
    if_width_first = []
    for index, side in enumerate((height, width)):
        counts = where(is_height_first, side.count, 1), where(is_height_first, 1, side.count)
        if_height_first.append(_pass(geometry, index, dataclasses.replace(side, count=counts[0])))
        if_width_first.append(_pass(geometry, index, dataclasses.replace(side, count=counts[1])))
    return where(is_height_first, _height_first(levels, *if_height_first), width_first(levels, *if_width_first))


def _pass(geometry: Geometry, index: int, side: Side) -> Pass:
    if geometry.kernel in NEAREST:
        new = geometry.bounds[index][0]
        return lambda rows: nearest_rows(rows, side, new, geometry.longest, geometry.kernel, geometry.arithmetic)
    return lambda rows: filtered(rows, side, geometry.kernel, geometry.arithmetic)


def _transposed(tensor: Value, rows: Value) -> Value:
    return node("Transpose", reshaped(tensor, rows, -1), perm=[1, 0])


def _is_inside(side: Side) -> Value:
    places = arange(side.count) + side.first
    return (places > -1) & (places < side.new)
