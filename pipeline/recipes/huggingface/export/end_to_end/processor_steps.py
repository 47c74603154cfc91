"""Finding an image processor's steps from what it does to photos, so that no table of its classes is needed."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import BaseImageProcessor

from pipeline.export.operators.resampling import resize_photo
from pipeline.export.resizing.filters import KERNELS
from pipeline.export.resizing.nearest import NEAREST
from pipeline.export.resizing.photo import Anchor, Geometry, start_of
from pipeline.export.resizing.unrounded import UNROUNDED_KERNELS, resized_unrounded
from pipeline.recipes.huggingface.export.end_to_end.processor_rule import rule_of
from pipeline.recipes.huggingface.export.end_to_end.watching import (
    Unreproducible,
    Watched,
    order_of_pillow,
    watch,
)

PIXELS = "pixel_values"
MASK = "pixel_mask"

#: Wide and upright, large and small, and with each remainder of the pixels that a centred window leaves.
_WATCHED_SIZES = ((333, 500), (500, 333), (150, 201), (203, 150), (149, 202), (97, 97), (48, 67), (65, 48), (90, 700))
#: Of a level. The libraries normalize in float32.
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Levels:
    """Rescaling, normalizing and flipping, all in one: for each channel, `photo[source] * scale + offset`."""

    sources: list[int]
    scales: list[float]
    offsets: list[float]
    #: The value of each channel where the photo is padded.
    fills: list[float]


@dataclass(frozen=True)
class Steps:
    """All that an image processor does."""

    geometry: Geometry
    levels: Levels
    #: The type of `MASK`, if the model gets one.
    mask: torch.dtype | None
    #: Whether the resized pixels keep their fractions of a level.
    is_unrounded: bool


def resized_by(steps: Steps, image: Tensor) -> tuple[Tensor, Tensor]:
    """The two results of `resized_photo`, in operations that can be traced."""
    geometry = steps.geometry
    if steps.is_unrounded:
        return _in_window(geometry, resized_unrounded(image, geometry.rule.edges, geometry.kernel))
    pixels, is_inside = resize_photo(image, geometry.to_text())
    return pixels, is_inside


def model_inputs(steps: Steps, pixels: Tensor, is_inside: Tensor) -> dict[str, Tensor]:
    """The model's inputs, from the two results of `resized_photo`."""

    def by_channel(numbers: Sequence[float]) -> Tensor:
        return torch.tensor(numbers).reshape(3, 1, 1)

    levels = steps.levels
    if levels.sources != [0, 1, 2]:
        pixels = pixels.index_select(1, torch.tensor(levels.sources))
    values = pixels * by_channel(levels.scales) + by_channel(levels.offsets)
    inputs = {PIXELS: torch.where(is_inside, values, by_channel(levels.fills)) if steps.geometry.window else values}
    if steps.mask:
        inputs[MASK] = is_inside.to(steps.mask).repeat(pixels.shape[0], 1, 1)
    return inputs


def steps_of(processor: BaseImageProcessor, taken: Collection[str]) -> Steps:
    """Find the steps that give what a processor gives.

    Args:
        processor: It is run on made-up photos.
        taken: The names of the model's arguments.

    Raises:
        Unreproducible: It does something else.
    """
    random = np.random.default_rng(0)
    seen = [watch(processor, random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in _WATCHED_SIZES]
    inputs = seen[0].inputs
    for name in sorted(inputs.keys() & set(taken) - {PIXELS, MASK}):
        raise Unreproducible(processor, f"it also gives the model {name}")
    if PIXELS not in inputs or inputs[PIXELS].shape[:-2] != (1, 3):
        raise Unreproducible(processor, f"it does not give {PIXELS} as one picture of three channels")
    is_unrounded = any(watched.resize and watched.resize.is_unrounded for watched in seen)
    geometry = _geometry(processor, seen, is_unrounded=is_unrounded)
    levels = _levels(processor)
    mask = inputs[MASK].dtype if MASK in inputs and MASK in taken else None
    for anchor in typing.get_args(Anchor):
        placed = dataclasses.replace(geometry, anchor=anchor)
        steps = Steps(placed, dataclasses.replace(levels, fills=_fills(placed, seen)), mask, is_unrounded)
        if all(_explains(steps, watched) for watched in seen):
            return steps
    raise Unreproducible(processor, "it does more than resize, crop or pad a photo, and scale each channel")


def _geometry(processor: BaseImageProcessor, seen: Sequence[Watched], *, is_unrounded: bool) -> Geometry:
    filters = {(watched.resize.kernel, watched.resize.arithmetic) for watched in seen if watched.resize}
    kernel, arithmetic = min(filters, default=("bilinear", "pillow"))
    if len(filters) > 1:
        raise Unreproducible(processor, "it chooses its filter by the photo")
    if kernel not in (UNROUNDED_KERNELS if is_unrounded else (*KERNELS, *NEAREST)):
        raise Unreproducible(processor, f"it resizes with the filter {kernel}")
    rule = rule_of(processor)
    if kernel in NEAREST and rule.kind != "fixed":
        raise Unreproducible(processor, "it resizes to the nearest pixel, at a size that follows the photo's")
    if is_unrounded and rule.kind != "fixed":
        raise Unreproducible(processor, "it rescales a photo, and then resizes it to a size that follows the photo's")
    shapes = {(watched.inputs[PIXELS].shape[2], watched.inputs[PIXELS].shape[3]) for watched in seen}
    order = order_of_pillow() if filters and arithmetic == "pillow" and kernel in KERNELS else "never"
    return Geometry(rule, kernel, arithmetic, order, window=shapes.pop() if len(shapes) == 1 else None)


def _levels(processor: BaseImageProcessor) -> Levels:
    """From a black photo, and one of each primary colour. Padding is alike in all, so it is not looked at."""
    colours = 255 * np.eye(4, 3, -1, dtype=np.uint8)
    photos = (np.tile(colour, (*_WATCHED_SIZES[2], 1)) for colour in colours)
    black, *primaries = (watch(processor, photo).inputs[PIXELS][0].flatten(1).double() for photo in photos)
    changes = torch.stack(primaries) - black
    place = int(changes.abs().sum((0, 1)).argmax())
    scales = changes[..., place] / 255
    sources = scales.abs().argmax(0)
    return Levels(sources.tolist(), scales[sources, range(3)].tolist(), black[:, place].tolist(), [])


def _resized_in(watched: Watched) -> Tensor:
    """The levels that the processor itself has resized."""
    resize = watched.resize
    if resize and resize.is_unrounded:
        return resized_unrounded(torch.tensor(watched.photo)[None], resize.new, resize.kernel)
    return torch.tensor(watched.pixels).movedim(-1, 0)[None].float()


def _in_window(geometry: Geometry, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """What `resized_photo` gives, from resized levels."""
    is_inside = []
    for dimension, count in enumerate(geometry.window or pixels.shape[2:], start=2):
        size = pixels.shape[dimension]
        places = torch.arange(count) + int(start_of(geometry.anchor, np.array(size), count))
        pixels = pixels.index_select(dimension, places.clamp(0, size - 1))
        is_inside.append((places >= 0) & (places < size))
    return pixels, is_inside[0][:, None] & is_inside[1]


def _fills(geometry: Geometry, seen: Sequence[Watched]) -> list[float]:
    for watched in seen if geometry.window else ():
        padding = watched.inputs[PIXELS][0][:, ~_in_window(geometry, _resized_in(watched))[1]]
        if padding.numel():
            return padding[:, 0].float().tolist()
    return [0.0] * 3


def _explains(steps: Steps, watched: Watched) -> bool:
    tolerance = _TOLERANCE * max(map(abs, steps.levels.scales))
    for name, ours in model_inputs(steps, *_in_window(steps.geometry, _resized_in(watched))).items():
        theirs = watched.inputs[name]
        if ours.shape != theirs.shape or not torch.allclose(ours.float(), theirs.float(), rtol=0, atol=tolerance):
            return False
    return True
