"""Running a module in its engine's precision, the same way for tracing and for measuring PyTorch's own error."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline import patches, torch_private
from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import DTYPE_OF_PRECISION
from pipeline.export.arithmetic import Mixing, Tf32, cast_floats, is_float, name_of
from pipeline.export.reference import device_of, replay
from pipeline.family.recording import Tensors
from pipeline.wiring.encoders import unfused
from pipeline.wiring.structure import Template

#: What can be asked of a weight without its values.
DESCRIBING = frozenset({"dtype", "device", "shape", "ndim", "size", "dim", "numel", "is_floating_point"})
#: A weight of more elements is worth not copying.
_LARGE = 1 << 20
#: An overflow in one row of many can stay under the ceilings. Above this worst error, the model is watched for one.
SUSPECT = 0.05
#: The precision that `replay_narrow` is running a module in, for a module that PyTorch does not compute.
emulated = contextvars.ContextVar("emulated", default="fp32")


def dtype_of(precision: str) -> torch.dtype:
    return getattr(torch, DTYPE_OF_PRECISION[precision])


def narrow(tensor: Tensor, precision: str) -> Tensor:
    return tensor.to(dtype_of(precision)) if tensor.is_floating_point() else tensor


def stored(tensors: Tensors) -> dict[str, arrays.Array]:
    """Tensors as references are kept: in NumPy, with floats in fp32."""
    return {name: arrays.to_numpy(narrow(tensor, "fp32")) for name, tensor in tensors.items()}


def is_within(path: str, outer: Collection[str]) -> bool:
    """Whether a submodule is one of these, or lies inside one."""
    return any(not parent or f"{path}.".startswith(f"{parent}.") for parent in outer)


def engine_dtypes(module: nn.Module, spec: ComponentSpec) -> dict[Tensor, torch.dtype]:
    """The weights whose type an engine changes. Buffers stay in fp32: rounding would ruin rotary frequencies."""
    precision = spec.precision
    # transformers lists the layers of a model that overflow in fp16.
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if precision == "fp16" else [])]
    kept = {name for child in module.modules() for attribute in lists for name in getattr(child, attribute, None) or ()}
    wanted: dict[Tensor, torch.dtype] = dict.fromkeys(module.buffers(), torch.float32)
    for name, parameter in module.named_parameters():
        wanted[parameter] = torch.float32 if any(f".{layer}." in f".{name}." for layer in kept) else dtype_of(precision)
    wanted |= {
        parameter: torch.float32 for path in spec.wide or () for parameter in module.get_submodule(path).parameters()
    }
    return {tensor: dtype for tensor, dtype in wanted.items() if tensor.is_floating_point() and tensor.dtype != dtype}


@contextlib.contextmanager
def narrowed(module: nn.Module, spec: ComponentSpec, *, hollow: bool = False) -> Iterator[dict[Tensor, Tensor]]:
    """Give the module's weights the types of its engine for a while.

    With `hollow`, large ones get no values, and so take no memory. It yields the values that those had.
    """
    changes = engine_dtypes(module, spec)
    originals = {tensor: tensor.data for tensor in changes}
    emptied = {tensor: data for tensor, data in originals.items() if hollow and data.numel() > _LARGE}
    hooks = [
        module.get_submodule(path).register_forward_pre_hook(
            lambda _, *given: cast_floats(given, torch.float32), with_kwargs=True
        )
        for path in spec.wide or ()
    ]
    try:
        for tensor, dtype in changes.items():
            tensor.data = torch.empty_like(tensor, dtype=dtype) if tensor in emptied else tensor.data.to(dtype)
        yield emptied
    finally:
        for hook in hooks:
            hook.remove()
        for tensor, data in originals.items():
            tensor.data = data


def emulate(
    module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, arrays.Tensor], watch: TorchFunctionMode | None = None
) -> dict[str, Tensor]:
    """What PyTorch gives for a component in its engine's precision. The inputs are arrays or tensors."""
    assert spec.call is not None
    device = device_of(module)
    feed = {
        tensor.name: arrays.cast(arrays.to_tensor(inputs[tensor.name]), tensor.dtype).to(device)
        for tensor in spec.inputs
    }
    with (
        narrowed(module, spec, hollow=True) as emptied,
        watch or contextlib.nullcontext(),
        _Filling(emptied) if emptied else contextlib.nullcontext(),
    ):
        return replay_narrow(module, spec.precision, spec.call["arguments"], feed, wide_outputs(spec))


def recompute(module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, arrays.Tensor]) -> dict[str, Tensor]:
    """What PyTorch gives for a component in fp32, from inputs as samples keep them."""
    return emulate(module, spec.in_fp32(), inputs)


def wide_outputs(spec: ComponentSpec) -> list[str]:
    """The outputs that are in fp32 whatever the component's precision is, as state may be."""
    return [tensor.name for tensor in spec.outputs if tensor.dtype == "float32"]


def replay_narrow(
    module: nn.Module, precision: str, arguments: Template, inputs: Tensors, wide: Collection[str] = ()
) -> dict[str, Tensor]:
    """Call a `narrowed` module as its engine is called: floats come out in that precision, but for `wide` ones."""
    for_real = not torch.compiler.is_exporting()
    mode: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if dtype_of(precision) != torch.float32:
        mode = Mixing(dtype_of(precision), for_real)
    elif precision == "tf32" and for_real:
        mode = Tf32()
    token = emulated.set(precision)
    try:
        with unfused(module), mode, patches.applied(patches.BOXES_MOVED_APART, _with_wide_boxes):
            outputs = replay(module, arguments, inputs)
    finally:
        emulated.reset(token)
    return {name: narrow(tensor, "fp32" if name in wide else precision) for name, tensor in outputs.items()}


def _with_wide_boxes(suppress: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An engine suppresses boxes in fp32."""
    return lambda boxes, scores, *rest: suppress(_at_least_fp32(boxes), _at_least_fp32(scores), *rest)


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def first_overflow(
    module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, arrays.Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """As `emulate`, and where a step first passes the largest number of fp16: the modules that could prevent that."""
    watch = _Overflow()
    with contextlib.ExitStack() as stack:
        for path, child in module.named_modules():
            stack.enter_context(child.register_forward_pre_hook(functools.partial(watch.enter, path)))
            stack.enter_context(child.register_forward_hook(watch.leave))
        return emulate(module, spec, inputs, watch), watch.suspects


class _Filling(TorchFunctionMode):
    """Gives each use of a hollow weight its rounded values."""

    #: Whether rounding leaves a weight as it is, as it does for a checkpoint that was saved in that type.
    exact: ClassVar[dict[tuple[Tensor, torch.dtype], bool]] = {}

    def __init__(self, originals: Mapping[Tensor, Tensor]) -> None:
        super().__init__()
        self.originals = {id(tensor): data for tensor, data in originals.items()}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        def filled(leaf: Tensor) -> Tensor:
            return self.originals[id(leaf)].to(leaf.dtype) if id(leaf) in self.originals else leaf

        name = name_of(func)
        if name == "to" and id(args[0]) in self.originals and args[1:] == (self.originals[id(args[0])].dtype,):
            original = self.originals[id(args[0])]
            key = (args[0], args[0].dtype)
            if key not in self.exact:
                self.exact[key] = torch.equal(filled(args[0]).to(original.dtype), original)
            if self.exact[key]:
                return original
        # Rounding the rows that are picked gives the same as rounding the whole table, which may take a gigabyte.
        if name == "__getitem__" and id(args[0]) in self.originals:
            return cast_floats(func(self.originals[id(args[0])], *args[1:]), args[0].dtype)
        only_picks = name == "embedding" and len(args) == 2 and not (kwargs or {}).get("max_norm")
        if only_picks and id(args[1]) in self.originals:
            return cast_floats(func(args[0], self.originals[id(args[1])], **kwargs or {}), args[1].dtype)
        if name not in DESCRIBING:
            args, kwargs = torch_private.tree_map(filled, (args, kwargs))
        return func(*args, **kwargs or {})


class _Overflow(TorchFunctionMode):
    """Notes a result that is infinite though its operands are not. Masks add up to minus infinity without harm."""

    def __init__(self) -> None:
        super().__init__()
        #: The module that it happened in, after that one's last child: a result in fp32 widens what follows it.
        self.suspects: list[str] = []
        self._running: list[list[str]] = [[""]]

    def enter(self, path: str, *_: object) -> None:
        self._running.append([path])

    def leave(self, *_: object) -> None:
        path = self._running.pop()[-1]
        self._running[-1][:-1] = [path]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        def is_infinite(value: object) -> bool:
            return bool(value.isposinf().any()) if is_float(value) else isinstance(value, float) and value == torch.inf

        given = any(map(is_infinite, torch_private.tree_leaves((args, kwargs))))
        result = func(*args, **kwargs or {})
        if not (self.suspects or given) and is_float(result) and result.dtype == torch.float16 and is_infinite(result):
            self.suspects = list(self._running[-1])
        return result
