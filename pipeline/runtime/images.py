"""Users' images, as models take them."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import InputError

if TYPE_CHECKING:
    from PIL import Image

logger = logging.getLogger(__name__)

#: An image of 8 bits that is saved in 16 has each value multiplied by this.
_WIDENED = 257


class UnclearImage(InputError):
    """An image that could become more than one RGB picture of 8 bits."""

    def __init__(self, name: str, fault: str, remedy: str) -> None:
        super().__init__(f"{name} {fault}.", remedy)
        self.fault = fault


def read_image(path: Path | io.BytesIO, name: str | None = None, *, drops_alpha: bool = False) -> Image.Image:
    """In RGB, and turned as its camera noted.

    Args:
        path: The file, or its bytes.
        name: What errors call it, in place of its path.
        drops_alpha: Whether to take the colours that lie under any transparency, as transformers' loader does.

    Raises:
        InputError: It cannot be read, or it is an `UnclearImage`.
    """
    name = name or str(path)
    with _opened(path, name) as image:
        # The further frames of a phone's JPEG are previews and maps of the first.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise UnclearImage(name, "has several frames or pages", "Save the one that is meant by itself.")
        _turn_upright(image)
        return as_rgb(image, name, drops_alpha=drops_alpha)


def read_as_transformers_does(path: Path) -> Image.Image:
    """The first frame, turned as its camera noted, through Pillow's own conversion to RGB.

    That takes the colours that lie under any transparency, and clips values of more than 8 bits.

    Raises:
        InputError: It cannot be read.
    """
    with _opened(path, str(path)) as image:
        _turn_upright(image)
        if np.asarray(image).max() > 255:
            logger.warning(
                "%s has values above 255, which become white, as in transformers. Convert it to 8 bits.", path
            )
        return image.convert("RGB")


@contextlib.contextmanager
def _opened(path: Path | io.BytesIO, name: str) -> Iterator[Image.Image]:
    """Pillow decodes late, so its errors are caught for the whole `with` block."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(f"{name} is no image that can be read: {cause}.", "Save it as PNG or JPEG.") from error


def _turn_upright(image: Image.Image) -> None:
    """Pillow 13 writes the camera's other notes back as it turns a photo, and fails on one of an unusual type."""
    from PIL import ExifTags, ImageOps

    image.load()
    notes = image.getexif()
    for tag in set(notes) - {ExifTags.Base.Orientation}:
        del notes[tag]
    ImageOps.exif_transpose(image, in_place=True)


def as_rgb(image: Image.Image, name: str = "the image", *, drops_alpha: bool = False) -> Image.Image:
    """With 8 bits a channel. Pillow's own conversion clips deeper values, and shows what transparency hides.

    Raises:
        UnclearImage: That takes a choice which only the model's training knows.
    """
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or (values % _WIDENED).any() or values.min() < 0 or values.max() > 255 * _WIDENED:
            raise UnclearImage(
                name,
                "has 16 or 32 bits a pixel, and nothing says which values are black and white",
                "Convert it to 8 bits in the way that the model's training did.",
            )
        image = Image.fromarray((values // _WIDENED).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        raise UnclearImage(name, "has the inks of a printer's profile for colours", "Convert it to RGB.")
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = image.convert("RGBA")
        if not drops_alpha and np.asarray(image.getchannel("A")).min() < 255:
            raise UnclearImage(
                name,
                "is transparent in places, and nothing says what lies behind",
                "Flatten it onto the background that the model expects.",
            )
    return image.convert("RGB")
