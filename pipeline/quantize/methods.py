"""A layer's scales and codes: SmoothQuant (Xiao et al., 2023) for INT8, GPTQ (Frantar et al., 2023) for 4 bits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.contract.formats import EVERY_CHOICE
from pipeline.quantize.rounding import NVFP4_BLOCK, TOP, Quantized, nearest
from pipeline.quantize.statistics import Statistics

#: A float format loses nothing by leaving room for larger inputs than calibration saw.
_HEADROOM = 2.0
#: The shares of a block's largest weight that are tried as its limit.
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
#: How much of the inputs' range moves into the weights.
_STRENGTHS = (0.25, 0.5, 0.65, 0.8, 1.0)
#: Smoothing costs a multiplication, so it must bring the squared error down to this share.
_WORTH_SMOOTHING = 0.8
_DAMPING = 0.01
_COLUMNS_AT_ONCE = 128
_TINY = 1e-12


def quantize(
    weight: Tensor,
    format: str,
    seen: Statistics,
    dtype: torch.dtype,
    smoothing: Tensor | None,
    int4_blocks: Sequence[int] = EVERY_CHOICE.int4_blocks,
) -> Quantized:
    """Round one layer.

    Args:
        weight: In fp32, as `[outputs, inputs, ...]`.
        format: One that the layer can take.
        seen: What its input was like.
        dtype: The weight's type in the graph, which the scales have too where activations are not rounded.
        smoothing: For `int8`, what `smoothing_for` gave.
        int4_blocks: For `int4`, the sizes that a block may have, largest first.
    """
    rows = weight.flatten(1)
    if format in ("int4", "nvfp4"):
        return _in_blocks(rows, format, seen, dtype, int4_blocks if format == "int4" else [NVFP4_BLOCK])
    input_scale = None
    smoothing = smoothing if format == "int8" else None
    if format != "int8-weights":
        peak = (seen.ranges() * (1 if smoothing is None else smoothing)).max().clamp(min=_TINY)
        limit = peak * _HEADROOM if format == "fp8" else _clipped(torch.cat(seen.values), peak) if seen.values else peak
        rows = rows if smoothing is None else rows / smoothing
        input_scale = limit / TOP[format]
        dtype = torch.float32
    scales = _held_by(rows.abs().amax(1, keepdim=True) / TOP[format], dtype)
    # A batch norm that is folded may turn the signs, and -128 has no opposite.
    codes = nearest(rows / scales, format).clamp(min=-TOP[format]).reshape(weight.shape)
    return Quantized(format, _stored(codes, format), scales, input_scale=input_scale, smoothing=smoothing)


def smoothing_for(weight: Tensor, seen: Statistics) -> Tensor | None:
    """The factors that make an input's channels alike. `weight` has the rows of all layers that read this input."""
    assert seen.energy is not None
    energy = seen.energy / seen.rows
    columns = weight.abs().amax(0)
    # A channel that calibration left silent may not stay so.
    peaks, columns = (
        magnitudes.clamp(min=max(float(magnitudes.mean()) / 20, _TINY)) for magnitudes in (seen.ranges(), columns)
    )

    def error(factors: Tensor) -> float:
        """The expected square of the output's error, taking each rounding for uniform noise."""
        moved = weight / factors
        of_inputs = (peaks * factors).max().square() * moved.square().sum()
        return float(of_inputs + moved.abs().amax(1).square().sum() * (energy * factors.square()).sum())

    candidates = (columns ** (1 - strength) / peaks**strength for strength in _STRENGTHS)
    best = min((candidate / candidate.log().mean().exp() for candidate in candidates), key=error)
    return best if error(best) < _WORTH_SMOOTHING * error(torch.ones_like(peaks)) else None


def block_size(inputs: int, sizes: Sequence[int]) -> int:
    """The first of the sizes that divides a layer's inputs, or else the last."""
    # TensorRT-RTX 1.7 does not fuse a weight of only one block.
    return next((size for size in sizes if inputs % size == 0 and inputs > size), sizes[-1])


def _clipped(values: Tensor, peak: Tensor) -> Tensor:
    """The limit with the least squared error on these values."""
    limits = peak * torch.linspace(1, 0.2, 17, device=peak.device)
    errors = [(nearest(values / scale, "int8") * scale - values).square().sum() for scale in limits / TOP["int8"]]
    return limits[int(torch.stack(errors).argmin())]


def _in_blocks(weight: Tensor, format: str, seen: Statistics, dtype: torch.dtype, sizes: Sequence[int]) -> Quantized:
    assert seen.energy is not None
    size = block_size(weight.shape[1], sizes)
    blocks = weight.unflatten(1, (-1, size))
    importance = seen.energy.unflatten(0, (-1, size))
    importance = importance + _DAMPING * importance.mean() + _TINY
    whole_range = TOP["nvfp4"] * TOP["fp8"]
    factor = torch.ones((), device=weight.device)
    if format == "nvfp4":
        factor = weight.abs().max().clamp(min=_TINY) / whole_range

    def held(scales: Tensor) -> Tensor:
        return nearest(scales / factor, "fp8").clamp(min=2**-9) if format == "nvfp4" else _held_by(scales, dtype)

    def error(scales: Tensor) -> Tensor:
        steps = (scales * factor)[..., None]
        return ((nearest(blocks / steps, format) * steps - blocks).square() * importance).sum(-1)

    tried = torch.stack([held(blocks.abs().amax(-1) * clip / TOP[format]) for clip in _CLIPS])
    scales = tried.gather(0, torch.stack([error(candidate) for candidate in tried]).argmin(0, keepdim=True))[0]
    widths = [len(block) for block in seen.hessian]
    steps = (scales * factor).repeat_interleave(size, 1)
    parts = zip(weight.split(widths, 1), steps.split(widths, 1), seen.hessian, strict=True)
    codes = _stored(torch.cat([_gptq(*part, format, seen.rows) for part in parts], 1), format)
    if format == "int4":
        return Quantized(format, codes, scales)
    return Quantized(format, codes, scales, factor, seen.ranges().max().clamp(min=_TINY) * _HEADROOM / whole_range)


def _gptq(weight: Tensor, steps: Tensor, hessian: Tensor, format: str, rows: int) -> Tensor:
    """Round one input channel after another, the busiest first. The channels that are left make up for each error."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    hessian = hessian[order][:, order].double()
    # Few rows for many channels show correlations that are not there. The median is the measure, since a few channels
    # of a language model are thousands of times as large as the rest.
    damping = _DAMPING + len(hessian) / rows / 2
    hessian.diagonal().add_(damping * hessian.diagonal().median() + 1e-5 * hessian.diagonal().max() + _TINY)
    inverse = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    shares = (inverse / inverse.diagonal()[:, None]).float()
    left = weight.T[order]
    steps = steps.T[order]
    codes = torch.empty_like(left)
    for start in range(0, len(left), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(left))
        for index in range(start, end):
            codes[index] = nearest(left[index] / steps[index], format)
            left[index] -= codes[index] * steps[index]
            left[index + 1 : end].addr_(shares[index, index + 1 : end], left[index], alpha=-1)
        left[end:].addmm_(shares[start:end, end:].T, left[start:end], alpha=-1)
    return codes[order.argsort()].T


def _held_by(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded to a type, and above zero there."""
    return scales.clamp(min=2**-24 if dtype == torch.float16 else _TINY).to(dtype).float()


def _stored(codes: Tensor, format: str) -> Tensor:
    return codes.contiguous().to(torch.int8 if format.startswith("int") else torch.float8_e4m3fn)
