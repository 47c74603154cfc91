"""A program: the whole model as an ordered list of calls, with the values that pass between them.

Each value has one name and is made once: by the caller, from a stored tensor, or by a call. There is no control flow.
A value of floats is cast to the dtype of whatever takes it, and a number that would overflow there is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.contract.components import ComponentSpec, well_formed
from pipeline.contract.files import assert_plain_name
from pipeline.contract.metadata import Metadata
from pipeline.contract.profiles import AxisRange, read_program_axes
from pipeline.contract.state import STATE_FILES, StreamState
from pipeline.contract.tensors import TensorSpec, axes_of, read_outputs
from pipeline.errors import BundleError

#: `normal` has mean 0 and variance 1. `uniform` lies in [0, 1).
DISTRIBUTIONS = ("normal", "uniform")


@dataclass(frozen=True)
class Call:
    """One run of a component, or of one of the program's graphs.

    Attributes:
        component: Its name.
        inputs: For each of its inputs, the value that it takes.
        outputs: For each of its outputs that is used, the value that it makes.
    """

    component: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class State:
    """A value that a session carries from one run to the next.

    Attributes:
        tensor: An input, which a caller may leave out. Its first contents lie under its name in `FIRST_STATE_FILE`.
            Where those have size 1 on an axis of the run's inputs, such as the batch, they are repeated along it.
        output: The value that takes its place after the run. It may be an output of the program too.
    """

    tensor: TensorSpec
    output: str


@dataclass(frozen=True)
class Program:
    """What `Bundle.run` runs.

    Attributes:
        inputs, outputs: The model's own, in its own dtypes. Each is the value of its name. The name of a nested one
            is its keys joined by dots, as with a component's.
        calls: In the order in which they run.
        graphs: By name, what the model computes before, between and after its components.
        state: What a session carries from run to run. It is not stored here, but as the metadata's `stream_state`.
        noise: For each input that is drawn at random unless it is given, one of `DISTRIBUTIONS`.
        constants: Values that lie under their names in `tensors_file`, such as the times of a sampler's steps.
        tensors_file: The safetensors file of the constants.
        samples: The file of the whole model's reference samples.
        raised_samples: Where the model finds nothing in those: the file of a sample for the graphs after its
            components, with values in which they do.
        axes: Those of its inputs and its graphs that the rest of the metadata lacks.
        is_required: Whether the config asked for steps around the model, so that no bundle may lack it.
        labels: For such a program, the names of the classes, in the order of their numbers.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    calls: tuple[Call, ...]
    graphs: Mapping[str, ComponentSpec] = field(default_factory=dict)
    state: tuple[State, ...] = ()
    noise: Mapping[str, str] = field(default_factory=dict)
    constants: tuple[TensorSpec, ...] = ()
    tensors_file: str | None = None
    samples: str | None = None
    raised_samples: str | None = None
    axes: Mapping[str, AxisRange] = field(default_factory=dict)
    is_required: bool = False
    labels: tuple[str, ...] = ()

    @property
    def data_files(self) -> list[str]:
        """The names of its files that are no graphs."""
        own = [name for name in (self.tensors_file, self.samples, self.raised_samples) if name]
        return [*own, *STATE_FILES] if self.state else own

    @property
    def optional_inputs(self) -> set[str]:
        """The names of the inputs that a caller may leave out."""
        carried = {state.tensor.name for state in self.state}
        return {tensor.name for tensor in self.inputs if tensor.name in carried or tensor.name in self.noise}

    def to_json(self) -> dict[str, object]:
        optional = {
            "graphs": {name: graph.to_json() for name, graph in self.graphs.items()},
            "noise": dict(self.noise),
            "constants": [tensor.to_json() for tensor in self.constants],
            "tensors_file": self.tensors_file,
            "samples": self.samples,
            "raised_samples": self.raised_samples,
            "required": self.is_required,
            "labels": list(self.labels),
            "axes": {name: [axis.min, axis.opt, axis.max, axis.step] for name, axis in self.axes.items()},
            "aspect_ratios": {name: axis.aspect_ratio for name, axis in self.axes.items() if axis.aspect_ratio},
        }
        return {
            "inputs": [tensor.to_json() for tensor in self.inputs],
            "outputs": [tensor.to_json() for tensor in self.outputs],
            "calls": [
                {"component": call.component, "inputs": dict(call.inputs), "outputs": dict(call.outputs)}
                for call in self.calls
            ],
            **{key: value for key, value in optional.items() if value},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Program:
        """Read a program without judging it. `assert_sound` does that."""
        return cls(
            inputs=tuple(map(TensorSpec.from_json, data["inputs"])),
            outputs=read_outputs(data["outputs"]),
            calls=tuple(
                Call(_text(call["component"]), _names(call["inputs"]), _names(call["outputs"]))
                for call in data["calls"]
            ),
            graphs={name: ComponentSpec.from_json(name, graph) for name, graph in data.get("graphs", {}).items()},
            noise=_names(data.get("noise", {})),
            constants=tuple(map(TensorSpec.from_json, data.get("constants", ()))),
            tensors_file=assert_plain_name(data["tensors_file"]) if "tensors_file" in data else None,
            samples=assert_plain_name(data["samples"]) if "samples" in data else None,
            raised_samples=assert_plain_name(data["raised_samples"]) if "raised_samples" in data else None,
            axes=read_program_axes(data),
            is_required=data.get("required") is True,
            labels=tuple(map(_text, data.get("labels", ()))),
        )


@dataclass(frozen=True)
class NoProgram:
    """Why a bundle has no program. `Bundle.run` raises with these words."""

    reason: str
    remedy: str = "Run the model's own code around the engines, with `bundle.attach(model)`."

    def to_json(self) -> dict[str, object]:
        return {"reason": self.reason, "remedy": self.remedy}


HAS_KV_CACHE = NoProgram(
    "it generates token by token with a KV cache, and a program has no loop that ends on a value",
    "Generate with `bundle.answer`, `enginesmith run` or `bundle.model()`.",
)


def program_of(metadata: Metadata, components: Mapping[str, ComponentSpec]) -> Program | NoProgram:
    """The program under the metadata's key `program`, or why there is none.

    Without that key, a model that is one undivided component is a program of one call.

    Raises:
        BundleError: The program is damaged.
    """
    try:
        with well_formed("its program"):
            if "program" in metadata:
                return with_state(read_program(metadata["program"], components), metadata.stream_state)
            if metadata.has_kv_cache:
                return HAS_KV_CACHE
            if "wiring" not in metadata:
                return NoProgram(
                    "another tool exported its graphs, and did not record how the model calls them",
                    "Call its components with `bundle[name].run`, or export the model with enginesmith.",
                )
            if list(metadata.wiring.paths.values()) == [""] and len(components) == 1:
                return with_state(single_call(*components.values()), metadata.stream_state)
    except ValueError as error:
        raise BundleError(f"the bundle's metadata is damaged: {error}.", "Build the bundle again.") from error
    return NoProgram(
        "it does not record what the model computes between its components",
        "Build it again with this release, or run the model's own code with `bundle.attach(model)`.",
    )


def read_program(data: Mapping[str, Any], components: Mapping[str, ComponentSpec]) -> Program | NoProgram:
    """What `to_json` of either kind wrote. `ValueError` says how it is damaged."""
    with well_formed("its program"):
        if "reason" in data:
            return NoProgram(_text(data["reason"]), _text(data["remedy"]))
        program = Program.from_json(data)
    assert_sound(program, components)
    return program


def with_state(program: Program | NoProgram, state: StreamState | None) -> Program | NoProgram:
    """The program of a pure function, with the state that a session carries. `ValueError` if the two do not fit."""
    if state is None or isinstance(program, NoProgram):
        return program
    inputs = {tensor.name: tensor for tensor in program.inputs}
    outputs = {tensor.name: tensor for tensor in program.outputs}
    carried = []
    for name, source in state.inputs.items():
        if name not in inputs:
            raise ValueError(f"its state '{name}' is no input of its program")
        for fault in _misfit(outputs, source, inputs[name], f"its state '{name}'"):
            raise ValueError(f"its program {fault}")
        carried.append(State(inputs[name], source))
    returned = tuple(tensor for tensor in program.outputs if tensor.name not in state.hidden_outputs)
    return replace(program, outputs=returned, state=tuple(carried))


def single_call(component: ComponentSpec) -> Program:
    """The program of a model that is this one component. The component's samples are then the model's."""
    own_dtypes = (component.call or {}).get("dtypes", {})
    in_fp32 = component.in_fp32()
    outputs = tuple(replace(tensor, dtype=own_dtypes.get(tensor.name, tensor.dtype)) for tensor in in_fp32.outputs)
    return Program(in_fp32.inputs, outputs, (call_by_names(component),), samples=component.samples)


def call_by_names(component: ComponentSpec) -> Call:
    """A call that takes and makes the values which have its own tensors' names."""
    return Call(
        component.name,
        {tensor.name: tensor.name for tensor in component.inputs},
        {tensor.name: tensor.name for tensor in component.outputs},
    )


def assert_sound(program: Program, components: Mapping[str, ComponentSpec]) -> None:
    """Raise `ValueError` unless each value is made once, before its use, and fits all that takes it."""
    fault = next(_faults(program, components), None)
    if fault:
        raise ValueError(f"its program {fault}")


def _faults(program: Program, components: Mapping[str, ComponentSpec]) -> Iterator[str]:
    if not (program.calls and program.outputs):
        yield "has no calls or no outputs"
    for name in program.graphs.keys() & components.keys():
        yield f"has a graph with the name of the component {name}"
    if program.constants and program.tensors_file is None:
        yield "names no file for its constants"
    yield from _faults_of_noise(program)

    values: dict[str, TensorSpec] = {}
    for tensor in (*program.inputs, *program.constants):
        yield from _define(values, tensor.name, tensor)
    specs = {**components, **program.graphs}
    for call in program.calls:
        if call.component in specs:
            yield from _faults_of_call(call, specs[call.component], values)
        else:
            yield f"calls {call.component}, which the bundle lacks"
    for tensor in program.outputs:
        yield from _misfit(values, tensor.name, tensor, "its outputs")


def _faults_of_noise(program: Program) -> Iterator[str]:
    inputs = {tensor.name: tensor for tensor in program.inputs}
    optional = program.optional_inputs
    sized = axes_of([tensor for tensor in program.inputs if tensor.name not in optional])
    for name, distribution in program.noise.items():
        if name not in inputs or "float" not in inputs[name].dtype:
            yield f"draws '{name}', which is no input of floats"
        elif distribution not in DISTRIBUTIONS:
            yield f"draws '{name}' from {distribution!r}, not one of {', '.join(DISTRIBUTIONS)}"
        elif not set(axes_of([inputs[name]])) <= set(sized):
            yield f"draws {inputs[name]}, whose size no other input gives"


def _faults_of_call(call: Call, spec: ComponentSpec, values: dict[str, TensorSpec]) -> Iterator[str]:
    """Adds what the call makes to `values`."""
    inputs = {tensor.name: tensor for tensor in spec.inputs}
    outputs = {tensor.name: tensor for tensor in spec.outputs}
    if call.inputs.keys() != inputs.keys():
        yield f"gives {spec.name} the inputs {sorted(call.inputs)}, but it takes {sorted(inputs)}"
    elif not call.outputs.keys() <= outputs.keys():
        yield f"takes the outputs {sorted(call.outputs)} of {spec.name}, but it gives {sorted(outputs)}"
    else:
        for name, value in call.inputs.items():
            yield from _misfit(values, value, inputs[name], spec.name)
        for name, value in call.outputs.items():
            yield from _define(values, value, outputs[name])


def _define(values: dict[str, TensorSpec], name: str, tensor: TensorSpec) -> Iterator[str]:
    if name in values:
        yield f"makes the value '{name}' twice"
    values[name] = replace(tensor, name=name)


def _misfit(values: Mapping[str, TensorSpec], name: str, wanted: TensorSpec, taker: str) -> Iterator[str]:
    """Axes may have other names on the two sides. Their sizes are checked when the program runs."""
    if name not in values:
        yield f"needs the value '{name}' for {taker} before anything has made it"
        return
    given = values[name]
    castable = given.dtype == wanted.dtype or ("float" in given.dtype and "float" in wanted.dtype)
    sizes_agree = len(given.shape) == len(wanted.shape) and all(
        isinstance(size, str) or isinstance(other, str) or size == other
        for size, other in zip(given.shape, wanted.shape, strict=True)
    )
    if not (castable and sizes_agree):
        yield f"has {given} for {taker}, where {wanted} is needed"


def _names(data: Mapping[str, object]) -> dict[str, str]:
    return {name: _text(value) for name, value in data.items()}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a text")
    return value
