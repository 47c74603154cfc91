"""The child's side. A worker runs one task; a host makes a task's preloads, and forks a worker for each such task.

A task has a folder: `task` holds it, `output` takes what it prints, and `result` what it returned or raised. For a
forked worker, the host adds `pid` and `exit`.

CUDA does not survive a fork. So a host whose preloads have started the driver forks nothing: it runs one task itself,
and ends. The file `spent` in its own folder tells the other tasks to wait for a new host.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import faulthandler
import gc
import json
import logging
import os
import pickle
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pydantic import TypeAdapter

from pipeline import cuda, errors, log

#: Starts a line of the output that is a log record.
RECORD_MARK = "\x1e"
#: The exit status of a worker that could not even write its result.
DISK_FULL = errno.ENOSPC
_PR_SET_PDEATHSIG = 1
_STACK_BYTES = 256 << 20


def main(mode: str, parent: str, level: str, folder: str) -> NoReturn:
    _die_with(int(parent))
    faulthandler.enable()
    log.override_level(level)
    log.logger.addHandler(_Forward())
    log.logger.propagate = False
    # Importing torch makes millions of objects that live on, and scanning them again and again takes seconds.
    gc.set_threshold(200_000, 50, 100)
    # A model's code that reads standard input must find it empty.
    commands = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if mode == "host":
        _serve(commands, Path(folder))
    _work(Path(folder), preloaded=False)


def _serve(commands: int, home: Path) -> NoReturn:
    """Take task folders from a pipe, one a line, until it closes."""
    done: dict[bytes, BaseException | None] = {}
    children: dict[int, Path] = {}
    pending = b""
    while True:
        while children and _reap(children, os.WNOHANG):
            pass
        if b"\n" not in pending and select.select([commands], [], [], 0.005 if children else None)[0]:
            if not (received := os.read(commands, 1 << 16)):
                os._exit(0)
            pending += received
        if b"\n" in pending:
            line, _, pending = pending.partition(b"\n")
            folder = Path(json.loads(line))
            failure = _preload(folder / "preloads", done)
            if cuda.has_started():
                while children:
                    _reap(children, 0)
                _run_here(home, folder, failure)
            children[_fork(folder, failure)] = folder
            if failure is None:
                _preload(folder / "next_preloads", done)


def _reap(children: dict[int, Path], options: int) -> bool:
    pid, status = os.waitpid(-1, options)
    if pid in children:
        _write_number(children.pop(pid) / "exit", os.waitstatus_to_exitcode(status))
    return bool(pid)


def _run_here(home: Path, folder: Path, failure: BaseException | None) -> NoReturn:
    _write_number(folder / "pid", os.getpid())
    _write_number(home / "spent", 1)
    if failure is not None:
        _finish(folder, _describe(failure))
    _work(folder, preloaded=True)


def _preload(calls: Path, done: dict[bytes, BaseException | None]) -> BaseException | None:
    for call in pickle.loads(calls.read_bytes()):
        if call not in done:
            try:
                done[call] = None
                pickle.loads(call)()
            except BaseException as error:  # noqa: BLE001 (each worker that needs it reports it)
                done[call] = error
            gc.freeze()
        if done[call] is not None:
            return done[call]
    return None


def _fork(folder: Path, failure: BaseException | None) -> int:
    host = os.getpid()
    _flush()
    if pid := os.fork():
        _write_number(folder / "pid", pid)
        return pid
    _die_with(host)
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    if failure is not None:
        _finish(folder, _describe(failure))
    # OpenMP's threads do not survive a fork, and the thread that owned them would wait for them forever.
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_work, args=(folder,), kwargs={"preloaded": True})
    thread.start()
    thread.join()
    os._exit(1)


def _work(folder: Path, *, preloaded: bool) -> NoReturn:
    try:
        for call in () if preloaded else pickle.loads((folder / "preloads").read_bytes())[:1]:
            pickle.loads(call)()
        action: Callable[[], object] = pickle.loads((folder / "task").read_bytes())
        result = json.dumps({"data": TypeAdapter(Any).dump_python(action(), mode="json")})
    except BaseException as error:  # noqa: BLE001 (the parent raises it again)
        result = _describe(error)
    _finish(folder, result)


def _describe(error: BaseException) -> str:
    with contextlib.suppress(OSError):
        traceback.print_exception(error)
    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < 20:
        chain.append(chain[-1].__cause__)
    if any(isinstance(cause, MemoryError) or "can't allocate memory" in str(cause) for cause in chain):
        return json.dumps({"unexpected": "it ran out of memory"})
    if isinstance(error, OSError):
        error = errors.from_os_error(error)
    if isinstance(error, errors.EnginesmithError):
        return json.dumps({"error": errors.to_json(error)})
    return json.dumps({"unexpected": errors.summary(error)})


def _finish(folder: Path, result: str) -> NoReturn:
    """Leave at once. Shutting down an interpreter that holds torch takes a second, and gains nothing."""
    _flush()
    try:
        (folder / "result").write_text(result, encoding="utf-8")
    except OSError:
        os._exit(DISK_FULL)
    os._exit(0)


def _write_number(path: Path, number: int) -> None:
    try:
        path.write_text(f"{number}\n")
    except OSError:
        os._exit(DISK_FULL)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _die_with(parent: int) -> None:
    """End when the parent does, even by `kill -9`; and be the first to go if the machine runs out of memory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_wait_for, args=(parent,), daemon=True).start()


def _wait_for(parent: int) -> None:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = f"\n{RECORD_MARK}{json.dumps([record.levelno, record.name, record.getMessage()])}\n"
        with contextlib.suppress(OSError):
            os.write(2, line.encode())
