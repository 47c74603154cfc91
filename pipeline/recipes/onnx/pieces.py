"""A graph that is run in pieces: its products with weights in torch, and all between them in ONNX Runtime.

So calibration and the simulation treat a file as they do any model. A build proves that the pieces add up to the file.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir
import torch
from onnx import helper
from torch import Tensor

from pipeline.backends import arrays
from pipeline.backends.arrays import Array
from pipeline.backends.onnxruntime.nodes import names_read
from pipeline.backends.onnxruntime.session import open_session
from pipeline.backends.protocol import LoadOptions
from pipeline.recipes.onnx.products import Product

if TYPE_CHECKING:
    import onnxruntime

#: A tensor stays one until ONNX Runtime reads it. A list is one of ONNX's sequences.
_Value = Tensor | Array | list[Array]


@dataclass
class _Piece:
    nodes: list[ir.Node]
    reads: list[str]
    #: Those of its values that a later piece reads, or the caller.
    gives: list[str]
    #: The values that no later piece reads.
    frees: list[str]
    #: Made at the first call, which shows the types of its inputs.
    session: onnxruntime.InferenceSession | None = None


class Pieces:
    """It runs in the process that made it.

    Args:
        name: The file's, for errors.
        model: Each of its values has a name of its own. It is not to be changed any more.
        products: Its nodes that torch is to compute.
    """

    def __init__(self, name: str, model: ir.Model, products: Sequence[Product]) -> None:
        self._name = name
        self._products = {product.node: product for product in products}
        self._outputs = [str(value.name) for value in model.graph.outputs]
        self._constants = model.graph.initializers
        self._empty = onnx.ModelProto(ir_version=model.ir_version, functions=map(ir.to_proto, model.functions.values()))
        self._empty.opset_import.extend(itertools.starmap(helper.make_opsetid, model.opset_imports.items()))
        # The simulation rounds the shortcut of a residual block, and so must see its sum.
        convolved = {product.operands[0] for product in products if product.node.op_type == "Conv"}
        self._sums = {node for node in model.graph if node.op_type == "Add" and convolved.intersection(node.inputs)}
        self._pieces = self._divided(model.graph)

    def run(self, inputs: Mapping[str, Array], weights: Mapping[str, Tensor]) -> list[Array]:
        """Return the graph's outputs. `weights` are those of the products, by their names in the graph."""
        values: dict[str, _Value] = {**inputs, **weights}
        device = next((weight.device for weight in weights.values()), torch.device("cpu"))
        for piece in self._pieces:
            for name in set(piece.reads) - values.keys():
                values[name] = self._constant(name)
            values.update(zip(piece.gives, self._results(piece, values, device), strict=True))
            for name in piece.frees:
                del values[name]
        return [arrays.to_numpy(values[name] if name in values else self._constant(name)) for name in self._outputs]

    def _constant(self, name: str) -> Array:
        tensor = self._constants[name].const_value
        assert tensor is not None
        return tensor.numpy()

    def _results(self, piece: _Piece, values: dict[str, _Value], device: torch.device) -> Sequence[_Value]:
        node = piece.nodes[0]
        if node in self._products or node in self._sums:
            tensors = [_as_tensor(values, name, device) for name in piece.reads]
            return [self._products[node].compute(*tensors) if node in self._products else tensors[0] + tensors[1]]
        feed = {name: _as_array(values[name]) for name in piece.reads}
        piece.session = piece.session or self._session(piece, feed)
        results: list[_Value] = piece.session.run(piece.gives, feed)
        return results

    def _session(self, piece: _Piece, feed: Mapping[str, Array | list[Array]]) -> onnxruntime.InferenceSession:
        model = onnx.ModelProto()
        model.CopyFrom(self._empty)
        model.graph.name = "piece"
        model.graph.node.extend(map(ir.to_proto, piece.nodes))
        model.graph.input.extend(itertools.starmap(_described, feed.items()))
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, piece.gives))
        # A pool of threads for each of hundreds of pieces would gain nothing, since torch has the products.
        return open_session(self._name, model, {}, LoadOptions(literal=True, threads=1), keeps_casts=True)

    def _divided(self, graph: ir.Graph) -> list[_Piece]:
        """From the last node to the first, which shows what each piece must give. Unused nodes are left out."""
        known = {*graph.initializers, *(value.name for value in graph.inputs)}
        known |= {value.name for node in graph for value in node.outputs if value.name}
        in_torch = self._products.keys() | self._sums
        needed = set(self._outputs)
        pieces = []
        for _, group in itertools.groupby(reversed(graph), lambda node: node if node in in_torch else None):
            later = set(needed)
            nodes: list[ir.Node] = []
            reads: list[str] = []
            for node in group:
                if not needed.isdisjoint(value.name for value in node.outputs):
                    nodes.insert(0, node)
                    own = [name for name in self._reads_of(node) if name in known]
                    reads += own
                    needed.update(own)
            if not nodes:
                continue
            made = {str(value.name) for node in nodes for value in node.outputs}
            if nodes[0] not in in_torch:
                reads = sorted(set(reads) - made)
            pieces.append(_Piece(nodes, reads, sorted(made & later), sorted(set(reads) - later)))
        return pieces[::-1]

    def _reads_of(self, node: ir.Node) -> list[str]:
        if node in self._products:
            return [self._products[node].weight, *(str(value.name) for value in self._products[node].operands)]
        return list(names_read([ir.to_proto(node)]))


def _as_tensor(values: dict[str, _Value], name: str, device: torch.device) -> Tensor:
    """The same tensor for each reader, since the simulation knows a shortcut by its identity."""
    value = values[name]
    assert not isinstance(value, list)
    tensor = values[name] = value if isinstance(value, Tensor) else arrays.to_tensor(value).to(device)
    return tensor


def _as_array(value: _Value) -> Array | list[Array]:
    if isinstance(value, Tensor):
        # A parameter is in fp16 while that precision is tried.
        return arrays.to_numpy(value.float() if value.is_floating_point() else value)
    return value


def _described(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
