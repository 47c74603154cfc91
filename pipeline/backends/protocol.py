"""What every backend offers."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar

from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.contract.manifest import EngineFacts, Target
from pipeline.contract.profiles import Profile
from pipeline.contract.tensors import Shape

if TYPE_CHECKING:
    from pipeline.backends.arrays import Array, Shaped, Tensor
    from pipeline.backends.schedule import Schedule

#: TensorRT-RTX answers at a new shape with fallback kernels, and compiles specialized ones meanwhile. `default` runs
#: one kind and then the other, as production does.
Kernels = Literal["default", "fallback", "specialized"]
#: A tensor in the memory that an engine reads.
Held = TypeVar("Held")


class Engine(Protocol):
    """A loaded component, as `Backend.load` returns it."""

    def run(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Run once.

        Args:
            inputs: By name, NumPy arrays or torch tensors whose dtypes and shapes have been checked.

        Returns:
            By name, arrays or tensors that are the caller's to keep.

        Raises:
            StageError: The engine failed.
        """

    def close(self) -> None:
        """Free what the engine holds. It is not run again."""


class DeviceRunner(Protocol):
    """Runs a whole schedule with its values on a device, as `Backend.device_runner` returns it."""

    def adopt(self, inputs: Mapping[str, object]) -> Mapping[str, Shaped]:
        """Return a caller's NumPy arrays and DLPack tensors as `run` takes them. `InputError` for anything else."""

    def run(self, inputs: Mapping[str, Shaped]) -> tuple[dict[str, Array], Mapping[str, Shaped]] | None:
        """Return the outputs on the host and the next state on the device; `None` if a check doubts some value."""

    def to_host(self, values: Mapping[str, Shaped]) -> dict[str, Array]:
        """Return what `adopt` or `run` gave, as arrays."""

    def close(self) -> None:
        """Free what it holds. The engines stay open."""


class CacheRunner(Protocol[Held]):
    """Runs an engine on KV caches that stay in its memory. Their tensors have rows first, and an axis of tokens."""

    def zeros(self, shape: Shape, dtype: str, within: Held | None = None) -> Held:
        """Return a new tensor. Given a tensor `within` that is no smaller, it takes the start of that one's memory."""

    def place(self, array: Array) -> Held:
        """Return a copy of an array."""

    def fetch(self, tensor: Held) -> Array:
        """Return a copy on the host."""

    def copy_tokens(self, target: Held, source: Held, start: int, count: int) -> None:
        """Write the first `count` tokens of `source` into `target`, from its slot `start` on."""

    def copy_row(self, target: Held, row: int, source: Held, source_row: int) -> None:
        """Write one row."""

    def step(
        self, inputs: Mapping[str, Array], held: Mapping[str, Held], kept: Collection[str]
    ) -> AbstractContextManager[tuple[dict[str, Array], dict[str, Held]]]:
        """Run on `inputs` and `held`. Give the outputs on the host, and apart from them those named in `kept`.

        Those stay in its memory, and last only for the block, in which its other methods may be called.
        """

    def close(self) -> None:
        """Free what it holds. The engine stays open."""


@dataclass(frozen=True)
class LoadOptions:
    """How to load an engine. A backend ignores the options that mean nothing to it."""

    #: Run a graph as it is written, without the optimizer's rewrites. This is how graphs are verified.
    literal: bool = False
    #: Run a quantized graph without its rounding of activations, whose noise would hide a fault in the rest.
    unrounded: bool = False
    #: Other work runs between this engine's calls, so its threads must not keep the processor busy while they wait.
    takes_turns: bool = False
    #: The engine will run as one with others, as in `Backend.chain`.
    chained: bool = False
    cuda_graphs: bool = False
    #: Raise `VerificationError` where a CUDA graph cannot be captured, in place of running without one.
    must_capture: bool = False
    kernels: Kernels = "default"
    #: The folder in which TensorRT-RTX keeps the kernels that it compiles, between starts.
    runtime_cache: Path | None = None
    #: Let an engine run the machine code that it carries, as a version-compatible one must.
    allow_host_code: bool = False
    #: How many threads an engine on the CPU computes with. By default, as many as the process has cores.
    threads: int | None = None


class Backend(abc.ABC):
    """An instance serves one target, and is pickled for the workers. Only `build` and `load` import its library."""

    #: Where the results load. Its `backend` is the name of the entry point.
    target: Target
    #: The name of the config's section that `for_build` is handed, in `enginesmith.sections`. `None` if it needs none.
    section: ClassVar[str | None] = "tensorrt"

    @classmethod
    @abc.abstractmethod
    def for_build(cls, name: str, options: Any) -> Backend:
        """Return the backend that builds on this machine.

        Args:
            name: That of its entry point.
            options: Its `section` of the config, in the class that is registered for it. Annotate it with that class.

        Raises:
            InputError: It cannot build here.
        """

    @classmethod
    @abc.abstractmethod
    def for_target(cls, target: Target) -> Backend:
        """Return the backend that loads a bundle whose manifest has this `target`."""

    @abc.abstractmethod
    def file_name(self, component: ComponentSpec) -> str:
        """Return the name of the main file that `build` writes for a `component`."""

    @abc.abstractmethod
    def build(
        self, component: ComponentSpec, graph: Mapping[str, Path], profile: Profile, folder: Path
    ) -> EngineFacts | None:
        """Write a component's engine.

        Args:
            component: Its name, precision, inputs and outputs.
            graph: By name, its ONNX file, which is `component.onnx`, and that file's side files.
            profile: Each input's least, usual and greatest shape.
            folder: An empty one. All that is written there goes into the bundle.

        Returns:
            `None`. The TensorRT backends give the engine's layers and its memory, for the manifest.

        Raises:
            StageError: The engine cannot be built.
        """

    @abc.abstractmethod
    def load(self, component: ComponentSpec, file: str, spans: Mapping[str, Span], options: LoadOptions) -> Engine:
        """Return a component's engine, ready to run.

        Args:
            component: Its name, precision, inputs and outputs.
            file: The name of its main file.
            spans: By name, where each file lies. In a pack, it is part of a larger one.
            options: Those of `load_bundle`, and whether other engines take turns with this one.

        Raises:
            StageError: The engine cannot be loaded here.
        """

    def share_memory(self, engines: Sequence[Engine]) -> None:  # noqa: B027 (a default)
        """Let a bundle's engines, which are from `load` and have not yet run, take turns in one block of activations.

        Raises:
            StageError: The device lacks that memory.
        """

    def chain(self, component: ComponentSpec, engines: Sequence[Engine], options: LoadOptions) -> Engine | None:
        """Return an engine that runs these in turn with no wait between them; `None` to have them called one by one.

        Args:
            component: The chain's name, inputs and outputs. An engine's other inputs are the outputs of those names.
            engines: From `load`, in order. They stay usable by themselves.
            options: Those that they were loaded with.
        """
        return None

    def device_runner(
        self, schedule: Schedule, engines: Mapping[str, Engine], options: LoadOptions
    ) -> DeviceRunner | None:
        """Return what runs a program of this backend's engines on its device; `None` to have them called one by one."""
        return None

    def cache_runner(self, engine: Engine, options: LoadOptions) -> CacheRunner[Any] | None:
        """Return what keeps an engine's KV caches on its device; `None` to have them kept on the host."""
        return None

    def call_to_time(self, engine: Engine, inputs: Mapping[str, Array]) -> Callable[[], object]:
        """Return a call that runs an engine to its end. On a device, its inputs lie there, and its outputs stay."""
        return functools.partial(engine.run, inputs)

    def fingerprint(self) -> Mapping[str, object]:
        """Return all that a result depends on besides graph, profile and target, under labels that say what changed."""
        return {}

    def assert_supports(self, component: ComponentSpec, graph: Path | None = None) -> None:  # noqa: B027 (a default)
        """Raise `InputError` for what `component` needs and the target lacks. Before the export, `graph` is `None`."""

    def why_cannot_run(self) -> str | None:
        """Return why the results cannot be executed on this machine; `None` if they can."""
        return None

    @property
    def kernel_kinds(self) -> Sequence[Kernels]:
        """Each kind that an engine runs in production, and so must be compared with. The last is the lasting one."""
        return ("default",)

    @property
    def builds_on_gpu(self) -> bool:
        """Whether `build` needs the first of the target's GPUs."""
        return False

    @property
    def library(self) -> str | None:
        """The module that `doctor` tries to import."""
        return None
