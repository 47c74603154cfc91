"""The photos that an end-to-end program takes: the range of their sizes, and samples that are none of the user's."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.config import IMAGE_AXES, AxisConfig, Config
from pipeline.contract.profiles import AxisRange
from pipeline.export import axes
from pipeline.family.end_to_end import IMAGE
from pipeline.family.subject import Axis

logger = logging.getLogger(__name__)

#: A cup of coffee, by Rachel Michetti, who gave it to the public domain (CC0). It comes from scikit-image's data.
PHOTO = Path(__file__).with_name("coffee.jpg")

_USUAL_SIZE = (480, 640)
_LEAST_EDGE = 16
#: The longer edge of 12 megapixels at 3:2.
_MOST_EDGE = 4288
#: By default, a batch holds no more pixels than so many of the largest photos. Each takes up to 1 GB to resize.
_MOST_PHOTOS = 4
_GRAIN = 8


def ranges(config: Config) -> dict[str, AxisRange]:
    """The range of a photo's height and width, from what the config says of them."""
    offered = {name: Axis(usual, default_max=_MOST_EDGE) for name, usual in zip(IMAGE_AXES, _USUAL_SIZE, strict=True)}
    return axes.wanted_ranges(offered, {name: _with_least(config.axes.get(name, AxisConfig())) for name in offered})


def _with_least(axis: AxisConfig) -> AxisConfig:
    if axis.step or axis.min:
        return axis
    return axis.model_copy(update={"min": min(_LEAST_EDGE, axis.opt or _LEAST_EDGE, axis.max or _LEAST_EDGE)})


def for_batch(wanted: Mapping[str, AxisRange], config: Config, batch_size: int) -> dict[str, AxisRange]:
    """The ranges, with a lower `max` where the config gives none and a full batch would take too much memory."""
    edge = int(_MOST_EDGE * math.sqrt(_MOST_PHOTOS / batch_size))
    narrowed = dict(wanted)
    for name, axis in wanted.items():
        if edge < axis.max and not config.axes.get(name, AxisConfig()).max:
            narrowed[name] = axis._replace(max=max(edge, axis.opt)).in_steps(axis.step)
            logger.warning(
                "with batches of %d, %s ends at %d; set axes.%s.max for more",
                batch_size,
                name,
                narrowed[name].max,
                name,
            )
    return narrowed


def sample(batch_size: int, image_height: int, image_width: int) -> dict[str, Tensor]:
    """A program's input."""
    return {IMAGE: drawn(batch_size, image_height, image_width)}


def drawn(batch_size: int, height: int, width: int) -> Tensor:
    """Random parts of `PHOTO`, each with grain and a patch of plain noise, from NumPy's global generator."""
    random = np.random.default_rng(np.random.randint(2**31))
    photos = np.empty((batch_size, height, width, 3), np.uint8)
    with Image.open(PHOTO) as whole:
        for photo in photos:
            box = (random.uniform(0, 0.2, 4) + np.array([0, 0, 0.8, 0.8])) * (*whole.size, *whole.size)
            photo[:] = np.asarray(whole.resize((width, height), Image.Resampling.BILINEAR, tuple(box)))
            photo ^= random.integers(_GRAIN, size=photo.shape, dtype=np.uint8)
            top, left = random.integers((height, width))
            patch = photo[top : top + height // 3 + 1, left : left + width // 3 + 1]
            patch[:] = random.integers(256, size=patch.shape, dtype=np.uint8)
    return torch.from_numpy(photos)
