"""What a trace computes, as terms of its inputs. Equal terms have equal values for all inputs.

Two traces share one table, which also holds what is known to be few. Steps that then do nothing leave no term.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from pipeline.export import torch_private
from pipeline.export.intervals import is_view, name_of, value_of, writes_in_place
from pipeline.export.padding.calls import shape_of
from pipeline.export.padding.emptiness import Branch
from pipeline.export.padding.selections import is_selection, mask_of
from pipeline.export.padding.sizes import SYMBOLIC, formula_of

#: The operator of a term that has one value throughout. Its operands are that value and its shape.
UNIFORM = "uniform"
_EMPTY = "empty"
_FILLS = {"zeros": 0, "new_zeros": 0, "zeros_like": 0, "ones": 1, "new_ones": 1, "ones_like": 1}
_COPIES = ("lift_fresh_copy", "to", "_to_copy", "type_as", "expand", "unsqueeze", "view", "reshape")
#: Each may give its operand itself.
_ALIASES = ("slice", "alias", "detach")
_SUMS = ("sum", "count_nonzero", "mm", "matmul")
#: Each writes at the places that its other operands name.
_WRITES = ("index_put", "index_add", "index_copy", "index_fill", "scatter", "masked_fill", "masked_scatter")
#: The operator that opens each kind of block, with the position of its graph.
_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


@dataclass(frozen=True, eq=False)
class Term:
    """A table has one of each, so they are compared by identity."""

    operator: object
    operands: tuple[Any, ...]


@dataclass
class Table:
    _terms: dict[object, Term] = field(default_factory=dict)
    _sizes: dict[Term, sympy.Basic] = field(default_factory=dict)
    #: The most that some of its sizes are known to be.
    limits: dict[sympy.Basic, int] = field(default_factory=dict)
    #: Sizes, each with a number that it is known to exceed.
    exceeded: set[tuple[sympy.Basic, int]] = field(default_factory=set)

    def term(self, operator: object, *operands: object) -> Term:
        return self._terms.setdefault((operator, operands), Term(operator, operands))

    def size(self, origin: Term) -> sympy.Basic:
        """The number of places that a mask has set, or the new size that another term gives."""
        if origin not in self._sizes:
            self._sizes[origin] = sympy.Dummy(integer=True, nonnegative=True)
        return self._sizes[origin]

    def is_at_most(self, size: sympy.Basic, most: int) -> bool:
        known = size if size.is_Integer else self.limits.get(size)
        return known is not None and bool(known <= most)


class Terms:
    """Those of one trace.

    Args:
        program: The trace.
        table: Gets the terms, and what the branches tell of the sizes.
        branches: Those whose sides are taken as given.

    Attributes:
        results: The terms of its outputs, and of the inputs and buffers that it writes to.
        nodes: For each term, the first node that gave it.
        sizes: The table's size for each of the trace's symbols.
    """

    def __init__(self, program: ExportedProgram, table: Table, branches: Sequence[Branch]) -> None:
        self.nodes: dict[Term, fx.Node] = {}
        self._table = table
        self._branches = branches
        self.sizes: dict[sympy.Basic, sympy.Basic] = {}
        #: The node whose memory each one may share, and the last write to that.
        self._bases: dict[fx.Node, fx.Node] = {}
        self._writes: dict[fx.Node, Term] = {}
        #: Each node's term, with the last write to its memory at that time.
        self._made: dict[fx.Node, tuple[Term, Term | None]] = {}
        inputs = program.graph.find_nodes(op="placeholder")
        for node, given in zip(inputs, program.graph_signature.input_specs, strict=True):
            self._add(node, self._input(node, program.constants.get(str(given.target))), node)
        outputs = self._run(program.graph)
        self.results = table.term("results", outputs, *(self._read(node) for node in inputs if node in self._writes))

    def shape(self, node: fx.Node) -> tuple[sympy.Basic, ...]:
        return tuple(map(self._formula, shape_of(node)))

    def is_written_later(self, node: fx.Node) -> bool:
        return self.nodes.get(self._read(node)) is not node

    def _formula(self, formula: sympy.Basic) -> sympy.Basic:
        """In the table's sizes. The lesser of a size and a number that it cannot exceed is that size."""
        if not formula.args:
            return self.sizes.get(formula, formula)
        parts = list(map(self._formula, formula.args))
        if type(formula).__name__ == "Min":
            limits = [self._table.limits[part] for part in parts if part in self._table.limits]
            parts = [part for part in parts if not (part.is_Integer and any(limit <= part for limit in limits))]
        if type(formula).__name__.endswith(("Div", "Mod")) and parts[1] == 0:
            parts[1] = sympy.Integer(1)  # As in the padded graph.
        return formula.func(*parts)

    def _input(self, node: fx.Node, constant: object) -> Term:
        """A constant goes by its values, since its name depends on how many came before it."""
        if not isinstance(constant, Tensor) or constant.is_meta or torch_private.is_fake(constant):
            return self._table.term("input", node.name)
        values = constant.detach().flatten()
        if not len(values):
            return self._table.term(_EMPTY, self.shape(node))
        if (values == values[0]).all():
            return self._table.term(UNIFORM, values[0].item(), self.shape(node))
        digest = hashlib.sha256(values.contiguous().view(torch.uint8).numpy().tobytes()).digest()
        return self._table.term("constant", digest, constant.dtype, self.shape(node))

    def _run(self, graph: fx.Graph) -> Term:
        for node in graph.nodes:
            if node.op == "get_attr":
                code = getattr(graph.owning_module, str(node.target)).print_readable(print_output=False)
                self._add(node, self._table.term("graph", code), node)
            elif node.op == "call_function":
                self._call(node)
        return self._read(graph.output_node().args[0])

    def _call(self, node: fx.Node) -> None:
        position = _BLOCKS.get(getattr(node.target, "__name__", ""))
        if position is not None:
            self._add(node, self._block(node, position), node)
            return
        term = self._term(node)
        is_in_place = writes_in_place(node)
        if torch_private.writes_in_place(node.target):
            for written in node.all_input_nodes[:1] if is_in_place else node.all_input_nodes:
                if term is not self._read(written) and term.operator != _EMPTY:
                    base = self._bases[written]
                    self._writes[base] = self._table.term("write", term, self._writes.get(base))
        elif not is_view(node):
            self._add(node, term, node)
            return
        source = node.all_input_nodes[0]
        if is_in_place or (name_of(node) in _ALIASES and term is self._read(source)):
            self._add_alias(node, source)
        else:
            self._add(node, term, self._bases[source])

    def _block(self, node: Any, position: int) -> Term:
        graph = getattr(node.graph.owning_module, node.args[position].target).graph
        for inner, outer in zip(graph.find_nodes(op="placeholder"), node.args[position + 1 :], strict=True):
            self._add_alias(inner, outer)
        return self._run(graph)

    def _add(self, node: fx.Node, term: Term, base: fx.Node) -> None:
        self._bases[node] = base
        self._made[node] = term, self._writes.get(base)
        self.nodes.setdefault(term, node)

    def _add_alias(self, node: fx.Node, source: fx.Node) -> None:
        """For a node that is the very tensor of another."""
        self._bases[node] = self._bases[source]
        self._made[node] = self._made[source]
        self.nodes.setdefault(self._read(node), node)

    def _read(self, operand: Any) -> Term:
        """The term of a node's present value, or of another argument."""
        table = self._table
        if isinstance(operand, fx.Node):
            term, seen = self._made[operand]
            write = self._writes.get(self._bases[operand])
            return term if write is seen or term.operator == _EMPTY else table.term("after", term, write)
        if isinstance(operand, list | tuple):
            return table.term("list", *map(self._read, operand))
        return table.term(UNIFORM, operand, ()) if isinstance(operand, int | float) else table.term("setting", operand)

    def _term(self, node: fx.Node) -> Term:
        value = value_of(node)
        operands = [self._read(operand) for operand in (*node.args, *node.kwargs.values())]
        if name_of(node) == "cat":
            parts = operands[0].operands
            operands[0] = self._table.term("list", *(part for part in parts if part.operator != _EMPTY))
        if name_of(node) in ("add", "mul") and len(operands) == 2:
            # `0 * x` is traced as `x * 0`.
            operands.sort(key=lambda operand: operand.operator == UNIFORM)
        plain = self._table.term((node.target, getattr(value, "dtype", None), *node.kwargs), *operands)
        for position, symbol in enumerate(torch_private.sizes_from_values(value)):
            if symbol not in self.sizes:
                self.sizes[symbol] = self._new_size(node, symbol, self._table.term("size", plain, position))
        if isinstance(value, SYMBOLIC):
            formula = self._formula(formula_of(value))
            return self._read(int(formula) if formula.is_Integer else formula)
        if type(value) is int:
            return self._read(value)
        if not isinstance(value, Tensor):
            return plain
        if 0 in self.shape(node):
            return self._table.term(_EMPTY, self.shape(node))
        if not name_of(node):
            is_item = is_view(node) and operands[0].operator == "list"
            return operands[0].operands[node.args[1]] if is_item else plain  # type: ignore[index]
        kept = self._kept_operand(node)
        return self._read(kept) if kept else self._uniform(node) or plain

    def _new_size(self, node: fx.Node, symbol: sympy.Basic, origin: Term) -> sympy.Basic:
        table = self._table
        mask = mask_of(node)
        size = table.size(self._read(mask) if mask else origin)
        if name_of(node) == "slice" and self._is_whole_slice(node):
            size = self.shape(node.all_input_nodes[0])[torch_private.named_arguments(node)["dim"]]
        for branch in self._branches:
            limits = branch.threshold.limits
            if symbol in limits and branch.is_flipped:
                table.limits[size] = min(limits[symbol], table.limits.get(size, limits[symbol]))
            elif list(limits) == [symbol]:
                table.exceeded.add((size, limits[symbol]))
        has_no_rows = is_selection(node) and any(map(self._is_empty, node.all_input_nodes))
        return sympy.Integer(0) if has_no_rows or table.is_at_most(size, 0) else size

    def _is_whole_slice(self, node: fx.Node) -> bool:
        arguments = torch_private.named_arguments(node)
        length = self.shape(arguments["self"])[arguments["dim"]]
        end = arguments["end"]
        from_the_front = arguments["start"] in (None, 0) and arguments["step"] == 1
        to_the_end = end in (None, sys.maxsize) or (type(end) is int and self._table.is_at_most(length, end))
        return length == 0 or (from_the_front and to_the_end)

    def _kept_operand(self, node: fx.Node) -> fx.Node | None:
        """The operand that a call gives back unchanged, if it does."""
        name = name_of(node).removesuffix("_")
        arguments = torch_private.named_arguments(node)
        kept = None
        if name == "either":
            size = self.shape(arguments["rows"])[arguments["dim"]]
            if self._table.is_at_most(size, arguments["most"]):
                return arguments["few"]
            return arguments["many"] if (size, arguments["most"]) in self._table.exceeded else None
        if name in ("clone", "alias", "detach") or (name == "slice" and self._is_whole_slice(node)):
            kept = arguments["self"]
        elif name == "cat":
            parts = [part for part in arguments["tensors"] if not self._is_empty(part)]
            kept = parts[0] if len(parts) == 1 else None
        elif name in ("add", "sub") and self._value(arguments["other"]) == 0:
            kept = arguments["self"]
        elif name.startswith(_WRITES):
            places = [*arguments.get("indices", ()), arguments.get("index"), arguments.get("mask")]
            kept = arguments["self"] if any(self._names_no_place(index) for index in places if index) else None
        if not isinstance(value_of(kept), Tensor) or value_of(kept).dtype != value_of(node).dtype:
            return None
        return kept if kept and self.shape(kept) == self.shape(node) else None

    def _uniform(self, node: fx.Node) -> Term | None:
        name = name_of(node)
        arguments = torch_private.named_arguments(node)
        value: Any = _FILLS.get(name)
        if name in ("full", "new_full", "full_like", "scalar_tensor"):
            value = self._value(arguments.get("fill_value", arguments.get("s")))
        elif name in _COPIES:
            value = self._value(node.args[0])
        elif name in _SUMS and self._is_empty(node.all_input_nodes[0]):
            value = 0
        if value is None:
            return None
        return self._table.term(UNIFORM, torch.tensor(value, dtype=value_of(node).dtype).item(), self.shape(node))

    def _value(self, operand: object) -> object:
        """The one value that an operand has throughout, if it has one."""
        term = self._read(operand)
        return term.operands[0] if term.operator == UNIFORM else None

    def _is_empty(self, node: fx.Node) -> bool:
        return self._read(node).operator == _EMPTY

    def _names_no_place(self, index: fx.Node) -> bool:
        is_mask = value_of(index).dtype == torch.bool
        return self._is_empty(index) or (is_mask and self._table.is_at_most(self._table.size(self._read(index)), 0))
