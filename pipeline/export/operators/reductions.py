"""Reductions over all dimensions, of masks, and of fp16 and bf16 values, which PyTorch computes in fp32."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from pipeline.export.operators.edits import add_before, redirect, value_of
from pipeline.export.operators.table import graph_edit, rewrite

_aten = torch.ops.aten
_NARROW = (torch.float16, torch.bfloat16)
_PACKETS = (
    *(_aten.sum, _aten.prod, _aten.cumsum, _aten.amax, _aten.amin),
    *(_aten.var, _aten.std, _aten.linalg_vector_norm),
)
_REDUCTIONS = tuple(getattr(packet, overload) for packet in _PACKETS for overload in packet.overloads())


def _is_of_all_or_of_a_mask(self: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> bool:
    return not dim or self.dtype == torch.bool


@rewrite(_aten.max.default, when=lambda self: self.dtype == torch.bool)
@rewrite(_aten.amax.default, when=_is_of_all_or_of_a_mask)
def largest(self: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """The stock form needs its dimensions, and TensorRT reduces no mask."""
    numbers = self.int() if self.dtype == torch.bool else self
    return numbers.amax(list(dim or range(self.ndim)), keepdim).to(self.dtype) if self.ndim else self.clone()


@rewrite(_aten.min.default, when=lambda self: self.dtype == torch.bool)
@rewrite(_aten.amin.default, when=_is_of_all_or_of_a_mask)
def smallest(self: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """As for `largest`."""
    numbers = self.int() if self.dtype == torch.bool else self
    return numbers.amin(list(dim or range(self.ndim)), keepdim).to(self.dtype) if self.ndim else self.clone()


@rewrite(_aten.mean.dim, when=lambda self, dim, *_, **__: not dim and self.ndim)
def mean_of_all(self: Tensor, dim: None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """The stock form needs its dimensions."""
    return self.mean(list(range(self.ndim)), keepdim, dtype=dtype)


def _is_along_a_vector(self: Tensor, dim: int | None = None, keepdim: bool = False) -> bool:
    return dim is None or self.ndim < 2


@rewrite(_aten.argmax.default, when=_is_along_a_vector)
def place_of_largest(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """TensorRT needs two dimensions, and of all dimensions the stock form keeps only one."""
    return self.reshape(1, -1).argmax(1).reshape([1] * self.ndim if keepdim else [])


@rewrite(_aten.argmin.default, when=_is_along_a_vector)
def place_of_smallest(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """As for `place_of_largest`."""
    return self.reshape(1, -1).argmin(1).reshape([1] * self.ndim if keepdim else [])


def _is_a_vector_or_a_mask(self: Tensor, *_: object, **__: object) -> bool:
    return self.ndim == 1 or self.dtype == torch.bool


@rewrite(_aten.max.dim, when=_is_a_vector_or_a_mask)
def largest_with_place(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """As for `largest` and `place_of_largest`."""
    return self.amax(dim, keepdim), (self.int() if self.dtype == torch.bool else self).argmax(dim, keepdim)


@rewrite(_aten.min.dim, when=_is_a_vector_or_a_mask)
def smallest_with_place(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """As for `largest_with_place`."""
    return self.amin(dim, keepdim), (self.int() if self.dtype == torch.bool else self).argmin(dim, keepdim)


@rewrite(_aten.any.dims, _aten.all.dims, when=lambda self, dim=None, keepdim=False: dim is not None and not dim)
def truth_of_each(self: Tensor, *_: object, **__: object) -> Tensor:
    """For these two, an empty list of dimensions means none. The stock form takes it for all."""
    return self != 0


@graph_edit(*_REDUCTIONS)
def reduce_in_fp32(graph: fx.Graph) -> bool:
    """The exporter widens the operand of a sum and leaves its result in fp32, whatever the model's type is.

    It does not widen that of a norm, whose squares overflow in fp16 above 256 and vanish below 0.0002.
    """
    for node in list(graph.nodes):
        if node.target not in _REDUCTIONS or value_of(node).dtype not in _NARROW:
            continue
        operand, *others = node.args
        widened = add_before(node, _aten._to_copy.default, (operand,), {"dtype": torch.float32})
        keywords = {key: value for key, value in node.kwargs.items() if key != "dtype"}
        reduced = add_before(node, node.target, (widened, *others), keywords)
        redirect(node, add_before(node, _aten._to_copy.default, (reduced,), {"dtype": value_of(node).dtype}))
    return False
