"""An fp32 graph in fp16: its products, and the steps after them that are safe there. All else stays in fp32.

So norms, softmax, reductions and masks keep their range, as under PyTorch's autocast. One choice of nodes serves both
the engine's graph and a twin in fp32 that rounds where the engine does, which a CPU can run.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from pipeline.export.operators.dtypes import accumulate_in_fp32

_FLOAT = ir.DataType.FLOAT
_HALF = ir.DataType.FLOAT16
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
#: These follow their first input into fp16. Any others hold shapes, indices or factors.
_AFTER_FIRST = frozenset(
    {"Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "MaxPool", "AveragePool", "Resize"}
    | {"Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "DepthToSpace"}
)
#: These follow once all their inputs are in fp16, or are weights.
_AFTER_ALL = frozenset({"Add", "Mul", "Concat"})

#: For each node in fp16, in the graph's order, the places of the inputs that it takes so.
Plan = Mapping[ir.Node, Sequence[int]]


def plan_of(model: ir.Model) -> Plan:
    """It is empty for a graph that has no product with a weight in fp32."""
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    plan = {}
    narrow: set[ir.Value] = set()
    downstream: set[ir.Value] = set()
    for node in model.graph:
        places = _places(node, narrow, downstream) if node.domain == "" else []
        if places and node.outputs[0].dtype == _FLOAT:
            plan[node] = places
            narrow.update(_results(node))
        if node in plan or downstream.intersection(node.inputs):
            downstream.update(value for value in node.outputs if value.dtype == _FLOAT)
    return plan


def narrow_graph(model: ir.Model, plan: Plan, stored: Collection[ir.Value]) -> None:
    """Retype the planned nodes. A weight among `stored` that only they read gets fp16 as its own type."""
    graph = model.graph
    narrow = {value for node in plan for value in _results(node)}
    for weight in stored:
        if weight.uses() and all(place in plan.get(node, ()) for node, place in weight.uses()):
            _retype(weight)
            narrow.add(weight)
    for value in narrow:
        value.dtype = _HALF
    for node, places in plan.items():
        for place in places:
            operand = node.inputs[place]
            if operand not in narrow:
                graph.insert_before(node, cast := _cast(operand, _HALF))
                node.replace_input_with(place, cast.outputs[0])
        for result in _results(node):
            readers = [(reader, place) for reader, place in result.uses() if place not in plan.get(reader, ())]
            if readers or result.is_graph_output():
                graph.insert_after(node, cast := _cast(result, _FLOAT))
                _redirect(graph, result, readers, cast.outputs[0])
    accumulate_in_fp32(model)


def store_narrow(graph: ir.Graph, weight: ir.Value) -> None:
    """Give a weight fp16 as its own type, if `narrow_graph` has not. Its readers still get fp32."""
    if weight.dtype != _HALF:
        readers = list(weight.uses())
        _retype(weight)
        graph.insert_before(graph[0], cast := _cast(weight, _FLOAT))
        _redirect(graph, weight, readers, cast.outputs[0])
        cast.outputs[0].name = f"{weight.name}:wide"


def _retype(weight: ir.Value) -> None:
    assert weight.const_value is not None
    shape = ir.Shape(weight.const_value.shape.numpy())
    weight.const_value = ir.ExternalTensor("", 0, 0, _HALF, shape=shape, name=str(weight.name))
    weight.dtype = _HALF


def round_graph(model: ir.Model, plan: Plan) -> None:
    """Round what the planned nodes read and give. A new last output is the greatest size among those values."""
    graph = model.graph
    peaks = []

    def rounding(value: ir.Value | None) -> list[ir.Node]:
        down = _cast(value, _HALF)
        up = _cast(down.outputs[0], _FLOAT)
        sizes = ir.node("Abs", up.outputs)
        peak = ir.node("ReduceMax", sizes.outputs, {"keepdims": 0})
        peaks.append(peak.outputs[0])
        return [down, up, sizes, peak]

    narrow: set[ir.Value] = set()
    for node, places in plan.items():
        for place in places:
            if node.inputs[place] not in narrow:
                graph.insert_before(node, nodes := rounding(node.inputs[place]))
                node.replace_input_with(place, nodes[1].outputs[0])
        for result in _results(node):
            readers = list(result.uses())
            graph.insert_after(node, nodes := rounding(result))
            _redirect(graph, result, readers, nodes[1].outputs[0])
            narrow.add(nodes[1].outputs[0])
    graph.append(greatest := ir.node("Max", peaks))
    greatest.outputs[0].dtype = _FLOAT
    graph.outputs.append(greatest.outputs[0])


def _places(node: ir.Node, narrow: Collection[ir.Value], downstream: Collection[ir.Value]) -> list[int]:
    given = [place for place, operand in enumerate(node.inputs) if operand is not None]
    first = node.inputs[0] if node.inputs else None
    if node.op_type in _PRODUCTS:
        # A product of anything else, such as positions with rotary frequencies, needs the digits of fp32.
        is_attention = first in downstream and node.inputs[1] in downstream
        return given if _is_weight(node.inputs[1]) or is_attention else []
    if node.op_type == "Gather":
        return [0] if first in narrow or _is_weight(first) else []
    if node.op_type in _AFTER_FIRST:
        return [0] if first in narrow else []
    if node.op_type == "Clip":
        return given if first in narrow and _is_relu6_like(node) else []
    if node.op_type in _AFTER_ALL and any(operand in narrow for operand in node.inputs):
        is_square = node.op_type == "Mul" and first is node.inputs[1]
        has_bias = node.op_type == "Add" and any(_is_weight(operand, least_rank=1) for operand in node.inputs)
        return given if has_bias or (all(operand in narrow for operand in node.inputs) and not is_square) else []
    return []


def _is_weight(value: ir.Value | None, least_rank: int = 2) -> bool:
    """A scalar is none: it may be an epsilon, or the fill of a mask."""
    maker = value.producer() if value else None
    if maker and maker.op_type in ("Transpose", "Identity"):
        return _is_weight(maker.inputs[0], least_rank)
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return tensor is not None and len(tensor.shape) >= least_rank and tensor.size > 1


def _is_relu6_like(clip: ir.Node) -> bool:
    """Whether its limits are small whole numbers, which fp16 holds exactly."""
    limits = [attribute.as_float() for attribute in clip.attributes.values()]
    for operand in filter(None, clip.inputs[1:]):
        tensor = ir.convenience.get_const_tensor(operand)
        if tensor is None:
            return False
        limits.append(float(tensor.numpy().item()))
    return all(limit.is_integer() and abs(limit) <= 2048 for limit in limits)


def _results(node: ir.Node) -> Sequence[ir.Value]:
    """Without the indices that pooling may give."""
    return node.outputs if node.op_type == "Split" else node.outputs[:1]


def _redirect(graph: ir.Graph, old: ir.Value, readers: Sequence[tuple[ir.Node, int]], new: ir.Value) -> None:
    for reader, place in readers:
        reader.replace_input_with(place, new)
    for index, output in enumerate(graph.outputs):
        if output is old:
            graph.outputs[index] = new


def _cast(value: ir.Value | None, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype = dtype
    return node
