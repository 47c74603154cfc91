"""The graph of steps. The stages build one, and the scheduler walks it without knowing any of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from pydantic import TypeAdapter

from pipeline.store.cache import Entry
from pipeline.store.output import Stored

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Step(Generic[T_co]):
    """A node of the graph, which gives a value."""

    name: str
    #: `None` for a step of the whole model.
    component: str | None
    #: Given the values of `needs`, says what there is to do. It runs in the command's own process, so it must be quick.
    prepare: Callable[[Values], Job[T_co] | Action[T_co] | Done[T_co]]
    needs: Sequence[Step[object]] = ()
    #: The stage that it serves, if it is no stage itself. `--force` goes by that. Reports do not list it: its time, and
    #: its failure, count towards the step of that stage and component that needs it.
    part_of: str | None = None
    #: It only passes values on, or finishes the work of others, so nothing is said of it.
    silent: bool = False
    #: For people, where the name and the component do not say enough.
    title: str | None = None

    @property
    def label(self) -> str:
        return self.title or " ".join(filter(None, (self.part_of or self.name, self.component)))


class Values(Protocol):
    def __call__(self, step: Step[T], /) -> T:
        """The value of a step that this one needs."""


@dataclass(frozen=True)
class Demands:
    """What a job wants of a machine."""

    #: A guess at its bytes, for deciding what runs side by side.
    memory: int = 0
    #: The architecture of the GPU that it needs.
    gpu: str | None = None
    #: Calls to make first, which several jobs can share: the first loads the model, and any others warm it up.
    preloads: Sequence[Callable[[], object]] = ()
    #: The bytes of that model.
    model_memory: int = 0
    #: Whether it measures time, so that no other job may run beside it.
    alone: bool = False
    #: Warm-ups that later jobs will ask for. The process that holds the model may make them while this one runs.
    next_preloads: Sequence[Callable[[], object]] = ()


@dataclass(frozen=True)
class Job(Generic[T_co]):
    """Work for another process, perhaps on another machine."""

    #: Writes files into the folder that it is given, and returns plain data or a dataclass. It must be picklable.
    action: Callable[[Path], object]
    #: Makes the step's value of those files and that data, whether they are new or come from the cache.
    result: Callable[[Entry], T_co]
    #: All that the result depends on, as JSON, under labels that read well before "changed". Without, it is not cached.
    inputs: Mapping[str, object] | None = None
    #: Why it runs, if it is not cached.
    reason: str = ""
    #: The files behind `inputs`. If one changes while the job runs, its result is dropped.
    reads: Sequence[Stored] = ()
    demands: Demands = Demands()
    #: Given a cached result, says why it cannot be used after all.
    stale: Callable[[Entry], str | None] = lambda _: None
    #: After a failed comparison, finds a sentence on its cause.
    diagnosis: Step[str] | None = None
    #: The rest of the graph follows from its value, so a dry run does it too, and caches nothing.
    in_dry_run: bool = False


@dataclass(frozen=True)
class Action(Generic[T_co]):
    """Work for the command's own process."""

    run: Callable[[], T_co]
    reason: str = ""
    #: What a dry run takes in its place. Without, a dry run stops here.
    dry: Done[T_co] | None = None


@dataclass(frozen=True)
class Done(Generic[T_co]):
    """A value that takes no work."""

    value: T_co
    reason: str = ""
    status: str = "cached"
    #: What `--force` does in its place.
    forced: Job[T_co] | Action[T_co] | None = None


def derived(
    name: str, component: str | None, make: Callable[[Values], T], needs: Sequence[Step[object]] = ()
) -> Step[T]:
    """A step whose value follows from those of others, with no effect. A dry run makes it too."""
    return Step(name, component, lambda values: Done(make(values)), needs, silent=True)


def data_of(entry: Entry, kind: type[T]) -> T:
    """What a job's action returned, as the type that it had."""
    return _adapter(kind).validate_python(entry.data)  # type: ignore[arg-type]


def files_of(entry: Entry) -> dict[str, Stored]:
    """The files that a job's action wrote."""
    return {name: Stored(entry.folder / name, record) for name, record in entry.files.items()}


@functools.cache
def _adapter(kind: type[T]) -> TypeAdapter[T]:
    return TypeAdapter(kind)
