"""Gives every Python process a driver that keeps CUDA's rule about fork. It shows nothing else about a GPU.

The driver starts when torch asks it whether there is a GPU, or uses one. A child that is forked after that fails as it
uses the GPU, which torch's tracer does wherever it sees one. Each start adds a line to the file CUDA_STARTS names.
"""

import ctypes
import importlib.machinery
import os
import sys
import types

state = types.SimpleNamespace(started_in=None)


def start():
    """Whether there is a GPU. The driver reads the environment once, as it starts."""
    if state.started_in is None and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        state.started_in = os.getpid()
        with open(os.environ["CUDA_STARTS"], "a") as starts:  # noqa: PTH123
            starts.write("started\n")
    return state.started_in is not None


def use():
    if not start():
        raise RuntimeError("No CUDA GPUs are available")
    if state.started_in != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


def is_available():
    asks_nvml = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
    seen = os.environ.get("CUDA_VISIBLE_DEVICES") != "" if asks_nvml else start()
    if seen and sys._getframe(1).f_code.co_name == "preserve_rng_state":
        use()
    return False  # Or this build of torch would go on to calls that it lacks.


def count_devices(count):
    count._obj.value = int(state.started_in is not None)
    return 0 if count._obj.value else 3


class Library(ctypes.CDLL):
    def __new__(cls, name, *arguments, **options):
        if name == "libcuda.so.1":
            return types.SimpleNamespace(cuDeviceGetCount=count_devices, cuInit=lambda _: 100)
        return super().__new__(cls)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch.cuda" else None
        if spec:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (
                run(module),
                vars(module).update(is_available=is_available, init=use),
            )
        return spec


ctypes.CDLL = Library
sys.meta_path.insert(0, Finder)
