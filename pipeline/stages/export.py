"""`export`: a component is traced and proved, and becomes an ONNX graph with a side file that holds its weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pipeline import plugins
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span, folder_spans
from pipeline.contract.tensors import TensorSpec, axes_of, sizes_of
from pipeline.errors import StageError, VerificationError
from pipeline.export.summary import whole_samples_file
from pipeline.stages.capture import Captured, import_onnx, warm_up
from pipeline.stages.graph import Graph, digests_of, samples_in
from pipeline.steps import Done, Job, Step, Values, data_of, files_of
from pipeline.store.cache import Entry

if TYPE_CHECKING:
    from torch import nn

    from pipeline.export.layout import Layout
    from pipeline.store.samples import Sample

T = TypeVar("T")
EXPORT_TOOLS = ("torch", "onnx", "onnxscript", "onnx-ir", "transformers", "numpy")


@dataclass(frozen=True)
class _Pending:
    """Of a trace's layout, what can be read without importing torch."""

    slots: list[object]
    probes: list[object]
    lines: dict[str, list[str]]
    checks: dict[str, object]
    branches: dict[str, int]
    selections: dict[str, object]


@dataclass(frozen=True)
class Traced:
    """What a component's spec gains from its trace."""

    outputs: tuple[TensorSpec, ...]
    index_ranges: dict[str, tuple[int, int]]
    assertions: tuple[str, ...]

    def complete(self, spec: ComponentSpec) -> ComponentSpec:
        return dataclasses.replace(
            spec, outputs=self.outputs, index_ranges=self.index_ranges or None, assertions=self.assertions or None
        )


def export_steps(
    captured: Captured, spec: ComponentSpec, limits: Mapping[str, float], transforms: Sequence[str], trace: Step[Entry]
) -> tuple[list[Step[object]], Step[Graph]]:
    """The steps that lead from a component's trace to its graph, and the one that gives that."""
    parts = proof_steps(captured, spec, limits, trace)

    def prepare(values: Values) -> Job[Graph]:
        traced = values(trace)
        if transforms:
            action = functools.partial(_export_transformed, captured, spec, traced, transforms)
            return rewriting_job(captured, spec, traced, transforms, action)
        return _export_job(captured, spec, traced, functools.partial(write_graph, captured, spec, traced))

    return parts, Step("export", spec.name, prepare, parts)


def proof_steps(
    captured: Captured, spec: ComponentSpec, limits: Mapping[str, float], trace: Step[Entry], *, always: bool = False
) -> list[Step[object]]:
    """A component's traces, and the proof of the one in fp32. `always` is for a graph that `verify` compares with
    another reference than the model itself."""
    exact = trace
    if spec.precision in ("fp16", "bf16"):
        exact = trace_step(captured, spec.in_fp32(), trace.needs, "fp32 trace")
    return [*dict.fromkeys((trace, exact)), _proof_step(captured, spec, exact, limits, always)]


def rewriting_job(
    captured: Captured,
    spec: ComponentSpec,
    traced: Entry,
    transforms: Sequence[str],
    action: Callable[[Path], Traced],
) -> Job[Graph]:
    """For an `action` that changes the graph, and so runs the model's code to write its samples again."""
    job = _export_job(captured, spec, traced, action)
    files = [path for name in transforms for path in plugins.code_of(plugins.find("transform", name))]
    code = [[path.name, Span.of(path).sha256()] for path in files]
    inputs = {
        **(job.inputs or {}),
        "transforms": [transforms, code],
        "samples": digests_of(captured.samples),
        **_code(captured),
    }
    return dataclasses.replace(job, inputs=inputs, stale=captured.model.stale)


def _export_job(captured: Captured, spec: ComponentSpec, traced: Entry, action: Callable[[Path], Traced]) -> Job[Graph]:
    pending = data_of(traced, _Pending)

    def result(entry: Entry) -> Graph:
        files = files_of(entry)
        name = str(spec.samples)
        samples = {name: files.pop(name, captured.samples[name])}
        return Graph(data_of(entry, Traced).complete(spec), files, samples, pending.lines)

    # A change in the model's code that leaves the graph and its tensors as they were ends here.
    inputs = {
        "weights": spec.weights_digest,
        # A batch norm that was folded has left the graph, and only the slots tell of it.
        "graph": [traced.files[spec.onnx].sha256, pending.slots],
        "checks of its inputs": pending.checks,
    }
    reads = [*captured.model.reads, *files_of(traced).values()]
    return Job(action, result, inputs, reads=reads, demands=captured.demands(import_onnx))


def trace_step(
    captured: Captured, spec: ComponentSpec, needs: Sequence[Step[object]], name: str = "trace"
) -> Step[Entry]:
    """The graph names its weights, and holds none."""
    found = captured.summary.components[spec.name]
    inputs = {
        **_code(captured),
        "model structure": found.structure,
        "precision": spec.precision,
        "max_results": captured.model.source.config.max_results,
        "tensors": dataclasses.replace(spec, weights_digest=None, precision="", quantization=None).to_json(),
        "axis ranges": [[captured.summary.ranges[axis] for axis in axes_of(spec.inputs)], found.derived, found.shapes],
    }
    narrow_copy = 2 * found.parameters if spec.precision in ("fp16", "bf16") and _may_bake_weights(captured) else 0
    job = _on_model(captured, Job(functools.partial(_trace, captured, spec), lambda entry: entry, inputs))
    job = dataclasses.replace(job, demands=captured.demands(warm_up, memory=narrow_copy))
    return Step(name, spec.name, lambda _: job, needs, part_of="export", title=f"{name} {spec.name}")


def _proof_step(
    captured: Captured, spec: ComponentSpec, exact: Step[Entry], limits: Mapping[str, float], always: bool
) -> Step[None]:
    """Compare the fp32 graph with PyTorch where `verify` cannot: strictly, in every element, or at further sizes."""
    names = {whole_samples_file(spec.name), str(spec.samples)} & captured.samples.keys()
    is_blank = bool(captured.summary.components[spec.name].blank_outputs)

    def prepare(values: Values) -> Job[None] | Done[None]:
        traced = values(exact)
        pending = data_of(traced, _Pending)
        has_more_to_prove = pending.probes or pending.branches or any(pending.selections.values()) or is_blank
        if len(names) == 1 and not (always or has_more_to_prove):
            return Done(None, "verify makes the same comparisons")
        samples = [captured.samples[name].record.sha256 for name in sorted(names)]
        inputs = {"weights": spec.weights_digest, "graph": traced.files[spec.onnx].sha256, "samples": samples}
        settings = {"limits": limits, "formats": always}
        action = functools.partial(_prove, captured, spec, traced, limits, always)
        return _on_model(captured, Job(action, lambda _: None, {**_code(captured), **inputs, **settings}))

    return Step("prove", spec.name, prepare, [exact], part_of="export", title=f"prove {spec.name}")


def _code(captured: Captured) -> dict[str, object]:
    inputs = captured.model.inputs
    return {label: value for label, value in inputs.items() if _may_bake_weights(captured) or "weights" not in label}


def _may_bake_weights(captured: Captured) -> bool:
    """A built-in recipe gives one graph for any weights. Other code may make a constant of any of them."""
    source = captured.model.source
    return source.has_code or not plugins.is_built_in(plugins.find("recipe", source.recipe))


def _on_model(captured: Captured, job: Job[T]) -> Job[T]:
    """A job that runs the model's code. If that is the user's, a dry run needs it too, to tell what has changed."""
    model = captured.model
    in_dry_run = model.source.has_code and not model.assumed_unchanged
    demands = captured.demands(import_onnx)
    return dataclasses.replace(job, reads=model.reads, demands=demands, stale=model.stale, in_dry_run=in_dry_run)


def _trace(captured: Captured, spec: ComponentSpec, folder: Path) -> Layout:
    from pipeline.backends import arrays
    from pipeline.export import precision, probes, trace
    from pipeline.export.guards import Domain
    from pipeline.verify.selections import assert_results_fit

    found = captured.summary.components[spec.name]
    samples = samples_in(captured.samples, spec.samples)
    ranges = {axis: captured.summary.ranges[axis] for axis in axes_of(spec.inputs)}
    domain = Domain(ranges, found.derived, [sizes_of(spec.inputs, sample.shapes) for sample in samples])
    example = {key: arrays.to_tensor(value) for key, value in samples[trace.generic_example(domain)].inputs.items()}
    if spec.token_axes:
        example = trace.with_two_tokens(example)
    module = _as_captured(captured, spec)
    with precision.narrowed(module, spec, hollow=not _may_bake_weights(captured)):
        given = captured.model.load().parts[spec.name].graph
        if given:
            graph, layout = trace.untraced(module, spec, given(spec))
        else:
            graph, layout = trace.trace(module, spec, example, domain, captured.model.source.config.max_results)
    assert_results_fit(spec.name, layout.outputs, samples)
    (folder / spec.onnx).write_bytes(graph.SerializeToString(deterministic=True))
    return dataclasses.replace(layout, probes=probes.unsampled(layout.probes, domain.observed))


def _prove(
    captured: Captured, spec: ComponentSpec, traced: Entry, limits: Mapping[str, float], always: bool, folder: Path
) -> None:
    from pipeline.backends.graphs import read_graph
    from pipeline.export import probes
    from pipeline.export.axes import around
    from pipeline.export.layout import Layout
    from pipeline.export.ranking.components import ranked
    from pipeline.export.sampling import with_rounding_error
    from pipeline.verify.branches import verify_branches
    from pipeline.verify.divergence import locate_fault
    from pipeline.verify.proof import run_with_model_weights
    from pipeline.verify.raised_biases import verify_with_raised_bias
    from pipeline.verify.replay import fault_in, gate_of, verify_component
    from pipeline.verify.selections import verify_selections

    layout = data_of(traced, Layout)
    module = _as_captured(captured, spec)
    summary = captured.summary
    spec = dataclasses.replace(spec.in_fp32(), outputs=layout.outputs)
    run = run_with_model_weights(spec, read_graph(spec.onnx, Span.of(traced.folder / spec.onnx)), module, layout.slots)
    has_whole = whole_samples_file(spec.name) in captured.samples
    samples = samples_in(captured.samples, whole_samples_file(spec.name) if has_whole else spec.samples)
    gate = gate_of(spec, samples, limits)
    has_errors = any(sample.own_errors for sample in samples)
    with_error = None if has_errors else functools.partial(with_rounding_error, spec, module, gate.floors)

    @functools.cache
    def with_errors() -> Sequence[Sample]:
        """PyTorch's own error takes two more calls for each sample, and matters only beyond the least limits."""
        return list(map(with_error, samples)) if with_error else samples

    usual = {axis: summary.ranges[axis].opt for axis in summary.sampled_axes}
    for probe in layout.probes:
        others = around(summary.ranges, {axis: size for axis, size in probe.sizes.items() if axis in usual}, usual)
        sample = probes.sample_at(captured.model.load(), spec, probe.sizes, others, summary.batch_size, samples[0])
        if sample is None or not fault_in(spec, run, sample, gate):
            continue
        gate = gate_of(spec, with_errors(), limits)
        if fault := fault_in(spec, run, ranked(spec, module, [sample])[0], gate):
            raise probes.refusal(spec, probe, fault)
    try:
        if has_whole or always:
            ranges = {axis: summary.ranges[axis] for axis in axes_of(spec.inputs)}
            verify_component(spec, run, samples, ranges, limits, with_error)
    except VerificationError as error:
        _write(module, spec, traced, folder)
        place = locate_fault(module, spec, folder_spans(folder), with_errors(), limits)
        raise VerificationError(f"{error.cause}\n  {place}", error.remedy) from error
    if layout.selections.lines or layout.selections.branches:
        verify_selections(spec, traced.folder / spec.onnx, module, layout, with_errors(), limits)
    elif summary.components[spec.name].blank_outputs:
        blank = summary.components[spec.name].blank_outputs
        verify_with_raised_bias(spec, traced.folder / spec.onnx, module, layout.slots, samples[0], blank, limits)
    if layout.branches:
        verify_branches(spec, traced.folder / spec.onnx, module, layout, with_errors(), limits)


def write_graph(captured: Captured, spec: ComponentSpec, traced: Entry, folder: Path) -> Traced:
    """Write the traced graph into a folder, with its weights beside it."""
    from pipeline.export.fingerprint import fingerprint

    module = _as_captured(captured, spec)
    found = _write(module, spec, traced, folder)
    # Weights that are mapped from a file change when the file does, and we may not know of that file.
    unused = captured.model.load().parts[spec.name].unused
    if not captured.model.source.is_declared and fingerprint(module, unused).weights != spec.weights_digest:
        raise _changed(spec.name)
    return found


@contextlib.contextmanager
def graph_to_rewrite(
    captured: Captured, spec: ComponentSpec, traced: Entry, folder: Path
) -> Iterator[tuple[Path, Traced]]:
    """The path of the graph as it was traced, with its weights. They lie inside `folder` until the block ends."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        found = write_graph(captured, spec, traced, Path(scratch))
        yield Path(scratch, spec.onnx), found


def write_samples_again(
    captured: Captured, spec: ComponentSpec, transforms: Sequence[str], folder: Path
) -> list[Sample]:
    """Write the samples that a rewritten graph must match. The result is that of `rewrite_samples`."""
    from pipeline.export.sampling import rewrite_samples
    from pipeline.export.transforms import as_transformed, named

    module = captured.model.load().parts[spec.name].module
    with as_transformed(named(transforms), module, spec):
        return rewrite_samples(spec, module, samples_in(captured.samples, spec.samples), folder)


def _export_transformed(
    captured: Captured, spec: ComponentSpec, traced: Entry, transforms: Sequence[str], folder: Path
) -> Traced:
    import onnx_ir as ir

    from pipeline.export.transforms import named, write_transformed

    with graph_to_rewrite(captured, spec, traced, folder) as (source, found):
        spec = dataclasses.replace(spec, outputs=found.outputs)
        write_transformed(ir.load(source), named(transforms), spec, source, folder)
    write_samples_again(captured, spec, transforms, folder)
    return found


def _write(module: nn.Module, spec: ComponentSpec, traced: Entry, folder: Path) -> Traced:
    from pipeline.export import weights
    from pipeline.export.layout import Layout

    layout = data_of(traced, Layout)
    folder.mkdir(exist_ok=True)
    shutil.copyfile(traced.folder / spec.onnx, folder / spec.onnx)
    if layout.slots:
        weights.write_weights(folder / f"{spec.onnx}.data", module, layout.slots)
    return Traced(layout.outputs, layout.checks.index_ranges, tuple(layout.checks.assertions))


def _as_captured(captured: Captured, spec: ComponentSpec) -> nn.Module:
    """The loaded component. It must be the one that the step's key describes, or the cache would be poisoned."""
    if captured.model.fingerprints()[spec.name].weights != spec.weights_digest:
        raise _changed(spec.name)
    return captured.model.load().parts[spec.name].module


def _changed(name: str) -> StageError:
    return StageError(
        f"{name} is not what it was when its samples were recorded: its files changed during the build, or it "
        "loads differently each time.",
        "Run again with --force export. Draw random weights from torch's generator.",
    )
