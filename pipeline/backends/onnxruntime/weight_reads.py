"""Products and lookups that read a weight where it lies. With the optimizer off, each would copy all of it first.

For a linear layer on a few tokens, or one row of a table, that copy takes several times as long as the work itself.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx
from onnx import TensorProto, helper

from pipeline.backends import graphs

_DOMAIN = "com.microsoft"


def read_weights_in_place(model: onnx.ModelProto) -> None:
    """Rewrite a graph in place. It gives the same values, since no arithmetic changes."""
    graph = model.graph
    # A proof passes the weights as inputs.
    dtypes = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    copies = {node.output[0]: node for node in graph.node if _is_cast_to_fp32(node) or _order_of(node)}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "MatMul":
            _multiply_by_stored(node, copies, dtypes)
        elif node.op_type in ("Gather", "GatherND"):
            nodes += _look_up_in_stored(node, copies, dtypes)
    ordered = onnx.GraphProto(node=_without_unread(graph, nodes, copies))
    del graph.node[:]
    graph.node.extend(ordered.node)
    if all(opset.domain != _DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))


def _multiply_by_stored(node: onnx.NodeProto, copies: Mapping[str, onnx.NodeProto], dtypes: Mapping[str, int]) -> None:
    """Where the second operand is the transpose of a matrix in fp32, have the kernel read that matrix."""
    copy = copies.get(node.input[1])
    while copy and _is_cast_to_fp32(copy):
        copy = copies.get(copy.input[0])
    if copy is None or _order_of(copy) != [1, 0]:
        return
    matrix = copy.input[0]
    if dtypes.get(matrix) == TensorProto.FLOAT or (matrix in copies and _is_cast_to_fp32(copies[matrix])):
        node.op_type = "FusedMatMul"
        node.domain = _DOMAIN
        node.input[1] = matrix
        node.attribute.append(helper.make_attribute("transB", 1))


def _look_up_in_stored(
    node: onnx.NodeProto, copies: Mapping[str, onnx.NodeProto], stored: Collection[str]
) -> list[onnx.NodeProto]:
    """Have a lookup read the stored table. Returns the node that then casts its rows, if they need one."""
    table = node.input[0]
    is_cast = False
    while table in copies and _order_of(copies[table]) == sorted(_order_of(copies[table])):
        is_cast |= _is_cast_to_fp32(copies[table])
        table = copies[table].input[0]
    if table not in stored:
        return []
    node.input[0] = table
    if not is_cast:
        return []
    result = node.output[0]
    node.output[0] = f"{result}::rows"
    return [helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT)]


def _without_unread(
    graph: onnx.GraphProto, nodes: list[onnx.NodeProto], copies: Collection[str]
) -> list[onnx.NodeProto]:
    """ONNX Runtime would run a copy even if nothing read it."""
    _, *bodies = graphs.graphs_in(graph)
    kept = {value.name for scope in (graph, *bodies) for value in scope.output}
    kept |= {name for body in bodies for node in body.node for name in node.input}
    while True:
        read = kept.union(*(node.input for node in nodes))
        needed = [node for node in nodes if node.output[0] in read or node.output[0] not in copies]
        if len(needed) == len(nodes):
            return needed
        nodes = needed


def _is_cast_to_fp32(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == TensorProto.FLOAT


def _order_of(node: onnx.NodeProto) -> list[int]:
    """The order in which a `Transpose` puts the dimensions. Empty for any other node, or if it names none."""
    return [axis for attribute in node.attribute for axis in attribute.ints] if node.op_type == "Transpose" else []
