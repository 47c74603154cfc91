"""Whether the rows that a trace selects must be padded."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
from torch import fx
from torch.export import ExportedProgram

from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import ADD_MAX_RESULTS
from pipeline.errors import StageError
from pipeline.export import torch_private
from pipeline.export.frames import innermost_line, is_users_line
from pipeline.export.intervals import name_of, value_of
from pipeline.export.padding.calls import dims_of, shape_of
from pipeline.export.padding.joins import EITHER
from pipeline.export.padding.replay import counted_outputs
from pipeline.export.padding.selections import counted_symbols, is_selection, symbols_in
from pipeline.export.padding.terms import Table, Terms

_NEEDING_A_ROW = ("max", "amax", "argmax", "min", "amin", "argmin")


def needs_padding(program: ExportedProgram, spec: ComponentSpec, branches: Sequence[str]) -> bool:
    """Whether the code relies on a count, without `max_results`. Only a padded graph has its counts to compute with.

    Args:
        program: A trace that selects rows.
        spec: Its component.
        branches: The lines that ask whether anything was found.

    Raises:
        StageError: It does, and the size of an output depends on values.
    """
    outputs = [spec.outputs[position].name for position in counted_outputs(program)]
    joins = program.graph.find_nodes(op="call_function", target=EITHER)
    lines = [*branches, *(innermost_line(node.stack_trace) for node in joins)]
    lines += _assertions(program, of_libraries=bool(outputs))
    if outputs:
        lines += _needing_a_row(program.graph)
    if outputs and lines:
        raise StageError(
            f"{spec.name} cannot be exported: the size of '{outputs[0]}' depends on values, and its code branches on, "
            f"or checks, such a size.\n  {lines[0]}",
            ADD_MAX_RESULTS,
        )
    return bool(lines)


def _assertions(program: ExportedProgram, *, of_libraries: bool) -> list[str]:
    """The lines of the selections whose count must meet a condition. The rest of the trace takes that to hold."""
    # Masks that are computed alike have one size there, so that they need not be shown to be equal.
    sizes = Terms(program, Table(), ()).sizes
    counted = counted_symbols(program.graph)
    asserted = set()
    for condition in torch_private.assertions_of(program):
        if condition.xreplace(sizes).free_symbols and not _is_evident(condition):
            asserted |= condition.free_symbols
    lines = []
    for node in program.graph.nodes:
        own = symbols_in(value_of(node)) & counted
        # Where an assertion gives the count, the tracer has put that in its place.
        is_asserted = own & asserted or (is_selection(node) and not own)
        if is_asserted and (of_libraries or is_users_line(node.stack_trace)):
            lines.append(innermost_line(node.stack_trace))
    return lines


def _is_evident(condition: sympy.Basic) -> bool:
    """The tracer does not see that `min(k, n) <= n`, which `topk` asks."""
    return (
        isinstance(condition, sympy.Le)
        and type(condition.lhs).__name__ == "Min"
        and condition.rhs in condition.lhs.args
    )


def _needing_a_row(graph: fx.Graph) -> list[str]:
    """The lines on which PyTorch raises for no rows, where ONNX gives an infinity."""
    counted = counted_symbols(graph)
    lines = []
    for node in graph.nodes:
        if name_of(node) in _NEEDING_A_ROW and len(node.all_input_nodes) == 1:
            shape = shape_of(node.all_input_nodes[0])
            if any(counted & shape[dim].free_symbols for dim in dims_of(node)):
                lines.append(innermost_line(node.stack_trace))
    return lines
