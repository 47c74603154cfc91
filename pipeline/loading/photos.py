"""The photos that an end-to-end program takes: the range of their sizes, and made-up ones."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.config import IMAGE_AXES, AxisConfig
from pipeline.contract.profiles import AxisRange
from pipeline.export import axes
from pipeline.family.end_to_end import IMAGE
from pipeline.family.subject import Axis

_USUAL_SIZE = (480, 640)
_LEAST_EDGE = 16
#: The longer edge of 12 megapixels at 3:2.
_MOST_EDGE = 4288


def ranges(written: Mapping[str, AxisConfig]) -> dict[str, AxisRange]:
    """The range of a photo's height and width, from what the config says of them."""
    offered = {name: Axis(usual, default_max=_MOST_EDGE) for name, usual in zip(IMAGE_AXES, _USUAL_SIZE, strict=True)}
    return axes.wanted_ranges(offered, {name: _with_least(written.get(name, AxisConfig())) for name in offered})


def _with_least(axis: AxisConfig) -> AxisConfig:
    if axis.step or axis.min:
        return axis
    return axis.model_copy(update={"min": min(_LEAST_EDGE, axis.opt or _LEAST_EDGE, axis.max or _LEAST_EDGE)})


def sample(batch_size: int, image_height: int, image_width: int) -> dict[str, Tensor]:
    """A program's input, drawn from torch's generator."""
    return {IMAGE: torch.randint(256, (batch_size, image_height, image_width, 3), dtype=torch.uint8)}
