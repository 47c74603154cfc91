"""From a text and its pictures to a model's inputs, through transformers' own processor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jinja2
import torch
from PIL import Image

from pipeline.errors import InputError, summary
from pipeline.recipes.huggingface.runtime.engines import Arrays
from pipeline.recipes.huggingface.runtime.pictures.calls import called_with
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout
from pipeline.recipes.huggingface.runtime.pictures.prompts import message_of, without_template

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin


def template_of(processor: ProcessorMixin) -> str | None:
    """Its default chat template, or else its tokenizer's."""
    templates = processor.chat_template or processor.tokenizer.chat_template
    template: str | None = templates.get("default") if isinstance(templates, dict) else templates
    return template


def library_inputs(
    processor: ProcessorMixin, model: PreTrainedModel, layout: PictureLayout, text: str, pictures: Sequence[Image.Image]
) -> Arrays:
    """As `plain_inputs`. The model needs no weights."""
    template = template_of(processor)
    start = processor.tokenizer.bos_token
    try:
        if template is None:
            prompt = without_template(text, len(pictures), processor.image_token)
        else:
            chat = [{"role": "user", "content": message_of(text, len(pictures), processor.image_token)}]
            prompt = processor.apply_chat_template(chat, template, add_generation_prompt=True)
        options = {"add_special_tokens": False} if template and start and prompt.startswith(start) else {}
        given = processor(text=[prompt], images=[list(pictures)] if pictures else None, return_tensors="pt", **options)
    except (ValueError, TypeError, jinja2.TemplateError) as error:
        raise InputError(
            f"the model's processor does not take this question: {summary(error)}", "Give it another text or picture."
        ) from error
    names = ["input_ids", "pixel_values", "image_grid_thw", *([layout.types.argument] if layout.types else [])]
    inputs = {name: given[name] for name in names if name in given}
    if "pixel_values" in inputs and inputs["pixel_values"].ndim == 5:
        inputs["pixel_values"] = inputs["pixel_values"][0]
    if layout.has_3d_positions:
        offered = {"mm_token_type_ids": torch.zeros_like(given["input_ids"]), **given}
        inputs["position_ids"] = called_with(model.base_model.get_rope_index, offered)[0]
    return {name: tensor.numpy() for name, tensor in inputs.items()}
