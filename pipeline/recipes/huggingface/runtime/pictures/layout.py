"""How a model's pictures reach its decoder. It needs no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline.contract.records import read_as
from pipeline.errors import InputError

if TYPE_CHECKING:
    import torch

Values = TypeVar("Values", NDArray[np.generic], "torch.Tensor")

#: The key of the wiring that holds a `PictureLayout`.
PICTURES = "pictures"
#: The component that turns one tile, or one picture of any size, into the features of its tokens.
VISION = "vision"
#: Its axis, where it takes a picture of any size: the tokens that the picture becomes.
PICTURE_LEN = "picture_len"
#: The arguments by which transformers marks the tokens of pictures.
TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")
_BESIDE_PIXELS: Mapping[str | None, tuple[str, ...]] = {
    None: ("image_grid_thw",),
    "listed": (),
    "stacked": ("pixel_attention_mask",),
    "arranged": ("image_sizes", "batch_num_images"),
}


@dataclass(frozen=True)
class TokenTypes:
    """For a model in which some tokens of a prompt also see later ones, as those of a picture do in Gemma 3."""

    #: The one of `TYPE_ARGUMENTS` that marks them.
    argument: str
    #: The type, 0 or 1, of a token that sees only earlier ones.
    causal: int


@dataclass(frozen=True)
class PictureLayout:
    """What the export found out about the model.

    Attributes:
        token: The id of a token that stands for a part of a picture.
        width: Of a token's features at one level.
        levels: The first replaces the token's embedding. Each other is added to the result of one of the first layers.
        merge: Where a picture may have any size: how many patches lie along a token's edge. `None` for tiles.
        tiles: How it takes them. `listed`: one after another. `stacked`: each row has its own. `arranged`: its own
            Python lays their features out by `image_sizes`, as LLaVA-NeXT's does.
        has_3d_positions: Whether a token has a time, a row and a column in place of one position.
    """

    token: int
    width: int
    levels: int = 1
    merge: int | None = None
    tiles: Literal["listed", "stacked", "arranged"] | None = None
    has_3d_positions: bool = False
    types: TokenTypes | None = None

    @property
    def arguments(self) -> tuple[str, ...]:
        """Those of the model that carry its pictures."""
        return ("pixel_values", *_BESIDE_PIXELS[self.tiles])


def layout_in(wiring: Mapping[str, object]) -> PictureLayout:
    return read_as(PictureLayout, wiring[PICTURES], PICTURES)


def vision_inputs(layout: PictureLayout, pixel_values: Values, grids: Values | None) -> list[dict[str, Values]]:
    """The inputs of each call of the vision component, from what the model's processor gave.

    Raises:
        InputError: The model takes patches, and the grids do not describe them.
    """
    if layout.merge is None:
        if pixel_values.ndim != 5:
            return [{"pixel_values": tile[None]} for tile in pixel_values]
        # Each row has its own tiles, and blank ones fill it up.
        return [{"pixel_values": tile[None]} for row in pixel_values for tile in row if tile.any()]
    sizes = [] if grids is None else grids.tolist()
    if grids is None or pixel_values.ndim != 2 or not _describe(sizes, len(pixel_values), layout.merge):
        raise InputError(
            f"image_grid_thw is {sizes or None}, which describes no still pictures of {len(pixel_values)} patches.",
            "Pass pixel_values and image_grid_thw as the model's processor gives them.",
        )
    calls = []
    start = 0
    for index, (_, height, width) in enumerate(sizes):
        patches = pixel_values[start : start + height * width]
        by_token = patches.reshape(1, -1, layout.merge**2, patches.shape[-1])
        calls.append({"pixel_values": by_token, "image_grid_thw": grids[index : index + 1]})
        start += height * width
    return calls


def assert_tokens_match(tokens: int, features: int) -> None:
    """Raise `InputError` unless the prompt has as many tokens for pictures as the pictures have features."""
    if tokens != features:
        raise InputError(
            f"the prompt has {tokens} tokens for pictures, but its pictures become {features}.",
            "Make the prompt and the pictures in one call of the model's processor.",
        )


def _describe(grids: Sequence[Sequence[int]], patches: int, merge: int) -> bool:
    for frames, height, width in grids:
        if frames != 1 or min(height, width) < 1 or height % merge or width % merge:
            return False
    return sum(height * width for _, height, width in grids) == patches
