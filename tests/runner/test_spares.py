"""Workers that start while another task runs, ahead of their own."""

import contextlib
import functools
import importlib
import os
import signal

import psutil
import pytest

from pipeline.runner import memory
from pipeline.runner.local import LocalExecutor
from pipeline.runner.task import Task
from pipeline.stages.step import Startup
from tests.support import wait_for

STARTUP = Startup(functools.partial(importlib.import_module, "wave"))


def run(executor, action=os.getpid, need=0, **settings):
    return executor.run(Task("task", action, (), need, None, None, 60, **settings), lambda: None)


def spares_left_by_a_task(executor):
    before = set(psutil.Process().children())
    run(executor, spares=[STARTUP, STARTUP])
    return list(set(psutil.Process().children()) - before)


@pytest.fixture
def executor(tmp_path):
    with contextlib.closing(LocalExecutor(tmp_path, jobs=2)) as made:
        yield made


def test_a_spare_serves_one_task_with_its_own_startup(executor):
    (spare,) = spares_left_by_a_task(executor)
    assert run(executor) != spare.pid
    assert run(executor, startup=Startup(STARTUP.imports, fixed_addresses=True)) != spare.pid
    assert run(executor, startup=STARTUP) == spare.pid
    assert run(executor, startup=STARTUP) != spare.pid


def test_one_job_starts_no_spare(tmp_path):
    with contextlib.closing(LocalExecutor(tmp_path, jobs=1)) as executor:
        assert spares_left_by_a_task(executor) == []


def test_a_spare_that_died_is_replaced(executor):
    (spare,) = spares_left_by_a_task(executor)
    spare.send_signal(signal.SIGKILL)
    wait_for(lambda: spare.status() == psutil.STATUS_ZOMBIE)
    assert run(executor, startup=STARTUP) != spare.pid


def test_a_spare_ends_with_the_run(executor):
    (spare,) = spares_left_by_a_task(executor)
    executor.close()
    assert not spare.is_running()


def test_a_spare_gives_way_to_a_task_that_needs_all_the_memory(executor):
    (spare,) = spares_left_by_a_task(executor)
    run(executor, need=memory.total())
    assert not spare.is_running()


def test_an_import_that_fails_is_left_to_the_task(executor):
    assert run(executor, dict, startup=Startup(functools.partial(importlib.import_module, "no_such_module"))) == {}
