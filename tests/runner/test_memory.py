"""Which tasks the local executor lets run side by side."""

import contextlib
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from pipeline.runner import memory
from pipeline.runner.local import LocalExecutor
from pipeline.runner.task import Task
from pipeline.steps import Demands
from tests.support import wait_for

MIB = 1 << 20


def test_a_model_is_not_loaded_again_beside_the_build_that_it_made_room_for(tmp_path, monkeypatch):
    """A build of 600 MiB and a model of 600 MiB each fit with their workers, and do not fit together."""
    monkeypatch.setattr(memory, "total", lambda: 2000 * MIB)
    monkeypatch.setattr(memory, "held_by", lambda pid: 600 * MIB)
    executor, starts = LocalExecutor(tmp_path, jobs=2), {}

    def run(label, action, preloads, need):
        task = Task(label, action, Demands(need, preloads=preloads), None, 300)
        executor.run(task, lambda: starts.update({label: time.monotonic()}))

    with contextlib.closing(executor), ThreadPoolExecutor(1) as thread:
        run("first export", dict, [Path.cwd], 0)
        build = thread.submit(run, "build", functools.partial(time.sleep, 1), [], 600 * MIB)
        wait_for(lambda: "build" in starts)
        run("second export", dict, [Path.cwd], 0)
        build.result()
    assert starts["second export"] - starts["build"] >= 1


def test_a_step_on_the_gpu_does_not_load_a_second_model_beside_the_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "total", lambda: 2000 * MIB)
    monkeypatch.setattr(memory, "held_by", lambda pid: 700 * MIB)
    with contextlib.closing(LocalExecutor(tmp_path, jobs=2)) as executor:
        before = set(psutil.Process().children())
        executor.run(Task("export", dict, Demands(preloads=[Path.cwd]), None, 300), lambda: None)
        (host,) = set(psutil.Process().children()) - before
        executor.run(Task("verify", dict, Demands(0, "sm89", [Path.cwd], 700 * MIB), None, 300), lambda: None)
        assert not host.is_running()


def test_the_tasks_that_wait_are_grouped_so_that_a_model_is_loaded_least_often(tmp_path, monkeypatch):
    """Each build needs the model's room. Taken as they came, the model would be loaded three times."""
    monkeypatch.setattr(memory, "total", lambda: 2000 * MIB)
    monkeypatch.setattr(memory, "held_by", lambda pid: 600 * MIB)
    executor = LocalExecutor(tmp_path, jobs=2)
    order = []

    def run(label, action=dict):
        demands = Demands(600 * MIB) if label == "build" else Demands(preloads=[Path.cwd])
        executor.run(Task(label, action, demands, None, 300), lambda: order.append(label))

    gate = tmp_path / "gate"
    os.mkfifo(gate)
    with contextlib.closing(executor), ThreadPoolExecutor(5) as threads:
        tasks = [threads.submit(run, "export", gate.read_text)]
        wait_for(lambda: order)
        tasks += [threads.submit(run, label) for label in ("build", "export", "build", "export")]
        wait_for(lambda: len(executor._waiting) == 4)
        gate.write_text("")
        for task in tasks:
            task.result()
    assert order == ["export"] * 3 + ["build"] * 2
