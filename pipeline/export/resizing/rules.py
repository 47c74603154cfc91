"""The size that a photo is resized to, in integers, and equal to what the libraries compute in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from pipeline.export.resizing.nodes import Sizes, where
from pipeline.export.resizing.scaling import scaled


@dataclass(frozen=True)
class Rule:
    """How the resized size follows from the photo's.

    Attributes:
        kind: What `edges` are. `fixed`: the height and the width. `shortest`: the shorter edge. `bounded`: the shorter
            edge, and the most for the longer one. `within`: the most for the height and the width. `closest`: a height
            and a width, of which the photo gets the one that changes it less. `same`: nothing.
        multiple: Each edge is then rounded to a multiple of this: down, or with `rounds_up`, up. For `closest`, it is
            rounded to the nearest.
        keeps_upright: For `bounded`: whether an upright photo stays as it is where its width would, as a wide one does.
    """

    kind: Literal["fixed", "shortest", "bounded", "within", "closest", "same"]
    edges: tuple[int, ...] = ()
    multiple: int = 1
    rounds_up: bool = False
    keeps_upright: bool = True


def resized(rule: Rule, height: Sizes, width: Sizes) -> tuple[Sizes, Sizes]:
    """The height and the width that a rule gives a photo."""
    if rule.kind == "closest":
        return _closest(rule, height, width)
    height, width = _in_pixels(rule, height, width)
    if rule.multiple == 1:
        return height, width
    slack = rule.multiple - 1 if rule.rounds_up else 0
    return (height + slack) // rule.multiple * rule.multiple, (width + slack) // rule.multiple * rule.multiple


def halved_to_even(number: Sizes) -> Sizes:
    """`round(number / 2)`, for one that is not negative."""
    return (number + number // 2 % 2) // 2


def _in_pixels(rule: Rule, height: Sizes, width: Sizes) -> tuple[Sizes, Sizes]:
    if rule.kind == "same":
        return height, width
    if rule.kind == "fixed":
        return height * 0 + rule.edges[0], width * 0 + rule.edges[1]
    if rule.kind == "within":
        is_tall = rule.edges[0] * width < rule.edges[1] * height
        limit = where(is_tall, height * 0 + rule.edges[0], rule.edges[1])
        edge = where(is_tall, height, width)
        return scaled(limit, edge, height), scaled(limit, edge, width)
    is_upright = width < height
    short = where(is_upright, width, height)
    long = where(is_upright, height, width)
    new_short = short * 0 + rule.edges[0]
    new_long = rule.edges[0] * long // short
    if rule.kind == "bounded":
        is_bound = rule.edges[0] * long > rule.edges[1] * short
        new_short = where(is_bound, _rounded(rule.edges[1] * short, long), new_short)
        new_long = where(is_bound, scaled(rule.edges[1] * short, long, long) // short, new_long)
        # A photo whose shorter edge would not change stays as it is, even if it is a little too long.
        kept = where((new_short > short - 1) & (new_short < short + 1), long, new_long)
        new_long = kept if rule.keeps_upright else where(is_upright, new_long, kept)
    return where(is_upright, new_long, new_short), where(is_upright, new_short, new_long)


def _closest(rule: Rule, height: Sizes, width: Sizes) -> tuple[Sizes, Sizes]:
    """Both edges are scaled by `edges[0] / height` or by `edges[1] / width`, whichever is nearer to 1."""
    change_by_height = _distance(height, rule.edges[0]) * width
    change_by_width = _distance(width, rule.edges[1]) * height
    for tied in _ties_for_width(*rule.edges):
        change_by_height = where(_is_zero(_distance(height, tied)), change_by_height + 1, change_by_height)
    is_by_width = change_by_width < change_by_height
    wanted = where(is_by_width, width * 0 + rule.edges[1], rule.edges[0])
    edge = where(is_by_width, width, height)
    rows, columns = (scaled(wanted, edge, size, "to_even", rule.multiple) for size in (height, width))
    return rows * rule.multiple, columns * rule.multiple


def _ties_for_width(new_height: int, new_width: int) -> list[int]:
    """The heights of the photos whose two scales are equally far from 1, and where float64 has the width's nearer."""
    # Those have `(2 * height - new_height) * (2 * width - new_width) == new_height * new_width`.
    area = new_height * new_width
    heights = []
    for low in range(1, math.isqrt(area) + 1):
        for first, second in ((low, area // low), (area // low, low)):
            height, odd_height = divmod(first + new_height, 2)
            width, odd_width = divmod(second + new_width, 2)
            is_tied = first * second == area and not (odd_height or odd_width)
            if is_tied and abs(1 - new_width / width) < abs(1 - new_height / height):
                heights.append(height)
    return heights


def _distance(size: Sizes, other: int) -> Sizes:
    return where(size < other, size * -1 + other, size - other)


def _is_zero(number: Sizes) -> Sizes:
    return number < 1  # type: ignore[return-value]


def _rounded(dividend: Sizes, divisor: Sizes) -> Sizes:
    """`round(dividend / divisor)`, which takes a half to the even side."""
    halves = 2 * dividend // divisor
    return where(_is_zero(2 * dividend % divisor), halved_to_even(halves), (halves + 1) // 2)
