"""The graph of one bundle's steps: from the components of a model to a published bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.schema import BenchmarkConfig
from pipeline.contract.manifest import Manifest
from pipeline.stages import adopt, benchmark, build, bundle, check, export, publish, stamp, verify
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


@dataclass(frozen=True)
class Steps:
    #: In the order in which they are reported.
    all: list[Step[object]]
    #: The manifest, once its bundle is in place.
    published: Step[Manifest | None]
    latencies: Step[benchmark.Latencies] | None


def steps_of(plan: Plan, output: Output, digests: Digests, scratch: Path) -> Steps:
    captured, adopted, backend, wanted = plan.captured, plan.adopted, plan.backend, plan.wanted
    if adopted:
        metadata, specs = adopted.metadata, [graph.spec for graph in adopted.graphs]
    else:
        assert captured is not None
        metadata, specs = stamp.draft(captured, plan.limits, plan.transforms), captured.specs
    supported = build.support_step(specs, backend if "build" in wanted else None)

    parts: list[Step[object]] = []
    graphs: list[Step[Graph]] = []
    for index, spec in enumerate(specs):
        if adopted:
            earlier, graph = adopt.graph_steps(adopted, adopted.graphs[index], captured, [supported])
        else:
            assert captured is not None
            earlier, graph = export.export_steps(captured, spec, plan.limits, plan.transforms, [supported])
        parts += earlier
        graphs.append(graph)

    engines, comparisons = [], []
    if backend and plan.published:
        engines = [bundle.published_step(each, metadata, output.folder / ENGINES, plan.published) for each in graphs]
    elif backend:
        engines = [build.build_step(each, metadata, backend) for each in graphs]
    if backend and "verify" in wanted:
        comparisons = verify.verify_steps(graphs, engines, backend, captured, metadata, plan.limits, plan.level)

    # Nothing is copied into the output folder until every component has passed.
    model_files = captured.model_files if captured else {}
    exported = stamp.metadata_step(adopted, metadata, graphs, model_files, scratch, [*engines, *comparisons])
    stamped = [] if adopted else [publish.stamp_step(exported, output, digests)]
    manifest, bundled = derived("manifest", None, lambda _: plan.published), []
    if backend and ("build" in wanted or "verify" in wanted):
        manifest = bundle.manifest_step(exported, backend, engines, comparisons)
        bundled = [publish.bundle_step(exported, engines, manifest, output, digests, scratch)]
    checked = check.check_step([*stamped, *bundled], output, digests, silent=not bundled)
    published = publish.publish_step([*stamped, *bundled], checked, manifest, captured, output, digests)

    latencies = None
    if backend and "benchmark" in wanted:
        latencies = benchmark.benchmark_step(graphs, engines, backend, captured, metadata, plan.benchmark, published)
    steps: list[Step[object]] = [
        supported,
        *parts,
        *graphs,
        *stamped,
        *engines,
        *comparisons,
        exported,
        manifest,
        *bundled,
    ]
    return Steps([*steps, checked, published, *filter(None, [latencies])], published, latencies)
