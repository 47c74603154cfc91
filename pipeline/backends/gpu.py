"""The machine's GPU, asked of the CUDA driver so that neither torch nor TensorRT is imported."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

from pipeline import cuda

_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class Gpu:
    name: str
    #: The compute capability as one number: 89 for 8.9.
    capability: int
    #: The latest CUDA that the driver serves: 12080 for 12.8.
    driver: int

    @property
    def architecture(self) -> str:
        return f"sm{self.capability}"

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture})"


@functools.cache
def find_gpu() -> Gpu | None:
    """The first visible GPU, which is the one that builds and runs. `CUDA_VISIBLE_DEVICES` picks another.

    This starts the driver, so a process that forks workers must not ask.
    """
    if (library := cuda.driver()) is None:
        return None
    device, major, minor, driver = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    failed = (
        library.cuInit(0)
        or library.cuDeviceGet(ctypes.byref(device), 0)
        or library.cuDeviceGetName(name, len(name), device)
        or library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or library.cuDriverGetVersion(ctypes.byref(driver))
    )
    return None if failed else Gpu(name.value.decode(errors="replace"), major.value * 10 + minor.value, driver.value)
