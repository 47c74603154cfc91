"""Which backend a run uses, and why."""

from __future__ import annotations

from pipeline.backends import gpu
from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.protocol import Backend
from pipeline.backends.tensorrt import installation, targets
from pipeline.backends.tensorrt.backend import TensorRTBackend
from pipeline.config import TensorRTConfig
from pipeline.contract.manifest import Target
from pipeline.errors import InputError


def select_backend(name: str, options: TensorRTConfig) -> tuple[Backend, str]:
    """The backend to build with, and the reason for it."""
    name, reason = _automatic() if name == "auto" else (name, "it was asked for")
    if name == "onnxruntime":
        if obstacle := OnnxRuntimeBackend().obstacle():
            raise InputError(f"the backend onnxruntime, chosen because {reason}, cannot build: {obstacle}.")
        return OnnxRuntimeBackend(), reason
    return TensorRTBackend(targets.plan_target(name, options), options), reason


def backend_of(target: Target) -> Backend:
    """The backend that loads what was built for a target."""
    return OnnxRuntimeBackend() if target.backend == "onnxruntime" else TensorRTBackend(target)


def _automatic() -> tuple[str, str]:
    device = gpu.find_gpu()
    if device and installation.version("tensorrt"):
        return "tensorrt", f"TensorRT is installed and this machine has the GPU {device}"
    if device and device.architecture not in targets.RTX_GPUS:
        raise InputError(
            f"this machine's GPU, {device}, is not one that TensorRT-RTX engines run on, and TensorRT is not "
            f"installed.\n{installation.remedy('tensorrt')}\n"
            "To build for other machines, pass --backend tensorrt-rtx or --backend onnxruntime."
        )
    if installation.version("tensorrt-rtx"):
        return "tensorrt-rtx", "TensorRT is not installed" if device else "there is no GPU, and it builds without one"
    return "onnxruntime", "TensorRT-RTX is not installed, and TensorRT needs a GPU and the tensorrt extra"
