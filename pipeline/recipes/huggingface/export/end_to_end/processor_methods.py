"""An image processor's steps after the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import BaseImageProcessor, PreTrainedModel

from pipeline.errors import InputError


def method_of(processor: BaseImageProcessor, name: str, model: PreTrainedModel) -> Callable[..., Any]:
    """The processor's method of that name. `InputError` if it has none."""
    method: Callable[..., Any] | None = getattr(processor, name, None)
    if method is None:
        raise InputError(
            f"end_to_end takes the steps after {type(model).__name__} from {name}, which the checkpoint's "
            f"{type(processor).__name__} lacks.",
            "Save the model's own processor beside it, or name a function of your own under `postprocess`.",
        )
    return method
