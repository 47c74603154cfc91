"""Choosing the steps around a transformers model: its image processor's before it, and its task's after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from transformers import BaseImageProcessor, PreTrainedModel

from pipeline.config import IMAGE_AXES, Config
from pipeline.errors import InputError
from pipeline.family.end_to_end import Postprocessing
from pipeline.family.subject import Subject
from pipeline.loading import photos
from pipeline.recipes.huggingface.export.end_to_end import classification, depth, detection, segmentation
from pipeline.recipes.huggingface.export.end_to_end.preprocessing import with_preprocessing
from pipeline.recipes.huggingface.runtime.tasks import task_of

#: By the head in the name of a model's class. Each raises `InputError` for a model that it cannot serve.
_POSTPROCESSING: dict[str, Callable[[PreTrainedModel, BaseImageProcessor], Postprocessing]] = {
    "ImageClassification": classification.postprocessing,
    "ImageClassificationWithTeacher": classification.postprocessing,
    "ObjectDetection": detection.postprocessing,
    "SemanticSegmentation": segmentation.postprocessing,
    "UniversalSegmentation": segmentation.postprocessing,
    "DepthEstimation": depth.postprocessing,
}


def with_own_steps(subject: Subject, processor: BaseImageProcessor | None, config: Config) -> Subject:
    """Give a model those of its checkpoint's steps that the config has no function for.

    Args:
        subject: A transformers model.
        processor: Its image processor, if it has one.
        config: One that sets `end_to_end`.

    Raises:
        InputError: The checkpoint has no such steps, or they cannot be reproduced.
    """
    if config.preprocess and config.postprocess:
        return subject
    model: PreTrainedModel = subject.model
    name = type(model).__name__
    if model.main_input_name != "pixel_values":
        raise InputError(
            f"end_to_end is for models that take a photo, and {name} takes {model.main_input_name}.", "Leave it out."
        )
    if processor is None:
        raise InputError(
            f"end_to_end takes its steps from the image processor of {name}, and the checkpoint has none.",
            "Save the processor beside the model, or name your own functions under `preprocess` and `postprocess`.",
        )
    _assert_is_the_librarys(processor, config)
    if not config.postprocess:
        task = task_of(model)
        if task not in _POSTPROCESSING:
            raise InputError(
                f"end_to_end has no steps after {name}. It has those of {', '.join(_POSTPROCESSING)}.",
                "Name a function of your own under `postprocess`.",
            )
        subject = dataclasses.replace(subject, postprocessing=_POSTPROCESSING[task](model, processor))
    return subject if config.preprocess else with_preprocessing(subject, processor, config)


def _assert_is_the_librarys(processor: BaseImageProcessor, config: Config) -> None:
    """A processor is run and not traced, so a branch at a few sizes would not show. transformers' own have none."""
    is_foreign = not type(processor).__module__.startswith("transformers.")
    if is_foreign and any(axis.min < axis.max for axis in photos.ranges(config).values()):
        raise InputError(
            f"end_to_end cannot prove the checkpoint's {type(processor).__name__} over a range of photos: it has code "
            "of its own, which may branch on their size.",
            f"Give axes.{' and axes.'.join(IMAGE_AXES)} one size each, or write its steps in torch and name them under "
            "`preprocess` and `postprocess`.",
        )
