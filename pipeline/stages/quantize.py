"""`quantize`: the formats of a model's layers are chosen on the user's data, and their weights rounded.

It takes each component's traced graph, and gives back a `Graph` with Q/DQ nodes and with the reference to compare it
with. No other stage imports this one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.backends.protocol import Backend
from pipeline.contract.components import ComponentSpec
from pipeline.contract.formats import Choices, choices_for
from pipeline.contract.metadata import Metadata
from pipeline.stages import export
from pipeline.stages.capture import Captured, import_onnx
from pipeline.stages.graph import Graph
from pipeline.steps import Job, Step, Values, data_of, derived, files_of
from pipeline.store.cache import Entry
from pipeline.store.output import Stored

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Calibration:
    #: By component, its quantized layers.
    files: Mapping[str, Stored]
    #: The layers that were kept in higher precision, and the search that found them.
    record: Mapping[str, Any]
    #: By cause, how many examples of the calibration part the bundle does not take.
    unfit: Mapping[str, int]


@dataclass(frozen=True)
class _Searched:
    record: dict[str, Any]
    unfit: dict[str, int]


def quantize_step(
    captured: Captured, traces: Mapping[str, Step[Entry]], metadata: Metadata, backend: Backend | None = None
) -> Step[Calibration]:
    """`traces` are those of the components to quantize. A run that only exports has no `backend`.

    It is kept for as long as the graphs, the weights and the examples stay the same, whatever code gave them. The
    steps that check its result are what runs again.
    """
    specs = {spec.name: spec for spec in captured.specs}
    evaluation_data = captured.model.evaluation_data
    assert evaluation_data is not None
    choices = _choices(captured, backend)

    def result(entry: Entry) -> Calibration:
        found = data_of(entry, _Searched)
        return Calibration({name: files_of(entry)[_file(name)] for name in traces}, found.record, found.unfit)

    def prepare(values: Values) -> Job[Calibration]:
        graphs = {name: files_of(values(trace))[specs[name].onnx] for name, trace in traces.items()}
        inputs = {
            **captured.model.inputs,
            **evaluation_data.inputs,
            "weights": captured.summary.weights_digest,
            "graph": {name: graph.record.sha256 for name, graph in graphs.items()},
            "examples": captured.data_digest,
            "formats": metadata.quantize,
            "formats of the backend": [choices.formats, choices.int4_blocks, choices.rounds_inputs],
            "axis ranges": captured.summary.ranges,
        }
        return Job(
            functools.partial(
                _quantize, captured, {name: graph.path for name, graph in graphs.items()}, metadata, choices
            ),
            result,
            inputs,
            reads=[*captured.model.reads, *graphs.values()],
            demands=captured.demands(import_onnx, memory=captured.summary.size // 2, gpu=captured.model.gpu),
        )

    return Step("quantize", None, prepare, list(traces.values()))


def export_steps(
    captured: Captured,
    spec: ComponentSpec,
    limits: Mapping[str, float],
    transforms: Sequence[str],
    trace: Step[Entry],
    calibration: Step[Calibration],
    backend: Backend | None,
) -> tuple[list[Step[object]], Step[Graph]]:
    """In place of `export.export_steps`, for a component with a format. Its graph comes with a reference."""
    parts = export.proof_steps(captured, spec, limits, trace, always=True)
    if _choices(captured, backend).rounds_inputs_in(spec.quantization):
        spec = dataclasses.replace(spec, rounds_inputs=True)

    def prepare(values: Values) -> Job[Graph]:
        traced = values(trace)
        layers = values(calibration).files[spec.name]
        action = functools.partial(_export, captured, spec, traced, transforms, layers.path, limits)
        job = export.rewriting_job(captured, spec, traced, transforms, action)
        inputs = {**(job.inputs or {}), "quantized layers": [spec.quantization, layers.record.sha256], "limits": limits}

        def result(entry: Entry) -> Graph:
            return dataclasses.replace(job.result(entry), reference=functools.partial(_simulated, layers.path))

        return dataclasses.replace(job, result=result, inputs=inputs, reads=[*job.reads, layers])

    return parts, Step("export", spec.name, prepare, [*parts, calibration])


def record_step(calibration: Step[Calibration]) -> Step[Mapping[str, Any]]:
    """What the search adds to the metadata's `mixed_precision`."""
    return derived("mixed precision", None, lambda values: values(calibration).record, [calibration])


def unfit_step(calibration: Step[Calibration]) -> Step[Mapping[str, int]]:
    """What the search found of its examples, so that `quality` need not run them again."""
    return derived("unfit examples", None, lambda values: values(calibration).unfit, [calibration])


def _choices(captured: Captured, backend: Backend | None) -> Choices:
    return choices_for(backend.target.backend if backend else captured.model.source.config.backend)


def _simulated(layers: Path, module: nn.Module) -> contextlib.AbstractContextManager[None]:
    from pipeline.quantize import component, rounding

    return component.simulated(module, rounding.load(layers))


def _export(
    captured: Captured,
    spec: ComponentSpec,
    traced: Entry,
    transforms: Sequence[str],
    layers_file: Path,
    limits: Mapping[str, float],
    folder: Path,
) -> export.Traced:
    """Any transforms get the quantized graph, and the proof is of the graph as they leave it."""
    import onnx_ir as ir

    from pipeline.export.layout import Layout
    from pipeline.export.transforms import named, write_transformed
    from pipeline.quantize import component, proof

    module = captured.model.load().parts[spec.name].module
    with export.graph_to_rewrite(captured, spec, traced, folder) as (source, found):
        spec = dataclasses.replace(spec, outputs=found.outputs)
        quantized = component.quantize_graph(ir.load(source), module, layers_file, data_of(traced, Layout).slots)
        write_transformed(quantized.graph, named(transforms), spec, source, folder)
    layers = quantized.layers
    nodes = quantized.nodes
    del quantized  # The samples and the proof need the graph's memory.
    with component.simulated(module, layers):
        unrounded = export.write_samples_again(captured, spec, transforms, folder)
        proof.prove(spec, folder, layers, nodes, unrounded, limits, module)
    return found


def _file(component: str) -> str:
    return f"{component}.quantized.safetensors"


def _quantize(
    captured: Captured, graphs: Mapping[str, Path], metadata: Metadata, choices: Choices, folder: Path
) -> _Searched:
    from pipeline.export.reference import on_device
    from pipeline.quality.evaluation import EvaluatedModel
    from pipeline.quantize.search import quantize

    subject = captured.model.load()
    evaluation_data = captured.model.evaluation_data
    assert evaluation_data is not None
    model = EvaluatedModel(
        subject, metadata, {spec.name: spec for spec in captured.specs}, captured.model.source.config.seed
    )
    files = {name: folder / _file(name) for name in graphs}
    work = functools.partial(quantize, model, graphs, captured.data(), evaluation_data.settings, files, choices, folder)
    record, unfit = on_device(subject, captured.model.device, work)
    return _Searched(record, dict(unfit))
