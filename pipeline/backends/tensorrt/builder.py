"""One ONNX graph to one engine, through Polygraphy.

Polygraphy chooses between TensorRT and TensorRT-RTX once, as it is imported, so each build has a process of its own.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from pipeline import log
from pipeline.backends.tensorrt import footprint, installation, layers
from pipeline.config import TensorRTConfig
from pipeline.contract.components import ComponentSpec
from pipeline.contract.kv_cache import engine_profiles
from pipeline.contract.manifest import EngineFacts, Target
from pipeline.contract.profiles import Profile
from pipeline.contract.tensors import ADD_MAX_RESULTS
from pipeline.errors import StageError, listing
from pipeline.store.folders import make_folder
from pipeline.store.tools import numbers

if TYPE_CHECKING:
    import tensorrt

#: TensorRT only warns of this, and then builds an engine that is wrong for part of its profile.
_INCONSISTENT_PROFILE = "not self-consistent"


def build_engine(
    component: ComponentSpec, graph: Path, profile: Profile, destination: Path, target: Target, options: TensorRTConfig
) -> EngineFacts:
    """Write the engine, and return what the builder says of it."""
    for tensor in (*component.inputs, *component.outputs):
        if tensor.dtype == "int16":
            raise StageError(
                f"{target.backend} cannot build {component.name}: '{tensor.name}' is int16, which TensorRT lacks.",
                "Make it int32, or use --backend onnxruntime.",
            )
    if component.rounds_inputs:
        log.logger.warning(
            "%s was quantized for a CPU, and rounds its inputs in steps that only slow a GPU. Export it again with "
            "--backend %s.",
            component.name,
            target.backend,
        )
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if target.backend == "tensorrt-rtx" else "0"
    os.environ["POLYGRAPHY_AUTOINSTALL_DEPS"] = "0"
    trt = installation.module(target.backend)
    from polygraphy.backend import trt as loaders
    from polygraphy.backend.trt import util
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    log.bridge_polygraphy(G_LOGGER)
    made: list[layers.Layer] = []
    figures: list[str] = []

    def listen(message: str) -> None:
        made.extend(layers.parse_layers(message))
        if footprint.FIGURE.search(message):
            figures.append(message)

    logger = util.TRT_LOGGER = log.bridge_tensorrt(trt, listen)
    is_timed = options.timing_cache and target.backend == "tensorrt"
    timing_cache = Path(str(options.timing_cache)) if is_timed else None

    try:
        # By path, or the parser would not find the weights beside the graph. Precision lives in the graph.
        network = loaders.network_from_onnx_path(str(graph), strongly_typed=True)
        _assert_interface(component, network[1])
        if target.backend == "tensorrt" and numbers(target.version) < (10, 8):
            _warn_of_loops(component, network[1], target)
        dequantizations = layers.dequantizations(network[1])
        products = layers.products(network[1])
        profiles = []
        for shapes in engine_profiles(component, profile):
            profiles.append(loaders.Profile())
            for name, points in shapes.items():
                if points["min"]:
                    profiles[-1].add(name, **{point: tuple(shape) for point, shape in points.items()})
        config = _config(trt, target, options, profiles=profiles)(*network[:2])
        # Said either way, since Polygraphy 0.53 turns it off for TensorRT, and leaves it on for RTX.
        (config.set_flag if component.precision == "tf32" else config.clear_flag)(trt.BuilderFlag.TF32)
        # For the list of layers. It changes one byte of an RTX engine, and none of its kernels.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        ours = timing_cache and _load_timing_cache(config, timing_cache)
        engine = loaders.engine_bytes_from_network(
            network, config, save_timing_cache=str(timing_cache) if ours else None
        )
    except PolygraphyException as error:
        errors = [message for level, message in logger.problems if level >= logging.ERROR]
        raise _failure(component, target, errors or [str(error)]) from error
    if inconsistent := [message for _, message in logger.problems if _INCONSISTENT_PROFILE in message]:
        raise StageError(
            f"{component.name} does not work over its whole profile: {inconsistent[0]}",
            "Narrow the range under `axes` to what the model supports.",
        )
    with destination.open("wb") as file:
        file.write(engine)
    if unfused := layers.find_unfused(made, dequantizations):
        log.logger.warning(
            "%s has %d DequantizeLinear nodes that %s did not fuse: %s. Each widens its values in a step of its own, "
            "so the engine may be slower than if they were not quantized.",
            component.name,
            len(unfused),
            target.backend,
            listing(f"{node} (in the layer {layer})" for node, layer in unfused.items()),
        )
    in_fp32 = layers.find_fp32_products(made, products) if component.precision in ("fp16", "bf16") else None
    if in_fp32:
        log.logger.warning(
            "%s is in %s, but its engine computes %d of its products in fp32, which is slower: %s.",
            component.name,
            component.precision,
            len(in_fp32),
            listing(in_fp32),
        )
    return EngineFacts(layers.count_layers(made, unfused, in_fp32) if made else None, footprint.read_memory(figures))


def _config(
    trt: ModuleType, target: Target, options: TensorRTConfig, **settings: object
) -> Callable[..., tensorrt.IBuilderConfig]:
    if options.workspace_mb:
        settings["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: options.workspace_mb << 20}
    if target.hardware_compatibility != "none":
        level = getattr(trt.HardwareCompatibilityLevel, target.hardware_compatibility.upper(), None)
        if level is None:
            raise StageError(
                f"TensorRT {target.version} has no hardware compatibility level {target.hardware_compatibility}. "
                "Choose another, or upgrade TensorRT."
            )
        settings["hardware_compatibility_level"] = level
    if target.backend == "tensorrt":
        from polygraphy.backend.trt import CreateConfig

        return CreateConfig(version_compatible=target.version_compatible, **settings)
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    return CreateConfigRTX(compute_capabilities=[divmod(int(name[2:]), 10) for name in target.gpus], **settings)


def _load_timing_cache(config: tensorrt.IBuilderConfig, path: Path) -> bool:
    """Whether the file is ours to update. Polygraphy's own loading does not look at what TensorRT answers."""
    from polygraphy.util import LockFile

    make_folder(path.parent)
    with LockFile(str(path)):
        if not path.exists():
            return True
        cache = config.create_timing_cache(path.read_bytes())
    if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
        return True
    log.logger.warning(
        "%s is not a timing cache for this GPU, CUDA and TensorRT. It is left as it is, and not used.", path
    )
    return False


def _assert_interface(component: ComponentSpec, network: tensorrt.INetworkDefinition) -> None:
    """TensorRT changes a type that it lacks without a word, and callers would then feed it the wrong bytes."""
    parsed = [network.get_input(index) for index in range(network.num_inputs)]
    parsed += [network.get_output(index) for index in range(network.num_outputs)]
    found = [f"{tensor.name}: {installation.dtype_name(tensor.dtype)}" for tensor in parsed]
    wanted = [f"{tensor.name}: {tensor.dtype}" for tensor in (*component.inputs, *component.outputs)]
    if found != wanted:
        raise StageError(
            f"{component.name} has the tensors {wanted}, but TensorRT reads its graph as {found}.",
            "Give those tensors a dtype that TensorRT has, and export again.",
        )
    # A profile holds the values of such an input, not its shape, and nothing says which values the model takes.
    if sizing := [tensor.name for tensor in parsed[: network.num_inputs] if tensor.is_shape_tensor]:
        raise StageError(
            f"TensorRT cannot build {component.name}: the value of its input '{sizing[0]}' sets the size of a tensor, "
            "and an engine would accept only one such value.",
            "Take that size from the shape of an input, keep the size fixed and apply a mask, "
            "or use --backend onnxruntime.",
        )


def _warn_of_loops(component: ComponentSpec, network: tensorrt.INetworkDefinition, target: Target) -> None:
    names = (network.get_layer(index).name for index in range(network.num_layers))
    if name := next((name for name in names if "CumSum" in name), None):
        log.logger.warning(
            "%s has a cumulative sum (%s), which TensorRT %s computes in a slow loop. 10.8 and later do not.",
            component.name,
            name,
            target.version,
        )


def _failure(component: ComponentSpec, target: Target, reasons: list[str]) -> StageError:
    # The parser prints the whole node before it gives its reason, and each line starts with a place in its source.
    places = r"^(\w+\.cpp:\d+: )(ERROR: \S+ In function \w+:\s+\[\d+\] )?"
    reasons = [re.sub(places, "", line) for line in reasons if not re.search("--- (Begin|End) node ---", line)]
    lines = [re.sub(r"\s+", " ", reason).strip()[:600] for reason in dict.fromkeys(reasons)]
    if any("NonZero" in line or "NonMaxSuppression" in line for line in lines):
        return StageError(
            f"{target.backend} cannot build {component.name}:\n  {lines[0]}\n"
            "  x[mask], masked_select, nonzero and nms give a size that depends on values.",
            f"{ADD_MAX_RESULTS} For an ONNX file, export it without that step, and name that under `postprocess`.",
        )
    if any("Turing" in line for line in lines):
        lines[1:] = ["The model computes this in fp32 by itself. Leave sm75 out of tensorrt.gpus, or use tensorrt."]
    return StageError(
        "\n".join([f"{target.backend} cannot build {component.name}:", *(f"  {line}" for line in lines[:3])]),
        "A node is named after the submodule that it comes from. Rewrite that operation, leave the submodule "
        "out with `components`, or use --backend onnxruntime.",
    )
