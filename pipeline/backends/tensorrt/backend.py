"""TensorRT and TensorRT-RTX behind the backend protocol."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.backends import gpu
from pipeline.backends.protocol import Engine, LoadOptions
from pipeline.backends.tensorrt import installation, targets
from pipeline.backends.tensorrt.builder import build_engine
from pipeline.config import TensorRTConfig
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.contract.manifest import Target
from pipeline.contract.profiles import Profile
from pipeline.store import tools


@dataclass(frozen=True)
class TensorRTBackend:
    target: Target
    options: TensorRTConfig = field(default_factory=TensorRTConfig)

    def fingerprint(self) -> Mapping[str, Any]:
        # TensorRT picks its kernels by timing them on the device. The timing cache only saves it that time.
        device = gpu.find_gpu() if self.target.backend == "tensorrt" else None
        return {
            "backend": self.target.backend,
            "backend version": [
                self.target.version,
                installation.cuda_of(self.target.backend),
                tools.version("polygraphy"),
            ],
            "target": [dataclasses.asdict(self.target), device and dataclasses.asdict(device)],
            "workspace size": self.options.workspace_mb,
        }

    def file_name(self, component: ComponentSpec) -> str:
        return component.engine

    def assert_supports(self, component: ComponentSpec, graph: Path | None = None) -> None:
        targets.assert_turing_serves(self.target, component, graph)

    def build(self, component: ComponentSpec, graph: Mapping[str, Path], profile: Profile, folder: Path) -> None:
        build_engine(component, graph[component.onnx], profile, folder / component.engine, self.target, self.options)

    def obstacle(self) -> str | None:
        return targets.obstacle(self.target)

    def load(self, component: ComponentSpec, file: str, spans: Mapping[str, Span], options: LoadOptions) -> Engine:
        from pipeline.backends.tensorrt.engine import GpuEngine

        return GpuEngine(component, spans[file], self.target, options)
