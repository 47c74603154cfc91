"""`export`: a component becomes an ONNX graph, which is traced, and a side file, which holds its weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import TensorSpec, axes_of, sizes_of
from pipeline.errors import StageError
from pipeline.recipes import footprint
from pipeline.stages.capture import Captured, import_onnx, warm_up
from pipeline.stages.graph import Graph, spans_of
from pipeline.steps import Job, Step, data_of, files_of
from pipeline.store import tools
from pipeline.store.cache import Entry

if TYPE_CHECKING:
    from pipeline.export.guards import Probe
    from pipeline.export.layout import Layout
    from pipeline.export.subject import Part
    from pipeline.store.samples import Sample

EXPORT_TOOLS = ("torch", "onnx", "onnxscript", "onnx-ir", "transformers", "numpy")


@dataclass(frozen=True)
class Exported:
    outputs: tuple[TensorSpec, ...]
    #: The limits under which the graph was compared at further sizes; `None` if it needed no such comparison.
    probed_with: Mapping[str, float] | None


def export_step(captured: Captured, name: str, limits: Mapping[str, float], needs: Sequence[Step[Any]]) -> Step[Graph]:
    found = captured.summary.components[name]
    spec = found.spec
    # The weights and the samples' values are no part of a trace.
    shaping = {
        "model code": captured.footprint.code,
        "what the model reads": captured.footprint.read_in_calls,
        "model structure": found.structure,
        "precision": spec.precision,
        "tensors": dataclasses.replace(spec, weights_digest=None, precision="").to_json(),
        "axis ranges": [[captured.summary.ranges[axis] for axis in axes_of(spec.inputs)], found.derived, found.shapes],
        "tool versions": tools.versions(*EXPORT_TOOLS),
    }
    narrow_copy = 2 * found.parameters if spec.precision in ("fp16", "bf16") else 0
    trace = Job(
        functools.partial(_trace, captured, name),
        lambda entry: entry,
        shaping,
        demands=captured.demands(warm_up, memory=narrow_copy),
    )

    def result(entry: Entry) -> Graph:
        exported = dataclasses.replace(spec, outputs=data_of(entry, Exported).outputs)
        return Graph(exported, files_of(entry), {str(spec.samples): captured.samples[str(spec.samples)]})

    job = Job(
        functools.partial(_export, captured, name, limits),
        result,
        {"weights": spec.weights_digest, **shaping},
        demands=captured.demands(import_onnx),
        stale=lambda entry: None if data_of(entry, Exported).probed_with in (None, limits) else "limits changed",
        first=Step("trace", name, lambda _: trace, part_of="export"),
        first_reused="the traced graph is reused",
    )
    return Step("export", name, lambda _: job, needs)


def _trace(captured: Captured, name: str, folder: Path) -> Layout:
    from pipeline.backends import arrays
    from pipeline.export import trace
    from pipeline.export.guards import Domain

    found, samples = captured.summary.components[name], _samples(captured, name)
    ranges = {axis: captured.summary.ranges[axis] for axis in axes_of(found.spec.inputs)}
    domain = Domain(ranges, found.derived, [sizes_of(found.spec.inputs, sample.shapes) for sample in samples])
    example = {key: arrays.to_tensor(value) for key, value in samples[trace.generic_example(domain)].inputs.items()}
    graph, layout = trace.trace(_part_as_captured(captured, name).module, found.spec, example, domain)
    (folder / found.spec.onnx).write_bytes(graph.SerializeToString(deterministic=True))
    return layout


def _export(captured: Captured, name: str, limits: Mapping[str, float], folder: Path, traced: Entry) -> Exported:
    from pipeline.export import probes, weights
    from pipeline.export.layout import Layout

    found, layout = captured.summary.components[name], data_of(traced, Layout)
    spec = found.spec
    shutil.copyfile(traced.folder / spec.onnx, folder / spec.onnx)
    if layout.slots:
        weights.write_weights(folder / f"{spec.onnx}.data", captured.model.load().parts[name].module, layout.slots)
    # Afterwards, because weights that are mapped from a file change when the file does.
    _part_as_captured(captured, name)
    if pending := probes.unsampled(layout.probes, [sizes_of(spec.inputs, shapes) for shapes in found.shapes]):
        _probe(captured, spec, pending, limits, folder)
    return Exported(layout.outputs, limits if pending else None)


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
    from pipeline.export.fingerprint import fingerprint

    part, found = captured.model.load().parts[name], captured.summary.components[name]
    now = fingerprint(part.module, part.unused)
    same_code = all(
        captured.footprint.user_sources.get(key, value) == value for key, value in footprint.user_sources().items()
    )
    if (now.structure, now.weights) != (found.structure, found.spec.weights_digest) or not same_code:
        raise StageError(
            f"{name} is not what it was when its samples were recorded: its files changed during the build, or it "
            "loads differently each time.\nRun again with --force export. Draw random weights from torch's generator."
        )
    return part
