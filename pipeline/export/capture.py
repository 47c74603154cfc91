"""Running the model in PyTorch and recording each component's real calls."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import random
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.config import AxisConfig
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import format_sizes
from pipeline.errors import EnginesmithError, InputError, StageError, VerificationError, summary
from pipeline.export import axes
from pipeline.export.axes import Sizes
from pipeline.export.recording import Recorded, Recording, Tensors
from pipeline.export.subject import Subject
from pipeline.store.tools import is_installed, is_standard
from pipeline.wiring import structure
from pipeline.wiring.calls import Call, bind, invoke, name_arguments, needs_positions
from pipeline.wiring.routes import route
from pipeline.wiring.structure import Template


def seed_everything(seed: int, *labels: object) -> None:
    """Seed Python, NumPy and torch. With labels, from a seed of their own that derives from `seed`."""
    if labels:
        seed = int.from_bytes(hashlib.sha256(repr((seed, *labels)).encode()).digest()[:4], "little")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw(subject: Subject, batch_size: int, sizes: Sizes) -> dict[str, Any]:
    """The model's inputs at some sizes, on the CPU and with floats in fp32."""
    try:
        inputs = subject.sample(batch_size, **sizes)
        if isinstance(inputs, list | tuple) and needs_positions(subject.model):
            inputs = name_arguments(subject.model, tuple(inputs), {})
    except EnginesmithError:
        raise
    except Exception as error:
        raise InputError(
            f"sample fails at {format_sizes(sizes)}: {summary(error)}{blame(error)}\n"
            "It must take batch_size and each axis, and return the model's keyword inputs."
        ) from error
    if not isinstance(inputs, Mapping):
        raise InputError(
            f"sample returned a {type(inputs).__name__}.\nReturn a dict of the model's keyword inputs: {{'x': x}}."
        )
    return _map_tensors(
        dict(inputs), lambda each: each.detach().to("cpu", torch.float32 if each.is_floating_point() else None)
    )


def call_model(subject: Subject, inputs: Mapping[str, Any]) -> Any:
    """Call the model on copies of the inputs, since it may change them in place."""
    copies = _map_tensors(dict(inputs), torch.clone)
    args, kwargs = bind(subject.model, copies) if needs_positions(subject.model) else ([], copies)
    with torch.no_grad():
        return subject.run(copies) if subject.run else subject.model(*args, **kwargs)


def replay(module: torch.nn.Module, arguments: Template, inputs: Tensors) -> dict[str, torch.Tensor]:
    """Call a component as it was recorded, on copies of these tensors."""
    copies = {name: tensor.clone() for name, tensor in inputs.items()}
    with torch.no_grad():
        result = invoke(module, {name: structure.rebuild(each, copies, module) for name, each in arguments.items()})
    return structure.flatten_result(result, inputs)[0]


def record(subject: Subject, inputs: Mapping[str, Any], sizes: Sizes) -> Recording:
    calls: dict[str, list[Recorded]] = {name: [] for name in subject.parts}

    def recorder(name: str) -> Call:
        def call(arguments: dict[str, Any]) -> Any:
            try:
                tensors, template = structure.flatten_arguments(arguments)
                tensors = _map_tensors(tensors, torch.clone)
                result = invoke(subject.parts[name].module, arguments)
                outputs, result_template = structure.flatten_result(result, tensors)
            except structure.Unsupported as error:
                raise StageError(
                    f"{name} cannot be exported: {error}.\nA component takes and gives tensors, constants, and lists, "
                    "dicts or dataclasses of them. Wrap it, or choose other `components`."
                ) from error
            calls[name].append(Recorded(tensors, template, _map_tensors(outputs, torch.clone), result_template))
            return result

        return call

    try:
        with route(subject.model, subject.wiring, {name: recorder(name) for name in calls}):
            call_model(subject, inputs)
    except (EnginesmithError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"the model fails in PyTorch at {format_sizes(sizes)}: {summary(error)}{blame(error)}\n"
            "Check that sample gives what forward takes, and that the model supports every size under `axes`."
        ) from error
    for name, made in calls.items():
        if broken := [output for each in made for output, tensor in each.outputs.items() if tensor.isnan().any()]:
            raise VerificationError(
                f"{name} gives NaN in '{broken[0]}' in PyTorch itself, at {format_sizes(sizes)}.\n"
                "NaN never passes. Fix the model, its weights or the sample."
            )
    return Recording(sizes, inputs, calls)


def record_range(
    subject: Subject, written: Mapping[str, AxisConfig], batch_size: int, seed: int
) -> tuple[dict[str, AxisRange], list[Recording]]:
    """Record the model over its axes, narrowing default ranges to what it supports. The usual sizes come first."""

    def at(sizes: Sizes, index: int = 0) -> Recording:
        seed_everything(seed, "sample", index)
        inputs = draw(subject, batch_size, sizes)
        if index == 1 and (padded := _with_padding(inputs)):
            try:
                return record(subject, padded, sizes)
            except EnginesmithError:
                pass  # The model ties its mask to something else in the sample, so it gets the sample as it was.
        return record(subject, inputs, sizes)

    def trial(sizes: Sizes) -> EnginesmithError | None:
        try:
            at(sizes)
        except (InputError, VerificationError) as error:
            return error
        return None

    ranges = axes.wanted_ranges(subject.axes, written)
    try:
        return ranges, [at(sizes, index) for index, sizes in enumerate(axes.sample_sizes(ranges))]
    except (InputError, VerificationError):
        ranges = axes.narrow(ranges, written, trial)
    return ranges, [at(sizes, index) for index, sizes in enumerate(axes.sample_sizes(ranges))]


def jittered(inputs: Any) -> Any:
    """The inputs with the last three bits of each float changed, as another order of summation would change them."""
    generator = torch.Generator().manual_seed(0)

    def jitter(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor * (1 - 2**-20 * torch.randint(2, tensor.shape, generator=generator, dtype=tensor.dtype))

    return _map_tensors(inputs, jitter)


def blame(error: BaseException) -> str:
    """The line of the model's code at which an exception arose, on a line of its own."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_framework(frame.filename)]
    frames = [frame for frame in frames if not is_installed(frame.filename)] or frames
    return f"\n  {format_frame(frames[-1])}" if frames else ""


def is_framework(file: str) -> bool:
    """Whether a file is Python's, torch's or ours, and so no part of a model."""
    ours = (Path(torch.__file__).parent, Path(__file__).parent.parent)
    return is_standard(file) or any(Path(file).is_relative_to(folder) for folder in ours)


def format_frame(frame: traceback.FrameSummary) -> str:
    line = traceback.FrameSummary(frame.filename, frame.lineno, frame.name).line
    return f"{Path(frame.filename).name}:{frame.lineno}   {line}"


def _with_padding(inputs: Mapping[str, Any]) -> dict[str, Any] | None:
    """The inputs with the end of the last row masked out, where the sample's own masks hide nothing."""
    changed = []

    def pad(name: str, mask: torch.Tensor) -> torch.Tensor:
        if "mask" not in name.lower() or mask.ndim != 2 or mask.shape[1] < 2:
            return mask
        # transformers marks what is kept, and torch's key_padding_mask what is hidden.
        marks_hidden = mask.dtype == torch.bool and not mask.any()
        if marks_hidden or (mask == 1).all():
            changed.append(name)
            mask = mask.clone()
            mask[-1, (mask.shape[1] + 1) // 2 :] = marks_hidden
        return mask

    padded = _map_named(dict(inputs), "", pad)
    return padded if changed else None


def shapes_of(inputs: Mapping[str, Any]) -> list[tuple[int, ...]]:
    shapes = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        shapes.append(tuple(tensor.shape))
        return tensor

    _map_tensors(dict(inputs), note)
    return shapes


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return _map_named(value, "", lambda _, tensor: change(tensor))


def _map_named(value: Any, name: object, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """A copy with each tensor changed. A tensor goes by the name of the nearest key or field."""
    if isinstance(value, torch.Tensor):
        return change(str(name), value)
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", [name] * len(value))
        items = [_map_named(item, key, change) for item, key in zip(value, names, strict=True)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        changed: Any = copy.copy(value)
        for key, item in value.items():
            changed[key] = _map_named(item, key, change)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, _map_named(getattr(value, field.name), field.name, change))
        return changed
    return value
