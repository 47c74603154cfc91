"""A KV cache on the GPU. The engine reads it where it lies, and what is new is copied into it there."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

from pipeline.backends.arrays import Array
from pipeline.backends.device.memory import DeviceArray
from pipeline.backends.host_cache import token_axis
from pipeline.backends.tensorrt.runner import GpuRunner
from pipeline.contract.tensors import Shape


class GpuCacheRunner(GpuRunner):
    """A `CacheRunner`. All its work is on one stream, so only a result for the host is waited for."""

    def zeros(self, shape: Shape, dtype: str, within: DeviceArray | None = None) -> DeviceArray:
        with self._turn():
            tensor = (
                self._state_pool.empty(shape, dtype) if within is None else dataclasses.replace(within, shape=shape)
            )
            if tensor.nbytes:
                self._stream.zero(tensor)
            return tensor

    def place(self, array: Array) -> DeviceArray:
        with self._turn():
            return self._kept(array)

    def fetch(self, tensor: DeviceArray) -> Array:
        with self._turn():
            return self._stream.fetch({"tensor": tensor})["tensor"]

    def copy_tokens(self, target: DeviceArray, source: DeviceArray, start: int, count: int) -> None:
        if not count:
            return
        axis = token_axis(target.shape)
        lines = math.prod(target.shape[:axis])
        token_bytes = target.nbytes // lines // target.shape[axis]
        with self._turn():
            self._stream.copy_lines(target, source, lines, start * token_bytes, count * token_bytes)

    def copy_row(self, target: DeviceArray, row: int, source: DeviceArray, source_row: int) -> None:
        with self._turn():
            self._stream.fill(_row_of(target, row), _row_of(source, source_row))

    @contextlib.contextmanager
    def step(
        self, inputs: Mapping[str, Array], held: Mapping[str, DeviceArray], kept: Collection[str]
    ) -> Iterator[tuple[dict[str, Array], dict[str, DeviceArray]]]:
        with self._turn():
            results = self._outputs_in(self._enqueue({**inputs, **held}, in_place=held.keys()))
            outputs = self._stream.fetch({name: result for name, result in results.items() if name not in kept})
            self._end_run()
            yield outputs, {name: results[name] for name in kept}


def _row_of(tensor: DeviceArray, row: int) -> DeviceArray:
    address = tensor.address + row * (tensor.nbytes // tensor.shape[0])
    return DeviceArray(address, tensor.shape[1:], tensor.dtype, tensor.owner)
