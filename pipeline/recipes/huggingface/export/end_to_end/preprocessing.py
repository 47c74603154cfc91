"""An image processor's steps, as the start of a program."""

from __future__ import annotations

import dataclasses
import functools
import inspect

import numpy as np
import torch
from torch import Tensor
from transformers import BaseImageProcessor

from pipeline.config import IMAGE_AXES, Config
from pipeline.export.resizing.rules import resized
from pipeline.family.end_to_end import Preprocessing
from pipeline.family.subject import Axis, Subject
from pipeline.loading import photos
from pipeline.recipes.huggingface.export.end_to_end import photo_ranges
from pipeline.recipes.huggingface.export.end_to_end.photo_ranges import MODEL_AXES, Ranges
from pipeline.recipes.huggingface.export.end_to_end.processor_steps import Steps, model_inputs, resized_by, steps_of
from pipeline.recipes.huggingface.export.end_to_end.watching import processed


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
    has_axes = not (steps.geometry.window or (config.model and config.model.sample))
    ranges: Ranges = photos.ranges(config)
    if has_axes:
        ranges = photo_ranges.without_too_large(rule, config, ranges)
    ranges = photo_ranges.without_too_thin(rule, config, ranges, {})
    geometry = dataclasses.replace(
        steps.geometry,
        bounds=photo_ranges.bounds(rule, ranges),
        longest=max(axis.max for axis in ranges.values()),
        most_shrinking=photo_ranges.most_shrinking(rule, ranges),
    )
    steps = dataclasses.replace(steps, geometry=geometry)

    def run(image: Tensor) -> dict[str, Tensor]:
        return model_inputs(steps, *resized_by(steps, image))

    def reference(image: Tensor) -> dict[str, Tensor]:
        inputs = processed(processor, list(image.cpu().numpy()))
        return {name: tensor.to(image.device) for name, tensor in inputs.items() if name in takes}

    def narrowed(wanted: Ranges, model: Ranges) -> Ranges:
        return photo_ranges.without_too_thin(rule, config, wanted, {} if steps.geometry.window else model)

    subject = dataclasses.replace(subject, preprocessing=Preprocessing(run, reference, ranges, narrowed))
    if not has_axes:
        return subject
    axes = _model_axes(steps, ranges)
    sample = subject.sample if axes.keys() <= subject.axes.keys() else functools.partial(_sample, steps)
    return dataclasses.replace(subject, axes={**subject.axes, **axes}, sample=sample)


def _model_axes(steps: Steps, ranges: Ranges) -> dict[str, Axis]:
    rule = steps.geometry.rule
    usual = resized(rule, *(np.array(ranges[name].opt) for name in IMAGE_AXES))
    axes = {}
    for name, size, (least, most) in zip(MODEL_AXES, usual, steps.geometry.bounds, strict=True):
        axes[name] = Axis(int(size), min=least, max=most, step=rule.multiple, default_max=most, is_derived=True)
    return axes


def _sample(steps: Steps, batch_size: int, height: int, width: int) -> dict[str, Tensor]:
    pixels = photos.drawn(batch_size, height, width).movedim(-1, 1).float().contiguous()
    return model_inputs(steps, pixels, torch.ones(height, width, dtype=torch.bool))
