"""ONNX Runtime behind the backend protocol."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.backends.protocol import Backend, Engine, LoadOptions
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span, folder_spans
from pipeline.contract.manifest import Target
from pipeline.contract.profiles import Profile
from pipeline.errors import InputError
from pipeline.store import tools
from pipeline.store.copies import copy_file


def _installed() -> Target:
    return Target("onnxruntime", tools.version("onnxruntime") or tools.version("onnxruntime-gpu") or "unknown")


@dataclass(frozen=True)
class OnnxRuntimeBackend(Backend):
    """It supports every precision, which the CPU computes in fp32."""

    target: Target = field(default_factory=_installed)
    section = None
    library = "onnxruntime"

    @classmethod
    def for_build(cls, name: str, options: None) -> Backend:
        if reason := cls().why_cannot_run():
            raise InputError(f"the backend {name} cannot build: {reason}.")
        return cls()

    @classmethod
    def for_target(cls, target: Target) -> Backend:
        """Graphs load in any release."""
        return cls()

    def file_name(self, component: ComponentSpec) -> str:
        return component.onnx

    def build(self, component: ComponentSpec, graph: Mapping[str, Path], profile: Profile, folder: Path) -> None:
        for name, path in graph.items():
            copy_file(path, folder / name)
        # Loading shows that this version has a kernel for every operator.
        self.load(component, component.onnx, folder_spans(folder), LoadOptions(literal=True)).close()

    def why_cannot_run(self) -> str | None:
        if importlib.util.find_spec("onnxruntime"):
            return None
        return "ONNX Runtime is not installed (pip install './packaging/runtime[cpu]' in a checkout)"

    def load(self, component: ComponentSpec, file: str, spans: Mapping[str, Span], options: LoadOptions) -> Engine:
        from pipeline.backends.onnxruntime.session import Session

        return Session(component, file, spans, options)
