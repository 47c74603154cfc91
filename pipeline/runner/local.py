"""Running tasks in child processes on this machine, under limits on memory and time."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import cgroup, log
from pipeline.errors import StageError
from pipeline.runner import children, memory
from pipeline.runner.task import BASE_MEMORY, Cancelled, Task

_POLL_SECONDS = 0.01
#: The share of the machine's memory that one step may take.
_STEP_SHARE = 0.9
#: The share that steps are planned to take together.
_PLANNED_SHARE = 0.75
#: The share that a model is taken to need until it has been loaded once.
_UNSEEN_MODEL_SHARE = 0.6
#: With less than this free, the machine is about to stall. A small container keeps a tenth of its memory instead.
_LAST_RESERVE = 256 << 20


@dataclass(eq=False)
class _Host:
    """A process that holds a loaded model. Forking a worker from it saves importing torch and loading again."""

    process: subprocess.Popen[bytes]
    folder: Path
    relay: children.Relay
    users: int = 0


class _HostSpent(Exception):
    """The host cannot fork, and has taken another task for itself."""

    def __init__(self, host: _Host) -> None:
        self.host = host


@dataclass(eq=False)
class _Running:
    task: Task
    rank: int
    host_key: bytes | None
    held: int = 0
    peak: int = 0
    began: float = field(default_factory=time.monotonic)


class LocalExecutor:
    def __init__(self, scratch: Path, jobs: int | None = None) -> None:
        self._scratch = scratch
        self._jobs = jobs or cgroup.cpus()
        self._total = memory.total()
        self._reserve = min(_LAST_RESERVE, self._total // 10)
        self._changed = threading.Condition()
        self._running: list[_Running] = []
        #: For each task that waits for room, the key of its host.
        self._waiting: list[bytes | None] = []
        self._hosts: dict[bytes, _Host] = {}
        #: The memory that each host held, which it needs again if it was dropped.
        self._host_sizes: dict[bytes, int] = {}
        self._closed = False
        # Linux signals a child when the thread that started it ends, so one lasting thread starts them all.
        self._starter = ThreadPoolExecutor(1)

    def run(self, task: Task, on_start: Callable[[], object]) -> object:
        # CUDA does not survive a fork, and only Linux forks safely once libraries have started threads.
        host_key = (
            _dump(task.demands.preloads[0])
            if task.demands.preloads and sys.platform == "linux" and not task.demands.gpu
            else None
        )
        with self._admitted(task, host_key) as running:
            on_start()
            folder, status = self._forked(running, host_key) if host_key else self._fresh(running)
        log.record(log.VERBOSE, f"{task.label}: its process held at most {running.peak >> 20} MiB")
        return children.outcome(task.label, folder, status)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)
            while self._hosts:
                children.stop(self._hosts.popitem()[1].process)
        self._starter.shutdown()

    @contextlib.contextmanager
    def _admitted(self, task: Task, host_key: bytes | None) -> Iterator[_Running]:
        with self._changed:
            self._waiting.append(host_key)
            while not self._closed and not self._has_room(task, host_key):
                self._changed.wait(0.25)
            self._waiting.remove(host_key)
            if self._closed:
                raise Cancelled
            taken = {running.rank for running in self._running}
            running = _Running(task, next(rank for rank in itertools.count() if rank not in taken), host_key)
            self._running.append(running)
        try:
            yield running
        finally:
            with self._changed:
                self._running.remove(running)
                self._changed.notify_all()

    def _has_room(self, task: Task, host_key: bytes | None) -> bool:
        # Two builds on one GPU would spoil each other's timing of kernels.
        clashes = any(
            task.demands.alone or running.task.demands.alone or (task.demands.gpu and running.task.demands.gpu)
            for running in self._running
        )
        if clashes or len(self._running) >= self._jobs:
            return False
        # Loading a large model takes a minute. So a dropped one waits for the tasks that it made room for, and a
        # loaded one is not dropped while a task waits for it.
        was_dropped = host_key in self._host_sizes and host_key not in self._hosts
        if was_dropped and None in self._waiting:
            return False
        if self._fits(task, host_key):
            return True
        if self._running or (host_key not in self._hosts and any(key in self._hosts for key in self._waiting)):
            return False
        # It runs alone. A model that it does not need is dropped, and loaded again if a later step needs it.
        for key in [key for key, host in self._hosts.items() if key != host_key and not host.users]:
            children.stop(self._hosts.pop(key).process)
        return True

    def _fits(self, task: Task, host_key: bytes | None) -> bool:
        need = _need(task, host_key)
        planned = sum(_need(running.task, running.host_key) for running in self._running)
        # A host that is still to load its model holds little now, so what counts is what it will hold.
        hosts = {host_key, *self._hosts, *(running.host_key for running in self._running)}
        planned += sum(self._host_sizes.get(key, int(_UNSEEN_MODEL_SHARE * self._total)) for key in hosts if key)
        return planned + need <= _PLANNED_SHARE * self._total and need + self._reserve <= memory.available()

    def _write(self, task: Task) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "task").write_bytes(pickle.dumps(task.action))
        (folder / "preloads").write_bytes(pickle.dumps([_dump(call) for call in task.demands.preloads]))
        (folder / "next_preloads").write_bytes(pickle.dumps([_dump(call) for call in task.demands.next_preloads]))
        (folder / "output").touch()
        return folder

    def _fresh(self, running: _Running) -> tuple[Path, int]:
        folder = self._write(running.task)
        process = self._starter.submit(children.start, "worker", folder).result()
        try:
            return folder, self._watch(running, [children.Relay(folder)], process.poll, lambda: process.pid)
        finally:
            children.stop(process)

    def _forked(self, running: _Running, key: bytes) -> tuple[Path, int]:
        while True:
            try:
                return self._through_host(running, key)
            except _HostSpent as spent:
                while spent.host.process.poll() is None:
                    if self._closed:
                        raise Cancelled from None
                    time.sleep(_POLL_SECONDS)
                running.began = time.monotonic()

    def _through_host(self, running: _Running, key: bytes) -> tuple[Path, int]:
        folder = self._write(running.task)
        with self._changed:
            if key in self._hosts and self._hosts[key].process.poll() is not None:
                children.stop(self._hosts.pop(key).process)
            if key not in self._hosts:
                home = Path(tempfile.mkdtemp(dir=self._scratch))
                self._hosts[key] = _Host(
                    self._starter.submit(children.start, "host", home).result(), home, children.Relay(home)
                )
            host = self._hosts[key]
            host.users += 1
            children.send(host.process, json.dumps(str(folder)).encode())

        def status() -> int | None:
            own = children.read_number(folder / "exit")
            hosts = host.process.poll()
            if (host.folder / "spent").exists() and not (folder / "pid").exists():
                raise _HostSpent(host)
            return hosts if own is None else own

        def pid() -> int:
            return children.read_number(folder / "pid") or host.process.pid

        try:
            return folder, self._watch(running, [host.relay, children.Relay(folder)], status, pid)
        except _HostSpent:
            raise
        except BaseException:
            with contextlib.suppress(ProcessLookupError, _HostSpent):
                if status() is None:
                    os.kill(pid(), signal.SIGKILL)
            raise
        finally:
            with self._changed:
                host.users -= 1
                held = running.peak if host.process.poll() is not None else memory.held_by(host.process.pid)
                self._host_sizes[key] = max(self._host_sizes.get(key, 0), held)

    def _watch(
        self, running: _Running, relays: list[children.Relay], status: Callable[[], int | None], pid: Callable[[], int]
    ) -> int:
        prefix = f"worker {running.rank}, {running.task.label}"
        try:
            for tick in itertools.count():
                if (ended := status()) is not None:
                    break
                if self._closed:
                    raise Cancelled
                if tick % 4 == 0:
                    running.held = memory.held_by(pid())
                    running.peak = max(running.peak, running.held)
                    self._enforce_limits(running)
                if tick % 20 == 0:
                    for relay in relays:
                        relay.drain(prefix)
                time.sleep(_POLL_SECONDS)
        finally:
            for relay in relays:
                relay.drain(prefix, last=relay is relays[-1])
        assert ended is not None
        return ended

    def _enforce_limits(self, running: _Running) -> None:
        task = running.task
        used = f"{running.held >> 20:,} MiB"
        limit = task.memory_limit or int(_STEP_SHARE * self._total)
        if running.held > limit:
            raise StageError(
                f"{task.label} was stopped: it took {used} of memory, above the limit of {limit >> 20:,} MiB.",
                "Raise limits.memory_mb, narrow the axes, or divide the model into smaller components."
                + memory.container_note(),
            )
        if memory.available() < self._reserve and running.held >= max(running.held for running in self._running):
            raise StageError(
                f"{task.label} was stopped at {used}, because the machine is out of memory.",
                "Close other programs, pass --jobs 1, or divide the model into smaller components."
                + memory.container_note(),
            )
        if time.monotonic() - running.began > task.time_limit:
            raise StageError(
                f"{task.label} was stopped: it passed the time limit of {task.time_limit:g} seconds.",
                "Raise limits.seconds.",
            )


def _need(task: Task, host_key: bytes | None) -> int:
    """The bytes that a task adds. Without a host, as on a GPU, it loads a model of its own."""
    return BASE_MEMORY + task.demands.memory + (0 if host_key else task.demands.model_memory)


def _dump(call: object) -> bytes:
    """Pickle without back-references, so that equal calls give equal bytes and so share a host."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True
    pickler.dump(call)
    return buffer.getvalue()
