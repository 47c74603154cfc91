"""Sample inputs for an ONNX graph, from its tensors' names and shapes, and from the tables that they index."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch

from pipeline.contract.metadata import BATCH, RESERVED_KEYS
from pipeline.errors import InputError
from pipeline.export.subject import Axis

_USUAL_LENGTH, _USUAL_EDGE = 64, 224
#: Operators whose result holds the values of their first input.
_KEEPING = frozenset({"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand"})


def sampler(graph: ir.Graph) -> tuple[Callable[..., dict[str, Any]], dict[str, Axis]]:
    shapes, axes = _shapes(graph), {}
    for shape in shapes.values():
        for index, size in enumerate(shape):
            if isinstance(size, str) and size != BATCH:
                is_edge = len(shape) == 4 and (shape[1] in (1, 3) or shape[3] == 3) and index > 0
                axes[size] = Axis(_USUAL_EDGE if is_edge else _USUAL_LENGTH)
    kinds = {str(each.name): (each.dtype, min(_table_sizes(each), default=None)) for each in graph.inputs}

    def sample(batch_size: int, **sizes: int) -> dict[str, Any]:
        sizes[BATCH] = batch_size
        return {
            name: _values(name, [sizes[size] if isinstance(size, str) else size for size in shape], *kinds[name])
            for name, shape in shapes.items()
        }

    return sample, axes


def _shapes(graph: ir.Graph) -> dict[str, list[int | str]]:
    """The batch is the dimension that is called so, or else the first. Those with no name are tied by their place."""
    shapes: dict[str, list[int | str]] = {}
    for value in graph.inputs:
        if value.shape is None:
            raise InputError(f"the graph gives no shape for '{value.name}'.\nWrite a config with model.sample.")
        sizes = enumerate(size if isinstance(size, int) else size.value for size in value.shape)
        shapes[str(value.name)] = [
            size if isinstance(size, int) and size >= 0 else _axis_name(size, index) for index, size in sizes
        ]
    batch = {size for shape in shapes.values() for size in shape if BATCH in str(size).lower()}
    batch = batch or {shape[0] for shape in shapes.values() if len(shape) > 1 and isinstance(shape[0], str)}
    return {name: [BATCH if size in batch else size for size in shape] for name, shape in shapes.items()}


def _axis_name(written: object, index: int) -> str:
    name = re.sub(r"\W+", "_", written, flags=re.ASCII).strip("_") if isinstance(written, str) else ""
    return name if name.isidentifier() and name not in RESERVED_KEYS - {"batch_size"} else f"dim{index}"


def _table_sizes(value: ir.Value) -> Iterator[int]:
    for node, place in value.uses():
        if node.op_type in _KEEPING and place == 0:
            yield from _table_sizes(node.outputs[0])
        elif node.op_type == "Gather" and place == 1 and (table := node.inputs[0]) and table.const_value is not None:
            yield table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)]


def _values(name: str, shape: list[int], kind: Any, table: int | None) -> torch.Tensor:
    dtype = getattr(torch, kind.numpy().name)
    if "mask" in name.lower():
        return torch.ones(shape, dtype=dtype)
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(table or (256 if dtype == torch.uint8 else 2), shape).to(dtype)
