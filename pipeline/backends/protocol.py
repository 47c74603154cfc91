"""What every backend offers."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.contract.manifest import Target
from pipeline.contract.profiles import Profile

if TYPE_CHECKING:
    from pipeline.config import TensorRTConfig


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


class Backend(abc.ABC):
    """An instance serves one target, and is pickled for the workers. Only `build` and `load` import its library."""

    #: Where the results load. Its `backend` is the name of the entry point.
    target: Target

    @classmethod
    @abc.abstractmethod
    def for_build(cls, name: str, options: TensorRTConfig) -> Backend:
        """The backend that builds on this machine, given its entry point's name and the config's `tensorrt` section.

        Raises `InputError` if it cannot build here.
        """

    @classmethod
    @abc.abstractmethod
    def for_target(cls, target: Target) -> Backend:
        """The backend that loads a bundle, given the target in its manifest."""

    @abc.abstractmethod
    def file_name(self, component: ComponentSpec) -> str:
        """The main file that `build` writes."""

    @abc.abstractmethod
    def build(self, component: ComponentSpec, graph: Mapping[str, Path], profile: Profile, folder: Path) -> None:
        """Write a component's files into a folder. `graph` holds its ONNX file and that file's side files, by name."""

    @abc.abstractmethod
    def load(self, component: ComponentSpec, file: str, spans: Mapping[str, Span], options: LoadOptions) -> Engine:
        """Load the main `file`. `spans` says where each file lies, by name: in a pack, it is part of a larger one."""

    def fingerprint(self) -> Mapping[str, Any]:
        """All that a result depends on besides its graph, profile and target, under labels that say what changed."""
        return {}

    def assert_supports(self, component: ComponentSpec, graph: Path | None = None) -> None:  # noqa: B027 (a default)
        """Raise `InputError` for what the target is known to lack. Before the export, there is no `graph` yet."""

    def why_cannot_run(self) -> str | None:
        """Why the results cannot be executed on this machine; `None` if they can."""
        return None

    @property
    def builds_on_gpu(self) -> bool:
        """Whether `build` needs the first of the target's GPUs."""
        return False

    @property
    def library(self) -> str | None:
        """The module that `doctor` tries to import."""
        return None
