"""A graph's weights live in one side file, which is written apart from the graph. New weights need no new trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import nn

from pipeline.export.fingerprint import raw_bytes, state_of
from pipeline.export.passes import ROOT

#: A tensor that starts on a page can be mapped from the file.
_PAGE = 4096


class Slot(NamedTuple):
    """Where a parameter or buffer lies in the side file."""

    name: str
    dtype: str
    offset: int


def externalize(model: ir.Model, module: nn.Module, location: str) -> list[Slot]:
    """Point each initializer that is a parameter or a buffer at its place in the side file."""
    state = {f"{ROOT}.{name}": (name, tensor) for name, tensor in state_of(module).items()}
    slots: dict[int, Slot] = {}
    end = 0
    for key, value in model.graph.initializers.items():
        if key not in state:
            continue
        name, tensor = state[key]
        tensor_bytes = tensor.numel() * tensor.element_size()
        if not tensor_bytes:
            continue
        if id(tensor) not in slots:
            slots[id(tensor)] = Slot(name, str(tensor.dtype).removeprefix("torch."), -(-end // _PAGE) * _PAGE)
            end = slots[id(tensor)].offset + tensor_bytes
        held = value.const_value
        assert held is not None
        value.const_value = ir.ExternalTensor(
            location, slots[id(tensor)].offset, tensor_bytes, held.dtype, shape=ir.Shape(held.shape.numpy()), name=key
        )
    return list(slots.values())


def write_weights(path: Path, module: nn.Module, slots: Sequence[Slot]) -> None:
    with path.open("wb") as file:
        for slot, data in zip(slots, slot_bytes(module, slots), strict=True):
            file.write(bytes(slot.offset - file.tell()))
            file.write(data)


def slot_bytes(module: nn.Module, slots: Sequence[Slot]) -> Iterator[memoryview]:
    state = state_of(module)
    return (raw_bytes(state[slot.name].detach().to(getattr(torch, slot.dtype))) for slot in slots)
