"""One component of a loaded bundle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.backends import arrays
from pipeline.backends.host_cache import HostCacheRunner
from pipeline.backends.protocol import Backend, CacheRunner, Engine, LoadOptions
from pipeline.backends.schedule import Checks
from pipeline.contract.chain import CHAIN, Chain
from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import Metadata
from pipeline.contract.tensors import own_outputs
from pipeline.errors import InputError, nearest
from pipeline.runtime import results, values
from pipeline.runtime.shapes import InputRules
from pipeline.runtime.streams import FROM_BUNDLE, DeviceToHostStream, HostToDeviceStream, Stream, Streams


class LoadedComponent:
    """An engine behind its typed streams.

    Attributes:
        name: The component's name.
        inputs, outputs: Its streams, by position or by name.
    """

    def __init__(
        self,
        spec: ComponentSpec,
        metadata: Metadata,
        engine: Engine,
        *,
        passes_nan: bool = False,
        cache_runner: CacheRunner[Any] | None = None,
    ) -> None:
        self.name = spec.name
        self.inputs = Streams([HostToDeviceStream(FROM_BUNDLE, spec.name, tensor) for tensor in spec.inputs])
        given = own_outputs(spec.outputs)
        self.outputs = Streams([DeviceToHostStream(FROM_BUNDLE, spec.name, tensor) for tensor in given])
        self._tensors = {tensor.name: tensor for tensor in spec.inputs}
        self._rules = InputRules(spec.inputs, metadata.ranges_of(spec.inputs), metadata.batch_size, spec.name)
        self._engine: Engine | None = engine
        self._spec = spec
        self._metadata = metadata
        self._cache_runner = cache_runner
        # A comparison measures NaN itself.
        watched = [] if passes_nan else values.watched_outputs(spec, metadata.wiring.state)
        self._checks = Checks(self._rules.check_shapes, spec.index_ranges or {}, tuple(watched))

    def run(self, inputs: Mapping[Any, Any]) -> dict[str, Any]:
        """Run the engine once.

        Args:
            inputs: NumPy arrays or torch tensors, by name or by stream. They are never cast.

        Returns:
            The outputs by name: tensors if any input is one, else arrays. One whose size depends on values has its
            true rows.

        Raises:
            InputError: A name, dtype or shape does not fit, or the bundle is closed. Or an index lies outside its
                table, an assertion of the model's fails, or the result is NaN though no input is. Or there are more
                results than `max_results`.
            StageError: The engine failed.
        """
        engine = self._open_engine()
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"{self.name} takes a dict of its inputs ({', '.join(self._tensors)}), not a {type(inputs).__name__}."
            )
        named = {self._name_of(key): value for key, value in inputs.items()}
        if len(named) < len(inputs):
            raise InputError(f"{self.name} was given an input twice, by its name and by its stream.")
        if missing := [name for name in self._tensors if name not in named]:
            raise InputError(f"{self.name} takes {', '.join(self._tensors)}, but {', '.join(missing)} is missing.")
        for name, tensor in self._tensors.items():
            if not (isinstance(named[name], np.ndarray | np.generic) or arrays.is_tensor(named[name])):
                kind = type(named[name]).__name__
                raise InputError(f"{self.name}: the input '{name}' is a {kind}, not a NumPy array or a torch tensor.")
            self._rules.check_dtype(tensor, arrays.dtype_name(named[name]))
        self._rules.check_shapes(tuple(named[name].shape for name in self._tensors))
        values.check_indices(self.name, self._checks.index_ranges, named)
        outputs = engine.run(named)
        values.check_outputs(self._spec, self._checks.watched, named, outputs)
        outputs = results.trimmed(self.name, self._spec.outputs, outputs)
        tensors = [value for value in named.values() if arrays.is_tensor(value)]
        if not tensors:
            return {name: arrays.to_numpy(value) for name, value in outputs.items()}
        # Models on a GPU often keep a mask or an index on the CPU.
        device = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]).device
        return {name: arrays.to_tensor(value).to(device) for name, value in outputs.items()}

    #: So a component can stand where its `run` would, and be known there.
    __call__ = run

    def _open_cache_runner(self) -> CacheRunner[Any]:
        engine = self._open_engine()
        return self._cache_runner or HostCacheRunner(engine)

    def _open_engine(self) -> Engine:
        engine = self._engine
        if engine is None:
            raise InputError(f"{self.name} cannot run, because its bundle is closed.", "Load the bundle again.")
        return engine

    def _close(self) -> None:
        engine = self._engine
        self._engine = None
        if engine is None:
            return
        if self._cache_runner is not None:
            self._cache_runner.close()
        engine.close()

    def _name_of(self, key: Any) -> str:
        name = key.tensor_id if isinstance(key, Stream) and key in self.inputs else key
        if name not in self._tensors:
            raise InputError(
                f"{self.name} has no input {key!r}; its inputs are {', '.join(self._tensors)}."
                f"{nearest(str(key), self._tensors)}"
            )
        return name

    def __repr__(self) -> str:
        return f"<component {self.name}: {self.inputs} -> {self.outputs}>"


def load_chain(
    chain: Chain | None,
    components: Mapping[str, LoadedComponent],
    metadata: Metadata,
    backend: Backend,
    options: LoadOptions,
) -> dict[str, LoadedComponent]:
    """The chain under the name by which a wiring calls it; or nothing, if the backend has no chains."""
    if chain is None:
        return {}
    engine = backend.chain(chain.spec, [components[name]._open_engine() for name in chain.names], options)
    if engine is None:
        return {}
    spec = values.with_checks_of(chain.spec, [components[name]._spec for name in chain.names])
    return {CHAIN: LoadedComponent(spec, metadata, engine)}
