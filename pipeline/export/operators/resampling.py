"""Antialiased resizing of uint8 pixels. Its graphs are written in `export/resizing/`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from onnxscript.onnx_types import TensorType
from torch import Tensor

from pipeline.export.operators.table import rewrite, translation
from pipeline.export.resizing.filters import Side, filtered
from pipeline.export.resizing.nodes import Value, as_float, constant, node, size_of
from pipeline.export.resizing.photo import Geometry, resized_photo, width_first

_aten = torch.ops.aten


@torch.library.custom_op("enginesmith::resize_photo", mutates_args=())
def resize_photo(image: Tensor, geometry: str) -> tuple[Tensor, Tensor]:
    """`resized_photo`, for a `Geometry` as a text. Its reference is the library that it stands in for."""
    raise NotImplementedError("it is only ever traced")


@resize_photo.register_fake
def _(image: Tensor, geometry: str) -> tuple[Tensor, Tensor]:
    # As a formula of the tracer's, the size would have hundreds of terms, in every guard.
    read = Geometry.from_text(geometry)
    new_size = torch.library.get_ctx().new_dynamic_size
    size = read.window or [least if least == most else new_size(min=least, max=most) for least, most in read.bounds]
    return torch.empty(image.shape[0], 3, *size), torch.empty(size, dtype=torch.bool)


@translation(torch.ops.enginesmith.resize_photo.default)
def resize_photo_in_onnx(image: TensorType, geometry: str) -> tuple[TensorType, TensorType]:
    """TensorRT does not antialias, and no `Resize` rounds as an image processor does."""
    given: Any = image
    outputs: Any = tuple(output.value for output in resized_photo(Value(given), Geometry.from_text(geometry)))
    return outputs


@torch.library.custom_op("enginesmith::resample", mutates_args=())
def _resample(image: Tensor, height: int, width: int, kernel: str) -> Tensor:
    """From uint8 `[batch, height, width, channels]` to levels in float32, with the channels first."""
    channels_first = image.permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(channels_first, (height, width), mode=kernel, antialias=True).float()


_resample.register_fake(lambda image, height, width, _: torch.empty(image.shape[0], image.shape[3], height, width))


@translation(torch.ops.enginesmith.resample.default)
def resample_in_onnx(image: TensorType, height: TensorType | int, width: TensorType | int, kernel: str) -> TensorType:
    """The form of `antialiased_linear_levels` and `antialiased_cubic_levels`."""
    given: Any = image

    def one_pass(size: Any, rows: Value) -> Value:
        new = constant(size) if isinstance(size, int) else node("Squeeze", Value(size))
        return filtered(rows, Side(size_of(rows, 1), new, constant(0), new), kernel, "torch")

    pixels: Any = width_first(as_float(Value(given)), partial(one_pass, height), partial(one_pass, width)).value
    return pixels


def _has_levels(self: Tensor, *_: object) -> bool:
    return self.dtype == torch.uint8


@rewrite(_aten._upsample_bilinear2d_aa.vec, when=_has_levels)
def antialiased_linear_levels(
    self: Tensor, output_size: Sequence[int], align_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    """PyTorch resizes uint8 with weights in int16, and rounds each pass."""
    return _levels("bilinear", self, output_size, align_corners, factors)


@rewrite(_aten._upsample_bicubic2d_aa.vec, when=_has_levels)
def antialiased_cubic_levels(
    self: Tensor, output_size: Sequence[int], align_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    """As for `antialiased_linear_levels`."""
    return _levels("bicubic", self, output_size, align_corners, factors)


def _levels(kernel: str, self: Tensor, size: Sequence[int], align: bool, factors: Sequence[float] | None) -> Tensor:
    if align or factors:
        raise NotImplementedError("antialiased resizing of uint8 is exported for a `size`, without `align_corners`")
    return _resample(self.permute(0, 2, 3, 1), *size, kernel).to(torch.uint8)
