"""The layers of a model that can be quantized, with what calibration saw of each."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from pipeline.contract.formats import FORMATS, Choices
from pipeline.data.batches import Batch
from pipeline.export import precision
from pipeline.quality.evaluation import EvaluatedModel
from pipeline.quantize import methods, uses
from pipeline.quantize.rounding import NVFP4_BLOCK, Quantized
from pipeline.quantize.statistics import Observer, Statistics

#: For all Hessians together. Beyond it, each keeps only blocks along its diagonal.
_HESSIAN_BYTES = 2 << 30
#: A smaller table, such as one of positions, would save nothing.
_LEAST_TABLE = 1 << 18
#: Kernels in 8 bits pad a convolution's input to so many channels. One with fewer, such as an image's, gains nothing.
_LEAST_CHANNELS = 16
#: Such convolutions are quantized all the same if they hold more of the weights than this.
_NEGLIGIBLE = 0.1


@dataclass(eq=False)
class Layer:
    component: str
    #: The name of its weight within the component.
    key: str
    #: What users call it. A tied weight has several names.
    names: Sequence[str]
    #: As `[outputs, inputs, ...]`.
    weight: Tensor
    #: The weight's type in the unquantized graph.
    dtype: torch.dtype
    is_table: bool
    #: The component's format.
    asked: str
    choices: Choices
    seen: Statistics = field(default_factory=Statistics)
    smoothing: Tensor | None = None
    _results: dict[str, Quantized] = field(default_factory=dict)

    def nearest(self, format: str | None) -> str | None:
        """That format, or the first wider one that TensorRT has for a layer of this kind and shape."""
        while format and not self._takes(format):
            format = FORMATS[format].wider
        return format

    def size(self, format: str | None) -> float:
        return self.weight.numel() * (FORMATS[format].bits / 8 if format else self.dtype.itemsize)

    def quantized(self, format: str) -> Quantized:
        if format not in self._results:
            blocks = self.choices.int4_blocks
            result = methods.quantize(self.weight, format, self.seen, self.dtype, self.smoothing, blocks)
            self._results[format] = dataclasses.replace(result, input_block=self._input_block())
        return self._results[format]

    def _input_block(self) -> int:
        """It is the same in each format, so that the layers which read one input still share its rounding."""
        is_multiplied = self.weight.ndim == 2 and self.seen.rows > 0
        if not (is_multiplied and self.choices.rounds_inputs_in(self.asked)):
            return 0
        block = methods.block_size(self.weight.shape[1], self.choices.int4_blocks)
        return 0 if self.weight.shape[1] % block else block

    def _takes(self, format: str) -> bool:
        if format != self.asked and format not in self.choices.formats:
            return False
        if self.is_table:
            return format == "int8-weights"
        if format not in ("int4", "nvfp4"):
            return True
        block, rank = (self.choices.int4_blocks[-1], self.seen.rank) if format == "int4" else (NVFP4_BLOCK, 3)
        return self.weight.ndim == 2 and self.weight.shape[1] % block == 0 and self.seen.rank <= rank


def observed_layers(
    model: EvaluatedModel, graphs: Mapping[str, Path], passes: Iterator[tuple[Batch, object]], choices: Choices
) -> tuple[list[Layer], list[Batch]]:
    """Watch the model while `passes` runs it.

    Returns:
        The layers of the components that have `graphs`, in which the graph and PyTorch agree on how a weight is used;
        and the batches that ran.
    """
    layers = [layer for name, path in graphs.items() for layer in _layers_in(model, name, path, choices)]
    needing = [layer for layer in layers if layer.nearest(layer.asked) in ("int4", "nvfp4")]
    width = 1 << 15
    while (
        width > 64
        and sum(4 * layer.weight.shape[1] * min(layer.weight.shape[1], width) for layer in needing) > _HESSIAN_BYTES
    ):
        width //= 2
    observers = {}
    with contextlib.ExitStack() as stack:
        for name in graphs:
            widths = {layer.key: width * (layer in needing) for layer in layers if layer.component == name}
            observers[name] = Observer(model.subject.parts[name].module, widths)
            stack.enter_context(observers[name].watching())
        batches = [batch for batch, _ in passes]
    for layer in layers:
        layer.seen = observers[layer.component].statistics[layer.key]
    layers = [layer for layer in layers if (layer.seen.rows or layer.is_table) and layer.seen.rank]
    layers = [layer for layer in layers if not layer.seen.is_used_otherwise and layer.nearest(layer.asked)]
    _smooth([layer for layer in layers if layer.nearest(layer.asked) == "int8" and layer.weight.ndim == 2])
    return layers, batches


def _layers_in(model: EvaluatedModel, component: str, graph: Path, choices: Choices) -> list[Layer]:
    spec = model.specs[component]
    module = model.subject.parts[component].module
    layers = []
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.subject.model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name.removesuffix(".weight"))
    dtypes = precision.engine_dtypes(module, spec)
    weights = uses.quantizable(ir.load(graph).graph, module)
    for key, found in _without_thin_convolutions(weights, module).items():
        parameter = module.get_parameter(key)
        if (parameter.numel() >= _LEAST_TABLE or not found.is_table) and not precision.is_within(key, spec.wide or ()):
            known = names.get(parameter, [f"{component}.{key.removesuffix('.weight')}"])
            weight = parameter.detach().T if found.is_transposed else parameter.detach()
            dtype = dtypes.get(parameter, parameter.dtype)
            layers.append(Layer(component, key, known, weight, dtype, found.is_table, str(spec.quantization), choices))
    return layers


def _without_thin_convolutions(weights: Mapping[str, uses.Weight], module: nn.Module) -> Mapping[str, uses.Weight]:
    def is_thin(name: str) -> bool:
        node = weights[name].uses[0].node
        channels = module.get_parameter(name).shape[1] * node.attributes.get_int("group", 1)
        return node.op_type == "Conv" and channels < _LEAST_CHANNELS

    sizes = {name: module.get_parameter(name).numel() for name in weights}
    if sum(size for name, size in sizes.items() if is_thin(name)) > _NEGLIGIBLE * sum(sizes.values()):
        return weights
    return {name: weight for name, weight in weights.items() if not is_thin(name)}


def _smooth(layers: Sequence[Layer]) -> None:
    """Layers that read one input get the same factors, so that it is rounded once for all of them."""
    readers: dict[tuple[str, bytes], list[Layer]] = {}
    for layer in layers:
        assert layer.seen.energy is not None
        readers.setdefault((layer.component, layer.seen.energy.cpu().numpy().tobytes()), []).append(layer)
    for group in readers.values():
        factors = methods.smoothing_for(torch.cat([layer.weight for layer in group]), group[0].seen)
        for layer in group:
            layer.smoothing = factors
