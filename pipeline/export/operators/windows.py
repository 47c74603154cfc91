"""Pooling whose last window may reach past the image, whose window is dynamic, or that has a divisor of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline import patches
from pipeline.export.operators.table import rewrite, substitute

_aten = torch.ops.aten
_AVERAGES = {1: _aten.avg_pool1d.default, 2: _aten.avg_pool2d.default, 3: _aten.avg_pool3d.default}
_MAXIMA = {2: _aten.max_pool2d.default, 3: _aten.max_pool3d.default}


def _has_own_divisors(
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> bool:
    return ceil_mode or divisor_override is not None


@rewrite(_aten.avg_pool1d.default, when=_has_own_divisors)
def avg_pool1d(self: Tensor, *settings: Any, **named: Any) -> Tensor:
    """ONNX has no divisor, and runtimes disagree on a window past the end. This pads, pools whole ones and rescales."""
    return _avg_pool(1, self, *settings, **named)


@rewrite(_aten.avg_pool2d.default, when=_has_own_divisors)
def avg_pool2d(self: Tensor, *settings: Any, **named: Any) -> Tensor:
    """As for `avg_pool1d`."""
    return _avg_pool(2, self, *settings, **named)


@rewrite(_aten.avg_pool3d.default, when=_has_own_divisors)
def avg_pool3d(self: Tensor, *settings: Any, **named: Any) -> Tensor:
    """As for `avg_pool1d`."""
    return _avg_pool(3, self, *settings, **named)


def _avg_pool(
    rank: int,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    kernels, steps, pads = (_for_each_side(setting, rank) for setting in (kernel_size, stride or kernel_size, padding))
    sizes = self.shape[-rank:]
    # A window may be far larger than the image, and TensorRT bounds a window's size.
    covers_all = all(statically_known_true(size <= kernel) for size, kernel in zip(sizes, kernels, strict=True))
    if covers_all and not any(pads) and divisor_override is None:
        return self.mean(list(range(-rank, 0)), keepdim=True)
    ends = _end_padding(sizes, kernels, steps, pads) if ceil_mode else pads
    if ends == pads and divisor_override is None:
        return _AVERAGES[rank](self, kernels, steps, pads, False, count_include_pad)
    pooled = _AVERAGES[rank](_padded(self, pads, ends, 0), kernels, steps)
    if divisor_override is not None:
        return pooled * (math.prod(kernels) / divisor_override)
    factors = torch.ones(())
    for size, count, kernel, step, pad in zip(sizes, pooled.shape[-rank:], kernels, steps, pads, strict=True):
        margin = pad if count_include_pad else 0
        starts = torch.arange(count) * step - pad
        counted = (starts + kernel).minimum(torch.full((), size + margin)) - starts.clamp(min=-margin)
        factors = factors[..., None] * (kernel / counted.float())
    return pooled * factors.to(self.dtype)


def _may_drop_a_window(
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> bool:
    sides = (_for_each_side(setting, 3) for setting in (kernel_size, stride or kernel_size, padding, dilation))
    is_sparse = any(step + pad > gap * (kernel - 1) + 1 for kernel, step, pad, gap in zip(*sides, strict=True))
    return ceil_mode and is_sparse and self.is_floating_point()


@rewrite(_aten.max_pool2d.default, when=_may_drop_a_window)
def max_pool2d(self: Tensor, *settings: Any, **named: Any) -> Tensor:
    """With `ceil_mode`, PyTorch drops a last window that starts past the image. TensorRT keeps it."""
    return _max_pool(2, self, *settings, **named)


@rewrite(_aten.max_pool3d.default, when=_may_drop_a_window)
def max_pool3d(self: Tensor, *settings: Any, **named: Any) -> Tensor:
    """As for `max_pool2d`."""
    return _max_pool(3, self, *settings, **named)


def _max_pool(
    rank: int,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    kernels, steps, pads, gaps = (
        _for_each_side(setting, rank) for setting in (kernel_size, stride or kernel_size, padding, dilation)
    )
    spans = [gap * (kernel - 1) + 1 for kernel, gap in zip(kernels, gaps, strict=True)]
    ends = _end_padding(self.shape[-rank:], spans, steps, pads)
    return _MAXIMA[rank](_padded(self, pads, ends, -math.inf), kernels, steps, [0] * rank, gaps)


@substitute(patches.POOLING)
def pool_whole_sides(original: Callable[..., Tensor], *arguments: Any, **named: Any) -> Tensor:
    """A window as long as a dynamic side, as in `max_pool2d(x, x.shape[2:])`, is a reduction along that side."""
    given = dict(zip(("input", "kernel_size", "stride", "padding"), arguments, strict=False)) | named
    rank = int(original.__name__[-2])
    kernels = _for_each_side(given["kernel_size"], rank)
    if not any(isinstance(kernel, torch.SymInt) for kernel in kernels):
        return original(*arguments, **named)
    input = given["input"]
    pads = _for_each_side(given.get("padding", 0), rank)
    stride = given.get("stride")
    is_left_out = stride is None or (isinstance(stride, Sequence) and not stride)
    steps = _for_each_side(kernels if is_left_out else given["stride"], rank)
    # With a divisor of its own, a mean would be wrong.
    has_divisor = any(arguments[6:]) or named.get("divisor_override")
    for dim in range(-rank, 0):
        if not (pads[dim] or has_divisor) and statically_known_true(kernels[dim] == input.shape[dim]):
            input = input.amax(dim, True) if original.__name__.startswith("max") else input.mean(dim, True)
            kernels[dim] = steps[dim] = 1
    others = {key: value for key, value in named.items() if key not in ("input", "kernel_size", "stride", "padding")}
    return original(input, kernels, steps, pads, *arguments[4:], **others)


def _for_each_side(setting: int | Sequence[int], rank: int) -> list[int]:
    if not isinstance(setting, Sequence):
        return [setting] * rank
    return [setting[side % len(setting)] for side in range(rank)]


def _end_padding(sizes: Sequence[int], spans: Sequence[int], steps: Sequence[int], pads: Sequence[int]) -> list[int]:
    """For each side, the padding at its end with which whole windows are as many as those of `ceil_mode`."""
    ends = []
    for size, span, step, pad in zip(sizes, spans, steps, pads, strict=True):
        fits = statically_known_true((size + 2 * pad - span) % step == 0)
        ends.append(pad if fits else min(pad + step, span) - 1)
    return ends


def _padded(self: Tensor, starts: Sequence[int], ends: Sequence[int], value: float) -> Tensor:
    amounts = [amount for side in reversed(list(zip(starts, ends, strict=True))) for amount in side]
    return _aten.constant_pad_nd(self, amounts, value) if any(amounts) else self
