"""Operators that read across rows. The padding gets a value that changes nothing."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pipeline.export.intervals import value_of
from pipeline.export.padding.calls import Call, require, rule
from pipeline.export.padding.sizes import NoRule, as_tensor, formula_of
from pipeline.export.padding.tensors import Padded, extreme, places_along, places_of, positions, taken

_NEUTRAL = {
    **dict.fromkeys(("sum", "nansum", "cumsum", "any", "count_nonzero"), 0),
    **dict.fromkeys(("prod", "cumprod", "all"), 1),
    **dict.fromkeys(("softmax", "_softmax", "log_softmax", "_log_softmax", "logsumexp", "logcumsumexp"), -math.inf),
}


@rule(*_NEUTRAL)
def with_neutral_padding(call: Call) -> object:
    return call.run(call.operand().filled(_NEUTRAL[call.name], call.dims()))


@rule("max", "amax", "argmax", "cummax", "min", "amin", "argmin", "cummin")
def extremes(call: Call) -> object:
    """An engine may name any of equal values. If it names the padding, all true ones equal that, and so the first."""
    if "other" in call.arguments:
        return call.run()
    source = call.operand()
    dims = call.dims()
    padded = source.counts.keys() & dims
    result = call.run(source.filled(extreme(source.tensor.dtype, is_greatest="min" in call.name), dims))
    if call.name.startswith("cum") or not padded:
        return result
    for dim in padded:
        call.replay.require_rows(source.counts[dim])

    def true_places(places: Tensor) -> Tensor:
        if len(dims) > 1 and padded != {0}:
            raise NoRule("Give it a `dim`.")  # The index would count the padding too.
        return places * (places < math.prod(source.length(dim) for dim in dims))

    if call.name.startswith("arg"):
        return true_places(result)
    return result if isinstance(result, Tensor) else (result[0], true_places(result[1]))


@rule("mean", "var", "std")
def moments(call: Call) -> object:
    source = call.operand()
    dims = call.dims()
    if source.counts.keys().isdisjoint(dims):
        return call.run()
    dtype = value_of(call.node).dtype
    wide = torch.promote_types(dtype, torch.float32)
    keepdim = bool(call.arguments.get("keepdim"))
    count = as_tensor(math.prod(source.length(dim) for dim in dims))
    values = source.filled(0, dims).to(wide)
    if call.name == "mean":
        return (values.sum(dims, keepdim) / count).to(dtype)
    correction = call.arguments.get("correction", call.arguments.get("unbiased"))
    freedom = (count - (1 if correction is None else float(correction))).clamp(min=0)
    deviations = torch.where(source.is_true(dims), values - values.sum(dims, True) / count, 0)
    variance = deviations.square().sum(dims, keepdim) / freedom
    return (variance.sqrt() if call.name == "std" else variance).to(dtype)


@rule("linalg_vector_norm")
def norm(call: Call) -> object:
    return call.run(call.operand().filled(0 if call.arguments["ord"] >= 0 else math.inf, call.dims()))


@rule("sort", "argsort")
def sort(call: Call) -> object:
    return _ranked(call, descending=call.arguments["descending"])


@rule("topk")
def topk(call: Call) -> object:
    source = call.operand()
    dim = call.dim()
    wanted = call.number("k")
    if dim in source.counts and not isinstance(wanted, Tensor):
        require(source.counts[dim] >= wanted, "topk needs at least k rows")
    most = call.replay.sizes.bound(formula_of(value_of(call.arguments["k"])))
    k = torch.sym_min(most, source.tensor.shape[dim])
    return _ranked(call, descending=call.arguments["largest"], k=k, sorted=True)


def _ranked(call: Call, *, descending: bool, **changed: object) -> object:
    """The padding gets the value that comes last, which true rows may have too, as masked scores do.

    An engine may order equal values in any way. So all of that value are put in the order of their places.
    """
    source = call.operand()
    dim = call.dim()
    last = extreme(source.tensor.dtype, is_greatest=not descending)
    keys = source.filled(last, [dim])
    result = call.run(keys, **changed)
    if dim not in source.counts:
        return result
    order = result if isinstance(result, Tensor) else result[1]
    is_last = keys == last
    among_last = positions(order.shape[dim], dim, order.ndim) - (~is_last).int().sum(dim, keepdim=True)
    in_order = places_along(is_last, dim).gather(dim, among_last.clamp(0, keys.shape[dim] - 1))
    order = torch.where(among_last < 0, order, in_order)
    return order if isinstance(result, Tensor) else (result[0], order)


@rule("_unique2")
def unique(call: Call) -> object:
    """Gives the sorted values, the place of each element among those, and how often each occurs."""
    source = call.operand()
    if source.counts.keys() - {0}:
        raise NoRule("Flatten it first.")
    keys = source.filled(extreme(source.tensor.dtype, is_greatest=True)).flatten()
    total = as_tensor(math.prod(source.length(dim) for dim in range(source.tensor.ndim)))
    values, order = keys.sort()
    places = torch.arange(keys.shape[0])
    is_first = ((places == 0) | (values != taken(values, 0, places - 1))) & (places < total)
    starts = places_of(is_first)
    ends = torch.where(places + 1 < starts.counts[0], taken(starts.tensor, 0, places + 1), total)
    inverse = torch.zeros_like(order).scatter(0, order, is_first.int().cumsum(0) - 1)
    unwanted = torch.zeros(0, dtype=torch.int64)
    return (
        Padded(taken(values, 0, starts.tensor), starts.counts),
        inverse.reshape(source.tensor.shape) if call.arguments["return_inverse"] else unwanted,
        Padded(ends - starts.tensor, starts.counts) if call.arguments["return_counts"] else unwanted,
    )


@rule("median", "kthvalue", "mode", "glu", "unbind", "split", "select_scatter")
def along_another_dimension(call: Call) -> object:
    if not call.operand().counts.keys().isdisjoint(call.dims()):
        raise NoRule
    return call.run()
