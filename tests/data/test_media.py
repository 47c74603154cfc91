"""An image becomes the picture that it shows, or is refused."""

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.data import Unfit, columns
from pipeline.errors import InputError
from pipeline.runtime.images import read_image

GREY = np.arange(16, dtype=np.uint8).reshape(4, 4) * 16
PICTURE = Image.fromarray(GREY)


def with_alpha(alpha):
    return Image.merge("LA", (PICTURE, Image.new("L", (4, 4), alpha))).convert("RGBA")


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("wide.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}),
        ("palette.png", PICTURE.convert("P"), {}),
        ("unused.png", PICTURE.convert("P"), {"transparency": 1}),
        ("opaque.png", with_alpha(255), {}),
        ("inks.tif", PICTURE.convert("CMYK"), {}),
    ],
)
def test_an_image_with_one_reading_is_read(name, image, options, tmp_path):
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("name", "image", "options", "words"),
    [
        ("depth.png", Image.fromarray(GREY.astype(np.uint16) * 10), {}, "16 or 32 bits"),
        ("counts.tif", Image.fromarray(GREY.astype(np.int32) * -257), {}, "16 or 32 bits"),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), {}, "16 or 32 bits"),
        ("alpha.png", with_alpha(100), {}, "transparent"),
        ("keyed.png", PICTURE.convert("P"), {"transparency": 16}, "transparent"),
        ("print.jpg", PICTURE.convert("CMYK"), {"icc_profile": b"a press"}, "printer's profile"),
        ("stack.tif", PICTURE, {"save_all": True, "append_images": [PICTURE]}, "several frames"),
    ],
)
def test_an_image_with_two_readings_is_refused_or_skipped(name, image, options, words, tmp_path):
    image.save(tmp_path / name, **options)
    with pytest.raises(InputError, match=words):
        read_image(tmp_path / name)
    with pytest.raises(Unfit, match=words) as raised:
        columns.image_of({"image": tmp_path / name})
    assert name not in str(raised.value)


def test_what_a_function_gives_is_checked_too():
    with pytest.raises(Unfit, match="transparent"):
        columns.image_of((with_alpha(0), "label"))
    with pytest.raises(Unfit, match="outside 0 to 1"):
        columns.camera_of({"camera": torch.full((3, 4, 4), 200.0)}, "camera")
    with pytest.raises(Unfit, match="one channel of floats"):
        columns.sound_of({"audio": np.ones(100, np.int16)}, 16_000)
