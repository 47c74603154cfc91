"""The tensors that a component takes and gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.contract.records import read_as

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
DTYPE_OF_PRECISION = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}

ADD_MAX_RESULTS = "Add the line `max_results: 300` to the config, with the most rows that an output may have."

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Padding:
    """How an output whose size depends on values has a fixed shape: its true rows come first, and zeros follow.

    Attributes:
        dimension: That of the rows. Its size is the config's `max_results`.
        count: The output, of int64 and the shape [1], that holds their number. Where that is greater, rows were lost.
    """

    dimension: int
    count: str


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that a component takes or gives.

    Attributes:
        name: Its name in the graph.
        dtype: Such as `"float32"` or `"bfloat16"`.
        shape: A number is a static size, and a string names an axis.
        padding: Set for an output of an engine whose size depends on values.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    padding: Padding | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {format_shape(self.shape)}"

    def to_json(self) -> dict[str, object]:
        fields: dict[str, object] = {"name": self.name, "dtype": self.dtype, "shape": list(self.shape)}
        if self.padding:
            fields["padding"] = {"dimension": self.padding.dimension, "count": self.padding.count}
        return fields

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> TensorSpec:
        padding = read_as(Padding, data["padding"], "padding") if "padding" in data else None
        spec = cls(data["name"], data["dtype"], tuple(data["shape"]), padding)
        sizes_are_sound = all(isinstance(size, str) or (type(size) is int and size >= 0) for size in spec.shape)
        if not (isinstance(spec.name, str) and spec.dtype in DTYPES and sizes_are_sound):
            raise ValueError(f"{spec} is not a valid tensor")
        return spec


def read_outputs(listed: Sequence[Mapping[str, Any]]) -> tuple[TensorSpec, ...]:
    """The outputs of a component or a program. `ValueError` if one is not valid, or is padded and has no count."""
    outputs = tuple(map(TensorSpec.from_json, listed))
    for tensor in outputs:
        if tensor.padding is None:
            continue
        dimension = tensor.padding.dimension
        if not (0 <= dimension < len(tensor.shape) and isinstance(tensor.shape[dimension], int)):
            raise ValueError(f"{tensor} is padded along {dimension}, which is no dimension of a fixed size")
        if count_spec(tensor.padding.count) not in outputs:
            raise ValueError(f"{tensor} is padded, but no output is its count {count_spec(tensor.padding.count)}")
    return outputs


def count_spec(name: str) -> TensorSpec:
    return TensorSpec(name, "int64", (1,))


def counts_of(outputs: Sequence[TensorSpec]) -> list[str]:
    """The names of the outputs that count the rows of padded ones. They are none of the model's own."""
    return list(dict.fromkeys(tensor.padding.count for tensor in outputs if tensor.padding))


def own_outputs(outputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Outputs as a caller gets them: there are no counts, and a padded dimension is an axis, named after its count."""
    counts = counts_of(outputs)
    own = []
    for tensor in outputs:
        if tensor.padding:
            shape = list(tensor.shape)
            shape[tensor.padding.dimension] = tensor.padding.count
            own.append(replace(tensor, shape=tuple(shape), padding=None))
        elif tensor.name not in counts:
            own.append(tensor)
    return tuple(own)


def axes_of(tensors: Sequence[TensorSpec]) -> list[str]:
    """The dynamic axes of some tensors, in order of first use."""
    return list(dict.fromkeys(size for tensor in tensors for size in tensor.shape if isinstance(size, str)))


def sizes_of(tensors: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size that each axis has in one call."""
    return {
        axis: int(size)
        for tensor in tensors
        for axis, size in zip(tensor.shape, shapes[tensor.name], strict=True)
        if isinstance(axis, str)
    }


def format_shape(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items()) or "its fixed shape"
