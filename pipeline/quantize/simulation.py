"""Quantization in PyTorch. It follows weights into products, whichever module makes those."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pipeline import patches, torch_private
from pipeline.export import activations, arithmetic, precision
from pipeline.quantize import residuals
from pipeline.quantize.rounding import Quantized

#: For each function: the places of its input and of its weight, and whether it takes that as `[inputs, outputs]`.
_PRODUCTS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "embedding"), (0, 1, False)),
    **dict.fromkeys(("matmul", "__matmul__", "mm"), (0, 1, True)),
    "addmm": (1, 2, True),
}
_TRANSPOSES = frozenset({"t", "T", "mT", "transpose"})
_SUMS = frozenset({"add", "__add__", "__radd__"})
_SUMS_IN_PLACE = frozenset({"add_", "__iadd__"})
#: Up to so many weights are kept in fp32. More are dequantized at each use.
_MOST_KEPT = 1 << 28


class Products(TorchFunctionMode):
    """Hands each product with one of a module's named weights to `operands`."""

    def __init__(self, module: nn.Module, names: Collection[str]) -> None:
        super().__init__()
        self.module = module
        self._names = {id(module.get_parameter(name)): name for name in names}
        #: By identity, the transposes of those weights. Each is held, so that no other tensor gets its identity.
        self._views: dict[int, tuple[str, Tensor]] = {}

    def operands(self, name: str, function: str, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The input, and the weight as `[outputs, inputs, ...]`, that the product is to get. `None` leaves its own."""
        raise NotImplementedError

    def other_use(self, name: str) -> None:
        """Called for a weight that some other function reads."""

    def end_call(self) -> None:
        self._views.clear()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Be in force within the module's calls. Entered there, it gets the weights before another mode casts them."""

        def enter(*_: object) -> None:
            self.__enter__()

        def leave(*_: object) -> None:
            self.__exit__(None, None, None)
            self.end_call()

        with self.module.register_forward_pre_hook(enter), self.module.register_forward_hook(leave, always_call=True):
            yield

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        function = arithmetic.name_of(func)
        kwargs = kwargs or {}
        if function == "multi_head_attention_forward":
            with patches.applied(patches.LINEAR_WITHIN_ATTENTION, self._watched):
                return func(*args, **kwargs)
        at, weight_at, is_transposed = _PRODUCTS.get(function, (0, len(args), False))
        if name := weight_at < len(args) and self._name_of(args[weight_at]):
            args = list(args)
            args[at], weight = self.operands(name, function, args[at])
            if weight is not None:
                args[weight_at] = (weight.T if is_transposed else weight).to(args[weight_at])
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if function not in precision.DESCRIBING:
            for name in filter(None, map(self._name_of, torch_private.tree_leaves((args, kwargs)))):
                if function in _TRANSPOSES:
                    self._views[id(result)] = name, result
                else:
                    self.other_use(name)
        return result

    def _watched(self, function: Callable[..., Tensor]) -> Callable[..., object]:
        return lambda *given: self.__torch_function__(function, (), given)

    def _name_of(self, value: object) -> str | None:
        return self._names.get(id(value)) or self._views.get(id(value), (None,))[0]


class Simulation(Products):
    """Computes what a graph with these `layers` should. They may be exchanged between calls."""

    def __init__(self, module: nn.Module, names: Collection[str], layers: Mapping[str, Quantized]) -> None:
        super().__init__(module, names)
        self.layers = layers
        self._keeps = sum(module.get_parameter(name).numel() for name in names) <= _MOST_KEPT
        self._kept: dict[str, tuple[Quantized, Tensor]] = {}
        #: For each tensor that a later sum would take rounded, the convolution that has read it.
        self._shortcuts = WeakIdKeyDictionary()

    def end_call(self) -> None:
        super().end_call()
        self._shortcuts.clear()

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        function = arithmetic.name_of(func)
        if self._shortcuts and function in _SUMS and not kwargs:
            args = [self._as_shortcut(operand) for operand in args]
        elif self._shortcuts and function in _SUMS_IN_PLACE and not kwargs:
            added = self._as_shortcut(args[1])
            args = [args[0].copy_(self._as_shortcut(args[0])), added]
        result = super().__torch_function__(func, types, args, kwargs)
        changes_in_place = function.endswith("_") or (kwargs or {}).get("inplace")
        if changes_in_place and isinstance(result, Tensor) and any(result is operand for operand in args[:1]):
            self._shortcuts.pop(result, None)
        return result

    def _as_shortcut(self, operand: Tensor) -> Tensor:
        layer = self._shortcuts.get(operand) if isinstance(operand, Tensor) else None
        return operand if layer is None else _treated(operand, layer)

    def operands(self, name: str, function: str, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if (layer := self.layers.get(name)) is None:
            return inputs, None
        kept, weight = self._kept.get(name, (None, torch.empty(0)))
        if kept is not layer:
            weight = layer.weight().to(inputs.device)
            self._kept |= {name: (layer, weight)} if self._keeps else {}
        if residuals.rounds_shortcuts(layer):
            self._shortcuts.setdefault(inputs, layer)
        is_rounded = layer.rounds_input and function != "embedding"
        return _treated(inputs, layer) if is_rounded else inputs, weight


def _treated(inputs: Tensor, layer: Quantized) -> Tensor:
    return activations.treated(inputs.float(), layer.rounded, layer.smoothed).to(inputs.dtype)
