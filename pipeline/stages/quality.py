"""`quality`: the whole model, with its graphs or its engines, on the examples that calibration never saw."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.protocol import Backend
from pipeline.contract.metadata import Metadata
from pipeline.stages.capture import Captured, import_onnx
from pipeline.stages.graph import Built, Graph
from pipeline.stages.verify import Candidate, in_turn
from pipeline.steps import Job, Step, Values, data_of

#: As the manifest holds it.
Quality = Mapping[str, Any]


def quality_step(
    captured: Captured,
    graphs: Sequence[Step[Graph]],
    metadata: Metadata,
    limits: Mapping[str, float],
    unfit: Step[Mapping[str, int]] | None,
    backend: Backend | None = None,
    engines: Sequence[Step[Built]] = (),
) -> Step[Quality]:
    """Without a `backend`, the graphs run as the backend `onnxruntime` would run them.

    `unfit` is from a step that has run the calibration part already: by cause, the examples that it skipped.
    """
    evaluation_data = captured.model.evaluation_data
    assert evaluation_data is not None

    def prepare(values: Values) -> Job[Quality]:
        executed: Sequence[Step[Built | Graph]] = engines or graphs
        candidates = [
            Candidate(values(graph), values(engine).files, backend or OnnxRuntimeBackend())
            for graph, engine in zip(graphs, executed, strict=True)
        ]
        skipped = values(unfit) if unfit else None
        inputs = {
            **captured.model.inputs,
            **evaluation_data.inputs,
            "examples": captured.data_digest,
            "components": [candidate.inputs for candidate in candidates],
            "axis ranges": captured.summary.ranges,
            "device": captured.model.gpu,
            "limits": limits,
        }
        memory = sum(candidate.graph.size for candidate in candidates)
        gpu = candidates[0].gpu or captured.model.gpu
        return Job(
            functools.partial(_quality, captured, candidates, metadata.updated(verify=limits), skipped),
            lambda entry: data_of(entry, dict[str, Any]),
            inputs,
            reads=[*captured.model.reads, *(file for candidate in candidates for file in candidate.files.values())],
            demands=captured.demands(import_onnx, memory=max(memory, captured.summary.size // 2), gpu=gpu),
            stale=captured.model.stale_with_data,
        )

    name = "engine quality" if backend else "quality"
    return Step(name, None, prepare, [*graphs, *engines, *filter(None, [unfit])])


def _quality(
    captured: Captured,
    candidates: Sequence[Candidate],
    metadata: Metadata,
    unfit: Mapping[str, int] | None,
    folder: Path,
) -> Quality:
    from pipeline.export.reference import on_device
    from pipeline.quality.evaluation import EvaluatedModel
    from pipeline.quality.gate import measure_quality

    subject = captured.model.load()
    evaluation_data = captured.model.evaluation_data
    assert evaluation_data is not None
    specs = {candidate.graph.spec.name: candidate.graph.spec for candidate in candidates}
    model = EvaluatedModel(subject, metadata, specs, captured.model.source.config.seed)
    runs = in_turn(candidates, metadata)
    data = captured.data()
    if unfit is not None:
        skipped = collections.Counter(data.skipped) + collections.Counter(unfit)
        data = dataclasses.replace(data, calibration=(), skipped=dict(skipped))
    work = functools.partial(measure_quality, model, runs, data, evaluation_data.settings, folder)
    return on_device(subject, captured.model.device, work) | {
        "measured_on": "engine" if candidates[0].gpu else "graph",
        "simulated": [] if candidates[0].gpu else _simulated(candidates),
    }


def _simulated(candidates: Sequence[Candidate]) -> list[str]:
    """What a CPU does in place of what a GPU will."""
    specs = [candidate.graph.spec for candidate in candidates]
    formats = {spec.quantization: spec.rounds_activations for spec in specs if spec.quantization}
    return [
        *(
            f"{name}: {'weights and activations' if is_rounded else 'weights'} were rounded, and multiplied on a CPU"
            for name, is_rounded in sorted(formats.items())
        ),
        *(f"{name}: activations stayed in fp32" for name in sorted({spec.precision for spec in specs} - {"fp32"})),
    ]
