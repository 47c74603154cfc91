"""Padded tensors, and what all rules do with them."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


@dataclass(frozen=True)
class Padded:
    """A tensor, with the true size of each dimension that is padded. Past that, it may hold anything."""

    tensor: Tensor
    counts: Mapping[int, Tensor]

    def length(self, dim: int) -> Any:
        """The true size of a dimension: a tensor if it is padded, and else a number."""
        return self.counts.get(dim, self.tensor.shape[dim])

    def is_true(self, dims: Collection[int] | None = None) -> Tensor:
        """Where it is no padding, along some dimensions or all. This broadcasts to the tensor."""
        masks = [
            positions(self.tensor.shape[dim], dim, self.tensor.ndim) < count
            for dim, count in self.counts.items()
            if dims is None or dim in dims
        ]
        return functools.reduce(torch.logical_and, masks) if masks else torch.ones((), dtype=torch.bool)

    def filled(self, value: float, dims: Collection[int] | None = None) -> Tensor:
        """The tensor with a value as its padding, along some dimensions or all."""
        if not self.counts or (dims is not None and self.counts.keys().isdisjoint(dims)):
            return self.tensor
        is_true = self.is_true(dims)
        if self.tensor.dtype == torch.bool:
            return self.tensor | ~is_true if value else self.tensor & is_true
        return torch.where(is_true, self.tensor, torch.full((), value, dtype=self.tensor.dtype))


def positions(size: int, dim: int, rank: int) -> Tensor:
    """The indices of one dimension, which broadcast to a tensor of that rank."""
    return torch.arange(size)[(..., *[None] * (rank - 1 - dim))]


def taken(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    """`index_select`, where the indices that serve for padding may be out of range."""
    if not statically_known_true(tensor.shape[dim] >= 1):
        # At some sizes, as after `x[1:]`, it has no row to repeat.
        tensor = torch.cat([tensor, tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])], dim)
    return tensor.index_select(dim, indices.clamp(0, tensor.shape[dim] - 1))


def resized(tensor: Tensor, dim: int, size: int) -> Tensor:
    """With more or less padding."""
    if statically_known_true(tensor.shape[dim] == size):
        return tensor
    return taken(tensor, dim, torch.arange(size))


def places_of(mask: Tensor) -> Padded:
    """The indices at which a flat mask is set."""
    return Padded(places_along(mask, 0), {0: mask.to(torch.int32).sum()})


def places_along(mask: Tensor, dim: int) -> Tensor:
    """The indices along a dimension at which a mask is set. Each goes to the slot of its rank, or to a spare one."""
    size = mask.shape[dim]
    ones = mask.to(torch.int32)
    slots = (ones.cumsum(dim, dtype=torch.int32) * ones).long().clamp(0, size)
    places = torch.zeros(*mask.shape[:dim], size + 1, *mask.shape[dim + 1 :], dtype=torch.int64)
    return places.scatter(dim, slots, positions(size, dim, mask.ndim).expand(mask.shape)).narrow(dim, 1, size)


def extreme(dtype: torch.dtype, *, is_greatest: bool) -> float:
    if dtype.is_floating_point:
        return math.inf if is_greatest else -math.inf
    if dtype == torch.bool:
        return is_greatest
    return torch.iinfo(dtype).max if is_greatest else torch.iinfo(dtype).min
