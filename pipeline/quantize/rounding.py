"""What each format does to numbers, and a layer's weights after that. The arithmetic is that of ONNX, step for step."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

#: The largest code of each format.
TOP = {"int8": 127.0, "int8-weights": 127.0, "fp8": 448.0, "int4": 7.0, "nvfp4": 6.0}
NVFP4_BLOCK = 16
#: A block of an input has this share of its largest magnitude as its scale, but no less than the least.
SHARE_OF_PEAK = 1 / 127
LEAST_SCALE = 1e-36


def nearest(values: Tensor, format: str) -> Tensor:
    """The nearest codes, in fp32. A tie goes to the even one, and what is too large saturates."""
    top = TOP[format]
    if format == "fp8":
        return values.clamp(-top, top).to(torch.float8_e4m3fn).float()
    if format == "nvfp4":
        step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
        return ((values / step).round() * step).clamp(-top, top)
    return values.round().clamp(-top - 1, top)


@dataclass(frozen=True, eq=False)
class Quantized:
    """One layer in one format."""

    format: str
    #: As `[outputs, inputs, ...]`. In int8 for integers; FP8 also holds every FP4 value.
    codes: Tensor
    #: As `[outputs, blocks]`, in fp32, with values that the graph's type for them can hold.
    scales: Tensor
    #: For NVFP4: the one factor on all `scales`, which are FP8.
    weight_scale: Tensor | None = None
    #: The one scale of the input. For NVFP4, the factor on the scales that each block of it gets as the engine runs.
    input_scale: Tensor | None = None
    #: What multiplies each channel of the input first. The weights have been divided by it.
    smoothing: Tensor | None = None
    #: If the input is rounded to INT8 with scales that are found as the engine runs: how many values share one.
    input_block: int = 0

    @property
    def rounds_input(self) -> bool:
        return self.input_scale is not None or self.input_block > 0

    def weight(self) -> Tensor:
        scales = self.scales if self.weight_scale is None else self.scales * self.weight_scale
        return (self.codes.float().reshape(*scales.shape, -1) * scales[..., None]).reshape(self.codes.shape)

    def times(self, factor: Tensor) -> Quantized:
        """With each output multiplied by a factor. That rounds nothing again, since each has a scale of its own."""
        signs = factor.sign().reshape(-1, *[1] * (self.codes.ndim - 1))
        # TensorRT takes only scales above zero.
        scales = (self.scales * factor.abs()[:, None]).clamp(min=torch.finfo(torch.float32).tiny)
        return dataclasses.replace(self, codes=(self.codes.float() * signs).to(self.codes.dtype), scales=scales)

    def smoothed(self, inputs: Tensor) -> Tensor:
        return inputs if self.smoothing is None else inputs * self.smoothing.to(inputs.device)

    def rounded(self, inputs: Tensor) -> Tensor:
        """The input as the product gets it, from one in fp32."""
        if self.input_block:
            blocks = inputs.reshape(-1, self.input_block)
            scales = (blocks.abs().amax(-1, keepdim=True) * SHARE_OF_PEAK).clamp(min=LEAST_SCALE)
            return ((blocks / scales).round() * scales).reshape(inputs.shape)
        if self.input_scale is None:
            return inputs
        inputs = self.smoothed(inputs)
        scale = self.input_scale.to(inputs.device)
        if self.format != "nvfp4":
            return nearest(inputs / scale, self.format) * scale
        blocks = inputs.unflatten(-1, (inputs.shape[-1] // NVFP4_BLOCK, NVFP4_BLOCK))
        scales = nearest(blocks.abs().amax(-1, keepdim=True) / TOP["nvfp4"] / scale, "fp8") * scale
        return (nearest(blocks / torch.where(scales > 0, scales, 1), "nvfp4") * scales).flatten(-2)


def save(path: Path, layers: Mapping[str, Quantized]) -> None:
    """`layers` go by the name of their weight within the component."""
    tensors = {
        f"{name}/{field}": value.cpu().contiguous().clone()
        for name, layer in layers.items()
        for field, value in vars(layer).items()
        if isinstance(value, Tensor)
    }
    formats = {name: [layer.format, layer.input_block] for name, layer in layers.items()}
    safetensors.torch.save_file(tensors, path, {"formats": json.dumps(formats)})


def load(path: Path) -> dict[str, Quantized]:
    with safetensors.safe_open(path, "pt") as file:
        formats = json.loads(file.metadata()["formats"])
        fields: dict[str, dict[str, Tensor]] = {name: {} for name in formats}
        for key in file.keys():  # noqa: SIM118 (it is no mapping)
            name, _, field = key.rpartition("/")
            fields[name][field] = file.get_tensor(key)
    return {name: Quantized(format, **fields[name], input_block=block) for name, (format, block) in formats.items()}
