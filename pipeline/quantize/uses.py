"""How a graph uses its weights, and so which of them can be quantized."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir
from torch import nn

from pipeline.export.passes import ROOT

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class Use:
    #: A MatMul, Gemm or Conv that has the weight as its second operand, or a Gather of its rows.
    node: ir.Node
    #: The type in which the weight gets there.
    dtype: ir.DataType
    #: Whether the weight is stored, and whether the node takes it, as `[inputs, outputs]`.
    stored_transposed: bool = False
    taken_transposed: bool = False


@dataclass(frozen=True)
class Weight:
    #: A tied weight has several.
    initializers: list[ir.Value]
    uses: list[Use]

    @property
    def is_table(self) -> bool:
        return any(use.node.op_type == "Gather" for use in self.uses)

    @property
    def is_transposed(self) -> bool:
        return self.uses[0].stored_transposed


def quantizable(graph: ir.Graph, module: nn.Module) -> dict[str, Weight]:
    """By name, the parameters whose every use is a product or a lookup, all with the same dimension as the outputs."""
    first = {parameter: name for name, parameter in module.named_parameters()}
    values: dict[str, list[ir.Value]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        value = graph.initializers.get(f"{ROOT}.{name}")
        if value is not None and value.dtype in _FLOATS and parameter.ndim > 1 and parameter.numel():
            values.setdefault(first[parameter], []).append(value)
    found = {}
    for name, tied in values.items():
        rank = module.get_parameter(name).ndim
        uses = [use for value in tied for use in _uses(graph, value, value.dtype, rank, flipped=False)]
        if None not in uses and len({use.stored_transposed for use in uses if use}) == 1:
            found[name] = Weight(tied, [use for use in uses if use])
    return found


def shape_readers(value: ir.Value, shape: tuple[int, ...]) -> Iterator[tuple[ir.Node, tuple[int, ...]]]:
    """Yield each Shape node that reads a weight of `quantizable`, with its result."""
    for node, _ in value.uses():
        if node.op_type == "Shape":
            yield node, shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
        elif node.op_type in ("Cast", "Transpose"):
            yield from shape_readers(node.outputs[0], shape[::-1] if node.op_type == "Transpose" else shape)


def _uses(
    graph: ir.Graph, value: ir.Value, dtype: ir.DataType | None, rank: int, flipped: bool
) -> Iterator[Use | None]:
    """`None` stands for a use of any other kind."""
    for node, place in value.uses():
        number = node.attributes.get_int
        kind = node.op_type
        is_matrix_product = rank == 2 and place == 1 and kind in ("MatMul", "Gemm") and not number("transA", 0)
        is_lookup = rank == 2 and place == 0 and kind == "Gather" and not number("axis", 0)
        if node.graph is not graph or dtype not in _FLOATS or node.outputs[0].is_graph_output():
            yield None
        elif kind == "Cast":
            yield from _uses(graph, node.outputs[0], ir.DataType(number("to", 0)), rank, flipped)
        elif kind == "Transpose" and rank == 2 and list(node.attributes.get_ints("perm") or (1, 0)) == [1, 0]:
            yield from _uses(graph, node.outputs[0], dtype, rank, not flipped)
        elif is_matrix_product:
            taken_transposed = not number("transB", 0)
            yield Use(node, dtype, taken_transposed != flipped, taken_transposed)
        elif not flipped and (is_lookup or (kind == "Conv" and place == 1)):
            yield Use(node, dtype)
        elif kind != "Shape":
            yield None
