"""Finding the features, the text, the image or the sound in an example.

Where several columns could be meant, the config has to say which.
"""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pipeline.data import files, media
from pipeline.data.cameras import DepthCamera
from pipeline.data.cells import is_blank
from pipeline.data.errors import Ambiguous, Unfit
from pipeline.data.table_columns import Table, columns_of, is_path, table_of
from pipeline.errors import InputError
from pipeline.runtime.images import UnclearImage, as_rgb, read_image

_PAIRS = (("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "context"))
TARGETS = ("target", "summary", "translation", "completion", "response", "output", "answer")
#: At either end of a table, these are no features. The last two are pandas' index.
_NO_FEATURE = re.compile(r"labels?|id|unnamed:_\d+|__index_level_\d+__")
#: A tokenizer reads all of a text before it cuts it.
_MOST_LETTERS = 1 << 20


def has_names(example: object) -> bool:
    return isinstance(example, Mapping) and list(example) != ["value"]


def is_image(value: object) -> bool:
    return isinstance(value, Image.Image) or is_path(value, files.IMAGES)


def features_among(table: Table, input_name: str, width: int) -> Sequence[str]:
    """The columns that fill a vector of `width` values, in order.

    Raises:
        Unfit: The table has too few.
        Ambiguous: It has others too.
    """
    if table.features:
        return table.features
    names = list(itertools.dropwhile(_NO_FEATURE.fullmatch, table.names))
    while names and (_NO_FEATURE.fullmatch(names[-1]) or names[-1] == "target"):
        names.pop()
    # Beside x or z, it is a coordinate. So it may be in the first column, where the last is then the target.
    if len(names) == width + 1 and names[-1] == "y" and not {"x", "z"} & set(names):
        names.pop()
    if len(names) == width:
        return names
    mismatch = f"has {len(names)} columns besides any label or id, and the model's {input_name} takes {width}"
    if len(table.names) < width:
        raise Unfit(f"it {mismatch}")
    first = table.number_of(names[0]) if len(names) > width else 1
    last = first + width - 1
    raise Ambiguous(
        f"the data {mismatch}.",
        f"List the columns that it takes, in its order, by name or by number. For columns {first} to {last}",
        "features",
        [f"{first}..{last}"],
    )


def texts_of(example: object, targets: Sequence[str] = ()) -> list[str]:
    """Its text, or its pair of texts.

    Args:
        example: As the user has it.
        targets: For a model that generates, the names of columns that hold an answer, and so are not its input.

    Raises:
        Unfit: It has none.
        Ambiguous: Several columns could be meant.
    """
    cells = columns_of(example)
    values = [cells.get(name) for name in _text_columns(table_of(example), targets)]
    if not values or not all(isinstance(value, str | int | float) and not is_blank(value) for value in values):
        raise Unfit("it has no text, which the model takes")
    return [str(value)[:_MOST_LETTERS] for value in values]


def target_of(example: object, targets: Sequence[str]) -> str | None:
    """The text that a model should answer with: that of `data.target`, or of the only column with such a name."""
    table = table_of(example)
    names = [name for name in table.names if name in targets and name in table.texts and name not in table.text]
    if table.target is None and not names:
        return None
    value = columns_of(example).get(_chosen(table, "target", table.target, names))
    return value if isinstance(value, str) and value.strip() else None


def image_of(example: object) -> Image.Image:
    """In RGB. `Unfit` if it has none, and `Ambiguous` if it has several."""
    table = table_of(example)
    column = _chosen(table, "image", table.image, _preferred(table.images, "image"))
    return image_in(columns_of(example).get(column), table)


def image_in(value: object, table: Table) -> Image.Image:
    """A cell's image in RGB: an array, Pillow's own, a path or a file's bytes."""
    if hasattr(value, "__array__") and not isinstance(value, Image.Image):
        value = _image_of_array(np.asarray(value))
    try:
        if isinstance(value, Image.Image):
            return as_rgb(value)
        return read_image(_opened(value, "image", table))
    except UnclearImage as error:
        raise Unfit(f"its image {error.fault}") from None
    except InputError:
        raise Unfit("its image is missing or damaged") from None


def sound_of(example: object, rate: int) -> NDArray[np.float32]:
    """In fp32, with `rate` values a second. `Unfit` if it has none, and `Ambiguous` if it has several."""
    table = table_of(example)
    value = columns_of(example).get(_chosen(table, "audio", table.audio, _preferred(table.sounds, "audio")))
    if isinstance(value, Mapping) and "array" in value:
        if value.get("sampling_rate", rate) != rate:
            raise Unfit(f"its sound is an array, but not at the model's {rate} Hz")
        value = value["array"]
    if hasattr(value, "__array__") or isinstance(value, list):
        sound = np.asarray(value)
        if sound.ndim != 1 or sound.dtype.kind != "f":
            raise Unfit("its sound is an array, but not one channel of floats")
        return sound.astype(np.float32)
    try:
        return media.read_audio(_opened(value, "sound", table), rate)
    except InputError:
        raise Unfit("its sound is missing or damaged") from None


def frame_of(example: object) -> Mapping[str, Any]:
    """A robot's observation, with LeRobot's keys. `Unfit` if it is something else."""
    if not (isinstance(example, Mapping) and any(str(key).startswith("observation.") for key in example)):
        raise Unfit("it is no frame of a LeRobot dataset, which the policy takes")
    return example


def camera_of(frame: Mapping[str, object], key: str) -> torch.Tensor:
    """In uint8, as `[3, height, width]`. LeRobot's own datasets give floats from 0 to 1."""
    value = frame[key]
    if isinstance(value, DepthCamera):
        raise value.refusal()
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        levels = (value.cpu() * 255).round()
        if not 0 <= levels.min() <= levels.max() <= 255:
            raise Unfit("its image has floats outside 0 to 1")
        value = levels.to(torch.uint8)
    return torch.from_numpy(np.array(image_in(value, table_of(frame)))).permute(2, 0, 1)


def _text_columns(table: Table, targets: Sequence[str]) -> Sequence[str]:
    if table.text:
        return table.text
    choices: list[Sequence[str]] = [pair for pair in _PAIRS if set(pair) <= set(table.names)]
    if "text" in table.names and "text_pair" not in table.names:
        choices.insert(0, ["text"])
    if not choices:
        others = {*targets, table.target, *table.images, *table.sounds}
        names = [name for name in table.texts if name not in others]
        free_texts = [name for name in names if name not in table.categories]
        choices = [[name] for name in free_texts or names]
    if len(choices) <= 1:
        return choices[0] if choices else []
    numbers = sorted(table.number_of(name) for choice in choices for name in choice)
    raise Ambiguous(
        f"the data has {len(numbers)} columns of text, {numbers}, and it is not clear which the model takes.",
        f"Give that column, or the two of a pair, by name or by number. For column {numbers[0]} alone",
        "text",
        numbers[:1],
    )


def _preferred(names: Sequence[str], usual: str) -> Sequence[str]:
    """Of an image and its mask, the column that is named for the model's input. `file_name` is the hub's name."""
    return [name for name in names if name in (usual, "file_name")] or names


def _chosen(table: Table, key: str, stated: str | None, candidates: Sequence[str]) -> str:
    """The column that the config states under `key`, or else the only candidate, or else `value`."""
    if stated is not None:
        return stated
    if len(candidates) <= 1:
        return candidates[0] if candidates else "value"
    numbers = [table.number_of(name) for name in candidates]
    raise Ambiguous(
        f"the data has {len(numbers)} columns that could each be the model's {key}, {numbers}.",
        f"Give that column by name or by number. For column {numbers[0]}",
        key,
        numbers[0],
    )


def _image_of_array(pixels: NDArray[np.generic]) -> Image.Image:
    is_colour = pixels.ndim == 3 and 3 in (pixels.shape[0], pixels.shape[2])
    if pixels.dtype != np.uint8 or not (is_colour or pixels.ndim == 2):
        raise Unfit("its image is an array, but not one of RGB pixels in uint8")
    if is_colour and pixels.shape[2] != 3:
        pixels = pixels.transpose(1, 2, 0)
    return Image.fromarray(pixels)


def _opened(value: object, what: str, table: Table) -> Path | io.BytesIO:
    """A path, or the bytes that a Parquet file of the hub holds."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return io.BytesIO(value)
    if is_blank(value) or not isinstance(value, str | Path):
        raise Unfit(f"it has no {what}, which the model takes")
    if isinstance(value, str) and not table.has_raw_paths:
        raise Unfit(f"its {what} is missing, counting from the table's folder")
    return Path(value)
