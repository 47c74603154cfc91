"""An image processor's steps, as the start of a program."""

from __future__ import annotations

from transformers import BaseImageProcessor

from pipeline.config import Config
from pipeline.errors import InputError
from pipeline.family.subject import Subject


def with_preprocessing(subject: Subject, processor: BaseImageProcessor, config: Config) -> Subject:
    """Raises `InputError`, since no processor's steps can be reproduced yet."""
    raise InputError(
        f"the steps of {type(processor).__name__} cannot be reproduced.", "Name a function under `preprocess`."
    )
