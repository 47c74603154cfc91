"""A KV cache in the host's memory, for an engine that takes NumPy arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from pipeline.backends import arrays
from pipeline.backends.arrays import Array
from pipeline.backends.protocol import Engine
from pipeline.contract.tensors import Shape


def token_axis(shape: Shape) -> int:
    """A mask is `[rows, tokens]`. Keys and values are `[rows, heads, tokens, width]`."""
    return 1 if len(shape) == 2 else 2


class HostCacheRunner:
    """A `CacheRunner`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def zeros(self, shape: Shape, dtype: str, within: Array | None = None) -> Array:
        if within is None:
            return np.zeros(shape, arrays.numpy_dtype(dtype))
        tensor = within.reshape(-1)[: math.prod(shape)].reshape(shape)
        tensor.fill(0)
        return tensor

    def place(self, array: Array) -> Array:
        return np.array(array, order="C")

    def fetch(self, tensor: Array) -> Array:
        return tensor.copy()

    def copy_tokens(self, target: Array, source: Array, start: int, count: int) -> None:
        before = (slice(None),) * token_axis(target.shape)
        target[(*before, slice(start, start + count))] = source[(*before, slice(count))]

    def copy_row(self, target: Array, row: int, source: Array, source_row: int) -> None:
        target[row] = source[source_row]

    @contextlib.contextmanager
    def step(
        self, inputs: Mapping[str, Array], held: Mapping[str, Array], kept: Collection[str]
    ) -> Iterator[tuple[dict[str, Array], dict[str, Array]]]:
        outputs = {name: arrays.to_numpy(value) for name, value in self._engine.run({**inputs, **held}).items()}
        new = {name: outputs.pop(name) for name in kept}
        yield outputs, new

    def close(self) -> None:
        """Its arrays are their caches' own."""
