"""The way from a config to a published bundle. `Plan.follow` is the whole of it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline import log
from pipeline.config import Config
from pipeline.contract.manifest import LEVELS, Manifest
from pipeline.errors import InputError, VerificationError
from pipeline.runner.components import Made, Verifier, make, measure
from pipeline.runner.publish import publish
from pipeline.runner.request import Request
from pipeline.runner.steps import Steps
from pipeline.stages import adopt, bundle, foreign, placement, stamp, verify
from pipeline.stages.build import Backend, backend_of, build_step, select_backend
from pipeline.stages.capture import Captured, Model, assert_current, capture_step, must_load
from pipeline.stages.export import export_step, graph_of, spec_of
from pipeline.stages.step import Facts, Files, Graph, files_of
from pipeline.store.digests import Digests
from pipeline.store.output import ENGINES, ONNX, Output


@dataclass
class Plan:
    request: Request
    config: Config
    model: Model | None
    output: Output
    steps: Steps
    #: For `status`, which must not load the model: take it to be as it last was.
    assume_unchanged: bool = False

    # What is known so far. The report is made from these, also after a failure.
    backend: Backend | None = None
    level: str = "none"
    components: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    manifest: Manifest | None = None
    latencies: Facts | None = None

    def follow(self) -> None:
        wanted = self.request.steps
        for name in [ONNX] * ("export" in wanted) + [ENGINES] * self.request.bundles:
            self.output.assert_replaceable(name)
        adopted = None if "export" in wanted else self._adopt()
        published = self._choose_backend()
        self._choose_level(adopted, published)

        if adopted is None:
            captured: Captured | None = self._capture(self.config)
            assert captured is not None
            metadata: Mapping[str, Any] = stamp.draft(captured, self._limits({}))
            specs = [spec_of(captured, name) for name in captured.facts["components"]]
        else:
            at_hand = self.model and adopted.has_samples
            captured = (
                adopt.same_model(adopted, self._capture(adopt.as_exported(self.config, adopted))) if at_hand else None
            )
            metadata, specs = adopted.metadata, [graph.spec for graph in adopted.graphs]
        self.components = [spec.name for spec in specs]
        if self.backend and "build" in wanted:
            for spec in specs:
                self.backend.assert_supports(spec)
        made = self._make(captured, adopted, published, metadata)

        scratch = self.steps.session.new_folder()
        export = adopted or stamp.stamp(metadata, made.graphs, scratch)
        folders: dict[str, Files] = {} if adopted else {ONNX: export.files}
        manifest = published
        if self.backend and self.request.bundles:
            manifest, folders[ENGINES] = bundle.assemble(
                export, self.backend, made.engines, made.comparisons, self.level, scratch
            )
        if captured and not self.assume_unchanged:
            assert_current(captured, self._digests)
        publish(self.output, folders, self.steps)
        self.manifest = manifest
        if not self.steps.dry and self.output.bundle_is_behind():
            log.record(logging.WARNING, f"{self.output.folder / ENGINES} is still that of an earlier export")
        if self.backend and "benchmark" in wanted:
            self.latencies = measure(self.steps, self.backend, captured, made, metadata)

    @property
    def _digests(self) -> Digests:
        return self.steps.session.cache.digests

    def _adopt(self) -> stamp.Export:
        folder = self.output.folder / ONNX
        contents = adopt.open_export(folder, self._digests, allow_default_hints=self.request.allow_default_hints)
        if contents and contents.components:
            export = adopt.adopt(contents, self._digests)
        else:
            reads = foreign.read_steps(folder, self._digests)
            graphs = [foreign.graph_of(step, self.steps.learn(step).facts, self._digests) for step in reads]
            graphs = [foreign.with_tf32(graph, self.config.precision) for graph in graphs]
            metadata = contents.metadata if contents else None
            export = foreign.export_of(folder, metadata, graphs, self._digests, self.steps.session.new_folder())
            self.notes += [] if contents else ["onnx/ has no metadata, so the profiles come from default hints."]
        adopt.assert_settings_agree(export, self.config)
        return export

    def _choose_backend(self) -> Manifest | None:
        """Returns the published manifest, if this run works on engines that it does not build."""
        published = None
        if self.request.steps == ("export",):
            return None
        if "build" not in self.request.steps:
            published = bundle.published_manifest(self.output.folder / ENGINES, self._digests)
            self.backend, reason = backend_of(published.target), "the published engines were built with it"
            if self.config.backend not in ("auto", published.target.backend):
                raise InputError(
                    f"the backend is set to {self.config.backend}, but the published engines were built with "
                    f"{published.target.backend}.\nAdd build to --steps."
                )
        elif self.request.on_cluster:
            inquiry = placement.inquiry_step(self.config)
            if inquiry and self.steps.dry:
                raise InputError("only a node of the cluster can tell what it would build.\nStart the run itself.")
            self.backend, reason = placement.cluster_backend(
                self.config, self.steps.perform(inquiry).facts if inquiry else None
            )
        else:
            self.backend, reason = select_backend(self.config.backend, self.config.tensorrt)
        if not self.steps.dry:
            log.record(logging.INFO, f"{self.steps.prefix}backend: {self.backend.target.backend}, because {reason}")
        return published

    def _choose_level(self, adopted: stamp.Export | None, published: Manifest | None) -> None:
        """The level is known before any work is done, so a run that cannot reach the required one fails at once."""
        if self.backend is None or "verify" not in self.request.steps:
            why, remedy = "--steps leaves out verify", "Add verify to --steps"
            self.level = published.verification if published else "none"
        elif adopted and not adopted.has_samples:
            why, remedy = "another tool exported onnx/, so it holds no reference samples", "Export with enginesmith"
        else:
            why, remedy = self.backend.obstacle() or "", "Run it on the target GPU, or use --backend onnxruntime"
            self.level = "graph" if why else "engine"
            if why and not self.request.on_cluster:
                verify.assert_graphs_run(why)
        if list(LEVELS).index(self.level) < list(LEVELS).index(self.request.require):
            raise VerificationError(
                f"--require {self.request.require} cannot be met: this run can reach only '{self.level}', because "
                f"{why}.\n{remedy}, or require less."
            )
        if why and self.request.bundles:
            self.notes.append(f"The level is no higher because {why}.")

    def _capture(self, config: Config) -> Captured:
        assert self.model is not None
        step = capture_step(self.model, config, self._digests, trusting=self.assume_unchanged)
        # Even a dry run loads the model if it has to: only then can it tell which components a change affects.
        entry = self.steps.obtain(step) if self.assume_unchanged else self.steps.learn(step)
        if self.assume_unchanged and must_load(self.model.source, entry.facts):
            self.notes.append("The next run first loads the model to see whether it changed. This assumes it did not.")
        return Captured(self.model, entry.facts, files_of(entry))

    def _make(
        self,
        captured: Captured | None,
        adopted: stamp.Export | None,
        published: Manifest | None,
        metadata: Mapping[str, Any],
    ) -> Made:
        backend, limits = self.backend, self._limits(metadata)

        def export(name: str) -> Graph:
            if adopted is not None:
                return adopted.graphs[self.components.index(name)]
            assert captured is not None
            return graph_of(captured, name, self.steps.obtain(export_step(captured, name, limits)))

        def build(graph: Graph) -> Files:
            if published is not None:
                return bundle.published_engine(self.output.folder / ENGINES, published, graph, metadata)
            assert backend is not None
            return files_of(self.steps.obtain(build_step(graph, metadata, backend)))

        verifier = None
        if backend and self.level != "none" and "verify" in self.request.steps:
            verifier = Verifier(self.steps, backend, captured, metadata, limits, self.level == "engine")
            if captured is None:
                self.notes.append(
                    "Each component was compared with its stored samples. The whole model was not at hand."
                )
        return make(self.components, export, build if backend else None, verifier)

    def _limits(self, metadata: Mapping[str, Any]) -> dict[str, float]:
        """The config's `verify`, over what it was when an adopted `onnx/` was exported."""
        return {**metadata.get("verify", {}), **self.config.verify.model_dump(exclude_none=True)}
