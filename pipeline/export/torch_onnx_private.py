"""The private parts of torch 2.13's ONNX exporter. Importing onnxscript is slow, so only a trace imports this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import onnxscript.function_libs.torch_lib.ops  # noqa: F401 (importing it fills the default registry)
import torch
from onnxscript.function_libs.torch_lib.registration import default_registry
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _decomp, _registration
from torch.onnx._internal.exporter._torchlib import _torchlib_registry

from pipeline import patches


@contextlib.contextmanager
def decomposing_with(decompose: Callable[[ExportedProgram, LazyRegistry], ExportedProgram]) -> Iterator[None]:
    """Have `torch.onnx.export` decompose with this function of a program and a registry of translations."""
    with (
        patches.applied(patches.DECOMPOSITION, lambda _: decompose),
        patches.applied(patches.TRANSLATION_REGISTRY, lambda _: staticmethod(LazyRegistry)),
    ):
        yield


class LazyRegistry(_registration.ONNXRegistry):
    """Parses a translation of onnxscript's when a graph first needs it."""

    def __init__(self, opset_version: int) -> None:
        super().__init__()
        self._opset_version = opset_version
        for meta in sorted(_torchlib_registry.get_torchlib_ops(), key=lambda meta: -meta.opset_introduced):
            if meta.opset_introduced <= opset_version:
                self._register(meta.fx_target, meta)

    def __contains__(self, target: Callable[..., object]) -> bool:
        return _name(target) in default_registry or bool(super().get_decomps(target))

    def get_decomps(self, target: Callable[..., object]) -> list[_registration.OnnxDecompMeta]:
        found = super().get_decomps(target)
        if not found and _name(target) in default_registry:
            for function in default_registry[_name(target)].overloads:
                self._register(target, _registration.OnnxDecompMeta(function, target, None))
            for function in default_registry[_name(target)].complex:
                self._register(target, _registration.OnnxDecompMeta(function, target, None, is_complex=True))
        return found or super().get_decomps(target)


def _name(target: object) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return target.name()
    return f"{getattr(target, '__module__', '')}::{getattr(target, '__name__', '')}"


def stock_decompositions(registry: LazyRegistry) -> dict[Any, Callable[..., object]]:
    """The table that `decomposing_with` displaces."""
    return _decomp.create_onnx_friendly_decomposition_table(registry)  # type: ignore[arg-type]  # It only asks `in`.
