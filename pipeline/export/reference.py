"""The reference for every comparison: the untouched model on the untouched sample, in PyTorch, in inference mode.

16-bit floats are widened to fp32, which changes no value, and nothing is narrowed.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import logging
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from pipeline.contract.metadata import BATCH
from pipeline.contract.tensors import format_sizes
from pipeline.errors import EnginesmithError, InputError, listing, summary
from pipeline.export import torch_private
from pipeline.export.axes import Sizes
from pipeline.export.frames import blame
from pipeline.export.lookups import lookups_of
from pipeline.family.recording import Tensors
from pipeline.family.subject import Subject
from pipeline.torch_private import convert_tensors
from pipeline.wiring import structure
from pipeline.wiring.buffers import preserved
from pipeline.wiring.calls import bind, invoke, name_arguments, needs_positions
from pipeline.wiring.structure import Template

logger = logging.getLogger(__name__)

T = TypeVar("T")
#: What a model raises for inputs that it does not take.
REFUSALS = (RuntimeError, ValueError, AssertionError, IndexError)


def prepare(subject: Subject) -> None:
    """Bring a loaded model into the state of the reference, on the CPU."""
    for module in _modules(subject):
        tensors = itertools.chain(module.named_parameters(), module.named_buffers())
        if empty := [name for name, tensor in tensors if nn.parameter.is_lazy(tensor) or tensor.is_meta]:
            raise InputError(
                f"the model has tensors without values: {listing(empty)}.", "Load or initialize them in the factory."
            )
        if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
            raise InputError(
                "the model holds TorchScript, which torch.export cannot trace.", "Return the plain nn.Module."
            )
        widen(module.to("cpu")).eval()
    torch.set_float32_matmul_precision("highest")


def widen(module: nn.Module) -> nn.Module:
    return convert_tensors(module, _widened)


def in_one_precision(subject: Subject) -> Subject:
    """A sample from NumPy is in float64 by habit. If PyTorch refuses its mix with the model, both become fp32."""

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    def sample(*args: int, **kwargs: int) -> Mapping[str, object]:
        return map_tensors(subject.sample(*args, **kwargs), narrowed)

    try:
        inputs = draw(subject, 1, {name: axis.opt for name, axis in subject.axes.items()})
    except InputError:
        return subject  # Recording finds sizes that it takes, or says what is wrong.
    if (
        len(
            {
                tensor.dtype
                for tensor in (*tensors_in(inputs), *subject.model.parameters())
                if tensor.is_floating_point()
            }
        )
        > 1
    ):
        try:
            with preserved(subject.model):
                call_model(subject, inputs)
        except Exception as error:  # noqa: BLE001 (recording meets any other failure again)
            if re.search(r"(?i)double|float64", str(error)):
                subject.model.float()
                return dataclasses.replace(subject, sample=sample)
    return subject


def on_device(subject: Subject, device: str, work: Callable[[], T]) -> T:
    """Do some work with the model on a device: `cpu`, `cuda`, or with `auto` the GPU for as long as that goes well."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"--device is cuda, but torch {torch.__version__} finds no GPU.", "Pass --device cpu or auto.")
    if device == "cpu" or not torch.cuda.is_available():
        return work()
    torch.backends.cudnn.allow_tf32 = False
    restore = _place_of_tensors(subject)
    try:
        for module in _modules(subject):
            module.to("cuda")
        with _CheckedIndices():
            return work()
    except Exception as error:
        if device == "cuda":
            raise
        # The model may not fit, or may make tensors on the CPU as it runs. The CPU has the last word on any fault.
        logger.warning("the reference runs on the CPU, since on the GPU: %s", summary(error))
    restore()
    with contextlib.suppress(RuntimeError):  # After a device-side assert, every call of CUDA fails.
        torch.cuda.empty_cache()
    return work()


def _place_of_tensors(subject: Subject) -> Callable[[], None]:
    """A function that gives the model its present tensors back, without a copy from a GPU that may have failed."""
    held = [
        (child, name, tensor, tensor.data)
        for module in _modules(subject)
        for child in module.modules()
        for name, tensor in itertools.chain(
            child.named_parameters(recurse=False, remove_duplicate=False),
            child.named_buffers(recurse=False, remove_duplicate=False),
        )
    ]

    def restore() -> None:
        for child, name, tensor, data in held:
            tensor.data = data
            setattr(child, name, tensor)

    return restore


class _CheckedIndices(torch_private.DispatchMode):
    """Raises as a CPU would, where a GPU's kernel would assert. That would end CUDA for the whole process.

    Finding the range that a model supports means running it past its position table.
    """

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for lookup in lookups_of(func, args, lambda tensor: tensor):
            if lookup.outside(lookup.indices, lookup.table).any():
                raise IndexError(f"an index is out of range for a table of {lookup.bounds(lookup.table)[1] + 1}")
        if func in (torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg) and not args[0]:
            raise RuntimeError(args[1] if len(args) > 1 else "an assertion fails")
        return func(*args, **kwargs or {})


def device_of(module: nn.Module) -> torch.device:
    return next(
        (tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), torch.device("cpu")
    )


def seed_everything(seed: int, *labels: object) -> None:
    """Seed Python, NumPy and torch. With labels, from a seed of their own that derives from `seed`."""
    if labels:
        seed = int.from_bytes(hashlib.sha256(repr((seed, *labels)).encode()).digest()[:4], "little")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw(
    subject: Subject, batch_size: int, sizes: Sizes, sample: Callable[..., Mapping[str, object]] | None = None
) -> dict[str, Any]:
    """The model's inputs at some sizes, on its device, from its own sample or another. A dynamic batch is a size."""
    own = dict(sizes)
    batch_size = batch_size if BATCH in subject.axes else own.pop(BATCH, batch_size)
    try:
        inputs = (sample or subject.sample)(batch_size, **own)
        if isinstance(inputs, list | tuple) and needs_positions(subject.model):
            inputs = name_arguments(subject.model, tuple(inputs), {})
    except EnginesmithError:
        raise
    except Exception as error:
        raise InputError(
            f"sample fails at {format_sizes(sizes)}: {summary(error)}{blame(error)}",
            "It must take batch_size and each axis, and return the model's keyword inputs.",
        ) from error
    if not isinstance(inputs, Mapping):
        raise InputError(
            f"sample returned a {type(inputs).__name__}.", "Return a dict of the model's keyword inputs: {'x': x}."
        )
    device = device_of(subject.model)
    return map_tensors(dict(inputs), lambda tensor: _widened(tensor.detach().to(device)))


def call_model(subject: Subject, inputs: Mapping[str, object]) -> Any:
    """Call the model on copies of the inputs, since it may change them in place."""
    copies = map_tensors(dict(inputs), torch.clone)
    args, kwargs = bind(subject.model, copies) if needs_positions(subject.model) else ([], copies)
    with torch.no_grad():
        return subject.run(copies) if subject.run else subject.model(*args, **kwargs)


def replay(module: torch.nn.Module, arguments: Template, inputs: Tensors) -> dict[str, torch.Tensor]:
    """Call a component as it was recorded, on copies of these tensors."""
    copies = {name: tensor.clone() for name, tensor in inputs.items()}
    with torch.no_grad():
        result = invoke(
            module, {name: structure.rebuild(template, copies, module) for name, template in arguments.items()}
        )
    return structure.flatten_result(result, inputs)[0]


def jittered(inputs: T) -> T:
    """The inputs with the last three bits of each float changed, as another order of summation would change them."""
    generator = torch.Generator().manual_seed(0)

    def jitter(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor * (1 - 2**-20 * torch.randint(2, tensor.shape, generator=generator).to(tensor))

    return map_tensors(inputs, jitter)


def tensors_in(value: object) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def map_tensors(value: T, change: Callable[[torch.Tensor], torch.Tensor]) -> T:
    return map_named(value, "", lambda _, tensor: change(tensor))


def map_named(value: object, name: object, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """A copy with each tensor changed. A tensor goes by the name of the nearest key or field."""
    if isinstance(value, torch.Tensor):
        return change(str(name), value)
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", [name] * len(value))
        items = [map_named(item, key, change) for item, key in zip(value, names, strict=True)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        changed: Any = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_named(item, key, change)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, map_named(getattr(value, field.name), field.name, change))
        return changed
    return value


def _modules(subject: Subject) -> list[nn.Module]:
    return [subject.model, *(part.module for part in subject.parts.values())]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
