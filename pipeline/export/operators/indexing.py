"""Writes and sums at computed places. TensorRT-RTX has no NonZero, and no scatter that adds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import NotImplementedType

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pipeline.export.operators.table import rewrite, translation

_aten = torch.ops.aten
#: Comparing every index with every place takes memory. Above this many pairs, the operator stays as it is.
_MOST_PAIRS = 1 << 26
_SUM = 0
_MEAN = 1


@rewrite(_aten.index_put.default)
def index_put(
    self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor | NotImplementedType:
    """The stock form needs NonZero for a mask, and a scatter that adds for `accumulate`."""
    given = [(before, index) for before, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        return NotImplemented
    before, index = given[0]
    if index.dtype != torch.bool:
        if not accumulate or before or index.ndim != 1:
            return NotImplemented
        return index_add(self, 0, index, values.expand(index.shape[0], *self.shape[1:]))
    after = self.ndim - before - index.ndim
    mask = index[(..., *[None] * after)]
    values = values.to(self.dtype)
    if values.ndim > after:
        if not statically_known_true(values.shape[-after - 1] == 1):
            if before or accumulate or has_free_unbacked_symbols(values):
                return NotImplemented
            return self.masked_scatter(
                mask, values.expand(*values.shape[: values.ndim - after], *self.shape[index.ndim :])
            )
        values = values[(..., *[None] * (index.ndim - 1), *[slice(None)] * after)]
    return torch.where(mask, self + values if accumulate else values, self)


@rewrite(_aten.index_add.default)
def index_add(
    self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor | NotImplementedType:
    """TensorRT-RTX has no scatter that adds. This is a product with a matrix of hits."""
    if has_free_unbacked_symbols(index):
        return NotImplemented  # `routing` may yet give it a known size.
    size = self.shape[dim]
    index = index.reshape(-1)
    if not self.is_floating_point() or not _affordable(size, index.shape[0]):
        return _aten.scatter_add(self, dim, _along(index, dim, source), source * alpha)
    hits = (index[:, None] % size == torch.arange(size)).to(self.dtype)
    return self + (source.movedim(dim, -1) @ hits).movedim(-1, dim) * alpha


def _has_more_indices_than_places(self: Tensor, dim: int, index: Tensor, source: object) -> bool:
    return self.ndim > 0 and index.ndim > 0 and statically_known_true(index.shape[dim] > self.shape[dim])


@rewrite(_aten.scatter.src, _aten.scatter.value, when=_has_more_indices_than_places)
def scatter(self: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    """TensorRT's parser refuses more indices than places, where both sizes are fixed. This adds spare places."""
    spare = list(self.shape)
    spare[dim] = index.shape[dim] - self.shape[dim]
    return torch.cat([self, self.new_zeros(spare)], dim).scatter(dim, index, source).narrow(dim, 0, self.shape[dim])


@rewrite(_aten.scatter_add.default)
def scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor | NotImplementedType:
    """TensorRT-RTX has no scatter that adds."""
    groups = _grouped(self, dim, index, src, 0)
    return NotImplemented if groups is None else self + groups.sum(-2).movedim(-1, dim).to(self.dtype)


@rewrite(_aten.scatter_reduce.two)
def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor | NotImplementedType:
    """TensorRT-RTX has no scatter that reduces, and the stock form of a mean is wrong."""
    least, most = (-math.inf, math.inf) if self.is_floating_point() else _limits(self.dtype)
    neutral = {"sum": 0, "mean": 0, "prod": 1, "amax": least, "amin": most}[reduce]
    start = self if include_self else self.scatter(dim, index, torch.full_like(index, neutral, dtype=self.dtype))
    if reduce == "sum":
        return start.scatter_add(dim, index, src)
    if reduce == "mean":
        counts = torch.full_like(self, include_self, dtype=torch.int32)
        counts = counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int32)).clamp(min=1)
        total = start.scatter_add(dim, index, src)
        return (total / counts if self.is_floating_point() else total // counts).to(self.dtype)
    if (groups := _grouped(self, dim, index, src, neutral)) is None:
        return NotImplemented if include_self else start.scatter_reduce(dim, index, src, reduce)
    groups = torch.cat([start.movedim(dim, -1)[..., None, :], groups], -2)
    return getattr(groups, reduce)(-2).movedim(-1, dim).to(self.dtype)


@rewrite(_aten.index_reduce.default)
def index_reduce(self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool) -> Tensor:
    """It has no stock translation."""
    return self.scatter_reduce(dim, _along(index, dim, source), source, reduce, **options)


def _grouped(self: Tensor, dim: int, index: Tensor, src: Tensor, neutral: float) -> Tensor | None:
    """For a scatter, what each source gives to each place: (..., sources, places). `None` if that is too large."""
    src = src[tuple(slice(size) for size in index.shape)].movedim(dim, -1)
    index = index.movedim(dim, -1)
    *others, places = self.movedim(dim, -1).shape
    if not _affordable(*others, places, index.shape[-1]):
        return None
    spare = [size - given for size, given in zip(others, index.shape, strict=False)]
    if not all(statically_known_true(extra == 0) for extra in spare):
        padding = [0, 0, *(side for extra in reversed(spare) for side in (0, extra))]
        src = _aten.constant_pad_nd(src, padding)
        index = _aten.constant_pad_nd(index, padding, -1)
    return torch.where(index[..., None] == torch.arange(places), src[..., None], neutral)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@rewrite(_aten.histc.default)
def histc(self: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor | NotImplementedType:
    """The stock form takes no integers, and a value on an edge may fall into the wrong bin."""
    if min == max:
        return NotImplemented
    values = self.reshape(-1, 1)
    places = ((values - min) * bins / (max - min)).long().clamp(max=bins - 1)
    return ((places == torch.arange(bins)) & (values >= min) & (values <= max)).sum(0).to(self.dtype)


@rewrite(_aten.embedding_bag.default, _aten.embedding_bag.padding_idx)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """The stock form is a loop over a sequence of tensors, which TensorRT cannot parse."""
    rows = torch.nn.functional.embedding(indices, weight)
    places = torch.arange(indices.shape[0])
    if not include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), indices.shape[0])])
    members = (offsets[:-1, None] <= places) & (places < offsets[1:, None])
    if padding_idx is not None:
        members = members & (indices != padding_idx % weight.shape[0])
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None].to(rows.dtype)
    counts = members.sum(1, keepdim=True)
    if mode in (_SUM, _MEAN):
        bags = members.to(rows.dtype) @ rows
        bags = bags / counts.clamp(min=1) if mode == _MEAN else bags
    else:
        bags = torch.where(counts > 0, torch.where(members[..., None], rows, -math.inf).amax(1), 0)
    # The other results serve the backward pass alone.
    return bags, *(offsets.new_zeros(0) for _ in range(3))


@translation(_aten.masked_scatter.default)
def masked_scatter(self: TensorType, mask: TensorType, source: TensorType) -> TensorType:
    """The n-th true place takes the n-th value: a running count and a gather, where the stock form needs NonZero."""
    flat = op.Constant(value_ints=[-1])
    target = op.Expand(self, op.Shape(mask))
    shape = op.Shape(target)
    places = op.Expand(mask, shape)
    ones = op.Cast(op.Reshape(places, flat), to=ir.DataType.INT32)
    # Places that are not set read the spare value in front, which also serves an empty source.
    values = op.Concat(op.Constant(value=ir.tensor([0], dtype=self.dtype)), op.Reshape(source, flat), axis=0)
    picked = op.Gather(values, op.Mul(op.CumSum(ones, op.Constant(value_int=0)), ones))
    return op.Where(places, op.Reshape(picked, shape), target)


@rewrite(_aten.masked_select.default)
def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    """As `x[mask]`, it comes under the edits in `selections`."""
    values, places = torch.broadcast_tensors(self, mask)
    return values[places]


@rewrite(_aten.diagonal.default)
def diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The stock form needs EyeLike, which TensorRT has for fixed sizes only."""
    matrices = self.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    count = torch.sym_min(*matrices.shape[-2:])
    return matrices.flatten(-2).index_select(-1, torch.arange(count) * (matrices.shape[-1] + 1))


@rewrite(_aten.isin.Tensor_Tensor)
def isin(elements: Tensor, test_elements: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Torch's decomposition chooses its method by the sizes, which would fix them."""
    found = (elements[..., None] == test_elements.reshape(-1)).any(-1)
    return ~found if invert else found


@rewrite(_aten.searchsorted.Tensor)
def searchsorted(
    sorted_sequence: Tensor,
    self: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    **_: object,
) -> Tensor:
    """It has no stock translation. This counts the smaller elements, which needs no `sorter`."""
    edges = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence[..., None, :]
    smaller = edges <= self[..., None] if right or side == "right" else edges < self[..., None]
    return smaller.sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _along(index: Tensor, dim: int, like: Tensor) -> Tensor:
    return index[(..., *[None] * (like.ndim - 1 - dim % like.ndim))].expand(like.shape)


def _affordable(*sizes: int) -> bool:
    return statically_known_true(math.prod(sizes) <= _MOST_PAIRS)
