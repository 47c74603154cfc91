"""The first half of `export`: load the model, and record its components' real calls."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import data
from pipeline.config import Config
from pipeline.contract.components import ComponentSpec
from pipeline.contract.documents import digest_of
from pipeline.contract.files import FileRecord, Span
from pipeline.contract.metadata import BATCH
from pipeline.contract.profiles import AxisRange
from pipeline.contract.state import STATE_FILES
from pipeline.errors import StageError
from pipeline.export.summary import ModelSummary
from pipeline.loading import imported_files
from pipeline.loading.imported_files import SourceFile
from pipeline.stages.graph import Files
from pipeline.stages.model import CODE, Model
from pipeline.steps import Demands, Job, Step, data_of, files_of
from pipeline.store.cache import Entry
from pipeline.store.digests import Digests
from pipeline.store.output import Stored

if TYPE_CHECKING:
    from pipeline.data.batches import Data


@dataclass(frozen=True)
class Captured:
    """What loading and running the model showed."""

    model: Model
    summary: ModelSummary
    imported: dict[str, SourceFile]
    #: Each component's samples, and the model's data files.
    samples: Files
    #: Of the model's inputs that the user's data gave.
    data_digest: str | None = None
    #: A digest of its layers and labels, without the values of its weights.
    architecture: str = ""
    #: The parameters that loading left as they were drawn, and whether the model has no others of note.
    random_parameters: Sequence[str] = ()
    is_all_random: bool = False

    def data(self) -> Data:
        model = self.model
        summary = self.summary
        assert model.evaluation_data is not None
        batch_size = summary.ranges[BATCH].min if summary.has_dynamic_batch else summary.batch_size
        return model.evaluation_data.load(model.load(), summary.ranges, batch_size, model.source.config.seed)

    @property
    def split_digest(self) -> str:
        """While it stays the same, so does the split. Files are alike on all machines, unlike their tensors."""
        evaluation_data = self.model.evaluation_data
        seed = self.model.source.config.seed
        assert evaluation_data is not None
        examples = self.data_digest if data.is_code(evaluation_data.source) else evaluation_data.inputs["data"]
        return digest_of([examples, seed, evaluation_data.settings.examples])

    @property
    def specs(self) -> list[ComponentSpec]:
        return [component.spec for component in self.summary.components.values()]

    @property
    def model_files(self) -> Files:
        names = [*self.summary.files, *(STATE_FILES if self.summary.state else ())]
        return {name: self.samples[name] for name in names}

    @property
    def definition_digest(self) -> str:
        """The model's code, arguments and description, as far as those are the same on every machine."""
        return self._definition_digest(self.model.named_digests("model files"))

    def is_defined_as(self, digest: object) -> bool:
        """Whether an export's `definition_digest` is this model's. In the first release, it held no names of files."""
        unnamed = [sha256 for _, sha256 in self.model.named_digests("model files")]
        return digest in (self.definition_digest, self._definition_digest(unnamed))

    def _definition_digest(self, files: Sequence[object]) -> str:
        code = {name: file.sha256 for name, file in self.imported.items()}
        definition = [code, self.model.source.model.model_dump(mode="json")["args"], files]
        config = self.model.source.config
        if config.has_steps:
            definition.append(
                [config.end_to_end, *(Path(step or "").name for step in (config.preprocess, config.postprocess))]
            )
        return digest_of(definition)

    def demands(self, *warm_ups: Callable[[], object], memory: int = 0, gpu: str | None = None) -> Demands:
        """Those of a job that needs the loaded model, and `memory` besides."""
        return Demands(memory, gpu, [self.model.preload(gpu), *warm_ups], self.summary.size)


@dataclass(frozen=True)
class _Found:
    summary: ModelSummary
    imported: dict[str, SourceFile]
    #: Those of the imported files that the step's key does not hold, and where the model's code lay at the time.
    unlisted: list[SourceFile]
    code_places: list[str]
    data_digest: str | None
    architecture: str
    random_parameters: list[str]
    is_all_random: bool


def capture_step(model: Model, config: Config, limits: Mapping[str, float]) -> Step[Captured]:
    """Even a dry run loads the model if it has to: only then can it tell which components a change affects."""

    def result(entry: Entry) -> Captured:
        found = data_of(entry, _Found)
        return Captured(
            _with_imports(model, found.unlisted),
            found.summary,
            found.imported,
            files_of(entry),
            found.data_digest,
            found.architecture,
            found.random_parameters,
            found.is_all_random,
        )

    def stale(entry: Entry) -> str | None:
        return model.stale_with_data(entry) or _changed_import(model, data_of(entry, _Found))

    settings: dict[str, object] = {"axes": config.model_dump(include={"axes"}), "batch size": config.batch}
    settings |= {"precision": config.precision, "limits": limits, "device": model.gpu}
    settings |= {"formats": config.quantize, "layers to keep": config.quality.keep}
    if evaluation_data := model.evaluation_data:
        settings["data"] = [
            evaluation_data.inputs["data"],
            evaluation_data.inputs["data's names"],
            evaluation_data.settings.examples,
        ]
    job = Job(
        functools.partial(_capture, model, config, limits),
        result,
        model.inputs | settings,
        reads=model.reads,
        demands=Demands(
            gpu=model.gpu, preloads=[model.preload(model.gpu)], model_memory=model.memory, next_preloads=[warm_up]
        ),
        stale=stale,
        in_dry_run=not model.assumed_unchanged,
    )
    return Step("capture", None, lambda _: job, part_of="export", title="loading the model")


def assert_current(captured: Captured, digests: Digests) -> None:
    """Refuse to publish if the model's files or code changed while the run went on."""
    changed = [file.path for file in captured.model.reads if not file.is_unchanged(digests)]
    for file in () if captured.model.source.is_declared else captured.imported.values():
        if file.path.is_file() and digests.of(file.path).sha256 != file.sha256:
            changed.append(file.path)
    if changed:
        raise StageError(
            f"{changed[0].name} changed during the build, so the result would be stale.", "Run the same command again."
        )


def _with_imports(model: Model, unlisted: Sequence[SourceFile]) -> Model:
    """The model with the code that it was seen to import among its files, and so in the keys of later steps."""
    files = [Stored(file.path, FileRecord(file.size, file.sha256)) for file in unlisted if file.path.is_file()]
    return dataclasses.replace(model, files={**model.files, "imported code": files}) if files else model


def _changed_import(model: Model, found: _Found) -> str | None:
    """Why a cached capture no longer holds for the code that `model.inputs`, or the recipe, does not list."""
    if found.unlisted and found.code_places != _code_places(model):
        return "the model's code has moved, and may import other files there"
    for file in found.unlisted:
        if not file.path.is_file() or Span.of(file.path).sha256() != file.sha256:
            return f"{file.path.name} changed"
    return None


def _code_places(model: Model) -> list[str]:
    """What decides where the model's imports are found."""
    return [str(model.source.root), *(str(file.path.resolve()) for file in model.files.get(CODE, ()))]


def _unlisted_imports(model: Model) -> list[SourceFile]:
    """None for a model that is loaded on every run anyway."""
    if not model.source.is_declared:
        return []
    listed = {file.path.resolve() for file in model.reads}
    return [file for file in imported_files.imported.values() if file.path.resolve() not in listed]


def import_onnx() -> None:
    """Once in the model's host, in place of once in each worker that is forked from it."""
    importlib.import_module("onnx")


def warm_up() -> None:
    from pipeline.export import trace

    trace.warm_up()


def _capture(model: Model, config: Config, limits: Mapping[str, float], folder: Path) -> _Found:
    from pipeline.export import finite
    from pipeline.export.fingerprint import architecture_of
    from pipeline.export.reference import on_device
    from pipeline.export.state.files import write_state
    from pipeline.export.state.undeclared import suggesting_state
    from pipeline.export.survey import survey
    from pipeline.loading import random_weights
    from pipeline.verify.whole import verify_wiring

    def examples(ranges: Mapping[str, AxisRange]) -> list[Mapping[str, object]]:
        from pipeline.data.batches import digest, warn_of_skipped

        assert model.evaluation_data is not None
        parts = model.evaluation_data.load(subject, ranges, config.batch.min, config.seed)
        warn_of_skipped(model.evaluation_data.source, parts.skipped)
        digests[:] = [digest(batch.inputs).hex() for batch in (*parts.calibration, *parts.held_out)]
        return [batch.inputs for batch in parts.calibration]

    def work() -> ModelSummary:
        summary, recordings = survey(subject, fingerprints, config, folder, examples if model.evaluation_data else None)
        finite.assert_in_range(subject, [component.spec for component in summary.components.values()])
        if not summary.is_undivided:
            verify_wiring(subject, recordings, config.seed, limits)
        return dataclasses.replace(summary, state=write_state(subject, summary, recordings, config, folder))

    subject = model.load()
    fingerprints = model.fingerprints()
    digests: list[str] = []
    finite.assert_numbers(subject)
    with suggesting_state(subject, config):
        summary = on_device(subject, model.device, work)
    return _Found(
        summary,
        imported_files.imported,
        _unlisted_imports(model),
        _code_places(model),
        digest_of(digests) if digests else None,
        architecture_of(subject),
        random_weights.random_parameters(subject.model),
        random_weights.is_all_random(subject.model),
    )
