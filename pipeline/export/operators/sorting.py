"""Sorting, and what follows from it. TensorRT sorts with TopK, which gives 3,840 elements at most."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pipeline.export.operators.table import rewrite

_aten = torch.ops.aten
_MOST_OF_TOP_K = 3840


def _may_be_too_many(count: int) -> bool:
    """A count that depends on values has no bound yet."""
    return not (has_free_unbacked_symbols(count) or statically_known_true(count <= _MOST_OF_TOP_K))


def _is_long(self: Tensor, dim: int = -1, *_: object, **__: object) -> bool:
    return self.ndim > 0 and _may_be_too_many(self.shape[dim])


@rewrite(_aten.sort.default, when=_is_long)
def long_sort(self: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Runs that TopK can take are sorted, and then merged. Equal elements keep their order."""
    rows = (self.int() if self.dtype == torch.bool else self).movedim(dim, -1)
    size = rows.shape[-1]
    keys = rows.reshape(math.prod(rows.shape[:-1]), size)
    if keys.is_floating_point():
        keys = torch.where(keys.isnan(), math.inf, keys)
    # The last run is filled up with the element that comes last. As a later equal, each copy comes after all others.
    count = (size + _MOST_OF_TOP_K - 1) // _MOST_OF_TOP_K
    places = torch.arange(count * _MOST_OF_TOP_K)
    last = keys.amin(-1, keepdim=True) if descending else keys.amax(-1, keepdim=True)
    keys = torch.where(places < size, keys.index_select(-1, places.minimum(torch.full((), size - 1))), last)
    runs, within = keys.unflatten(-1, (count, _MOST_OF_TOP_K)).sort(dim=-1, descending=descending, stable=True)
    sources = (within + torch.arange(count)[:, None] * _MOST_OF_TOP_K).flatten(1)
    order = torch.zeros_like(sources).scatter(1, _merged_ranks(runs, descending), sources)
    order = order.index_select(1, torch.arange(size)).reshape(rows.shape)
    return rows.gather(-1, order).movedim(-1, dim).to(self.dtype), order.movedim(-1, dim)


def _merged_ranks(runs: Tensor, descending: bool) -> Tensor:
    """For each element of sorted runs of shape (rows, runs, width), how many come before it in all runs of its row."""
    count, width = runs.shape[1:]
    elements = runs.flatten(1)[:, None]
    places = torch.arange(count * width)
    own_run = places // width
    run = torch.arange(count)[:, None]

    def is_before(place: Tensor) -> Tensor:
        other = runs.gather(2, place)
        precedes = other > elements if descending else other < elements
        return (precedes | ((other == elements) & (run < own_run))).long()

    # A binary search, for every element in every run at once.
    found = torch.zeros(runs.shape[0], count, count * width, dtype=torch.int64)
    left = width
    while left > 1:
        half = left // 2
        found = found + is_before(found + half) * half
        left -= half
    found = found + is_before(found)
    return torch.where(run == own_run, places - own_run * width, found).sum(1)


@rewrite(_aten.sort.stable)
def stable_sort(self: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """TensorRT promises no order among equal elements. A second sort puts each run of them in order."""
    if _is_long(self, dim):
        return long_sort(self, dim, descending)
    values, order = (self.int() if self.dtype == torch.bool else self).movedim(dim, -1).sort(-1, descending)
    if stable:
        size = values.shape[-1]
        runs = (values != values.index_select(-1, (torch.arange(size) - 1).clamp(min=0))).cumsum(-1)
        order = (runs * size + order).sort()[0] - runs * size
    return values.movedim(-1, dim).to(self.dtype), order.movedim(-1, dim)


def _takes_too_many(self: Tensor, k: int, dim: int = -1, *_: object, **__: object) -> bool:
    return _may_be_too_many(k) and _is_long(self, dim)


@rewrite(_aten.topk.default, when=_takes_too_many)
def long_top_k(self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    """As the start of a long sort."""
    return tuple(result.index_select(dim, torch.arange(k)) for result in long_sort(self, dim, largest))


@rewrite(_aten.kthvalue.default)
def kth_value(self: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """It has no stock translation."""
    picked = (ordered.select(dim, k - 1) for ordered in self.sort(dim))
    return tuple(result.unsqueeze(dim) if keepdim else result for result in picked)


@rewrite(_aten.median.dim)
def median(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """It has no stock translation."""
    return kth_value(self, (self.shape[dim] + 1) // 2, dim, keepdim)


@rewrite(_aten.median.default)
def median_of_all(self: Tensor) -> Tensor:
    """It has no stock translation."""
    return median(self.flatten(), 0)[0]
