"""What an executor is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from pipeline.errors import EnginesmithError, StageError
from pipeline.stages.step import Facts

#: What a worker needs before it touches a weight.
BASE_MEMORY = 400 << 20


class Cancelled(EnginesmithError):
    """The run is being stopped."""


class Killed(StageError):
    """A step's process was killed from outside, so the step itself may be sound."""


@dataclass(frozen=True)
class Task:
    """A step's action with its arguments bound. The other fields are those of `Step` and of the config's `limits`."""

    label: str
    action: Callable[[], Facts]
    preloads: Sequence[Callable[[], object]]
    memory: int
    gpu: str | None
    memory_limit: int | None
    time_limit: float
    alone: bool = False
    model_memory: int = 0


class Executor(Protocol):
    def run(self, task: Task, on_start: Callable[[], object]) -> Facts:
        """Run a task in another process and wait for it. Several threads may call this at once."""

    def close(self) -> None:
        """Stop all that runs. Calls of `run` raise `Cancelled` from then on."""
