"""Photos as cameras save them."""

import io
import struct

import pytest
from PIL import ExifTags, Image, ImageOps

from pipeline.runtime.images import read_image

TURNED = (ExifTags.Base.Orientation, 3, 1, b"\6")


@pytest.mark.parametrize(
    "note",
    [(ExifTags.Base.XResolution, 2, 3, b"72"), (ExifTags.Base.YCbCrPositioning, 4, 1, b"\0\0\1")],
    ids=["a number as a text", "too large a number"],
)
def test_a_photo_is_turned_once_whatever_its_camera_noted_besides(note):
    entries = b"".join(struct.pack("<HHI4s", *entry) for entry in (TURNED, note))
    file = io.BytesIO()
    Image.new("RGB", (30, 20)).save(file, "JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    photo = read_image(file)
    assert photo.size == ImageOps.exif_transpose(photo).size == (20, 30)
