"""The products and lookups of a graph that have a stored weight, as calls of torch. Quantization watches those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

_CONVOLUTIONS = {3: functional.conv1d, 4: functional.conv2d, 5: functional.conv3d}


@dataclass(frozen=True)
class Product:
    node: ir.Node
    #: The name of its weight in the graph.
    weight: str
    #: Whether a Transpose stands between the two.
    is_flipped: bool

    @property
    def operands(self) -> list[ir.Value]:
        """Its input, and any bias."""
        given = self.node.inputs[1:] if self.node.op_type == "Gather" else (self.node.inputs[0], *self.node.inputs[2:])
        return [value for value in given if value is not None]

    def compute(self, weight: Tensor, source: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the node's result in fp32."""
        attributes = self.node.attributes
        if self.node.op_type == "Gather":
            return functional.embedding(torch.where(source < 0, source + weight.shape[0], source), weight).float()
        if self.node.op_type == "Conv":
            result = _convolved(self.node, source, weight).float()
            return result if bias is None else result + bias.reshape(-1, *[1] * (result.ndim - 2))
        has_rows_as_outputs = bool(attributes.get_int("transB", 0)) != self.is_flipped
        product = functional.linear(source, weight) if has_rows_as_outputs else torch.matmul(source, weight)
        result = product.float() * attributes.get_float("alpha", 1.0)
        return result if bias is None else result + bias * attributes.get_float("beta", 1.0)


def products_of(graph: ir.Graph, weight: ir.Value) -> list[Product]:
    """Return those that read a weight in fp32. There are none if any other node reads it too."""
    tensor = weight.const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return []
    readers = list(_readers(graph, weight, len(tensor.shape), is_flipped=False))
    if None in readers:
        return []
    return [Product(node, str(weight.name), is_flipped) for node, is_flipped in filter(None, readers)]


def _readers(graph: ir.Graph, value: ir.Value, rank: int, is_flipped: bool) -> Iterator[tuple[ir.Node, bool] | None]:
    """`None` stands for a reader of any other kind."""
    if value.is_graph_output():
        yield None
    for node, place in value.uses():
        number = node.attributes.get_int
        is_matrix_product = node.op_type in ("MatMul", "Gemm") and place == 1 and not number("transA", 0)
        is_lookup = node.op_type == "Gather" and place == 0 and not number("axis", 0) and not is_flipped
        is_convolution = node.op_type == "Conv" and place == 1 and rank in _CONVOLUTIONS
        if node.graph is not graph or node.domain:
            yield None
        elif rank == 2 and node.op_type == "Transpose" and list(node.attributes.get_ints("perm") or (1, 0)) == [1, 0]:
            yield from _readers(graph, node.outputs[0], rank, not is_flipped)
        elif is_convolution or (rank == 2 and (is_matrix_product or is_lookup)):
            yield node, is_flipped
        else:
            yield None


def _convolved(node: ir.Node, source: Tensor, weight: Tensor) -> Tensor:
    """torch pads both ends alike, so it pads by whole strides more, and the surplus is cut from its result.

    A padded copy would be another tensor than the one that a residual sum reads.
    """
    ones = [1] * (weight.ndim - 2)
    strides = node.attributes.get_ints("strides") or ones
    dilations = node.attributes.get_ints("dilations") or ones
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True)]
    padding = []
    kept = [slice(None), slice(None)]
    for axis, (before, after) in enumerate(_pads(node, source.shape[2:], reaches, strides)):
        surplus = max(-((before - after) // strides[axis]), 0)
        count = (source.shape[2 + axis] + before + after - reaches[axis]) // strides[axis] + 1
        padding.append(before + surplus * strides[axis])
        kept.append(slice(surplus, surplus + count))
    groups = node.attributes.get_int("group", 1)
    result = _CONVOLUTIONS[weight.ndim](source, weight, None, list(strides), padding, list(dilations), groups)
    return result[tuple(kept)]


def _pads(node: ir.Node, sizes: Sequence[int], reaches: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the zeros before and after it."""
    rule = node.attributes.get_string("auto_pad", "NOTSET")
    if not rule.startswith("SAME"):
        pads = node.attributes.get_ints("pads") or [0] * 2 * len(sizes)
        return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
    pairs = []
    for size, reach, stride in zip(sizes, reaches, strides, strict=True):
        total = max((-(-size // stride) - 1) * stride + reach - size, 0)
        before = total // 2 if rule == "SAME_UPPER" else total - total // 2
        pairs.append((before, total - before))
    return pairs
