"""Keeping PyTorch's checks of values, which ONNX lacks: an index within its table, and the model's own assertions.

An input that is itself an index gets a range, which the runtime checks before the engine runs. Any other check is
computed in the graph. Where it fails, the graph's first output is NaN, and the runtime raises on that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import onnx_ir as ir
import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_unbacked_symbols
from torch.fx.node import Argument

from pipeline.contract.components import FAILED_INTEGER, ComponentSpec
from pipeline.errors import StageError
from pipeline.export import torch_private
from pipeline.export.frames import line_in
from pipeline.export.intervals import REARRANGING, following, intervals_of, is_view, name_of, value_of, writes_in_place
from pipeline.export.lookups import Lookup, lookups_of
from pipeline.export.operators.edits import operand_of

IndexRanges = dict[str, tuple[int, int]]

_REARRANGING_IN_ONNX = frozenset({"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
#: By name, the functions of numbers that take no tensors, as Python's operators do.
_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    "sym_ite": torch.where,
    "sym_not": torch.logical_not,
    "sym_float": Tensor.float,
    "sym_max": lambda left, right: torch.where(left > right, left, right),
    "sym_min": lambda left, right: torch.where(left < right, left, right),
    "cast_symbool_to_symint_guardless": Tensor.long,
}
_OUTSIDE_ITS_TABLE = "an index must lie within its table"
_CHECK_WITH_TENSORS = "Compute the condition with tensors, and give it to torch._assert_async."


@dataclass
class InputChecks:
    """What a component's spec records of the checks."""

    index_ranges: IndexRanges = field(default_factory=dict)
    assertions: list[str] = field(default_factory=list)

    def narrow(self, name: str, least: int, greatest: int) -> None:
        known = self.index_ranges.get(name, (least, greatest))
        self.index_ranges[name] = max(known[0], least), min(known[1], greatest)


def with_blocks_inlined(program: ExportedProgram) -> ExportedProgram:
    """The program without the subgraphs of `autocast` and `no_grad`, if one of them has a check. It takes a trace."""
    for name, module in program.graph_module.named_modules():
        is_block = isinstance(module, fx.GraphModule) and name.rpartition(".")[2].startswith("submod")
        for node in module.graph.nodes if is_block else ():
            if lookups_of(node.target, node.args, value_of) or name_of(node) in ("_assert_async", "_assert_scalar"):
                program.example_inputs = None  # Or its guards would run as Python.
                return program.run_decompositions({})
    return program


def add_checks(program: ExportedProgram, spec: ComponentSpec) -> InputChecks:
    """Find a program's checks of values, and make its graph compute those that are no range of an input.

    Raises:
        StageError: It has such a check that cannot be computed, or no output that could show its failure.
    """
    names = dict(zip(program.graph_signature.user_inputs, (tensor.name for tensor in spec.inputs), strict=True))
    inputs = {node: names[node.name] for node in program.graph.find_nodes(op="placeholder") if node.name in names}
    checks = InputChecks()
    mutations = len(program.graph_signature.output_specs) - len(program.graph_signature.user_outputs)
    for module in program.graph_module.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        is_top = module is program.graph_module
        with torch_private.symbolic_mode(program):
            failures = _failures(module.graph, inputs if is_top else None, checks)
            if not failures:
                continue
            position, marked = _mark_output(module.graph, failures, spec.name, is_top, mutations if is_top else 0)
        if is_top:
            program.graph_signature.output_specs[position].arg = TensorArgument(marked.name)
        module.recompile()
    checks.assertions = list(dict.fromkeys(checks.assertions))
    return checks


def assert_no_check_is_lost(program: ExportedProgram, component: str) -> None:
    """Of the conditions that a trace leaves out, the tracer's own compare whole sizes. Any other is the model's check.

    Raises:
        StageError: The trace has left out such a check.
    """
    values = [node.meta.get("val") for node in program.graph.nodes]
    sizes = free_unbacked_symbols([value for value in values if isinstance(value, Tensor)])
    for condition in torch_private.assertions_left_out(program):
        symbols = free_unbacked_symbols(condition)
        compares_floats = not all((relation.lhs - relation.rhs).is_integer for relation in condition.atoms(sympy.Rel))
        if symbols and (compares_floats or any(symbol not in sizes for symbol in symbols)):
            raise StageError(
                f"{component} cannot be exported: a torch._check turns a number from a tensor into an integer or a "
                f"float, which a graph cannot check: {condition}.",
                _CHECK_WITH_TENSORS,
            )


def checks_of_graph(graph: ir.Graph) -> InputChecks:
    """The ranges of the indices that an ONNX graph takes. ONNX counts a negative index from the end."""

    def table_sizes(value: ir.Value) -> Iterator[int]:
        for node, position in value.uses():
            if node.op_type in _REARRANGING_IN_ONNX and position == 0:
                yield from table_sizes(node.outputs[0])
            elif node.op_type == "Gather" and position == 1 and (shape := _shape_of_table(node.inputs[0])):
                size = shape[node.attributes.get_int("axis", 0)]
                if isinstance(size, int):
                    yield size

    checks = InputChecks()
    for value in graph.inputs:
        for size in table_sizes(value) if value.dtype and value.dtype.is_integer() else ():
            checks.narrow(str(value.name), -size, size - 1)
    return checks


def _shape_of_table(table: ir.Value | None) -> ir.Shape | None:
    """A table may be a constant node, or be stored in another type."""
    producer = table.producer() if table else None
    if producer and producer.op_type in ("Cast", "DequantizeLinear", "Identity"):
        return _shape_of_table(producer.inputs[0])
    if producer and producer.op_type == "Constant" and "value" in producer.attributes:
        return ir.Shape(producer.attributes["value"].as_tensor().shape.numpy())
    return table.shape if table else None


def _failures(graph: fx.Graph, inputs: Mapping[fx.Node, str] | None, checks: InputChecks) -> list[fx.Node]:
    """Nodes that say whether a check failed. Without `inputs`, it is a branch, whose operands may hold anything."""
    copies = _copies_of_inputs(graph, inputs or {})
    from_values = following(graph, inputs or graph.find_nodes(op="placeholder"))
    intervals = intervals_of(graph)
    failures = []
    for node in list(graph.nodes):
        for lookup in lookups_of(node.target, node.args, value_of):
            if lookup.indices not in from_values:
                continue
            least, greatest = lookup.bounds(value_of(lookup.table))
            if lookup.indices in intervals and intervals[lookup.indices].lies_within(least, greatest):
                continue
            if lookup.indices in copies and isinstance(greatest, int) and lookup.ignored is None:
                checks.narrow(copies[lookup.indices], least, greatest)
            elif not has_free_unbacked_symbols(value_of(lookup.table)):
                failures.append(_checked_lookup(node, lookup))
                checks.assertions.append(_OUTSIDE_ITS_TABLE + _place(node))
        if name_of(node) == "_assert_async":
            failures.append(_computed(node, lambda holds: holds.reshape(()).bool().logical_not(), node.args[0]))
            checks.assertions.append(str(node.args[1] if len(node.args) > 1 else "an assertion") + _place(node))
        elif name_of(node) == "_assert_scalar" and (failure := _checked_scalar(node)):
            failures.append(failure)
            checks.assertions.append("a torch._check" + _place(node))
    return failures


def _copies_of_inputs(graph: fx.Graph, inputs: Mapping[fx.Node, str]) -> dict[fx.Node, str]:
    """The nodes that hold the values of an input of integers, each with that input's name."""
    copies = {node: name for node, name in inputs.items() if _holds_integers(node)}
    changed = set()
    for node in graph.nodes:
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if source in copies and name_of(node) in REARRANGING and _holds_integers(node):
            copies[node] = copies[source]
        if writes_in_place(node):
            changed.add(copies.get(_viewed(source, copies)))
    return {node: name for node, name in copies.items() if name not in changed}


def _viewed(node: Any, known: Mapping[fx.Node, str]) -> Any:
    """The nearest known node that a node is a view of, or else the first that is no view."""
    while node not in known and is_view(node):
        node = node.args[0]
    return node


def _checked_lookup(node: fx.Node, lookup: Lookup) -> fx.Node:
    """The operator reads at 0 in place of a bad index, since a GPU would read or write outside the table."""

    outside = _computed(node, lookup.outside, lookup.indices, lookup.table)
    safe = _computed(node, lambda indices, bad: indices.masked_fill(bad, 0), lookup.indices, outside)
    node.replace_input_with(lookup.indices, safe)
    return _computed(node, lambda bad: bad.to(torch.int32).sum() > 0, outside)


def _checked_scalar(assertion: fx.Node) -> fx.Node | None:
    """A condition on numbers that were read from tensors, computed on those tensors. `None` if it is about sizes.

    The tracer has learned that the condition holds, so a second trace would drop it if it stayed one on numbers.

    Raises:
        StageError: The condition has a function that cannot be computed on tensors.
    """
    operands: list[fx.Node] = []
    steps: list[fx.Node] = []

    def gather(node: fx.Node) -> None:
        if _computes_a_number(node):
            for operand in node.all_input_nodes:
                gather(operand)
            steps.append(node)
        elif node not in operands:
            operands.append(node)

    condition = assertion.args[0]
    if not isinstance(condition, fx.Node):
        return None
    gather(condition)
    sources = {node: _source_of_item(node) for node in operands}
    sizes = [value_of(node) for node, source in sources.items() if source is node]
    if len(sizes) == len(operands) or has_free_unbacked_symbols(sizes):
        return None

    def fails(*given: Any) -> Tensor:
        values = {}
        for node, value in zip(operands, given, strict=True):
            is_condition = isinstance(value, Tensor) and value.dtype == torch.bool
            values[node] = value.all() if is_condition else value.reshape(()) if isinstance(value, Tensor) else value
        for step in steps:
            arguments = fx.map_arg(step.args, values.__getitem__)
            function: Any = step.target
            if any(isinstance(argument, Tensor) for argument in arguments):
                function = _on_tensors(function, assertion)
            values[step] = function(*arguments)
        return values[condition].logical_not()

    return _computed(assertion, fails, *sources.values())


def _computes_a_number(node: fx.Node) -> bool:
    """Whether it does so from other numbers. An ATen operator reads one from a tensor."""
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    return is_number and node.op == "call_function" and not hasattr(node.target, "overloadpacket")


def _on_tensors(function: Callable[..., object], assertion: fx.Node) -> Callable[..., object]:
    if function.__module__ == "_operator":
        return function
    if function.__name__ not in _ON_TENSORS:
        raise StageError(
            f"a torch._check calls `{function.__name__}` on a number from a tensor, which a graph cannot check."
            f"{line_in(assertion.meta.get('stack_trace'))}",
            _CHECK_WITH_TENSORS,
        )
    return _ON_TENSORS[function.__name__]


def _source_of_item(node: fx.Node) -> fx.Node:
    """The tensor whose one value a node reads, or else the node itself."""
    if name_of(node) not in ("item", "_local_scalar_dense"):
        return node
    source = operand_of(node, 0)
    return operand_of(source, 0) if name_of(source) == "_is_all_true" else source


def _mark_output(
    graph: fx.Graph, failures: Sequence[fx.Node], component: str, is_top: bool, start: int
) -> tuple[int, fx.Node]:
    """Make the first output from `start` on that can show a failure do so. Returns its position and its new node."""
    output = graph.output_node()
    results: Any = output.args[0]
    dtypes = [getattr(value_of(result), "dtype", torch.bool) for result in results]
    positions = [position for position, dtype in enumerate(dtypes) if dtype.is_floating_point]
    if is_top:
        positions += [position for position, dtype in enumerate(dtypes) if dtype in (torch.int32, torch.int64)]
    positions = [position for position in positions if position >= start]
    if not positions:
        raise StageError(
            f"{component} cannot be exported: PyTorch checks an index or an assertion on its values, and it has no "
            f"output of numbers that could show a failure.{line_in(failures[0].meta.get('stack_trace'))}",
            "Return the scores too, or clamp the index at both ends.",
        )
    position = positions[0]
    mark = torch.nan if dtypes[position].is_floating_point else FAILED_INTEGER

    def marked(result: Tensor, *failed: Tensor) -> Tensor:
        return result.masked_fill(functools.reduce(torch.logical_or, failed), mark)

    node = _computed(output, marked, results[position], *failures)
    output.args = (type(results)([*results[:position], node, *results[position + 1 :]]),)
    return position, node


def _computed(before: fx.Node, function: Callable[..., Tensor], *operands: Argument) -> fx.Node:
    """Add the nodes that compute a function of other nodes and of constants."""
    nodes = list(dict.fromkeys(operand for operand in operands if isinstance(operand, fx.Node)))

    def of_nodes(*values: Argument) -> Tensor:
        return function(*fx.map_arg(operands, dict(zip(nodes, values, strict=True)).__getitem__))

    traced = make_fx(of_nodes)(*map(value_of, nodes)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), nodes, strict=True))
    with before.graph.inserting_before(before):
        result = cast(fx.Node, before.graph.graph_copy(traced, copies))
    origin = nodes[0] if before.op == "output" else before
    for copy in set(copies.values()) - set(nodes):
        copy.meta |= {key: origin.meta[key] for key in ("stack_trace", "nn_module_stack") if key in origin.meta}
    return result


def _holds_integers(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _place(node: fx.Node) -> str:
    """The submodule that a node comes from, if it is not the component itself."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    inner = paths[-1].partition(".")[2] if paths else ""
    return f" in {inner}" if inner else ""
