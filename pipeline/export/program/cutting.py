"""Cutting the whole model's trace at its calls of components.

Each node is computed just before the first call that needs it. Only tensors cross a cut: a piece works out any number
that it needs from the shapes of tensors, since TensorRT wants to know a shape before it runs.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, fx

from pipeline.contract.components import ComponentSpec
from pipeline.export.intervals import name_of, value_of
from pipeline.export.padding.between import checks_of_counts
from pipeline.export.program.sizes import Formulas
from pipeline.export.program.whole_trace import OPAQUE, Noise, WholeTrace

_aten = torch.ops.aten


@dataclass(eq=False)
class Piece:
    """Nodes that run between two calls. They are those of the whole trace, in its order."""

    name: str
    nodes: list[fx.Node] = field(default_factory=list)
    #: The tensors that it takes. Constants are not among them.
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    #: For a node that reads the size of a tensor that the piece lacks: an input, and its dimension of that size.
    sizes: dict[fx.Node, tuple[fx.Node, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class ComponentCall:
    spec: ComponentSpec
    #: By the names that the component has for them.
    inputs: dict[str, fx.Node]
    outputs: dict[str, fx.Node]


@dataclass(frozen=True)
class Cut:
    steps: list[Piece | ComponentCall]
    inputs: list[fx.Node]
    noise: dict[fx.Node, Noise]
    #: Each is made by a step, and is no other output.
    outputs: list[fx.Node]


def cut(whole: WholeTrace, constants: Collection[fx.Node], formulas: Formulas) -> Cut:
    graph = whole.exported.graph
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in constants]
    sites = {node: whole.sites[cast(int, node.args[1])] for node in graph.nodes if node.target is OPAQUE}
    noise: dict[fx.Node, Noise] = {}
    for node, site in sites.items():
        if isinstance(site, Noise):
            noise |= dict.fromkeys(_results_of(node).values(), site)
    outputs = _own_outputs(graph, {*inputs, *noise, *constants})
    cutter = _Cutter(graph, inputs, noise, constants, formulas)
    last = "inputs"
    for node in graph.nodes:
        called = sites.get(node)
        if isinstance(called, ComponentSpec):
            cutter.add_call(called, node)
            last = called.name
        elif _checks_values(node):
            cutter.checks.append(node)
    cutter.is_at_the_end = True
    if cutter.checks and all(map(cutter.has, outputs)):
        outputs[0] = cutter.placed(_copy_of(outputs[0]))  # A check needs an output to show its failure in.
    cutter.add_piece(f"after_{last}", outputs)
    return Cut(cutter.finished(), inputs, noise, outputs)


class _Cutter:
    def __init__(
        self,
        graph: fx.Graph,
        inputs: Sequence[fx.Node],
        noise: Iterable[fx.Node],
        constants: Collection[fx.Node],
        formulas: Formulas,
    ) -> None:
        self._inputs = inputs
        self._constants = constants
        self._formulas = formulas
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        #: The tensors that exist so far, each with the piece that computes it, if one does.
        self._makers: dict[fx.Node, Piece | None] = dict.fromkeys([*inputs, *noise])
        self._steps: list[Piece | ComponentCall] = []
        #: The model's checks of values that wait for a piece to hold them.
        self.checks: list[fx.Node] = []
        #: One on the number of selected rows goes into the piece that selects them, or else into the last.
        self._checks_of_counts = checks_of_counts(graph)
        self.is_at_the_end = False

    def has(self, node: fx.Node) -> bool:
        return node in self._makers or node in self._constants

    def placed(self, node: fx.Node) -> fx.Node:
        """Take note of a node that was added at the graph's end."""
        self._positions[node] = len(self._positions)
        return node

    def add_call(self, spec: ComponentSpec, node: fx.Node) -> None:
        operands = cast(list[fx.Node], node.args[0])
        self.add_piece(f"before_{spec.name}", operands)
        inputs = {tensor.name: operand for tensor, operand in zip(spec.inputs, operands, strict=True)}
        outputs = {spec.outputs[position].name: result for position, result in _results_of(node).items()}
        self._makers |= dict.fromkeys(outputs.values())
        self._steps.append(ComponentCall(spec, inputs, outputs))

    def add_piece(self, name: str, wanted: Sequence[fx.Node]) -> None:
        """Have these tensors exist, as values of the program. That takes no piece if all do already."""
        missing = [node for node in wanted if not self.has(node)]
        if missing:
            piece = Piece(name)
            roots = [*missing, *self.checks]
            self._gather(piece, roots)
            counted = self._checks_of_counts
            due = [check for check in counted if self.is_at_the_end or counted[check] <= set(piece.nodes)]
            if due:
                piece = Piece(name)
                self._gather(piece, [*roots, *due])
                self._checks_of_counts = {check: counted[check] for check in counted if check not in due}
            self.checks.clear()
            self._makers |= {node: piece for node in piece.nodes if _is_tensor(node)}
            self._steps.append(piece)
            wanted = [*wanted, *piece.inputs]
        for node in wanted:
            maker = self._makers.get(node)
            if maker and node not in maker.outputs:
                maker.outputs.append(node)

    def finished(self) -> list[Piece | ComponentCall]:
        for step in self._steps:
            if isinstance(step, Piece):
                step.outputs.sort(key=self._positions.__getitem__)
        return self._steps

    def _gather(self, piece: Piece, roots: Sequence[fx.Node]) -> None:
        """Sizes come last, so that they are read from tensors that the piece needs anyway."""
        nodes: set[fx.Node] = set()
        pending = list(roots)
        readings: list[fx.Node] = []
        while pending or readings:
            if not pending:
                pending += self._read_size(piece, readings.pop(), nodes)
                continue
            node = pending.pop()
            if node in nodes or node in piece.inputs or node in self._constants:
                continue
            if node in self._makers:
                piece.inputs.append(node)
                continue
            nodes.add(node)
            if node.target is _aten.sym_size.int:
                readings.append(node)
            else:
                pending += node.all_input_nodes
            if isinstance(node.meta.get("val"), list | tuple):
                pending += node.users  # A later piece may need another of its results.
        piece.nodes = sorted(nodes, key=self._positions.__getitem__)

    def _read_size(self, piece: Piece, reading: fx.Node, nodes: Collection[fx.Node]) -> list[fx.Node]:
        """Choose where a size is read, and return the tensors that the piece needs for that."""
        tensor = cast(fx.Node, reading.args[0])
        formula = self._formulas.of(value_of(reading))
        if tensor in nodes or formula is None:
            return [tensor]
        for candidate in (*piece.inputs, *self._inputs):
            shape = self._formulas.shape_of(value_of(candidate))
            if formula in shape:
                piece.sizes[reading] = candidate, shape.index(formula)
                return [candidate]
        return [tensor]


def _results_of(site: fx.Node) -> dict[int, fx.Node]:
    """By position, the results of an opaque operator that are used."""
    return {cast(int, user.args[1]): user for user in site.users if user.target is operator.getitem and user.users}


def _own_outputs(graph: fx.Graph, named: set[fx.Node]) -> list[fx.Node]:
    """The graph's outputs, with a copy in place of any that has another name in the program."""
    outputs: list[fx.Node] = []
    for node in cast(list[fx.Node], graph.output_node().args[0]):
        outputs.append(_copy_of(node) if node in named or node in outputs else node)
    return outputs


def _copy_of(node: fx.Node) -> fx.Node:
    with node.graph.inserting_before(node.graph.output_node()):
        copy = node.graph.call_function(_aten.clone.default, (node,))
    copy.meta["val"] = node.meta["val"]
    return copy


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _checks_values(node: fx.Node) -> bool:
    """Whether a node is an assertion on a tensor's values. Those on sizes were judged with the guards."""
    if name_of(node) == "_assert_scalar":
        return any(map(_reads_values, node.all_input_nodes))
    return name_of(node) == "_assert_async"


def _reads_values(number: fx.Node) -> bool:
    if name_of(number) in ("item", "_local_scalar_dense"):
        return True
    return any(_reads_values(operand) for operand in number.all_input_nodes if not _is_tensor(operand))
