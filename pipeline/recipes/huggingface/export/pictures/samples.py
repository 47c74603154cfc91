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
        shape: Of `pixel_values` for one picture of tiles, or for one patch.
        tokens: How many that picture becomes, or the largest of patches.
        merge: As in `PictureLayout`.
        image_size: For tiles that are arranged, the height and width of the one picture that they stand for.
    """

    shape: tuple[int, ...]
    tokens: int
    merge: int | None = None
    image_size: tuple[int, int] | None = None

    def picture(self, tokens: int, *, is_upright: bool = False) -> dict[str, Tensor]:
        """The model's arguments for a made-up one."""
        if self.merge is None:
            blocks = torch.randn(math.prod(self.shape[:-3]), self.shape[-3], 7, 7)
            coarse = torch.nn.functional.interpolate(blocks, self.shape[-2:])
            tiles = {"pixel_values": (0.5 * coarse + 0.2 * torch.randn_like(coarse)).reshape(self.shape)}
            return tiles | ({"image_sizes": torch.tensor([self.image_size])} if self.image_size else {})
        short = max(edge for edge in range(1, math.isqrt(tokens) + 1) if tokens % edge == 0)
        height, width = (tokens // short, short) if is_upright else (short, tokens // short)
        patches = tokens * self.merge**2
        return {
            "pixel_values": 0.5 * torch.randn(patches, 1) + 0.2 * torch.randn(patches, *self.shape),
            "image_grid_thw": torch.tensor([[1, height * self.merge, width * self.merge]]),
        }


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
        is_longest = length - first == most
        counts = _counts(sizes, length - 1 - start, is_longest=is_longest, is_plain=axes.get("logits_len", 1) == 1)
        for index, count in enumerate(counts[: 1 if row else None]):
            ids[row, start : start + count] = layout.token
            arguments = sizes.picture(count, is_upright=index > 0)
            pictures.append({"start": start, "end": start + count, "arguments": arguments})
            start += count + 1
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


def _counts(sizes: PictureSizes, room: int, *, is_longest: bool, is_plain: bool) -> list[int]:
    """The tokens of each picture in a row with that much room. A token of the text lies between two."""
    if sizes.merge is None:
        wanted = 2 if is_longest and is_plain else 1
        return [sizes.tokens] * max(min(wanted, (room + 1) // (sizes.tokens + 1)), 0)
    if room < 1:
        return []
    if is_longest and is_plain:
        return [min(room, sizes.tokens)]
    usual = min(room // 2, sizes.tokens, _USUAL_TOKENS)
    # Its edges differ, and neither is a whole number of windows.
    edge = math.isqrt(usual)
    return [1, (edge - 1) * edge or usual] if room > 2 else [1]
