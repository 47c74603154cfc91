"""One component to an ONNX graph, through `torch.export`. The graph names its weights and holds none of them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
import torch
from torch import nn

from pipeline import cuda
from pipeline.backends import arrays, graphs
from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import TensorSpec, axes_of
from pipeline.errors import EnginesmithError, StageError, summary
from pipeline.export import (
    batch_norms,
    branches,
    caught_errors,
    finite,
    input_checks,
    passes,
    precision,
    purity,
    size_arithmetic,
    to_onnx,
    torch_private,
    weights,
)
from pipeline.export.conversions import with_dynamic_int
from pipeline.export.frames import blame
from pipeline.export.guards import Domain, OtherSide, check_guards, input_values
from pipeline.export.layout import Layout, Selections
from pipeline.export.padding import marks, replay
from pipeline.export.padding.emptiness import taking_sides
from pipeline.export.padding.needs import needs_padding
from pipeline.export.padding.selections import has_selections
from pipeline.export.padding.sides import branches_of
from pipeline.export.padding.tracing import export_with_selections
from pipeline.export.short_cuts import OtherSides
from pipeline.family.recording import Tensors

#: The operators of ONNX that stand for a selection which is not padded.
_SELECTING = ("NonZero", "NonMaxSuppression", "Unique")


class _Flat(nn.Module):
    """The component as a function from its input tensors to its output tensors."""

    def __init__(self, module: nn.Module, spec: ComponentSpec) -> None:
        super().__init__()
        setattr(self, passes.ROOT, module)
        self.spec = spec

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert self.spec.call is not None
        inputs = {spec.name: tensor for spec, tensor in zip(self.spec.inputs, tensors, strict=True)}
        module = getattr(self, passes.ROOT)
        wide = precision.wide_outputs(self.spec)
        outputs = precision.replay_narrow(module, self.spec.precision, self.spec.call["arguments"], inputs, wide)
        return tuple(outputs[spec.name] for spec in self.spec.outputs)


def trace(
    module: nn.Module,
    spec: ComponentSpec,
    example: Tensors,
    domain: Domain,
    max_results: int | None = None,
    earlier_branches: Sequence[str] = (),
) -> tuple[onnx.ModelProto, Layout]:
    """Export a component. Rows that it selects by their values are padded, where that is asked for or needs no key.

    Args:
        module: The component.
        spec: Its tensors.
        example: The inputs to trace with.
        domain: The sizes that it must accept.
        max_results: The config's.
        earlier_branches: If the module replays part of a trace, that one's `branches_of`.

    Raises:
        StageError: It cannot be exported.
    """
    with precision.narrowed(module, spec):
        flat = _Flat(module, spec)
        other_side = OtherSides(functools.partial(_export, flat, spec, domain), spec, example, domain).sizes_to_compare
        program = trace_over(flat, spec, example, domain, other_side)
        if not has_selections(program.graph_module):
            return _translated(program, module, spec, domain, other_side)
        asking = [*earlier_branches, *branches_of(program)]
        if max_results or needs_padding(program, spec, asking):
            return _padded(program, module, spec, example, domain, other_side, max_results, asking)
        # The table of operators has cheaper forms for many selections, and ONNX Runtime needs no fixed shapes.
        has_fixed_outputs = not replay.counted_outputs(program)
        graph, layout = _translated(program, module, spec, domain, other_side)
        if has_fixed_outputs and any(node.op_type in _SELECTING for node in graph.graph.node):
            with contextlib.suppress(StageError):
                unedited = trace_over(flat, spec, example, domain, other_side)
                return _padded(unedited, module, spec, example, domain, other_side, None, asking)
        return graph, layout


def _padded(
    program: torch.export.ExportedProgram,
    module: nn.Module,
    spec: ComponentSpec,
    example: Tensors,
    domain: Domain,
    other_side: OtherSide | None,
    max_results: int | None,
    asking: Sequence[str],
) -> tuple[onnx.ModelProto, Layout]:
    """As `_translated`, through a second trace that runs the first on padded rows."""
    with explained(spec), tracer_settings(), taking_sides(only_for_any=True) as taken:
        plain = replay.with_fewer_operators(program)
    probes = check_guards(spec.name, program, spec.inputs, domain, other_side)
    asking = [*asking, *(branch.line for branch in taken)]
    replayed = replay.PaddedReplay(module, plain, spec, max_results or 0, has_branches=bool(asking))
    spec = dataclasses.replace(spec, outputs=replayed.outputs)
    graph, layout = _translated(trace_over(replayed, spec, example, domain), module, spec, domain, None)
    selections = Selections(layout.selections.lines, asking)
    return graph, dataclasses.replace(layout, probes=[*probes, *layout.probes], selections=selections)


def _translated(
    program: torch.export.ExportedProgram,
    module: nn.Module,
    spec: ComponentSpec,
    domain: Domain,
    other_side: OtherSide | None,
) -> tuple[onnx.ModelProto, Layout]:
    outputs = _outputs(program, spec)
    finite.assert_constants_are_numbers(program)
    with explained(spec), tracer_settings():
        checked = input_checks.with_blocks_inlined(program)
        checks = input_checks.add_checks(checked, spec)
        graph = to_onnx.translate(checked)
    # Decomposing operators can add guards.
    probes = check_guards(spec.name, program, spec.inputs, domain, other_side)
    probes += branches.probes_of_branches(program, spec.inputs, domain)
    with explained(spec):
        size_arithmetic.make_exact(spec, program, graph, domain)
        depths = branches.depths_of_branches(graph, program)
        selecting = marks.selecting_nodes(graph)
        lines = passes.tidy(graph, spec.inputs, outputs)
        folds = batch_norms.fold_batch_norms(graph, module)
    purity.assert_no_draws(spec.name, graph)
    slots = weights.externalize(graph, module, f"{spec.onnx}.data", folds)
    named_depths = {str(node.name): depth for node, depth in depths.items()}
    selections = Selections({str(node.name): line for node, line in selecting.items()})
    return passes.finish(spec.name, graph), Layout(outputs, slots, probes, lines, checks, named_depths, selections)


def trace_over(
    flat: nn.Module, spec: ComponentSpec, example: Tensors, domain: Domain, other_side: OtherSide | None = None
) -> torch.export.ExportedProgram:
    """A trace that holds over the domain, of a module that takes the inputs of `spec` in their order."""
    export = functools.partial(_export, flat, spec, domain, example)
    program = export()
    input_checks.assert_no_check_is_lost(program, spec.name)
    try:
        check_guards(spec.name, program, spec.inputs, domain, other_side)
    except StageError as refusal:
        if "int(" not in str(refusal):
            raise
        # Watching for `int` hides the line of a guard that it sets, so one that stays is reported from the first trace.
        if (retraced := with_dynamic_int(export)) is None:
            raise
        check_guards(spec.name, program := retraced, spec.inputs, domain, other_side)
    return program


def _export(flat: nn.Module, spec: ComponentSpec, domain: Domain, example: Tensors) -> torch.export.ExportedProgram:
    tensors = tuple(arrays.cast(example[tensor.name], tensor.dtype).clone() for tensor in spec.inputs)
    # AUTO lets the tracer assume what it likes. What it assumed is then read from its guards, and judged.
    dynamic = tuple(
        {
            index: torch.export.Dim.AUTO(min=domain.ranges[axis].min, max=domain.ranges[axis].max)
            for index, axis in enumerate(tensor.shape)
            if isinstance(axis, str)
        }
        for tensor in spec.inputs
    )

    def export() -> torch.export.ExportedProgram:
        with tracer_settings(), torch_private.every_line_of_the_model(), caught_errors.raised_again():
            return torch.export.export(flat, tensors, dynamic_shapes=(dynamic,), strict=False)

    with explained(spec):
        return export_with_selections(spec.name, export)


def untraced(module: nn.Module, spec: ComponentSpec, graph: ir.Model) -> tuple[onnx.ModelProto, Layout]:
    """A graph that a recipe gives, as `trace` would leave it."""
    slots = weights.externalize(graph, module, f"{spec.onnx}.data")
    proto = passes.finish(spec.name, graph)
    return proto, Layout(graphs.interface(proto)[1], slots, [], {}, input_checks.checks_of_graph(graph.graph))


def warm_up() -> None:
    """Export a tiny module. That imports and builds what the exporter needs, once for all processes forked later."""
    example = (torch.zeros(2, 2),)
    with tracer_settings():
        program = torch.export.export(nn.Softmax(1), example, dynamic_shapes=({1: torch.export.Dim.AUTO},))
        to_onnx.translate(program)


@contextlib.contextmanager
def tracer_settings() -> Iterator[None]:
    # Wherever the tracer sees a GPU it saves that one's random state, which starts CUDA and can fail.
    with torch.no_grad(), cuda.hidden(), to_onnx.substitutes(), torch_private.guards_at_every_size():
        yield


def _outputs(program: torch.export.ExportedProgram, spec: ComponentSpec) -> tuple[TensorSpec, ...]:
    """The recorded outputs. A size that the samples happened to share is dynamic if it depends on values."""
    nodes = program.graph.output_node().args[0][-len(spec.outputs) :]
    values = input_values(program)
    known = set().union(
        *(size.node.expr.free_symbols for value in values for size in value.shape if type(size) is not int)
    )

    for output, node in zip(spec.outputs, nodes, strict=True):
        if (rank := node.meta["val"].ndim) != len(output.shape):
            raise StageError(
                f"{spec.name} cannot be exported: '{output.name}' has {len(output.shape)} dimensions, but torch "
                f"{torch.__version__} traces it with {rank}.",
                "Upgrade torch, or leave that output out.",
            )

    def size_of(output: TensorSpec, index: int, traced: object) -> int | str:
        by_value = isinstance(traced, torch.SymInt) and not traced.node.expr.free_symbols <= known
        return f"{output.name}_dim{index}" if by_value else output.shape[index]

    return tuple(
        dataclasses.replace(output, shape=tuple(size_of(output, *item) for item in enumerate(node.meta["val"].shape)))
        for output, node in zip(spec.outputs, nodes, strict=True)
    )


@contextlib.contextmanager
def explained(spec: ComponentSpec) -> Iterator[None]:
    try:
        yield
    except (EnginesmithError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        fault, remedy = _explanation(spec, error, cause)
        raise StageError(f"{spec.name} cannot be exported: {fault}", remedy) from error


def _explanation(spec: ComponentSpec, error: BaseException, cause: BaseException) -> tuple[str, str]:
    leave_out = "or leave that part out with `components`."
    if operator := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(cause)):
        return f"ONNX has no operator for {operator[1]}.", f"Write it with other operations, {leave_out}"
    if "DataDependent" in type(cause).__name__ or "data-dependent" in str(cause):
        return (
            f"its Python code branches on, or reads, the values of a tensor.{blame(cause)}",
            f"Write that with torch.where or other tensor operations, {leave_out}",
        )
    if re.search(r"\bSym(Int|Float)\b", summary(cause)) and (axes := axes_of(spec.inputs)):
        return (
            f"it needs {' or '.join(axes)} as a Python number, which would be baked into the graph "
            f"({summary(cause)}).{blame(cause) or blame(error)}",
            "Compute with tensors in place of that number, or give the axis the same min and max.",
        )
    node = re.search(r"target=torch\.ops\.([\w.]+)", str(error.__cause__))
    place = f"\n  in {node[1]}" if node else blame(cause) or blame(error)
    return f"{summary(cause)}{place}", f"Rewrite that operation, {leave_out} pipeline.log has the whole traceback."


def generic_example(domain: Domain) -> int:
    """The index of the sample to trace with: one whose sizes are large, unequal, and at no end of their range."""

    def merit(index: int) -> tuple[int, ...]:
        sizes = domain.observed[index]
        inside = sum(domain.ranges[axis].min < size < domain.ranges[axis].max for axis, size in sizes.items())
        return all(size > 1 for size in sizes.values()), inside, len(set(sizes.values())), sum(sizes.values())

    return max(range(len(domain.observed)), key=merit)


def with_two_tokens(example: Tensors) -> dict[str, torch.Tensor]:
    """With zeros in place of each empty tensor, which cannot be traced. A picture may leave no room for a cache."""
    filled = dict(example)
    for name, tensor in example.items():
        if not tensor.numel():
            filled[name] = tensor.new_zeros([size or 2 for size in tensor.shape])
    return filled
