"""The graph of one bundle's steps: from the components of a model to a published bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.config.schema import BenchmarkConfig
from pipeline.contract.manifest import Manifest
from pipeline.contract.memory import BundleMemory
from pipeline.stages import (
    adopt,
    benchmark,
    build,
    bundle,
    check,
    export,
    fit,
    program,
    program_engines,
    publish,
    quality,
    quantize,
    stamp,
    stream,
    verify,
)
from pipeline.stages.capture import Captured
from pipeline.stages.graph import Graph
from pipeline.steps import Step, derived
from pipeline.store.digests import Digests
from pipeline.store.output import ENGINES, Output


@dataclass(frozen=True)
class Plan:
    """What is known before any graph is exported. The steps follow from it."""

    #: The request's `--steps`.
    wanted: tuple[str, ...]
    #: The model, if it is at hand.
    captured: Captured | None
    #: The `onnx/` folder, if this run does not export.
    adopted: stamp.Export | None
    #: `None` if this run only exports.
    backend: build.Backend | None
    #: The bundle, if this run works on engines that it does not build.
    published: Manifest | None
    #: The verification level that the bundle will have.
    level: str
    limits: Mapping[str, float]
    transforms: Sequence[str]
    benchmark: BenchmarkConfig
    #: What an engine depends on of the backend's section of the config.
    backend_settings: Mapping[str, object] = field(default_factory=dict)
    gpu_memory_mb: int | None = None


@dataclass(frozen=True)
class Steps:
    #: In the order in which they are reported.
    all: list[Step[object]]
    #: The manifest, once its bundle is in place.
    published: Step[Manifest | None]
    latencies: Step[benchmark.Latencies] | None


def steps_of(plan: Plan, output: Output, digests: Digests, scratch: Path) -> Steps:
    captured = plan.captured
    adopted = plan.adopted
    backend = plan.backend
    wanted = plan.wanted
    if adopted:
        metadata = adopted.metadata
        specs = [graph.spec for graph in adopted.graphs]
        model_files = adopted.model_files
    else:
        assert captured is not None
        metadata = stamp.draft(captured, plan.limits, plan.transforms)
        specs = captured.specs
        model_files = captured.model_files
    supported = build.support_step(specs, backend if "build" in wanted else None)

    parts: list[Step[object]] = []
    graphs: list[Step[Graph]] = []
    traces = {}
    calibration = None
    mixed_precision = None
    unfit = None
    if captured and not adopted:
        traces = {spec.name: export.trace_step(captured, spec, [supported]) for spec in specs}
        if formats := metadata.quantize:
            calibration = quantize.quantize_step(captured, {name: traces[name] for name in formats}, metadata, backend)
            mixed_precision = quantize.record_step(calibration)
            unfit = quantize.unfit_step(calibration)
    for index, spec in enumerate(specs):
        if adopted:
            earlier, graph = adopt.graph_steps(adopted, adopted.graphs[index], captured, [supported])
        elif calibration and spec.quantization:
            assert captured is not None
            earlier, graph = quantize.export_steps(
                captured, spec, plan.limits, plan.transforms, traces[spec.name], calibration, backend
            )
        else:
            assert captured is not None
            earlier, graph = export.export_steps(captured, spec, plan.limits, plan.transforms, traces[spec.name])
        parts += earlier
        graphs.append(graph)

    program_parts: list[Step[object]] = []
    if adopted:
        program_parts, traced_program = adopt.program_steps(adopted, graphs, captured)
    else:
        assert captured is not None
        traced_program = program.program_step(captured, graphs, metadata)

    engines = []
    comparisons = []
    built_program: Step[program_engines.Engines] = derived("program's engines", None, lambda _: None)
    compared_program: Step[verify.Comparison | None] = derived("program's comparison", None, lambda _: None)
    compared_stream: Step[verify.Comparison | None] = derived("stream's comparison", None, lambda _: None)
    if backend and plan.published:
        engines = [bundle.published_step(graph, metadata, output.folder / ENGINES, plan.published) for graph in graphs]
        built_program = bundle.published_program_step(traced_program, metadata, output.folder / ENGINES, plan.published)
    elif backend:
        engines = [build.build_step(graph, metadata, backend, plan.backend_settings) for graph in graphs]
        built_program = program_engines.build_step(traced_program, metadata, backend, plan.backend_settings)
    gpu_memory: Step[BundleMemory | None] = derived("GPU memory", None, lambda _: None)
    if backend:
        components = dict(zip(graphs, engines, strict=True))
        gpu_memory = fit.fit_step(components, traced_program, built_program, backend, metadata, plan.gpu_memory_mb)
    if backend and "verify" in wanted:
        comparisons = verify.verify_steps(graphs, engines, backend, captured, metadata, plan.limits, plan.level)
        compared_program = program_engines.verify_step(
            traced_program, built_program, components, backend, metadata, plan.limits, plan.level, comparisons[:-1]
        )
        if metadata.stream_state:
            compared_stream = stream.verify_step(
                traced_program,
                built_program,
                components,
                model_files,
                backend,
                metadata,
                plan.limits,
                plan.level,
                [*comparisons[:-1], compared_program],
            )

    # The graphs' quality goes into `onnx/`. Where engines run on a GPU, their own goes into the manifest.
    of_graphs = of_engines = None
    if captured and captured.model.evaluation_data:
        of_graphs = quality.quality_step(captured, graphs, metadata, plan.limits, unfit)
        if backend and comparisons and plan.level == "engine" and backend.target.gpus:
            of_engines = quality.quality_step(captured, graphs, metadata, plan.limits, unfit, backend, engines)

    # Nothing is copied into the output folder until every component has passed.
    passed = [*engines, *comparisons, built_program, gpu_memory, compared_program, compared_stream]
    passed += filter(None, [of_engines])
    exported = stamp.metadata_step(
        adopted, metadata, graphs, traced_program, model_files, scratch, passed, mixed_precision, of_graphs
    )
    stamped = [] if adopted else [publish.stamp_step(exported, output, digests)]
    manifest = derived("manifest", None, lambda _: plan.published)
    bundled = []
    if backend and ("build" in wanted or "verify" in wanted):
        manifest = bundle.manifest_step(
            exported,
            backend,
            engines,
            comparisons,
            built_program,
            compared_program,
            compared_stream,
            of_engines or of_graphs,
            gpu_memory,
        )
        bundled = [publish.bundle_step(exported, engines, built_program, manifest, output, digests, scratch)]
    checked = check.check_step([*stamped, *bundled], output, digests, silent=not bundled)
    published = publish.publish_step([*stamped, *bundled], checked, manifest, captured, output, digests)

    latencies = None
    if backend and "benchmark" in wanted:
        latencies = benchmark.benchmark_step(graphs, engines, backend, captured, metadata, plan.benchmark, published)
    steps: list[Step[object]] = [
        supported,
        *parts,
        *filter(None, [calibration, mixed_precision, unfit]),
        *graphs,
        *program_parts,
        traced_program,
        *stamped,
        *engines,
        built_program,
        gpu_memory,
        *comparisons,
        compared_program,
        compared_stream,
        *filter(None, (of_graphs, of_engines)),
        exported,
        manifest,
        *bundled,
    ]
    return Steps([*steps, checked, published, *filter(None, [latencies])], published, latencies)
