"""Running tasks on a Ray cluster. Ray places and retries them; on its node, each runs as it would locally.

The nodes share the cache, the output folder and the model's files, at the same paths.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import errors, log
from pipeline.config.values import GPU_ARCHITECTURES
from pipeline.errors import EnginesmithError, InputError, StageError, summary
from pipeline.runner.local import LocalExecutor
from pipeline.runner.task import BASE_MEMORY, Cancelled, Killed, Task
from pipeline.store import tools

_RETRIES = 3
#: Keys are made on the machine that starts the run, so a node with other versions would store its results falsely.
_MUST_AGREE = (
    "torch",
    "onnx",
    "onnxscript",
    "onnx-ir",
    "onnxruntime",
    "transformers",
    "numpy",
    "tensorrt-rtx",
    "polygraphy",
)
_ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class _Setting:
    """What a node needs to know of the run."""

    scratch: Path
    cwd: Path
    level: str
    software: Mapping[str, str]


class RayExecutor:
    def __init__(self, scratch: Path, jobs: int | None, accelerator_types: Mapping[str, str]) -> None:
        try:
            import ray
        except ImportError as error:
            raise InputError(
                "--executor ray needs Ray.", "Install the version that the cluster has: pip install ray==VERSION."
            ) from error
        self._ray: Any = ray
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            self._connect()
        self._setting = _Setting(scratch, Path.cwd(), log.get_level(), _software())
        self._accelerator_types = accelerator_types
        self._slots = threading.Semaphore(jobs) if jobs else contextlib.nullcontext()
        self._changed = threading.Condition()
        self._waiting = 0
        self._closed = False

    def run(self, task: Task, on_start: Callable[[], object]) -> object:
        with self._slots:
            with self._changed:
                if self._closed:
                    raise Cancelled
                self._waiting += 1
            try:
                on_start()
                lines, data, failure = self._await(task)
            finally:
                with self._changed:
                    self._waiting -= 1
                    self._changed.notify_all()
        for level, line in lines:
            log.record(level, line)
        if failure:
            raise errors.from_json(failure)
        return data

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._waiting)
        if self._connected_here:
            self._connected_here = False
            self._ray.shutdown()

    def placement(self, task: Task) -> dict[str, object]:
        """The resources to ask for. Asking for what no node has would wait for ever."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        options: dict[str, object] = {"num_cpus": 1}
        if task.demands.gpu:
            offered = sorted(
                {key.removeprefix(_ACCELERATOR) for node in nodes for key in node if key.startswith(_ACCELERATOR)}
            )
            fitting = [
                name for name in offered if GPU_ARCHITECTURES.get(name.upper().partition("-")[0]) == task.demands.gpu
            ]
            # A type that the config names is asked for even if no node has it yet, so that the autoscaler adds one.
            chosen = self._accelerator_types.get(task.demands.gpu) or next(iter(fitting), None)
            if chosen is None:
                raise InputError(
                    f"{task.label} needs a GPU of the architecture {task.demands.gpu}, but the cluster has "
                    f"{', '.join(offered) or 'no GPU'}.",
                    f"Add such a node, or name its type in ray.accelerator_types.{task.demands.gpu}.",
                )
            options |= {"num_gpus": 1, "accelerator_type": chosen}
            nodes = [node for node in nodes if _ACCELERATOR + chosen in node]
        largest = max((node.get("memory", 0) for node in nodes if node.get("CPU")), default=0)
        # Each step loads the model for itself. The sum is a guess, so if no node has that much, the largest tries.
        need = BASE_MEMORY + task.demands.memory + task.demands.model_memory
        return options | ({"memory": min(need, int(largest))} if largest else {})

    def _connect(self) -> None:
        # "auto" joins a running cluster and never starts one. Ray would take over our signal handlers for good.
        address = os.environ.get("RAY_ADDRESS") or "auto"
        handler = signal.getsignal(signal.SIGTERM)
        try:
            self._ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"no Ray cluster answers at '{address}' ({summary(error)}).",
                "Start one with `ray start --head`, or set RAY_ADDRESS.",
            ) from error
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    def _await(self, task: Task) -> Any:
        ray = self._ray
        remote = ray.remote(max_retries=_RETRIES, retry_exceptions=[Killed], **self.placement(task))(_on_node)
        reference = remote.options(name=task.label).remote(task, self._setting)
        while not ray.wait([reference], timeout=0.2)[0]:
            if self._closed:
                ray.cancel(reference, force=True)
                raise Cancelled
        try:
            return ray.get(reference)
        except ray.exceptions.RayError as error:
            log.detail.error("%s", error)
            raise StageError(
                f"{task.label} failed on the cluster: {summary(getattr(error, 'cause', None) or error)}",
                "Finished steps are kept. Check that every node has enginesmith installed, and enough memory.",
            ) from error


def _on_node(task: Task, setting: _Setting) -> tuple[list[tuple[int, str]], object, dict[str, str] | None]:
    """Returns the lines that were logged, and the task's data or its failure."""
    lines: list[tuple[int, str]] = []
    node = socket.gethostname()

    class Keep(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append((record.levelno, f"[{node}] {record.getMessage()}"))

    log.override_level(setting.level)
    with log.to_handler(Keep()):
        try:
            _assert_fit(node, setting)
            with contextlib.closing(LocalExecutor(setting.scratch, jobs=1)) as executor:
                return lines, executor.run(task, lambda: None), None
        except Killed:
            raise
        except EnginesmithError as error:
            return lines, None, errors.to_json(error)


def _assert_fit(node: str, setting: _Setting) -> None:
    if not setting.scratch.is_dir():
        raise InputError(
            f"the node {node} does not see the cache at {setting.scratch.parent.parent.parent}.",
            "Put the cache, the output folder and the model on storage that every node mounts at the same path.",
        )
    own = _software()
    for name, version in setting.software.items():
        if own.get(name, version) != version:
            raise InputError(
                f"the node {node} has {name} {own[name]:.20}, but the machine that started the run has {version:.20}.",
                "Install the same versions everywhere.",
            )
    with contextlib.suppress(OSError):
        os.chdir(setting.cwd)


def _software() -> dict[str, str]:
    return {"enginesmith": tools.own_code(), **tools.versions(*_MUST_AGREE)}
