"""How a model's pictures reach its decoder. It needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pipeline.contract.records import read_as
from pipeline.errors import InputError

#: The key of the wiring that holds a `PictureLayout`.
PICTURES = "pictures"
#: The component that turns one tile, or one picture of any size, into the features of its tokens.
VISION = "vision"
#: Its axis, where it takes a picture of any size: the picture's tokens, before any resampler.
PICTURE_LEN = "picture_len"
#: The arguments by which transformers marks the tokens of pictures.
TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")
_BESIDE_PIXELS: Mapping[str | None, tuple[str, ...]] = {
    "listed": (),
    "stacked": ("pixel_attention_mask",),
    "arranged": ("image_sizes", "batch_num_images"),
    "grid": ("image_grid_thw",),
    "shaped": ("spatial_shapes", "pixel_attention_mask"),
    "sized": ("image_sizes",),
    "masked": ("pixel_attention_mask",),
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
        tiles: How it takes tiles of one size. `listed`: one after another. `stacked`: each row has its own.
            `arranged`: its own Python lays their features out by `image_sizes`, as LLaVA-NeXT's does.
        patches: Or how it takes pictures of any size. `grid`: as one list of all their patches. `shaped`: as a padded
            row of patches for each. `sized`: as padded pixels. `masked`: as those, stacked for each row.
        merge: With `patches`: how many lie along a token's edge.
        patch_edge: With `patches`: how many pixels lie along a patch's edge.
        longest_edge: The most patches along a picture's edge, where that has a limit of its own.
        has_3d_positions: Whether a token has a time, a row and a column in place of one position.
    """

    token: int
    width: int
    levels: int = 1
    tiles: Literal["listed", "stacked", "arranged"] | None = None
    patches: Literal["grid", "shaped", "sized", "masked"] | None = None
    merge: int | None = None
    patch_edge: int | None = None
    longest_edge: int | None = None
    has_3d_positions: bool = False
    types: TokenTypes | None = None

    @property
    def arguments(self) -> tuple[str, ...]:
        """Those of the model that carry its pictures."""
        return ("pixel_values", *_BESIDE_PIXELS[self.tiles or self.patches])


def layout_in(wiring: Mapping[str, object]) -> PictureLayout:
    return read_as(PictureLayout, wiring[PICTURES], PICTURES)


def assert_tokens_match(tokens: int, features: int) -> None:
    """Raise `InputError` unless the prompt has as many tokens for pictures as the pictures have features."""
    if tokens != features:
        raise InputError(
            f"the prompt has {tokens} tokens for pictures, but its pictures become {features}.",
            "Make the prompt and the pictures in one call of the model's processor.",
        )
