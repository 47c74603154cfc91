"""An image processor's steps after the model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from transformers import BaseImageProcessor, PreTrainedModel

from pipeline.errors import InputError


def method_of(processor: BaseImageProcessor, name: str, model: PreTrainedModel) -> Callable[..., Any]:
    """The processor's method of that name. `InputError` if it has none, or one that needs more than the outputs."""
    method: Callable[..., Any] | None = getattr(processor, name, None)
    if method is None:
        raise InputError(
            f"end_to_end takes the steps after {type(model).__name__} from {name}, which the checkpoint's "
            f"{type(processor).__name__} lacks.",
            "Save the model's own processor beside it, or name a function of your own under `postprocess`.",
        )
    _, *others = inspect.signature(method).parameters.values()
    for parameter in others:
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            raise InputError(
                f"the {name} of {type(processor).__name__} needs {parameter.name}, and so cannot be followed.",
                "Name a function of your own under `postprocess`.",
            )
    return method
