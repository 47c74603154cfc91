"""`export`: a component becomes an ONNX graph, which is traced, and a side file, which holds its weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import TensorSpec, axes_of, sizes_of
from pipeline.errors import StageError
from pipeline.stages.capture import Captured, import_onnx, warm_up
from pipeline.stages.graph import Graph, spans_of
from pipeline.steps import Job, Step, Values, data_of, files_of
from pipeline.store.cache import Entry

if TYPE_CHECKING:
    from pipeline.export.guards import Probe
    from pipeline.export.layout import Layout
    from pipeline.export.subject import Part
    from pipeline.store.samples import Sample

EXPORT_TOOLS = ("torch", "onnx", "onnxscript", "onnx-ir", "transformers", "numpy")


def trace_step(captured: Captured, spec: ComponentSpec, needs: Sequence[Step[Any]]) -> Step[Entry]:
    """The graph names its weights, and holds none."""
    model, found = captured.model, captured.summary.components[spec.name]
    inputs = {
        # A family's own code gives one graph for any weights. A user's may make a constant of them.
        **{label: value for label, value in model.inputs.items() if model.source.has_code or "weights" not in label},
        "model structure": found.structure,
        "precision": spec.precision,
        "tensors": dataclasses.replace(spec, weights_digest=None, precision="").to_json(),
        "axis ranges": [[captured.summary.ranges[axis] for axis in axes_of(spec.inputs)], found.derived, found.shapes],
    }
    narrow_copy = 2 * found.parameters if spec.precision in ("fp16", "bf16") else 0
    job = Job(
        functools.partial(_trace, captured, spec),
        lambda entry: entry,
        inputs,
        reads=model.reads,
        demands=captured.demands(warm_up, memory=narrow_copy),
        stale=model.stale,
        in_dry_run=model.source.has_code and not model.assumed_unchanged,
    )
    return Step("trace", spec.name, lambda _: job, needs, part_of="export", title=f"trace {spec.name}")


def export_step(
    captured: Captured, spec: ComponentSpec, trace: Step[Entry], limits: Mapping[str, float]
) -> Step[Graph]:
    """Keyed on the traced graph and its tensors, so a change in the code that leaves both alone ends here."""

    def result(entry: Entry) -> Graph:
        exported = dataclasses.replace(spec, outputs=data_of(entry, tuple[TensorSpec, ...]))
        return Graph(exported, files_of(entry), {str(spec.samples): captured.samples[str(spec.samples)]})

    def prepare(values: Values) -> Job[Graph]:
        traced = files_of(values(trace))
        return Job(
            functools.partial(_export, captured, spec, values(trace), limits),
            result,
            {"weights": spec.weights_digest, "graph": {spec.onnx: traced[spec.onnx].record.sha256}},
            reads=[*captured.model.reads, *traced.values()],
            demands=captured.demands(import_onnx),
        )

    return Step("export", spec.name, prepare, [trace])


def _trace(captured: Captured, spec: ComponentSpec, folder: Path) -> Layout:
    from pipeline.backends import arrays
    from pipeline.export import trace
    from pipeline.export.guards import Domain

    found, samples = captured.summary.components[spec.name], _samples(captured, spec.name)
    ranges = {axis: captured.summary.ranges[axis] for axis in axes_of(spec.inputs)}
    domain = Domain(ranges, found.derived, [sizes_of(spec.inputs, sample.shapes) for sample in samples])
    example = {key: arrays.to_tensor(value) for key, value in samples[trace.generic_example(domain)].inputs.items()}
    graph, layout = trace.trace(_part_as_captured(captured, spec.name).module, spec, example, domain)
    (folder / spec.onnx).write_bytes(graph.SerializeToString(deterministic=True))
    return layout


def _export(
    captured: Captured, spec: ComponentSpec, traced: Entry, limits: Mapping[str, float], folder: Path
) -> tuple[TensorSpec, ...]:
    from pipeline.export import probes, weights
    from pipeline.export.fingerprint import fingerprint
    from pipeline.export.layout import Layout

    found, layout = captured.summary.components[spec.name], data_of(traced, Layout)
    part = _part_as_captured(captured, spec.name)
    shutil.copyfile(traced.folder / spec.onnx, folder / spec.onnx)
    if layout.slots:
        weights.write_weights(folder / f"{spec.onnx}.data", part.module, layout.slots)
    # Weights that are mapped from a file change when the file does, and we may not know of that file.
    if not captured.model.source.is_declared and fingerprint(part.module, part.unused).weights != spec.weights_digest:
        raise _changed(spec.name)
    if pending := probes.unsampled(layout.probes, [sizes_of(spec.inputs, shapes) for shapes in found.shapes]):
        _probe(captured, spec, pending, limits, folder)
    return layout.outputs


def _probe(
    captured: Captured, spec: ComponentSpec, pending: list[Probe], limits: Mapping[str, float], folder: Path
) -> None:
    from pipeline.backends.onnxruntime import OnnxRuntimeBackend
    from pipeline.backends.protocol import LoadOptions
    from pipeline.contract.files import folder_spans
    from pipeline.export import probes
    from pipeline.verify.replay import fault_in, gate_of

    samples = _samples(captured, spec.name)
    gate = gate_of(spec, samples, limits)
    usual = {axis: captured.summary.ranges[axis].opt for axis in captured.summary.sampled_axes}
    engine = OnnxRuntimeBackend().load(spec, spec.onnx, folder_spans(folder), LoadOptions(literal=True))
    with contextlib.closing(engine):
        for probe in pending:
            sample = probes.sample_at(
                captured.model.load(), spec, probe.sizes, usual, captured.summary.batch_size, samples[0]
            )
            if sample and (fault := fault_in(spec, engine.run, sample, gate)):
                raise probes.refusal(spec, probe, fault)


def _samples(captured: Captured, name: str) -> list[Sample]:
    from pipeline.store.samples import read_samples

    return read_samples(spans_of(captured.samples)[str(captured.summary.components[name].spec.samples)])


def _part_as_captured(captured: Captured, name: str) -> Part:
    """The loaded component. It must be the one that the step's key describes, or the cache would be poisoned."""
    if captured.model.fingerprints()[name].weights != captured.summary.components[name].spec.weights_digest:
        raise _changed(name)
    return captured.model.load().parts[name]


def _changed(name: str) -> StageError:
    return StageError(
        f"{name} is not what it was when its samples were recorded: its files changed during the build, or it "
        "loads differently each time.\nRun again with --force export. Draw random weights from torch's generator."
    )
