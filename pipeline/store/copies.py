"""Copying large files."""

from __future__ import annotations

import contextlib
import shutil
import sys
from pathlib import Path

_FICLONE = 0x40049409


def copy_file(source: Path, destination: Path) -> None:
    """On Btrfs, XFS and the like, the two share their blocks until one is written to. Unlike links, they stay apart."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError), source.open("rb") as original, destination.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
            return
    shutil.copyfile(source, destination)
