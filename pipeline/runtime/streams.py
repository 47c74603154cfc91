"""Typed streams: the only way into and out of an engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from pipeline.backends import arrays
from pipeline.contract.metadata import BATCH
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import TensorSpec, format_shape
from pipeline.errors import InputError, nearest

#: Only a loaded bundle holds this, so only it makes streams.
FROM_BUNDLE = object()


class Stream:
    """One tensor of one component. It carries any number of transfers, all in one direction."""

    __slots__ = ("_component", "_spec")

    def __init__(self, key: object = None, component: str = "", spec: Any = None) -> None:
        if key is not FROM_BUNDLE:
            raise TypeError(f"a {type(self).__name__} comes from a loaded bundle: see load_bundle(path)[name].")
        self._component = component
        self._spec: TensorSpec = spec

    @property
    def tensor_id(self) -> str:
        """The tensor's name."""
        return self._spec.name

    @property
    def dtype(self) -> str:
        """Such as `"float32"`."""
        return self._spec.dtype

    @property
    def shape(self) -> tuple[int | str, ...]:
        """A number is a static size, and a string names an axis."""
        return self._spec.shape

    @property
    def spec(self) -> TensorSpec:
        """The name, the dtype and the shape as one value."""
        return self._spec

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stream):
            return NotImplemented
        return (type(self), self._component, self._spec) == (type(other), other._component, other._spec)

    def __hash__(self) -> int:
        return hash((type(self), self._component, self._spec))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._component}.{self._spec})"


class HostToDeviceStream(Stream):
    """An input of a component, from `bundle[name].inputs`. Making one by hand raises `TypeError`."""

    __slots__ = ()


class DeviceToHostStream(Stream):
    """An output of a component, from `bundle[name].outputs`. Making one by hand raises `TypeError`."""

    __slots__ = ()


S = TypeVar("S", bound=Stream)


class Streams(Sequence[S]):
    """Streams in the engine's order. Index them by position or by name."""

    def __init__(self, streams: Sequence[S]) -> None:
        self._streams = tuple(streams)

    @overload
    def __getitem__(self, key: int | str) -> S: ...
    @overload
    def __getitem__(self, key: slice) -> Sequence[S]: ...
    def __getitem__(self, key: int | str | slice) -> S | Sequence[S]:
        if isinstance(key, str):
            named = {stream.tensor_id: stream for stream in self._streams}
            if key not in named:
                raise KeyError(f"there is no tensor {key!r}, only {', '.join(named)}.{nearest(key, named)}")
            return named[key]
        return self._streams[key]

    def __contains__(self, key: object) -> bool:
        return any(key in (stream, stream.tensor_id) for stream in self._streams)

    def __len__(self) -> int:
        return len(self._streams)

    def __repr__(self) -> str:
        return repr(list(self._streams))


def check_transfer(
    component: str,
    spec: TensorSpec,
    value: Any,
    ranges: Mapping[str, AxisRange],
    batch: int,
    sizes: dict[str, tuple[int, str]],
) -> None:
    """Refuse a value that does not fit its tensor. `sizes` gathers each axis's first size and tensor in the call."""
    place = f"{component}: the input '{spec.name}'"
    if not (isinstance(value, np.ndarray | np.generic) or arrays.is_tensor(value)):
        raise InputError(f"{place} is a {type(value).__name__}, not a NumPy array or a torch tensor.")
    if (dtype := arrays.dtype_name(value)) != spec.dtype:
        raise InputError(f"{place} has dtype {dtype}, but the engine takes {spec.dtype}. Cast it first.")

    def refusal(detail: str) -> InputError:
        shapes = f"has shape {format_shape(value.shape)}, but the engine takes {format_shape(spec.shape)}"
        return InputError(f"{place} {shapes}{detail}")

    if len(value.shape) != len(spec.shape):
        raise refusal(".")
    for index, (size, wanted) in enumerate(zip(value.shape, spec.shape, strict=True)):
        if not isinstance(wanted, str):
            if size != wanted and index == 0 and wanted == batch:
                raise refusal(f": it was built for batch_size={batch}, not {size}. Build with --batch-size {size}.")
            if size != wanted:
                raise refusal(".")
        elif not ranges[wanted].holds(size):
            remedy = "--batch-size" if wanted == BATCH else "range under `axes`"
            raise refusal(f": {wanted} is {size}, outside {ranges[wanted]}. Build with a wider {remedy}.")
        elif (first := sizes.setdefault(wanted, (size, spec.name)))[0] != size:
            raise refusal(f": {wanted} is {size} here, but {first[0]} in '{first[1]}'.")
