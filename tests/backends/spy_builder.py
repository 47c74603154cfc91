"""Builds one small graph, and prints what the builder's config held. Arguments: a folder, a backend, its options.

`tensorrt` needs a GPU to build, so TensorRT-RTX's module answers to that name here. Polygraphy and the config are
real. The two settings that RTX cannot build with are recorded and then left out, and the timing cache, which does
nothing in RTX, is imitated.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import onnx
import tensorrt_rtx as trt

from pipeline.backends.tensorrt.backend import TensorRTBackend
from pipeline.config import TensorRTConfig
from pipeline.contract.manifest import Target
from tests.handmade import component

folder, backend, options = Path(sys.argv[1]), sys.argv[2], TensorRTConfig(**json.loads(sys.argv[3]))
real_build, in_use, seen = trt.Builder.build_serialized_network, [], {}
levels = [trt.HardwareCompatibilityLevel.NONE]


class TimingCache:
    def __init__(self, data):
        self.data = bytes(data)

    def combine(self, other, ignore_mismatch):
        return True

    def serialize(self):
        return contextlib.nullcontext(self.data + b"timed;")


def set_timing_cache(config, cache, ignore_mismatch):
    if fits := not cache.data.replace(b"timed;", b""):
        in_use.append(cache)
    return fits


def build(builder, network, config):
    seen.update(
        workspace=config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
        tf32=config.get_flag(trt.BuilderFlag.TF32),
        version_compatible=config.get_flag(trt.BuilderFlag.VERSION_COMPATIBLE),
        hardware=levels[-1].name,
        gpus=[config.get_compute_capability(index).name for index in range(config.num_compute_capabilities)],
        timings=in_use[-1].data.decode() if in_use else None,
    )
    config.clear_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    return real_build(builder, network, config)


trt.Builder.build_serialized_network = build
if backend == "tensorrt":
    sys.modules["tensorrt"], trt.__version__ = trt, "11.1.0"
    trt.IBuilderConfig.hardware_compatibility_level = property(lambda _: levels[-1], lambda _, new: levels.append(new))
    trt.IBuilderConfig.create_timing_cache = lambda _, data: TimingCache(data)
    trt.IBuilderConfig.set_timing_cache = set_timing_cache
    trt.IBuilderConfig.get_timing_cache = lambda _: in_use[-1]

precision, release = os.environ.get("SPY_PRECISION", "fp32"), os.environ.get("SPY_RELEASE", "11.1.0")
graph = '<ir_version: 9, opset_import: ["": 18]> g (float[2, seq_len] x) => (float[2, seq_len] y) { y = Relu(x) }'
if "SPY_CUMSUM" in os.environ:
    graph = graph.replace("y = Relu(x)", "a = Constant<value_int=1>() [CumSum_0] y = CumSum(x, a)")
onnx.save(onnx.parser.parse_model(graph), folder / "head.onnx")
target = Target(backend, release, ("sm86", "sm120"), None, options.version_compatible, options.hardware_compatibility)
profile = {"x": {"min": [2, 1], "opt": [2, 6], "max": [2, 40]}}
TensorRTBackend(target, options).build(
    component(precision=precision), {"head.onnx": folder / "head.onnx"}, profile, folder
)
print(json.dumps(seen))
