"""Running a module in tf32, fp16 or bf16, the same way for tracing and for measuring PyTorch's own error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pipeline.backends import arrays
from pipeline.contract.tensors import DTYPE_OF_PRECISION
from pipeline.export.capture import replay
from pipeline.export.recording import Tensors
from pipeline.wiring.structure import Template

_WEIGHTED = frozenset(
    {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
)
_PRODUCTS = _WEIGHTED | {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "bilinear", "prelu"}
_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_EMULATED = _PRODUCTS | {"scaled_dot_product_attention"}
_NORMS = frozenset({"layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm", "grid_sample"})


def dtype_of(precision: str) -> torch.dtype:
    return getattr(torch, DTYPE_OF_PRECISION[precision])


def narrow(tensor: torch.Tensor, precision: str) -> torch.Tensor:
    return tensor.to(dtype_of(precision)) if tensor.is_floating_point() else tensor


def stored(tensors: Tensors) -> dict[str, arrays.Array]:
    """Tensors as references are kept: in NumPy, with floats in fp32."""
    return {name: arrays.to_numpy(narrow(tensor, "fp32")) for name, tensor in tensors.items()}


def parameter_dtypes(module: nn.Module, precision: str) -> dict[nn.Parameter, torch.dtype]:
    """The parameters that a precision changes. Buffers stay in fp32: rounding would ruin rotary frequencies."""
    # transformers lists the layers of a model that overflow in fp16.
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if precision == "fp16" else [])]
    kept = {name for child in module.modules() for each in lists for name in getattr(child, each, None) or ()}
    return {
        parameter: dtype_of(precision)
        for name, parameter in module.named_parameters()
        if parameter.is_floating_point() and not any(f".{each}." in f".{name}." for each in kept)
    }


@contextlib.contextmanager
def narrowed(module: nn.Module, precision: str) -> Iterator[None]:
    """Give the module's parameters that precision for a while."""
    changes = parameter_dtypes(module, precision) if dtype_of(precision) != torch.float32 else {}
    originals = {parameter: parameter.data for parameter in changes}
    try:
        for parameter, dtype in changes.items():
            parameter.data = parameter.data.to(dtype)
        yield
    finally:
        for parameter, data in originals.items():
            parameter.data = data


def replay_narrow(module: nn.Module, precision: str, arguments: Template, inputs: Tensors) -> dict[str, torch.Tensor]:
    """Call a `narrowed` module as its engine is called: floats go in and come out in that precision."""
    emulate = not torch.compiler.is_exporting()
    mode: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if dtype_of(precision) != torch.float32:
        mode = _Mixing(dtype_of(precision), emulate)
    elif precision == "tf32" and emulate:
        mode = _Tf32()
    with mode:
        outputs = replay(module, arguments, {name: narrow(tensor, precision) for name, tensor in inputs.items()})
    return {name: narrow(tensor, precision) for name, tensor in outputs.items()}


def overflows(module: nn.Module, arguments: Template, inputs: Tensors) -> bool:
    """Whether some step of a module that is `narrowed` to fp16 passes the largest number of that type."""
    with _Overflow() as watch:
        replay_narrow(module, "fp16", arguments, inputs)
    return watch.seen


class _Overflow(TorchFunctionMode):
    """Notes a result that is infinite though its operands are not. Masks add up to minus infinity without harm."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def is_infinite(value: Any) -> bool:
            return bool(value.isposinf().any()) if _is_float(value) else isinstance(value, float) and value == torch.inf

        given = any(map(is_infinite, pytree.tree_leaves((args, kwargs))))
        result = func(*args, **kwargs or {})
        self.seen |= not given and _is_float(result) and result.dtype == torch.float16 and is_infinite(result)
        return result


class _Mixing(TorchFunctionMode):
    """Lets fp32 buffers and constants meet narrow weights, where PyTorch would refuse the mix.

    With `emulate`, products are summed in fp32 and then rounded. A GPU does the same, and it spares a CPU its slow
    fp16 kernels.
    """

    def __init__(self, dtype: torch.dtype, emulate: bool) -> None:
        super().__init__()
        self.dtype, self.emulate = dtype, emulate

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = getattr(func, "__name__", ""), (args, kwargs or {})
        if name not in _PRODUCTS and name not in _ATTENTION and name not in _NORMS:
            return func(*args, **operands[1])
        dtypes = [leaf.dtype for leaf in pytree.tree_leaves(operands) if _is_float(leaf)]
        if len(set(dtypes)) > 1 and name not in _NORMS:
            target = dtypes[1] if name in _WEIGHTED else self.dtype
            operands, dtypes = _cast(operands, target), [target]
        if len(set(dtypes)) > 1 or (dtypes and self.emulate and name in _EMULATED):
            args, kwargs = _cast(operands, torch.float32)
            return _cast(func(*args, **kwargs), dtypes[0])
        return func(*operands[0], **operands[1])


class _Tf32(TorchFunctionMode):
    """Rounds the matrices that enter a product to 10 bits, as tensor cores do. The sums stay in fp32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _PRODUCTS or name in _ATTENTION:
            # A mask is added, not multiplied.
            count = 3 if name == "scaled_dot_product_attention" else len(args)
            args = (*pytree.tree_map(_round_to_tf32, args[:count]), *args[count:])
            kwargs = {key: value if "mask" in key else _round_to_tf32(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _round_to_tf32(value: Any) -> Any:
    if not (_is_float(value) and value.dtype == torch.float32 and value.ndim > 1):
        return value
    rounded = ((value.detach().view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
    return torch.where(rounded.isfinite() & value.isfinite(), rounded, value)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map(lambda leaf: leaf.to(dtype) if _is_float(leaf) else leaf, tree)
