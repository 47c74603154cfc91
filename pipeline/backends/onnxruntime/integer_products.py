"""The products of a graph whose weights are integers, in the forms that ONNX Runtime has kernels for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pipeline.backends import graphs
from pipeline.backends.arrays import Array
from pipeline.backends.onnxruntime import nodes, roundings
from pipeline.backends.retype import NARROW
from pipeline.contract.formats import ROUNDED

_BLOCKS = (16, 32, 64, 128, 256)
#: A longer sum of products of codes may not fit in 32 bits.
_MOST_TERMS = (1 << 17) - 1


@dataclass(frozen=True)
class Weight:
    #: As `[outputs, inputs, ...]`, in INT4 or INT8.
    codes: onnx.TensorProto
    scales: onnx.TensorProto
    #: How many inputs share a scale; 0 where all of an output's do.
    block: int


@dataclass(frozen=True)
class Product:
    #: A MatMul, a Gemm or a Conv.
    node: onnx.NodeProto
    weight: Weight
    #: The name of its input, before any rounding.
    source: str
    #: If that is rounded to INT8: its one scale, or else how many of its values share a scale that is found anew.
    input_scale: onnx.TensorProto | None = None
    input_block: int = 0

    @property
    def bias(self) -> str | None:
        return next(filter(None, self.node.input[2:]), None)


class Finder:
    """Reads a graph whose side files lie in `folder`."""

    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        self._graph = graph
        self._folder = folder
        self._makers = nodes.makers_of(graph)
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}

    def products(self) -> Iterator[Product]:
        for node in self._graph.node:
            product = self._product(node) if node.op_type in ("MatMul", "Gemm", "Conv") else None
            if product:
                yield product

    def lookups(self) -> Iterator[tuple[onnx.NodeProto, Weight]]:
        """Yield each Gather of the rows of a table in INT8."""
        for node in self._graph.node:
            is_lookup = node.op_type == "Gather" and not nodes.number_of(node, "axis")
            weight = self._weight(node.input[0], is_transposed=False) if is_lookup else None
            if weight and not weight.block and len(weight.codes.dims) == 2:
                yield node, weight

    def bytes_of(self, tensor: onnx.TensorProto) -> bytes:
        place = {entry.key: entry.value for entry in tensor.external_data}
        return graphs.read_external(place, self._folder) if place else tensor.raw_data

    def values_of(self, tensor: onnx.TensorProto) -> Array:
        if tensor.external_data:
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=self.bytes_of(tensor))
        return numpy_helper.to_array(tensor)

    def _product(self, node: onnx.NodeProto) -> Product | None:
        attributes = nodes.attributes_of(node)
        if attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1 or attributes.get("transA"):
            return None
        weight = self._weight(node.input[1], is_transposed=node.op_type != "Conv" and not attributes.get("transB"))
        if weight is None or (node.op_type != "Conv" and len(weight.codes.dims) != 2):
            return None
        given = self._uncast(node.input[0])
        blocks = roundings.first_node(given, roundings.IN_BLOCKS, self._makers) if given.endswith(ROUNDED) else None
        if blocks and blocks.input[1] in self._initializers and node.op_type != "Conv":
            block = int(self.values_of(self._initializers[blocks.input[1]])[-1])
            if block in _BLOCKS and weight.block in (0, block) and weight.codes.dims[1] % block == 0:
                return Product(node, weight, blocks.input[0], input_block=block)
        if weight.block:
            return Product(node, weight, node.input[0])
        quantizer = roundings.first_node(given, roundings.TO_FIXED_SCALE, self._makers)
        scale = self._fixed_scale(quantizer, self._makers[given]) if quantizer else None
        # The integer kernel takes one group at a time, which is far slower than fp32.
        is_served = attributes.get("group", 1) == 1 and math.prod(weight.codes.dims[1:]) <= _MOST_TERMS
        return Product(node, weight, quantizer.input[0], scale) if quantizer and scale and is_served else None

    def _fixed_scale(self, quantizer: onnx.NodeProto, dequantizer: onnx.NodeProto) -> onnx.TensorProto | None:
        """That of a pair which rounds to INT8 about zero."""
        if len(quantizer.input) != 3 or quantizer.input[1:] != dequantizer.input[1:]:
            return None
        scale, zero = map(self._initializers.get, quantizer.input[1:])
        if scale is None or zero is None or scale.dims or scale.data_type != TensorProto.FLOAT:
            return None
        return scale if zero.data_type == TensorProto.INT8 and not self.values_of(zero).any() else None

    def _weight(self, name: str, *, is_transposed: bool) -> Weight | None:
        """The weight that a value is, if it is dequantized with no zero point."""
        node = self._makers.get(self._uncast(name))
        if node is None:
            return None
        if node.op_type == "Transpose" and nodes.attributes_of(node).get("perm", [1, 0]) == [1, 0]:
            return self._weight(node.input[0], is_transposed=not is_transposed)
        if node.op_type != "DequantizeLinear" or is_transposed or len(node.input) != 2:
            return None
        codes, scales = map(self._initializers.get, node.input)
        if codes is None or scales is None or codes.int32_data or len(codes.dims) < 2:
            return None
        axis = nodes.number_of(node, "axis", 1)
        block = nodes.number_of(node, "block_size")
        if codes.data_type == TensorProto.INT4:
            is_plain = len(codes.dims) == 2 and axis == 1 and block in _BLOCKS and codes.dims[1] % block == 0
        else:
            is_plain = codes.data_type == TensorProto.INT8 and not (axis or block) and scales.dims == codes.dims[:1]
        return Weight(codes, scales, block) if is_plain else None

    def _uncast(self, name: str) -> str:
        """A CPU computes all floats in fp32, so a cast from one to another does nothing."""
        node = self._makers.get(name)
        if node and node.op_type == "Cast" and nodes.number_of(node, "to") in (TensorProto.FLOAT, *NARROW):
            return self._uncast(node.input[0])
        return name

    def scales_of(self, weight: Weight) -> Array:
        return self.values_of(weight.scales).astype(np.float32)
