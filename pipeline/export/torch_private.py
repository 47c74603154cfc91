"""The private parts of torch 2.13's tracer. Each buys correctness or speed, and says which."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
import torch.fx.experimental._config as shapes_config
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _check_valid_to_preserve, _is_cia_op
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses import fake_tensor
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    _has_uninterpretable_sympy_function,
    free_unbacked_symbols,
    has_free_unbacked_symbols,
)
from torch.fx.proxy import TracerBase
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from pipeline import patches
from pipeline.export.frames import is_framework

#: Correctness: only torch's own printer knows what each of its functions of sizes means in Python.
SizePrinter = PythonPrinter

#: For annotations: all the overloads of an ATen operator.
Overloads = torch._ops.OpOverloadPacket


class DispatchMode(TorchDispatchMode):
    """Correctness: it sees each kernel's operands. Unlike a function mode, it does not change which kernels run."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """`torch.cond` compiles its branches."""
        return True


def assume(*facts: bool) -> None:
    """Correctness: the tracer can take no branch on a size that it read from a tensor, until it is told its range."""
    for fact in facts:
        torch._check(fact)


def assume_at_most(environment: ShapeEnv, limits: Mapping[sympy.Basic, int]) -> None:
    """Correctness: as `assume`, for the tracer's symbols. The side of a branch for no rows may work only on none."""
    for symbol, most in limits.items():
        environment.guard_or_defer_runtime_assert(symbol <= most if most else sympy.Eq(symbol, 0), "a branch's side")


def shape_environment(program: ExportedProgram) -> ShapeEnv:
    """Correctness: only there is all that the tracer has assumed."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    environment = next(value.fake_mode.shape_env for value in values if isinstance(value, fake_tensor.FakeTensor))
    assert environment is not None
    return environment


def assertions_of(program: ExportedProgram) -> list[sympy.Basic]:
    """Correctness: what the tracer could not show, and took to hold. The graph mixes these with evident ranges."""
    assertions = shape_environment(program).deferred_runtime_asserts.values()
    return [assertion.expr for assertion in itertools.chain(*assertions)]


def assertions_left_out(program: ExportedProgram) -> list[sympy.Basic]:
    """Correctness: the tracer writes no node for an assertion that turns a float into an integer, or the reverse."""
    return list(filter(_has_uninterpretable_sympy_function, assertions_of(program)))


def sizes_from_values(value: object) -> list[sympy.Basic]:
    """Correctness: the symbols that a traced value got for such sizes. Its shape lacks those that were since fixed."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return sorted(free_unbacked_symbols(value.node._expr), key=str)
    parts = value.shape if isinstance(value, torch.Tensor) else value if isinstance(value, list | tuple) else ()
    return [symbol for part in parts for symbol in sizes_from_values(part)]


def version_of(tensor: torch.Tensor) -> int:
    """Correctness: it grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def guards_at_every_size() -> Iterator[None]:
    """Correctness: the tracer would take every size to be 2 or more, and set no guard for a branch on 1."""
    with (
        shapes_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        patches.applied(patches.FLOOR_DIVISION_GUARD, lambda _: lambda environment, expression: expression),
        patches.applied(patches.LEAST_OF_A_NEW_SIZE, lambda _: FakeImplCtx.new_dynamic_size),
        patches.applied(patches.SLICE_BOUND, lambda stock: functools.partial(_slice_index, stock)),
    ):
        yield


def _slice_index(stock: Callable[[int, int], int | None], size: int, index: int) -> int | None:
    if (known := stock(size, index)) is not None or has_free_unbacked_symbols([size, index]):
        return known
    is_negative = torch.sym_min(torch.sym_max(-index, 0), 1)
    return torch.sym_min(torch.sym_max(index + is_negative * size, 0), size)


def every_line_of_the_model() -> contextlib.AbstractContextManager[None]:
    """Within the block, a node's stack trace has every line of the model's own code."""

    def kept(_: TracerBase, frames: traceback.StackSummary) -> traceback.StackSummary:
        inside = itertools.dropwhile(lambda frame: frame.name != "forward", frames)
        return traceback.StackSummary.from_list([frame for frame in inside if not is_framework(frame.filename)])

    return patches.applied(patches.TRACEBACK_FRAMES, lambda _: kept)


@contextlib.contextmanager
def symbolic_mode(program: ExportedProgram) -> Iterator[None]:
    """Correctness: operators run on the program's fake tensors, by the Python kernels, which fix no size."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    mode = next(value.fake_mode for value in values if isinstance(value, torch.Tensor))  # type: ignore[attr-defined]
    with mode, enable_python_dispatcher():
        yield


def is_fake(tensor: torch.Tensor) -> bool:
    """Correctness: whether a tensor is the tracer's, and so has no values."""
    return fake_tensor.is_fake(tensor)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Correctness: in the middle of a trace, operators compute real values and leave no node."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def only_for_shapes(traced: Iterable[torch.Tensor]) -> Iterator[None]:
    """Correctness: in the middle of a trace, operators on its tensors give shapes, and leave no node and no guard."""
    environment = next(iter(traced)).fake_mode.shape_env  # type: ignore[attr-defined]
    with disable_proxy_modes_tracing(), environment.suppress_guards(), environment.ignore_fresh_unbacked_symbols():
        yield


def writes_in_place(operator: object) -> bool:
    """Speed: a graph with no such operator need not be traced a second time to be made functional."""
    return isinstance(operator, torch._ops.OpOverload) and operator._schema.is_mutable


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Correctness: only an operator's schema has the names and the defaults of its arguments."""
    schema = node.target._schema  # type: ignore[union-attr]
    named = {argument.name: argument.default_value for argument in schema.arguments}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def as_part_of(node: fx.Node) -> contextlib.AbstractContextManager[object]:
    """Correctness: nodes that are traced within the block have this one's line and submodule."""
    return fx.traceback.set_current_meta(node)


def needs_decomposing(operator: object) -> bool:
    """Whether an operator writes in place, or is one that torch always decomposes. Part of `decomposing_with`."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    return writes_in_place(operator) or (_is_cia_op(operator) and not _check_valid_to_preserve(operator))
