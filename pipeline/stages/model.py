"""A model before it is loaded: its source, and its files as they were when the run began."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import cuda
from pipeline.backends.gpu import find_gpu
from pipeline.config import Config, TensorRTConfig
from pipeline.errors import InputError
from pipeline.export import installation
from pipeline.family import registry
from pipeline.family.source import Source
from pipeline.loading import declared_inputs
from pipeline.stages.evaluation_data import EvaluationData, find_evaluation_data
from pipeline.store import tools
from pipeline.store.cache import Entry
from pipeline.store.digests import Digests
from pipeline.store.output import Stored

if TYPE_CHECKING:
    from pipeline.export.fingerprint import Fingerprint
    from pipeline.family.subject import Subject
    from pipeline.loading.load_model import Loaded

#: The label of the files that hold `model.factory`, `model.sample`, `preprocess` and `postprocess`.
CODE = "model code"
_INPUTS = "model inputs"


@dataclass(frozen=True)
class Model:
    """A model's source, with its files as they were when the run began."""

    source: Source
    #: Under labels that say what changed. Those of weights have that word in them.
    files: dict[str, list[Stored]]
    #: Where PyTorch computes the reference, and the architecture of the GPU that this takes, if any.
    device: str = "cpu"
    gpu: str | None = None
    #: For `status`, which must not load the model: take it to be as it last was.
    assumed_unchanged: bool = False
    evaluation_data: EvaluationData | None = None

    def load(self) -> Subject:
        return _loaded(self.source).subject

    def fingerprints(self) -> dict[str | None, Fingerprint]:
        return _loaded(self.source).fingerprints

    def preload(self, gpu: str | None = None) -> Callable[[], object]:
        """How a step loads the model, given the GPU that the step needs."""
        return functools.partial(_loaded if gpu else _load_for_cpu, self.source)

    @property
    def memory(self) -> int:
        """A guess at the bytes of the loaded model: its files may hold 16 bits for each weight that it holds in 32."""
        return 2 * sum(file.record.size for label in self.source.weight_labels for file in self.files[label])

    @property
    def reads(self) -> list[Stored]:
        groups = (*self.files.values(), *(self.evaluation_data.files.values() if self.evaluation_data else ()))
        return [file for files in groups for file in files]

    def named_digests(self, label: str) -> list[tuple[str, str]]:
        """The name and the digest of each file under a label. The names stay when the model's folder moves."""
        files = self.files.get(label, [])
        paths = [file.path for file in files]
        if label == _INPUTS:
            names = [os.path.relpath(path, self.source.root) for path in paths]
        else:
            names = _names(paths, self.source)
        return [(name, file.record.sha256) for name, file in zip(names, files, strict=True)]

    @property
    def inputs(self) -> dict[str, object]:
        """Its part of a step's inputs. No absolute path is among them."""
        source = self.source
        settings = source.config.model_dump(
            mode="json", exclude_unset=True, exclude={"model": {"path", "weights", "revision", "inputs"}}
        )
        settings["model"] |= {key: Path(settings["model"].get(key) or "").name for key in ("factory", "sample")}
        settings |= {key: Path(settings[key]).name for key in ("preprocess", "postprocess") if settings.get(key)}
        return {
            **{label: self.named_digests(label) for label in self.files},
            "model settings": [source.recipe, settings],
            "installed packages": tools.installed_packages(),
        }

    def stale(self, _: Entry) -> str | None:
        """For a job that runs the model's code. What arbitrary Python reads cannot be known, so it runs each time."""
        if self.source.is_declared or self.assumed_unchanged:
            return None
        return "without model.inputs, only running the model shows whether it changed"

    def stale_with_data(self, entry: Entry) -> str | None:
        """For a job that also runs any code that gives the data or the metric."""
        if self.evaluation_data and self.evaluation_data.has_code and not self.assumed_unchanged:
            return "only running the code of the data or the metric shows whether it changed"
        return self.stale(entry)


def find_model(config: Config, root: Path, digests: Digests, *, on_cluster: bool, assume_unchanged: bool) -> Model:
    """Find and hash the files of a config's model and data. Raises `InputError` if one is missing or unreadable."""
    installation.assert_installed("loading a model")
    evaluation_data = find_evaluation_data(config, digests)
    source = registry.locate(config, root)
    places = [Path(reference.rpartition(":")[0]) for reference in source.functions]
    try:
        groups = {**source.files, CODE: [path for path in places if path.is_absolute()]}
        groups[_INPUTS] = declared_inputs.input_files(source.model.inputs or ())
        files = {label: [Stored(path, digests.of(path)) for path in paths] for label, paths in groups.items()}
    except OSError as error:
        raise InputError(
            f"the model's file {error.filename} cannot be read: {error.strerror}.",
            "Make it readable, or move it out of the model's files.",
        ) from error
    gpu = _reference_gpu(config, on_cluster)
    return Model(source, files, config.device if gpu else "cpu", gpu, assume_unchanged, evaluation_data)


def hand_over(module: object, sample: object, config: Config, scratch: Path) -> dict[str, object]:
    """Store a module of the calling program for the workers, and return the config keys that name it."""
    installation.assert_installed("building from a module")
    from pipeline.recipes.module import handover

    return handover.give(module, sample, config, scratch)


def _names(paths: Sequence[Path], source: Source) -> list[str]:
    """Each path from the model's folder, else from another place of its recipe, else from the folder of the rest."""
    homes = {"": source.folder, **source.places}
    names: dict[Path, str] = {}
    for prefix, home in homes.items():
        for path in paths:
            if home and path.is_relative_to(home):
                names.setdefault(path, Path(prefix, path.relative_to(home)).as_posix())
    rest = [path for path in paths if path not in names]
    if rest:
        shared = os.path.commonpath([path.parent for path in rest])
        names |= {path: path.relative_to(shared).as_posix() for path in rest}
    return [names[path] for path in paths]


def _reference_gpu(config: Config, on_cluster: bool) -> str | None:
    if config.device == "cpu" or (config.device == "auto" and (on_cluster or "+cpu" in str(tools.version("torch")))):
        return None
    if on_cluster:
        found = next(iter(config.section(TensorRTConfig).gpus), None)
    else:
        gpu = find_gpu()
        found = gpu.architecture if gpu else None
    if config.device == "cuda" and not found:
        cause = "tensorrt.gpus names none for the cluster to find" if on_cluster else "this machine has no GPU"
        raise InputError(f"--device is cuda, but {cause}.", "Pass --device cpu or auto.")
    return found or None


def _loaded(source: Source) -> Loaded:
    from pipeline.loading import load_model, random_weights

    if source.weight_labels:
        return load_model.load_once(source)
    with random_weights.Watch():
        return load_model.load_once(source)


def _load_for_cpu(source: Source) -> object:
    """Load and hash the model for the workers that are forked from this process. CUDA would prevent that."""
    cuda.avoid(hide_gpus=not source.may_need_gpu)
    return _loaded(source).fingerprints
