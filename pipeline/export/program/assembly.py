"""A model's program: its graphs and its constants are written, and its values get their names."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from torch import Tensor, fx

from pipeline.contract.components import ComponentSpec
from pipeline.contract.documents import MAX_BYTES, dump_json
from pipeline.contract.profiles import AxisRange
from pipeline.contract.program import Call, Program, assert_sound
from pipeline.contract.tensors import TensorSpec, count_spec, counts_of
from pipeline.export import precision
from pipeline.export.guards import Probe
from pipeline.export.intervals import value_of
from pipeline.export.layout import Selections
from pipeline.export.program.cutting import ComponentCall, Cut, Piece, cut
from pipeline.export.program.pieces import ExportedPiece, constant_spec, export_piece, output_spec
from pipeline.export.program.refusal import Untraceable
from pipeline.export.program.sharing import Constant, constant_of, share
from pipeline.export.program.simplify import simplify
from pipeline.export.program.sizes import Formulas
from pipeline.export.program.whole_call import WholeCall, interface_of
from pipeline.export.program.whole_trace import WholeTrace, trace_whole
from pipeline.family.subject import Subject

TENSORS_FILE = "program.tensors.safetensors"
#: The weights outside the components may always take this many.
_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class TracedProgram:
    """One that has not been compared with the model yet."""

    program: Program
    #: For each input that stands for a draw of the model, how many it makes before that one.
    draws: dict[str, int]
    #: Sizes of its inputs at which it must be compared too.
    probes: list[Probe]
    #: By name, those of each graph that selects rows with a mask.
    selections: dict[str, Selections]
    #: The lines that ask whether a selection found anything.
    branches: list[str]


def trace_program(
    whole: WholeCall,
    components: Mapping[str, ComponentSpec],
    axes: Mapping[str, AxisRange],
    folder: Path,
    max_results: int | None,
) -> TracedProgram:
    """Trace a model's program, and write its graphs and its constants into a folder.

    Args:
        whole: The call to trace.
        components: The model's.
        axes: Those of the components.
        folder: Where the files go.
        max_results: The config's.

    Raises:
        StageError: The code between the components cannot be traced.
    """
    interface = interface_of(whole, axes)
    traced = trace_whole(whole, interface, components, axes)
    formulas = Formulas(traced.exported, interface.spec.inputs, interface.domain, axes, traced.ranges)
    constants = simplify(traced.exported)
    _assert_small(constants.values(), whole.subject)
    divided = cut(traced, constants, formulas)

    graphs: dict[str, ExportedPiece] = {}
    served: dict[Piece, tuple[ComponentSpec, list[Constant]]] = {}
    for shared in share([step for step in divided.steps if isinstance(step, Piece)], constants, formulas):
        name = _unused(shared.first.name, {*components, *graphs})
        graphs[name] = export_piece(name, shared, formulas, folder, max_results, traced.branches)
        varying = shared.varying
        for piece, own in shared.pieces.items():
            served[piece] = graphs[name].spec, [own[position] for position in varying]

    values = _Values(divided, traced, interface.spec.inputs)
    calls = []
    for index, step in enumerate(divided.steps):
        if isinstance(step, ComponentCall):
            for node in step.inputs.values():
                if node in constants:
                    values.names[node] = values.stored(constant_of(node, constants[node]))
            calls.append(values.call(index, step))
        else:
            calls.append(values.call_of_piece(index, step, *served[step]))
    noise = {values.names[node]: draw for node, draw in divided.noise.items()}
    program = Program(
        inputs=(*interface.spec.inputs, *(values.spec_of(node, formulas) for node in divided.noise)),
        outputs=(*(values.spec_of(node, formulas) for node in divided.outputs), *map(count_spec, values.counts)),
        calls=tuple(calls),
        graphs={name: graph.spec for name, graph in graphs.items()},
        noise={**whole.noise, **{name: draw.distribution for name, draw in noise.items()}},
        constants=values.write_constants(folder / TENSORS_FILE),
        tensors_file=TENSORS_FILE if values.constants else None,
        axes={name: axis for name, axis in formulas.ranges.items() if name not in axes},
    )
    try:
        assert_sound(program, components)
    except ValueError as error:
        raise Untraceable(f"cannot be stored: {error}.", "Rewrite the code that makes that value.") from error
    if len(dump_json(program.to_json())) > MAX_BYTES // 2:
        raise Untraceable(
            f"makes {len(calls):,} calls, which is more than a bundle's metadata holds.",
            "Move the loop into a component.",
        )
    return TracedProgram(
        program,
        {name: draw.position for name, draw in noise.items()},
        [*traced.probes, *_probes_of(graphs.values(), formulas)],
        {name: graph.selections for name, graph in graphs.items() if graph.selections.lines},
        [*traced.branches, *(line for graph in graphs.values() for line in graph.selections.branches)],
    )


def _assert_small(constants: Iterable[Tensor], subject: Subject) -> None:
    """A user who chose a small part of a large model does not wait for engines of all the rest, in fp32."""
    outside = _bytes_of(constants)
    inside = _bytes_of(weight for part in subject.parts.values() for weight in part.module.parameters())
    if outside > max(inside, _MOST_BYTES):
        raise Untraceable(
            f"has {outside >> 20:,} MiB of weights, which is more than the components have.",
            "Add its large submodules to `components`.",
        )


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


class _Values:
    """The program's values. No name of an input or an output holds a slash, and all others do."""

    def __init__(self, divided: Cut, traced: WholeTrace, inputs: Collection[TensorSpec]) -> None:
        self.names = dict(zip(divided.inputs, (tensor.name for tensor in inputs), strict=True))
        self.names |= zip(divided.outputs, traced.outputs, strict=True)
        for node in divided.noise:
            self.names[node] = _unused("noise", set(self.names.values()))
        #: By digest, each with its name.
        self.constants: dict[str, tuple[str, Constant]] = {}
        #: The values that count the rows of padded outputs, and those outputs as the program gives them.
        self.counts: list[str] = []
        self._padded: dict[fx.Node, TensorSpec] = {}

    def stored(self, constant: Constant) -> str:
        return self.constants.setdefault(constant.digest, (f"constant/{len(self.constants)}", constant))[0]

    def call(self, index: int, call: ComponentCall) -> Call:
        inputs = {name: self.names[node] for name, node in call.inputs.items()}
        outputs = {name: self.names.setdefault(node, f"{index}/{name}") for name, node in call.outputs.items()}
        return Call(call.spec.name, inputs, outputs)

    def call_of_piece(self, index: int, piece: Piece, graph: ComponentSpec, constants: list[Constant]) -> Call:
        given = [*(self.names[node] for node in piece.inputs), *map(self.stored, constants)]
        inputs = {tensor.name: value for tensor, value in zip(graph.inputs, given, strict=True)}
        outputs = {}
        for name in counts_of(graph.outputs):
            outputs[name] = _unused("count", {*self.names.values(), *self.counts})
            self.counts.append(outputs[name])
        for tensor, node in zip(graph.outputs, piece.outputs, strict=False):
            outputs[tensor.name] = self.names.setdefault(node, f"{index}/{tensor.name}")
            if tensor.padding:
                padding = dataclasses.replace(tensor.padding, count=outputs[tensor.padding.count])
                self._padded[node] = dataclasses.replace(tensor, padding=padding)
        return Call(graph.name, inputs, outputs)

    def spec_of(self, node: fx.Node, formulas: Formulas) -> TensorSpec:
        """Of an input or an output of the program, which has the model's own type."""
        dtype = str(value_of(node).dtype).removeprefix("torch.")
        spec = dataclasses.replace(output_spec(self.names[node], node, formulas), dtype=dtype)
        padded = self._padded.get(node)
        if padded is None or padded.padding is None:
            return spec
        shape = list(spec.shape)
        shape[padded.padding.dimension] = padded.shape[padded.padding.dimension]
        return dataclasses.replace(spec, shape=tuple(shape), padding=padded.padding)

    def write_constants(self, path: Path) -> tuple[TensorSpec, ...]:
        tensors = {name: constant.value for name, constant in self.constants.values()}
        if tensors:
            arrays = {name: np.require(array, requirements="C") for name, array in precision.stored(tensors).items()}
            path.write_bytes(safetensors.numpy.save(arrays))
        return tuple(itertools.starmap(constant_spec, tensors.items()))


def _probes_of(graphs: Collection[ExportedPiece], formulas: Formulas) -> list[Probe]:
    """The graphs' probes in the axes of the program's inputs. One that no input leads to is dropped."""
    probes = []
    for graph in graphs:
        for probe in graph.probes:
            sizes = formulas.leading_to(probe.sizes)
            if sizes is not None:
                probes.append(dataclasses.replace(probe, sizes=sizes))
    return probes


def _unused(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)
