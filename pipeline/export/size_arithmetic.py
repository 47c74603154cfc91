"""Making a graph's arithmetic on sizes give what Python gives, at every size in the range.

Python divides toward minus infinity and computes in float64. ONNX divides toward zero, and TensorRT has no float64.
So each such result is worked out here for all sizes, and the graph gets an exact form of it. The graph's nodes are
then run at all those sizes, and what still differs is refused.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.backends.arrays import Array
from pipeline.backends.onnxruntime.session import open_session, run_session
from pipeline.backends.protocol import LoadOptions
from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import format_sizes
from pipeline.errors import StageError
from pipeline.export.frames import line_in
from pipeline.export.guards import Domain, Point, axes_of_symbols, function_of
from pipeline.export.operators.sizes import SPACED
from pipeline.export.size_forms import Forms
from pipeline.export.size_scales import scaled_size

#: The most entries of a table in the graph.
_MOST_ENTRIES = 1 << 20
#: A scale is computed at up to so many sizes at once, which take 0.5 GB for each float.
_MOST_SCALED = 1 << 26
#: How far a float may be off, relative to its size, where nothing rounds or compares it.
_TOLERANCE = 1e-6
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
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
#: On floats, these keep a relative error small.
_STABLE = (torch.sym_float, operator.mul, operator.truediv, operator.pow, operator.neg)
_ROUNDINGS = ("floor", "ceil", "round", "trunc", "frac", "sign", "remainder", "fmod", "floor_divide")


def make_exact(spec: ComponentSpec, program: ExportedProgram, model: ir.Model, domain: Domain) -> None:
    """Give each result of arithmetic on sizes an exact form.

    Args:
        spec: The component.
        program: Its trace.
        model: The trace's translation, which is changed.
        domain: The sizes that it must accept.

    Raises:
        StageError: The graph cannot give some result as Python does.
    """
    symbols = axes_of_symbols(program, spec.inputs)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        values = {node.meta["node"]: node.outputs[0] for node in graph if "node" in node.meta}
        if not values:
            continue
        traced = next(iter(values)).graph
        inputs = {value.name: value for value in graph.inputs}
        values |= {node: inputs[node.name] for node in traced.nodes if node.name in inputs}
        # Only the outermost graph has the component's inputs, which tell the size of each axis.
        places = {
            axis: (value, dim)
            for value, tensor in (zip(graph.inputs, spec.inputs, strict=True) if graph is model.graph else ())
            for dim, axis in enumerate(tensor.shape)
        }
        arithmetic = _Arithmetic(spec.name, domain, symbols, values, places, _reading_data(traced))
        for node in filter(_may_differ, traced.nodes):
            is_replaced = arithmetic.replace(node)
            arithmetic.check(node, is_replaced, model)


@dataclass(frozen=True)
class _Arithmetic:
    """That of one graph."""

    component: str
    domain: Domain
    symbols: Mapping[sympy.Symbol, str]
    #: The ONNX value of each traced node.
    values: dict[fx.Node, ir.Value]
    #: For each axis, an input and its dimension.
    places: Mapping[int | str, tuple[ir.Value, int]]
    reading_data: set[fx.Node]
    #: The values that were added to read the size of an axis.
    sizes: dict[ir.Value, str] = field(default_factory=dict)

    def replace(self, node: fx.Node) -> bool:
        """Put an exact form in a node's place, and return whether it needs and has one."""
        forms = Forms()
        old = self.values[node]
        exact = self._quotient(node, forms) or self._scaled(node, forms) or self._tabulated(node, forms)
        if exact is None:
            return False
        new = forms.op("Cast", exact, to=old.dtype)
        maker = old.producer()
        new.type = old.type
        assert maker is not None
        assert maker.graph is not None
        for index, added in enumerate(forms.nodes):
            added.metadata_props.update(maker.metadata_props)
            added.outputs[0].name = f"{old.name}/{index}"
        maker.graph.insert_after(maker, forms.nodes)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.values[node] = new
        return True

    def _quotient(self, node: fx.Node, forms: Forms) -> ir.Value | None:
        """The form of a rounded quotient of integers, which holds also for sizes that depend on data."""
        rounded: Any = node.args[0]
        is_rounded = node.target in (math.floor, math.ceil) and rounded.target is operator.truediv
        operands: Any = rounded.args if is_rounded else node.args
        if not (is_rounded or node.target is operator.floordiv) or any(map(_is_float, operands)):
            return None
        dividend, divisor = (self.values.get(operand, operand) for operand in operands)
        if node.target is math.ceil:
            return forms.op("Neg", forms.floor_divide(forms.op("Neg", dividend), divisor))
        return forms.floor_divide(dividend, divisor)

    def _scaled(self, node: fx.Node, forms: Forms) -> ir.Value | None:
        """The form of a scale that follows from several axes. For one axis, a staircase has fewer nodes."""
        axes = self._axes_of(node) or []
        ranges = [self.domain.ranges[axis].sizes for axis in axes]
        if len(axes) < 2 or math.prod(map(len, ranges)) > _MOST_SCALED:
            return None
        sizes = dict(zip(axes, np.ix_(*ranges), strict=True))
        grid = {symbol: sizes[axis] for symbol, axis in self.symbols.items() if axis in sizes}
        return scaled_size(node, self.values, grid, forms)

    def _tabulated(self, node: fx.Node, forms: Forms) -> ir.Value | None:
        """The form of a result of floats, from its value at each size."""
        floats = _floats_behind(node)
        axes = self._axes_of(node)
        is_stable = node.target is SPACED or all(step.target in _STABLE for step in floats)
        if not (floats or node.target is SPACED) or (is_stable and not self._is_decisive(node)) or not axes:
            return None
        ranges = [self.domain.ranges[axis].sizes for axis in axes]
        if math.prod(map(len, ranges)) > _MOST_ENTRIES:
            return None
        points = list(itertools.product(*ranges))
        stored = np.float32 if _is_float(node) else np.int64
        if node.target is SPACED:
            count: Any = node.args[0]
            if not self.places or sum(filter(None, self._evaluate(count, axes, points))) > _MOST_ENTRIES:
                return None
            rows = [np.array([] if row is None else row.tolist(), stored) for row in self._evaluate(node, axes, points)]
            return forms.row(rows, forms.place(self._sizes(axes, forms), ranges), self.values.get(count, count))
        results = self._evaluate(node, axes, points)
        key, *others = {operand for user in (node, *floats) for operand in user.all_input_nodes} - floats
        if not _is_float(node) and (not others or (len(axes) == 1 and self.places)):
            keys = ranges[0] if others else self._evaluate(key, axes, points)
            steps = np.array(sorted({pair for pair in zip(keys, results, strict=True) if None not in pair}), np.int64)
            if staircase := forms.staircase(self._sizes(axes, forms)[0] if others else self.values[key], *steps.T):
                return staircase
        if not self.places:
            return None
        table = np.array([result or 0 for result in results], stored)
        return forms.op("Gather", table, forms.place(self._sizes(axes, forms), ranges))

    def _sizes(self, axes: Sequence[str], forms: Forms) -> list[ir.Value]:
        sizes = [forms.op("Gather", forms.op("Shape", value), dim) for value, dim in map(self.places.__getitem__, axes)]
        self.sizes.update(zip(sizes, axes, strict=True))
        return sizes

    def check(self, node: fx.Node, is_replaced: bool, model: ir.Model) -> None:
        """Run the ONNX nodes of a result at all sizes at once, and compare with Python."""
        axes = self._axes_of(node)
        is_decisive = self._is_decisive(node)
        if node.target is SPACED:
            if is_decisive and axes and not is_replaced:
                raise self._refusal(node, "it rounds or compares evenly spaced floats, and at too many sizes to list")
            return
        if axes is None:
            if not (is_replaced or _is_float(node)) and any(
                not _is_float(operand) for user in _floats_behind(node) for operand in user.all_input_nodes
            ):
                raise self._refusal(node, "it rounds a float made from a size that depends on a tensor's values")
            return
        points = list(self.domain.product(axes))
        valid = [pair for pair in zip(points, self._evaluate(node, axes, points), strict=True) if pair[1] is not None]
        points = [point for point, _ in valid]
        expected = np.array([result for _, result in valid])
        feed = {
            value: [point[axes.index(axis)] for point in points] for value, axis in self.sizes.items() if axis in axes
        }
        feed |= {self.values[root]: self._evaluate(root, axes, points) for root in _roots(node)}
        actual = np.broadcast_to(_run(self.component, self.values[node], feed, model), expected.shape)
        if _is_float(node):
            is_right = np.isclose(actual, expected.astype(np.float32), 0 if is_decisive else _TOLERANCE, 0, True)
        else:
            is_right = actual == expected
        for index in np.flatnonzero(~is_right)[:1]:
            sizes = format_sizes(dict(zip(axes, points[index], strict=True)))
            raise self._refusal(node, f"at {sizes}, Python computes {expected[index]} and the graph {actual[index]}")
        is_listed = math.prod(len(self.domain.ranges[axis].sizes) for axis in axes) <= _MOST_ENTRIES
        if not (is_replaced or is_listed) and len(axes) > 1 and _may_differ_rarely(node):
            raise self._refusal(node, "it rounds a float made from several sizes, and at too many to compare them all")

    def _refusal(self, node: fx.Node, fault: str) -> StageError:
        return StageError(
            f"{self.component} cannot be exported: {fault}.{line_in(node.stack_trace)}",
            "Compute that with integers, as in `n * 3 // 10`, or narrow the range under `axes`.",
        )

    def _axes_of(self, node: fx.Node) -> list[str] | None:
        """The axes on which a result depends; `None` if it depends on data too."""
        roots = [root.meta["val"] for root in _roots(node)]
        used = {symbol for root in roots if isinstance(root, _SYMBOLIC) for symbol in root.node.expr.free_symbols}
        return sorted({self.symbols[symbol] for symbol in used}) if used <= self.symbols.keys() else None

    def _evaluate(self, node: object, axes: Sequence[str], points: Iterable[Point]) -> list[Any]:
        """What Python computes at each point; `None` where it fails, as the model then does."""
        function = self._function(node, axes)
        results = []
        for point in points:
            try:
                result = function(*point)
            except (ArithmeticError, ValueError, RuntimeError, TypeError):
                result = None
            results.append(None if isinstance(result, complex) else result)
        return results

    def _function(self, node: object, axes: Sequence[str]) -> Callable[..., Any]:
        if isinstance(node, list | tuple):
            parts = [self._function(item, axes) for item in node]
            return lambda *point: [part(*point) for part in parts]
        if isinstance(node, fx.Node) and _is_arithmetic(node):
            target: Any = node.target
            operands = self._function(node.args, axes)
            return lambda *point: target(*operands(*point))
        value = _traced(node)
        return function_of(value.node.expr, self.symbols, axes) if isinstance(value, _SYMBOLIC) else lambda *_: value

    def _is_decisive(self, node: fx.Node) -> bool:
        """Whether a result is rounded or compared before it meets any data, so that its last bit can decide."""
        pending = [node]
        seen = {node}
        for reached in pending:
            name = getattr(getattr(reached.target, "overloadpacket", None), "__name__", "")
            if not _is_float(reached) or name in _ROUNDINGS or reached.kwargs.get("rounding_mode"):
                return True
            if reached not in self.reading_data:
                users = [user for user in reached.users if isinstance(_traced(user), torch.Tensor) and user not in seen]
                pending += users
                seen.update(users)
        return False


def _traced(operand: object) -> Any:
    return operand.meta.get("val") if isinstance(operand, fx.Node) else operand


def _is_number(operand: object) -> bool:
    return isinstance(_traced(operand), (int, float, *_SYMBOLIC))


def _is_float(operand: object) -> bool:
    value = _traced(operand)
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | torch.SymFloat)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether a node computes from numbers alone. Any other number is a root: a tensor's size, or its value."""
    on_numbers = node.op == "call_function" and _is_number(node) and all(map(_is_number, node.all_input_nodes))
    return on_numbers or node.target is SPACED


def _may_differ(node: fx.Node) -> bool:
    if not (_is_arithmetic(node) and node.users):
        return False
    if node.target is SPACED:
        # Multiples of a power of two are exact in every form.
        start = node.args[1]
        step = node.args[3]
        return not (
            _is_float(node)
            and all(type(number) in (int, float) and _traced(number) * 16 % 1 == 0 for number in (start, step))
        )
    if _is_float(node):
        return node.target is not torch.sym_float and not all(map(_is_number, node.users))
    if any(map(_is_float, node.args)):
        return True
    if node.target is operator.floordiv:
        return not all(statically_known_true(_traced(argument) >= 0) for argument in node.args)
    return node.target not in _EXACT


def _may_differ_rarely(node: fx.Node) -> bool:
    """Whether it rounds floats of several integers, so that a spread of sizes can miss the few where fp32 errs."""
    floats = _floats_behind(node)
    integers = {operand for user in floats for operand in user.all_input_nodes} - floats
    is_one_quotient = [step.target for step in floats - {node}] == [operator.truediv]
    return not _is_float(node) and len(integers) > 1 and not is_one_quotient


def _roots(node: fx.Node) -> set[fx.Node]:
    return {root for operand in node.all_input_nodes for root in _roots(operand)} if _is_arithmetic(node) else {node}


def _floats_behind(node: fx.Node) -> set[fx.Node]:
    """The floats from which a result comes, back to the integers that they were made of."""
    floats = [operand for operand in node.all_input_nodes if _is_float(operand)] if _is_arithmetic(node) else []
    own = {node} if _is_float(node) or any(map(_is_float, node.args)) else set()
    return own.union(*map(_floats_behind, floats))


def _reading_data(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that depend on the values of an input or a weight."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if not _is_number(node) and (node.op == "placeholder" or found.intersection(node.all_input_nodes)):
            found.add(node)
    return found


def _run(component: str, result: ir.Value, feed: Mapping[ir.Value, Sequence[int]], model: ir.Model) -> Array:
    """Run the nodes between some integers and a result. They work on each element, so vectors serve for numbers."""
    nodes: dict[ir.Node, None] = {}

    def visit(value: ir.Value | None) -> None:
        if value is not None and value not in feed and (node := value.producer()) is not None and node not in nodes:
            for operand in node.inputs:
                visit(operand)
            nodes[node] = None

    visit(result)
    arrays = {str(value.name): np.array(sizes, np.int64) for value, sizes in feed.items()}
    inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [None]) for name in arrays]
    outputs = [onnx.helper.make_empty_tensor_value_info(str(result.name))]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node) for node in nodes], component, inputs, outputs)
    opsets = [onnx.helper.make_opsetid("", model.opset_imports[""])]
    part = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=opsets)
    session = open_session(component, part, {}, LoadOptions(literal=True))
    return run_session(component, session, [str(result.name)], arrays)[0]
