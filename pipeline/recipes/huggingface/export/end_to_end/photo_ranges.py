"""Which photos a program takes, where the size of the model's input follows the photo's."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping

import numpy as np

from pipeline.config import IMAGE_AXES, Config
from pipeline.contract.profiles import AxisRange
from pipeline.errors import InputError
from pipeline.export.axes import notice_narrowing
from pipeline.export.resizing.rules import Rule, resized
from pipeline.export.size_grids import Integers

logger = logging.getLogger(__name__)

Ranges = Mapping[str, AxisRange]

#: The model's own axes.
MODEL_AXES = ("height", "width")
#: The model is run at its greatest height and width together.
_MOST_MODEL_EDGE = 2048
_LEAST_ASPECT_RATIO = 2
#: Up to so many sizes of photos are all looked at.
_MOST_PHOTOS = 100_000


def without_too_large(rule: Rule, config: Config, ranges: Ranges) -> Ranges:
    """Leave out the photos that would become too large for the model: the largest ones, or else the longest.

    Raises:
        InputError: Such photos remain.
    """
    limit = max([_MOST_MODEL_EDGE, *(2 * edge for edge in rule.edges)])
    if all(most <= limit for _, most in bounds(rule, ranges)):
        return ranges
    narrowed = dict(ranges)
    if rule.kind == "same":
        for name, axis in ranges.items():
            if name not in config.axes or config.axes[name].max is None:
                narrowed[name] = axis._replace(max=max(min(axis.max, limit), axis.opt)).in_steps(axis.step)
                notice_narrowing(name, axis, narrowed[name])
    else:
        short, long = sorted(axis.opt for axis in ranges.values())
        ratio = max(_LEAST_ASPECT_RATIO, math.ceil(long / short))
        for name, other in (IMAGE_AXES, IMAGE_AXES[::-1]):
            fitting = [size for size in ranges[name].sizes if _has_partner(size, ranges[other], ratio)]
            narrowed[name] = ranges[name]._replace(min=fitting[0], max=fitting[-1], aspect_ratio=ratio)
        logger.warning(
            "a photo's longer edge may be at most %d times its shorter one; for more, give such a photo's size as "
            "axes.%s.opt and axes.%s.opt",
            ratio,
            *IMAGE_AXES,
        )
    for name, (_, most) in zip(MODEL_AXES, bounds(rule, narrowed), strict=True):
        if most > limit:
            raise InputError(
                f"the image processor would give the model a {name} of up to {most} for photos in range.",
                f"Narrow axes.{' and axes.'.join(IMAGE_AXES)} to the photos that you have.",
            )
    return narrowed


def without_too_thin(rule: Rule, config: Config, ranges: Ranges, model: Ranges) -> Ranges:
    """Leave out the thinnest photos, if those would become too thin for the model, and the config has not asked.

    Raises:
        InputError: Photos remain that lead outside the model's ranges.
    """
    narrowed = dict(ranges)
    for index, (name, own) in enumerate(zip(IMAGE_AXES, MODEL_AXES, strict=True)):
        axis = ranges[name]
        needed = model[own].min if own in model else 1
        edges = np.array(axis.sizes)
        partners = _ends_beside(edges, ranges[IMAGE_AXES[1 - index]])
        pairs = [(edges, partner) if index == 0 else (partner, edges) for partner in partners]
        sizes = np.minimum(*(resized(rule, *pair)[index] for pair in pairs))
        least = int(edges[sizes >= needed].min(initial=axis.opt))
        is_written = name in config.axes and config.axes[name].min is not None
        if sizes[0] < needed and (is_written or sizes[edges == least] < needed):
            raise InputError(
                f"with {name} {axis.min}, a photo would be resized to a {own} of {sizes[0]}, "
                f"and the model needs {needed}.",
                f"Raise axes.{name}.min, or lower axes.{IMAGE_AXES[1 - index]}.max.",
            )
        narrowed[name] = axis._replace(min=least)
        notice_narrowing(name, axis, narrowed[name])
    for own, (least, most) in zip(MODEL_AXES, bounds(rule, narrowed), strict=True):
        if own in model and not all(map(model[own].holds, range(least, most + 1, rule.multiple))):
            raise InputError(
                f"photos are resized to a {own} of {least} to {most}, but the model's {own} is {model[own]}.",
                f"Leave axes.{own} out, or narrow axes.{' and axes.'.join(IMAGE_AXES)}.",
            )
    return narrowed


def bounds(rule: Rule, ranges: Ranges) -> tuple[tuple[int, int], ...]:
    """The least and the most of the resized height and width."""
    return tuple((int(sizes.min()), int(sizes.max())) for sizes in resized(rule, *_extreme_photos(ranges)))


def most_shrinking(rule: Rule, ranges: Ranges) -> tuple[int, ...]:
    """The greatest factor by which a height shrinks, and a width, rounded up."""
    olds = _extreme_photos(ranges)
    return tuple(math.ceil((old / new).max()) for old, new in zip(olds, resized(rule, *olds), strict=True))


def _extreme_photos(ranges: Ranges) -> tuple[Integers, Integers]:
    """Heights and widths. For each length of one edge, a rule has its extremes where the other is least and most."""
    height_axis, width_axis = (ranges[name] for name in IMAGE_AXES)
    heights = np.array(height_axis.sizes)
    widths = np.array(width_axis.sizes)
    grids = [(heights, ends) for ends in _ends_beside(heights, width_axis)]
    grids += [(ends, widths) for ends in _ends_beside(widths, height_axis)]
    if heights.size * widths.size <= _MOST_PHOTOS:
        grids = [(np.repeat(heights, widths.size), np.tile(widths, heights.size))]
    height, width = (np.concatenate(side) for side in zip(*grids, strict=True))
    ratio = height_axis.aspect_ratio or math.inf
    is_taken = np.maximum(height, width) <= ratio * np.minimum(height, width)
    return height[is_taken], width[is_taken]


def _ends_beside(edges: Integers, other: AxisRange) -> tuple[Integers, Integers]:
    """For each length of one edge: the least and the most that the other may have."""
    sizes = np.array(other.sizes)
    ratio = other.aspect_ratio or other.max * int(edges.max())
    first = np.searchsorted(sizes * ratio, edges)
    last = np.searchsorted(sizes, edges * ratio, side="right") - 1
    return sizes.take(first, mode="clip"), sizes.take(last, mode="clip")


def _has_partner(edge: int, other: AxisRange, ratio: int) -> bool:
    return other.min <= edge * ratio and edge <= other.max * ratio
