"""A processor of pictures and text that needs no transformers, made from the loaded one and proved equal to it."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from pipeline.contract.records import read_as
from pipeline.recipes.huggingface.runtime.engines import Arrays
from pipeline.recipes.huggingface.runtime.pictures import prompts
from pipeline.recipes.huggingface.runtime.pictures.cutting import Patches, Tiles, Whole
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout
from pipeline.recipes.huggingface.runtime.pictures.library_prompts import library_inputs, placeholder_of, template_of
from pipeline.recipes.huggingface.runtime.pictures.prompts import PlainPictures, plain_inputs
from pipeline.recipes.huggingface.runtime.pictures.resizing import Resizing
from pipeline.recipes.huggingface.runtime.processors import carried
from pipeline.recipes.huggingface.runtime.processors.tokenizer import PlainTokenizer

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel, ProcessorMixin

logger = logging.getLogger(__name__)

#: Texts, each with the heights and widths of its pictures: small and large, with odd edges, slender and square.
_QUESTIONS: tuple[tuple[str, list[tuple[int, int]]], ...] = (
    ("What is on the table?", [(97, 331)]),
    ("  Compare them,\nplease: é 中文 ", [(2301, 410), (9, 14)]),
    ("x", [(64, 64)]),
    ("And this?", [(375, 1243), (700, 21)]),
    ("No picture, just a question.", []),
)
#: For values of about 1. One level of a pixel is more than a hundred times as much.
_ROUNDING = 1e-5


def plain_picture_files(
    files: Mapping[str, object], processor: ProcessorMixin, model: PreTrainedModel, layout: PictureLayout
) -> dict[str, bytes]:
    """The files to carry beside `files`, which hold the tokenizer. There are none if no plain processor is equal."""
    try:
        plain = _proved(_tokenizer_in(files), processor, model, layout)
    except Exception as error:  # noqa: BLE001  A processor of another kind lacks some setting, or refuses a question.
        logger.debug("the processor cannot be compared: %r", error)
        plain = None
    if plain is None:
        logger.warning(
            "`run` will need transformers and torch for this model: plain code does not do all that its %s does.",
            type(processor).__name__,
        )
        return {}
    return {prompts.FILE: plain.to_bytes()}


def _tokenizer_in(files: Mapping[str, object]) -> PlainTokenizer:
    listed = files[carried.FILE]
    definition = files[carried.TOKENIZER_FILE]
    assert isinstance(listed, bytes) and isinstance(definition, bytes)
    settings = read_as(carried.PlainProcessors, json.loads(listed)).tokenizer
    assert settings is not None
    return PlainTokenizer(definition.decode(), settings)


def _proved(
    tokenizer: PlainTokenizer, processor: ProcessorMixin, model: PreTrainedModel, layout: PictureLayout
) -> PlainPictures | None:
    candidates = list(_candidates(processor, placeholder_of(processor, layout)))
    for text, sizes in _QUESTIONS:
        pictures = [_noise(*size) for size in sizes]
        expected = library_inputs(processor, model, layout, text, pictures)
        candidates = [
            plain for plain in candidates if _agree(plain_inputs(plain, layout, tokenizer, text, pictures), expected)
        ]
        if not candidates:
            return None
    return candidates[0]


def _candidates(processor: ProcessorMixin, placeholder: str) -> Iterator[PlainPictures]:
    """They differ in how they resize. Before 0.27, torchvision has no Lanczos filter, and a cubic one stands in."""
    images = processor.image_processor
    cutting = _cutting(images)
    pictures = _arrangements(cutting)
    stated = Image.Resampling(images.resample)
    plain = PlainPictures(
        placeholder=placeholder,
        template=template_of(processor),
        expansions={name: _expansion(processor, placeholder, picture) for name, picture in pictures.items()},
        cutting=cutting,
        resizing=Resizing("pillow", int(stated)),
        scale=images.rescale_factor if images.do_rescale else 1,
        mean=np.broadcast_to(images.image_mean if images.do_normalize else 0, 3).tolist(),
        deviation=np.broadcast_to(images.image_std if images.do_normalize else 1, 3).tolist(),
    )
    yield plain
    if stated in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS):
        yield dataclasses.replace(plain, resizing=Resizing("torch", int(stated)))
    if stated == Image.Resampling.LANCZOS:
        yield dataclasses.replace(plain, resizing=Resizing("torch", int(Image.Resampling.BICUBIC)))


def _cutting(images: BaseImageProcessor) -> Whole | Tiles | Patches:
    size = dict(images.size)
    if hasattr(images, "merge_size"):
        counts = (size["shortest_edge"], size["longest_edge"])
        return Patches(images.patch_size, images.merge_size, images.temporal_patch_size, *counts)
    if hasattr(images, "max_image_size"):
        return Tiles(images.max_image_size["longest_edge"], size["longest_edge"], bool(images.do_image_splitting))
    resized = size.get("shortest_edge") or (size["height"], size["width"])
    tile = dict(images.crop_size) if images.do_center_crop else size
    background = None
    if images.do_pad and hasattr(images, "pad_to_square"):
        red, green, blue = (int(mean * 255) for mean in images.image_mean)
        background = (red, green, blue)
    return Whole((tile["height"], tile["width"]), resized, background)


def _arrangements(cutting: Whole | Tiles | Patches) -> dict[str, Image.Image]:
    """A picture for each way in which its tiles can lie."""
    if isinstance(cutting, Patches):
        return {}
    along = math.ceil(cutting.longest / cutting.edge) if isinstance(cutting, Tiles) and cutting.splits else 1
    if along == 1:
        return {"": _noise(40, 50)}
    pictures = {}
    for across in range(1, along + 1):
        pictures[f"{across}x{along}"] = _noise(20 * across - 10, 20 * along)
        pictures[f"{along}x{across}"] = _noise(20 * along, 20 * across - 10)
    return pictures


def _expansion(processor: ProcessorMixin, placeholder: str, picture: Image.Image) -> str:
    (ids,) = processor(text=[placeholder], images=[[picture]], add_special_tokens=False)["input_ids"]
    text = processor.tokenizer.backend_tokenizer.decode([int(token) for token in ids], skip_special_tokens=False)
    return str(text)


def _noise(height: int, width: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def _agree(actual: Arrays, expected: Arrays) -> bool:
    if actual.keys() != expected.keys() or any(actual[name].shape != expected[name].shape for name in actual):
        return False
    return all(np.allclose(actual[name], expected[name], rtol=0, atol=_ROUNDING) for name in actual)
