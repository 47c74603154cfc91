"""`export`: a component becomes an ONNX graph, which is traced, and a side file, which holds its weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import TensorSpec, axes_of, sizes_of
from pipeline.errors import StageError
from pipeline.recipes import footprint
from pipeline.stages.capture import Captured, import_onnx, warm_up
from pipeline.stages.step import Graph, Step, files_of, spans_of
from pipeline.store import tools
from pipeline.store.cache import Entry

if TYPE_CHECKING:
    from pipeline.export.guards import Probe
    from pipeline.export.subject import Part
    from pipeline.store.samples import Sample

EXPORT_TOOLS = ("torch", "onnx", "onnxscript", "onnx-ir", "transformers", "numpy")


def export_step(captured: Captured, name: str, limits: Mapping[str, float]) -> Step:
    found, spec = captured.facts["components"][name], spec_of(captured, name)
    # The weights and the samples' values are no part of a trace.
    shaping = {
        "model code": captured.facts["code"],
        "what the model reads": captured.facts["read_in_calls"],
        "model structure": found["structure"],
        "precision": spec.precision,
        "tensors": dataclasses.replace(spec, weights_digest=None, precision="").to_json(),
        "axis ranges": [[captured.ranges[axis] for axis in axes_of(spec.inputs)], found["derived"], found["shapes"]],
        "tool versions": tools.versions(*EXPORT_TOOLS),
    }
    narrow_copy = 2 * found["parameters"] if spec.precision in ("fp16", "bf16") else 0
    trace = Step(
        "trace",
        name,
        shaping,
        functools.partial(_trace, captured, name),
        preloads=[captured.model.preload(), warm_up],
        memory=narrow_copy,
        model_memory=captured.memory,
    )
    return Step(
        "export",
        name,
        {"weights": spec.weights_digest, **shaping},
        functools.partial(_export, captured, name, limits),
        preloads=[captured.model.preload(), import_onnx],
        model_memory=captured.memory,
        first=trace,
        doubt=lambda facts: "limits changed" if facts["probed_with"] not in (None, limits) else None,
    )


def graph_of(captured: Captured, name: str, exported: Entry) -> Graph:
    spec = dataclasses.replace(
        spec_of(captured, name), outputs=tuple(map(TensorSpec.from_json, exported.facts["outputs"]))
    )
    return Graph(spec, files_of(exported), {str(spec.samples): captured.samples[str(spec.samples)]})


def spec_of(captured: Captured, name: str) -> ComponentSpec:
    return ComponentSpec.from_json(name, captured.facts["components"][name]["spec"])


def _trace(captured: Captured, name: str, folder: Path) -> dict[str, Any]:
    from pipeline.backends import arrays
    from pipeline.export import trace
    from pipeline.export.guards import Domain

    spec, samples = spec_of(captured, name), _samples(captured, name)
    ranges = {axis: captured.ranges[axis] for axis in axes_of(spec.inputs)}
    observed = [sizes_of(spec.inputs, sample.shapes) for sample in samples]
    domain = Domain(ranges, captured.facts["components"][name]["derived"], observed)
    example = {key: arrays.to_tensor(value) for key, value in samples[trace.generic_example(domain)].inputs.items()}
    traced = trace.trace(_part_as_captured(captured, name).module, spec, example, domain)
    (folder / spec.onnx).write_bytes(traced.model.SerializeToString(deterministic=True))
    probes = [dataclasses.asdict(probe) for probe in traced.probes]
    return {"outputs": [each.to_json() for each in traced.outputs], "slots": traced.slots, "probes": probes}


def _export(captured: Captured, name: str, limits: Mapping[str, float], folder: Path, traced: Entry) -> dict[str, Any]:
    from pipeline.export import probes, weights
    from pipeline.export.guards import Probe

    spec = spec_of(captured, name)
    shutil.copyfile(traced.folder / spec.onnx, folder / spec.onnx)
    if slots := [weights.Slot(*slot) for slot in traced.facts["slots"]]:
        weights.write_weights(folder / f"{spec.onnx}.data", captured.model.load().parts[name].module, slots)
    # Afterwards, because weights that are mapped from a file change when the file does.
    _part_as_captured(captured, name)
    observed = [sizes_of(spec.inputs, shapes) for shapes in captured.facts["components"][name]["shapes"]]
    if pending := probes.unsampled([Probe(**probe) for probe in traced.facts["probes"]], observed):
        _probe(captured, spec, pending, limits, folder)
    return {"outputs": traced.facts["outputs"], "probed_with": limits if pending else None}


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
    usual = {axis: captured.ranges[axis].opt for axis in captured.facts["sampled_axes"]}
    engine = OnnxRuntimeBackend().load(spec, spec.onnx, folder_spans(folder), LoadOptions(literal=True))
    with contextlib.closing(engine):
        for probe in pending:
            sample = probes.sample_at(
                captured.model.load(), spec, probe.sizes, usual, captured.facts["batch_size"], samples[0]
            )
            if sample and (fault := fault_in(spec, engine.run, sample, gate)):
                raise probes.refusal(spec, probe, fault)


def _samples(captured: Captured, name: str) -> list[Sample]:
    from pipeline.store.samples import read_samples

    return read_samples(spans_of(captured.samples)[str(spec_of(captured, name).samples)])


def _part_as_captured(captured: Captured, name: str) -> Part:
    """The loaded component. It must be the one that the step's key describes, or the cache would be poisoned."""
    from pipeline.export.fingerprint import fingerprint

    part, found = captured.model.load().parts[name], captured.facts["components"][name]
    now = fingerprint(part.module, part.unused)
    same_code = all(
        captured.facts["user_sources"].get(key, value) == value for key, value in footprint.user_sources().items()
    )
    if (now.structure, now.weights) != (found["structure"], found["spec"]["weights_digest"]) or not same_code:
        raise StageError(
            f"{name} is not what it was when its samples were recorded: its files changed during the build, or it "
            "loads differently each time.\nRun again with --force export. Draw random weights from torch's generator."
        )
    return part
