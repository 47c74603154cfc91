"""Quantized products on ONNX Runtime's own kernels. As written, each weight would be widened to fp32 first.

A kernel rounds its input only where the graph does, and in the same way. `verify/kernels.py` shows that for each.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.backends.arrays import Array
from pipeline.backends.onnxruntime import nodes
from pipeline.backends.onnxruntime.integer_products import Finder, Product, Weight

_DOMAIN = "com.microsoft"
#: The kernels take codes without a sign, about the middle of their range. For INT8 they would also take signed weights,
#: but a processor without VNNI then adds pairs of products in 16 bits, where they saturate.
_TO_UNSIGNED: dict[int, int] = {TensorProto.INT4: 0x88, TensorProto.INT8: 0x80}
_MIDDLE = np.array(128, np.uint8)
#: The `accuracy_level` at which MatMulNBits rounds each block of its input to INT8.
_IN_INT8 = 4
#: The weights move into the graph, and a graph holds 2 GiB. Any further ones stay as they are.
_MOST_BYTES = 3 << 29


def use_integer_kernels(model: onnx.ModelProto, folder: Path) -> None:
    """Edit a graph whose side files lie in `folder`. A product of any other form stays as it is."""
    finder = Finder(model.graph, folder)
    kernels = _Kernels(finder)
    replacements = {node.output[0]: _lookup(node, table) for node, table in finder.lookups()}
    for product in finder.products():
        if kernels.has_room_for(product.weight):
            kernel = kernels.with_fixed_scale if product.input_scale else kernels.in_blocks
            replacements[product.node.output[0]] = kernel(product)
    if not replacements:
        return
    model.graph.initializer.extend(kernels.constants.values())
    nodes.replace(model.graph, replacements)
    if all(opset.domain != _DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))


def _lookup(node: onnx.NodeProto, table: Weight) -> list[onnx.NodeProto]:
    """Only the rows that are asked for are widened."""
    result = node.output[0]
    codes, values, scales, last, column = (f"{result}::{index}" for index in range(5))
    return [
        helper.make_node("Gather", [table.codes.name, node.input[1]], [codes], node.name),
        helper.make_node("Cast", [codes], [values], to=TensorProto.FLOAT),
        helper.make_node("Gather", [table.scales.name, node.input[1]], [scales]),
        helper.make_node("Constant", [], [last], value=numpy_helper.from_array(np.array([-1], np.int64))),
        helper.make_node("Unsqueeze", [scales, last], [column]),
        helper.make_node("Mul", [values, column], [result]),
    ]


class _Kernels:
    """Gives the nodes for each product, and gathers the constants that they read."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._sizes: dict[str, int] = {}
        self.constants: dict[str, onnx.TensorProto] = {}

    def has_room_for(self, weight: Weight) -> bool:
        count = math.prod(weight.codes.dims)
        # In INT4, a block has a scale in fp32. In INT8 it gets one, and the least block is of 16.
        size = count // 2 + 4 * count // weight.block if weight.block else count + count // 4
        sizes = self._sizes | {weight.codes.name: size}
        if sum(sizes.values()) <= _MOST_BYTES:
            self._sizes = sizes
        return weight.codes.name in self._sizes

    def in_blocks(self, product: Product) -> list[onnx.NodeProto]:
        weight = product.weight
        outputs, inputs = weight.codes.dims
        block = weight.block or product.input_block
        blocks = (outputs, inputs // block)
        scales = np.broadcast_to(self._finder.scales_of(weight).reshape(outputs, -1), blocks)
        operands = [
            product.source,
            self._constant(f"{weight.codes.name}::blocks of {block}", self._unsigned(weight).reshape(*blocks, -1)),
            self._constant(f"{weight.codes.name}::scales of {block}", scales),
        ]
        node = helper.make_node(
            "MatMulNBits",
            operands,
            product.node.output,
            product.node.name,
            domain=_DOMAIN,
            N=outputs,
            K=inputs,
            bits=4 if weight.block else 8,
            block_size=block,
            accuracy_level=_IN_INT8 if product.input_block else 0,
        )
        return [node, _then(node, "Add", product.bias)] if product.bias else [node]

    def with_fixed_scale(self, product: Product) -> list[onnx.NodeProto]:
        assert product.input_scale is not None
        weight = product.weight
        given = product.node
        result = given.output[0]
        middle = self._constant("::middle", _MIDDLE)
        quantizer = helper.make_node(
            "QuantizeLinear", [product.source, product.input_scale.name, middle], [f"{result}::codes"]
        )
        codes = self._unsigned(weight).reshape(weight.codes.dims)
        scales = self._finder.scales_of(weight) * self._finder.values_of(product.input_scale)
        if given.op_type == "Conv":
            operator = "ConvInteger"
            scales = scales.reshape(-1, *[1] * (codes.ndim - 2))
        else:
            operator = "MatMulInteger"
            codes = codes.T
        operands = [quantizer.output[0], self._constant(f"{weight.codes.name}::{operator}", codes), middle, middle]
        made = [quantizer, helper.make_node(operator, operands, [result], given.name)]
        made[-1].attribute.extend(given.attribute if given.op_type == "Conv" else ())
        made.append(_then(made[-1], "Cast"))
        made[-1].attribute.append(helper.make_attribute("to", TensorProto.FLOAT))
        made.append(_then(made[-1], "Mul", self._constant(f"{result}::scales", scales)))
        if not product.bias:
            return made
        if given.op_type != "Conv":
            return [*made, _then(made[-1], "Add", product.bias)]
        shape = self._constant(f"{result}::shape", np.array(scales.shape, np.int64))
        by_channel = helper.make_node("Reshape", [product.bias, shape], [f"{result}::bias"])
        return [*made, by_channel, _then(made[-1], "Add", by_channel.output[0])]

    def _unsigned(self, weight: Weight) -> Array:
        flipped = _TO_UNSIGNED[weight.codes.data_type]
        return np.frombuffer(self._finder.bytes_of(weight.codes), np.uint8) ^ np.uint8(flipped)

    def _constant(self, name: str, values: Array) -> str:
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(values, name)
        return name


def _then(node: onnx.NodeProto, operator: str, *others: str) -> onnx.NodeProto:
    """A node that reads the result of another, and takes over that result's name."""
    result = node.output[0]
    node.output[0] = f"{result}::{node.op_type}"
    return helper.make_node(operator, [node.output[0], *others], [result])
