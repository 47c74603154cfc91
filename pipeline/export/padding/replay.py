"""A module that runs a traced graph on padded tensors. Its own trace has no size that a selection decides."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import Padding, TensorSpec, count_spec
from pipeline.errors import StageError
from pipeline.export import passes, torch_private
from pipeline.export.frames import line_in
from pipeline.export.intervals import intervals_of, name_of, value_of
from pipeline.export.lookups import lookups_of

# Importing a module enters its rules in the table.
from pipeline.export.padding import index_rules, joins, layout_rules, reduction_rules, row_rules, suppression  # noqa: F401
from pipeline.export.padding.calls import Call, Replay, require, rule_of, shape_of
from pipeline.export.padding.emptiness import threshold_of
from pipeline.export.padding.selections import counted_symbols, is_selection, symbols_in
from pipeline.export.padding.sizes import SYMBOLIC, NoRule, formula_of
from pipeline.export.padding.tensors import Padded, resized
from pipeline.torch_private import tree_leaves

_REMEDY = "Compute it before the selection, or on all rows with torch.where; or leave it out with `components`."
#: These check what the trace has settled, or repeat a check of `_assert_scalar`.
_IDLE = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")


class CannotPad(StageError):
    """An operation on selected rows for which no rule gives fixed shapes."""


def with_fewer_operators(program: ExportedProgram) -> ExportedProgram:
    """The program with no operation in place. One on selected rows that has no rule is written with others."""

    def on_selected_rows(decompose: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        is_selected = has_free_unbacked_symbols(
            [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, (Tensor, *SYMBOLIC))]
        )
        return decompose(*args, **kwargs) if is_selected else NotImplemented

    stock = torch.export.default_decompositions().materialize()
    table = {
        target: functools.partial(on_selected_rows, decompose)
        for target, decompose in stock.items()
        if rule_of(target) is None
    }
    program.example_inputs = None  # Or its guards would run as Python.
    return program.run_decompositions(table)


class PaddedReplay(nn.Module):
    """Takes a component's inputs in their order, and gives the tensors of `outputs`.

    Args:
        module: The component, which holds the weights.
        program: Its trace, from `with_fewer_operators`.
        spec: Has the outputs as the component gives them.
        max_results: What those whose size a selection decides are padded to. It is needed only for them.
        has_branches: Whether the trace took the side for "some" of a branch.

    Raises:
        CannotPad: An output has several such sizes. Calling it raises this too, for an operator with no rule.
    """

    def __init__(
        self, module: nn.Module, program: ExportedProgram, spec: ComponentSpec, max_results: int, has_branches: bool
    ) -> None:
        super().__init__()
        setattr(self, passes.ROOT, module)
        # In a closure, the tracer does not take the old graph for a part of the model.
        self._program = lambda: program
        self._name = spec.name
        self._has_branches = has_branches
        self._safe_indices = frozenset(_safe_indices(program.graph))
        self.outputs = _padded_outputs(program, spec, max_results)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        program = self._program()
        replay = Replay(self._safe_indices, self._has_branches)
        inputs = iter(tensors)
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, given in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if given.kind == InputKind.USER_INPUT:
                value = next(inputs)
            elif given.kind == InputKind.CONSTANT_TENSOR:
                value = program.constants[str(given.target)]
            else:
                value = operator.attrgetter(str(given.target))(self)
            replay.values[node] = _settled(value, value_of(node), replay)
        with fx_traceback.preserve_node_meta():
            for node in program.graph.nodes:
                if node.op == "get_attr":
                    replay.values[node] = getattr(program.graph_module, str(node.target))
                elif node.op == "call_function":
                    with torch_private.as_part_of(node):
                        replay.values[node] = self._value(node, replay)
        return self._results(_results_of(program), replay)

    def _value(self, node: fx.Node, replay: Replay) -> object:
        try:
            return _settled(_computed(node, replay), value_of(node), replay)
        except NoRule as error:
            what = name_of(node) or getattr(node.target, "__name__", "an operation")
            raise CannotPad(
                f"{self._name} cannot be exported with fixed shapes: {what} reads across rows whose number depends on "
                f"values, and has no form for padded ones.{line_in(node.stack_trace)}",
                str(error) or _REMEDY,
            ) from None

    def _results(self, nodes: Sequence[fx.Node], replay: Replay) -> tuple[Tensor, ...]:
        results = []
        counts = {}
        for node, output in zip(nodes, self.outputs, strict=False):
            result = replay.padded(node)
            if output.padding is None:
                results.append(result.tensor)
                continue
            dim = output.padding.dimension
            rows = resized(result.tensor, dim, int(output.shape[dim]))
            results.append(Padded(rows, result.counts).filled(0))
            counts[output.padding.count] = result.counts[dim].reshape(1)
        return (*results, *counts.values())


def _results_of(program: ExportedProgram) -> list[fx.Node]:
    nodes: Any = program.graph.output_node().args[0]
    kinds = [output.kind for output in program.graph_signature.output_specs]
    return [node for node, kind in zip(nodes, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]


def counted_outputs(program: ExportedProgram) -> dict[int, list[int]]:
    """By its position, each output whose size a selection decides, with the dimensions of such a size."""
    counted = counted_symbols(program.graph)
    found = {}
    for position, node in enumerate(_results_of(program)):
        dims = [dim for dim, formula in enumerate(shape_of(node)) if formula.free_symbols & counted]
        if dims:
            found[position] = dims
    return found


def _padded_outputs(program: ExportedProgram, spec: ComponentSpec, max_results: int) -> tuple[TensorSpec, ...]:
    """The component's outputs, and then their counts. Outputs of one size share a count."""
    nodes = _results_of(program)
    outputs = list(spec.outputs)
    taken = {tensor.name for tensor in (*spec.inputs, *spec.outputs)}
    numbered = itertools.chain(["count"], (f"count_{number}" for number in itertools.count(1)))
    names = (name for name in numbered if name not in taken)
    counts: dict[sympy.Basic, str] = {}
    for position, dims in counted_outputs(program).items():
        output = outputs[position]
        if len(dims) > 1:
            raise CannotPad(
                f"{spec.name} cannot be exported with fixed shapes: {len(dims)} sizes of '{output.name}' depend on "
                f"values, and an output is padded along one.{line_in(nodes[position].stack_trace)}",
                "Flatten it.",
            )
        (dim,) = dims
        formula = shape_of(nodes[position])[dim]
        if formula not in counts:
            counts[formula] = next(names)
        shape = (*output.shape[:dim], max_results, *output.shape[dim + 1 :])
        outputs[position] = dataclasses.replace(output, shape=shape, padding=Padding(dim, counts[formula]))
    return (*outputs, *map(count_spec, counts.values()))


def _safe_indices(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    intervals = intervals_of(graph)
    safe = []
    for node in graph.nodes:
        for lookup in lookups_of(node.target, node.args, value_of):
            greatest = lookup.bounds(value_of(lookup.table))[1]
            if lookup.indices in intervals and intervals[lookup.indices].lies_within(0, greatest):
                safe.append((node, lookup.indices))
    return safe


def _computed(node: fx.Node, replay: Replay) -> object:
    """A number that depends on a count has no value here. A rule works it out from its formula."""
    sizes = replay.sizes
    name = name_of(node)
    if replay.is_count(node) or name in _IDLE:
        return None
    if name == "_assert_scalar":
        _check(node.args[0], replay)
        return None
    if isinstance(value_of(node), SYMBOLIC) and any(map(replay.is_count, node.all_input_nodes)):
        return sizes.value(formula_of(value_of(node)))
    symbols = symbols_in([value_of(operand) for operand in node.all_input_nodes])
    is_padded = any(map(sizes.is_counted, symbols))
    reads_no_rows = node.target is operator.getitem or name.startswith("sym_")
    if is_selection(node) or (is_padded and not reads_no_rows):
        rule = rule_of(node.target)
        if rule is None:
            raise NoRule
        return rule(Call(node, replay))
    target: Any = node.target
    return target(*fx.map_arg(node.args, replay.values.get), **fx.map_arg(node.kwargs, replay.values.get))


def _check(asserted: Any, replay: Replay) -> None:
    """The graph computes each assertion on a count that may fail."""
    sizes = replay.sizes
    condition = formula_of(value_of(asserted))
    if not sizes.is_counted(condition):
        torch_private.assume(replay.values.get(asserted, asserted))
        return
    for part in sympy.And.make_args(condition):
        if _may_fail(part, replay):
            require(sizes.value(part), "an assertion on the number of selected rows")


def _may_fail(condition: sympy.Basic, replay: Replay) -> bool:
    threshold = threshold_of(condition)
    if replay.has_branches and threshold and threshold.asks_for_any and threshold.answer_for_many:
        return False
    if isinstance(condition, sympy.Le | sympy.Ge):
        # The tracer multiplies the largest int64 for rows whose number it has no limit for.
        if condition.gts.is_Integer and condition.gts > torch.iinfo(torch.int64).max:
            return False
        with contextlib.suppress(NoRule):
            return not statically_known_true(replay.sizes.bound(condition.lts - condition.gts) <= 0)
    return True


def _settled(result: Any, traced: Any, replay: Replay) -> Any:
    """A node's result with each size at the bound of its formula. A new size gets its bound and its count here."""
    sizes = replay.sizes
    if isinstance(traced, list | tuple):
        return [_settled(part, traced_part, replay) for part, traced_part in zip(result, traced, strict=True)]
    if isinstance(traced, SYMBOLIC) and result is not None:
        sizes.add_number(formula_of(traced), result)
    if not isinstance(traced, Tensor):
        return result
    tensor, counts = (result.tensor, result.counts) if isinstance(result, Padded) else (result, {})
    for dim, formula in enumerate(map(formula_of, traced.shape)):
        if dim in counts and sizes.is_new(formula):
            sizes.add_count(formula, counts[dim], tensor.shape[dim])
        elif dim in counts and counts[dim] is not sizes.value(formula):
            # The tracer has learned from an assertion, or from an operation, that this size is another one.
            require(counts[dim] == sizes.value(formula), "a selection must have as many rows as the code expects")
        elif not sizes.is_counted(formula):
            sizes.add_number(formula, tensor.shape[dim])
        if dim in counts or sizes.is_counted(formula):
            tensor = resized(tensor, dim, sizes.bound(formula))
    return tensor
