"""What NVIDIA documents for each TensorRT. A builder accepts more than that, and promises nothing of the result."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.contract.formats import FORMATS
from pipeline.contract.manifest import Target
from pipeline.errors import InputError
from pipeline.store.tools import numbers

if TYPE_CHECKING:
    import onnx

_INT4_BLOCKS = (64, 128)
_PRODUCTS = ("MatMul", "Gemm", "Einsum")


def assert_documented(target: Target, component: ComponentSpec, graph: Path | None) -> None:
    """Refuse a component whose precision or formats the target does not document.

    Args:
        target: What is built for.
        component: Its precision and its format.
        graph: Its ONNX file, once that exists. Single layers may have other formats than the component.

    Raises:
        InputError: It needs something that is not documented.
    """
    if component.quantization:
        assert_format_documented(component.quantization, target)
    if _is_rtx_for_turing(target) and component.precision == "bf16":
        raise _too_wide_for_turing(component)
    if graph is None or not (target.backend == "tensorrt" or _is_rtx_for_turing(target)):
        return
    from pipeline.backends import graphs, quantized_weights

    model = graphs.read_graph(graph.name, Span.of(graph))
    bodies = list(graphs.graphs_in(model.graph))
    if _is_rtx_for_turing(target) and component.precision != "fp16" and any(map(_multiplies_matrices, bodies)):
        raise _too_wide_for_turing(component)
    for weight in quantized_weights.find(bodies):
        reason = _why_undocumented(weight.format, target)
        if reason is None and weight.format == "int4" and weight.block not in _INT4_BLOCKS:
            reason = "TensorRT documents only blocks of 64 or 128 weights"
        if reason:
            raise InputError(
                f"{component.name} has a weight in {weight.format} ({weight.name}), but {reason}.",
                f"Export again with --backend {target.backend} and a format that it has, or use another backend.",
            )


def assert_format_documented(format: str, target: Target) -> None:
    """Raise `InputError` unless the target's TensorRT, if it has one, documents a format."""
    if reason := _why_undocumented(format, target):
        raise InputError(
            f"the format {format} cannot be built: {reason}.",
            "Choose another format or none, or build with another backend, release or GPU.",
        )


def _why_undocumented(format: str, target: Target) -> str | None:
    if _is_rtx_for_turing(target):
        return "tensorrt-rtx documents no quantized format for Turing (sm75)"
    if target.backend != "tensorrt":
        return None
    since = FORMATS[format].since
    if since is None:
        return "TensorRT quantizes weights without their activations only in int4"
    if numbers(target.version) < since:
        return f"it needs TensorRT {since[0]}.{since[1]} or later, and the engines are for {target.version}"
    return None


def _is_rtx_for_turing(target: Target) -> bool:
    return target.backend == "tensorrt-rtx" and "sm75" in target.gpus


def _multiplies_matrices(graph: onnx.GraphProto) -> bool:
    # An Einsum of one operand only transposes or sums.
    return any(node.op_type in _PRODUCTS and len(node.input) > 1 for node in graph.node)


def _too_wide_for_turing(component: ComponentSpec) -> InputError:
    """TensorRT-RTX has no bf16 for Turing, and no matrix product in 32 bits. It does have such convolutions."""
    if component.onnx.startswith("program."):
        return InputError(
            f"the program's graph {component.name} multiplies matrices in fp32, as an antialiased resizing does, and "
            "tensorrt-rtx builds no such product for Turing (sm75). A program's graphs are in fp32 at any --precision.",
            "For a Turing GPU, such as a T4, build there with --backend tensorrt. Or leave sm75 out of tensorrt.gpus, "
            "or resize the photos outside the bundle.",
        )
    return InputError(
        f"{component.name} is in {component.precision}, but for Turing (sm75), tensorrt-rtx builds neither bf16 "
        "nor matrix products in fp32 or tf32.",
        "Export with --precision fp16, and with --set "
        f"precision.{component.name}=fp16 if it has a precision of its own. Or leave sm75 out of tensorrt.gpus, "
        "or use --backend tensorrt.",
    )
