"""`verify`: each component against its stored samples, and then the whole model against PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.protocol import Backend, Kernels, LoadOptions
from pipeline.backends.selection import fingerprint_of
from pipeline.contract.metadata import Metadata
from pipeline.errors import InputError
from pipeline.stages.capture import Captured, import_onnx
from pipeline.stages.graph import Built, Files, Graph, digests_of, samples_in, spans_of
from pipeline.stages.program import as_rewritten
from pipeline.steps import Demands, Done, Job, Step, Values, data_of
from pipeline.store import tools

if TYPE_CHECKING:
    from pipeline.runtime.component import LoadedComponent

#: Of the components above this many bytes, the whole model's comparison keeps one loaded at a time.
_LARGE = 1 << 30


@dataclass(frozen=True)
class Comparison:
    """One that passed."""

    #: `engine` if the bundle's own files were executed, and `graph` if their graphs stood in.
    level: str
    #: The limits and the errors, as the manifest holds them.
    record: Mapping[str, Any]


@dataclass(frozen=True)
class Candidate:
    """What is executed for a component: its engine's files, or where those cannot run here, its graph's."""

    graph: Graph
    engine: Files | None
    backend: Backend

    @property
    def files(self) -> Files:
        return self.engine or self.graph.files

    @property
    def inputs(self) -> dict[str, object]:
        executed = (
            {"engine": [digests_of(self.engine), fingerprint_of(self.backend)]} if self.engine else self.graph.inputs
        )
        return {
            **executed,
            "tensors": self.graph.spec.to_json(),
            "tool versions": tools.versions("onnxruntime", "numpy"),
        }

    @property
    def level(self) -> str:
        return "engine" if self.engine else "graph"

    @property
    def runs_in_onnxruntime(self) -> bool:
        return not self.engine or self.backend.target.backend == "onnxruntime"

    @property
    def gpu(self) -> str | None:
        return self.backend.target.gpus[0] if self.engine and self.backend.target.gpus else None

    def load(
        self, metadata: Metadata, *, literal: bool = False, unrounded: bool = False, kernels: Kernels = "default"
    ) -> LoadedComponent:
        from pipeline.runtime.component import LoadedComponent

        backend = self.backend if self.engine else OnnxRuntimeBackend()
        spec = self.graph.spec
        several = len(metadata.components) > 1
        # Host code is allowed, because the engine is of our own making.
        options = LoadOptions(
            literal=literal or not self.engine,
            unrounded=unrounded,
            takes_turns=several,
            allow_host_code=True,
            kernels=kernels,
        )
        engine = backend.load(spec, backend.file_name(spec), spans_of(self.files), options)
        cache_runner = backend.cache_runner(engine, options) if spec.token_axes else None
        return LoadedComponent(spec, metadata, engine, passes_nan=True, cache_runner=cache_runner)


def assert_graphs_run(why: str) -> None:
    """Where the engines cannot run, and `why` says so, the graphs are verified in their place."""
    if reason := OnnxRuntimeBackend().why_cannot_run():
        cause = why if why == reason else f"{why}. The graphs would stand in, but {reason}"
        raise InputError(f"nothing can be verified here: {cause}.", "Install it, or leave verify out of --steps.")


def verify_steps(
    graphs: Sequence[Step[Graph]],
    engines: Sequence[Step[Built]],
    backend: Backend,
    captured: Captured | None,
    metadata: Metadata,
    limits: Mapping[str, float],
    level: str,
) -> list[Step[Comparison | None]]:
    """One for each component, and then the whole model's. Below the level `engine`, none waits for a build."""
    executed = dict(zip(graphs, engines, strict=True)) if level == "engine" else {}

    def candidate(values: Values, graph: Step[Graph]) -> Candidate:
        return Candidate(values(graph), values(executed[graph]).files if executed else None, backend)

    def component(graph: Step[Graph], values: Values) -> Job[Comparison | None] | Done[Comparison | None]:
        if level == "none":
            return Done(None, "there are no reference samples", "skipped")
        return _component_job(candidate(values, graph), captured, metadata, limits)

    def whole(values: Values) -> Job[Comparison | None] | Done[Comparison | None]:
        if level == "none" or captured is None:
            return Done(
                None, "there are no reference samples" if level == "none" else "the model is not at hand", "skipped"
            )
        if metadata.reference == "simulation" and not any(values(graph).reference for graph in graphs):
            return Done(None, "only a run that exports can simulate the quantization", "skipped")
        return _whole_job(captured, [candidate(values, graph) for graph in graphs], metadata, limits)

    steps = [
        Step("verify", graph.component, functools.partial(component, graph), [graph, executed.get(graph, graph)])
        for graph in graphs
    ]
    needs = [*graphs, *executed.values(), *steps]
    return [*steps, Step("verify", None, whole, needs, title="verify the whole model")]


def _component_job(
    candidate: Candidate, captured: Captured | None, metadata: Metadata, limits: Mapping[str, float]
) -> Job[Comparison | None]:
    graph = candidate.graph
    inputs = {
        "samples": digests_of(graph.samples),
        "profile": metadata.ranges_of(graph.spec.inputs),
        "limits": limits,
    }
    return Job(
        functools.partial(_component, candidate, metadata, limits),
        lambda entry: data_of(entry, Comparison),
        candidate.inputs | inputs,
        reads=[*candidate.files.values(), *graph.samples.values()],
        demands=Demands(graph.size + 3 * sum(file.record.size for file in graph.samples.values()), candidate.gpu),
        diagnosis=_diagnosis_step(captured, graph, limits) if captured and not metadata.is_transformed else None,
    )


def _whole_job(
    captured: Captured,
    candidates: Sequence[Candidate],
    metadata: Metadata,
    limits: Mapping[str, float],
) -> Job[Comparison | None]:
    summary = captured.summary
    inputs = {
        **captured.model.inputs,
        "components": [candidate.inputs for candidate in candidates],
        "samples": [digests_of(captured.samples), summary.ranges],
        "device": captured.model.gpu,
        "limits": limits,
    }
    return Job(
        functools.partial(_whole, captured, candidates, metadata.updated(verify=limits)),
        lambda entry: data_of(entry, Comparison),
        inputs,
        reads=[file for candidate in candidates for file in candidate.files.values()],
        demands=captured.demands(
            import_onnx,
            memory=sum(candidate.graph.size for candidate in candidates),
            gpu=candidates[0].gpu or captured.model.gpu,
        ),
        stale=captured.model.stale,
    )


def _diagnosis_step(captured: Captured, graph: Graph, limits: Mapping[str, float]) -> Step[str]:
    """After a component has failed: find the submodule at which it goes wrong."""
    job = Job(
        functools.partial(_diagnose, captured, graph, limits),
        lambda entry: data_of(entry, str),
        demands=captured.demands(memory=2 * graph.size),
    )
    return Step("diagnose", graph.spec.name, lambda _: job, silent=True)


def _component(candidate: Candidate, metadata: Metadata, limits: Mapping[str, float], _: Path) -> Comparison:
    from pipeline.verify.replay import verify_component

    spec = candidate.graph.spec
    if spec.quantization and candidate.engine and candidate.runs_in_onnxruntime:
        from pipeline.verify.kernels import verify_kernels

        verify_kernels(spec, spans_of(candidate.files))
    samples = samples_in(candidate.graph.samples, candidate.graph.spec.samples)
    ranges = metadata.ranges_of(spec.inputs)
    # Production runs each kind of kernel. The record is that of the last, on which it settles.
    kinds: Sequence[Kernels] = candidate.backend.kernel_kinds if candidate.engine else ["default"]
    for kernels in kinds:
        comparison = verify_component(spec, candidate.load(metadata, kernels=kernels).run, samples, ranges, limits)
    return Comparison(candidate.level, comparison | {"computed_in": spec.precision if candidate.gpu else "fp32"})


def _whole(
    captured: Captured,
    candidates: Sequence[Candidate],
    metadata: Metadata,
    _: Path,
) -> Comparison:
    from pipeline.export import activations
    from pipeline.export.axes import sample_sizes
    from pipeline.export.reference import on_device
    from pipeline.verify.whole import verify_whole

    subject = captured.model.load()
    specs = {candidate.graph.spec.name: candidate.graph.spec for candidate in candidates}
    every_size = sample_sizes({axis: captured.summary.ranges[axis] for axis in captured.summary.sampled_axes})
    # The noise of rounded activations hides a fault as large as itself. ONNX Runtime can run the rest without it.
    is_on_cpu = all(candidate.runs_in_onnxruntime for candidate in candidates)
    runs_unrounded = is_on_cpu and any(spec.rounds_activations for spec in specs.values())
    plan = every_size
    is_compared = captured.summary.is_undivided and not captured.summary.has_private_sample
    if is_compared or (runs_unrounded and len(specs) == 1):
        plan = every_size[1:2]  # It has been compared at every size. This tests attaching it.
    seed = captured.model.source.config.seed

    def work() -> dict[str, Any]:
        with as_rewritten(subject, [candidate.graph for candidate in candidates], metadata.transforms):
            strict = {}
            if runs_unrounded:
                exact = {name: spec.unrounded() for name, spec in specs.items()}
                with activations.unrounded():
                    strict["unrounded"] = verify_whole(
                        subject, metadata, exact, in_turn(candidates, metadata, unrounded=True), every_size, seed
                    )
            return verify_whole(subject, metadata, specs, in_turn(candidates, metadata), plan, seed) | strict

    return Comparison(candidates[0].level, on_device(subject, captured.model.device, work))


def in_turn(
    candidates: Sequence[Candidate], metadata: Metadata, *, unrounded: bool = False
) -> dict[str, Callable[..., Any]]:
    """Each component's `run`. On the CPU, a large model's graphs would not all fit beside its fp32 weights."""
    large = [candidate for candidate in candidates if candidate.graph.size > _LARGE and not candidate.gpu]
    loaded: dict[str, LoadedComponent] = {}

    def load(candidate: Candidate) -> LoadedComponent:
        # The optimizer would copy the mapped weights. But where activations are rounded, only this load shows a
        # small fault in its rewrites: the component's own comparison has the noise.
        literal = bool(large) and not candidate.graph.spec.rounds_activations
        return candidate.load(metadata, literal=literal, unrounded=unrounded)

    def run(candidate: Candidate, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if (name := candidate.graph.spec.name) not in loaded:
            loaded.clear()
            loaded[name] = load(candidate)
        return loaded[name].run(inputs)

    return {
        candidate.graph.spec.name: functools.partial(run, candidate)
        # A KV cache needs its engine to stay loaded.
        if candidate in large and not candidate.graph.spec.token_axes
        else load(candidate)
        for candidate in candidates
    }


def _diagnose(captured: Captured, graph: Graph, limits: Mapping[str, float], _: Path) -> str:
    from pipeline.verify.divergence import locate_fault

    samples = samples_in(graph.samples, graph.spec.samples)
    module = captured.model.load().parts[graph.spec.name].module
    return locate_fault(module, graph.spec, spans_of(graph.files), samples, limits)
