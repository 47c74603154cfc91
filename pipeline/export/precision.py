"""Running a module in its engine's precision, the same way for tracing and for measuring PyTorch's own error."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline import patches, torch_private
from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import DTYPE_OF_PRECISION
from pipeline.export.reference import device_of, jittered, replay
from pipeline.family.recording import Tensors
from pipeline.wiring.encoders import unfused
from pipeline.wiring.structure import Template

Tree = TypeVar("Tree")

_WEIGHTED = frozenset(
    {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
)
_PRODUCTS = _WEIGHTED | {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "bilinear", "prelu"}
_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_EMULATED = _PRODUCTS | {"scaled_dot_product_attention"}
_NORMS = frozenset({"layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm"})
#: These read an image at computed places. A CPU's kernels lack a narrow type, or compute the places in it too.
_SAMPLERS = frozenset(
    {"grid_sample", "grid_sampler", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"}
)
#: These guard a division or a root with an epsilon that is zero in fp16, so they compute in fp32.
_DISTANCES = frozenset({"cosine_similarity", "normalize", "pairwise_distance", "cdist", "pdist", "dist"})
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


def name_of(func: Any) -> str:
    """Of a function that a mode is given. A tensor's attribute goes by its own name."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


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
            lambda _, *given: _cast(given, torch.float32), with_kwargs=True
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
        mode = _Mixing(dtype_of(precision), for_real)
    elif precision == "tf32" and for_real:
        mode = _Tf32()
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


class JitteredLookups(TorchFunctionMode):
    """Changes the last bits of each embedding. For a model that takes tokens, those are its float inputs."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        return jittered(result) if name_of(func) == "embedding" else result


class ExactSums(TorchFunctionMode):
    """Sums in float64 where activations multiply each other, as in attention.

    Over a long axis, fp32 drops the small terms beside a large one. That error is the same for jittered inputs.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        leaves = torch_private.tree_leaves(operands := (args, kwargs or {}))
        if getattr(func, "__name__", "") not in _EMULATED or any(isinstance(leaf, nn.Parameter) for leaf in leaves):
            return func(*args, **operands[1])
        args, kwargs = _cast(operands, torch.float64)
        return _cast(func(*args, **kwargs), next((leaf.dtype for leaf in leaves if _is_float(leaf)), torch.float32))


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
            return _cast(func(self.originals[id(args[0])], *args[1:]), args[0].dtype)
        only_picks = name == "embedding" and len(args) == 2 and not (kwargs or {}).get("max_norm")
        if only_picks and id(args[1]) in self.originals:
            return _cast(func(args[0], self.originals[id(args[1])], **kwargs or {}), args[1].dtype)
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
            return bool(value.isposinf().any()) if _is_float(value) else isinstance(value, float) and value == torch.inf

        given = any(map(is_infinite, torch_private.tree_leaves((args, kwargs))))
        result = func(*args, **kwargs or {})
        if not (self.suspects or given) and _is_float(result) and result.dtype == torch.float16 and is_infinite(result):
            self.suspects = list(self._running[-1])
        return result


class _Mixing(TorchFunctionMode):
    """Lets fp32 buffers and constants meet narrow weights, where PyTorch would refuse the mix.

    With `emulate`, products are summed in fp32 and then rounded. A GPU does the same, and it spares a CPU its slow
    fp16 kernels.
    """

    def __init__(self, dtype: torch.dtype, emulate: bool) -> None:
        super().__init__()
        self.dtype = dtype
        self.emulate = emulate

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        operands = (args, kwargs or {})
        if name in _DISTANCES or name == "nms":
            return self._in_fp32(func, operands)
        if name in _SAMPLERS:
            return self._sampled(func, operands)
        if name not in _PRODUCTS and name not in _ATTENTION and name not in _NORMS:
            return func(*args, **operands[1])
        dtypes = [leaf.dtype for leaf in torch_private.tree_leaves(operands) if _is_float(leaf)]
        if len(set(dtypes)) > 1 and name not in _NORMS:
            target = dtypes[1] if name in _WEIGHTED else self.dtype
            operands = _cast(operands, target)
            dtypes = [target]
        if len(set(dtypes)) > 1 or (dtypes and self.emulate and name in _EMULATED):
            args, kwargs = _cast(operands, torch.float32)
            return _cast(func(*args, **kwargs), dtypes[0])
        return func(*operands[0], **operands[1])

    def _sampled(self, func: Callable[..., object], operands: tuple[Sequence[object], Mapping[str, object]]) -> object:
        """The result has the image's type. In a graph, all but `grid_sample` have a rewrite that widens the places."""
        dtypes = [leaf.dtype for leaf in torch_private.tree_leaves(operands) if _is_float(leaf)]
        if len(set(dtypes)) == 1 and not self.emulate and not name_of(func).startswith("grid"):
            return func(*operands[0], **operands[1])
        args, kwargs = _cast(operands, torch.float32)
        return _cast(func(*args, **kwargs), dtypes[0])

    def _in_fp32(self, func: Callable[..., object], operands: tuple[Sequence[object], Mapping[str, object]]) -> object:
        dtypes = {leaf.dtype for leaf in torch_private.tree_leaves(operands) if _is_float(leaf)}
        if self.dtype not in dtypes or operands[1].get("out") is not None:
            return func(*operands[0], **operands[1])
        args, kwargs = _cast(operands, torch.float32)
        return _cast(func(*args, **kwargs), functools.reduce(torch.promote_types, dtypes))


class _Tf32(TorchFunctionMode):
    """Rounds the matrices that enter a product to 10 bits, as tensor cores do. The sums stay in fp32."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _PRODUCTS or name in _ATTENTION:
            # A mask is added, not multiplied.
            count = 3 if name == "scaled_dot_product_attention" else len(args)
            args = (*torch_private.tree_map(_round_to_tf32, args[:count]), *args[count:])
            kwargs = {key: value if "mask" in key else _round_to_tf32(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _round_to_tf32(value: object) -> object:
    if not (_is_float(value) and value.dtype == torch.float32 and value.ndim > 1):
        return value
    rounded = ((value.detach().view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
    return torch.where(rounded.isfinite() & value.isfinite(), rounded, value)


def _is_float(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _cast(tree: Tree, dtype: torch.dtype) -> Tree:
    return torch_private.tree_map(lambda leaf: leaf.to(dtype) if _is_float(leaf) else leaf, tree)
