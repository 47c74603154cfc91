"""Users' pictures and questions as the inputs of a vision-language model, through its own processor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.contract.profiles import AxisRange
from pipeline.data import Unfit, columns
from pipeline.data.table_columns import table_of
from pipeline.errors import InputError
from pipeline.recipes.huggingface.runtime.pictures.calls import joined
from pipeline.recipes.huggingface.runtime.pictures.layout import PICTURE_LEN, PictureLayout
from pipeline.recipes.huggingface.runtime.pictures.library_prompts import library_inputs
from pipeline.recipes.huggingface.runtime.pictures.vision_inputs import vision_inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

#: For an example that is a picture alone.
_QUESTION = "Describe this picture."


def encoded(
    model: PreTrainedModel,
    layout: PictureLayout,
    processor: Callable[[], ProcessorMixin | None],
    examples: Sequence[object],
    ranges: Mapping[str, AxisRange],
) -> dict[str, Tensor]:
    """The model's own arguments for a batch, padded on the left. A row is a question, and then any `target`.

    Raises:
        InputError: The model has no processor.
        Unfit: A row does not fit in the ranges.
    """
    loaded = processor()
    if loaded is None:
        raise InputError("the model has no processor, and the data needs it.", "Save it into the model's folder.")
    rows = [_row(model, layout, loaded, example, ranges) for example in examples]
    length = max(row["input_ids"].shape[1] for row in rows)
    fillings = {"input_ids": loaded.tokenizer.pad_token_id or 0, "attention_mask": 0, "position_ids": 0}
    if layout.types:
        fillings[layout.types.argument] = layout.types.causal
    batch = {}
    for name, filling in fillings.items():
        padded = [functional.pad(row[name], (length - row[name].shape[-1], 0), value=filling) for row in rows]
        batch[name] = torch.cat(padded, -2)
    pictures = [{name: row[name] for name in layout.arguments if name in row} for row in rows if "pixel_values" in row]
    return batch | joined(pictures)


def as_sample(
    layout: PictureLayout,
    selects_logits: bool,
    encode: Callable[..., Mapping[str, Tensor]],
    examples: Sequence[object],
    ranges: Mapping[str, AxisRange],
) -> dict[str, Any]:
    """`Subject.encode`. Where it can, it leaves out the logits of the pictures' own tokens, which nobody reads."""
    inputs = dict(encode(examples, ranges))
    arguments = {name: inputs.pop(name) for name in layout.arguments if name in inputs}
    length = inputs["input_ids"].shape[1]
    of_pictures = (inputs["input_ids"] == layout.token).any(0).nonzero().flatten().tolist()
    return inputs | {
        "pictures": [{"start": 0, "end": length, "arguments": arguments}] if arguments else [],
        "past": [],
        "ends": [length],
        "kept": max(length - 1 - max(of_pictures, default=-1), 1) if selects_logits else None,
    }


def _row(
    model: PreTrainedModel,
    layout: PictureLayout,
    processor: ProcessorMixin,
    example: object,
    ranges: Mapping[str, AxisRange],
) -> dict[str, Tensor]:
    table = table_of(example)
    pictures = [columns.image_of(example)] if table.images or table.image else []
    has_question = table.text or not pictures or set(table.texts) - {*columns.TARGETS, table.target, "label"}
    text = "\n".join(columns.texts_of(example, columns.TARGETS)) if has_question else _QUESTION
    try:
        arrays = library_inputs(processor, model, layout, text, pictures)
    except InputError:
        raise Unfit("the model's processor does not take it") from None
    row = {name: torch.from_numpy(array) for name, array in arrays.items()}
    length = row["input_ids"].shape[1]
    room = ranges["seq_len"].max - length
    lengths = [call["pixel_values"].shape[1] for call in vision_inputs(layout, arrays)] if PICTURE_LEN in ranges else []
    if room < 0 or any(picture_len > ranges[PICTURE_LEN].max for picture_len in lengths):
        raise Unfit("its picture and its text have more tokens than axes.seq_len.max")
    target = columns.target_of(example, columns.TARGETS) or ""
    answer = torch.tensor([processor.tokenizer.encode(target, add_special_tokens=False)[:room]], dtype=torch.int64)
    row["input_ids"] = torch.cat([row["input_ids"], answer], 1)
    row["attention_mask"] = torch.ones_like(row["input_ids"])
    positions = row.get("position_ids", torch.arange(length)[None])
    row["position_ids"] = torch.cat([positions, positions[..., -1:] + 1 + torch.arange(answer.shape[1])], -1)
    if layout.types:
        types = row.get(layout.types.argument, torch.full((1, length), layout.types.causal))
        row[layout.types.argument] = functional.pad(types, (0, answer.shape[1]), value=layout.types.causal)
    if pictures and layout.tiles == "stacked":
        row["pixel_values"] = row["pixel_values"][None]
    return row
