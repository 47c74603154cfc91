"""Functions that make a tensor or a number from a length."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeline.export.operators.table import substitute


@substitute((math, "sqrt"))
def sqrt(original: Callable[..., Any], number: Any) -> Any:
    """`math.sqrt` would turn a length into a plain number. A power keeps it a value of the graph."""
    return number**0.5 if isinstance(number, torch.SymInt | torch.SymFloat) else original(number)


@substitute((torch, "eye"))
def eye(original: Callable[..., Any], *sizes: Any, **options: Any) -> Tensor:
    """It would fix a length."""
    if not any(isinstance(size, torch.SymInt) for size in sizes):
        return original(*sizes, **options)
    return (torch.arange(sizes[0])[:, None] == torch.arange(sizes[-1])).to(options.get("dtype") or torch.float32)
