"""Finding the selections in a traced graph, and the sizes that follow from them."""

from __future__ import annotations

import sympy
import torch
from torch import Tensor, fx

from pipeline.export import torch_private
from pipeline.export.intervals import name_of, value_of
from pipeline.export.padding.sizes import SYMBOLIC, formula_of

_SELECTING = frozenset({"nonzero", "nonzero_numpy", "argwhere", "masked_select", "nms", "batched_nms", "first_rows"})


def is_selection(node: fx.Node) -> bool:
    """Whether a node gives as many rows as its operands' values say."""
    name = name_of(node)
    if name == "index":
        return any(value_of(index).dtype in (torch.bool, torch.uint8) for index in node.all_input_nodes[1:])
    return name in _SELECTING or (name == "where" and len(node.args) == 1)


def has_selections(module: fx.GraphModule) -> bool:
    graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
    return any(is_selection(node) for graph in graphs for node in graph.nodes)


def symbols_in(value: object) -> set[sympy.Basic]:
    """Those of a traced number, or of the shapes of traced tensors."""
    if isinstance(value, SYMBOLIC):
        return set(formula_of(value).free_symbols)
    parts = value.shape if isinstance(value, Tensor) else value if isinstance(value, list | tuple) else ()
    return set().union(*map(symbols_in, parts))


def counted_symbols(graph: fx.Graph) -> set[sympy.Basic]:
    """The sizes that selections give, and those of slices of their rows."""
    seen: set[sympy.Basic] = set()
    counted: set[sympy.Basic] = set()
    for node in graph.nodes:
        new = symbols_in(value_of(node)) - seen
        seen |= new
        if not new or node.op == "placeholder" or isinstance(value_of(node), SYMBOLIC):
            continue
        operands = [value_of(operand) for operand in node.all_input_nodes]
        is_block = any(operand.op == "get_attr" for operand in node.all_input_nodes)
        if is_selection(node) or counted & symbols_in(operands) or (is_block and _block_selects(node)):
            counted |= new
    return counted


def shortened_symbols(graph: fx.Graph) -> set[sympy.Basic]:
    """The counted sizes that may be zero though every selection has found something, as that of `rows[1:]`."""
    counted = counted_symbols(graph)
    seen: set[sympy.Basic] = set()
    shortened: set[sympy.Basic] = set()
    for node in graph.nodes:
        new = (symbols_in(value_of(node)) & counted) - seen
        seen |= new
        if not new:
            continue
        operands = node.all_input_nodes
        is_block = any(operand.op == "get_attr" for operand in operands)
        keeps_a_row = is_selection(node) or is_block or _is_slice_from_the_front(node)
        if not keeps_a_row or (not is_selection(node) and shortened & symbols_in(list(map(value_of, operands)))):
            shortened |= new
    return shortened


def _is_slice_from_the_front(node: fx.Node) -> bool:
    """Whether a node is a slice that has the first row, even where each selection has found only one."""
    if name_of(node) != "slice":
        return False
    arguments = torch_private.named_arguments(node)
    if arguments["start"] not in (None, 0):
        return False
    if arguments["end"] is None:
        return True
    end = formula_of(value_of(arguments["end"]))
    return bool(end.xreplace(dict.fromkeys(end.free_symbols, sympy.Integer(1))) >= 1)


def _block_selects(node: fx.Node) -> bool:
    """For a node of `no_grad` or `autocast`."""
    blocks = [operand for operand in node.all_input_nodes if operand.op == "get_attr"]
    return any(has_selections(getattr(node.graph.owning_module, str(block.target))) for block in blocks)
