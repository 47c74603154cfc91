"""Making a graph and PyTorch select no rows, or some, whatever their masks say."""

from __future__ import annotations

import collections
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx
import torch
from onnx import helper
from torch import Tensor

from pipeline.export import torch_private
from pipeline.export.frames import current_instruction, current_line

#: What a selection gives: `none`, a number of first rows wherever its mask selects none, or with `None` its own rows.
Forced = Literal["none"] | int | None
#: By line, that for each of the line's selections in turn. After the last, the first applies again.
Forcing = Mapping[str, Sequence[Forced]]


def force_graph(model: onnx.ModelProto, lines: Mapping[str, str], forcing: Forcing, before: Sequence[str] = ()) -> None:
    """Change what the selections of some lines give.

    Args:
        model: Is changed in place.
        lines: That of the layout's `selections`.
        forcing: What they give.
        before: The line of each selection in the graphs that run before this one.
    """
    turns = collections.Counter(before)
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if node.op_type == "Sigmoid":
            nodes += _exact_sigmoid(node)
            continue
        forced = None
        if node.name in lines:
            line = lines[node.name]
            forced = _in_turn(forcing.get(line, [None]), turns[line])
            turns[line] += 1
        nodes += [node] if forced is None else _forced(node, forced)
    graph = helper.make_graph(nodes, "forced", [], [])
    del model.graph.node[:]
    model.graph.node.extend(graph.node)


def _exact_sigmoid(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """ONNX Runtime 1.32's own is off by up to 1e-7 however small it is, and a forced row's score may be that small."""
    one, like, negated, power, total = (f"{node.output[0]}/{number}" for number in range(5))
    return [
        helper.make_node("Constant", [], [one], value_float=1.0),
        helper.make_node("CastLike", [one, node.input[0]], [like]),
        helper.make_node("Neg", node.input, [negated]),
        helper.make_node("Exp", [negated], [power]),
        helper.make_node("Add", [power, like], [total]),
        helper.make_node("Reciprocal", [total], node.output),
    ]


def _in_turn(choices: Sequence[Forced], turn: int) -> Forced:
    return choices[turn % len(choices)]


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


@dataclass(frozen=True)
class _Selection:
    mask: Tensor
    #: The mask's values at the time.
    values: Tensor
    line: str
    #: Tells apart the selections that are written on one line.
    instruction: int
    #: How many selections its line had made before.
    turn: int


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
        self._seen: list[_Selection] = []

    @property
    def lines(self) -> list[str]:
        """That of each selection so far."""
        return [selection.line for selection in self._seen]

    def masks_of(self, line: str) -> frozenset[bytes]:
        """The values of the masks that a line has selected with."""
        masks = [selection.values for selection in self._seen if selection.line == line]
        return frozenset(mask.bool().cpu().numpy().tobytes() for mask in masks)

    def runs_of(self, line: str) -> int:
        """How often a line has run, as in a loop or in a function that is called twice."""
        instructions = [selection.instruction for selection in self._seen if selection.line == line]
        return instructions.count(instructions[0]) if instructions else 0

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
        selection = self._selection_of(mask)
        forced = _in_turn(self._forcing.get(selection.line, [self._otherwise]), selection.turn)
        if forced is None or (forced == "none") != bool(mask.any()):
            return mask
        self.has_changed = True
        return (torch.arange(mask.numel(), device=mask.device) < (0 if forced == "none" else forced)).view(mask.shape)

    def _selection_of(self, mask: Tensor) -> _Selection:
        for selection in self._seen:
            if selection.mask is mask and selection.values.equal(mask):
                return selection
        line = current_line()
        self._seen.append(_Selection(mask, mask.clone(), line, current_instruction(), self.lines.count(line)))
        return self._seen[-1]
