"""Tracing `int(size)`. Python makes it return a plain number, so the name itself is replaced where it is so used."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from pipeline.export.frames import is_framework

_SIZES = (torch.SymInt, torch.SymFloat)


class _AsInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.sym_int(*args) if args and isinstance(args[0], _SIZES) else int(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, int)


class _Int(int, metaclass=_AsInt):
    """`int`, except that a size stays one."""


def with_dynamic_int(export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Trace, and again for as long as a trace shows further modules that call `int` on a size."""
    found: list[str] = []

    def watched(original: Callable[[Any], int]) -> Callable[[Any], int]:
        def convert(size: Any) -> int:
            caller = inspect.stack(0)[1]
            if not is_framework(caller.filename) and "int" not in (scope := caller.frame.f_globals):
                scope["int"] = _Int
                stack.callback(scope.pop, "int")
                found.append(caller.filename)
            return original(size)

        return convert

    with contextlib.ExitStack() as stack:
        for kind in _SIZES:
            stack.enter_context(mock.patch.object(kind, "__int__", watched(kind.__int__)))
        program = export()
        while found:
            found.clear()
            program = export()
        return program
