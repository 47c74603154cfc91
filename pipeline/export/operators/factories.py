"""Functions that make a tensor or a number from a length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeline import patches
from pipeline.export.operators.table import substitute


@substitute(patches.SQRT)
def sqrt(original: Callable[[float], float], number: float) -> float:
    """A power keeps a length a value of the graph."""
    return number**0.5 if isinstance(number, torch.SymInt | torch.SymFloat) else original(number)


@substitute(patches.EYE)
def eye(original: Callable[..., Tensor], *sizes: int, **options: Any) -> Tensor:
    """As a comparison of places."""
    if not any(isinstance(size, torch.SymInt) for size in sizes):
        return original(*sizes, **options)
    return (torch.arange(sizes[0])[:, None] == torch.arange(sizes[-1])).to(options.get("dtype") or torch.float32)


@substitute(patches.AS_TENSOR)
def as_tensor(original: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """The tracer keeps sizes dynamic only in `torch.tensor`."""
    if not arguments or not _holds_a_size(arguments[0]):
        return original(*arguments, **options)
    data, *others = arguments
    return torch.tensor(_as_lists(data), dtype=others[0] if others else options.get("dtype"))


@substitute(patches.NEW_TENSOR)
def new_tensor(original: Callable[..., Tensor], self: Tensor, data: object, **options: Any) -> Tensor:
    """As for `as_tensor`."""
    if not _holds_a_size(data):
        return original(self, data, **options)
    return torch.tensor(_as_lists(data), dtype=options.get("dtype") or self.dtype)


def _holds_a_size(data: object) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_a_size, data))
    return isinstance(data, torch.SymInt | torch.SymFloat | torch.SymBool)


def _as_lists(data: object) -> object:
    """The tracer does not look inside a `torch.Size`."""
    return [_as_lists(item) for item in data] if isinstance(data, list | tuple) else data
