"""A unit of work, and the things that pass between stages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.contract.components import ComponentSpec
from pipeline.contract.documents import digest_of
from pipeline.contract.files import Span
from pipeline.store import tools
from pipeline.store.cache import Entry
from pipeline.store.output import Stored

Facts = Mapping[str, Any]
Files = Mapping[str, Stored]


@dataclass(frozen=True)
class Step:
    stage: str
    component: str | None
    #: All that the result depends on, as JSON, under labels that read well before "changed".
    inputs: Mapping[str, Any]
    #: Writes files into the folder that it is given, and returns facts. It must be picklable.
    action: Callable[..., Facts]
    #: Calls to make first, which several steps can share: the first loads the model, and any others warm it up.
    preloads: Sequence[Callable[[], object]] = ()
    #: A step that is needed only if this one runs. `action` gets its entry as a second argument.
    first: Step | None = None
    #: Given the facts of a cached result, says why it cannot be trusted after all.
    doubt: Callable[[Facts], str | None] | None = None
    #: The files behind `inputs`. If one changes while the step runs, its result is dropped.
    reads: Sequence[Stored] = ()
    #: A guess at the bytes that it needs, for deciding what runs side by side.
    memory: int = 0
    #: The same for the model that it loads, which steps on one machine share.
    model_memory: int = 0
    #: The architecture of the GPU that it needs.
    gpu: str | None = None
    #: Whether it measures time, so that no other step may run beside it.
    alone: bool = False

    @property
    def label(self) -> str:
        return f"{self.stage} {self.component}" if self.component else self.stage

    @cached_property
    def digests(self) -> dict[str, str]:
        return {label: digest_of(value) for label, value in {**self.inputs, "enginesmith": tools.own_code()}.items()}

    @property
    def key(self) -> str:
        return digest_of([self.stage, self.component, self.digests])


@dataclass(frozen=True)
class Graph:
    """An exported component: its ONNX file with any side files, and its reference samples."""

    spec: ComponentSpec
    files: Files
    samples: Files = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return digest_of(digests_of(self.files))

    @property
    def size(self) -> int:
        return sum(file.record.size for file in self.files.values())

    @property
    def inputs(self) -> dict[str, Any]:
        """Its part of a step's inputs."""
        side_files = digests_of(self.files)
        return {"graph": side_files.pop(self.spec.onnx), "weights": side_files}


def files_of(entry: Entry) -> dict[str, Stored]:
    """The files of a cache entry."""
    return {name: Stored(entry.folder / name, record) for name, record in entry.files.items()}


def digests_of(files: Files) -> dict[str, str]:
    return {name: file.record.sha256 for name, file in files.items()}


def spans_of(files: Files) -> dict[str, Span]:
    return {name: Span(file.path, 0, file.record.size) for name, file in files.items()}
