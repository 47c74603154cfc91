"""The table from an operator to its fix.

A fix is one function under one of the five decorators here, which are listed in the order in which they apply. Its
docstring is its reason. Its test is a case in `tests/export`, which builds it and compares it with PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pipeline.patches import Patch

Function = TypeVar("Function", bound=Callable[..., object])
Kind = Literal["substitute", "rewrite", "graph edit", "translation", "onnx pass"]


@dataclass
class Fix:
    kind: Kind
    operators: tuple[Any, ...]
    function: Callable[..., object]
    name: str
    reason: str
    #: Given the operator's arguments, whether the fix is needed. `None` is always.
    when: Callable[..., object] | None = None

    def applies(self, *args: object, **kwargs: object) -> bool:
        return self.when is None or bool(self.when(*args, **kwargs))


FIXES: list[Fix] = []


def fixes(kind: Kind) -> list[Fix]:
    return [fix for fix in FIXES if fix.kind == kind]


def substitute(*patches: Patch) -> Callable[[Function], Function]:
    """Stand in for Python functions while the model is traced. Each of `pipeline.patches` says why it must.

    This is the last resort, for a function that would fix a length or read a tensor's values. The fix takes the
    original function, and then that one's arguments.
    """
    return _entry("substitute", patches)


def rewrite(*operators: object, when: Callable[..., object] | None = None) -> Callable[[Function], Function]:
    """Write ATen operators with other PyTorch operations. This is the usual kind of fix.

    The fix and `when` take the operator's arguments. If the fix returns `NotImplemented`, the next one is tried, and
    then the stock form. A graph that holds an operator for which `when` is true is traced a second time.
    An operator of a library that may be missing is given by its name, as in "torchvision::roi_align".
    """
    return _entry("rewrite", operators, when)


def graph_edit(*operators: object) -> Callable[[Function], Function]:
    """Edit an FX graph that holds one of these operators, where a fix must see more than one node.

    The graph is decomposed, and has no in-place operation. The fix returns whether it must be decomposed again.
    """
    return _entry("graph edit", operators)


def translation(*operators: object) -> Callable[[Function], Function]:
    """Write ATen operators, or Python's on sizes, in ONNX. The fix takes and returns ONNX values.

    Torch's exporter reads its annotations, and knows those values as onnxscript's `TensorType`, not as `ir.Value`.
    """
    return _entry("translation", operators)


def onnx_pass(*operators: str) -> Callable[[Function], Function]:
    """Edit an ONNX model that holds one of these operators, or any model if none is given."""
    return _entry("onnx pass", operators)


def _entry(
    kind: Kind, operators: tuple[object, ...], when: Callable[..., object] | None = None
) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        FIXES.append(Fix(kind, operators, function, function.__name__, function.__doc__ or "", when))
        return function

    return enter
