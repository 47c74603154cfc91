"""Samples with pictures among their tokens. A tower is costly, so there are few, and only where they fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.recipes.huggingface.runtime.pictures.calls import called_with
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: The tokens of a picture of any size that an engine is tuned for.
_USUAL_TOKENS = 256


@dataclass(frozen=True)
class PictureSizes:
    """The pictures that a tower takes.

    Attributes:
        shape: Of `pixel_values` for one picture of tiles. For patches, the channels alone, and any frames.
        tokens: How many every picture becomes. `None` where that is its `picture_len`.
        longest: For patches, the greatest `picture_len`.
        image_size: For tiles that are arranged, the height and width of the one picture that they stand for.
    """

    shape: tuple[int, ...]
    tokens: int | None = None
    longest: int = 0
    image_size: tuple[int, int] | None = None


def made_up_picture(
    layout: PictureLayout, sizes: PictureSizes, length: int, *, is_upright: bool = False
) -> dict[str, Tensor]:
    """The model's arguments for one picture. `length` is its `picture_len`, which tiles do not have."""
    if layout.tiles:
        tiles = {"pixel_values": _pixels(sizes.shape)}
        return tiles | ({"image_sizes": torch.tensor([sizes.image_size])} if sizes.image_size else {})
    assert layout.merge and layout.patch_edge
    short = max(edge for edge in range(1, math.isqrt(length) + 1) if length % edge == 0)
    edges = (short * layout.merge, length // short * layout.merge)
    rows, columns = edges[::-1] if is_upright else edges
    if layout.patches in ("sized", "masked"):
        size = (rows * layout.patch_edge, columns * layout.patch_edge)
        pixels = _pixels((1, *sizes.shape, *size))
        if layout.patches == "sized":
            return {"pixel_values": pixels, "image_sizes": torch.tensor([size])}
        return {"pixel_values": pixels[None], "pixel_attention_mask": torch.ones((1, 1, *size), dtype=torch.int64)}
    count = rows * columns
    patches = 0.5 * torch.randn(count, 1) + 0.2 * torch.randn(count, math.prod(sizes.shape) * layout.patch_edge**2)
    if layout.patches == "grid":
        return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, rows, columns]])}
    return {
        "pixel_values": patches[None],
        "spatial_shapes": torch.tensor([[rows, columns]]),
        "pixel_attention_mask": torch.ones((1, count), dtype=torch.int64),
    }


def oblong(most: int) -> int:
    """A `picture_len` of up to `most` whose edges differ, so that not both are a whole number of windows."""
    edge = math.isqrt(most)
    return (edge - 1) * edge or most


def sample_with_pictures(
    model: PreTrainedModel,
    layout: PictureLayout,
    sizes: PictureSizes,
    most: int,
    text: Callable[..., Mapping[str, Any]],
    batch_size: int,
    **axes: int,
) -> dict[str, Any]:
    """A sample of `text`, in whose new tokens some stand for `pictures`. Each has its `start` and its `end`."""
    inputs = dict(text(batch_size, **axes))
    mask = inputs["attention_mask"]
    ids = inputs["input_ids"].clone()
    ids[ids == layout.token] = int(layout.token == 0)
    length = ids.shape[1]
    first = length - axes["seq_len"]
    pictures: list[dict[str, Any]] = []
    # The rows between the first and the last have none.
    for row in sorted({0, len(ids) - 1}):
        start = max(first, int((mask[row] == 0).sum())) + 1
        is_largest = length - first == most and axes.get("logits_len", 1) == 1
        lengths = _lengths(sizes, length - 1 - start, is_largest=is_largest)
        for index, picture_len in enumerate(lengths[: 1 if row else None]):
            end = start + (sizes.tokens or picture_len)
            ids[row, start:end] = layout.token
            arguments = made_up_picture(layout, sizes, picture_len, is_upright=index > 0)
            pictures.append({"start": start, "end": end, "arguments": arguments})
            start = end + 1
    is_picture = (ids == layout.token).long()
    inputs |= {"input_ids": ids, "pictures": pictures}
    if layout.types:
        # Tokens see later ones only in a call with an empty cache.
        inputs[layout.types.argument] = (is_picture * (first == 0) - layout.types.causal).abs()
    if layout.has_3d_positions:
        grids = [picture["arguments"]["image_grid_thw"] for picture in pictures]
        offered = {"input_ids": ids, "mm_token_type_ids": is_picture, "attention_mask": mask}
        offered["image_grid_thw"] = torch.cat(grids) if grids else None
        inputs["position_ids"] = called_with(model.base_model.get_rope_index, offered)[0]
    return inputs


def around_pictures(
    layout: PictureLayout, stepwise: Callable[[Mapping[str, Any]], Mapping[str, Any]], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """`stepwise`, with the pictures whole and in one call, and with single tokens right after them."""
    divided = dict(stepwise(inputs))
    if not inputs["pictures"]:
        return divided
    start = 0 if layout.types else min(picture["start"] for picture in inputs["pictures"])
    end = max(picture["end"] for picture in inputs["pictures"])
    marks = {mark for mark in divided["ends"] if not start < mark < end}
    marks |= {mark for mark in (end + 1, end + 2, end + 3) if mark < max(marks)}
    return divided | {"ends": sorted(marks)}


def _lengths(sizes: PictureSizes, room: int, *, is_largest: bool) -> list[int]:
    """The `picture_len` of each picture in a row with room for so many tokens. One of the text lies between two."""
    if sizes.tokens:
        wanted = [0, 0] if is_largest else [0]
        if sizes.longest:
            wanted = [sizes.longest] if is_largest else [1, oblong(min(sizes.longest, _USUAL_TOKENS))]
        return wanted[: max((room + 1) // (sizes.tokens + 1), 0)]
    # Mistral 3 fails on a call whose pictures have one token in all.
    if room < 2:
        return []
    if is_largest or room == 2:
        return [min(room, sizes.longest)]
    return [1, oblong(min(room // 2, sizes.longest, _USUAL_TOKENS))]


def _pixels(shape: tuple[int, ...]) -> Tensor:
    blocks = torch.randn(math.prod(shape[:-3]), shape[-3], 7, 7)
    coarse = torch.nn.functional.interpolate(blocks, shape[-2:])
    return (0.5 * coarse + 0.2 * torch.randn_like(coarse)).reshape(shape)
