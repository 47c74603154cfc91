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
from torch import Tensor, fx
from torch.export import ExportedProgram

from pipeline.backends.arrays import Array
from pipeline.backends.onnxruntime.session import open_session, run_session
from pipeline.backends.protocol import LoadOptions
from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import format_sizes
from pipeline.errors import StageError
from pipeline.export.frames import line_in
from pipeline.export.guards import Domain, Point, axes_of_symbols, function_of
from pipeline.export.intervals import name_of, value_of
from pipeline.export.operators.sizes import SPACED
from pipeline.export.size_forms import Forms, Integers
from pipeline.export.size_grids import span_of
from pipeline.export.size_nodes import (
    SYMBOLIC,
    floats_behind,
    integers_behind,
    is_arithmetic,
    is_float,
    may_differ,
    may_differ_rarely,
    nodes_reading_data,
    roots_of,
)
from pipeline.export.size_scales import scaled_size

#: The most entries of a table in the graph.
_MOST_ENTRIES = 1 << 20
#: A scale is computed at up to so many sizes at once, which take 0.5 GB for each float.
_MOST_SCALED = 1 << 26
#: How far a float may be off, relative to its size, where nothing rounds or compares it.
_TOLERANCE = 1e-6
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
        arithmetic = _Arithmetic(spec.name, domain, symbols, values, places, nodes_reading_data(traced))
        for node in filter(may_differ, traced.nodes):
            is_exact = arithmetic.replace(node, model)
            arithmetic.check(node, is_exact, model)


@dataclass(frozen=True)
class _Listing:
    """A result for each value of the one integer from which it follows."""

    key: ir.Value
    keys: range
    results: Integers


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

    def replace(self, node: fx.Node, model: ir.Model) -> bool:
        """Put an exact form in a node's place if it needs and has one, and return whether it is known to be exact."""
        forms = Forms()
        old = self.values[node]
        exact = self._quotient(node, forms) or self._scaled(node, forms) or self._tabulated(node, forms)
        if exact is None:
            listing = self._listed(node)
            if listing is None:
                return False
            if np.array_equal(_run(self.component, old, {listing.key: listing.keys}, model), listing.results):
                return True
            staircase = forms.staircase(listing.key, np.array(listing.keys), listing.results)
            exact = staircase or forms.op("Gather", listing.results, forms.place([listing.key], [listing.keys]))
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
        if not (is_rounded or node.target is operator.floordiv) or any(map(is_float, operands)):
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
        floats = floats_behind(node)
        axes = self._axes_of(node)
        is_stable = node.target is SPACED or all(step.target in _STABLE for step in floats)
        if not (floats or node.target is SPACED) or (is_stable and not self._is_decisive(node)) or not axes:
            return None
        ranges = [self.domain.ranges[axis].sizes for axis in axes]
        if math.prod(map(len, ranges)) > _MOST_ENTRIES:
            return None
        points = list(itertools.product(*ranges))
        stored = np.float32 if is_float(node) else np.int64
        if node.target is SPACED:
            count: Any = node.args[0]
            if not self.places or sum(filter(None, self._evaluate(count, axes, points))) > _MOST_ENTRIES:
                return None
            rows = [np.array([] if row is None else row.tolist(), stored) for row in self._evaluate(node, axes, points)]
            return forms.row(rows, forms.place(self._sizes(axes, forms), ranges), self.values.get(count, count))
        results = self._evaluate(node, axes, points)
        key, *others = integers_behind(node)
        if not is_float(node) and (not others or (len(axes) == 1 and self.places)):
            keys = ranges[0] if others else self._evaluate(key, axes, points)
            steps = np.array(sorted({pair for pair in zip(keys, results, strict=True) if None not in pair}), np.int64)
            if staircase := forms.staircase(self._sizes(axes, forms)[0] if others else self.values[key], *steps.T):
                return staircase
        if not self.places:
            return None
        table = np.array([result or 0 for result in results], stored)
        return forms.op("Gather", table, forms.place(self._sizes(axes, forms), ranges))

    def _listed(self, node: fx.Node) -> _Listing | None:
        """For a result such as `int(min(height, width) * 0.9)`, of several axes that meet in one integer."""
        axes = self._axes_of(node) or []
        if len(axes) < 2 or node.target is SPACED or not may_differ_rarely(node):
            return None
        key, *others = integers_behind(node)
        size = value_of(key)
        if others or not isinstance(size, torch.SymInt):
            return None
        places = {symbol: axes.index(axis) for symbol, axis in self.symbols.items() if axis in axes}
        keys = span_of(size.node.expr, places, [self.domain.ranges[axis].sizes for axis in axes])
        if keys is None or len(keys) > _MOST_ENTRIES:
            return None
        results = _results_of(self._function(node, axes, key), zip(keys))
        return None if None in results else _Listing(self.values[key], keys, np.array(results, np.int64))

    def _sizes(self, axes: Sequence[str], forms: Forms) -> list[ir.Value]:
        sizes = [forms.op("Gather", forms.op("Shape", value), dim) for value, dim in map(self.places.__getitem__, axes)]
        self.sizes.update(zip(sizes, axes, strict=True))
        return sizes

    def check(self, node: fx.Node, is_exact: bool, model: ir.Model) -> None:
        """Run the ONNX nodes of a result at all sizes at once, and compare with Python."""
        axes = self._axes_of(node)
        is_decisive = self._is_decisive(node)
        if node.target is SPACED:
            if is_decisive and axes and not is_exact:
                raise self._refusal(node, "it rounds or compares evenly spaced floats, and at too many sizes to list")
            return
        if axes is None:
            if not (is_exact or is_float(node)) and any(
                not is_float(operand) for user in floats_behind(node) for operand in user.all_input_nodes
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
        feed |= {self.values[root]: self._evaluate(root, axes, points) for root in roots_of(node)}
        actual = np.broadcast_to(_run(self.component, self.values[node], feed, model), expected.shape)
        if is_float(node):
            is_right = np.isclose(actual, expected.astype(np.float32), 0 if is_decisive else _TOLERANCE, 0, True)
        else:
            is_right = actual == expected
        for index in np.flatnonzero(~is_right)[:1]:
            sizes = format_sizes(dict(zip(axes, points[index], strict=True)))
            raise self._refusal(node, f"at {sizes}, Python computes {expected[index]} and the graph {actual[index]}")
        is_listed = math.prod(len(self.domain.ranges[axis].sizes) for axis in axes) <= _MOST_ENTRIES
        if not (is_exact or is_listed) and len(axes) > 1 and may_differ_rarely(node):
            raise self._refusal(node, "it rounds a float made from several sizes, and at too many to compare them all")

    def _refusal(self, node: fx.Node, fault: str) -> StageError:
        return StageError(
            f"{self.component} cannot be exported: {fault}.{line_in(node.stack_trace)}",
            "Compute that with integers, as in `n * 3 // 10`, or narrow the range under `axes`.",
        )

    def _axes_of(self, node: fx.Node) -> list[str] | None:
        """The axes on which a result depends; `None` if it depends on data too."""
        roots = [root.meta["val"] for root in roots_of(node)]
        used = {symbol for root in roots if isinstance(root, SYMBOLIC) for symbol in root.node.expr.free_symbols}
        return sorted({self.symbols[symbol] for symbol in used}) if used <= self.symbols.keys() else None

    def _evaluate(self, node: object, axes: Sequence[str], points: Iterable[Point]) -> list[Any]:
        """What Python computes at each point; `None` where it fails, as the model then does."""
        return _results_of(self._function(node, axes), points)

    def _function(self, node: object, axes: Sequence[str], key: fx.Node | None = None) -> Callable[..., Any]:
        """A result as a function of the axes' sizes, or of `key` if it follows from that node alone."""
        if key is not None and node is key:
            return lambda value: value
        if isinstance(node, list | tuple):
            parts = [self._function(item, axes, key) for item in node]
            return lambda *point: [part(*point) for part in parts]
        if isinstance(node, fx.Node) and is_arithmetic(node):
            target: Any = node.target
            operands = self._function(node.args, axes, key)
            return lambda *point: target(*operands(*point))
        value = value_of(node)
        return function_of(value.node.expr, self.symbols, axes) if isinstance(value, SYMBOLIC) else lambda *_: value

    def _is_decisive(self, node: fx.Node) -> bool:
        """Whether a result is rounded or compared before it meets any data, so that its last bit can decide."""
        pending = [node]
        seen = {node}
        for reached in pending:
            if not is_float(reached) or name_of(reached) in _ROUNDINGS or reached.kwargs.get("rounding_mode"):
                return True
            if reached not in self.reading_data:
                users = [user for user in reached.users if isinstance(value_of(user), Tensor) and user not in seen]
                pending += users
                seen.update(users)
        return False


def _results_of(function: Callable[..., Any], points: Iterable[Point]) -> list[Any]:
    results = []
    for point in points:
        try:
            result = function(*point)
        except (ArithmeticError, ValueError, RuntimeError, TypeError):
            result = None
        results.append(None if isinstance(result, complex) else result)
    return results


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
