"""What a recipe hands over: a loaded model, how to call it, and its components."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import InputError
from pipeline.measures.readings import Reading

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import nn

    from pipeline.contract.components import ComponentSpec
    from pipeline.contract.profiles import AxisRange
    from pipeline.contract.program import NoProgram
    from pipeline.family.end_to_end import EndToEnd, Postprocessing, Preprocessing
    from pipeline.family.recording import Recording


@dataclass(frozen=True)
class Axis:
    """A size that `sample` takes.

    Attributes:
        opt: Its usual value.
        min, max: The least and the most that the model supports, where it has such limits.
    """

    opt: int
    min: int | None = None
    max: int | None = None
    #: The model takes only sizes that lie whole steps from `opt`.
    step: int = 1
    #: The default `max`, where that is to be more than about twice `opt`.
    default_max: int | None = None
    #: For a KV cache: the name of the cache's length, which `sample` takes too. It gets its range from this axis.
    after: str | None = None
    #: `min` and `max` are what the program's own steps can lead to, so a caller loses no size by them.
    is_derived: bool = False


@dataclass(frozen=True)
class Part:
    """The module that is exported for a component."""

    module: nn.Module

    # The fields below are not public.
    #: File names. `{name}` and `{precision}` are filled in.
    onnx: str = "{name}.onnx"
    engine: str = "{name}.engine"
    #: Its precision, unless the config names this very component or asks for tf32.
    precision: str | None = None
    #: Axes that go by another name in this graph.
    axis_names: Mapping[str, str] = field(default_factory=dict)
    #: Set if only some samples call it, or fill a tensor of it: the name of the axis that follows from no other.
    occasional_axis: str | None = None
    #: Submodules that its forward never calls, so that a change in them does not export it again.
    unused: Sequence[nn.Module] = ()
    #: Gives the graph of a module that is not traced. Its weights are named as a trace would name them.
    graph: Callable[[ComponentSpec], ir.Model] | None = None
    #: For a module that is not traced: whether the size of an output may depend on values.
    has_sizes_by_values: bool = False
    #: For a module that is not traced: gives the component the order and the dtypes that its graph's tensors have.
    interface: Callable[[ComponentSpec], ComponentSpec] | None = None


@dataclass(frozen=True)
class DeclaredState:
    """The config's `state`, for a model that has been made a pure function."""

    #: The model as it was before, which keeps its state as its user knows it.
    original: Subject
    inputs: Mapping[str, str]
    buffers: Sequence[str]


@dataclass(frozen=True)
class Subject:
    """What a recipe's `load` returns: a loaded model, how to call it, and its components.

    Raises:
        InputError: It has `parts` without a `wiring` that has a `kind`, or the reverse.
    """

    model: nn.Module
    #: `sample(batch_size, **axes)` gives the model's keyword inputs. The random generators are seeded before each call.
    sample: Callable[..., Mapping[str, Any]]
    #: By the names under which `sample` takes them.
    axes: Mapping[str, Axis] = field(default_factory=dict)
    #: Submodule paths. By default, the whole model is one component named "model".
    components: Sequence[str] = ()
    #: Unless the config sets another.
    precision: str = "fp32"

    #: By name, components that are not plain submodules. They come with a `wiring`, and replace `components`.
    parts: Mapping[str, Part] = field(default_factory=dict)
    #: The metadata's `wiring`, whose `kind` is a key of its family's `wirings`. Its other keys are JSON data.
    wiring: Mapping[str, Any] = field(default_factory=dict)
    #: Calls the model with a sample, where `model(**inputs)` is not the way.
    run: Callable[[Mapping[str, Any]], Any] | None = None
    #: More metadata, from the recorded call at the usual sizes, the batch size and each part's precision.
    describe: Callable[[Recording, int, Mapping[str, str]], Mapping[str, object]] | None = None
    #: By name, the data files that the bundle carries for the recipe's `empty_model` and `processor`. A large
    #: one may be a function that writes it to a path.
    files: Mapping[str, bytes | Callable[[Path], None]] = field(default_factory=dict)
    #: For a KV cache: turns a sample into one whose tokens `run` feeds in several calls, each on the last one's cache.
    stepwise: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    #: Whether its graphs or its metadata hold for one batch size only.
    static_batch: bool = False
    #: Not public. What computes the model, where that is not PyTorch: a key of the manifest's `REFERENCES`.
    reference: str | None = None
    #: Not public. For outputs whose error is reported along their last dimension: a label for each index.
    dimensions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: `encode(examples, ranges)` gives the user's examples as one sample, with a row for each and its sizes in range.
    encode: Callable[[Sequence[Any], Mapping[str, AxisRange]], Mapping[str, Any]] | None = None
    #: Where `sample` gives private values: a function like it that gives made-up ones, in the same shapes. The bundle
    #: stores those, and verification uses both.
    stored_sample: Callable[..., Mapping[str, Any]] | None = None
    #: The names of parameters that the checkpoint lacks and inference never reads. They alone may hold NaN.
    unread_weights: Sequence[str] = ()
    #: Not public. Set as the model is loaded, if the config has `state`.
    state: DeclaredState | None = None
    #: Not public. Whether the user gave `sample`, which may then hold real data.
    has_users_sample: bool = False
    #: By the name of an output, for the measure of quality. An output that has none must pass under every reading.
    readings: Mapping[str, Reading] = field(default_factory=dict)
    #: Not public. The names of its classes, in the order of their numbers.
    labels: Sequence[str] = ()
    #: Not public. What `bundle.run` runs, where that is not the model's own call; or why it can run nothing.
    program: EndToEnd | NoProgram | None = None
    #: Not public. For `end_to_end`: the steps around the model, of which loading makes its `program`.
    preprocessing: Preprocessing | None = None
    postprocessing: Postprocessing | None = None

    def __post_init__(self) -> None:
        if bool(self.parts) != ("kind" in self.wiring):
            raise InputError(
                "a Subject needs both `parts` and a `wiring` with a `kind`, or neither.", "Fix its recipe."
            )
