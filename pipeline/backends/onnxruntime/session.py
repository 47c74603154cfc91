"""One graph, loaded into ONNX Runtime on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from pipeline import cgroup, log
from pipeline.backends import arrays, graphs
from pipeline.backends.arrays import Array, Tensor
from pipeline.backends.onnxruntime import fp4, roundings
from pipeline.backends.onnxruntime.cache_products import read_cache_in_place
from pipeline.backends.onnxruntime.integer_kernels import use_integer_kernels
from pipeline.backends.onnxruntime.weight_reads import read_weights_in_place
from pipeline.backends.protocol import LoadOptions
from pipeline.backends.retype import NARROW, retype_to_fp32
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.errors import BundleError, StageError

FAILURES = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException)
_NARROW = ("float16", "bfloat16")
#: Above this size, widened weights are cast at each use instead of being kept in memory as fp32.
_LARGE = 512 << 20
_FATAL = 4


class Session:
    def __init__(self, component: ComponentSpec, file: str, spans: Mapping[str, Span], options: LoadOptions) -> None:
        self._name = component.name
        self._outputs = [tensor.name for tensor in component.outputs]
        self._narrow_inputs = [tensor.name for tensor in component.inputs if tensor.dtype in _NARROW]
        self._narrow_outputs = [tensor for tensor in component.outputs if tensor.dtype in _NARROW]
        model = graphs.read_graph(file, spans[file])
        if component.token_axes and not options.literal:
            read_cache_in_place(model)
        self._session = open_session(component.name, model, spans, options)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Array]:
        feed = {name: arrays.to_numpy(value) for name, value in inputs.items()}
        for name in self._narrow_inputs:
            feed[name] = feed[name].astype(np.float32)
        outputs = dict(zip(self._outputs, run_session(self._name, self._session, self._outputs, feed), strict=True))
        for tensor in self._narrow_outputs:
            outputs[tensor.name] = arrays.cast(outputs[tensor.name], tensor.dtype)
        return outputs

    def close(self) -> None:
        self._session = None


def open_session(
    component: str,
    model: onnx.ModelProto,
    spans: Mapping[str, Span],
    options: LoadOptions,
    *,
    keeps_casts: bool = False,
) -> onnxruntime.InferenceSession:
    """A session that computes in fp32 and maps its weights from their files. It changes `model`.

    `keeps_casts` is for a graph in fp32 that rounds values on purpose, with a cast to 16 bits and back.
    """
    log.bridge_onnxruntime(onnxruntime)
    settings = onnxruntime.SessionOptions()
    if not log.logger.isEnabledFor(log.VERBOSE):
        # A session warns of each rewrite that its optimizer leaves out, and what it logs as an error it also raises.
        settings.log_severity_level = _FATAL
    if options.threads:
        settings.intra_op_num_threads = options.threads
    elif cgroup.cpu_quota():
        # By itself, it would start a thread for each core of the machine, and they would use up the quota by waiting.
        settings.intra_op_num_threads = cgroup.cpus()
    if options.takes_turns:
        settings.add_session_config_entry("session.force_spinning_stop", "1")
    side_files = point_at_spans(component, model, spans)
    folder = side_files[0].path.resolve().parent if side_files else Path()
    if side_files:
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    if options.unrounded:
        roundings.leave_out(model.graph)
    if not options.literal:
        use_integer_kernels(model, folder)
    # The CPU provider has no bf16 kernels, and few for fp16. In fp32, the graph keeps its structure and its
    # rounded weights; what goes untested is the rounding of activations.
    widened = not keeps_casts and retype_to_fp32(model, NARROW)
    fp4.spell_out(model)
    # Its fused kernels round in ways of their own, and it drops a Relu before a quantization to FP8.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    if any(node.op_type == "MatMulNBits" for node in model.graph.node):
        # On Arm, that library would round an input with one scale for a whole row.
        settings.add_session_config_entry("mlas.disable_kleidiai", "1")
    if options.literal:
        read_weights_in_place(model)
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    is_quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    lean = (widened or is_quantized) and (options.literal or sum(span.size for span in side_files) > _LARGE)
    if lean or options.literal:
        # The default order casts and transposes every weight first.
        settings.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if lean:
        # The arena would keep the memory of the casts.
        settings.enable_mem_pattern = settings.enable_cpu_mem_arena = False
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(),
            settings,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=["ReluQuantRewrite", "ClipQuantRewrite", *["ConstantFolding"] * lean],
        )
    except FAILURES as error:
        raise StageError(
            f"ONNX Runtime cannot load {component}: {error}",
            "Rewrite that operation, or leave it out of the component.",
        ) from error


def run_session(
    component: str, session: onnxruntime.InferenceSession, outputs: list[str], feed: Mapping[str, Array]
) -> list[Array]:
    try:
        return session.run(outputs, feed)
    except FAILURES as error:
        raise StageError(f"ONNX Runtime failed to run {component}: {str(error).strip()}") from error


def point_at_spans(component: str, model: onnx.ModelProto, spans: Mapping[str, Span]) -> list[Span]:
    """Rewrite each weight's place to where its side file really lies, which may be inside a pack."""
    used = {}
    for tensor, place in graphs.external_tensors(model):
        span = used[place["location"]] = spans.get(place["location"])
        offset = int(place.get("offset", 0))
        length = int(place.get("length", span.size - offset if span else 0))
        if span is None or offset < 0 or offset + length > span.size:
            raise BundleError(f"{component} keeps weights in {place['location']}, which is missing or truncated.")
        moved = {"location": span.path.resolve().name, "offset": span.offset + offset, "length": length}
        del tensor.external_data[:]
        tensor.external_data.extend(onnx.StringStringEntryProto(key=key, value=str(moved[key])) for key in moved)
    return [span for span in used.values() if span]
