"""Operators that keep rows apart, and so may run on the padding too; and those that make a tensor of a counted size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from pipeline.export.intervals import value_of
from pipeline.export.padding.calls import POINTWISE, Call, require, rule, shape_of
from pipeline.export.padding.sizes import NoRule
from pipeline.export.padding.tensors import Padded, resized

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
#: Each with the number of last dimensions that it reads across.
_OVER_LAST = {
    **dict.fromkeys(("cdist", "_cdist_forward"), 1),
    **dict.fromkeys(("max_pool1d", "avg_pool1d", "adaptive_avg_pool1d", "upsample_linear1d", "upsample_nearest1d"), 1),
    **dict.fromkeys(("max_pool2d", "max_pool2d_with_indices", "avg_pool2d", "adaptive_avg_pool2d"), 2),
    **dict.fromkeys(("_adaptive_avg_pool2d", "adaptive_max_pool2d", "upsample_nearest2d", "upsample_bilinear2d"), 2),
    **dict.fromkeys(("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), 2),
    **dict.fromkeys(("max_pool3d", "avg_pool3d", "adaptive_avg_pool3d", "upsample_trilinear3d"), 3),
}


@rule("clone", "alias", "detach", "_to_copy", "fill", "masked_fill", "lift_fresh_copy", "tril", "triu")
@rule("permute", "transpose", "t", "unsqueeze", "stack", "gelu", "hardswish", "hardtanh", "leaky_relu")
@rule("zeros", "ones", "empty", "new_zeros", "new_ones", "new_empty", "zeros_like", "ones_like", "empty_like")
def as_it_is(call: Call) -> object:
    return call.run()


@rule("expand", "copy")
def broadcast(call: Call) -> object:
    """The result may have another bound than the source, as in `out[: len(rows)] = rows`, but not another count."""
    name = "src" if call.name == "copy" else "self"
    source = call.operand(name)
    sizes = call.replay.sizes
    tensor = source.tensor
    for dim, count in source.counts.items():
        formula = shape_of(call.node)[dim - tensor.ndim]
        if count is not sizes.value(formula):
            require(count == sizes.value(formula), "a selection must have as many rows as the code expects")
        tensor = resized(tensor, dim, sizes.bound(formula))
    return call.run(src=tensor) if call.name == "copy" else call.run(tensor)


@rule(POINTWISE, "floor_divide")
def pointwise(call: Call) -> object:
    """A division of integers by zero would stop an engine."""
    divisor = call.arguments.get("other")
    is_division = call.name in _DIVISIONS and not value_of(call.node).is_floating_point()
    if is_division and isinstance(value_of(divisor), Tensor):
        return call.run(other=call.operand("other").filled(1))
    if is_division and call.replay.is_count(divisor):
        count = call.number("other")
        return getattr(torch, call.name)(call.number("self"), count + (count == 0), **call.node.kwargs)
    return call.run()


@rule("full", "new_full", "full_like", "scalar_tensor")
def full(call: Call) -> object:
    name = "s" if call.name == "scalar_tensor" else "fill_value"
    if not call.replay.is_count(call.arguments[name]):
        return call.run()
    zeros = call.run(**{name: 0})
    return call.number(name).to(zeros.dtype).expand(zeros.shape)


@rule("arange")
def arange(call: Call) -> Tensor:
    size = call.replay.sizes.bound(shape_of(call.node)[0])
    start = call.number("start") if "start" in call.arguments else 0
    step = call.number("step") if "step" in call.arguments else 1
    return (torch.arange(size) * step + start).to(value_of(call.node).dtype)


@rule("squeeze")
def squeeze(call: Call) -> object:
    if not call.operand().counts.keys().isdisjoint(call.dims()):
        raise NoRule("With one row, it would drop that dimension too. Name the one to drop, as in squeeze(1).")
    return call.run()


@rule("repeat")
def repeat(call: Call) -> object:
    source = call.operand()
    repeats = call.arguments["repeats"]
    if any(repeats[dim - source.tensor.ndim] != 1 for dim in source.counts):
        raise NoRule
    # Whole copies follow each other, so the true ones come first.
    bounds = fx.map_arg(repeats, lambda node: call.replay.sizes.bound(value_of(node).node.expr))
    return call.run(repeats=bounds)


@rule(*_OVER_LAST, "layer_norm", "native_layer_norm", "rms_norm")
def over_last_dimensions(call: Call) -> object:
    source = call.operand()
    across = _OVER_LAST.get(call.name) or len(call.arguments["normalized_shape"])
    if any(dim >= source.tensor.ndim - across for dim in source.counts):
        raise NoRule
    return call.run()


@rule("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution")
@rule("group_norm", "native_group_norm", "_native_batch_norm_legit_no_training", "batch_norm", "prelu")
def over_a_batch(call: Call) -> object:
    """Only the batch may be padded. A convolution without one has its channels there, as its weight does."""
    tensors = [node for node in call.node.all_input_nodes if isinstance(value_of(node), Tensor)]
    has_padded_weights = any(call.replay.padded(node).counts for node in tensors[1:])
    if call.operand().counts.keys() != {0} or has_padded_weights or call.arguments.get("training"):
        raise NoRule
    return call.run()


@rule("grid_sampler", "grid_sampler_2d")
def grid_sampler(call: Call) -> object:
    if call.operand().counts.keys() - {0}:
        raise NoRule
    return call.run(grid=call.operand("grid").filled(0))


@rule("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
def regions(call: Call) -> object:
    """A box names its image, which must be one of the batch."""
    if call.operand().counts:
        raise NoRule
    return call.run(rois=call.operand("rois").filled(0))


@rule("mm", "bmm", "matmul", "mv", "dot", "addmm", "baddbmm", "linear")
def product(call: Call) -> object:
    """Where the padded dimension is summed over, both sides need zeros: the other's padding may be NaN."""
    tensors = [name for name, node in call.arguments.items() if isinstance(value_of(node), Tensor)]
    left_name, right_name = tensors[-2:] if call.name in ("addmm", "baddbmm") else tensors[:2]
    right = call.operand(right_name)
    changed: dict[str, Any] = {
        left_name: _zeros_along(call.operand(left_name), -1),
        right_name: _zeros_along(right, -1 if call.name == "linear" else -2),
    }
    return call.run(**changed)


def _zeros_along(operand: Padded, dim: int) -> Tensor:
    return operand.filled(0, [max(operand.tensor.ndim + dim, 0)])
