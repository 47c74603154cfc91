"""What the recorded calls show of a component: its tensors, and which of their dimensions move with which axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor

from pipeline.contract.metadata import RESERVED_KEYS
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import DTYPE_OF_PRECISION, DTYPES, TensorSpec, format_sizes
from pipeline.errors import InputError, StageError
from pipeline.family.recording import Recorded, Recording
from pipeline.wiring import structure

#: A dimension's size in each call of each recording.
Track = tuple[tuple[int, ...], ...]
_ODDS = 50


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: The templates of its arguments and result, and the dtypes that its outputs have in the fp32 model.
    call: Mapping[str, object]
    #: The axes of its inputs that are none of the sample's own.
    derived: tuple[str, ...]


class AxisTable:
    """The axes of all components. A dimension that moves in a new way gets a new name and range."""

    def __init__(self, ranges: Mapping[str, AxisRange], recordings: Sequence[Recording]) -> None:
        self.ranges = dict(ranges)
        self.sampled = {name: tuple((recording.sizes[name],) for recording in recordings) for name in ranges}
        self._derived: dict[str, Track] = {}

    def find(self, track: Track) -> str | int | None:
        distinct = {size for sizes in track for size in sizes}
        if len(distinct) == 1:
            return distinct.pop()
        return next((name for name, known in (self.sampled | self._derived).items() if known == track), None)

    def add(self, component: str, track: Track) -> str:
        sizes = [size for per_call in track for size in per_call]
        follows = [
            name for name, own in self.sampled.items() if len(set(zip(own, track, strict=True))) == len(set(own))
        ]
        base = f"{component.replace('.', '_')}_{follows[0] if follows and len(set(track)) > 1 else 'len'}"
        names = (base + (f"_{number}" if number > 1 else "") for number in range(1, len(self.ranges) + 2))
        name = next(name for name in names if name not in self.ranges and name not in RESERVED_KEYS)
        if max(track[0]) < 1:
            raise InputError(f"{component} gets an empty tensor at the usual sizes. Raise `opt` under `axes`.")
        step = _step(self.sampled[follows[0]], self.ranges[follows[0]].step, track) if follows else 1
        self.ranges[name] = AxisRange(min(sizes), max(track[0]), max(sizes), step)
        self._derived[name] = track
        return name

    def add_occasional(self, name: str, track: Track) -> str:
        """An axis that takes any size between those seen. Its usual one is from the first sample that fills it."""
        sizes = [size for per_call in track for size in per_call]
        usual = next(max(per_call) for per_call in track if any(per_call))
        self.ranges[name] = AxisRange(min(sizes), usual, max(sizes))
        self._derived[name] = track
        return name


def _step(axis: Track, axis_step: int, track: Track) -> int:
    """What the sizes of a dimension that follows an axis are apart. One too large would refuse sound calls."""
    sizes = {size for per_call in track for size in per_call}
    at = {own: per_call for (own,), per_call in zip(axis, track, strict=True)}
    slopes = {
        Fraction((size - other) * axis_step, low - high)
        for (low, lows), (high, highs) in itertools.combinations(at.items(), 2)
        for size, other in itertools.product(lows, highs)
    }
    if len(at) > 2 and len(slopes) == 1 and (slope := slopes.pop()).denominator == 1:
        return abs(int(slope))
    if any(at.get(own + axis_step, per_call) != per_call for own, per_call in at.items()):
        return math.gcd(*(size - min(sizes) for size in sizes)) if len(sizes) > 2 else 1
    # No sample shows a single step, as for a padded length. A common factor counts unless chance explains it.
    factor = math.gcd(*sizes)
    return factor if factor ** len(sizes) >= _ODDS else 1


def infer_signature(
    name: str,
    recordings: Sequence[Recording],
    table: AxisTable,
    precision: str,
    aliases: Mapping[str, str],
    occasional_axis: str | None = None,
) -> Signature:
    calling = [recording for recording in recordings if recording.calls[name] or not occasional_axis]
    first = _assert_uniform(name, calling or recordings)
    derived = []

    def spec(side: str, tensor: str) -> TensorSpec:
        example = getattr(first, side)[tensor]
        shape: list[int | str] = []
        for index in range(example.ndim):
            per_call = (
                [getattr(call, side)[tensor].shape[index] for call in recording.calls[name]] for recording in recordings
            )
            track = tuple(tuple(sizes[:1] if len(set(sizes)) == 1 else sizes) for sizes in per_call)
            size = table.find(track)
            if size is None and side == "inputs" and occasional_axis:
                size = table.add_occasional(occasional_axis, track)
            if size is None:
                size = table.add(name, track) if side == "inputs" else f"{tensor}_dim{index}"
            if side == "inputs" and isinstance(size, str) and size not in table.sampled:
                derived.append(size)
            if isinstance(size, str) and size in aliases:
                table.ranges[aliases[size]] = table.ranges[size]
            shape.append(aliases.get(size, size) if isinstance(size, str) else size)
        dtype = DTYPE_OF_PRECISION[precision] if example.is_floating_point() else _dtype(example)
        if dtype not in DTYPES:
            raise StageError(f"{name} cannot be exported: '{tensor}' is {dtype}, which no engine has. Convert it.")
        return TensorSpec(tensor, dtype, tuple(shape))

    inputs = tuple(spec("inputs", tensor) for tensor in first.inputs)
    outputs = tuple(spec("outputs", tensor) for tensor in first.outputs)
    dtypes = {tensor: _dtype(value) for tensor, value in first.outputs.items()}
    call = {"arguments": first.arguments, "result": first.result, "dtypes": dtypes}
    return Signature(inputs, outputs, call, tuple(dict.fromkeys(derived)))


def _assert_uniform(name: str, recordings: Sequence[Recording]) -> Recorded:
    """One graph serves all calls, so they may differ only in the sizes and values of their tensors."""
    for recording in recordings:
        if not recording.calls[name]:
            raise InputError(
                f"the model never calls the component {name} at {format_sizes(recording.sizes)}.",
                "List only submodules that forward calls; for a list of layers, name each layer.",
            )
    first = recordings[0].calls[name][0]
    usual = format_sizes(recordings[0].sizes)
    for side in ("inputs", "outputs"):
        if not getattr(first, side):
            raise StageError(
                f"{name} cannot be exported: it has no tensor among its {side}. Choose other `components`."
            )
    for recording in recordings:
        for call in recording.calls[name]:
            for what, then, now in _differences(first, call):
                raise StageError(
                    f"{name} cannot be exported as one graph: {what} is {then} in one call ({usual}) and {now} in "
                    f"another ({format_sizes(recording.sizes)}).",
                    "Pass what varies as a tensor, or choose other `components`.",
                )
    return first


def _differences(first: Recorded, other: Recorded) -> list[tuple[str, str, str]]:
    pairs = [
        (f"its argument '{key}'", first.arguments.get(key), other.arguments.get(key))
        for key in first.arguments | other.arguments
    ]
    pairs.append(("its result", first.result, other.result))
    found = [
        (what, structure.describe(then), structure.describe(now))
        for what, then, now in pairs
        if structure.canonical(then) != structure.canonical(now)
    ]
    if found:
        return found
    kinds = [
        {key: f"{_dtype(value)} of rank {value.ndim}" for key, value in {**call.inputs, **call.outputs}.items()}
        for call in (first, other)
    ]
    return [(f"'{key}'", kind, kinds[1][key]) for key, kind in kinds[0].items() if kind != kinds[1][key]]


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
