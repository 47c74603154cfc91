"""From a text and its pictures to a model's inputs, through transformers' own processor."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jinja2
import numpy as np
import torch
from PIL import Image

from pipeline.errors import InputError, listing, summary
from pipeline.recipes.huggingface.runtime.engines import Arrays, Engines
from pipeline.recipes.huggingface.runtime.pictures.calls import called_with, seeing
from pipeline.recipes.huggingface.runtime.pictures.layout import TYPE_ARGUMENTS, VISION, PictureLayout
from pipeline.recipes.huggingface.runtime.pictures.prompts import message_of, needs_text, without_template

if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedModel, ProcessorMixin


def template_of(processor: ProcessorMixin) -> str | None:
    """Its default chat template, or else its tokenizer's."""
    templates = processor.chat_template or processor.tokenizer.chat_template
    template: str | None = templates.get("default") if isinstance(templates, dict) else templates
    return template


def placeholder_of(processor: ProcessorMixin, layout: PictureLayout) -> str:
    """What stands for a picture in a prompt: the processor's token, unless the template writes only its beginning."""
    token = str(getattr(processor, "image_token", processor.tokenizer.convert_ids_to_tokens(layout.token)))
    template = template_of(processor) or token
    beginning = str(getattr(processor, "boi_token", token))
    return beginning if token not in template and beginning in template else token


def with_arranged_features(model: PreTrainedModel, layout: PictureLayout, engines: Engines, inputs: Arrays) -> Arrays:
    """The inputs, with `features` in place of tiles that only the model's own Python can arrange."""

    def vision(arguments: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = engines.run(VISION, {"pixel_values": arguments["pixel_values"].numpy()})
        return {"features": torch.from_numpy(outputs["features"].astype(np.float32))}

    if layout.tiles != "arranged" or "pixel_values" not in inputs:
        return inputs
    rest = dict(inputs)
    pictures = {name: torch.from_numpy(rest.pop(name)) for name in layout.arguments if name in rest}
    with seeing(model, layout, vision):
        features = model.base_model.get_image_features(**pictures).pooler_output
    return rest | {"features": torch.cat(list(features)).numpy()}


def library_inputs(
    processor: ProcessorMixin,
    model: PreTrainedModel,
    layout: PictureLayout,
    text: str | None,
    pictures: Sequence[Image.Image],
) -> Arrays:
    """As `plain_inputs`. The model needs no weights. With no text, the processor may write the prompt itself."""
    try:
        given = _processed(processor, layout, text, pictures)
    except InputError:
        raise
    except (ValueError, TypeError, jinja2.TemplateError) as error:
        raise InputError(
            f"the model's processor does not take this question: {summary(error)}", "Give it another text or picture."
        ) from error
    if "input_ids" not in given:
        raise needs_text()
    names = ["input_ids", *layout.arguments, *([layout.types.argument] if layout.types else [])]
    known = {*names, *TYPE_ARGUMENTS, "attention_mask", "labels"}
    others = sorted(given.keys() & inspect.signature(model.forward).parameters.keys() - known)
    if others:
        raise InputError(
            f"the model's processor gives {listing(others)}, which this bundle does not take.", "Run it in PyTorch."
        )
    inputs = {name: torch.as_tensor(given[name]) for name in names if name in given}
    if pictures and layout.tiles == "stacked":
        inputs.pop("pixel_attention_mask", None)
        inputs["pixel_values"] = inputs["pixel_values"][0]
    if layout.has_3d_positions:
        offered = {"mm_token_type_ids": torch.zeros_like(given["input_ids"]), **given}
        inputs["position_ids"] = called_with(model.base_model.get_rope_index, offered)[0]
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def _processed(
    processor: ProcessorMixin, layout: PictureLayout, text: str | None, pictures: Sequence[Image.Image]
) -> BatchFeature:
    template = template_of(processor)
    placeholder = placeholder_of(processor, layout)
    # Several pictures of one prompt need a list of their own, which GOT-OCR's processor takes for the pages of a book.
    images = [list(pictures)] if len(pictures) > 1 else list(pictures) or None
    if text is None:
        if template is not None or not pictures:
            raise needs_text()
        return processor(images=images, return_tensors="pt")
    if template is None:
        return processor(text=[without_template(text, len(pictures), placeholder)], images=images, return_tensors="pt")
    chat = [{"role": "user", "content": message_of(text, len(pictures), placeholder)}]
    prompt = processor.apply_chat_template(chat, template, add_generation_prompt=True)
    start = processor.tokenizer.bos_token
    options = {"add_special_tokens": False} if start and prompt.startswith(start) else {}
    return processor(text=[prompt], images=images, return_tensors="pt", **options)
