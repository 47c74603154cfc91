"""Reading and replacing the nodes of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import helper

from pipeline.backends import graphs


def attributes_of(node: onnx.NodeProto) -> dict[str, object]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def number_of(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def makers_of(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """By the name of a value, the node that gives it."""
    return {name: node for node in graph.node for name in node.output}


def replace(graph: onnx.GraphProto, replacements: Mapping[str, Sequence[onnx.NodeProto]]) -> None:
    """Put other nodes in place of those whose first outputs have these names. All that is then unused goes."""
    nodes = [new for node in graph.node for new in replacements.get(node.output[0], [node])]
    needed = {value.name for value in (*graph.input, *graph.output)}
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(filter(None, node.output)):
            needed.update(names_read([node]))
            kept.append(node)
    ordered = onnx.GraphProto(node=kept[::-1])
    del graph.node[:]
    graph.node.extend(ordered.node)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def names_read(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """Yield the names of the nodes' inputs, with those that a branch or a loop reads."""
    for node in nodes:
        yield from node.input
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in (inner for outer in bodies for inner in graphs.graphs_in(outer)):
            yield from (name for inner in body.node for name in inner.input)
            yield from (value.name for value in body.output)
