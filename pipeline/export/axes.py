"""The range of each axis, and the sizes at which the model is sampled."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from pipeline.config import AxisConfig
from pipeline.contract.metadata import BATCH
from pipeline.contract.profiles import AxisRange, default_range, out_of_proportion, overfull
from pipeline.errors import InputError, nearest
from pipeline.family.subject import Axis

logger = logging.getLogger(__name__)

Sizes = dict[str, int]

_LEAST_SAMPLES = 3
#: Two sizes are near when they differ by less than this share of the larger.
_NEAR = 1 / 8


def wanted_ranges(offered: Mapping[str, Axis], written: Mapping[str, AxisConfig]) -> dict[str, AxisRange]:
    """Complete what the config asks for with the recipe's defaults.

    Args:
        offered: The recipe's axes.
        written: The config's.

    Raises:
        InputError: The config has an axis that the model lacks, or a size between the recipe's steps.
    """
    for name in written:
        if name not in offered:
            known = (
                f"Its axes are {', '.join(offered)}.{nearest(name, offered)}" if offered else "Its shapes are fixed."
            )
            raise InputError(f"the config has axes.{name}, but the model has no such axis. {known}")
    return {name: _wanted_range(name, axis, written.get(name, AxisConfig())) for name, axis in offered.items()}


def _wanted_range(name: str, axis: Axis, given: AxisConfig) -> AxisRange:
    step = given.step or axis.step
    anchor = next(iter(given.sizes.values()), 0) if given.step else axis.opt
    for key, size in given.sizes.items():
        if (size - anchor) % step:
            raise InputError(
                f"axes.{name}.{key} is {size}, but the model takes {name} in steps of {step} from {anchor}.",
                f"Set axes.{name}.{key} to {size + (anchor - size) % step}.",
            )
    least = max(given.min or 0, 1 + (anchor - 1) % step)
    opt = given.opt or min(max(axis.opt + (anchor - axis.opt) % step, least), given.max or 2**31)
    most = max(default_range(opt).max, axis.default_max or 0)
    default = AxisRange(1, opt, most, after=axis.after)
    supported = default._replace(
        min=min(default.min if axis.min is None else axis.min, opt),
        max=max(min(axis.max or default.max, default.max), opt),
    )
    wanted = supported._replace(**given.sizes).in_steps(step)
    if not axis.is_derived:
        notice_narrowing(name, default._replace(**given.sizes).in_steps(given.step or 1), wanted)
    return wanted


def completed(ranges: Mapping[str, AxisRange], batch: AxisRange) -> dict[str, AxisRange]:
    """The model's axes with those that follow from them and the config: a dynamic batch, and a cache's length.

    Raises:
        InputError: The model has its own axis by the batch's name, or could not take one token at a time.
    """
    if batch.min < batch.max and BATCH in ranges:
        raise InputError(f"the axis '{BATCH}' has the name of the dynamic batch.", "Rename it, or give one batch_size.")
    every = ({BATCH: batch} if batch.min < batch.max else {}) | dict(ranges)
    for name, axis in ranges.items():
        if axis.after and not (axis.holds(1) and axis.holds(2)):
            raise InputError(
                f"{name} is {axis}, but with a KV cache the model takes one token at a time.",
                f"Set only axes.{name}.max, to the most tokens of a prompt and its continuation.",
            )
        if axis.after:
            opt = min(axis.opt, axis.max - 1)
            every |= {name: axis._replace(opt=opt), axis.after: AxisRange(0, (axis.max - opt + 1) // 2, axis.max - 1)}
    return every


def around(ranges: Mapping[str, AxisRange], kept: Sizes, others: Sizes) -> Sizes:
    """The sizes of all axes. Of two that would not fit together, the one that is not `kept` gives way."""
    sizes = others | kept
    while name := overfull(ranges, sizes):
        stays, yields = (name, str(ranges[name].after))[:: 1 if name in kept else -1]
        sizes[yields] = ranges[name].max - sizes[stays]
    return in_proportion(ranges, sizes)


def in_proportion(ranges: Mapping[str, AxisRange], sizes: Sizes) -> Sizes:
    """Sizes within any `aspect_ratio`. The longer edge gives way as far as it can, and then the shorter one."""
    edges = out_of_proportion(ranges, sizes)
    if not edges:
        return sizes
    short, long = edges
    ratio = ranges[long].aspect_ratio or 1
    longer = max((size for size in ranges[long].sizes if size <= sizes[short] * ratio), default=ranges[long].min)
    shorter = min(size for size in ranges[short].sizes if size >= sizes[short] and size * ratio >= longer)
    return sizes | {short: shorter, long: longer}


def sample_sizes(ranges: Mapping[str, AxisRange]) -> list[Sizes]:
    """The usual sizes first; then odd sizes on either side, both ends, and the size after the least.

    Of the sizes between the ends, one that is near another is left out, unless no other is odd, or none even.
    With several axes, each also stands at one end while the rest stand at the other, which tells them apart.
    """

    def pick(size_of: Callable[[AxisRange], int]) -> Sizes:
        return {name: size_of(axis) for name, axis in ranges.items()}

    def adds_nothing(sizes: Sizes, others: list[Sizes]) -> bool:
        near = (
            all(abs(size - other[name]) < _NEAR * max(size, other[name], 1) for name, size in sizes.items())
            for other in others
        )
        return any(near) and all(
            any((sizes[name] - other[name]) // axis.step % 2 == 0 for other in others) for name, axis in ranges.items()
        )

    usual = pick(lambda axis: axis.opt)
    least = pick(lambda axis: axis.min)
    most = pick(lambda axis: axis.max)
    below = pick(lambda axis: _odd_between(axis.min, axis.opt, axis.step))
    above = pick(lambda axis: _odd_between(axis.opt, axis.max, axis.step))
    second = pick(lambda axis: min(axis.min + axis.step, axis.max))
    kept = [usual, least, most]
    for sizes in (above, below, second):
        if not adds_nothing(sizes, kept):
            kept.append(sizes)
    plan = [sizes for sizes in (usual, below, above, least, second, most) if sizes in kept]
    for name, axis in ranges.items():
        plan += [least | {name: axis.max}, most | {name: axis.min}]
    for name, axis in ranges.items():
        if axis.after:
            plan = [
                around(ranges, {staying: sizes[staying]}, sizes) for sizes in plan for staying in (name, axis.after)
            ]
    plan = [in_proportion(ranges, sizes) for sizes in plan]
    distinct = [sizes for index, sizes in enumerate(plan) if sizes not in plan[:index]]
    return distinct + [usual] * (_LEAST_SAMPLES - len(distinct))


def _odd_between(low: int, high: int, step: int) -> int:
    """A size that holds an odd number of steps."""
    size = low + (high - low) // step * 2 // 5 * step
    return min(size if size // step % 2 else size + step, high)


def notice_narrowing(name: str, before: AxisRange, after: AxisRange) -> None:
    """Tell the user if an axis has lost sizes."""
    if not all(map(after.holds, before.sizes[:2])) or after.max < before.max:
        logger.warning("%s: the default range %s is narrowed to %s, which the model supports", name, before, after)
