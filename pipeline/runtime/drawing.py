"""An answer, drawn on its photo."""

from __future__ import annotations

import colorsys
import io
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipeline import log
from pipeline.errors import InputError, from_os_error
from pipeline.family.protocol import Answer
from pipeline.runtime.images import read_image
from pipeline.store.atomic import write_file

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_LONGEST_NAME = 40
_MOST_LEGEND_LINES = 10

Colour = tuple[int, int, int]


def assert_can_draw(photos: Sequence[Path], picture: Path) -> None:
    """Raise `InputError` unless there is one photo, and `picture` names another file in a known format."""
    if len(photos) != 1:
        raise InputError("a picture shows the answer on one photo.", "Give --image once, or leave out --picture.")
    if picture.suffix.lower() not in _FORMATS:
        raise InputError(f"the picture {picture} has no known format.", f"End its name in {', '.join(_FORMATS)}.")
    if picture.exists() and picture.samefile(photos[0]):
        raise InputError(f"the picture {picture} would replace the photo.", "Give it another name.")
    if not picture.parent.is_dir():
        raise InputError(f"the folder of the picture {picture} does not exist.", "Make it first.")


def write_picture(photo: Path, answer: Answer, picture: Path) -> None:
    """Write the photo with the answer's boxes, its mask or its labels, and without the camera's notes.

    Raises:
        InputError: The answer has no labels.
        EnginesmithError: The file cannot be written.
    """
    if "labels" not in answer:
        raise InputError("this model gives no labels, boxes or mask to draw.", "Leave out --picture.")
    canvas = Image.fromarray(np.asarray(read_image(photo, drops_alpha=True)))
    rows = answer["labels"]
    if "mask" in answer:
        mask = answer["mask"]
        tints = np.zeros((*mask.shape, 3), np.uint8)
        for row in rows:
            tints[mask == row["index"]] = _colour(row["label"])
        canvas = Image.blend(canvas, Image.fromarray(tints).resize(canvas.size, Image.Resampling.NEAREST), 0.5)

    text_size = max(max(canvas.size) // 50, 10)
    font = ImageFont.load_default(text_size)
    pen = ImageDraw.Draw(canvas)

    def caption(row: Answer, left: float, top: float) -> None:
        figure = f"{row['score']:.2f}" if "score" in row else f"{row['share']:.0%}"
        text = f"{log.escaped(row['label'])[:_LONGEST_NAME]} {figure}"
        length = pen.textlength(text, font) + 2
        left = max(min(left, canvas.width - length), 0)
        pen.rectangle((left, top, left + length, top + 1.3 * text_size), _colour(row["label"]))
        pen.text((left + 1, top), text, "black", font)

    for row in reversed([row for row in rows if "box" in row]):
        corners = np.sort(np.reshape(row["box"], (2, 2)), 0).clip(0, np.subtract(canvas.size, 1))
        pen.rectangle(corners.ravel().tolist(), outline=_colour(row["label"]), width=max(text_size // 6, 1))
        caption(row, corners[0, 0], max(corners[0, 1] - 1.3 * text_size, 0))
    for line, row in enumerate([row for row in rows if "box" not in row][:_MOST_LEGEND_LINES]):
        caption(row, 0, 1.3 * text_size * line)

    encoded = io.BytesIO()
    canvas.save(encoded, _FORMATS[picture.suffix.lower()], quality=90)
    try:
        write_file(picture, encoded.getvalue())
    except OSError as error:
        raise from_os_error(error) from error


def _colour(label: str) -> Colour:
    """A light one, which is the label's own in every picture."""
    digest = zlib.crc32(label.encode(errors="replace"))
    red, green, blue = colorsys.hsv_to_rgb(digest % 360 / 360, 0.5 + digest // 360 % 3 / 6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)
