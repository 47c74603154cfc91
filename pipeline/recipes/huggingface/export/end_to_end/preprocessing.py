"""An image processor's steps, as the start of a program."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from transformers import BaseImageProcessor

from pipeline.config import IMAGE_AXES, Config
from pipeline.contract.profiles import AxisRange
from pipeline.errors import InputError
from pipeline.export.axes import notice_narrowing
from pipeline.export.operators.resampling import resize_photo
from pipeline.export.resizing.rules import Rule, resized
from pipeline.family.end_to_end import Preprocessing
from pipeline.family.subject import Axis, Subject
from pipeline.loading import photos
from pipeline.recipes.huggingface.export.end_to_end.processor_steps import Steps, model_inputs, steps_of
from pipeline.recipes.huggingface.export.end_to_end.watching import processed

Ranges = Mapping[str, AxisRange]

#: The model's own axes, where its input's size follows the photo's.
_MODEL_AXES = ("height", "width")
#: The model is run at its greatest height and width together.
_MOST_MODEL_EDGE = 2048
#: Up to so many sizes of photos are all looked at.
_MOST_PHOTOS = 100_000


def with_preprocessing(subject: Subject, processor: BaseImageProcessor, config: Config) -> Subject:
    """Give a model its image processor's steps, and the axes that those need.

    Args:
        subject: A transformers model.
        processor: Its image processor.
        config: Has the ranges of the photo.

    Raises:
        InputError: The processor cannot be reproduced, or not for photos in those ranges.
    """
    takes = inspect.signature(subject.model.forward).parameters
    steps = steps_of(processor, takes)
    rule = steps.geometry.rule
    ranges = _narrowed(rule, config, photos.ranges(config), {})
    bounds = _bounds(rule, ranges)
    longest = max(axis.max for axis in ranges.values())
    steps = dataclasses.replace(steps, geometry=dataclasses.replace(steps.geometry, bounds=bounds, longest=longest))

    def run(image: Tensor) -> dict[str, Tensor]:
        return model_inputs(steps, *resize_photo(image, steps.geometry.to_text()))

    def reference(image: Tensor) -> dict[str, Tensor]:
        inputs = processed(processor, list(image.cpu().numpy()))
        return {name: tensor.to(image.device) for name, tensor in inputs.items() if name in takes}

    def narrowed(wanted: Ranges, model: Ranges) -> Ranges:
        return _narrowed(rule, config, wanted, {} if steps.geometry.window else model)

    subject = dataclasses.replace(subject, preprocessing=Preprocessing(run, reference, ranges, narrowed))
    if steps.geometry.window or (config.model and config.model.sample):
        return subject
    axes = _model_axes(processor, steps, ranges)
    sample = subject.sample if axes.keys() <= subject.axes.keys() else functools.partial(_sample, steps)
    return dataclasses.replace(subject, axes={**subject.axes, **axes}, sample=sample)


def _model_axes(processor: BaseImageProcessor, steps: Steps, ranges: Ranges) -> dict[str, Axis]:
    rule = steps.geometry.rule
    usual = resized(rule, *(np.array(ranges[name].opt) for name in IMAGE_AXES))
    axes = {}
    for name, size, (least, most) in zip(_MODEL_AXES, usual, steps.geometry.bounds, strict=True):
        if most > max([_MOST_MODEL_EDGE, *(2 * edge for edge in rule.edges)]):
            raise InputError(
                f"{type(processor).__name__} would give the model a {name} of up to {most} for photos in range.",
                f"Narrow axes.{' and axes.'.join(IMAGE_AXES)} to the photos that you have.",
            )
        axes[name] = Axis(int(size), min=least, max=most, step=rule.multiple, default_max=most)
    return axes


def _sample(steps: Steps, batch_size: int, height: int, width: int) -> dict[str, Tensor]:
    pixels = photos.drawn(batch_size, height, width).movedim(-1, 1).float().contiguous()
    return model_inputs(steps, pixels, torch.ones(height, width, dtype=torch.bool))


def _bounds(rule: Rule, ranges: Ranges) -> tuple[tuple[int, int], ...]:
    """The least and the most of the resized height and width. Among many photos, those at the ends reach both."""
    heights, widths = (np.array(ranges[name].sizes) for name in IMAGE_AXES)
    grids = [np.meshgrid(heights[[0, -1]], widths), np.meshgrid(heights, widths[[0, -1]])]
    if heights.size * widths.size <= _MOST_PHOTOS:
        grids = [np.meshgrid(heights, widths)]
    height, width = (np.concatenate([grid.ravel() for grid in side]) for side in zip(*grids, strict=True))
    return tuple((int(sizes.min()), int(sizes.max())) for sizes in resized(rule, height, width))


def _narrowed(rule: Rule, config: Config, ranges: Ranges, model: Ranges) -> Ranges:
    """Without the thinnest photos, if those would become too thin for the model, and the config has not asked."""
    narrowed = dict(ranges)
    for index, (name, own) in enumerate(zip(IMAGE_AXES, _MODEL_AXES, strict=True)):
        axis = ranges[name]
        needed = model[own].min if own in model else 1
        edges = np.array(axis.sizes)
        longest = np.full_like(edges, ranges[IMAGE_AXES[1 - index]].max)
        sizes = resized(rule, *((edges, longest) if index == 0 else (longest, edges)))[index]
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
    for own, (least, most) in zip(_MODEL_AXES, _bounds(rule, narrowed), strict=True):
        if own in model and not all(map(model[own].holds, range(least, most + 1, rule.multiple))):
            raise InputError(
                f"photos are resized to a {own} of {least} to {most}, but the model's {own} is {model[own]}.",
                f"Leave axes.{own} out, or narrow axes.{' and axes.'.join(IMAGE_AXES)}.",
            )
    return narrowed
