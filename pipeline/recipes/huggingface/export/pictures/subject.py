"""A decoder with a KV cache, given its vision tower."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationMixin

from pipeline.config import AxisConfig
from pipeline.contract.components import ComponentSpec
from pipeline.contract.kv_cache import IMAGE_LEN
from pipeline.errors import InputError
from pipeline.family.subject import Part, Subject
from pipeline.recipes.huggingface.export.kv_cache_parts import most_tokens
from pipeline.recipes.huggingface.export.kv_cache_step import Step
from pipeline.recipes.huggingface.export.pictures.data_encoding import as_sample, encoded
from pipeline.recipes.huggingface.export.pictures.plain import plain_picture_files
from pipeline.recipes.huggingface.export.pictures.samples import around_pictures, sample_with_pictures
from pipeline.recipes.huggingface.export.pictures.step import PictureStep
from pipeline.recipes.huggingface.export.pictures.vision import unsupported, vision_of
from pipeline.recipes.huggingface.runtime.kv_cache import SELECTS_LOGITS
from pipeline.recipes.huggingface.runtime.pictures.layout import (
    PICTURE_LEN,
    PICTURES,
    TYPE_ARGUMENTS,
    VISION,
    PictureLayout,
    TokenTypes,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)

#: Of the largest picture, where pictures differ in their tokens.
_LEAST_TOKENS = 2


def with_pictures(cached: Subject, processor: Callable[[str], Any], written: Mapping[str, AxisConfig]) -> Subject:
    """The subject of a model that `sees_through_tokens`.

    Args:
        cached: Its subject for text alone, with a KV cache.
        processor: Loads one by the name of its class in transformers. `None` if the model's folder has none.
        written: The config's axes.

    Raises:
        InputError: Its tower or its mask is of another kind, or no picture would fit in a prompt.
    """
    model: PreTrainedModel = cached.model
    most = most_tokens(cached.axes["seq_len"], written.get("seq_len", AxisConfig()))
    vision = vision_of(model, processor("AutoImageProcessor"), most)
    tokens = vision.sizes.tokens or _LEAST_TOKENS
    if tokens > most - 2:
        raise InputError(
            f"a prompt has room for {most} tokens, which is too few for a picture between two words.",
            f"Set axes.seq_len.max to {tokens + 2} or more.",
        )
    has_3d_positions = vision.layout.patches == "grid" and hasattr(model.base_model, "get_rope_index")
    if not has_3d_positions and _numbers_tokens_itself(model):
        raise unsupported(model, "its `generate` numbers the tokens by a rule of its own")
    layout = dataclasses.replace(vision.layout, has_3d_positions=has_3d_positions, types=_token_types(model))
    wiring = {**cached.wiring, PICTURES: dataclasses.asdict(layout)}
    if layout.types:
        wiring["in_place"] = {**wiring["in_place"], "chunk": None}
    text = cached.parts["model"]
    assert isinstance(text.module, Step) and cached.stepwise

    def with_token_axes(spec: ComponentSpec) -> ComponentSpec:
        assert text.interface
        return dataclasses.replace(spec, token_axes=(*(text.interface(spec).token_axes or ()), IMAGE_LEN))

    whole_processor = functools.cache(functools.partial(processor, "AutoProcessor"))
    encode = functools.partial(encoded, model, layout, whole_processor)
    step = PictureStep(text.module, layout)
    parts = {
        VISION: Part(vision.module, unused=vision.text_children, occasional_axis=PICTURE_LEN),
        "model": Part(step, unused=vision.own_children, interface=with_token_axes, occasional_axis=IMAGE_LEN),
    }
    return dataclasses.replace(
        cached,
        parts=parts,
        files={**cached.files, **_plain_files(cached, whole_processor, layout)},
        wiring=wiring,
        sample=functools.partial(sample_with_pictures, model, layout, vision.sizes, most, cached.sample),
        stepwise=functools.partial(around_pictures, layout, cached.stepwise),
        encode=functools.partial(as_sample, layout, SELECTS_LOGITS in wiring, encode),
    )


def _plain_files(cached: Subject, processor: Callable[[], Any], layout: PictureLayout) -> dict[str, bytes]:
    """The engines need only the image processor, so they are built where the whole one lacks a package."""
    try:
        whole = processor()
    except InputError as error:
        logger.warning("`run` will need transformers and torch for this model, since here %s", error.cause)
        return {}
    return {} if whole is None else plain_picture_files(cached.files, whole, cached.model, layout)


def _numbers_tokens_itself(model: PreTrainedModel) -> bool:
    """Samples give the model its positions, so no comparison with them would show that."""
    method = "_prepare_position_ids_for_generation"
    is_overridden = getattr(type(model), method, None) is not getattr(GenerationMixin, method, None)
    return is_overridden or hasattr(model.base_model, "get_rope_index")


def _token_types(model: PreTrainedModel) -> TokenTypes | None:
    """The argument, if any, that changes which tokens a token sees."""
    ids = torch.arange(6)[None] + (6 if model.config.image_token_id < 6 else 0)
    positions = torch.arange(6)[None]

    @torch.no_grad()
    def logits(**types: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=positions, **types).logits

    for argument in TYPE_ARGUMENTS:
        if argument not in inspect.signature(model.forward).parameters:
            continue
        results = [logits(**{argument: torch.full_like(ids, kind)}) for kind in (0, 1)]
        if torch.equal(*results):
            continue
        for kind in (0, 1):
            others = torch.cat([torch.full_like(ids[:, :3], kind), torch.full_like(ids[:, 3:], 1 - kind)], 1)
            alone = logits(**{argument: others})[:, :3]
            if torch.allclose(alone, results[kind][:, :3], rtol=0, atol=1e-5 * float(alone.abs().max())):
                return TokenTypes(argument, kind)
        raise unsupported(model, f"no value of its {argument} makes a token see only earlier ones")
    return None
