"""Where the two sides of a branch give different tensors of one shape, the graph gets both, and chooses by the count.

The side for few rows must give a constant, as in `x.max() if len(x) else 0`, or leave a tensor as it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, fx

from pipeline.export.intervals import name_of, value_of
from pipeline.export.padding.calls import Call, rule, shape_of
from pipeline.export.padding.tensors import resized
from pipeline.export.padding.terms import UNIFORM, Term, Terms


@torch.library.custom_op("enginesmith::either", mutates_args=())
def _either(many: Tensor, few: Tensor, rows: Tensor, dim: int, most: int) -> Tensor:
    raise NotImplementedError("it is only ever traced")


@_either.register_fake
def _(many: Tensor, few: Tensor, rows: Tensor, dim: int, most: int) -> Tensor:
    return torch.empty_like(many)


#: Gives `few` if a dimension of `rows` has at most that size, and else `many`.
EITHER = torch.ops.enginesmith.either.default


@rule("either")
def either(call: Call) -> Tensor:
    many = call.operand("many").tensor
    few = call.operand("few").tensor
    for dim, size in enumerate(many.shape):
        few = resized(few, dim, size)
    has_many = call.operand("rows").length(call.number("dim")) > call.number("most")
    if many.dtype == torch.bool:
        return (many & has_many) | (few & ~has_many)
    return torch.where(has_many, many, few)


@dataclass(frozen=True)
class Join:
    """The arguments of `either`. Nodes go by their names, which another trace of the same code has too."""

    many: str
    #: A node, or the one value that it has throughout.
    few: str | float
    rows: str
    dim: int
    most: int


def add_join(graph: fx.Graph, join: Join) -> None:
    """Make the node `many` give the choice, so that its name and its users stay."""
    nodes = {node.name: node for node in graph.nodes}
    chosen = nodes[join.many]
    with graph.inserting_before(chosen):
        many = graph.node_copy(chosen)
        chosen.meta.pop("unbacked_bindings", None)
        if isinstance(join.few, str):
            few = nodes[join.few]
        else:
            few = graph.call_function(torch.ops.aten.full_like.default, (many, join.few))
            few.meta = dict(chosen.meta)
    chosen.target = EITHER
    chosen.args = (many, few, nodes[join.rows], join.dim, join.most)
    chosen.kwargs = {}
    graph.owning_module.recompile()  # type: ignore[union-attr]


def find_joins(graph: fx.Graph, usual: Terms, other: Terms, size: sympy.Basic, most: int) -> list[Join]:
    """A guess at the joins that would make the usual trace give the other's results where `size` is at most `most`.

    They are in the graph's order.
    """
    positions = {node: position for position, node in enumerate(graph.nodes) if isinstance(value_of(node), Tensor)}
    rows = next((node for node in positions if size in shape_of(node)), None)
    if rows is None:
        return []
    seen: set[tuple[Term, Term]] = set()

    def stand_in(many: fx.Node, wanted: Term) -> str | float | None:
        if wanted.operator == UNIFORM:
            value, shape = wanted.operands
            return value if shape == usual.shape(many) else None
        few = usual.nodes.get(wanted)
        if few is None or few not in positions or positions[few] > positions[many]:
            return None
        is_alike = usual.shape(few) == usual.shape(many) and value_of(few).dtype == value_of(many).dtype
        return few.name if is_alike else None

    def between(own: object, wanted: object) -> Iterator[Join]:
        if own is wanted or not (isinstance(own, Term) and isinstance(wanted, Term)) or (own, wanted) in seen:
            return
        seen.add((own, wanted))
        many = usual.nodes.get(own)
        # A later write would no longer reach the memory that the node shares with others.
        if many and many in positions and positions[many] > positions[rows] and not usual.is_written_later(many):
            few = stand_in(many, wanted)
            if few is not None and not name_of(many).endswith("_"):
                yield Join(many.name, few, rows.name, shape_of(rows).index(size), most)
                return
        if own.operator == wanted.operator:
            own_rest = [operand for operand in own.operands if operand not in wanted.operands]
            wanted_rest = [operand for operand in wanted.operands if operand not in own.operands]
            for pair in zip(own_rest, wanted_rest, strict=False):
                yield from between(*pair)

    order = {node.name: position for node, position in positions.items()}
    return sorted(between(usual.results, other.results), key=lambda join: order[join.many])
