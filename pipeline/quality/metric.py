"""The user's `quality.metric`. It takes all outputs at once, so those wait on disk and are read as it asks."""

from __future__ import annotations

import collections
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, SupportsFloat

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.errors import InputError
from pipeline.export.frames import blame
from pipeline.measures.comparison import Outputs
from pipeline.measures.figures import jackknife

#: JSON has no infinity, which a metric such as PSNR gives for equal outputs.
_BEST = 1e9
#: The metric may use threads, and all arrays share the position of one file.
_READING = threading.Lock()


@dataclass(frozen=True)
class _Saved:
    file: IO[bytes]
    offset: int

    def load(self) -> Array:
        with _READING:
            self.file.seek(self.offset)
            return np.load(self.file)


class _LazyOutputs(collections.UserDict[str, object]):
    """One example's outputs. Each look-up reads a fresh copy."""

    def __getitem__(self, name: str) -> object:
        value = self.data[name]
        return value.load() if isinstance(value, _Saved) else value


class MetricInputs:
    """Gathers the metric's three lists, with the arrays in `file`."""

    def __init__(self, metric: Callable[..., SupportsFloat], file: IO[bytes]) -> None:
        self._metric = metric
        self._file = file
        self._expected: list[dict[str, _Saved]] = []
        self._actual: list[dict[str, _Saved]] = []
        self._examples: list[object] = []
        self._has_nan = False

    @property
    def outputs(self) -> list[str]:
        return list(self._expected[0])

    def add(self, expected: Outputs, actual: Outputs, example: object) -> None:
        self._expected.append(self._saved(expected))
        self._actual.append(self._saved(actual))
        self._examples.append(example)
        self._has_nan |= any(np.isnan(values).any() for values in actual.values())

    def value(self) -> float:
        """The metric of all examples. NaN, in it or in an output, gives the worst."""
        return self._value_of(range(len(self._examples)))

    def standard_error(self) -> float:
        return jackknife(self._value_of, range(len(self._examples)))

    def _saved(self, outputs: Outputs) -> dict[str, _Saved]:
        saved = {}
        for name, values in outputs.items():
            saved[name] = _Saved(self._file, self._file.seek(0, os.SEEK_END))
            np.save(self._file, values, allow_pickle=False)
        return saved

    def _value_of(self, indices: Sequence[int]) -> float:
        if self._has_nan:
            return -math.inf
        expected = [_LazyOutputs(self._expected[index]) for index in indices]
        actual = [_LazyOutputs(self._actual[index]) for index in indices]
        examples = [self._examples[index] for index in indices]
        try:
            value = float(self._metric(expected, actual, examples))
        except Exception as error:  # noqa: BLE001 (it is the user's code, and its message might quote an example)
            raise InputError(
                f"quality.metric raises {type(error).__name__}, or returns no number.{blame(error)}",
                "It takes three lists, with an item for each example: the reference's outputs, the bundle's, and the "
                "examples. Outputs are mappings of NumPy arrays.",
            ) from None
        return -math.inf if math.isnan(value) else min(value, _BEST)
