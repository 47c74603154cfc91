"""Where a quantized graph rounds its activations, and the graph without that."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import helper

from pipeline.backends.onnxruntime import nodes
from pipeline.contract.formats import ROUNDED

#: The nodes that round in blocks, from the last to the first. Each reads the one after it here as its first input.
IN_BLOCKS = ("Reshape", "Mul", "Round", "Div", "Reshape")
TO_FIXED_SCALE = ("DequantizeLinear", "QuantizeLinear")
_TO_FP4 = ("DequantizeLinear", "TRT_FP4DynamicQuantize")


def first_node(name: str, operators: tuple[str, ...], makers: Mapping[str, onnx.NodeProto]) -> onnx.NodeProto | None:
    """Return the node that reads the activation, if these operators round it to give the value of this name."""
    node = None
    for operator in operators:
        node = makers.get(name)
        if node is None or node.op_type != operator:
            return None
        name = node.input[0]
    return node


def leave_out(graph: onnx.GraphProto) -> None:
    """Edit a graph, so that its products take their inputs as they come. Roundings of the model's own stay."""
    makers = nodes.makers_of(graph)
    replacements = {}
    for name in makers:
        for operators in (IN_BLOCKS, TO_FIXED_SCALE, _TO_FP4) if name.endswith(ROUNDED) else ():
            first = first_node(name, operators, makers)
            if first:
                replacements[name] = [helper.make_node("Identity", first.input[:1], [name])]
    nodes.replace(graph, replacements)
