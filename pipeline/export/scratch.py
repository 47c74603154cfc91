"""Buffers that each call overwrites before it reads them. They carry nothing to the next call, so they are no state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from pipeline.export.reference import replay
from pipeline.export.torch_private import DispatchMode
from pipeline.family.recording import Recorded
from pipeline.torch_private import tree_leaves

_aten = torch.ops.aten
_OVERWRITING = (_aten.copy_, _aten.fill_, _aten.zero_)


def are_scratch(module: nn.Module, names: Sequence[str], calls: Sequence[Recorded]) -> bool:
    """Whether these are all buffers of the module, and none of the calls reads what one held before that call."""
    for call in calls:
        buffers = dict(module.named_buffers())
        if not all(name in buffers for name in names):
            return False
        with _OldValues([buffers[name] for name in names]) as watch:
            replay(module, call.arguments, call.inputs)
        if watch.were_read:
            return False
    return True


class _OldValues(DispatchMode):
    """Notes whether an operator is given one of some tensors, or a view of it, before all of it was overwritten."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.were_read = False
        self._unwritten = {_memory_of(tensor): tensor for tensor in tensors}

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        overwrites = getattr(func, "overloadpacket", None) in _OVERWRITING
        if not getattr(func, "is_view", False):
            operands = tree_leaves((args[1:] if overwrites else args, kwargs))
            tensors = (operand for operand in operands if isinstance(operand, Tensor))
            self.were_read |= any(_memory_of(tensor) in self._unwritten for tensor in tensors)
        if overwrites and args[0].nbytes == args[0].untyped_storage().nbytes():
            self._unwritten.pop(_memory_of(args[0]), None)
        return func(*args, **kwargs or {})


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
