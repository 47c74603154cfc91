"""What an executor is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from pipeline.errors import EnginesmithError, StageError
from pipeline.steps import Demands

#: What a worker needs before it touches a weight.
BASE_MEMORY = 400 << 20


class Cancelled(EnginesmithError):
    """The run is being stopped."""


class Killed(StageError):
    """A step's process was killed from outside, so the step itself may be sound."""


@dataclass(frozen=True)
class Task:
    """A job's action with its arguments bound, under the config's `limits`."""

    label: str
    action: Callable[[], object]
    demands: Demands
    memory_limit: int | None
    time_limit: float


class Executor(Protocol):
    def run(self, task: Task, on_start: Callable[[], object]) -> object:
        """Run a task in another process and return what its action did, as JSON.

        Several threads may call this at once."""

    def close(self) -> None:
        """Stop all that runs. Calls of `run` raise `Cancelled` from then on."""
