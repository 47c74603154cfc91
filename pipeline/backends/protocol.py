"""What every backend offers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.contract.manifest import Target
from pipeline.contract.profiles import Profile


class Engine(Protocol):
    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on NumPy arrays or on torch tensors that have been checked. The outputs are the caller's to keep."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class LoadOptions:
    #: Run a graph as it is written, without the optimizer's rewrites. This is how graphs are verified.
    literal: bool = False
    #: Other engines run between this one's calls, so its threads must not keep the processor busy while they wait.
    takes_turns: bool = False
    cuda_graphs: bool = False
    #: The folder in which TensorRT-RTX keeps the kernels that it compiles, between starts.
    runtime_cache: Path | None = None
    #: Let an engine run the machine code that it carries, as a version-compatible one must.
    allow_host_code: bool = False


class Backend(Protocol):
    @property
    def target(self) -> Target:
        """Where the results load."""

    def fingerprint(self) -> Mapping[str, Any]:
        """All that a result depends on, besides its graph and profile."""

    def file_name(self, component: ComponentSpec) -> str:
        """The main file that `build` writes."""

    def assert_supports(self, component: ComponentSpec, graph: Path | None = None) -> None:
        """Raise `InputError` for what the target is known to lack. Before the export, there is no `graph` yet."""

    def build(self, component: ComponentSpec, graph: Mapping[str, Path], profile: Profile, folder: Path) -> None:
        """Write a component's files into a folder. `graph` holds its ONNX file and that file's side files."""

    def obstacle(self) -> str | None:
        """Why the results cannot be executed on this machine; `None` if they can."""

    def load(self, component: ComponentSpec, file: str, spans: Mapping[str, Span], options: LoadOptions) -> Engine: ...
