"""Each engine of a bundle as a model of its own."""

from __future__ import annotations

import hashlib
import logging

from pipeline.contract.bundle import Contents
from pipeline.contract.manifest import BuiltComponent, Manifest
from pipeline.contract.tensors import counts_of
from pipeline.errors import BundleError, InputError, listing
from pipeline.runtime.triton.config import ONNX_FILE, ONNX_PLATFORM, Model

logger = logging.getLogger(__name__)


def assert_servable(contents: Contents, manifest: Manifest) -> None:
    """Raise `InputError` unless Triton can load each of the bundle's components."""
    backend = manifest.target.backend
    if backend not in ("tensorrt", "onnxruntime"):
        kind = "TensorRT-RTX" if backend == "tensorrt-rtx" else backend
        raise InputError(
            f"{contents.path} holds {kind} engines, and Triton cannot load them: its TensorRT backend runs plans of "
            "standard TensorRT only.",
            "Build on the server's GPU with --backend tensorrt, or use --backend onnxruntime.",
        )
    if backend == "onnxruntime" and "nvfp4" in contents.metadata.quantize.values():
        raise InputError("Triton's ONNX Runtime has no NVFP4.", "Build with --backend tensorrt, or in another format.")
    for name, built in manifest.components.items():
        scalars = unservable_scalars(manifest, built)
        if scalars:
            raise InputError(
                f"{name} has the scalar {listing(scalars)}, but Triton needs every tensor to have rank 1 or more.",
                "Give it the shape [1] in the model, and build again.",
            )
        if backend == "onnxruntime" and built.precision == "bf16":
            logger.warning("%s is in bf16, for which ONNX Runtime has few kernels. Triton may refuse to load it.", name)


def unservable_scalars(manifest: Manifest, built: BuiltComponent) -> list[str]:
    """A graph can be given the shape [1] for a scalar, but a TensorRT plan cannot."""
    if manifest.target.backend == "onnxruntime":
        return []
    return [tensor.name for tensor in (*built.inputs, *built.outputs) if not tensor.shape]


def engine_model(contents: Contents, manifest: Manifest, engine: str, built: BuiltComponent, name: str) -> Model:
    """The model, under `name`, of a component or of one of the program's graphs."""
    is_component = engine in manifest.components
    files: dict[str, bytes | str] = {"model.plan": built.file}
    platform = 'platform: "tensorrt_plan"'
    if manifest.target.backend == "onnxruntime":
        files = _graph_files(contents, manifest, built)
        platform = ONNX_PLATFORM
    max_batch_size = _max_batch_size(contents, engine, built) if is_component else 0
    return Model(name, [platform], built.inputs, built.outputs, files, max_batch_size, is_public=is_component)


def changed_while_copied(file: str) -> BundleError:
    return BundleError(f"{file} changed while it was being copied.", "Run the same command again.")


def _graph_files(contents: Contents, manifest: Manifest, built: BuiltComponent) -> dict[str, bytes | str]:
    """The graph as Triton is to run it, and the files of its weights. It finds those by name, so they keep theirs."""
    import onnx

    from pipeline.backends.graphs import external_tensors
    from pipeline.runtime.triton import graphs

    span = contents.spans[built.file]
    data = span.head(span.size)
    if hashlib.sha256(data).hexdigest() != manifest.files[built.file].sha256:
        raise changed_while_copied(built.file)
    graph = onnx.load_model_from_string(data)
    side_files = sorted({place["location"] for _, place in external_tensors(graph)})
    missing = [file for file in side_files if file not in contents.spans]
    if missing:
        raise BundleError(
            f"{built.file} keeps weights in {listing(missing)}, which is missing.", "Build the bundle again."
        )
    graphs.bound_sizes(graph, built.inputs, contents.metadata.ranges_of(built.inputs))
    graphs.lift_scalars(graph, built.inputs, built.outputs)
    return {ONNX_FILE: graph.SerializeToString(), **{file: file for file in side_files}}


def _max_batch_size(contents: Contents, component: str, built: BuiltComponent) -> int:
    """0 leaves the batch in each shape, so that Triton does not join requests."""
    if contents.metadata.dynamic_batch is None:
        return 0
    if built.comparison and component in contents.metadata.independent_rows and not counts_of(built.outputs):
        return contents.metadata.batch_sizes[-1]
    logger.warning(
        "Triton will not batch requests for %s: verification has not shown that each row gives alone what it gives "
        "beside others.",
        component,
    )
    return 0
