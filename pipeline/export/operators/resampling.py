"""Antialiased resizing of photos. Its graphs are written in `export/resizing/`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from onnxscript.onnx_types import TensorType
from torch import Tensor

from pipeline import patches
from pipeline.export.operators.table import substitute, translation
from pipeline.export.resizing.filters import Arithmetic, Side, filtered
from pipeline.export.resizing.nodes import Value, as_float, constant, node, size_of
from pipeline.export.resizing.photo import Geometry, resized_photo, width_first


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
def _resample(image: Tensor, height: int, width: int, kernel: str, arithmetic: str) -> Tensor:
    """From `[batch, height, width, channels]` to float32, with the channels first."""
    channels_first = image.permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(channels_first, (height, width), mode=kernel, antialias=True).float()


_resample.register_fake(lambda image, height, width, *_: torch.empty(image.shape[0], image.shape[3], height, width))


@translation(torch.ops.enginesmith.resample.default)
def resample_in_onnx(
    image: TensorType, height: TensorType | int, width: TensorType | int, kernel: str, arithmetic: str
) -> TensorType:
    """The form of `resampled`."""
    given: Any = image

    def one_pass(size: Any, rows: Value) -> Value:
        new = constant(size) if isinstance(size, int) else node("Squeeze", Value(size))
        return filtered(rows, Side(size_of(rows, 1), new, constant(0), new), kernel, cast(Arithmetic, arithmetic))

    pixels: Any = width_first(as_float(Value(given)), partial(one_pass, height), partial(one_pass, width)).value
    return pixels


def resampled(kernel: str, self: Tensor, size: Sequence[int]) -> Tensor:
    """`interpolate` with `antialias`, for uint8 or float32. Each new pixel reads only a window of old ones."""
    arithmetic = "float" if self.is_floating_point() else "torch"
    return _resample(self.permute(0, 2, 3, 1), size[0], size[1], kernel, arithmetic).to(self.dtype)


@substitute(patches.RESIZED_SIZE)
def resized_size(
    original: Callable[..., list[int]],
    image_size: Sequence[int],
    size: Sequence[int] | None,
    max_size: int | None = None,
    **options: bool,
) -> list[int]:
    """The same sizes, with no branch."""
    original((1, 1), size, max_size, **options)  # It refuses wrong arguments.
    return sizes_without_branch(image_size, size, max_size)


def sizes_without_branch(image_size: Sequence[int], size: Sequence[int] | None, max_size: int | None) -> list[int]:
    """The height and the width that torchvision's `resize` gives, for its arguments of these names."""
    if size is None:
        assert max_size is not None
        return [max_size * edge // torch.sym_max(*image_size) for edge in image_size]
    if len(size) > 1:
        return list(size)
    edges = [size[0] * edge // torch.sym_min(*image_size) for edge in image_size]
    if max_size is None:
        return edges
    return [torch.sym_min(edge, max_size * edge // torch.sym_max(*edges)) for edge in edges]
