"""Modes that change how PyTorch rounds: to follow an engine, or to show how far rounding moves a result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline import torch_private
from pipeline.export.reference import jittered

Tree = TypeVar("Tree")

_WEIGHTED = frozenset(
    {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
)
_PRODUCTS = _WEIGHTED | {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "bilinear", "prelu"}
_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_EMULATED = _PRODUCTS | {"scaled_dot_product_attention"}
_NORMS = frozenset({"layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm"})
#: These read an image at computed places. A CPU's kernels lack a narrow type, or compute the places in it too.
_SAMPLERS = frozenset(
    {"grid_sample", "grid_sampler", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"}
)
#: These guard a division or a root with an epsilon that is zero in fp16, so they compute in fp32.
_DISTANCES = frozenset({"cosine_similarity", "normalize", "pairwise_distance", "cdist", "pdist", "dist"})


def name_of(func: Any) -> str:
    """Of a function that a mode is given. A tensor's attribute goes by its own name."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


class JitteredLookups(TorchFunctionMode):
    """Changes the last bits of each embedding. For a model that takes tokens, those are its float inputs."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        return jittered(result) if name_of(func) == "embedding" else result


class ExactSums(TorchFunctionMode):
    """Sums in float64 where activations multiply each other, as in attention.

    Over a long axis, fp32 drops the small terms beside a large one. That error is the same for jittered inputs.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        leaves = torch_private.tree_leaves(operands := (args, kwargs or {}))
        if getattr(func, "__name__", "") not in _EMULATED or any(isinstance(leaf, nn.Parameter) for leaf in leaves):
            return func(*args, **operands[1])
        args, kwargs = cast_floats(operands, torch.float64)
        dtype = next((leaf.dtype for leaf in leaves if is_float(leaf)), torch.float32)
        return cast_floats(func(*args, **kwargs), dtype)


class Mixing(TorchFunctionMode):
    """Lets fp32 buffers and constants meet narrow weights, where PyTorch would refuse the mix.

    With `emulate`, products are summed in fp32 and then rounded. A GPU does the same, and it spares a CPU its slow
    fp16 kernels.
    """

    def __init__(self, dtype: torch.dtype, emulate: bool) -> None:
        super().__init__()
        self.dtype = dtype
        self.emulate = emulate

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        operands = (args, kwargs or {})
        if name in _DISTANCES or name == "nms":
            return self._in_fp32(func, operands)
        if name in _SAMPLERS:
            return self._sampled(func, operands)
        if name not in _PRODUCTS and name not in _ATTENTION and name not in _NORMS:
            return func(*args, **operands[1])
        dtypes = [leaf.dtype for leaf in torch_private.tree_leaves(operands) if is_float(leaf)]
        if len(set(dtypes)) > 1 and name not in _NORMS:
            target = dtypes[1] if name in _WEIGHTED else self.dtype
            operands = cast_floats(operands, target)
            dtypes = [target]
        if len(set(dtypes)) > 1 or (dtypes and self.emulate and name in _EMULATED):
            args, kwargs = cast_floats(operands, torch.float32)
            return cast_floats(func(*args, **kwargs), dtypes[0])
        return func(*operands[0], **operands[1])

    def _sampled(self, func: Callable[..., object], operands: tuple[Sequence[object], Mapping[str, object]]) -> object:
        """The result has the image's type. In a graph, all but `grid_sample` have a rewrite that widens the places."""
        dtypes = [leaf.dtype for leaf in torch_private.tree_leaves(operands) if is_float(leaf)]
        if len(set(dtypes)) == 1 and not self.emulate and not name_of(func).startswith("grid"):
            return func(*operands[0], **operands[1])
        args, kwargs = cast_floats(operands, torch.float32)
        return cast_floats(func(*args, **kwargs), dtypes[0])

    def _in_fp32(self, func: Callable[..., object], operands: tuple[Sequence[object], Mapping[str, object]]) -> object:
        dtypes = {leaf.dtype for leaf in torch_private.tree_leaves(operands) if is_float(leaf)}
        if self.dtype not in dtypes or operands[1].get("out") is not None:
            return func(*operands[0], **operands[1])
        args, kwargs = cast_floats(operands, torch.float32)
        return cast_floats(func(*args, **kwargs), functools.reduce(torch.promote_types, dtypes))


class Tf32(TorchFunctionMode):
    """Rounds the matrices that enter a product to 10 bits, as tensor cores do. The sums stay in fp32."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _PRODUCTS or name in _ATTENTION:
            # A mask is added, not multiplied.
            count = 3 if name == "scaled_dot_product_attention" else len(args)
            args = (*torch_private.tree_map(_round_to_tf32, args[:count]), *args[count:])
            kwargs = {key: value if "mask" in key else _round_to_tf32(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _round_to_tf32(value: object) -> object:
    if not (is_float(value) and value.dtype == torch.float32 and value.ndim > 1):
        return value
    rounded = ((value.detach().view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
    return torch.where(rounded.isfinite() & value.isfinite(), rounded, value)


def is_float(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def cast_floats(tree: Tree, dtype: torch.dtype) -> Tree:
    return torch_private.tree_map(lambda leaf: leaf.to(dtype) if is_float(leaf) else leaf, tree)
