"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from torch.nn.modules import transformer

from pipeline.export.operators.table import substitute, translation

_aten = torch.ops.aten


@translation(_aten.scaled_dot_product_attention.default)
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch gives zeros for a row that may attend to nothing. onnxscript 0.7 gives a mean or NaN, at rank 4 only."""
    rank, dtype = len(key.shape), query.dtype
    if enable_gqa and query.shape[-3] != key.shape[-3]:
        heads = op.Constant(value_ints=[head * key.shape[-3] // query.shape[-3] for head in range(query.shape[-3])])
        key, value = op.Gather(key, heads, axis=-3), op.Gather(value, heads, axis=-3)
    # Scaling both sides keeps the product within the range of fp16.
    if scale is not None or isinstance(query.shape[-1], int):
        root = _scalar(math.sqrt(query.shape[-1] ** -0.5 if scale is None else scale), dtype)
    else:
        width = op.Cast(op.Shape(query, start=-1), to=ir.DataType.FLOAT)
        root = op.Cast(op.Pow(width, _scalar(-0.25, ir.DataType.FLOAT)), to=dtype)
    transposed = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.MatMul(op.Mul(query, root), op.Mul(transposed, root))
    zero, last, attends = _scalar(0, dtype), op.Constant(value_ints=[-1]), None
    if is_causal:
        rows, columns = (_positions(each, -2) for each in (query, key))
        scores = op.Add(scores, op.Where(op.LessOrEqual(columns, op.Unsqueeze(rows, last)), zero, _hidden(dtype)))
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        scores = op.Add(scores, op.Where(attn_mask, zero, _hidden(dtype)))
        attends = op.Cast(op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.INT32), last), to=ir.DataType.BOOL)
    elif attn_mask is not None:
        # The type's minimum is raised to `_hidden`. Values above a third of it stay, and so do their order and -inf.
        bias = op.Cast(attn_mask, to=dtype)
        raised = op.Add(op.Mul(bias, _scalar(0.25, dtype)), _scalar(float(dtype.min) / 4, dtype))
        scores = op.Add(scores, op.Max(bias, raised))
        highest = op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.FLOAT), last)
        attends = op.Greater(highest, _scalar(-math.inf, ir.DataType.FLOAT))
    result = op.MatMul(op.Softmax(scores, axis=-1), value)
    return result if attends is None else op.Where(attends, result, zero)


@substitute((transformer, "_detect_is_causal_mask"))
def detect_causal_mask(
    original: Callable[..., Any], mask: Any, is_causal: bool | None = None, size: int | None = None
) -> bool:
    """nn.Transformer inspects its mask to choose a faster kernel. Without the hint, it applies the mask itself."""
    return is_causal is True


def _scalar(value: float, dtype: ir.DataType) -> Any:
    return op.Constant(value=ir.tensor(value, dtype=dtype))


def _hidden(dtype: ir.DataType) -> Any:
    """What a mask adds to a score. A fused kernel may multiply by log2(e), which takes the type's minimum to -inf."""
    return _scalar(float(dtype.min) / 2, dtype)


def _positions(tensor: Any, axis: int) -> Any:
    size = op.Gather(op.Shape(tensor), op.Constant(value_int=axis))
    return op.Range(op.Constant(value_int=0), size, op.Constant(value_int=1))
