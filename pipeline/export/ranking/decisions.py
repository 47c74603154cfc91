"""The steps at which a model chooses by comparing floats, and a way to run it with other choices there."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline.backends.arrays import Array
from pipeline.export import torch_private

Kind = Literal["top", "sort", "best", "threshold", "suppression"]
#: The kinds that give their choices in an order.
ORDERING = ("top", "sort", "suppression")

_OPERATORS = {"top": "topk", "sort": "sort", "best": "argmax", "threshold": "comparison", "suppression": "nms"}
_SELECTING = frozenset({"topk", "sort", "argsort", "nms", "batched_nms", "nonzero", "argwhere", "masked_select"})
_COMPARISONS = frozenset({"aten.gt", "aten.ge", "aten.lt", "aten.le"})
_BEST = {"aten.max.dim": True, "aten.argmax.default": True, "aten.min.dim": False, "aten.argmin.default": False}
_SORTS = frozenset({"aten.sort.default", "aten.sort.stable", "aten.argsort.default", "aten.argsort.stable"})
_PRODUCTS = frozenset({"aten.convolution.default", "aten.addmm.default", "aten.mm.default"})
#: The most bytes of results that are kept for the next run.
_KEPT_BYTES = 1 << 30
#: The folders of the code that lies between a model's call and this mode. It differs from run to run.
_MACHINERY = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}")


@dataclass(frozen=True)
class Decision:
    """One call that chooses."""

    kind: Kind
    #: The kind, and the line of code that makes it.
    place: str
    #: `[lists, entries]`, where higher is better. For a threshold, how far each value lies above it.
    keys: Array
    #: What the keys' rounding is relative to.
    sizes: Array
    #: PyTorch's choice: `[lists, chosen]` indices, or for a threshold, booleans like the keys.
    chosen: Array
    #: Whether no value is negative, as with probabilities. A small one then errs less than a large one.
    is_unsigned: bool
    #: What PyTorch promises of the order: none with `topk(sorted=False)`, and even that of equal keys if stable.
    order: Literal["none", "sorted", "stable"] = "sorted"
    #: For a suppression: its boxes, and the overlap above which one suppresses another.
    boxes: Array | None = None
    overlap: float = 0.0

    @property
    def description(self) -> str:
        """Such as `the topk at model.py:12`."""
        file, line, _ = self.place.partition(" at ")[2].rsplit(":", 2)
        return f"the {_OPERATORS[self.kind]} at {Path(file).name}:{line}"

    @functools.cached_property
    def best_first(self) -> Array:
        """The entries of each list. Among equal keys, those that PyTorch chose come first."""
        is_left_out = np.ones(self.keys.shape, bool)
        np.put_along_axis(is_left_out, self.chosen, False, axis=1)
        return np.lexsort((is_left_out, -self.keys))


Choose = Callable[[Decision], Array]
#: A decision, and what its operator gives for another choice.
_Read = tuple[Decision, Callable[[Tensor], object]]


def as_pytorch(decision: Decision) -> Array:
    """The choice that changes nothing."""
    return decision.chosen


class Watch(TorchFunctionMode):
    """Notes whether a model ranks or selects at all, during a run that is made anyway."""

    def __init__(self) -> None:
        super().__init__()
        self.has_ranking = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            self.has_ranking |= any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)
        self.has_ranking |= name in _SELECTING or (name == "where" and len(args) == 1 and not kwargs)
        return func(*args, **kwargs or {})


class Deciding(torch_private.DispatchMode):
    """Has `choose` make each decision.

    Args:
        choose: Gives a choice in the form of `Decision.chosen`.
        products: For runs of one model on one input. The first fills it with the results of its convolutions and
            matrix products, and each later one takes those until it decides otherwise. That spares it the backbone.
    """

    def __init__(self, choose: Choose, products: list[Tensor] | None = None) -> None:
        super().__init__()
        self.decisions: list[Decision] = []
        self.choices: list[Array] = []
        self._choose = choose
        self._products = products
        self._room = _KEPT_BYTES if products == [] else 0
        self._next_product = 0

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        name = str(func)
        kwargs = kwargs or {}
        if name in _PRODUCTS and self._products is not None:
            return self._product(self._products, functools.partial(func, *args, **kwargs))
        result = func(*args, **kwargs)
        read = _read(name, result, args, kwargs)
        if read is None:
            return result
        decision, result_for = read
        self.decisions.append(decision)
        chosen = self._choose(decision)
        self.choices.append(chosen)
        if np.array_equal(chosen, decision.chosen):
            return result
        self._products = None
        return result_for(torch.from_numpy(chosen.copy()).to(args[0].device))

    def _product(self, products: list[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        index = self._next_product
        self._next_product += 1
        # Copies, since the model may change a result in place.
        if index < len(products):
            return products[index].clone()
        result = compute()
        self._room -= result.nbytes
        if self._room > 0:
            products.append(result.clone())
        return result


def _read(name: str, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Read | None:
    values = args[0] if args else None
    if not (isinstance(values, Tensor) and values.is_floating_point() and values.ndim and values.numel()):
        return None
    if name == "aten.topk.default":
        return _top(result, *args, **kwargs)
    if name in _SORTS:
        return _sort(result, *args, **kwargs)
    if name in _BEST:
        return _best(result, _BEST[name], *args, **kwargs)
    if name.rpartition(".")[0] in _COMPARISONS and name.endswith((".Scalar", ".Tensor")):
        return _threshold(result, *args)
    if name == "torchvision.nms.default":
        return _suppression(result, *args)
    return None


def _top(result: Any, values: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> _Read | None:
    return _along("top", result, values, dim, largest, "sorted" if sorted else "none") if k else None


def _sort(result: Any, values: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> _Read:
    return _along("sort", result, values, dim, descending, "stable" if stable else "sorted")


def _best(result: Any, largest: bool, values: Tensor, dim: int | None = None, keepdim: bool = False) -> _Read:
    return _along("best", result, values.flatten() if dim is None else values, dim or 0, largest, "sorted")


def _along(
    kind: Kind, result: Any, values: Tensor, dim: int, largest: bool, order: Literal["none", "sorted", "stable"]
) -> _Read:
    """`result` holds indices along a dimension, with or without the values there."""
    indices = result if isinstance(result, Tensor) else result[1]
    lists = values.movedim(dim, -1)
    leading = lists.shape[:-1]
    keys = _array(lists).reshape(math.prod(leading), -1)
    chosen = (indices if kind == "best" else indices.movedim(dim, -1)).reshape(len(keys), -1).cpu().numpy().copy()

    def result_for(other: Tensor) -> object:
        other = other.reshape(*leading, -1).movedim(-1, dim)
        other_indices = other.reshape(indices.shape).contiguous()
        if isinstance(result, Tensor):
            return other_indices
        # The greatest value is the same whichever entry is said to have it.
        return result[0] if kind == "best" else values.gather(dim, other), other_indices

    signed_keys = keys if largest else -keys
    return Decision(kind, place_of(kind), signed_keys, np.abs(keys), chosen, _is_unsigned(keys), order), result_for


def _threshold(result: Tensor, values: Tensor, other: Tensor | float) -> _Read:
    left, right = np.broadcast_arrays(_array(values), _array(torch.as_tensor(other)))
    with np.errstate(invalid="ignore", over="ignore"):
        keys = (left - right).reshape(1, -1)
    sizes = np.maximum(np.abs(left), np.abs(right)).reshape(1, -1)
    chosen = result.cpu().numpy().reshape(1, -1).copy()
    decision = Decision("threshold", place_of("threshold"), keys, sizes, chosen, _is_unsigned(left))
    return decision, lambda choice: choice.reshape(result.shape)


def _suppression(result: Tensor, boxes: Tensor, scores: Tensor, overlap: float) -> _Read:
    keys = _array(scores)[None]
    chosen = result.cpu().numpy()[None].copy()
    place = place_of("suppression")
    decision = Decision(
        "suppression", place, keys, np.abs(keys), chosen, _is_unsigned(keys), boxes=_array(boxes), overlap=overlap
    )
    return decision, lambda choice: choice[0]


def _array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _is_unsigned(values: Array) -> bool:
    return not (values[np.isfinite(values)] < 0).any()


def place_of(kind: str) -> str:
    """The kind of the running operator, and the line of the model's code that called it."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if not (code.co_filename.startswith(_MACHINERY) or code.co_name.startswith("__torch_")):
            return f"{kind} at {code.co_filename}:{frame.f_lineno}:{frame.f_lasti}"
        frame = frame.f_back
    return f"{kind} at ?:0:0"
