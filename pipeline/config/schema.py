"""Every key of the config, with its type and its default."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pipeline.config.sections import BackendSection, PluginSection, RecipeSection, Section, section_class, section_names
from pipeline.config.values import (
    BackendName,
    Count,
    Distinct,
    Finite,
    Gpu,
    Listed,
    Number,
    Positive,
    Precision,
    Text,
    Word,
    listed,
    one_of,
)
from pipeline.contract.formats import FORMATS
from pipeline.contract.metadata import RESERVED_KEYS
from pipeline.contract.profiles import AxisRange
from pipeline.errors import InputError

_Section = TypeVar("_Section", bound=PluginSection)

MAX_VARIANTS = 256
#: The axes of the photo that an end-to-end program takes. They are none of the model's.
IMAGE_AXES = ("image_height", "image_width")
NORMALIZATIONS = {
    "0..1": {"mean": [0.0], "std": [1.0]},
    "-1..1": {"mean": [0.5], "std": [0.5]},
    "0..255": {"mean": [0.0], "std": [1 / 255]},
    "imagenet": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
}


def _batch(sizes: list[int]) -> list[int]:
    if len(sizes) not in (1, 3) or sizes != sorted(sizes):
        raise ValueError("should be one size, or the least, the usual and the greatest, such as 1,8,32")
    return sizes[:1] if sizes[0] == sizes[-1] else sizes


class ModelConfig(Section):
    path: Text | None = None
    revision: Text | None = None
    recipe: Annotated[Text, Word] | None = None
    trust_remote_code: bool = False
    factory: Text | None = None
    args: dict[str, Any] = {}
    weights: Text | None = None
    sample: Text | None = None
    #: Files and folders. To list them, even none, is to vouch that the model's code reads nothing else.
    inputs: Annotated[list[Text], Listed] | None = None


def _column(name: str) -> int | str:
    return int(name) if name.isdecimal() else name


def _columns(value: object) -> object:
    """In a text such as `2,3`, digits are columns' numbers, as they are in a list."""
    if isinstance(value, str):
        return [_column(name.strip()) for name in value.split(",")]
    return listed(value)


#: A column's name, or its number from 1.
Column = Annotated[int, Field(strict=True, ge=1)] | Annotated[str, Field(strict=True, min_length=1)]
Columns = Annotated[list[Column], BeforeValidator(_columns), Distinct]


class Normalization(Section):
    """A pixel from 0 to 1 becomes `(pixel - mean) / std`. Each has one value, or one for each channel."""

    mean: Annotated[list[Finite], Listed, Field(min_length=1)]
    std: Annotated[list[Positive], Listed, Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: object) -> object:
        if isinstance(value, dict | Normalization):
            return value
        if str(value).lower() not in NORMALIZATIONS:
            raise ValueError(f"should be one of {', '.join(NORMALIZATIONS)}, or hold a mean and a std")
        return NORMALIZATIONS[str(value).lower()]


class DataConfig(Section):
    """The user's own examples, and whatever their files leave open about how to read them."""

    #: A file, a folder, or a function as `model.factory` names one.
    path: Text
    #: The columns that fill a model's only vector, in order. `2..9` stands for those numbers.
    features: Columns = []
    #: The column of the text, or those of a pair.
    text: Annotated[Columns, Field(max_length=2)] = []
    #: The column of the text that a model which generates should give.
    target: Column | None = None
    image: Column | None = None
    audio: Column | None = None
    normalize: Normalization | None = None
    resize: Annotated[Literal["crop", "stretch"], Word] | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    #: The line that names the columns, from 1. With 0, none does.
    header_line: Annotated[int, Number, Field(ge=0)] | None = None
    #: Whether quotes enclose cells, or are part of their text.
    quoted: bool | None = None
    decimal: Literal[".", ","] | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value


class AxisConfig(Section):
    """What the user wrote of an axis. An end or a step left out is a default, which may be narrowed."""

    min: Annotated[int, Number, Field(ge=0, lt=2**31)] | None = None
    opt: Count | None = None
    max: Count | None = None
    step: Count | None = None

    @property
    def sizes(self) -> dict[str, Any]:
        written = {"min": self.min, "opt": self.opt, "max": self.max}
        return {name: size for name, size in written.items() if size is not None}

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, data: object) -> object:
        if isinstance(data, list) and len(data) == 3:
            return dict(zip(("min", "opt", "max"), data, strict=True))
        return {"opt": data} if isinstance(data, int | float | str) else data

    @model_validator(mode="after")
    def _in_order(self) -> AxisConfig:
        sizes = list(self.sizes.values())
        if sizes != sorted(sizes):
            raise ValueError("needs min <= opt <= max")
        if len({size % (self.step or 1) for size in sizes}) > 1:
            raise ValueError(f"needs min, opt and max to lie whole steps of {self.step} apart")
        return self


class StateConfig(Section):
    """What a model carries from one call to the next."""

    #: For an input, the output of the call before that it takes.
    inputs: dict[Text, Text] = {}
    #: The paths of the buffers that a call updates.
    buffers: Annotated[list[Text], Listed, Distinct] = []
    #: The length of the stream that is compared with PyTorch.
    verify_calls: Count = 1000

    @property
    def is_declared(self) -> bool:
        return bool(self.inputs or self.buffers)


class VerifyConfig(Section):
    relative_error: Positive | None = None
    worst_error: Positive | None = None


class QualityConfig(Section):
    #: The budget. By default, the measure's own.
    min: Annotated[float, Number, Field(allow_inf_nan=False)] | None = None
    metric: Text | None = None
    #: For each pattern of layers, the format that they are pinned to.
    keep: dict[Text, Annotated[str, Word, one_of("none", "fp32", *FORMATS)]] = {}
    #: The most that are taken from the data.
    examples: Annotated[Count, Field(ge=8, le=100_000)] = 512

    @field_validator("keep", mode="before")
    @classmethod
    def _unquantized(cls, value: object) -> object:
        patterns = listed(value)
        return dict.fromkeys(map(str, patterns), "none") if isinstance(patterns, list) else patterns

    @model_validator(mode="after")
    def _no_percentage(self) -> QualityConfig:
        if self.metric is None and self.min is not None and self.min >= 2:
            raise ValueError(f"has the min {self.min:g}, where the fp32 model has 1; write {self.min / 100:g}")
        return self


class TensorRTConfig(BackendSection):
    """The section `tensorrt`. It lies here because a matrix and a cluster choose their GPUs through it."""

    PATHS = ("timing_cache",)

    workspace_mb: Count | None = None
    timing_cache: Text | None = None
    version_compatible: bool = False
    hardware_compatibility: Annotated[Literal["none", "ampere_plus", "same_compute_capability"], Word] = "none"
    gpus: Annotated[list[Gpu], Listed, Distinct] = []

    def fingerprint(self) -> Mapping[str, object]:
        """The timing cache only saves time, and the other keys show in the backend's target."""
        return {"workspace size": self.workspace_mb}


class LimitsConfig(Section):
    """What one step may take. Without `memory_mb`, a little under the machine's memory."""

    memory_mb: Count | None = None
    seconds: Positive = 4 * 3600.0
    #: What the bundle may take of its GPU, for its weights, its activations and its KV cache.
    gpu_memory_mb: Count | None = None


class BenchmarkConfig(Section):
    iterations: Count = 20
    warmup: Annotated[int, Number, Field(ge=0)] = 5
    compile: bool = True


class MatrixConfig(Section):
    """Each combination of these gets a bundle of its own."""

    batch_size: Annotated[list[Count], Listed, Distinct] = []
    precision: Annotated[list[Precision], Listed, Distinct] = []
    backend: Annotated[list[BackendName], Listed, Distinct] = []
    gpus: Annotated[list[Gpu], Listed, Distinct] = []

    @model_validator(mode="after")
    def _not_too_many(self) -> MatrixConfig:
        if math.prod(len(values) or 1 for _, values in self) > MAX_VARIANTS:
            raise ValueError(f"has more than the limit of {MAX_VARIANTS} variants")
        return self


class RayConfig(Section):
    #: The `accelerator_type` that stands for a GPU architecture, where it is not one of the well-known ones.
    accelerator_types: dict[Gpu, Text] = {}


@dataclass(frozen=True)
class _Unread:
    """A top-level value that is none of the core's, with its key, which pydantic does not tell a validator."""

    key: str
    value: object


def _read_section(unread: _Unread) -> PluginSection:
    if unread.key not in section_names():
        raise ValidationError.from_exception_data("Config", [{"type": "extra_forbidden", "input": unread.value}])
    return section_class(unread.key).model_validate({} if unread.value is None else unread.value)


def _defaults_of(kind: type[_Section]) -> _Section:
    try:
        return kind()
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"the config lacks the section of {kind.__name__}, which has no defaults: "
            f"{'.'.join(map(str, fault['loc'])) or 'it'} is missing.",
            "Add that section, as its package describes it.",
        ) from error


class Config(Section):
    """The core's keys. Beside them lie the sections of families and backends, which `section` gives."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[object, BeforeValidator(_read_section)]] = Field(init=False)

    model: ModelConfig | None = None
    components: Annotated[list[Text], Listed, Distinct] = []
    axes: dict[str, AxisConfig] = {}
    #: One size, or the least, the usual and the greatest.
    batch_size: Annotated[list[Count], Listed, AfterValidator(_batch)] | None = None
    kv_cache: bool = False
    #: Whether the program starts at a photo and ends at the answer, with the checkpoint's own steps.
    end_to_end: bool = False
    #: The user's own steps before and after the model: functions, as `model.factory` names one.
    preprocess: Text | None = None
    postprocess: Text | None = None
    #: The names of the model's classes, in the order of their numbers.
    labels: list[Text] = []
    #: The most rows of an output whose size depends on values.
    max_results: Count | None = None
    #: By component, with `default` for the rest.
    precision: dict[str, Precision] = {}
    backend: BackendName = "auto"
    #: Where PyTorch computes the reference.
    device: Annotated[Literal["auto", "cpu", "cuda"], Word] = "auto"
    transforms: Annotated[list[Annotated[Text, Word]], Listed, Distinct] = []
    data: DataConfig | None = None
    #: By component, with `default` for the rest.
    quantize: dict[str, Annotated[str, Word, one_of("none", *FORMATS)]] = {}
    quality: QualityConfig = Field(default_factory=QualityConfig)
    state: StateConfig = Field(default_factory=StateConfig)
    seed: Annotated[int, Number, Field(ge=0, lt=2**32)] = 0
    verify: VerifyConfig = Field(default_factory=VerifyConfig)
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    benchmark: BenchmarkConfig = Field(default_factory=BenchmarkConfig)
    matrix: MatrixConfig = Field(default_factory=MatrixConfig)
    ray: RayConfig = Field(default_factory=RayConfig)

    @property
    def batch(self) -> AxisRange:
        least, usual, most = ((self.batch_size or [1]) * 3)[:3]
        return AxisRange(least, usual, most)

    @property
    def has_steps(self) -> bool:
        """Whether it asks for steps before or after the model, so that a build with no program fails."""
        return bool(self.end_to_end or self.preprocess or self.postprocess)

    @property
    def image_axes(self) -> dict[str, AxisConfig]:
        """Those of `axes` that are the photo's, where the program takes one."""
        names = IMAGE_AXES if self.end_to_end or self.preprocess else ()
        return {name: axis for name, axis in self.axes.items() if name in names}

    @property
    def model_axes(self) -> dict[str, AxisConfig]:
        """The rest of `axes`."""
        return {name: axis for name, axis in self.axes.items() if name not in self.image_axes}

    @property
    def formats(self) -> set[str]:
        return set(self.quantize.values()) - {"none"}

    def format_of(self, component: str) -> str | None:
        format = self.quantize.get(component, self.quantize.get("default", "none"))
        return None if format == "none" else format

    def section(self, kind: type[_Section]) -> _Section:
        """The section of a class, or else its defaults. Raises `InputError` if it is absent and has a required key."""
        for _, section in self:
            if type(section) is kind:
                return section
        return _defaults_of(kind)

    def recipe_sections(self) -> dict[str, RecipeSection]:
        """By the name of their recipe, those that the config has."""
        return {name: section for name, section in self if isinstance(section, RecipeSection)}

    def for_gpus(self, gpus: list[str]) -> Config:
        """The same config with another `tensorrt.gpus`."""
        return self.model_copy(update={"tensorrt": self.section(TensorRTConfig).model_copy(update={"gpus": gpus})})

    @model_validator(mode="before")
    @classmethod
    def _mark_sections(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return data | {key: _Unread(key, value) for key, value in data.items() if key not in cls.model_fields}

    @field_validator("model", mode="before")
    @classmethod
    def _bare_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value

    @field_validator("precision", "quantize", mode="before")
    @classmethod
    def _one_for_all(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"default": value}

    @field_validator("state")
    @classmethod
    def _as_traced(cls, state: StateConfig, info: ValidationInfo) -> StateConfig:
        if state.is_declared and info.data.get("data"):
            raise ValueError("cannot go with data, whose examples are no streams; leave out data and quantize")
        if state.is_declared and info.data.get("transforms"):
            raise ValueError("cannot go with transforms, since a stream is compared with the untouched model")
        if state.is_declared and any(map(info.data.get, ("end_to_end", "preprocess", "postprocess"))):
            raise ValueError("cannot go with end_to_end, preprocess or postprocess; put those steps into the model")
        return state

    @field_validator("end_to_end", "preprocess", "postprocess")
    @classmethod
    def _in_a_program(cls, value: object, info: ValidationInfo) -> object:
        if value and info.data.get("kv_cache"):
            raise ValueError("cannot go with kv_cache, since a model that generates has no program")
        return value

    @field_validator("axes")
    @classmethod
    def _usable_names(cls, axes: dict[str, AxisConfig]) -> dict[str, AxisConfig]:
        for name in axes:
            if name == "batch_size":
                raise ValueError("cannot hold batch_size: set it at the top level, as in `batch_size: [1, 8, 32]`")
            if name in RESERVED_KEYS or not name.isidentifier():
                raise ValueError(f"cannot name an axis '{name}'; use a Python name such as seq_len")
        return axes
