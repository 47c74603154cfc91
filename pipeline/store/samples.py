"""A component's reference samples, in one safetensors file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pipeline.contract.files import Span

_OWN_ERRORS = "own_errors"


@dataclass(frozen=True)
class Sample:
    """One real call of a component in PyTorch, with floats in fp32."""

    inputs: Mapping[str, NDArray[Any]]
    outputs: Mapping[str, NDArray[Any]]
    #: For a narrow precision: by output, the errors of PyTorch itself in that precision.
    own_errors: Mapping[str, Any]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.inputs.items()}


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    tensors = {
        f"{index}/{side}/{name}": np.require(value, requirements="C")
        for index, sample in enumerate(samples)
        for side, values in (("in", sample.inputs), ("out", sample.outputs))
        for name, value in values.items()
    }
    notes = {_OWN_ERRORS: json.dumps([sample.own_errors for sample in samples])}
    path.write_bytes(safetensors.numpy.save(tensors, notes))


def read_samples(span: Span) -> list[Sample]:
    data = span.head(span.size)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    # The library gives them in a random order, which would reach the manifest.
    tensors = dict(sorted(safetensors.numpy.load(data).items()))

    def side(prefix: str) -> dict[str, NDArray[Any]]:
        return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

    own_errors = json.loads(header["__metadata__"][_OWN_ERRORS])
    return [Sample(side(f"{index}/in/"), side(f"{index}/out/"), own) for index, own in enumerate(own_errors)]
