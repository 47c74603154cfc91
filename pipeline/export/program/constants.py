"""Computing for real, during a trace, whatever does not depend on the model's inputs.

A sampler branches on its timesteps, and reads them as Python numbers. The tracer alone would refuse that.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline import patches
from pipeline.export import torch_private
from pipeline.export.arithmetic import name_of
from pipeline.export.program.refusal import Untraceable
from pipeline.torch_private import tree_leaves, tree_map_only

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WRITING = frozenset({"__setitem__", "__iand__", "__ior__", "__ixor__", "__ifloordiv__", "__imod__", "__ipow__"})
_NOT_WRITING = frozenset({"requires_grad_", "detach_"})


@dataclass(frozen=True)
class _View:
    """A view of a constant, and the call that gave it as the result at `position`."""

    tensor: Tensor
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    position: int


class RealConstants(TorchFunctionMode):
    """Runs a function outside the trace if none of its arguments is traced, unless it is `always_traced`."""

    def __init__(self, always_traced: object) -> None:
        super().__init__()
        self._always_traced = always_traced
        #: The tensor that first had each storage that this call of the model made. Any other outlives the call.
        self._made: dict[torch.UntypedStorage, Tensor] = {}
        #: For a storage into which traced values were written, the traced tensor that has taken its place.
        self._overwritten: dict[torch.UntypedStorage, Tensor] = {}
        self._views: dict[int, _View] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """As the mode itself, but this also sees `torch.from_numpy`."""
        from_numpy = functools.partial(self._computed, torch.from_numpy)
        with self, patches.applied(patches.FROM_NUMPY, lambda _: lambda array: from_numpy((array,), {})):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = _written_by(func, args, kwargs)
        if target is not None and self._is_constant(target) and target.untyped_storage() not in self._made:
            raise Untraceable(
                "changes one of the model's tensors in place, and so keeps state between calls.",
                "Declare that state under `state`, or compute into a new tensor.",
            )
        if func is not self._always_traced and all(map(self._is_constant, _leaves((args, kwargs)))):
            return self._computed(func, args, kwargs)
        if name_of(func) in ("numpy", "__array__"):
            raise Untraceable("hands a tensor to NumPy, which cannot be traced.", "Write that part in torch.")
        if target is not None and self._is_constant(target):
            storage = target.untyped_storage()
            self._overwritten[storage] = self.traced(self._made[storage]).clone()
        args, kwargs = tree_map_only(Tensor, self.traced, (args, kwargs))
        return func(*args, **kwargs)

    def traced(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor in the trace."""
        if torch_private.is_fake(tensor):
            return tensor
        storage = tensor.untyped_storage()
        if storage in self._overwritten:
            view = self._views.get(id(tensor))
            if view is None:
                return self._overwritten[storage]
            args, kwargs = tree_map_only(Tensor, self.traced, (view.args, view.kwargs))
            return tree_leaves(view.function(*args, **kwargs))[view.position]
        with torch_private.outside_the_trace():
            # A later write must not reach back into the graph. Weights are never written, and may be large.
            held = tensor.detach().clone() if storage in self._made else tensor.detach()
            number = held.item() if held.ndim == 0 else None
        # The tracer knows the value of a tensor that it saw being made of a number, and so can use it as a size.
        return held if number is None else torch.tensor(number, dtype=tensor.dtype)

    def _is_constant(self, leaf: object) -> bool:
        if isinstance(leaf, Tensor):
            return not torch_private.is_fake(leaf) and leaf.untyped_storage() not in self._overwritten
        return not isinstance(leaf, _SYMBOLIC)

    def _computed(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch_private.outside_the_trace():
            result = function(*args, **kwargs)
            operands = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            storages = {operand.untyped_storage() for operand in operands}
            for position, tensor in enumerate(tree_leaves(result)):
                if not isinstance(tensor, Tensor) or any(tensor is operand for operand in operands):
                    continue
                if tensor.untyped_storage() in storages:
                    self._views[id(tensor)] = _View(tensor, function, args, kwargs, position)
                else:
                    self._made.setdefault(tensor.untyped_storage(), tensor)
        return result


def _leaves(arguments: object) -> Iterator[object]:
    """pytree does not look into a slice or a `torch.Size`, and either may hold a traced size."""
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, slice):
            yield from (leaf.start, leaf.stop, leaf.step)
        elif isinstance(leaf, torch.Size):
            yield from leaf
        else:
            yield leaf


def _written_by(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    """The tensor that a call writes into."""
    name = name_of(function).partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITING
    target = args[0] if args and (is_in_place or name in _WRITING) else kwargs.get("out")
    return target if isinstance(target, Tensor) else None
