"""A component's reference samples, in one safetensors file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pipeline.contract.files import Span
from pipeline.store.rankings import Ranking, from_stored, to_note, to_tensors

Arrays = Mapping[str, NDArray[Any]]


class Subset(NamedTuple):
    """Of a large output, only every `stride`-th element is kept."""

    shape: Sequence[int]
    stride: int
    all_finite: bool


@dataclass(frozen=True)
class Sample:
    """One call of a component in PyTorch, with floats in fp32."""

    inputs: Arrays
    outputs: Arrays
    #: By output, the errors of PyTorch itself in the component's precision.
    own_errors: Mapping[str, Any] = field(default_factory=dict)
    #: For each input that is `repeated`, the shape of its first period, which alone is stored.
    periods: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    subsets: Mapping[str, Subset] = field(default_factory=dict)
    #: For outputs that are ranked lists: what else near ties allow in them.
    rankings: Sequence[Ranking] = ()
    #: For outputs of integers or booleans: the same, with the other value wherever a near tie allows one.
    alternatives: Arrays = field(default_factory=dict)
    #: Those of them that add up near ties. They may lie as far from the output as their alternative, on either side.
    totals: Sequence[str] = ()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.inputs.items()}

    @property
    def masks(self) -> list[str]:
        """The outputs that have an integer for each pixel of an input that is a batch of photos."""
        photos = [value.shape[:3] for value in self.inputs.values() if value.dtype == np.uint8 and value.ndim == 4]
        names = []
        for name, value in self.outputs.items():
            shape = self.subsets[name].shape if name in self.subsets else value.shape
            if value.dtype.kind in "biu" and tuple(shape) in photos:
                names.append(name)
        return names

    def subsets_of(self, outputs: Arrays) -> dict[str, NDArray[Any]]:
        """The elements that `self.outputs` has. An output that is plainly wrong elsewhere keeps none, and so fails."""
        kept = dict(outputs)
        for name, (shape, stride, all_finite) in self.subsets.items():
            value = outputs[name]
            broken = ~np.isfinite(value) if all_finite else np.isnan(value)
            kept[name] = (
                value.reshape(-1)[::stride] if value.shape == tuple(shape) and not broken.any() else np.empty(0)
            )
        return kept


def repeated(cycle: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """A vector repeats over all elements in their order. Any other array repeats along its own axes."""
    if cycle.ndim == 1:
        return np.resize(cycle, shape)
    return np.pad(cycle, [(0, size - period) for size, period in zip(shape, cycle.shape, strict=True)], "wrap")


def _cycle_of(value: NDArray[Any], period: Sequence[int]) -> NDArray[Any]:
    return value.reshape(-1)[: period[0]] if len(period) == 1 else value[tuple(map(slice, period))]


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    tensors: dict[str, NDArray[Any]] = {}
    for index, sample in enumerate(samples):
        cycles = {name: _cycle_of(sample.inputs[name], period) for name, period in sample.periods.items()}
        sides = {"in": {**sample.inputs, **cycles}, "out": sample.outputs, "alternative": sample.alternatives}
        sides |= {f"ranking/{number}": to_tensors(ranking) for number, ranking in enumerate(sample.rankings)}
        for side, values in sides.items():
            tensors |= {f"{index}/{side}/{name}": np.require(value, requirements="C") for name, value in values.items()}
    # The library writes several notes in a random order, so there is one. Its outputs' names hold no slash.
    notes = [
        {
            **sample.own_errors,
            **{f"in/{name}": sample.inputs[name].shape for name in sample.periods},
            **{f"out/{name}": subset for name, subset in sample.subsets.items()},
            **{f"total/{name}": True for name in sample.totals},
            **{f"ranking/{number}": to_note(ranking) for number, ranking in enumerate(sample.rankings)},
        }
        for sample in samples
    ]
    path.write_bytes(safetensors.numpy.save(tensors, {"own_errors": json.dumps(notes)}))


def read_samples(span: Span) -> list[Sample]:
    data = span.head(span.size)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    # The library gives them in a random order, which would reach the manifest.
    tensors = dict(sorted(safetensors.numpy.load(data).items()))
    samples = []
    for index, notes in enumerate(json.loads(header["__metadata__"]["own_errors"])):
        inputs = _below(f"{index}/in/", tensors)
        shapes = _below("in/", notes)
        samples.append(
            Sample(
                inputs | {name: repeated(inputs[name], shape) for name, shape in shapes.items()},
                _below(f"{index}/out/", tensors),
                {name: errors for name, errors in notes.items() if "/" not in name},
                {name: inputs[name].shape for name in shapes},
                {name: Subset(*subset) for name, subset in _below("out/", notes).items()},
                tuple(
                    from_stored(note, _below(f"{index}/ranking/{number}/", tensors))
                    for number, note in _below("ranking/", notes).items()
                ),
                _below(f"{index}/alternative/", tensors),
                tuple(_below("total/", notes)),
            )
        )
    return samples


def _below(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
