"""Running an image processor, and seeing how it resizes. Whatever its class, it ends in Pillow or in PyTorch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import BaseImageProcessor

from pipeline import patches
from pipeline.errors import InputError, summary
from pipeline.export.resizing.filters import Arithmetic
from pipeline.export.resizing.photo import HeightFirst

Size = tuple[int, int]
#: uint8, as `[height, width, 3]`.
Pixels = NDArray[np.uint8]


class Unreproducible(InputError):
    """An image processor does something that no program does."""

    def __init__(self, processor: BaseImageProcessor, fault: str) -> None:
        super().__init__(
            f"end_to_end cannot reproduce the checkpoint's {type(processor).__name__}: {fault}.",
            "Write its steps in torch, and name that function under `preprocess`.",
        )


@dataclass(frozen=True)
class Resize:
    """One call that resizes."""

    old: Size
    new: Size
    kernel: str
    arithmetic: Arithmetic
    #: Whether the photo was rescaled before, so that nothing rounds the result.
    is_unrounded: bool = False


@dataclass(frozen=True)
class Watched:
    """What a processor did with one photo."""

    #: `None` if it did not resize.
    resize: Resize | None
    photo: Pixels
    #: The photo after that, unless it is unrounded.
    pixels: Pixels
    inputs: dict[str, Tensor]


class _Seen(BaseException):
    """Ends a processor's call at its resizing."""


def processed(processor: BaseImageProcessor, photos: Sequence[Pixels]) -> dict[str, Tensor]:
    """What a processor gives for some photos, as its users pass them."""
    return dict(processor(images=[Image.fromarray(photo) for photo in photos], return_tensors="pt"))


def watch(processor: BaseImageProcessor, photo: Pixels) -> Watched:
    """Run a processor on a photo. Raises `Unreproducible` if it fails, or does more to the photo than resize it."""
    seen: list[tuple[Resize, Pixels]] = []

    def note(resize: Resize, compute: Callable[[], Any]) -> Any:
        result = compute()
        seen.append((resize, _as_pixels(result)))
        return result

    inputs = _processed_under(note, processor, photo)
    if len(seen) > 1:
        raise Unreproducible(processor, "it resizes a photo more than once")
    resize, pixels = seen[0] if seen else (None, photo)
    if resize and resize.old != photo.shape[:2]:
        raise Unreproducible(processor, "it crops or pads a photo before it resizes it")
    return Watched(resize, photo, pixels, inputs)


def resized_size(processor: BaseImageProcessor, size: Size) -> Size:
    """The size that a processor resizes a photo to, with none of that work done. Zeros if it fails."""

    def stop(resize: Resize, _: Callable[[], Any]) -> Any:
        raise _Seen(resize.new)

    try:
        _processed_under(stop, processor, np.zeros((*size, 3), np.uint8))
    except _Seen as seen:
        return seen.args[0] if all(seen.args[0]) else (0, 0)
    except Unreproducible:
        return 0, 0
    return size


def order_of_pillow() -> HeightFirst:
    """For which photos the installed Pillow resizes the height first."""

    def is_height_first(height: int) -> bool:
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, 8, 3), dtype=np.uint8))
        return noise.resize((12, 20)) == noise.resize((8, 20)).resize((12, 20))

    if is_height_first(30):
        return "shrinking"
    return "strips" if is_height_first(801) else "never"


Hook = Callable[[Resize, Callable[[], Any]], Any]


def _processed_under(hook: Hook, processor: BaseImageProcessor, photo: Pixels) -> dict[str, Tensor]:
    try:
        with _hooked_pillow(hook), _HookedTorch(hook):
            return processed(processor, [photo])
    except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        fault = f"it fails on a photo of {photo.shape[0]} by {photo.shape[1]} pixels alone ({summary(error)})"
        raise Unreproducible(processor, fault) from error


@contextlib.contextmanager
def _hooked_pillow(hook: Hook) -> Iterator[None]:
    def replacement_of(original: Callable[..., Image.Image]) -> Callable[..., Image.Image]:
        def resize(image: Image.Image, *args: Any, **kwargs: Any) -> Image.Image:
            given = inspect.signature(original).bind(image, *args, **kwargs).arguments
            resample = given.get("resample")
            kernel = Image.Resampling(Image.Resampling.BICUBIC if resample is None else resample).name.lower()
            width, height = map(int, given["size"])
            seen = Resize(image.size[::-1], (height, width), kernel.replace("nearest", "nearest-exact"), "pillow")
            return hook(seen, lambda: original(image, *args, **kwargs))

        return resize

    with patches.applied(patches.PILLOW_RESIZE, replacement_of):
        yield


class _HookedTorch(TorchFunctionMode):
    def __init__(self, hook: Hook) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.interpolate or not kwargs.get("size"):
            return func(*args, **kwargs)
        image = args[0]
        kernel = kwargs["mode"]
        if not (kwargs["antialias"] or kernel.startswith("nearest")):
            kernel += " without antialiasing"
        height, width = map(int, kwargs["size"])
        arithmetic: Arithmetic = "float" if image.is_floating_point() else "torch"
        is_unrounded = image.is_floating_point() and bool(image.frac().any())
        seen = Resize(image.shape[-2:], (height, width), kernel, arithmetic, is_unrounded)
        return self._hook(seen, lambda: func(*args, **kwargs))


def _as_pixels(image: Image.Image | Tensor) -> Pixels:
    if isinstance(image, Image.Image):
        return np.asarray(image)
    return image[0].float().round().clamp(0, 255).to(torch.uint8).movedim(0, -1).numpy()
