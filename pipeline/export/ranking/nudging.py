"""The steps at which a model makes integers of floats, and a way to run it with each near tie tipped over.

An argmax may have a list for each pixel of a photo. So unlike `decisions.py`, this keeps only a few values of a step.
"""

from __future__ import annotations

import collections
import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.export import torch_private
from pipeline.export.ranking.decisions import place_of

#: By operator, whether it finds the greatest value.
_BEST = {"argmax": True, "max": True, "argmin": False, "min": False}
_ROUNDING = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn"})
#: As a value grows, the result of these only ever changes one way.
_MONOTONE = _ROUNDING | {"gt", "ge", "lt", "le", "_to_copy", "bucketize", "searchsorted"}
#: These give floats or several tensors, and yet jump.
_OTHER_STEPS = frozenset({"topk", "sort", "floor_divide", *(f"{name}_" for name in _ROUNDING)})
#: So many values of a step show how far rounding moves them.
_MOST_KEPT = 1 << 18

_running: contextvars.ContextVar[Nudging | None] = contextvars.ContextVar("nudging", default=None)


def note_unknown_step() -> None:
    """For a module that makes integers outside PyTorch, where no near tie can be tipped."""
    mode = _running.get()
    if mode is not None:
        mode.has_unknown_step = True


@dataclass(frozen=True)
class Sum:
    """One call that adds up integers or booleans."""

    terms: Tensor
    #: Adds up other terms of that shape in the same way.
    of: Callable[[Tensor], Tensor]


class Nudging(torch_private.DispatchMode):
    """Moves the floats that enter each step by their margin: the worst error that they could have as an output.

    An argmax has its winner moved down. All other steps have their values moved in one direction.

    Args:
        direction: 1 or -1. With 0, it only keeps some values of each step.
        precision: The engine's, as `compare.limits_for` takes it.
        rounded: A mode with direction 0 under which the model has run with an engine's rounding.

    Attributes:
        has_best, has_monotone: Whether it has moved an argmax, and any other step.
        has_unknown_step: Whether there was one that it cannot move, such as a sort or a test for equality.
        sums: Those of integers and booleans, in turn.
    """

    def __init__(self, direction: int, precision: str, rounded: Nudging | None = None) -> None:
        super().__init__()
        self.has_best = False
        self.has_monotone = False
        self.has_unknown_step = False
        self.sums: list[Sum] = []
        self._direction = direction
        self._precision = precision
        #: By place, some of the values of each call in turn.
        self._kept: dict[str, list[Array]] = collections.defaultdict(list)
        self._rounded = rounded._kept if rounded else {}
        self._calls: collections.Counter[str] = collections.Counter()

    def __enter__(self) -> Nudging:
        self._token = _running.set(self)
        super().__enter__()
        return self

    def __exit__(self, *raised: object) -> None:
        super().__exit__(*raised)
        _running.reset(self._token)

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "overloadpacket", func).__name__
        result = func(*args, **kwargs)
        self.has_unknown_step |= name == "cond"  # No mode sees into its branches.
        floats = [operand for operand in args if _has_floats(operand)]
        if name == "sum" and not floats:
            options = args[1:]
            self.sums.append(Sum(args[0].to("cpu", copy=True), lambda terms: func(terms, *options, **kwargs)))
        if not floats or name.endswith("_like") or name.startswith("new_"):
            return result
        gives_integers = isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex())
        if name in _BEST and (gives_integers or isinstance(result, tuple)):
            return self._other_best(func, result, _BEST[name], *args)
        if name in _ROUNDING or (name in _MONOTONE and gives_integers):
            moved = [self._moved(operand, position) for position, operand in enumerate(args)]
            return func(*moved, **kwargs)
        if gives_integers or name in _OTHER_STEPS or kwargs.get("rounding_mode"):
            self.has_unknown_step |= not all(map(_is_whole, floats))
        return result

    def _other_best(
        self, func: Callable[..., Any], result: Any, is_greatest: bool, values: Tensor, *options: Any
    ) -> object:
        """`options` are the dimension and `keepdim`, as far as they were given."""
        margin_of = self._margin("best", values)
        if margin_of is None:
            return result
        self.has_best = True
        dimension = options[0] if options else None
        lists = values.flatten() if dimension is None else values
        dimension = dimension or 0
        indices = result if isinstance(result, Tensor) else result[1]
        winners = indices.reshape(lists.narrow(dimension, 0, 1).shape)
        margins = margin_of(lists.gather(dimension, winners))
        other = func(lists.scatter_add(dimension, winners, -margins if is_greatest else margins), *options)
        # The greatest value is the same whichever entry is said to have it.
        return other.reshape(indices.shape) if isinstance(result, Tensor) else (result[0], other[1])

    def _moved(self, operand: object, position: int) -> object:
        """The two sides of a comparison move apart."""
        if not (isinstance(operand, Tensor) and _has_floats(operand)):
            return operand
        margin_of = self._margin(f"operand {position}", operand)
        if margin_of is None:
            return operand
        self.has_monotone = True
        return operand + (-self._direction if position else self._direction) * margin_of(operand)

    def _margin(self, kind: str, values: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Gives the margin of some of these values. `None` if they are to stay as they are."""
        place = place_of(kind)
        kept = (
            values.detach().flatten()[:: values.numel() // _MOST_KEPT + 1].to("cpu", torch.float32, copy=True).numpy()
        )
        if not self._direction:
            self._kept[place].append(kept)
            return None
        call = self._calls[place]
        self._calls[place] += 1
        if _is_whole(values):
            return None
        rounded = self._rounded.get(place, [])
        errors = compare.measure(rounded[call], kept) if call < len(rounded) else None
        share = compare.limits_for(self._precision, errors).worst
        typical = compare.typical_size(kept)
        return lambda some: share * (some.abs().nan_to_num(posinf=0) + typical)


def _has_floats(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.is_floating_point() and operand.numel() > 0


def _is_whole(values: Tensor) -> bool:
    """Masks, positions and values that were rounded before are the same in an engine."""
    first = values[(0,) * values.ndim]
    return bool(first == first.round()) and bool((values == values.round()).all())
