"""The ranges of the sizes that follow from a resized photo's. The tracer has no formula for those."""

from __future__ import annotations

from collections.abc import Mapping

import sympy
import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange, shape_profile
from pipeline.contract.tensors import axes_of, counts_of, sizes_of
from pipeline.export import precision
from pipeline.export.intervals import value_of
from pipeline.family.subject import Subject


def ranges_after_resizing(
    calls: Mapping[fx.Node, ComponentSpec], subject: Subject, axes: Mapping[str, AxisRange]
) -> dict[sympy.Expr, AxisRange]:
    """The range of each such size in the outputs that the program goes on with, as in a map of depths or of classes.

    Args:
        calls: The whole trace's calls of components.
        subject: Has those components.
        axes: The ranges of their inputs.
    """
    ranges = {}
    for call, spec in calls.items():
        if counts_of(spec.outputs) or not _takes_resized_photo(call):
            continue
        known = dict(axes)
        used = [result for result in call.users if result.users]
        for result in used:
            position = result.args[1]
            assert isinstance(position, int)
            for axis, size in zip(spec.outputs[position].shape, value_of(result).shape, strict=True):
                if not isinstance(axis, str) or isinstance(size, int) or size.node.has_hint():
                    continue
                if axis not in known:
                    known = _seen_ranges(subject.parts[spec.name].module, spec, axes) | known
                ranges[size.node.expr] = known[axis]
    return ranges


def _takes_resized_photo(call: fx.Node) -> bool:
    resizings = call.graph.find_nodes(op="call_function", target=torch.ops.enginesmith.resize_photo.default)
    resized = set(free_unbacked_symbols([value_of(node)[0] for node in resizings]))
    return not resized.isdisjoint(free_unbacked_symbols([value_of(node) for node in call.all_input_nodes]))


def _seen_ranges(module: nn.Module, spec: ComponentSpec, axes: Mapping[str, AxisRange]) -> dict[str, AxisRange]:
    """Those of a component's outputs, from calls at the least, the usual and the greatest sizes."""
    profile = shape_profile(spec.inputs, axes)
    seen = []
    for point in ("min", "opt", "max"):
        inputs = {
            tensor.name: torch.ones(profile[tensor.name][point], dtype=getattr(torch, tensor.dtype))
            for tensor in spec.in_fp32().inputs
        }
        outputs = precision.recompute(module, spec, inputs)
        seen.append(sizes_of(spec.outputs, {name: tensor.shape for name, tensor in outputs.items()}))
    least, usual, most = seen
    return {axis: AxisRange(least[axis], usual[axis], most[axis]) for axis in axes_of(spec.outputs)}
