"""Which nodes of a trace compute with sizes, and which of those may give another result in ONNX than in Python."""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.export.intervals import value_of
from pipeline.export.operators.sizes import SPACED

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
#: On integers, these are the same in Python and ONNX.
_EXACT = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.neg,
    operator.mod,
    torch.sym_min,
    torch.sym_max,
    torch.sym_sum,
    *_COMPARISONS,
)


def is_number(operand: object) -> bool:
    return isinstance(value_of(operand), (int, float, *SYMBOLIC))


def is_float(operand: object) -> bool:
    value = value_of(operand)
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | torch.SymFloat)


def is_arithmetic(node: fx.Node) -> bool:
    """Whether a node computes from numbers alone. Any other number is a root: a tensor's size, or its value."""
    on_numbers = node.op == "call_function" and is_number(node) and all(map(is_number, node.all_input_nodes))
    return on_numbers or node.target is SPACED


def may_differ(node: fx.Node) -> bool:
    """Whether it is arithmetic on sizes that ONNX does in another way than Python."""
    if not (is_arithmetic(node) and node.users):
        return False
    if node.target is SPACED:
        # Multiples of a power of two are exact in every form.
        start = node.args[1]
        step = node.args[3]
        return not (
            is_float(node)
            and all(type(number) in (int, float) and value_of(number) * 16 % 1 == 0 for number in (start, step))
        )
    if is_float(node):
        return node.target is not torch.sym_float and not all(map(is_number, node.users))
    if any(map(is_float, node.args)):
        return True
    if node.target is operator.floordiv:
        return not all(statically_known_true(value_of(argument) >= 0) for argument in node.args)
    return node.target not in _EXACT


def may_differ_rarely(node: fx.Node) -> bool:
    """Whether it rounds floats, so that a spread of sizes can miss the few where fp32 errs."""
    floats = floats_behind(node)
    is_one_quotient = [step.target for step in floats - {node}] == [operator.truediv]
    return bool(floats) and not (is_float(node) or is_one_quotient)


def integers_behind(node: fx.Node) -> set[fx.Node]:
    """Those of which a result's floats were made."""
    floats = floats_behind(node)
    return {operand for user in (node, *floats) for operand in user.all_input_nodes} - floats


def roots_of(node: fx.Node) -> set[fx.Node]:
    """The sizes and the values of tensors from which a result is computed."""
    return {root for operand in node.all_input_nodes for root in roots_of(operand)} if is_arithmetic(node) else {node}


def floats_behind(node: fx.Node) -> set[fx.Node]:
    """The floats from which a result comes, back to the integers that they were made of."""
    floats = [operand for operand in node.all_input_nodes if is_float(operand)] if is_arithmetic(node) else []
    own = {node} if is_float(node) or any(map(is_float, node.args)) else set()
    return own.union(*map(floats_behind, floats))


def nodes_reading_data(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that depend on the values of an input or a weight."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if not is_number(node) and (node.op == "placeholder" or found.intersection(node.all_input_nodes)):
            found.add(node)
    return found
