"""Refusing a model that sees or hears, where its bundle would not."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class _Modality:
    word: str
    #: The part of a config that describes its encoder. A checkpoint with no such encoder sets it to null.
    config: str
    #: How the names of the arguments start that carry it.
    arguments: tuple[str, ...]


_MODALITIES = (
    _Modality(
        "pictures",
        "vision_config",
        (
            "pixel_values",
            "images",
            "image_pixel_values",
            "image_patches",
            "flattened_patches",
            "visual_embeds",
            "visual_feats",
        ),
    ),
    _Modality("sound", "audio_config", ("input_features", "input_values", "audio_values", "audio_input_features")),
)


def sees_through_tokens(model: PreTrainedModel) -> bool:
    """Whether it is a decoder in whose prompt a special token stands for each part of a picture."""
    return (
        "pixel_values" in inspect.signature(model.forward).parameters
        and not model.config.is_encoder_decoder
        and hasattr(model.base_model, "get_image_features")
        and getattr(model.config, "vision_config", None) is not None
        and isinstance(getattr(model.config, "image_token_id", None), int)
    )


def assert_none_left_out(model: PreTrainedModel, inputs: Collection[str], remedy: str, *, has_cache: bool) -> None:
    """Raise `InputError` if the model takes pictures or sound, and none of these inputs carries them.

    With a KV cache, the pictures of a model that `sees_through_tokens` get a component of their own.
    """
    if sees_through_tokens(model):
        if not has_cache:
            raise InputError(
                f"{type(model).__name__} takes pictures as pixel_values, which its bundle would leave out.",
                f"Pass --kv-cache, which builds its vision tower too. Or: {remedy}",
            )
        inputs = [*inputs, "pixel_values"]
    takes = inspect.signature(model.forward).parameters
    for modality in _MODALITIES:
        arguments = [name for name in takes if name.startswith(modality.arguments)]
        has_encoder = getattr(model.config, modality.config, True) is not None
        if arguments and has_encoder and not any(name in inputs for name in arguments):
            raise InputError(
                f"{type(model).__name__} takes {modality.word} as {arguments[0]}, which its bundle would leave out.",
                remedy,
            )
