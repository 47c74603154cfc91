"""The parent's side of a worker or host: starting it, relaying its output, and reading how it ended."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from pipeline import errors, log
from pipeline.errors import StageError
from pipeline.runner import memory, worker
from pipeline.runner.task import Killed

# The path is set by hand, because `-m` would put the working folder first, where a user's `pipeline.py` may lie.
_BOOTSTRAP = (
    "import sys; count = int(sys.argv[1]); sys.path[:] = sys.argv[2 : 2 + count]; arguments = sys.argv[2 + count :]; "
    "del sys.argv[1:]; from pipeline.runner.worker import main; main(*arguments)"
)
#: Those libraries warn of things that are no fault, such as a missing GPU. Their real failures become our errors.
_CHATTY = ("pipeline.tensorrt", "pipeline.polygraphy")
#: Where the user's environment says nothing else.
_DEFAULTS = {
    # By itself, an idle thread of torch spins for milliseconds, on a core that the step beside it needs.
    "GOMP_SPINCOUNT": "10000",
    # Huge pages for large tensors. On a virtual machine, faulting in small ones takes five times as long.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def start(mode: str, folder: Path) -> subprocess.Popen[bytes]:
    """Start a child in a session of its own, so that Ctrl-C reaches the parent alone, which then stops it."""
    paths = [str(Path(entry).absolute()) for entry in sys.path]
    paths += [home for home in [str(Path(errors.__file__).parent.parent)] if home not in paths]
    level = min(log.get_level(), "verbose", key=log.LEVELS.__getitem__)
    command = [
        sys.executable,
        "-u",
        "-c",
        _BOOTSTRAP,
        str(len(paths)),
        *paths,
        mode,
        str(os.getpid()),
        level,
        str(folder),
    ]
    settings = {
        # So that a model that iterates over a set of names loads the same way each time.
        "PYTHONHASHSEED": "0",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    with (folder / "output").open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**_DEFAULTS, **os.environ, **settings},
            start_new_session=True,
        )


def send(process: subprocess.Popen[bytes], line: bytes) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # If the child has died, its exit status says how.
        os.write(process.stdin.fileno(), line + b"\n")


def stop(process: subprocess.Popen[bytes]) -> None:
    """Kill a child with all that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if sys.platform != "win32":
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.wait()
    if process.stdin:
        with contextlib.suppress(OSError):
            process.stdin.close()


class Relay:
    """Passes what a child has printed on to the log."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "output"
        self._offset = 0
        self._lock = threading.Lock()

    def drain(self, prefix: str, *, last: bool = False) -> None:
        with self._lock, self._path.open("rb") as output:
            output.seek(self._offset)
            data = output.read()
            data = data if last else data[: data.rfind(b"\n") + 1]
            self._offset += len(data)
        for line in filter(str.strip, data.decode(errors="replace").split("\n")):
            level = logging.DEBUG
            name = ""
            message = line.rstrip()
            if line.startswith(worker.RECORD_MARK):
                with contextlib.suppress(ValueError):
                    level, name, message = json.loads(line[1:])
            log.record(min(level, log.VERBOSE) if name in _CHATTY else level, f"[{prefix}] {message}")


def read_number(path: Path) -> int | None:
    try:
        text = path.read_text()
    except FileNotFoundError:
        return None
    return int(text) if text.endswith("\n") else None


def outcome(label: str, folder: Path, status: int) -> object:
    """The data of a task that has ended, or its failure raised again."""
    if status == worker.DISK_FULL:
        raise errors.from_os_error(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)))
    if status != 0 or not (folder / "result").exists():
        kind = Killed if status < 0 and signal.Signals(-status).name in ("SIGKILL", "SIGTERM") else StageError
        raise kind(f"{label} failed: {_death(status)}", "Finished steps are kept, and pipeline.log has its last words.")
    result = json.loads((folder / "result").read_bytes())
    if "unexpected" in result:
        raise StageError(f"{label} failed: {result['unexpected']}.", "pipeline.log has the whole traceback.")
    if "error" in result:
        raise errors.from_json(result["error"])
    return result["data"]


def _death(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status} before it was done."
    name = signal.Signals(-status).name
    if name == "SIGKILL":
        cause = "its process was killed (SIGKILL), most likely for running out of memory. Try --jobs 1."
        return cause + memory.container_note()
    return f"its process crashed with {name} ({signal.strsignal(-status)})."
