"""The first half of `export`: load the model, and record its components' real calls."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import cuda
from pipeline.config import Config
from pipeline.contract.components import ComponentSpec
from pipeline.contract.documents import digest_of
from pipeline.errors import InputError, StageError
from pipeline.export import installation
from pipeline.export.summary import ModelSummary
from pipeline.recipes import footprint, registry
from pipeline.recipes.footprint import Footprint
from pipeline.recipes.source import Source
from pipeline.stages.graph import Files
from pipeline.steps import Demands, Job, Step, data_of, files_of
from pipeline.store import tools
from pipeline.store.cache import Entry
from pipeline.store.digests import Digests
from pipeline.store.output import Stored

if TYPE_CHECKING:
    from pipeline.export.subject import Subject


@dataclass(frozen=True)
class Model:
    """A model's source, with its files as they were when the run began."""

    source: Source
    files: dict[str, list[Stored]]

    @property
    def load(self) -> functools.partial[Subject]:
        return functools.partial(load, self.source)

    def preload(self, gpu: str | None = None) -> functools.partial[Subject]:
        """How a step loads the model, given the GPU that the step needs."""
        return functools.partial(load if gpu else _load_for_cpu, self.source)

    @property
    def memory(self) -> int:
        """A guess at the bytes of the loaded model: its files may hold 16 bits for each weight that it holds in 32."""
        return 2 * sum(file.record.size for label, files in self.files.items() if "weights" in label for file in files)

    @property
    def reads(self) -> list[Stored]:
        return [file for files in self.files.values() for file in files]


@dataclass(frozen=True)
class Captured:
    """What loading and running the model showed."""

    model: Model
    summary: ModelSummary
    footprint: Footprint
    samples: Files

    @property
    def specs(self) -> list[ComponentSpec]:
        return [each.spec for each in self.summary.components.values()]

    @property
    def definition_digest(self) -> str:
        """What makes the model besides its weights, as far as that is the same on every machine."""
        files = [file.record.sha256 for file in self.model.files.get("model files", ())]
        return digest_of([self.footprint.user_sources, self.model.source.model.model_dump(mode="json")["args"], files])

    def demands(self, *warm_ups: Callable[[], object], memory: int = 0, gpu: str | None = None) -> Demands:
        """Those of a job that needs the loaded model, and `memory` besides."""
        return Demands(memory, gpu, [self.model.preload(gpu), *warm_ups], self.summary.size)


@dataclass(frozen=True)
class _Found:
    summary: ModelSummary
    footprint: Footprint
    #: The working folder and the user's part of the import path.
    folders: list[str]


def find_model(config: Config, root: Path, digests: Digests) -> Model:
    installation.assert_installed("loading a model")
    source = registry.locate(config, root)
    try:
        files = {label: [Stored(path, digests.of(path)) for path in paths] for label, paths in source.files.items()}
    except OSError as error:
        raise InputError(f"the model's file {error.filename} cannot be read: {error.strerror}.") from error
    return Model(source, files)


def capture_step(model: Model, config: Config, digests: Digests, *, trusting: bool = False) -> Step[Captured]:
    """With `trusting`, a model whose inputs are not all known is taken to be unchanged.

    Without, even a dry run loads the model if it has to: only then can it tell which components a change affects.
    """
    source = model.source
    settings = source.config.model_dump(
        mode="json", exclude_unset=True, exclude={"model": {"path", "weights", "revision"}}
    )
    # Which files the code reads is known only once it has run. They are watched by path, in `stale`. That holds only
    # while the same names lead to the same files: through links, from the working folder, and on the import path.
    named = [
        str(source.root),
        *(each.rpartition(":")[0] for each in (source.model.factory, source.model.sample) if each),
    ]
    homes = [os.path.realpath(each) for each in named if Path(each).is_absolute()] if source.has_code else []
    folders = [os.path.realpath(each) for each in (".", *footprint.users_folders(sys.path))] if source.has_code else []
    inputs = {
        **{label: [file.record.sha256 for file in files] for label, files in model.files.items()},
        "model settings": [source.recipe, settings, homes],
        "batch size": config.batch_size or 1,
        "precision": config.precision,
        "installed packages": tools.installed_packages(),
    }

    def stale(entry: Entry) -> str | None:
        found = data_of(entry, _Found)
        if not trusting and must_load(source, found.summary):
            return "only loading the model can show whether it changed"
        if not trusting and found.folders != folders:
            return "the working folder or the import path changed"
        return footprint.change(found.footprint, digests)

    def result(entry: Entry) -> Captured:
        found = data_of(entry, _Found)
        return Captured(model, found.summary, found.footprint, files_of(entry))

    job = Job(
        functools.partial(_capture, source, config, digests, folders),
        result,
        inputs,
        reads=model.reads,
        demands=Demands(preloads=[model.preload()], model_memory=model.memory),
        stale=stale,
        in_dry_run=not trusting,
    )
    return Step("capture", None, lambda _: job, part_of="export", title="loading the model")


def must_load(source: Source, summary: ModelSummary) -> bool:
    """Whether the model may hold tensors that come from none of the files that we know of."""
    return not source.complete or bool(source.model.factory and summary.loose_tensors)


def assert_current(captured: Captured, digests: Digests) -> None:
    """Refuse to publish if the model's files or code changed while the run went on."""
    changed = [f"{each.path.name} changed" for each in captured.model.reads if not each.is_unchanged(digests)]
    if change := next(iter(changed), None) or footprint.changed_file(captured.footprint.inputs, digests):
        raise StageError(f"{change} during the build, so the result would be stale.\nRun the same command again.")


def load(source: Source) -> Subject:
    from pipeline.recipes.loading import subject_of

    return subject_of(source)


def _load_for_cpu(source: Source) -> Subject:
    """Load the model so that its process can still fork workers, unless the model's own code uses the GPU."""
    cuda.avoid(hide_gpus=not source.may_need_gpu)
    return load(source)


def import_onnx() -> None:
    """Once in the model's host, in place of once in each worker that is forked from it."""
    importlib.import_module("onnx")


def warm_up() -> None:
    from pipeline.export import trace

    trace.warm_up()


def _capture(source: Source, config: Config, digests: Digests, folders: list[str], folder: Path) -> _Found:
    from pipeline.export.survey import survey

    summary = survey(load(source), config, folder)
    listed = frozenset(path for paths in source.files.values() for path in paths)
    return _Found(summary, footprint.collect(digests, listed), folders)
