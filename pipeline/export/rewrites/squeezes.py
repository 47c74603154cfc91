"""PyTorch squeezes a dimension only if it is 1. ONNX fails on any other, and TensorRT must know which they are."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pipeline.export.rewrites.edits import add_before, redirect, value_of

_aten = torch.ops.aten
_SLICE_DEFAULTS: list[Any] = [None, 0, None, None, 1]


def name_dimensions(graph: fx.Graph) -> None:
    """Make each squeeze remove just what it removed in the trace. It must be called in the graph's fake mode."""
    for target in (_aten.squeeze.dim, _aten.squeeze.default):
        for node in graph.find_nodes(op="call_function", target=target):
            value: Any = node.args[0]
            shape = value_of(value).shape
            asked: Any = node.args[1:] or list(node.kwargs.values()) or range(len(shape))
            for dim in [dim for dim in reversed(asked) if shape and _is_one(shape[dim], graph)]:
                value = add_before(node, _aten.squeeze.dim, (value, dim))
            redirect(node, value)


def _is_one(size: Any, graph: fx.Graph) -> bool:
    """Comparing a dynamic size sets a guard, so the lengths at which it is 1 get a comparison of their own."""
    if has_free_unbacked_symbols(size):
        size = _restated(size, _sizes_of_slices(graph))
    return not has_free_unbacked_symbols(size) and bool(size == 1)


def _sizes_of_slices(graph: fx.Graph) -> dict[Any, Any]:
    """torch 2.11 takes the size of a slice that may reach past an end to depend on values. It follows from sizes."""
    sliced: dict[Any, Any] = {}
    for node in graph.find_nodes(op="call_function", target=_aten.slice.Tensor):
        given: list[Any] = [value_of(each) if isinstance(each, fx.Node) else each for each in node.args]
        source, dim, start, end, step = given + _SLICE_DEFAULTS[len(given) :]
        size = value_of(node).shape[dim]
        length, start, end = (_restated(each, sliced) for each in (source.shape[dim], start or 0, end))
        end = length if end is None else end
        if has_free_unbacked_symbols(size) and not has_free_unbacked_symbols([length, start, end, step]):
            first, last = (
                torch.sym_min(at, length) if at >= 0 else torch.sym_max(at + length, 0) for at in (start, end)
            )
            known = (torch.sym_max(last - first, 0) + step - 1) // step
            sliced[size.node.expr] = known.node.expr if isinstance(known, torch.SymInt) else sympy.Integer(known)
    return sliced


def _restated(size: Any, sliced: dict[Any, Any]) -> Any:
    if not (isinstance(size, torch.SymInt) and size.node.expr.free_symbols & sliced.keys()):
        return size
    return size.node.shape_env.create_symintnode(size.node.expr.xreplace(sliced), hint=None)
