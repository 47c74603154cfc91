"""Writing quantized layers into a graph, in the patterns of Q/DQ nodes that TensorRT fuses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor

from pipeline.backends.arrays import Array
from pipeline.contract.formats import ROUNDED
from pipeline.quantize import residuals
from pipeline.quantize.rounding import LEAST_SCALE, NVFP4_BLOCK, SHARE_OF_PEAK, Quantized
from pipeline.quantize.uses import Use, Weight, shape_readers

_FLOAT = ir.DataType.FLOAT
_FP8 = ir.DataType.FLOAT8E4M3FN
_CODES = {"fp8": _FP8, "int4": ir.DataType.INT4, "nvfp4": ir.DataType.FLOAT4E2M1}
#: The first opset and IR version that have a format's type.
_VERSIONS = {"int4": (21, 10), "nvfp4": (23, 11)}


@dataclass(frozen=True)
class Rounding:
    """The names of an activation: in fp32, after its smoothing, and after its rounding."""

    source: str
    smoothed: str
    result: str


@dataclass(frozen=True)
class Written:
    """Where a layer lies in the graph."""

    #: The dequantized weight, as `[outputs, inputs, ...]`.
    weight: str
    inputs: list[Rounding] = field(default_factory=list)
    #: For each output, the factor of the batch norm that the weight has taken in.
    factor: Tensor | None = None


def write(
    model: ir.Model, weights: Mapping[str, Weight], layers: Mapping[str, Quantized], factors: Mapping[str, Tensor]
) -> dict[str, Written]:
    """Edit a graph in place.

    Args:
        model: As it was traced.
        weights: Its own. They have each name of `layers`.
        layers: As the model in PyTorch has them.
        factors: For the layers whose batch norm the graph has folded, what multiplies each output.
    """
    writer = _Writer(model.graph)
    written = {}
    for name, layer in layers.items():
        written[name] = writer.layer(name, weights[name], layer, factors.get(name))
        opset, version = _VERSIONS.get(layer.format, (0, 0))
        model.opset_imports[""] = max(model.opset_imports[""], opset)
        model.ir_version = max(model.ir_version, version)
        model.opset_imports.update({"trt": 1} if layer.format == "nvfp4" else {})
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    return written


class _Writer:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._order = {node: index for index, node in enumerate(graph)}
        self._count = 0
        self._scope = ""
        #: Layers that read one activation share its rounding, so that TensorRT can merge their products.
        self._roundings: dict[object, tuple[Rounding, ir.Value]] = {}

    def layer(self, name: str, weight: Weight, layer: Quantized, factor: Tensor | None) -> Written:
        self._scope = name.removesuffix(".weight")
        self._state_shapes(weight)
        if factor is not None:
            layer = layer.times(factor)
        if layer.input_scale is None:
            dtype = weight.initializers[0].dtype or _FLOAT
            # Only fp32 holds the scales once they have a factor.
            result = self._weight(layer, dtype if factor is None else _FLOAT)
            as_stored = self._node("Transpose", result, perm=[1, 0]) if weight.is_transposed else result
            if factor is not None and dtype != _FLOAT:
                as_stored = self._node("Cast", as_stored, to=int(dtype))
            for initializer in weight.initializers:
                initializer.replace_all_uses_with(as_stored)
            rounded = [use for use in weight.uses if layer.input_block and use.node.op_type != "Gather"]
            return Written(str(result.name), [self._round_input(use, layer) for use in rounded], factor)
        result = self._weight(layer, _FLOAT)
        return Written(str(result.name), [self._product(use, layer, result) for use in weight.uses], factor)

    def _state_shapes(self, weight: Weight) -> None:
        """A node that asks for the weight's shape would keep it in the graph, beside its codes."""
        for initializer in weight.initializers:
            assert initializer.const_value is not None
            for node, shape in list(shape_readers(initializer, tuple(initializer.const_value.shape.numpy()))):
                node.outputs[0].replace_all_uses_with(self._integers(*shape))

    def _weight(self, layer: Quantized, dtype: ir.DataType) -> ir.Value:
        codes = self._constant(layer.codes, _CODES.get(layer.format, ir.DataType.INT8))
        if layer.format not in ("int4", "nvfp4"):
            return self._node("DequantizeLinear", codes, self._constant(layer.scales[:, 0], dtype), axis=0)
        scales = self._constant(layer.scales, dtype if layer.weight_scale is None else _FP8)
        if layer.weight_scale is not None:
            scales = self._node("DequantizeLinear", scales, self._constant(layer.weight_scale, _FLOAT))
        block = layer.codes.shape[1] // layer.scales.shape[1]
        return self._node("DequantizeLinear", codes, scales, axis=1, block_size=block)

    def _round_input(self, use: Use, layer: Quantized) -> Rounding:
        """For a product that keeps its type."""
        rounding, rounded = self._shared_rounding(use, layer)
        use.node.replace_input_with(0, self._in_type_of(use, rounded))
        return rounding

    def _shared_rounding(self, use: Use, layer: Quantized) -> tuple[Rounding, ir.Value]:
        source = use.node.inputs[0]
        assert source is not None
        maker = source.producer()
        if maker and maker.op_type == "Cast" and maker.attributes.get_int("to") == _FLOAT:
            source = maker.inputs[0]
        scales = [None if scale is None else _bytes(scale) for scale in (layer.input_scale, layer.smoothing)]
        key = (source, layer.input_block or layer.format, *scales)
        if key not in self._roundings:
            self._roundings[key] = self._rounding(self._in_fp32(use.node.inputs[0], use), layer)
        return self._roundings[key]

    def _product(self, use: Use, layer: Quantized, weight: ir.Value) -> Rounding:
        """The product is typed fp32 between its Q/DQ nodes, and TensorRT runs it in their type."""
        node = use.node
        others = node.inputs[2:]
        rounding, rounded = self._shared_rounding(use, layer)
        if residuals.rounds_shortcuts(layer):
            for shortcut in list(residuals.shortcuts_around(node, self._order)):
                shortcut.sum.replace_input_with(shortcut.place, self._typed_for(shortcut, rounded, use))
        node.replace_input_with(0, rounded)
        node.replace_input_with(1, self._node("Transpose", weight, perm=[1, 0]) if use.taken_transposed else weight)
        for place, bias in enumerate(others, 2):
            node.replace_input_with(place, bias and self._in_fp32(bias, use))
        if use.dtype != _FLOAT:
            readers = list(node.outputs[0].uses())
            node.outputs[0].dtype = _FLOAT
            narrowed = self._node("Cast", node.outputs[0], to=int(use.dtype))
            for reader, place in readers:
                reader.replace_input_with(place, narrowed)
        return rounding

    def _rounding(self, source: ir.Value, layer: Quantized) -> tuple[Rounding, ir.Value]:
        smoothed = source
        if layer.smoothing is not None:
            smoothed = self._node("Mul", source, self._constant(layer.smoothing, _FLOAT))
        result = self._in_blocks(smoothed, layer.input_block) if layer.input_block else self._to_codes(smoothed, layer)
        result.name = f"{result.name}{ROUNDED}"
        return Rounding(str(source.name), str(smoothed.name), result.name), result

    def _to_codes(self, source: ir.Value, layer: Quantized) -> ir.Value:
        assert layer.input_scale is not None
        scale = self._constant(layer.input_scale, _FLOAT)
        if layer.format != "nvfp4":
            zero = self._constant(layer.input_scale * 0, _CODES.get(layer.format, ir.DataType.INT8))
            return self._node("DequantizeLinear", self._node("QuantizeLinear", source, scale, zero), scale, zero)
        blocks: dict[str, int] = {"axis": -1, "block_size": NVFP4_BLOCK}
        attributes = blocks | {"scale_type": int(_FP8)}
        node = ir.node("TRT_FP4DynamicQuantize", [source, scale], attributes, domain="trt", num_outputs=2)
        codes, scales = self._add(node).outputs
        return self._node("DequantizeLinear", codes, self._node("DequantizeLinear", scales, scale), **blocks)

    def _in_blocks(self, source: ir.Value, block: int) -> ir.Value:
        """What ONNX Runtime's kernel does to its input, in standard nodes. The backend puts that in their place."""
        blocks = self._node("Reshape", source, self._integers(-1, block))
        peaks = self._node("ReduceMax", self._node("Abs", blocks), self._integers(1))
        scales = self._node("Mul", peaks, self._constant(torch.tensor(SHARE_OF_PEAK), _FLOAT))
        scales = self._node("Max", scales, self._constant(torch.tensor(LEAST_SCALE), _FLOAT))
        codes = self._node("Round", self._node("Div", blocks, scales))
        return self._node("Reshape", self._node("Mul", codes, scales), self._node("Shape", source), allowzero=1)

    def _typed_for(self, shortcut: residuals.Shortcut, rounded: ir.Value, use: Use) -> ir.Value:
        if shortcut.source is not use.node.inputs[0]:
            return self._node("CastLike", rounded, shortcut.source)
        return self._in_type_of(use, rounded)

    def _in_type_of(self, use: Use, value: ir.Value) -> ir.Value:
        return value if use.dtype == _FLOAT else self._node("Cast", value, to=int(use.dtype))

    def _in_fp32(self, value: ir.Value | None, use: Use) -> ir.Value:
        assert value is not None
        return value if use.dtype == _FLOAT else self._node("Cast", value, to=int(_FLOAT))

    def _constant(self, tensor: Tensor, dtype: ir.DataType) -> ir.Value:
        return self._initializer(np.asarray(tensor.float().numpy()).astype(dtype.numpy()))

    def _integers(self, *values: int) -> ir.Value:
        return self._initializer(np.array(values, np.int64))

    def _initializer(self, array: Array) -> ir.Value:
        name = self._name("constant")
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _node(self, operator: str, *inputs: ir.Value, **attributes: int | list[int]) -> ir.Value:
        return self._add(ir.node(operator, inputs, attributes)).outputs[0]

    def _add(self, node: ir.Node) -> ir.Node:
        node.name = self._name(node.op_type)
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}:{index}"
        self._graph.append(node)
        return node

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._scope}/{kind}_q{self._count}"


def _bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
