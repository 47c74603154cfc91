"""A CUDA graph, through the driver.

Not through `torch.cuda.CUDAGraph`. Up to torch 2.10 at least, that puts the process's random generator into a state of
capture: `torch.randn` then fails in other threads, and after a capture that fails, for good.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable

from pipeline import cuda

#: Other threads may go on using CUDA during a capture.
_THREAD_LOCAL = 1


class CudaGraph:
    def __init__(self, enqueue: Callable[[int], None], stream: int) -> None:
        """Record what `enqueue` puts on a stream. It must allocate no memory."""
        driver = cuda.driver()
        assert driver is not None
        self._driver, self._executable = driver, ctypes.c_void_p()
        handle, graph = ctypes.c_void_p(stream), ctypes.c_void_p()
        _require(driver.cuStreamBeginCapture_v2(handle, _THREAD_LOCAL), "begin a capture")
        try:
            try:
                enqueue(stream)
            finally:
                ended = driver.cuStreamEndCapture(handle, ctypes.byref(graph))
            _require(ended, "capture the work")
            no_flags = ctypes.c_ulonglong(0)
            _require(
                driver.cuGraphInstantiateWithFlags(ctypes.byref(self._executable), graph, no_flags), "make a graph"
            )
        finally:
            if graph:
                driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable)

    def launch(self, stream: int) -> None:
        _require(self._driver.cuGraphLaunch(self._executable, ctypes.c_void_p(stream)), "launch a graph")


def _require(status: int, what: str) -> None:
    if status:
        raise RuntimeError(f"CUDA failed to {what}, with error {status}")
