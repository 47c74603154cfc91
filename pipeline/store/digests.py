"""SHA-256 digests of files, remembered while a file stands untouched."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from pipeline.contract.files import FileRecord, Span
from pipeline.store.atomic import write_file

#: Hashing a smaller file takes no longer than looking it up.
_WORTH_REMEMBERING = 1 << 18
#: The kernel stamps files from a clock that ticks every 10 ms at worst.
_CLOCK_TICK = 0.012
#: Some file systems keep whole seconds only, and FAT every second one.
_COARSE_TICK = 2.0


@dataclass(frozen=True)
class Digests:
    folder: Path

    def of(self, path: Path) -> FileRecord:
        """A file's size and digest. One is remembered only while size, mtime, ctime and inode all stand."""
        status = path.stat()
        if status.st_size < _WORTH_REMEMBERING or os.name == "nt":  # On Windows, ctime is the time of creation.
            return FileRecord(status.st_size, Span(path, 0, status.st_size).sha256())
        note = self.folder / f"{status.st_dev}-{status.st_ino}"
        with contextlib.suppress(OSError, ValueError):
            signature, digest = note.read_text().split()
            if signature == stamp_of(status) and len(digest) == 64:
                return FileRecord(status.st_size, digest)
        cacheable = _wait_for_clock_tick(status)
        digest = Span(path, 0, status.st_size).sha256()
        if cacheable and stamp_of(path.stat()) == stamp_of(status):
            with contextlib.suppress(OSError):  # A note that cannot be written costs only time.
                write_file(note, f"{stamp_of(status)} {digest}".encode())
        return FileRecord(status.st_size, digest)

    def of_span(self, span: Span) -> str:
        whole_file = span == Span.of(span.path)
        return self.of(span.path).sha256 if whole_file else span.sha256()

    def of_folder(self, folder: Path) -> dict[str, FileRecord]:
        return {path.name: self.of(path) for path in sorted(folder.iterdir()) if path.is_file()}


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def _wait_for_clock_tick(status: os.stat_result) -> bool:
    """Whether a write from now on is sure to change the ctime. Within one tick of the last write it would not."""
    age = time.time() - status.st_ctime
    if status.st_ctime_ns % 10_000_000 == 0:
        return age > _COARSE_TICK
    if age < _CLOCK_TICK:
        time.sleep(_CLOCK_TICK)
    return True
