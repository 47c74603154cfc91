"""Marking each selection's node in a graph, so that verification can change what it selects."""

from __future__ import annotations

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType
from torch import Tensor

from pipeline.export.operators.table import translation

_LINE = "line of the selection"


@torch.library.custom_op("enginesmith::selected", mutates_args=())
def _selected(mask: Tensor, is_true: Tensor, line: str) -> Tensor:
    return mask & is_true


@_selected.register_fake
def _(mask: Tensor, is_true: Tensor, line: str) -> Tensor:
    return torch.empty_like(mask)


#: Gives a flat mask without its padding, in a node that can be found again.
SELECTED = torch.ops.enginesmith.selected.default


@translation(SELECTED)
def selected(mask: TensorType, is_true: TensorType, line: str) -> TensorType:
    """Verification replaces this node."""
    result = op.And(mask, is_true)
    result.producer().meta[_LINE] = line
    return result


def selecting_nodes(model: ir.Model) -> dict[ir.Node, str]:
    """The nodes that `forcing.force_graph` can replace, each with its line."""
    return {node: node.meta[_LINE] for node in model.graph if _LINE in node.meta}
