"""Operators that read across rows. The padding gets a value that changes nothing."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pipeline.export.intervals import value_of
from pipeline.export.padding.calls import Call, require, rule
from pipeline.export.padding.sizes import NoRule, as_tensor, formula_of
from pipeline.export.padding.tensors import extreme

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
    """Of equal values the first wins, and so never the padding."""
    if "other" in call.arguments:
        return call.run()
    source = call.operand()
    dims = call.dims()
    for dim in source.counts.keys() & dims:
        if not call.name.startswith("cum"):
            call.replay.require_rows(source.counts[dim])
    result = call.run(source.filled(extreme(source.tensor.dtype, is_greatest="min" in call.name), dims))
    if call.name.startswith("arg") and len(dims) > 1 and source.counts.keys() - {0}:
        raise NoRule("Give it a `dim`.")  # The index would count the padding too.
    return result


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
    """An engine's sort is stable, so the padding stays behind true values that equal it."""
    source = call.operand()
    last = extreme(source.tensor.dtype, is_greatest=not call.arguments["descending"])
    return call.run(source.filled(last, [call.dim()]))


@rule("topk")
def topk(call: Call) -> object:
    source = call.operand()
    dim = call.dim()
    wanted = call.number("k")
    if dim in source.counts and not isinstance(wanted, Tensor):
        require(source.counts[dim] >= wanted, "topk needs at least k rows")
    most = call.replay.sizes.bound(formula_of(value_of(call.arguments["k"])))
    last = extreme(source.tensor.dtype, is_greatest=not call.arguments["largest"])
    k = torch.sym_min(most, source.tensor.shape[dim])
    return call.run(source.filled(last, [dim]), k=k, sorted=True)


@rule("median", "kthvalue", "mode", "glu", "unbind", "split", "select_scatter")
def along_another_dimension(call: Call) -> object:
    if not call.operand().counts.keys().isdisjoint(call.dims()):
        raise NoRule
    return call.run()
