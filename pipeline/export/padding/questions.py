"""The ways in which Python code asks how many rows there are, and which the tracer cannot follow by itself."""

from __future__ import annotations

import contextlib
import logging
import operator
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from pipeline.errors import EnginesmithError
from pipeline.export import torch_private
from pipeline.export.frames import current_line, is_framework

logger = logging.getLogger(__name__)

T = TypeVar("T")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class _Question:
    """A tensor of one element that follows from how many places a mask has set."""

    tensor: Tensor
    mask: Tensor
    #: How often the two had been written to.
    versions: tuple[int, int]
    #: The tensor's value for a number of places.
    answer: Callable[[int], int]


class CountingMasks(TorchFunctionMode):
    """Within the block, `if mask.any()` and `if mask.sum() > 0` ask for the length of `mask.nonzero()`.

    Args:
        lines: Where they do. Without them, everywhere.

    Attributes:
        asked: The lines on which they did.
    """

    def __init__(self, lines: Collection[str] | None = None) -> None:
        super().__init__()
        self.asked: set[str] = set()
        self._lines = lines
        self._questions: dict[int, _Question] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
        question = self._question_of(args[0]) if args else None
        if question and name in ("bool", "item") and (self._lines is None or current_line() in self._lines):
            self.asked.add(current_line())
            # The copy keeps this selection apart from those that the model makes with the mask.
            answer = question.answer(question.mask.clone().nonzero().shape[0])
            return bool(answer) if name == "bool" else answer
        result = func(*args, **kwargs or {})
        if kwargs or not isinstance(result, Tensor):
            return result
        if name in ("any", "sum", "count_nonzero") and len(args) == 1 and args[0].dtype == torch.bool and args[0].ndim:
            self._note(result, args[0], lambda count: count > 0 if name == "any" else count)
        elif question and name in _COMPARISONS and type(args[1]) is int and args[0].dtype != torch.bool:
            self._note(result, question.mask, lambda count: getattr(operator, name)(question.answer(count), args[1]))
        return result

    def _note(self, tensor: Tensor, mask: Tensor, answer: Callable[[int], int]) -> None:
        self._questions[id(tensor)] = _Question(tensor, mask, _versions(tensor, mask), answer)

    def _question_of(self, value: object) -> _Question | None:
        question = self._questions.get(id(value))
        return question if question and question.versions == _versions(question.tensor, question.mask) else None


def _versions(tensor: Tensor, mask: Tensor) -> tuple[int, int]:
    return torch_private.version_of(tensor), torch_private.version_of(mask)


def with_counted_masks(export: Callable[[], T]) -> T:
    """Trace again under `CountingMasks`, if the code branches on a tensor's values."""
    try:
        return export()
    except GuardOnDataDependentSymNode as refusal:
        try:
            with CountingMasks():
                return export()
        except (GuardOnDataDependentSymNode, EnginesmithError):
            raise
        except Exception as error:
            # As in `if x.isnan().any(): raise`, whose side for many rows is not the usual one.
            logger.debug("With its masks counted, the trace fails too.", exc_info=error)
            raise refusal from None


def with_dynamic_len(export: Callable[[], T]) -> T:
    """Trace again for each module that calls `len` on selected rows. Python makes its own give a plain number."""
    with contextlib.ExitStack() as stack:
        while True:
            try:
                return export()
            except GuardOnDataDependentSymNode as error:
                scope = _scope_calling_len(error)
                if scope is None or "len" in scope:
                    raise
                scope["len"] = _len
                stack.callback(scope.pop, "len")


def _scope_calling_len(error: BaseException) -> dict[str, object] | None:
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not is_framework(file):
            line = traceback.FrameSummary(file, number, "").line or ""
            return frame.f_globals if re.search(r"(?<![\w.])len\(", line) else None
    return None


def _len(value: Sized) -> int:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)
