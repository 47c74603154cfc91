"""Making a graph and PyTorch select no rows, or some, whatever their masks say."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from typing import Any, Literal

import onnx
import torch
from onnx import helper
from torch import Tensor

from pipeline.export import torch_private
from pipeline.export.frames import current_line

#: By the line of a selection, what it gives: `none`, or a number of first rows wherever its mask selects none.
Forcing = Mapping[str, Literal["none"] | int]


def force_graph(model: onnx.ModelProto, lines: Mapping[str, str], forcing: Forcing) -> None:
    """Change what the selections of some lines give. `lines` is that of the layout's `selections`."""
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        forced = forcing.get(lines[node.name]) if node.name in lines else None
        nodes += [node] if forced is None else _forced(node, forced)
    graph = helper.make_graph(nodes, "forced", [], [])
    del model.graph.node[:]
    model.graph.node.extend(graph.node)


def _forced(node: onnx.NodeProto, forced: str | int) -> list[onnx.NodeProto]:
    mask, is_true = node.input
    if forced == "none":
        return [helper.make_node("Xor", [mask, mask], node.output)]
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *operands: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, operands, [f"{node.name}/{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    zero = add("Constant", value_int=0)
    own = add("And", mask, is_true)
    is_empty = add("Equal", add("ReduceSum", add("Cast", own, to=onnx.TensorProto.INT64)), zero)
    ranks = add("CumSum", add("Cast", is_true, to=onnx.TensorProto.INT64), zero)
    first = add("And", is_true, add("LessOrEqual", ranks, add("Constant", value_int=forced)))
    added = add("And", first, is_empty)
    return [*nodes, helper.make_node("Or", [own, added], node.output)]


class ForcingPyTorch(torch_private.DispatchMode):
    """As `force_graph`, for the calls within the block. A mask goes by the first line that selects with it.

    Args:
        forcing: As for `force_graph`.
        otherwise: What the selections of all other lines give.

    Attributes:
        has_changed: Whether some selection gave other rows than its mask says.
    """

    def __init__(self, forcing: Forcing, otherwise: int | None = None) -> None:
        super().__init__()
        self.has_changed = False
        self._forcing = forcing
        self._otherwise = otherwise
        #: Each mask that has selected, with its values at the time and its line.
        self._seen: list[tuple[Tensor, Tensor, str]] = []

    @property
    def lines(self) -> list[str]:
        """Those that have selected rows."""
        return [line for _, _, line in self._seen]

    def __torch_dispatch__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        name = getattr(func, "overloadpacket", func).__name__.strip("_")
        if name in ("nonzero", "nonzero_numpy", "argwhere", "where") and len(args) == 1:
            args = [self._mask(args[0])]
        elif name == "masked_select":
            values, mask = torch.broadcast_tensors(*args)
            args = [values, self._mask(mask)]
        elif name in ("index", "index_put", "index_put_impl"):
            values = args[2] if len(args) > 2 else None
            args = [args[0], [self._subscript(subscript, values) for subscript in args[1]], *args[2:]]
        return func(*args, **kwargs or {})

    def _subscript(self, subscript: Tensor | None, written: Tensor | None) -> Tensor | None:
        if subscript is None or subscript.dtype not in (torch.bool, torch.uint8):
            return subscript
        if written is None:
            return self._mask(subscript)
        if written.ndim == 0:
            return subscript  # To write one value at all its places selects no rows.
        forced = self._mask(subscript)
        return forced if int(forced.count_nonzero()) in written.shape else subscript

    def _mask(self, mask: Tensor) -> Tensor:
        # The graph has torchvision's suppression as one operator, without the selections in its loop over classes.
        if any(frame.f_code.co_name == "_batched_nms_vanilla" for frame, _ in traceback.walk_stack(None)):
            return mask
        forced = self._forcing.get(self._line_of(mask), self._otherwise)
        if forced is None or (forced == "none") != bool(mask.any()):
            return mask
        self.has_changed = True
        return (torch.arange(mask.numel(), device=mask.device) < (0 if forced == "none" else forced)).view(mask.shape)

    def _line_of(self, mask: Tensor) -> str:
        for known, values, line in self._seen:
            if known is mask and values.equal(mask):
                return line
        line = current_line()
        self._seen.append((mask, mask.clone(), line))
        return line
