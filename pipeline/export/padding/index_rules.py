"""Selecting rows with a mask, and reading or writing at indices of which some are padding."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.export.frames import innermost_line
from pipeline.export.intervals import value_of
from pipeline.export.padding.calls import Call, require, rule
from pipeline.export.padding.marks import SELECTED
from pipeline.export.padding.sizes import NoRule
from pipeline.export.padding.tensors import Padded, places_of, resized, taken


@rule("nonzero", "argwhere")
def nonzero(call: Call) -> Padded:
    columns = _coordinates(call, call.node.all_input_nodes[0])
    return Padded(torch.stack([column.tensor for column in columns], 1), columns[0].counts)


@rule("where", "nonzero_numpy")
def where(call: Call) -> object:
    return _coordinates(call, call.node.all_input_nodes[0]) if len(call.arguments) == 1 else call.run()


@rule("masked_select")
def masked_select(call: Call) -> Padded:
    source = call.operand()
    mask = call.operand("mask")
    values, is_set, is_true = torch.broadcast_tensors(source.tensor, mask.tensor, source.is_true() & mask.is_true())
    places = _selected(call, is_set, is_true)
    return Padded(taken(values.flatten(), 0, places.tensor), places.counts)


def _selected(call: Call, mask: Tensor, is_true: Tensor) -> Padded:
    line = innermost_line(call.node.stack_trace)
    return places_of(SELECTED(mask.bool().flatten(), is_true.expand(mask.shape).flatten(), line))


def _coordinates(call: Call, node: fx.Node) -> list[Padded]:
    """Where a mask is set: the indices along each of its dimensions."""
    mask = call.replay.padded(node)
    shape = mask.tensor.shape
    if not shape:
        raise NoRule("Give the mask a dimension.")
    if node not in call.replay.places:
        call.replay.places[node] = _selected(call, mask.tensor, mask.is_true())
    places = call.replay.places[node]
    if len(shape) == 1:
        return [places]
    return [
        Padded(places.tensor // math.prod(shape[dim + 1 :]) % size, places.counts) for dim, size in enumerate(shape)
    ]


def _checked(call: Call, node: fx.Node, table: Padded, dim: int, *, wraps: bool = False) -> Padded:
    """Indices that all lie within a padded table. The graph fails if a true one lies outside its true rows."""
    indices = call.replay.padded(node)
    places = indices.tensor
    if (call.node, node) not in call.replay.safe_indices:
        length = table.length(dim)
        places = places + (places < 0) * length if wraps else places
        is_outside = ((places < 0) | (places >= length)) & indices.is_true()
        require(is_outside.int().sum() == 0, "an index must lie within its table")
    return Padded(places.clamp(0, table.tensor.shape[dim] - 1), indices.counts)


@dataclass(frozen=True)
class _Subscripts:
    """The indices of `x[...]`, with each mask turned into its coordinates."""

    #: By the dimension of `x`.
    indices: dict[int, Padded]
    #: How many places a mask selects, if there is one.
    count: Tensor | None

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.indices[dim].tensor if dim in self.indices else None for dim in range(max(self.indices) + 1)]

    @property
    def rows_dim(self) -> int:
        """The dimension of the result along which a mask's places lie."""
        first = min(self.indices)
        are_adjacent = max(self.indices) - first + 1 == len(self.indices)
        return (first if are_adjacent else 0) + max(index.tensor.ndim for index in self.indices.values()) - 1


def _subscripts(call: Call) -> _Subscripts:
    table = call.operand()
    indices = {}
    counts = []
    dim = 0
    for node in call.arguments["indices"]:
        if node is None:
            dim += 1
        elif _is_mask(node):
            for column in _coordinates(call, node):
                indices[dim] = Padded(column.tensor.clamp(0, table.tensor.shape[dim] - 1), column.counts)
                dim += 1
            counts.append(indices[dim - 1].counts[0])
        else:
            indices[dim] = _checked(call, node, table, dim, wraps=True)
            dim += 1
    if len(counts) > 1:
        raise NoRule("Index with one mask at a time.")
    return _Subscripts(indices, counts[0] if counts else None)


def _is_mask(node: fx.Node) -> bool:
    return value_of(node).dtype in (torch.bool, torch.uint8)


@rule("index")
def index(call: Call) -> object:
    subscripts = _subscripts(call)
    dim, first = next(iter(subscripts.indices.items()))
    if len(subscripts.indices) == 1 and first.tensor.ndim == 1:
        result = call.operand().tensor.index_select(dim, first.tensor)
    else:
        result = call.run(indices=subscripts.tensors)
    return result if subscripts.count is None else Padded(result, {subscripts.rows_dim: subscripts.count})


@rule("index_select", "gather")
def read_along(call: Call) -> object:
    return call.run(index=_checked(call, call.arguments["index"], call.operand(), call.dim()).tensor)


@rule("embedding")
def embedding(call: Call) -> object:
    return call.run(indices=_checked(call, call.arguments["indices"], call.operand(), 0).tensor)


@rule("index_put")
def index_put(call: Call) -> object:
    """The padding is written to a spare row."""
    target = call.operand().tensor
    values = call.operand("values")
    given = [(dim, node) for dim, node in enumerate(call.arguments["indices"]) if node is not None]
    written = values.filled(0)
    first_dim, first_node = given[0]
    if any(_is_mask(node) for _, node in given) and len(given) > 1:
        raise NoRule("Write with the mask alone, or with the indices from torch.where(mask).")
    # The values' dimension that lies along a mask's places. If they lack it, each place gets the same.
    rows_dim = values.tensor.ndim - 1 - (target.ndim - first_dim - value_of(first_node).ndim)
    is_repeated = rows_dim < 0 or rows_dim >= values.tensor.ndim or _is_one(values, rows_dim)
    if _is_mask(first_node) and is_repeated:
        return call.run()
    subscripts = _subscripts(call)
    if subscripts.count is not None:
        if values.length(rows_dim) is not subscripts.count:
            require(subscripts.count == values.length(rows_dim), "a mask must select as many rows as are written")
        written = resized(written, rows_dim, subscripts.indices[first_dim].tensor.shape[0])
    indices = subscripts.tensors
    is_true = functools.reduce(torch.logical_and, [index.is_true() for index in subscripts.indices.values()])
    size = target.shape[first_dim]
    indices[first_dim] = torch.where(is_true, subscripts.indices[first_dim].tensor, size).clamp(0, size)
    result = call.run(_with_spare_row(target, first_dim), indices=indices, values=written)
    return result.narrow(first_dim, 0, size)


def _is_one(values: Padded, dim: int) -> bool:
    return dim not in values.counts and statically_known_true(values.tensor.shape[dim] == 1)


@rule("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill", "index_reduce")
def write_along(call: Call) -> object:
    """The padding is written to a spare row. A sum may become a matrix product, so its NaN must go too."""
    target = call.operand()
    dim = call.dim()
    size = target.tensor.shape[dim]
    indices = _checked(call, call.arguments["index"], target, dim, wraps=call.name == "index_fill")
    changed = {name: call.operand(name).filled(0) for name in ("src", "source") if name in call.arguments}
    places = torch.where(indices.is_true(), indices.tensor, size).clamp(0, size)
    return call.run(_with_spare_row(target.tensor, dim), index=places, **changed).narrow(dim, 0, size)


def _with_spare_row(tensor: Tensor, dim: int) -> Tensor:
    return torch.cat([tensor, tensor.narrow(dim, 0, 1)], dim)


@rule("masked_scatter")
def masked_scatter(call: Call) -> object:
    source = call.operand("source")
    if source.counts.keys() - {0}:
        raise NoRule
    target = call.operand()
    mask = call.operand("mask").tensor & target.is_true()
    available = source.length(0) * math.prod(source.tensor.shape[1:])
    require(mask.expand(target.tensor.shape).int().sum() <= available, "a mask must not select more than is written")
    return call.run(mask=mask)
