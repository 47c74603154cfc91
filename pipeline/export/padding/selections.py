"""Finding the selections in a traced graph, and the sizes that follow from them."""

from __future__ import annotations

import sympy
import torch
from torch import Tensor, fx

from pipeline.export.intervals import name_of, value_of
from pipeline.export.padding.sizes import SYMBOLIC, formula_of

#: Each gives one row for each place that its mask has set.
_BY_A_MASK = ("index", "nonzero", "nonzero_numpy", "argwhere", "where")
_SELECTING = frozenset({*_BY_A_MASK, "masked_select", "nms", "batched_nms", "_unique2", "first_rows"})


def is_selection(node: fx.Node) -> bool:
    """Whether a node gives as many rows as its operands' values say."""
    name = name_of(node)
    if name == "index":
        return any(value_of(index).dtype in (torch.bool, torch.uint8) for index in node.all_input_nodes[1:])
    return len(node.args) == 1 if name == "where" else name in _SELECTING


def mask_of(node: fx.Node) -> fx.Node | None:
    """The mask, if a node gives one row for each place that a mask has set."""
    name = name_of(node)
    if not (name in _BY_A_MASK and is_selection(node)):
        return None
    masks = node.all_input_nodes[1:] if name == "index" else node.all_input_nodes
    return masks[0] if len(masks) == 1 else None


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


def _block_selects(node: fx.Node) -> bool:
    """For a node of `no_grad` or `autocast`."""
    blocks = [operand for operand in node.all_input_nodes if operand.op == "get_attr"]
    return any(has_selections(getattr(node.graph.owning_module, str(block.target))) for block in blocks)
