"""The user's own `preprocess` and `postprocess`, as steps of a program."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pipeline.config import Config
from pipeline.errors import InputError
from pipeline.family.end_to_end import IMAGE, Postprocessing, Preprocessing
from pipeline.family.subject import Subject
from pipeline.loading import photos, user_functions
from pipeline.wiring.calls import name_arguments


def preprocessing(config: Config, subject: Subject) -> Preprocessing:
    """`preprocess(image)` gives the model's one input, a tuple of its inputs, or its keyword inputs.

    Raises:
        InputError: The config names no function.
    """
    function = user_functions.resolve("preprocess", str(config.preprocess))

    def run(image: Tensor) -> Mapping[str, Any]:
        inputs = function(image)
        if isinstance(inputs, Mapping):
            return inputs
        return name_arguments(subject.model, inputs if isinstance(inputs, tuple) else (inputs,), {})

    return Preprocessing(run, run, photos.ranges(config))


def postprocessing(reference: str, *, has_image: bool) -> Postprocessing:
    """`postprocess(output)` takes what the model returns. It also gets the photo if it has a parameter `image`.

    Raises:
        InputError: The reference names no function, or one that needs a photo where the program takes none.
    """
    function = user_functions.resolve("postprocess", reference)
    parameter = inspect.signature(function).parameters.get(IMAGE)
    if parameter and parameter.default is parameter.empty and not has_image:
        raise InputError(
            f"postprocess takes '{IMAGE}', but the program takes the model's own inputs, and no photo.",
            "Name a function under `preprocess`, or remove that parameter.",
        )

    def run(output: Any, image: Tensor | None) -> Any:
        return function(output, image=image) if parameter and has_image else function(output)

    return Postprocessing(run, run)
