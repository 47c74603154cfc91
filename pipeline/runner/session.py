"""What all steps of one run share: the cache, the executor, and the results so far."""

from __future__ import annotations

import functools
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pipeline.config import Config
from pipeline.errors import StageError
from pipeline.runner.task import Cancelled, Executor, Task
from pipeline.stages.step import Facts, Step
from pipeline.store.cache import Cache, Entry


class Session:
    def __init__(self, cache: Cache, scratch: Path, make_executor: Callable[[], Executor]) -> None:
        self.cache = cache
        self.began = time.monotonic()
        #: By key, what this run has itself made or failed to make. Neither is tried twice.
        self.settled: dict[str, Entry | Exception] = {}
        self._scratch = scratch
        self._make_executor = make_executor
        self._executor: Executor | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def new_folder(self) -> Path:
        """A folder that lasts as long as the run."""
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def executor(self) -> Executor:
        """Made on demand: a run with nothing to do starts no process."""
        with self._lock:
            self.pause(0)
            self._executor = self._executor or self._make_executor()
            return self._executor

    def execute(self, step: Step, config: Config, on_start: Callable[[], object], *arguments: object) -> Facts:
        """Run a step's action in a worker."""
        limit = config.limits.memory_mb
        action = functools.partial(step.action, *arguments)
        label = "loading and running the model" if step.stage == "capture" else step.label.replace("trace", "export", 1)
        task = Task(
            label,
            action,
            step.preloads,
            step.memory,
            step.gpu,
            limit and limit << 20,
            config.limits.seconds,
            step.alone,
            step.model_memory,
        )
        facts = self.executor().run(task, on_start)
        if changed := [each.path for each in step.reads if not each.stands(self.cache.digests)]:
            raise StageError(f"{changed[0]} changed while {label} read it.\nRun the same command again.")
        return facts

    def pause(self, seconds: float) -> None:
        """Wait a little, unless the run is being stopped."""
        if self._stopping.wait(seconds):
            raise Cancelled

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
        if self._executor is not None:
            self._executor.close()
