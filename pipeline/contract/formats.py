"""The formats that a component can be quantized to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

#: Ends the name of each activation in a graph that quantization has rounded.
ROUNDED = ":rounded"


class Format(NamedTuple):
    #: The least compute capability of a GPU that has it.
    capability: int
    #: Whether a layer's input is rounded too.
    rounds_activations: bool
    #: What a layer gets that this format cannot take, or harms too much. TensorRT does not mix INT8 with FP8.
    wider: str | None
    #: Of a weight, with its share of the scales.
    bits: float
    #: The first release of TensorRT that documents it as it is written here; `None` if only TensorRT-RTX does.
    since: tuple[int, int] | None


FORMATS = {
    "int8": Format(0, True, "int8-weights", 8, (10, 0)),
    "int8-weights": Format(0, False, None, 8, None),
    # Before 10.6, a weight in FP8 has one scale, not one for each output.
    "fp8": Format(89, True, None, 8, (10, 6)),
    "int4": Format(80, False, "int8-weights", 4.25, (10, 0)),
    "nvfp4": Format(100, True, "fp8", 4.5, (10, 8)),
}


@dataclass(frozen=True)
class Choices:
    """What quantization may choose by itself, besides the format that was asked for."""

    #: The formats that a layer may get in place of its component's.
    formats: tuple[str, ...]
    #: The sizes of a block in INT4, largest first.
    int4_blocks: tuple[int, ...]
    #: Whether a component in INT4 rounds each block of its products' inputs to INT8. Only so is it fast on a CPU.
    rounds_inputs: bool = False

    def rounds_inputs_in(self, format: str | None) -> bool:
        return self.rounds_inputs and format == "int4"


EVERY_CHOICE = Choices(tuple(FORMATS), (64, 32, 16))
#: A block of inputs shares one scale too, and a large one with an outlier would lose the rest.
CPU_CHOICES = Choices(tuple(FORMATS), (32, 16), rounds_inputs=True)
TENSORRT_CHOICES = Choices(tuple(name for name in FORMATS if FORMATS[name].since), (64,))


def choices_for(backend: str) -> Choices:
    """Return the choices that a backend documents. With `auto`, the graphs may yet be built with any backend."""
    if backend == "onnxruntime":
        return CPU_CHOICES
    return TENSORRT_CHOICES if backend in ("tensorrt", "auto") else EVERY_CHOICE
