"""What a graph from another exporter needs before it can be quantized."""

from __future__ import annotations

import onnx
from onnx import numpy_helper, version_converter

from pipeline.backends import graphs
from pipeline.errors import InputError, summary

#: Those of a graph from PyTorch, which quantization expects.
_OPSET = 20
_IR_VERSION = 9
#: Those that ONNX Runtime's quantizers write.
_QUANTIZED = ("DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "MatMulNBits")


def assert_unquantized(name: str, model: onnx.ModelProto, precision: str) -> None:
    """Raise `InputError` for a file in 16 bits, or with quantized weights."""
    operators = {node.op_type for graph in graphs.graphs_in(model.graph) for node in graph.node}
    is_quantized = not operators.isdisjoint(_QUANTIZED)
    if is_quantized or precision != "fp32":
        state = "quantized" if is_quantized else f"in {precision}"
        raise InputError(
            f"{name} cannot be quantized: it is {state} already.", "Give the file in fp32, or leave out --quantize."
        )


def store_weights_plainly(graph: onnx.GraphProto) -> None:
    """Edit a graph. Some exporters write weights as the constants of nodes, or as lists of numbers."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and len(node.attribute[0].t.dims) > 1:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    for tensor in graph.initializer:
        if tensor.float_data and tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))


def in_recent_opset(name: str, model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the graph in an opset that has Q/DQ nodes for each channel, and FP8.

    Raises:
        InputError: ONNX's converter cannot raise its opset.
    """
    opset = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if opset >= _OPSET:
        return model
    try:
        return version_converter.convert_version(model, _OPSET)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"{name} cannot be quantized: its opset {opset} cannot be raised. {summary(error)}",
            f"Export it with opset {_OPSET}.",
        ) from error
