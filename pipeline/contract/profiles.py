"""The ranges of axes, and the shape profiles that follow from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.contract.records import read_as
from pipeline.contract.tensors import TensorSpec

#: For each input, its "min", "opt" and "max" shape.
Profile = dict[str, dict[str, list[int]]]


class AxisRange(NamedTuple):
    """The sizes that an axis takes: `min`, which may be 0, and every `step`-th from there to `max`."""

    min: int
    opt: int
    max: int
    step: int = 1
    #: The axis that this one continues, as new tokens do cached ones. Together they are at most this `max`.
    after: str | None = None
    #: Of the axes that have one, as a photo's two edges may, none is more than so many times another.
    aspect_ratio: int | None = None

    def __str__(self) -> str:
        return f"{self.min}..{self.max}" + (f" in steps of {self.step}" if self.step > 1 else "")

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.step)

    def holds(self, size: int) -> bool:
        return self.min <= size <= self.max and (size - self.min) % self.step == 0

    def in_steps(self, step: int) -> AxisRange:
        """The part of the range that whole steps from `opt` reach."""
        return self._replace(
            min=self.min + (self.opt - self.min) % step, max=self.max - (self.max - self.opt) % step, step=step
        )


def overfull(ranges: Mapping[str, AxisRange], sizes: Mapping[str, int]) -> str | None:
    """The axis, if any, that passes its `max` together with the one that it continues."""
    continuing = ((name, axis) for name, axis in ranges.items() if axis.after in sizes and name in sizes)
    return next((name for name, axis in continuing if sizes[name] + sizes[str(axis.after)] > axis.max), None)


def out_of_proportion(ranges: Mapping[str, AxisRange], sizes: Mapping[str, int]) -> tuple[str, str] | None:
    """The shortest and the longest of the axes that have an `aspect_ratio`, if the two are further apart than that."""
    edges = [name for name, axis in ranges.items() if axis.aspect_ratio and name in sizes]
    if not edges:
        return None
    short = min(edges, key=sizes.__getitem__)
    long = max(edges, key=sizes.__getitem__)
    return (short, long) if sizes[long] > sizes[short] * (ranges[long].aspect_ratio or 0) else None


def default_range(opt: int) -> AxisRange:
    return AxisRange(1, opt, max(2 * opt, opt + 64))


def shape_profile(inputs: Sequence[TensorSpec], ranges: Mapping[str, AxisRange]) -> Profile:
    return {
        tensor.name: {
            point: [getattr(ranges[size], point) if isinstance(size, str) else size for size in tensor.shape]
            for point in ("min", "opt", "max")
        }
        for tensor in inputs
    }


def read_program_axes(data: Mapping[str, object]) -> dict[str, AxisRange]:
    """The `axes` and `aspect_ratios` of the metadata's `program`. `ValueError` says how they are damaged."""
    axes = {}
    for name, sizes in read_as(dict[str, tuple[int, int, int, int]], data.get("axes", {}), "program.axes").items():
        axis = AxisRange(*sizes)
        if not (0 <= axis.min <= axis.opt <= axis.max and axis.step > 0):
            raise ValueError(f"program.axes.{name} is {list(sizes)}, not [min, opt, max, step]")
        axes[name] = axis
    for name, ratio in read_as(dict[str, int], data.get("aspect_ratios", {}), "program.aspect_ratios").items():
        if name not in axes or ratio < 1:
            raise ValueError(f"program.aspect_ratios.{name} is {ratio}, not 1 or more for an axis of program.axes")
        axes[name] = axes[name]._replace(aspect_ratio=ratio)
    return axes
