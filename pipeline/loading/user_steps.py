"""The user's own `preprocess` and `postprocess`, as steps of a program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config import IMAGE_AXES, Config
from pipeline.errors import EnginesmithError, InputError, listing, summary
from pipeline.export import reference
from pipeline.export.capture import shapes_of
from pipeline.export.frames import blame
from pipeline.family.end_to_end import IMAGE, Postprocessing, Preprocessing
from pipeline.family.subject import Subject
from pipeline.loading import photos, user_functions
from pipeline.wiring.calls import name_arguments

Sample = Callable[[int], Mapping[str, Any]]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_PHOTO = "It gets a uint8 tensor of RGB, as [batch, height, width, 3]."


def preprocessing(config: Config, subject: Subject) -> Preprocessing:
    """`preprocess(image)` gives the model's one input, a tuple of its inputs, or its keyword inputs.

    Raises:
        InputError: The config names no function, or one that gives other inputs than the model's sample has.
    """
    usual = reference.draw(subject, 1, {name: axis.opt for name, axis in subject.axes.items()})
    run = _preprocess(config, subject.model, list(usual))
    ranges = photos.ranges(config)
    given = _tried(run, 1, *(ranges[name].opt for name in IMAGE_AXES))
    if given.keys() != usual.keys():
        raise InputError(
            f"preprocess gives {listing(given)}, but the model's sample has {listing(usual)}.",
            "Have both give the same inputs.",
        )
    for name, tensor in given.items():
        if isinstance(tensor, Tensor) and _kind(tensor) != _kind(usual[name]):
            raise InputError(
                f"preprocess gives '{name}' as {_kind(tensor)}, but the model's sample has {_kind(usual[name])}.",
                _PHOTO,
            )
    return Preprocessing(run, run, ranges)


def sample_of_preprocess(config: Config, model: nn.Module, names: Sequence[str] = ()) -> Sample | None:
    """A model's sample, from the config's `preprocess`.

    Args:
        config: One with no `model.sample`.
        model: What the inputs are for.
        names: Those of its inputs, if its `forward` does not show them.

    Returns:
        `None` if there is no such function, or if the model has axes: the config's, or sizes that follow the photo's.

    Raises:
        InputError: The function fails.
    """
    if not config.preprocess or config.model_axes:
        return None
    run = _preprocess(config, model, names)
    height, width = map(photos.ranges(config).__getitem__, IMAGE_AXES)
    usual = functools.partial(_tried, run, height=height.opt, width=width.opt)
    others = (height.min, width.opt), (height.opt, width.min)
    return usual if all(shapes_of(_tried(run, 1, *size)) == shapes_of(usual(1)) for size in others) else None


def needed_sample(config: Config, model: nn.Module) -> Sample:
    """As `sample_of_preprocess`, for a model that has no other. Raises `InputError` where that gives none."""
    sample = sample_of_preprocess(config, model)
    if sample is None:
        raise InputError(
            "the model has no sample, and preprocess gives one only for inputs of a fixed size.",
            "Give a sample that takes the model's own axes, and their ranges under `axes`.",
        )
    return sample


def postprocessing(config: Config, subject: Subject) -> Postprocessing:
    """`postprocess(output)` takes what the model returns. It also gets the photo if it has a parameter `image`.

    Raises:
        InputError: The config names no function, or one that needs a photo where the program takes none.
    """
    function = user_functions.resolve("postprocess", str(config.postprocess))
    parameter = inspect.signature(function).parameters.get(IMAGE)
    if parameter and parameter.default is parameter.empty and not subject.preprocessing:
        raise InputError(
            f"postprocess takes '{IMAGE}', but the program takes the model's own inputs, and no photo.",
            "Name a function under `preprocess`, or remove that parameter.",
        )
    is_graph = subject.reference is not None

    def run(output: Any, image: Tensor | None) -> Any:
        args, kwargs = _arguments(function, output, is_graph=is_graph)
        return function(*args, **kwargs, **({IMAGE: image} if parameter and image is not None else {}))

    return Postprocessing(run, run)


def _arguments(function: Callable[..., Any], output: Any, *, is_graph: bool) -> tuple[list[Any], dict[str, Any]]:
    """A dict's items go to parameters of their names, and a tuple's to as many. Otherwise the output stays whole."""
    parameters = inspect.signature(function).parameters
    needed = []
    for name, parameter in parameters.items():
        if name != IMAGE and parameter.kind in _POSITIONAL and parameter.default is parameter.empty:
            needed.append(name)
    if isinstance(output, Mapping) and needed and all(name in output for name in needed):
        return [], {name: output[name] for name in needed}
    items = list(output.values()) if is_graph else output
    is_spread = len(needed) > 1 or is_graph
    args = list(items) if is_spread and isinstance(items, list | tuple) and len(items) == len(needed) else [output]
    if len(needed) > len(args):
        raise InputError(
            f"postprocess takes {listing(needed)}, but the model returns a {type(output).__name__} with no such items.",
            f"Take the model's output as one parameter, and the photo as `{IMAGE}`.",
        )
    return (args, {}) if next(iter(parameters), None) != IMAGE else ([], dict(zip(needed, args, strict=False)))


def _preprocess(config: Config, model: nn.Module, names: Sequence[str]) -> Callable[[Tensor], Mapping[str, Any]]:
    function = user_functions.resolve("preprocess", str(config.preprocess))
    has_positions = any(
        parameter.kind in (*_POSITIONAL, parameter.VAR_POSITIONAL)
        for parameter in inspect.signature(model.forward).parameters.values()
    )

    def run(image: Tensor) -> Mapping[str, Any]:
        inputs = function(image.clone())
        if isinstance(inputs, Mapping):
            return inputs
        if not isinstance(inputs, Tensor | tuple | list):
            raise InputError(
                f"preprocess returned a {type(inputs).__name__}.",
                "Return a tensor, or a dict of the model's keyword inputs.",
            )
        args = inputs if isinstance(inputs, tuple) else (inputs,)
        return name_arguments(model, args, {}) if has_positions else dict(zip(names, args, strict=False))

    return run


def _tried(run: Callable[[Tensor], Mapping[str, Any]], batch_size: int, height: int, width: int) -> Mapping[str, Any]:
    try:
        with torch.no_grad():
            return reference.map_tensors(dict(run(photos.drawn(batch_size, height, width))), Tensor.contiguous)
    except (EnginesmithError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"preprocess fails on a photo of {height} by {width} pixels: {summary(error)}{blame(error)}",
            f"{_PHOTO} The ranges of its size are axes.{' and axes.'.join(IMAGE_AXES)}.",
        ) from error


def _kind(tensor: Tensor) -> str:
    dtype = "floats" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
    return f"{tensor.ndim} dimensions of {dtype}"
