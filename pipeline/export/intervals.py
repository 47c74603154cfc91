"""Which nodes of a traced graph follow the values of its inputs, and between which bounds each is known to lie."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.types import IntLikeType

from pipeline.export.operators.edits import operand_of

#: Operators whose result has all the values of their first operand, and no others.
REARRANGING = frozenset(
    {"alias", "clone", "contiguous", "detach", "expand", "flatten", "permute", "reshape", "squeeze", "t", "to"}
    | {"_to_copy", "transpose", "type_as", "unflatten", "unsqueeze", "view"}
)
#: Those whose result has some of them.
_SELECTING = frozenset({"select", "slice", "index", "index_select", "gather", "repeat", "expand_as", "flip", "roll"})
_CLAMPING = ("clamp", "clip")
#: Those whose second result has the places of the first, each with the position and the default of its dimension.
_WITH_PLACES = {"topk": (2, -1), "sort": (1, -1), "max": (1, 0), "min": (1, 0)}


@dataclass(frozen=True)
class Interval:
    """Its ends are whole numbers, or sizes of the graph."""

    least: IntLikeType
    greatest: IntLikeType

    def lies_within(self, least: IntLikeType, greatest: IntLikeType) -> bool:
        """Whether that is certain at every size."""
        return statically_known_true(self.least >= least) and statically_known_true(self.greatest <= greatest)


def name_of(node: fx.Node) -> str:
    """Of its ATen operator, without the overload. Empty for any other node."""
    packet = getattr(node.target, "overloadpacket", None)
    return packet.__name__ if packet else ""


def value_of(operand: object) -> Any:
    """The fake tensor or the size that a node stands for. A constant stands for itself."""
    return operand.meta.get("val") if isinstance(operand, fx.Node) else operand


def following(graph: fx.Graph, inputs: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes whose values follow from those of the inputs, and not only from their sizes."""
    found = set(inputs)
    for node in graph.nodes:
        name = name_of(node)
        reads_sizes = name.startswith(("sym_", "new_")) or name.endswith("_like")
        # The places of a mask's ones lie within the tensors of its shape, which is all that they serve for.
        gives_places = name.startswith("nonzero") or (name == "where" and len(node.args) == 1)
        if not (reads_sizes or gives_places or found.isdisjoint(node.all_input_nodes)):
            found.add(node)
            if writes_in_place(node):
                found.update(_sharing_memory(node))
    return found


def writes_in_place(node: fx.Node) -> bool:
    """Such a write changes what every view of its first operand holds, and the graph does not show that."""
    return name_of(node).endswith("_") and not name_of(node).startswith("__") and isinstance(node.args[0], fx.Node)


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is operator.getitem


def _sharing_memory(node: fx.Node) -> set[fx.Node]:
    while is_view(node) or writes_in_place(node):
        node = operand_of(node, 0)
    found = set()
    waiting = [node]
    while waiting:
        found.add(base := waiting.pop())
        waiting += [user for user in base.users if (is_view(user) or writes_in_place(user)) and user.args[0] is base]
    return found


def intervals_of(graph: fx.Graph) -> dict[fx.Node, Interval]:
    """For the tensors of integers whose bounds are evident. Any other may hold anything."""
    known: dict[fx.Node, Interval] = {}
    written = {sharer for node in graph.nodes if writes_in_place(node) for sharer in _sharing_memory(node)}
    for node in graph.nodes:
        value = value_of(node)
        if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
            continue
        if value.dtype == torch.bool:
            interval: Interval | None = Interval(0, 1)
        else:
            interval = None if node in written else _interval(node, known)
        if interval:
            known[node] = interval
    return known


def _interval(node: fx.Node, known: Mapping[fx.Node, Interval]) -> Interval | None:
    name = name_of(node)
    operands = [_of_operand(operand, known) for operand in node.args[:3]]
    first, second, third = [*operands, None, None, None][:3]
    if name in ("argmax", "argmin", "argsort") or node.target is operator.getitem:
        return _of_places(node)
    if name in ("nms", "batched_nms") or (name == "nonzero" and value_of(node.args[0]).ndim == 1):
        return Interval(0, value_of(node.args[0]).shape[0] - 1)
    if name == "arange" and len(node.args) == 1 and first:
        return Interval(0, first.greatest - 1)
    if name in _CLAMPING and second and third:
        return Interval(second.least, third.greatest)
    if name in ("bucketize", "searchsorted"):
        return Interval(0, value_of(node.args[name == "bucketize"]).shape[-1])
    if name == "remainder" and second and statically_known_true(second.least > 0):
        return Interval(0, second.greatest - 1)
    if first is None:
        return _of_clamped_floats(node.args[0]) if name in ("to", "_to_copy") else None
    if name in REARRANGING or name in _SELECTING:
        return first
    is_natural = statically_known_true(first.least >= 0)
    if name == "cumsum" and is_natural:
        return Interval(0, first.greatest * value_of(node).shape[node.args[1]])
    if second is None or node.kwargs:
        return None
    if name == "add":
        return Interval(first.least + second.least, first.greatest + second.greatest)
    if name == "sub":
        return Interval(first.least - second.greatest, first.greatest - second.least)
    if name == "mul" and is_natural and statically_known_true(second.least >= 0):
        return Interval(first.least * second.least, first.greatest * second.greatest)
    if name == "floor_divide" and is_natural and statically_known_true(second.least > 0):
        return Interval(0, first.greatest // second.least)
    return None


def _of_operand(operand: object, known: Mapping[fx.Node, Interval]) -> Interval | None:
    value = value_of(operand)
    if isinstance(value, int | torch.SymInt):
        return Interval(value, value)
    return known.get(operand) if isinstance(operand, fx.Node) else None


def _of_clamped_floats(node: Any) -> Interval | None:
    while name_of(node) in ("round", "floor", "ceil"):
        node = node.args[0]
    if name_of(node) not in _CLAMPING or any(map(writes_in_place, _sharing_memory(node))):
        return None
    ends = node.args[1:]
    if len(ends) == 2 and all(isinstance(end, int | float) and math.isfinite(end) for end in ends):
        return Interval(math.floor(ends[0]), math.ceil(ends[1]))
    return None


def _of_places(node: fx.Node) -> Interval | None:
    source: Any = node
    position = 1
    default = -1 if name_of(node) == "argsort" else None
    if node.target is operator.getitem:
        source = node.args[0]
        if name_of(source) in ("where", "nonzero_numpy"):
            return Interval(0, value_of(source.args[0]).shape[node.args[1]] - 1)
        if node.args[1] != 1 or name_of(source) not in _WITH_PLACES:
            return None
        position, default = _WITH_PLACES[name_of(source)]
    dimension = source.args[position] if len(source.args) > position else source.kwargs.get("dim", default)
    searched = value_of(source.args[0])
    size = searched.numel() if dimension is None or not searched.ndim else searched.shape[dimension]
    return Interval(0, size - 1)
