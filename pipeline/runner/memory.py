"""How much memory the machine has, and how much a process holds."""

from __future__ import annotations

import psutil

from pipeline import cgroup


def total() -> int:
    """The machine's memory, or the container's if that is less."""
    return min(size for size in (psutil.virtual_memory().total, cgroup.memory_limit()) if size is not None)


def available() -> int:
    return min(size for size in (psutil.virtual_memory().available, cgroup.memory_available()) if size is not None)


def container_note() -> str:
    """A sentence to add to a failure for lack of memory, where the limit is not the machine's."""
    if (size := total()) == psutil.virtual_memory().total:
        return ""
    return f"\nThe container (cgroup) of this run is limited to {size >> 20:,} MiB of memory. Raising that helps too."


def held_by(pid: int) -> int:
    """The bytes that only ending the process would free. Pages mapped from files do not count."""
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return info.rss - getattr(info, "shared", 0)
