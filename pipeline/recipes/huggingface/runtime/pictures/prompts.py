"""From a text and its pictures to a model's inputs, with no transformers. A build carries this only once proved."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.contract.records import read_as
from pipeline.errors import InputError, summary
from pipeline.recipes.huggingface.runtime.engines import Arrays
from pipeline.recipes.huggingface.runtime.pictures.cutting import Patches, Tiles, Whole
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout
from pipeline.recipes.huggingface.runtime.pictures.resizing import Pixels, Resizing
from pipeline.recipes.huggingface.runtime.processors.chat_template import chat_prompt
from pipeline.recipes.huggingface.runtime.processors.tokenizer import PlainTokenizer

FILE = "plain_pictures.json"


@dataclass(frozen=True)
class PlainPictures:
    """What a model's processor does.

    Attributes:
        placeholder: What stands for a picture in a prompt.
        template: The chat template, if the model has one.
        expansions: What the placeholder becomes, by the rows and columns of the tiles. For patches it is repeated.
        scale, mean, deviation: A pixel's value is multiplied by the first, and then normalized.
    """

    placeholder: str
    template: str | None
    expansions: Mapping[str, str]
    cutting: Whole | Tiles | Patches
    resizing: Resizing
    scale: float
    mean: Sequence[float]
    deviation: Sequence[float]

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=2).encode()


def plain_pictures_in(folder: Path) -> PlainPictures | None:
    """Those of a bundle's files, if its build proved any."""
    if not (folder / FILE).exists():
        return None
    try:
        return read_as(PlainPictures, json.loads((folder / FILE).read_bytes()))
    except ValueError as error:
        raise InputError(f"this release cannot read {FILE}: {summary(error)}", "Upgrade enginesmith.") from error


def needs_text() -> InputError:
    return InputError(
        "this model takes --text once, and --image any number of times.",
        "Pass that and no more, such as --text 'Describe the picture.'",
    )


def message_of(text: str, pictures: int, placeholder: str) -> list[dict[str, str]]:
    """The content of a user's message for a chat template. Raises `InputError` if the text would add a picture."""
    if placeholder in text:
        raise InputError(f"the text holds {placeholder}, which stands for a picture.", "Leave that out of the text.")
    return [*([{"type": "image"}] * pictures), {"type": "text", "text": text}]


def without_template(text: str, pictures: int, placeholder: str) -> str:
    """The pictures go first, unless the text says where. Raises `InputError` if it does so for another count."""
    count = text.count(placeholder)
    if count not in (0, pictures):
        raise InputError(
            f"the text holds {placeholder} {count} times, for {pictures} pictures.", "Write it once for each, or never."
        )
    return text if count else placeholder * pictures + text


def plain_inputs(
    plain: PlainPictures,
    layout: PictureLayout,
    tokenizer: PlainTokenizer,
    text: str | None,
    pictures: Sequence[Image.Image],
) -> Arrays:
    """One row of the model's inputs, under transformers' names.

    Raises:
        InputError: There is no text, or it or a picture is of a kind that the model's processor does not take.
    """
    if text is None:
        raise needs_text()
    special = tokenizer.settings.special_tokens
    if plain.template is None:
        prompt = without_template(text, len(pictures), plain.placeholder)
    else:
        prompt = chat_prompt(plain.template, message_of(text, len(pictures), plain.placeholder), special)
    has_start = plain.template is not None and "bos_token" in special and prompt.startswith(special["bos_token"])
    expanded, *rest = prompt.split(plain.placeholder)
    values = []
    grids = []
    for picture, following in zip(pictures, rest, strict=True):
        picture_values, expansion, grid = _processed(plain, np.asarray(picture))
        values.append(picture_values)
        grids += [grid] if grid else []
        expanded += expansion + following
    ids = np.array([(tokenizer.encode_bare if has_start else tokenizer.encode)(expanded).ids], np.int64)
    inputs: Arrays = {"input_ids": ids}
    if values:
        inputs["pixel_values"] = np.concatenate(values)
    if grids:
        inputs["image_grid_thw"] = np.array(grids, np.int64)
    if layout.types:
        inputs[layout.types.argument] = np.where(ids == layout.token, 1 - layout.types.causal, layout.types.causal)
    if layout.has_3d_positions:
        inputs["position_ids"] = _positions(ids[0] == layout.token, grids, layout.merge or 1)[:, None]
    return inputs


def _processed(plain: PlainPictures, pixels: Pixels) -> tuple[NDArray[np.float32], str, list[int]]:
    """A picture's `pixel_values`, its text in the prompt, and its grid if it has one."""
    cutting = plain.cutting
    if isinstance(cutting, Patches):
        patches, grid = cutting.listed(_normalized(plain, cutting.fitted(pixels, plain.resizing)))
        return patches, plain.placeholder * (len(patches) // cutting.merge**2), grid
    if isinstance(cutting, Whole):
        return _normalized(plain, cutting.cut(pixels, plain.resizing))[None], plain.expansions[""], []
    tiles, arrangement = cutting.cut(pixels, plain.resizing)
    return np.stack([_normalized(plain, tile) for tile in tiles]), plain.expansions[arrangement], []


def _normalized(plain: PlainPictures, pixels: Pixels) -> NDArray[np.float32]:
    """With the channels first."""
    scaled = (pixels * plain.scale).astype(np.float32)
    scaled -= np.array(plain.mean, np.float32)
    scaled /= np.array(plain.deviation, np.float32)
    return scaled.transpose(2, 0, 1)


def _positions(is_picture: NDArray[np.bool_], grids: Sequence[Sequence[int]], merge: int) -> NDArray[np.int64]:
    """`[3, tokens]`. A picture's tokens share one time, and the text goes on after its greatest row or column."""
    positions = np.zeros((3, len(is_picture)), np.int64)
    remaining = iter(grids)
    column = 0
    following = 0
    while column < len(is_picture):
        rows, columns = (edge // merge for edge in next(remaining)[1:]) if is_picture[column] else (1, 1)
        positions[:, column : column + rows * columns] = np.indices((1, rows, columns)).reshape(3, -1) + following
        column += rows * columns
        following += max(rows, columns)
    return positions
