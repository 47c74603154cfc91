"""torchvision's `nms` and `batched_nms`, as a loop that keeps one box a turn. It needs memory for no pairs of boxes."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType

import numpy as np
import onnx_ir as ir
import sympy
import torch
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType
from torch import Tensor, fx

from pipeline.export.intervals import name_of, value_of
from pipeline.export.operators.table import rewrite, translation
from pipeline.export.padding.calls import Call, rule, shape_of
from pipeline.export.padding.sizes import SYMBOLIC, formula_of
from pipeline.export.padding.tensors import Padded

#: Up to this many boxes, torchvision on a CPU moves each class's boxes apart, which rounds them.
_MOST_MOVED = 1000
#: The state of a box that may yet be kept, and of one that cannot. A kept one has its rank, from 1.
_OPEN = 0
_DROPPED = -1


@torch.library.custom_op("enginesmith::batched_nms", mutates_args=())
def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    raise NotImplementedError("it is only ever traced")


@_batched_nms.register_fake
def _(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return idxs.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def as_one_operator(_: CodeType) -> CodeType:
    """The code for torchvision's `batched_nms` while it is traced. It runs with that module's `torch`."""

    def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        return torch.ops.enginesmith.batched_nms(boxes, scores, idxs, iou_threshold)

    return batched_nms.__code__


@rewrite(torch.ops.enginesmith.batched_nms.default)
def unpadded_batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Without `max_results`, it becomes ONNX's own suppression, on boxes that are moved apart by class."""
    boxes = boxes.float()
    greatest = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max()
    return torch.ops.torchvision.nms(boxes + (idxs * (greatest + 1))[:, None], scores.float(), iou_threshold)


@torch.library.custom_op("enginesmith::suppress", mutates_args=())
def _suppress(states: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor, turns: Tensor, limit: float) -> Tensor:
    raise NotImplementedError("it is only ever traced")


@_suppress.register_fake
def _(states: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor, turns: Tensor, limit: float) -> Tensor:
    return torch.empty_like(states)


@rule("nms", "batched_nms")
def nms(call: Call) -> Padded:
    """In fp32 whatever the precision, since the area of a box overflows in fp16."""
    given = call.operand()
    size = given.tensor.shape[0]
    boxes = given.filled(0).float()
    # torchvision takes NaN first. Minus infinity is left to the boxes that are settled.
    scores = call.operand("scores").tensor.float()
    scores = scores.masked_fill(scores.isnan(), torch.inf).clamp(min=torch.finfo(torch.float32).min)
    classes = torch.zeros(size, dtype=torch.float32)
    if call.name == "batched_nms":
        classes = call.operand("idxs").filled(0).float()
        is_moved = torch.full((), _MOST_MOVED) >= given.length(0)
        boxes = boxes + (classes * (boxes.max() + 1) * is_moved)[:, None]
    wanted = _most_used(call.node)
    turns = size if wanted is None else torch.sym_min(size, wanted)
    states = torch.where(torch.arange(size) < given.length(0), _OPEN, _DROPPED).int()
    most_turns = torch.full((), turns, dtype=torch.int64)
    states = torch.ops.enginesmith.suppress(states, boxes, scores, classes, most_turns, call.number("iou_threshold"))
    # TensorRT scatters no more values than there are places.
    by_rank = torch.zeros(size + 1, dtype=torch.int64).scatter(0, states.long().clamp(0, turns), torch.arange(size))
    kept = by_rank.index_select(0, torch.arange(turns) + 1)
    return Padded(kept, {0: (states > _OPEN).int().sum()})


def _most_used(node: fx.Node) -> int | None:
    """How many of the kept boxes the model looks at, if it only ever takes `keep[:n]`."""
    ends = []
    for user in node.users:
        if isinstance(value_of(user), SYMBOLIC) or name_of(user) == "_assert_tensor_metadata":
            continue
        if name_of(user) != "slice" or len(user.args) < 4:
            return None
        start, end = user.args[2:4]
        if start not in (None, 0) or type(end) is not int or end < 1:
            return None
        ends.append(end)
    symbol = shape_of(node)[0]
    if not (ends and symbol.is_Symbol):
        return None
    most = max(ends)
    for user in node.graph.nodes:
        if isinstance(value_of(user), SYMBOLIC):
            continue
        numbers = [value_of(operand) for operand in user.all_input_nodes if isinstance(value_of(operand), SYMBOLIC)]
        for formula in map(formula_of, numbers):
            if formula.xreplace({symbol: sympy.Integer(most)}) != formula.xreplace({symbol: sympy.Integer(2**40)}):
                return None
    return most


@translation(torch.ops.enginesmith.suppress.default)
def suppress(
    states: TensorType, boxes: TensorType, scores: TensorType, classes: TensorType, turns: TensorType, limit: float
) -> TensorType:
    """TensorRT-RTX has no NonMaxSuppression. A turn after the last box changes nothing."""
    corners = [op.Gather(boxes, op.Constant(value_int=column), axis=1) for column in range(4)]
    left, top, right, bottom = corners
    areas = op.Mul(op.Sub(right, left), op.Sub(bottom, top))
    places = op.Range(op.Constant(value_int=0), op.Size(scores), op.Constant(value_int=1))
    places = op.Cast(places, to=ir.DataType.INT32)
    # torchvision compares an overlap in fp32 with a limit in float64.
    rounded = np.float32(limit)
    if float(rounded) > limit:
        rounded = np.nextafter(rounded, np.float32(-np.inf))
    body = _turn(corners, areas, scores, classes, places, rounded)
    result = op.Loop(turns, op.Constant(value=ir.tensor(np.array(True))), states, body=body)
    # torch 2.13's exporter repeats the first two inputs before the variadic ones.
    result.producer().resize_inputs(3)
    result.producer().replace_input_with(2, states)
    return result


def _turn(
    corners: list[ir.Value], areas: ir.Value, scores: ir.Value, classes: ir.Value, places: ir.Value, limit: np.float32
) -> ir.Graph:
    """Keep the best open box, and drop the open ones of its class that overlap it."""
    nodes: list[ir.Node] = []

    def add(operator: str, *operands: ir.Value, **attributes: int | ir.TensorProtocol) -> ir.Value:
        # With the usual names, it would get the types of the outer graph's values.
        result = ir.Value(name=f"suppress/{len(nodes)}")
        nodes.append(ir.node(operator, operands, attributes, outputs=[result]))
        return result

    def constant(value: float, dtype: Callable[[float], np.generic]) -> ir.Value:
        return add("Constant", value=ir.tensor(np.array(dtype(value))))

    turn = ir.val("suppress/turn", ir.DataType.INT64, ir.Shape([]))
    goes_on = ir.val("suppress/goes_on", ir.DataType.BOOL, ir.Shape([]))
    states = ir.val("suppress/states", ir.DataType.INT32, ir.Shape([None]))
    is_open = add("Equal", states, constant(_OPEN, np.int32))
    open_scores = add("Where", is_open, scores, constant(-np.inf, np.float32))
    # Of equal scores the first wins, as in torchvision. TensorRT's ArgMax does not promise that.
    is_highest = add("Equal", open_scores, add("ReduceMax", open_scores))
    best = add("ReduceMin", add("Where", is_highest, places, constant(np.iinfo(np.int32).max, np.int32)))
    sides = []
    for low, high in (corners[0::2], corners[1::2]):
        side = add("Sub", add("Min", high, add("Gather", high, best)), add("Max", low, add("Gather", low, best)))
        sides.append(add("Relu", side))
    shared = add("Mul", *sides)
    overlaps = add("Div", shared, add("Sub", add("Add", add("Gather", areas, best), areas), shared))
    is_alike = add("Equal", classes, add("Gather", classes, best))
    is_dropped = add("And", is_alike, add("Greater", overlaps, constant(float(limit), np.float32)))
    rank = add("Add", add("Cast", turn, to=ir.DataType.INT32), constant(1, np.int32))
    others = add("Where", is_dropped, constant(_DROPPED, np.int32), states)
    next_states = add("Where", is_open, add("Where", add("Equal", places, best), rank, others), states)
    still_open = add("Cast", add("Equal", next_states, constant(_OPEN, np.int32)), to=ir.DataType.INT32)
    has_more = add("Greater", add("ReduceMax", still_open, keepdims=0), constant(0, np.int32))
    for result, carried in ((has_more, goes_on), (next_states, states)):
        result.type = carried.type
        result.shape = carried.shape
    return ir.Graph([turn, goes_on, states], [has_more, next_states], nodes=nodes, name="suppress")
