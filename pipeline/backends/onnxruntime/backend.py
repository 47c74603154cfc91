"""ONNX Runtime behind the backend protocol."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.backends.protocol import Engine, LoadOptions
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span, folder_spans
from pipeline.contract.manifest import Target
from pipeline.contract.profiles import Profile
from pipeline.store import tools
from pipeline.store.copies import copy_file


@dataclass(frozen=True)
class OnnxRuntimeBackend:
    @property
    def target(self) -> Target:
        return Target("onnxruntime", tools.version("onnxruntime") or tools.version("onnxruntime-gpu") or "unknown")

    def fingerprint(self) -> Mapping[str, Any]:
        return {"backend": "onnxruntime", "backend version": self.target.version}

    def file_name(self, component: ComponentSpec) -> str:
        return component.onnx

    def assert_supports(self, component: ComponentSpec, graph: Path | None = None) -> None:
        """The CPU computes every precision in fp32."""

    def build(self, component: ComponentSpec, graph: Mapping[str, Path], profile: Profile, folder: Path) -> None:
        for name, path in graph.items():
            copy_file(path, folder / name)
        # Loading shows that this version has a kernel for every operator.
        self.load(component, component.onnx, folder_spans(folder), LoadOptions(literal=True)).close()

    def obstacle(self) -> str | None:
        if importlib.util.find_spec("onnxruntime"):
            return None
        return "ONNX Runtime is not installed (pip install './packaging/runtime[cpu]' in a checkout)"

    def load(self, component: ComponentSpec, file: str, spans: Mapping[str, Span], options: LoadOptions) -> Engine:
        from pipeline.backends.onnxruntime.session import Session

        return Session(component, file, spans, options)
