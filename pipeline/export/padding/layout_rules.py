"""Operators that move rows. Afterwards, the true ones must come first again."""

from __future__ import annotations

import math
import sys
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.export.intervals import value_of
from pipeline.export.padding.calls import Call, require, rule, shape_of
from pipeline.export.padding.sizes import NoRule, Sizes, as_tensor, formula_of, greater, lesser
from pipeline.export.padding.tensors import Padded, places_of, positions, resized, taken


@rule("view", "_unsafe_view", "reshape")
def reshape(call: Call) -> Tensor:
    sizes = call.replay.sizes
    source = call.operand()
    formulas = shape_of(call.node)
    shape = [sizes.bound(formula) for formula in formulas]
    keeps_order = _outer_sizes(shape_of(call.arguments["self"]), sizes) == _outer_sizes(formulas, sizes)
    if keeps_order and statically_known_true(math.prod(shape) == source.tensor.numel()):
        return source.tensor.reshape(shape)
    # Each element's index among the true ones, and then where that lies in the padded source.
    index: Any = 0
    for dim, formula in enumerate(formulas):
        index = index * sizes.value(formula) + positions(shape[dim], dim, len(shape))
    place: Any = 0
    for dim in reversed(range(source.tensor.ndim)):
        length = greater(source.length(dim), 1)
        place = place + index % length * math.prod(source.tensor.shape[dim + 1 :])
        index = index // length
    return taken(source.tensor.flatten(), 0, as_tensor(place).flatten()).reshape(shape)


def _outer_sizes(shape: list[sympy.Basic], sizes: Sizes) -> list[sympy.Basic]:
    """For each padded dimension, how many runs of its rows the tensor has."""
    return [sympy.Mul(*shape[:dim]) for dim, formula in enumerate(shape) if sizes.is_counted(formula)]


@rule("cat")
def cat(call: Call) -> object:
    rank = value_of(call.node).ndim
    dim = call.arguments["dim"] % rank
    parts = [call.replay.padded(node) for node in call.arguments["tensors"] if value_of(node).ndim == rank]
    joined = torch.cat([part.tensor for part in parts], dim)
    if not any(dim in part.counts for part in parts[:-1]):
        return joined
    is_true = torch.cat([torch.arange(part.tensor.shape[dim]) < part.length(dim) for part in parts])
    rows = taken(joined, dim, places_of(is_true).tensor)
    # The counts may add up to a fixed size.
    return resized(rows, dim, call.replay.sizes.bound(shape_of(call.node)[dim]))


@rule("slice")
def slice_(call: Call) -> object:
    source = call.operand()
    dim = call.dim()
    if not _is_counted_range(call):
        return call.run()
    step = call.number("step")
    start, end = _range(call)
    given_start = 0 if call.arguments["start"] is None else call.number("start")
    given_end = call.number("end")
    if type(given_start) is int and given_start >= 0:
        is_fixed = type(given_end) is int and given_end >= 0
        rows = torch.ops.aten.slice(source.tensor, dim, given_start, given_end if is_fixed else None, step)
    else:
        rows = taken(source.tensor, dim, start + torch.arange(source.tensor.shape[dim]) * step)
    if not call.has_new_size:
        return resized(rows, dim, call.replay.sizes.bound(shape_of(call.node)[dim]))
    count = greater(end - start, 0)
    return Padded(rows, {dim: as_tensor(count if step == 1 else (count + step - 1) // step)})


@rule("slice_scatter")
def slice_scatter(call: Call) -> object:
    if not _is_counted_range(call):
        return call.run()
    target = call.operand().tensor
    dim = call.dim()
    step = call.number("step")
    start, end = _range(call)
    places = positions(target.shape[dim], dim, target.ndim)
    is_written = (places >= start) & (places < end) & ((places - start) % step == 0)
    rows = taken(call.operand("src").tensor, dim, (places.flatten() - start) // step)
    return torch.where(is_written, rows.to(target.dtype), target)


def _is_counted_range(call: Call) -> bool:
    ends = (call.arguments["start"], call.arguments["end"])
    return call.dim() in call.operand().counts or any(map(call.replay.is_count, ends))


def _range(call: Call) -> tuple[Any, Any]:
    """A slice's start and end, as Python would clip them."""
    length = call.operand().length(call.dim())

    def clipped(place: Any, default: Any) -> Any:
        if place is None:
            return default
        if type(place) is int and place >= 0:
            return length if place == sys.maxsize else lesser(place, length)
        place = as_tensor(place)
        return lesser(greater(place + (place < 0) * length, 0), length)

    return clipped(call.number("start"), 0), clipped(call.number("end"), length)


@rule("select")
def select(call: Call) -> object:
    source = call.operand()
    dim = call.dim()
    index = call.number("index")
    if dim not in source.counts and not isinstance(index, Tensor):
        return call.run()
    length = source.length(dim)
    place = as_tensor(index)
    if type(index) is int and index in (0, -1):
        call.replay.require_rows(length)
    else:
        require((place >= -length) & (place < length), "an index must lie within its table")
    return taken(source.tensor, dim, (place + (place < 0) * length)[None]).squeeze(dim)


@rule("split_with_sizes")
def split_with_sizes(call: Call) -> object:
    source = call.operand()
    dim = call.dim()
    sizes = call.replay.sizes
    formulas = [formula_of(value_of(size)) for size in call.arguments["split_sizes"]]
    if dim not in source.counts and not any(map(sizes.is_counted, formulas)):
        return call.run()
    start: Any = 0
    parts = []
    for formula in formulas:
        parts.append(taken(source.tensor, dim, start + torch.arange(sizes.bound(formula))))
        start = start + sizes.value(formula)
    return parts


@rule("flip")
def flip(call: Call) -> Tensor:
    source = call.operand()
    flipped = source.tensor
    for dim in call.dims():
        flipped = taken(flipped, dim, source.length(dim) - 1 - torch.arange(flipped.shape[dim]))
    return flipped


@rule("constant_pad_nd")
def constant_pad(call: Call) -> Tensor:
    source = call.operand()
    widths = call.number("pad")
    value = call.number("value")
    if isinstance(value, Tensor):
        raise NoRule
    result = source.tensor
    for pair, before in enumerate(widths[::2]):
        dim = result.ndim - 1 - pair
        size = call.replay.sizes.bound(shape_of(call.node)[dim])
        places = positions(size, dim, result.ndim) - before
        is_inside = (places >= 0) & (places < source.length(dim))
        result = taken(result, dim, places.flatten()).masked_fill(~is_inside, value)
    return result
