"""The state that a stream starts from.

An engine has one form of call, but a model's first call often has another: its state is `None`, or has one row for any
batch. So this looks for tensors with which the usual call gives what the untouched model's first call does.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline import compare
from pipeline.contract.tensors import TensorSpec, format_shape, format_sizes
from pipeline.errors import InputError, listing
from pipeline.export import precision, reference
from pipeline.export.axes import Sizes
from pipeline.export.reference import call_model, draw, map_tensors, seed_everything, tensors_in
from pipeline.export.state.explicit import as_sampled, call_untouched, first_arguments, is_declared
from pipeline.export.state.feedback import feed_back
from pipeline.family.recording import Recording, Tensors
from pipeline.family.subject import DeclaredState, Subject
from pipeline.store.samples import Arrays
from pipeline.wiring import buffers, structure
from pipeline.wiring.structure import BUFFERS

logger = logging.getLogger(__name__)

#: For each tensor of the state, so many of the first call's constants are tried, so many times in turn.
_CANDIDATES = 32
_ROUNDS = 3


@dataclass(frozen=True)
class StateTensor:
    #: As an input of the pure model. An axis in its shape keeps its size for as long as a stream lasts.
    spec: TensorSpec
    #: The output that takes its place.
    source: str
    #: With size 1 along each axis.
    initial: Tensor

    def initial_at(self, sizes: Sizes) -> Tensor:
        return self.initial.expand([sizes[size] if isinstance(size, str) else size for size in self.spec.shape])


def initial_state(subject: Subject, recordings: Sequence[Recording], batch_size: int, seed: int) -> list[StateTensor]:
    """The model's state, with the values that it starts from.

    Args:
        subject: From `with_explicit_state`.
        recordings: Calls over the whole range of sizes. The values must serve for the inputs of each.
        batch_size: Where it is no axis.
        seed: The config's.

    Raises:
        InputError: The size of the state is no axis of the model's, or no fixed values stand for its first call.
    """
    state = subject.state
    assert state is not None
    usual = recordings[0]
    seed_everything(seed, "first state")
    own, other = (draw(state.original, batch_size, usual.sizes) for _ in range(2))
    first_calls = [_FirstCall.of(subject, recording, own, seed) for recording in recordings]
    # A sample may give the same values each time, and a state that follows from them would pass for a fixed one.
    altered = replace(usual, inputs=map_tensors(usual.inputs, _altered))
    with contextlib.suppress(*reference.REFUSALS):
        first_calls.append(_FirstCall.of(subject, altered, own, seed))
    sources = feed_back(state, usual.inputs, call_model(subject, usual.inputs)).sources
    specs = {name: _spec(name, recordings) for name in sources}
    shaped = structure.flatten_arguments(usual.inputs)[0]
    loaded = structure.flatten_arguments({BUFFERS: buffers.read(subject.model, state.buffers)})[0]

    def with_value(name: str, value: Tensor) -> StateTensor:
        initial = value.to(shaped[name]).expand(shaped[name].shape)
        for index, size in enumerate(specs[name].shape):
            if isinstance(size, str):
                initial = initial.narrow(index, 0, 1)
        return StateTensor(specs[name], sources[name], initial.clone())

    chosen = {}
    for name in sources:
        is_loaded = name in loaded and _spreads_to(loaded[name], shaped[name])
        chosen[name] = with_value(name, loaded[name] if is_loaded else torch.zeros(()))
    if any(call.fault(chosen) for call in first_calls):
        constants = _constants(state, own, other, max(shaped[name].numel() for name in sources))
        candidates = {}
        for name in sources:
            fitting = [tensor for tensor in constants if _spreads_to(tensor, shaped[name])]
            fitting.sort(key=lambda tensor: -tensor.ndim)
            candidates[name] = [with_value(name, tensor) for tensor in fitting[:_CANDIDATES]]
        chosen = _closest(first_calls[0], chosen, candidates)
    for call in first_calls:
        _assert_stands_for(call, chosen)
    _warn_of_ignored_values(state, own, other)
    return list(chosen.values())


@dataclass(frozen=True)
class _FirstCall:
    """What the untouched model gives as the first call of a stream."""

    subject: Subject
    recording: Recording
    seed: int
    expected: Arrays

    @classmethod
    def of(cls, subject: Subject, recording: Recording, own: Mapping[str, Any], seed: int) -> _FirstCall:
        assert subject.state is not None
        seed_everything(seed, "first call")
        result = _call_first(subject.state, as_sampled(recording.inputs, own))
        return cls(subject, recording, seed, precision.stored(structure.flatten_result(result)[0]))

    def errors(self, state: Mapping[str, StateTensor]) -> dict[str, compare.Errors]:
        """Those of the pure model, started from this state."""
        initial = {name: tensor.initial_at(self.recording.sizes) for name, tensor in state.items()}
        seed_everything(self.seed, "first call")
        result = call_model(self.subject, with_tensors(self.subject, self.recording.inputs, initial))
        actual = precision.stored(structure.flatten_result(result)[0])
        floors = compare.noise_floors([self.expected])
        return {name: compare.measure(actual[name], value, floors[name]) for name, value in self.expected.items()}

    def fault(self, state: Mapping[str, StateTensor]) -> str | None:
        """The name of an output that differs."""
        limits = compare.limits_for("fp32")
        return next((name for name, errors in self.errors(state).items() if limits.breach(errors)), None)


def with_tensors(subject: Subject, arguments: Mapping[str, Any], changed: Tensors) -> dict[str, Any]:
    """The arguments with some of their tensors replaced by name."""
    tensors, template = structure.flatten_arguments(arguments)
    return {name: structure.rebuild(part, {**tensors, **changed}, subject.model) for name, part in template.items()}


def _altered(tensor: Tensor) -> Tensor:
    """Fractions stay fractions. Integers only change places, so that an index stays within its table."""
    return tensor / 2 + 0.25 if tensor.is_floating_point() else tensor.roll(1)


def _call_first(state: DeclaredState, chunk: Mapping[str, Any]) -> Any:
    with buffers.preserved(state.original.model, state.buffers):
        return call_untouched(state, first_arguments(state, chunk))


def _spec(name: str, recordings: Sequence[Recording]) -> TensorSpec:
    tensors = [structure.flatten_arguments(recording.inputs)[0][name] for recording in recordings]
    axes = {tuple(recording.sizes[axis] for recording in recordings): axis for axis in recordings[0].sizes}
    shape: list[int | str] = []
    for sizes in zip(*(tensor.shape for tensor in tensors), strict=True):
        if len(set(sizes)) == 1:
            shape.append(sizes[0])
        elif sizes in axes:
            shape.append(axes[sizes])
        else:
            other = next(index for index, size in enumerate(sizes) if size != sizes[0])
            raise InputError(
                f"the state '{name.removeprefix(f'{BUFFERS}.')}' has the shape {format_shape(tensors[0].shape)} at "
                f"{format_sizes(recordings[0].sizes)}, but {format_shape(tensors[other].shape)} at "
                f"{format_sizes(recordings[other].sizes)}.",
                "Each size of the state must be fixed, or be the batch or another axis. Narrow `axes` to the sizes "
                "at which it is.",
            )
    return TensorSpec(name, str(tensors[0].dtype).removeprefix("torch."), tuple(shape))


def _spreads_to(tensor: Tensor, wanted: Tensor) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(wanted.shape), strict=False)
    return tensor.ndim <= wanted.ndim and all(size in (1, other) for size, other in sizes)


class _Watch(TorchFunctionMode):
    """Keeps a copy of each small tensor that an operator is given."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most
        self.seen: list[Tensor] = []

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.seen += [tensor.detach().clone() for tensor in tensors_in([args, kwargs]) if tensor.numel() <= self.most]
        return func(*args, **kwargs or {})


def _constants(
    state: DeclaredState, chunk: Mapping[str, Any], other_chunk: Mapping[str, Any], most: int
) -> list[Tensor]:
    """The tensors that a first call uses whatever its inputs are. A learned first state is among them."""
    with _Watch(most) as watch:
        _call_first(state, chunk)
    with _Watch(most) as other_watch:
        _call_first(state, other_chunk)
    constants: list[Tensor] = []
    for tensor, other in zip(watch.seen, other_watch.seen, strict=False):
        if buffers.is_same(tensor, other) and not any(buffers.is_same(tensor, known) for known in constants):
            constants.append(tensor)
    return constants


def _closest(
    call: _FirstCall, start: Mapping[str, StateTensor], candidates: Mapping[str, Sequence[StateTensor]]
) -> dict[str, StateTensor]:
    """Give one tensor at a time the candidate that brings the call closest. All combinations would be too many."""

    def distance(state: Mapping[str, StateTensor]) -> float:
        try:
            return sum(errors.relative for errors in call.errors(state).values())
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return float("inf")

    best = dict(start)
    for _ in range(_ROUNDS):
        for name, tensors in candidates.items():
            best = min([best, *(best | {name: tensor} for tensor in tensors)], key=distance)
        if not call.fault(best):
            break
    return best


def _assert_stands_for(call: _FirstCall, state: Mapping[str, StateTensor]) -> None:
    output = call.fault(state)
    if output:
        names = [name.removeprefix(f"{BUFFERS}.") for name in state]
        raise InputError(
            f"a stream starts from fixed values of {listing(names)}, but none were found that give what the model's "
            f"first call does: '{output}' differs at {format_sizes(call.recording.sizes)}.",
            "Have the first call compute as the others do, from a state that does not depend on the inputs. To treat "
            "it apart, keep a flag in the state and choose with torch.where. Declare every buffer that a call changes.",
        )


def _warn_of_ignored_values(state: DeclaredState, chunk: Mapping[str, Any], other_chunk: Mapping[str, Any]) -> None:
    """A sample that always gives the same state may mean it as the first one."""
    given = structure.flatten_arguments(chunk)[0]
    again = structure.flatten_arguments(other_chunk)[0]
    required = structure.flatten_arguments(first_arguments(state, chunk))[0]
    for name, tensor in given.items():
        if is_declared(state, name) and name in required and tensor.any() and torch.equal(tensor, again[name]):
            logger.warning(
                "a session starts '%s' from zeros, not from the sample's values. For another start, give that "
                "argument of forward a default",
                name,
            )
