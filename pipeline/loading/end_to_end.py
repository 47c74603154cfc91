"""The program that the config asks for: steps before the model, the model, and steps after it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from pipeline.config import Config
from pipeline.contract.profiles import AxisRange
from pipeline.contract.program import NoProgram
from pipeline.errors import InputError
from pipeline.export import reference
from pipeline.family.end_to_end import IMAGE, EndToEnd
from pipeline.family.source import Source
from pipeline.family.subject import Subject
from pipeline.loading import photos, user_steps
from pipeline.wiring.calls import Call


def with_steps(subject: Subject, source: Source) -> Subject:
    """Give a model the program that the config asks for. The user's functions replace its recipe's own steps.

    Args:
        subject: The model, divided into its components.
        source: Has the config.

    Raises:
        InputError: The model has no such steps, or can take none.
    """
    config = source.config
    if isinstance(subject.program, NoProgram):
        raise InputError(
            f"the model cannot be built end to end: {subject.program.reason}.",
            "Leave out --end-to-end, `preprocess` and `postprocess`.",
        )
    if subject.program and (config.preprocess or config.postprocess):
        raise InputError(
            f"the recipe {source.recipe} has its own steps before and after the model.",
            "Remove `preprocess` and `postprocess`.",
        )
    if subject.program:
        return subject
    if config.preprocess:
        subject = dataclasses.replace(subject, preprocessing=user_steps.preprocessing(config, subject))
    if config.postprocess:
        subject = dataclasses.replace(subject, postprocessing=user_steps.postprocessing(config, subject))
    if config.end_to_end and not (subject.preprocessing and subject.postprocessing):
        raise InputError(
            f"end_to_end takes the steps from a checkpoint's image processor, and the recipe {source.recipe} has none.",
            "Leave it out, and name your own functions under `preprocess` and `postprocess`.",
        )
    return dataclasses.replace(subject, program=_program(subject, config))


def _program(subject: Subject, config: Config) -> EndToEnd:
    run = functools.partial(_traced, subject)
    expected = functools.partial(_expected, subject)
    before = subject.preprocessing
    if before is None:
        return EndToEnd(None, run, expected)

    def narrowed(model: Mapping[str, AxisRange], batch_size: int) -> Mapping[str, AxisRange]:
        axes = photos.for_batch(before.axes, config, batch_size)
        return before.narrowed(axes, model) if before.narrowed else axes

    return EndToEnd(photos.sample, run, expected, before.axes, narrowed=narrowed)


def _traced(subject: Subject, inputs: Mapping[str, Any], _: Mapping[str, Call]) -> Any:
    before = subject.preprocessing
    after = subject.postprocessing
    output = reference.call_model(subject, before.run(inputs[IMAGE]) if before else inputs)
    return after.run(output, inputs[IMAGE] if before else None) if after else output


def _expected(subject: Subject, inputs: Mapping[str, Any]) -> Any:
    before = subject.preprocessing
    after = subject.postprocessing
    output = reference.call_model(subject, before.reference(inputs[IMAGE]) if before else inputs)
    return after.reference(output, inputs[IMAGE] if before else None) if after else output
