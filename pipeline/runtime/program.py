"""The one runner: a program with its engines, behind `Bundle.run` and every session."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np
import safetensors.numpy

from pipeline.backends import arrays
from pipeline.backends.arrays import Array, Shaped
from pipeline.backends.protocol import Backend, LoadOptions
from pipeline.backends.schedule import make_schedule
from pipeline.contract.files import Span
from pipeline.contract.metadata import Metadata
from pipeline.contract.program import Program
from pipeline.contract.state import FIRST_STATE_FILE
from pipeline.contract.tensors import TensorSpec
from pipeline.errors import BundleError, InputError, nearest, summary
from pipeline.runtime.component import LoadedComponent
from pipeline.runtime.in_turn import run_in_turn
from pipeline.runtime.results import trimmed
from pipeline.runtime.shapes import InputRules
from pipeline.runtime.values import check_streamed

#: What a session holds between runs, by name. On a GPU, it lies there.
HeldState = Mapping[str, Shaped]


class LoadedProgram:
    """A program that is ready to run. Threads may share it.

    Args:
        program: A sound one.
        components: By name, each component and graph that it calls. Their owner closes them.
        metadata: Gives the ranges of the axes.
        tensors: By name, its constants and the first contents of its state.
        backend: The one that loaded the components. With it, values stay on its device between them.
        options: Those that they were loaded with.

    Raises:
        BundleError: One of `tensors` is missing, or does not fit.
    """

    def __init__(
        self,
        program: Program,
        components: Mapping[str, LoadedComponent],
        metadata: Metadata,
        tensors: Mapping[str, Array] | None = None,
        backend: Backend | None = None,
        options: LoadOptions | None = None,
    ) -> None:
        self.program = program
        self._inputs = {tensor.name: tensor for tensor in program.inputs}
        self._required = [name for name in self._inputs if name not in program.optional_inputs]
        # The state comes first, so that an input is what gets the blame where the two disagree.
        self._given = {state.tensor.name: state.tensor for state in program.state} | self._inputs
        given = list(self._given.values())
        self._rules = InputRules(given, metadata.ranges_of(given), metadata.batch_size)
        self._first_state = {state.tensor.name: _stored(tensors or {}, state.tensor) for state in program.state}
        constants = {tensor.name: _stored(tensors or {}, tensor) for tensor in program.constants}
        called = {call.component: components[call.component] for call in program.calls}
        specs = {name: component._spec for name, component in called.items()}
        checks = {name: component._checks for name, component in called.items()}
        self._engines = {name: component._open_engine() for name, component in called.items()}
        self._schedule = make_schedule("the model", program, specs, checks, constants)
        self._on_device = None
        if backend is not None:
            self._on_device = backend.device_runner(self._schedule, self._engines, options or LoadOptions())
        self._is_closed = False

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """Run once from the first state. `Bundle.run` describes the rest."""
        return self.advance(inputs, {}, None)[0]

    def advance(
        self, inputs: Mapping[str, object], state: HeldState, seed: tuple[int, ...] | None
    ) -> tuple[dict[str, Array], HeldState]:
        """Return the outputs and the next state, and change neither argument.

        Args:
            inputs: The model's own.
            state: What the run before returned. It is empty for the first run.
            seed: That of the noise which `inputs` leaves out, or `None` for fresh noise.
        """
        if self._is_closed:
            raise InputError("the model cannot run, because its bundle is closed.", "Load the bundle again.")
        given = {**state, **self._adopted(self._named(inputs))}
        sizes = self._check_shapes(given)
        if len(given) < len(self._given):
            given |= self._left_out(given, sizes, seed)
            self._check_shapes(given)
        outputs, next_state = self._run(given)
        return trimmed("the model", self.program.outputs, outputs), next_state

    def _run(self, given: Mapping[str, Shaped]) -> tuple[dict[str, Array], HeldState]:
        if self._on_device is None:
            return run_in_turn(
                self._schedule, self._engines, {name: arrays.to_numpy(value) for name, value in given.items()}
            )
        # The device only notes that some value is doubtful. On the host, it is judged and named.
        results = self._on_device.run(given)
        return results or run_in_turn(self._schedule, self._engines, self._on_device.to_host(given))

    def close(self) -> None:
        self._is_closed = True
        if self._on_device is not None:
            self._on_device.close()

    def _named(self, inputs: Mapping[str, object]) -> dict[str, object]:
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"the model takes a dict of its inputs ({', '.join(self._inputs)}), not a {type(inputs).__name__}."
            )
        named = {}
        for key, nested in inputs.items():
            for name, value in self._leaves(str(key), nested):
                if name in named:
                    raise InputError(f"the input '{name}' was given twice, by that name and within '{key}'.")
                named[name] = value
        for name in self._required:
            if name not in named:
                raise InputError(f"the model takes {', '.join(self._inputs)}, but {name} is missing.")
        return named

    def _leaves(self, name: str, value: object) -> Iterator[tuple[str, object]]:
        """The tensors within an argument, under the names that the export gave them. `None` leaves one out."""
        if value is None:
            return
        if name not in self._inputs:
            name = re.sub(r"[^\w.-]", "_", name)
        if name in self._inputs:
            yield name, value
        elif isinstance(value, Mapping | list | tuple) and any(known.startswith(f"{name}.") for known in self._inputs):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._leaves(f"{name}.{key}", item)
        else:
            raise InputError(
                f"the model has no input '{name}'; its inputs are {', '.join(self._inputs)}."
                f"{nearest(name, self._inputs)}"
            )

    def _adopted(self, inputs: Mapping[str, object]) -> Mapping[str, Shaped]:
        adopted: Mapping[str, Shaped]
        if self._on_device is None:
            adopted = {name: arrays.from_dlpack(name, value) for name, value in inputs.items()}
        else:
            adopted = self._on_device.adopt(inputs)
        for name, value in adopted.items():
            self._rules.check_dtype(self._inputs[name], arrays.dtype_name(value))
            if self.program.state and isinstance(value, np.ndarray):
                check_streamed(name, value)
        return adopted

    def _check_shapes(self, given: Mapping[str, Shaped]) -> Mapping[str, int]:
        return self._rules.check_shapes(tuple([given[name].shape if name in given else None for name in self._given]))

    def _left_out(
        self, given: Mapping[str, Shaped], sizes: Mapping[str, int], seed: tuple[int, ...] | None
    ) -> dict[str, Array]:
        """The first contents of the state, and drawn noise, wherever `given` lacks them."""
        made = {}
        for name, first in self._first_state.items():
            if name not in given:
                made[name] = _repeated(first, self._given[name], sizes)
        absent_noise = [name for name in self.program.noise if name not in given]
        if absent_noise:
            generator = np.random.default_rng(seed)
            for name in absent_noise:
                tensor = self._inputs[name]
                shape = [sizes[size] if isinstance(size, str) else size for size in tensor.shape]
                draw = generator.standard_normal if self.program.noise[name] == "normal" else generator.random
                made[name] = arrays.cast(draw(shape, np.float32), tensor.dtype)
        return made


def read_tensors(program: Program, spans: Mapping[str, Span]) -> dict[str, Array]:
    """The program's constants and first state, by name. `BundleError` if their file is missing or unreadable."""
    files = [program.tensors_file] if program.tensors_file else []
    if program.state:
        files.append(FIRST_STATE_FILE)
    remedy = "Build the bundle again."
    tensors: dict[str, Array] = {}
    for file in files:
        if file not in spans:
            raise BundleError(f"the bundle's program needs {file}, which is missing.", remedy)
        try:
            tensors |= safetensors.numpy.load(spans[file].head(spans[file].size))
        except safetensors.SafetensorError as error:
            raise BundleError(f"{file} cannot be read: {summary(error)}.", remedy) from error
    return tensors


def _repeated(first: Array, tensor: TensorSpec, sizes: Mapping[str, int]) -> Array:
    """First contents for a run of these sizes: one row serves every row of a batch."""
    shape = [
        sizes.get(axis, 1) if isinstance(axis, str) and size == 1 else size
        for axis, size in zip(tensor.shape, first.shape, strict=True)
    ]
    return np.broadcast_to(first, shape).copy()


def _stored(tensors: Mapping[str, Array], tensor: TensorSpec) -> Array:
    value = tensors.get(tensor.name)
    found = "nothing"
    if value is not None:
        fits = len(value.shape) == len(tensor.shape) and all(
            isinstance(wanted, str) or size == wanted for size, wanted in zip(value.shape, tensor.shape, strict=True)
        )
        if fits and arrays.dtype_name(value) == tensor.dtype:
            return value
        found = str(TensorSpec(tensor.name, arrays.dtype_name(value), value.shape))
    raise BundleError(f"the bundle's program needs {tensor}, but its file holds {found}.", "Build the bundle again.")
