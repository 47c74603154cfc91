"""`export_metadata.json`: the one record of what is baked into the engines."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, TypeVar

from pipeline.contract.components import ComponentSpec, well_formed
from pipeline.contract.files import FileRecord, parse_records
from pipeline.contract.kv_cache import InPlaceCache
from pipeline.contract.profiles import AxisRange, Profile, default_range, read_program_axes, shape_profile
from pipeline.contract.quality import QualityRecord
from pipeline.contract.records import read_as
from pipeline.contract.state import StreamState
from pipeline.contract.tensors import TensorSpec, axes_of
from pipeline.contract.weights import WeightsSource
from pipeline.errors import BundleError

T = TypeVar("T")

METADATA_FILE = "export_metadata.json"
EXPORT_METADATA_SCHEMA_VERSION = 1
#: A reader of schema 1 would misread a file with one of these keys, so such a file has schema 2, and no other does.
KEYS_OF_SCHEMA_2 = ("dynamic_batch", "axis_after", "reference", "quantize")
#: The axis of a dynamic batch.
BATCH = "batch"
#: From the most exact to the least. tf32 is stored as fp32, and rounds the operands of its products.
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
#: An axis is a top-level key too, so it cannot take one of these names.
RESERVED_KEYS = frozenset(
    (
        "schema_version",
        "recipe",
        "batch_size",
        "precision",
        "axis_ranges",
        "axis_steps",
        "components",
        "wiring",
        "files",
        "model_digest",
        "definition_digest",
        "exporter_digest",
        "transforms",
        "model_source",
        "model_identity",
        "weights_source",
        "model_files",
        "tools",
        "verify",
        "weight_checks",
        "mixed_precision",
        "split_digest",
        "quality",
        "program",
        "stream_state",
        *KEYS_OF_SCHEMA_2,
    )
)


@dataclass(frozen=True)
class WiringSpec:
    """How `attach` leads the model's call through the components."""

    #: `None` where another tool exported the graphs.
    kind: str | None = None
    #: By component, the path of the submodule that it replaces.
    paths: Mapping[str, str] = field(default_factory=dict)
    #: The outputs that go back in at the next call, such as a KV cache.
    state: tuple[str, ...] = ()
    #: The components that run one after another with nothing between them.
    engine_chain: tuple[str, ...] = ()
    #: Set where a KV cache is written in place. Before schema 3, a graph gave its whole cache back.
    in_place: InPlaceCache | None = None


@dataclass(frozen=True)
class DynamicBatch:
    #: The components in which no row of a batch affected another.
    independent_rows: tuple[str, ...]


@dataclass(frozen=True)
class MixedPrecision:
    #: The format of each layer that was kept in higher precision.
    kept: Mapping[str, str] = field(default_factory=dict)
    #: The config's `quality.keep`.
    pins: Mapping[str, str] = field(default_factory=dict)
    #: With quantization: the share of the weights that have the format asked for.
    share: float | None = None
    #: With quantization: the `bytes` and `quality` of each round of the search, and which one was `chosen`.
    search: Sequence[Mapping[str, float | bool]] = ()


class _WeightCheckOfEveryRelease(TypedDict):
    #: Where the component's weights are in the model.
    paths: list[str]
    #: Digests of a few values of each tensor, in that rounding.
    bf16: str
    fp16: str


class WeightCheck(_WeightCheckOfEveryRelease, total=False):
    """What tells `attach` whether a model has the weights that a component was built from."""

    #: By rounding, a digest of every value.
    all: dict[str, str]
    integer_paths: list[str]
    integers: str


@dataclass(frozen=True, eq=False)
class Metadata(Mapping[str, Any]):
    """The contents of `export_metadata.json`. `from_json` makes one, and `updated` a changed copy.

    A field has the name of its key, and its default stands for a file without that key. The keys that a family adds
    with `Subject.describe` are read with `section`. For the hooks of outside families, and for what compares whole
    files, it is also a read-only mapping of all the file's keys.
    """

    batch_size: int
    #: The default. A component has its own.
    precision: str
    #: The file's keys, in their order, with those that this release does not know.
    _document: Mapping[str, object] = field(repr=False)
    #: NVIDIA's script names no recipe.
    recipe: str = "gr00t"

    #: From the axes' own keys, `axis_ranges`, `axis_steps`, `axis_after` and the program. Other exporters state none.
    axes: Mapping[str, AxisRange] = field(default_factory=dict)
    dynamic_batch: DynamicBatch | None = None
    #: Whether the whole model's rows did not affect each other, so that a batch may be divided.
    any_batch: bool = False

    #: Empty until the graphs are exported, and where another tool exported them.
    components: Mapping[str, ComponentSpec] = field(default_factory=dict)
    wiring: WiringSpec = WiringSpec()
    #: For a model whose config declares `state`.
    stream_state: StreamState | None = None
    weight_checks: Mapping[str, WeightCheck] = field(default_factory=dict)
    #: Every other file of `onnx/`.
    files: Mapping[str, FileRecord] = field(default_factory=dict)
    #: Of those, the ones that hold the model's config, its tokenizer and the like.
    model_files: tuple[str, ...] = ()

    #: What computed the samples: a key of the manifest's `REFERENCES`.
    reference: str = "pytorch"
    #: The tolerances that the config set.
    verify: Mapping[str, float] = field(default_factory=dict)
    transforms: tuple[str, ...] = ()
    #: The format of each quantized component.
    quantize: Mapping[str, str] = field(default_factory=dict)
    mixed_precision: MixedPrecision = MixedPrecision()
    #: With quantization: of the data, the seed and the count of examples.
    split_digest: str | None = None
    quality: QualityRecord | None = None

    #: Of the weights.
    model_digest: str | None = None
    #: Of what defines the model.
    definition_digest: str | None = None
    #: Of enginesmith's code and its tools' versions.
    exporter_digest: str | None = None
    #: A digest that all releases of one model share.
    model_identity: str | None = None
    model_source: Mapping[str, object] = field(default_factory=dict)
    #: `None` where another tool exported the graphs.
    weights_source: WeightsSource | None = None
    #: The version of each package that exported the model.
    tools: Mapping[str, str | None] = field(default_factory=dict)

    @classmethod
    def from_json(cls, document: Mapping[str, object]) -> Metadata:
        """Read the file's JSON object. `ValueError` names a key whose value is of the wrong form."""
        document = copy.deepcopy(dict(document))
        stated = {key: value for key, value in document.items() if key in RESERVED_KEYS and value is not None}
        # These fields are more than the value of one key.
        components = stated.pop("components", {})
        files = stated.pop("files", {})
        stated.pop("weights_source", None)
        stated["any_batch"] = bool(document.get("any_batch"))
        plain = read_as(cls, {**stated, "_document": document})
        return replace(
            plain,
            axes=_read_axes(plain),
            components=_read_components(components),
            files=_read_files(files),
            weights_source=_read_weights_source(plain),
        )

    def to_json(self) -> dict[str, Any]:
        """A copy of the file's JSON object."""
        return copy.deepcopy(dict(self._document))

    def updated(self, **keys: object) -> Metadata:
        """A copy in which these keys of the file have these JSON values."""
        return Metadata.from_json({**self._document, **keys})

    def section(self, kind: type[T], key: str | None = None) -> T:
        """Read the keys that a family added.

        Args:
            kind: A dataclass or a `TypedDict` with a field for each of them. One with a default may be absent.
            key: The key that they lie under, if they are not at the top.

        Raises:
            BundleError: A key is missing, or its value has another type.
        """
        try:
            return read_as(kind, self._document.get(key, {}) if key else self._document, key or "")
        except ValueError as error:
            raise BundleError(f"{METADATA_FILE} cannot be used: {error}.", "Build the bundle again.") from error

    @property
    def described_wiring(self) -> Mapping[str, object]:
        """`Subject.wiring` as it was recorded, with the keys of the wiring's own. Empty if there is none."""
        return self.section(dict[str, object], "wiring")

    @property
    def is_gr00t(self) -> bool:
        return self.recipe == "gr00t"

    @property
    def is_transformed(self) -> bool:
        """Whether the graphs are not just the model as it was traced."""
        return bool(self.transforms or self.quantize)

    @property
    def has_kv_cache(self) -> bool:
        return any(axis.after for axis in self.axes.values())

    @property
    def independent_rows(self) -> tuple[str, ...]:
        """The components whose batch is dynamic, and in which no row affected another."""
        return self.dynamic_batch.independent_rows if self.dynamic_batch else ()

    @property
    def batch_sizes(self) -> list[int]:
        """As the config's `batch_size`: one size, or the least, the usual and the greatest."""
        if self.dynamic_batch is None:
            return [self.batch_size]
        return [self.axes[BATCH].min, self.batch_size, self.axes[BATCH].max]

    def usual_size(self, axis: str) -> int | None:
        size = self._document.get(key_of_axis(self.recipe, axis))
        return size if type(size) is int and size >= 1 else None

    def ranges_of(self, inputs: Sequence[TensorSpec]) -> dict[str, AxisRange]:
        """The range of each dynamic axis of the inputs. `ValueError` if the metadata does not size one."""
        ranges = {}
        for axis in axes_of(inputs):
            if axis in self.axes:
                ranges[axis] = self.axes[axis]
                continue
            key = key_of_axis(self.recipe, axis)
            usual = self.usual_size(axis)
            if usual is None:
                raise ValueError(
                    f"the dynamic axis '{axis}' has no size: {METADATA_FILE} is missing required key '{key}'. "
                    "Add the key with the axis's usual size, or export again."
                )
            ranges[axis] = self.axes.get(key) or default_range(usual)
        return ranges

    def profile_of(self, inputs: Sequence[TensorSpec]) -> Profile:
        """The least, the usual and the greatest shape of each input. `ValueError` as for `ranges_of`."""
        return shape_profile(inputs, self.ranges_of(inputs))

    def __getitem__(self, key: str) -> Any:
        return self._document[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._document)

    def __len__(self) -> int:
        return len(self._document)


def schema_of(document: Mapping[str, object]) -> int:
    """The oldest schema that has all of a file's keys."""
    wiring = document.get("wiring")
    if isinstance(wiring, Mapping) and "in_place" in wiring:
        return 3
    program = document.get("program")
    if isinstance(program, Mapping) and "aspect_ratios" in program:
        return 3
    if _has_padding(document.get("components")) or _has_padding(program):
        return 3
    components = document.get("components")
    specs = components.values() if isinstance(components, Mapping) else ()
    if any(isinstance(spec, Mapping) and "rounds_inputs" in spec for spec in specs):
        return 3
    return 2 if any(key in document for key in KEYS_OF_SCHEMA_2) else EXPORT_METADATA_SCHEMA_VERSION


def _has_padding(part: object) -> bool:
    """Whether a part of the file, which may be damaged, describes a padded tensor."""
    if isinstance(part, Mapping):
        return {"shape", "dtype", "padding"} <= part.keys() or any(map(_has_padding, part.values()))
    return isinstance(part, list) and any(map(_has_padding, part))


def key_of_axis(recipe: object, axis: str) -> str:
    """The top-level key that holds an axis's usual size."""
    return "llm_seq_len" if recipe in (None, "gr00t") and axis in ("seq_len", "sequence_length") else axis


@dataclass(frozen=True)
class _StatedAxes:
    axis_ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    axis_steps: Mapping[str, int] = field(default_factory=dict)
    axis_after: Mapping[str, str] = field(default_factory=dict)
    program: Mapping[str, object] = field(default_factory=dict)


def _read_axes(metadata: Metadata) -> dict[str, AxisRange]:
    stated = read_as(_StatedAxes, metadata)
    axes = read_program_axes(stated.program)
    for axis, (least, most) in stated.axis_ranges.items():
        usual = metadata.usual_size(axis)
        if usual is not None:
            axes[axis] = AxisRange(least, usual, most, stated.axis_steps.get(axis, 1), stated.axis_after.get(axis))
    if metadata.dynamic_batch and BATCH not in axes:
        raise ValueError(f"it has a dynamic_batch, but no range for the axis {BATCH}")
    return axes


def _read_components(listed: object) -> dict[str, ComponentSpec]:
    entries = read_as(dict[str, dict[str, object]], listed, "its list of components")
    with well_formed("its list of components"):
        return {name: ComponentSpec.from_json(name, entry) for name, entry in entries.items()}


def _read_files(listed: object) -> dict[str, FileRecord]:
    with well_formed("its list of files"):
        return parse_records(read_as(dict[str, object], listed, "its list of files"))


def _read_weights_source(metadata: Metadata) -> WeightsSource | None:
    if not metadata.model_digest:
        return None
    recorded = read_as(dict[str, object], metadata.get("weights_source", {}), "weights_source")
    return read_as(
        WeightsSource, {**metadata.model_source, **recorded, "digest": metadata.model_digest}, "weights_source"
    )
