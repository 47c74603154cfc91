"""The long stream that a bundle stores: the untouched model's results for uneven chunks, and PyTorch's own error."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import random
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline import compare
from pipeline.compare import Errors
from pipeline.config import Config
from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange
from pipeline.errors import EnginesmithError, InputError, summary
from pipeline.export import arithmetic, precision, reference, sample_budget, sampling
from pipeline.export.axes import Sizes, sample_sizes
from pipeline.export.capture import record
from pipeline.export.frames import blame
from pipeline.export.program.noise import StandardNoise
from pipeline.export.program.refusal import Untraceable
from pipeline.export.reference import call_model, draw, jittered, seed_everything, tensors_in
from pipeline.export.state.explicit import as_sampled, call_untouched, first_arguments, is_declared
from pipeline.export.state.feedback import assert_alike, feed_back
from pipeline.export.state.initial import StateTensor, with_tensors
from pipeline.export.synthetic import stored_recordings
from pipeline.family.installed import routed
from pipeline.family.recording import Recording, Tensors
from pipeline.family.subject import DeclaredState, Subject
from pipeline.store.samples import Arrays, Sample
from pipeline.store.streams import NOISE, Checkpoint, Stream
from pipeline.wiring import buffers, structure

logger = logging.getLogger(__name__)

#: A stream takes its calls from so many chunks, unless they would fill half of the samples' budget.
_CHUNKS = 16
#: The result of each of the first calls is kept, and then of about so many more.
_FIRST_CALLS = 16
_LATER_CHECKPOINTS = 80

Chunk = Mapping[str, Any]


def reference_stream(
    subject: Subject,
    components: Mapping[str, ComponentSpec],
    tensors: Sequence[StateTensor],
    ranges: Mapping[str, AxisRange],
    config: Config,
) -> Stream:
    """Run the untouched model on a long stream of chunks. It ends early where PyTorch is no reference any more.

    Args:
        subject: From `with_explicit_state`.
        components: The model's, in their precisions.
        tensors: Its state.
        ranges: The sizes that a chunk may have. An axis of the state has one size.
        config: Gives the number of calls and the seed.

    Raises:
        InputError: The state changes its shape within the stream, or the model fails in its first call.
    """
    state = subject.state
    assert state is not None
    recordings = _recorded_chunks(subject, ranges, config)
    sizes = recordings[0].sizes
    sampled = draw(state.original, config.batch.opt, sizes)
    chunks = [as_sampled(recording.inputs, sampled) for recording in recordings]
    orders = _orders(len(chunks), config.state.verify_calls, config.seed)
    try:
        results = _expected(state, chunks, orders)
    except Untraceable:
        return Stream([], [])  # The model draws what no program can, so it gets no session.
    floors = compare.noise_floors([result.outputs for result in results])
    orders = orders[: len(results)]
    pure_chunks = [recording.inputs for recording in recordings]
    with arithmetic.JitteredLookups():
        outputs = _pure_results(subject, tensors, sizes, jittered(pure_chunks), orders)
        moved = _own_errors(outputs, results, floors, strict=True)
    count = _repeatable(moved)
    if count < len(results) and all(math.isfinite(errors.relative) for errors in moved[0].values()):
        logger.warning(
            "the stream is compared for %d calls only: after those, the last bits of its inputs move PyTorch's own "
            "result beyond the limits of fp32",
            sum(map(len, orders[:count])),
        )
        results = results[:count]
        orders = orders[:count]
    own = [{name: compare.as_rounding(error) for name, error in errors.items()} for errors in moved]
    if any(spec.precision != "fp32" for spec in components.values()):
        stand_ins = {
            name: functools.partial(_emulated, subject.parts[name].module, spec, subject.model)
            for name, spec in components.items()
        }
        with routed(subject, stand_ins):
            outputs = _pure_results(subject, tensors, sizes, pure_chunks, orders)
            own = _own_errors(outputs, results, floors, strict=False)
    noted = [sampling.with_own_errors(result, errors) for result, errors in zip(results, own, strict=False)]
    thinned = sample_budget.with_small_outputs(noted)
    checkpoints = [Checkpoint(order, result) for order, result in zip(orders, thinned, strict=True)]
    return Stream([_without_state(state, chunk) for chunk in chunks], checkpoints)


def _recorded_chunks(subject: Subject, ranges: Mapping[str, AxisRange], config: Config) -> Sequence[Recording]:
    """Calls of uneven sizes, with made-up values where the sample's may be private."""
    generator = random.Random(config.seed)
    plan: list[Sizes] = sample_sizes(ranges)
    while len(plan) < _CHUNKS:
        plan.append({name: generator.choice(axis.sizes) for name, axis in ranges.items()})
    recordings: list[Recording] = []
    used = 0
    for index, sizes in enumerate(plan):
        seed_everything(config.seed, "chunk", index)
        inputs = draw(subject, config.batch.opt, sizes)
        used += sum(tensor.nbytes for tensor in tensors_in(inputs))
        if used > sample_budget.BUDGET // 2 and len(recordings) > 1:
            break
        recordings.append(record(subject, inputs, sizes))
    stored = next(stored_recordings(subject, recordings, config.batch.opt, config.seed), None)
    if stored is None:
        raise InputError(
            "a bundle stores a stream of samples, and yours may be private. The model fails on made-up values.",
            "Give `sample` as a function that draws valid inputs from torch's generators, such as torch.rand.",
        )
    return stored


def _orders(chunks: int, calls: int, seed: int) -> list[list[int]]:
    """For each checkpoint, the chunks of the calls that lead to it. Even gaps could miss a fault that has a period."""
    generator = random.Random(seed)
    order = [generator.randrange(chunks) for _ in range(calls)]
    later = range(_FIRST_CALLS + 1, calls)
    drawn = generator.sample(later, min(_LATER_CHECKPOINTS, len(later)))
    ends = sorted({*range(1, min(_FIRST_CALLS, calls) + 1), *drawn, calls})
    return [order[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _results(
    state: DeclaredState, chunks: Sequence[Chunk], orders: Sequence[Sequence[int]]
) -> Generator[Arrays, None, None]:
    """The model's outputs at each checkpoint, as its user would stream it. Its buffers are left as they were."""
    result = None
    held: Tensors = {}
    with buffers.preserved(state.original.model, state.buffers):
        for order in orders:
            for index in order:
                if result is None:
                    arguments = first_arguments(state, chunks[index])
                else:
                    feedback = feed_back(state, chunks[index], result)
                    assert_alike(held or feedback.values, feedback.values, feedback.sources)
                    held = feedback.values
                    arguments = feedback.arguments
                with _fixed_noise():
                    result = call_untouched(state, arguments)
            # An output is named apart from the inputs of a call that has the whole state.
            inputs = structure.flatten_arguments(feed_back(state, chunks[0], result).arguments)[0]
            own = result.result if isinstance(result, structure.WithBuffers) else result
            yield precision.stored(structure.flatten_result(own, inputs)[0])


def _expected(state: DeclaredState, chunks: Sequence[Chunk], orders: Sequence[Sequence[int]]) -> list[Sample]:
    """The results for as long as the model gives any. One with a table of positions comes to its end."""
    results: list[Sample] = []
    try:
        with contextlib.closing(_results(state, chunks, orders)) as stream:
            for outputs in stream:
                for name, value in outputs.items():
                    if np.isnan(value).any():
                        raise ValueError(f"'{name}' is NaN")
                results.append(Sample({}, outputs))
    except EnginesmithError:
        raise
    except reference.REFUSALS as error:
        if not results:
            raise InputError(
                f"the model itself fails in a stream's first call: {summary(error)}{blame(error)}",
                "Check the values that its state starts from.",
            ) from error
        calls = sum(map(len, orders[: len(results)]))
        logger.warning(
            "the stream is compared for %d calls only: after those, PyTorch fails: %s", calls, summary(error)
        )
    return results


def _pure_results(
    subject: Subject,
    tensors: Sequence[StateTensor],
    sizes: Sizes,
    chunks: Sequence[Chunk],
    orders: Sequence[Sequence[int]],
) -> Iterator[Arrays]:
    """The outputs at each checkpoint as a session comes by them: every call is given the whole state."""
    held = {tensor.spec.name: tensor.initial_at(sizes) for tensor in tensors}
    input_names = structure.flatten_arguments(chunks[0])[0].keys()
    for order in orders:
        for index in order:
            with _fixed_noise():
                result = call_model(subject, with_tensors(subject, chunks[index], held))
            outputs = structure.flatten_result(result, input_names)[0]
            held = {tensor.spec.name: outputs[tensor.source] for tensor in tensors}
        yield precision.stored(outputs)


def _fixed_noise() -> StandardNoise:
    return StandardNoise(lambda _, zeros: zeros + NOISE)


def _own_errors(
    results: Iterator[Arrays], expected: Sequence[Sample], floors: Mapping[str, float], *, strict: bool
) -> list[dict[str, Errors]]:
    """The errors of another run in PyTorch, at each checkpoint. They are infinite from where that run fails."""
    found: list[dict[str, Errors]] = []
    with contextlib.suppress(*reference.REFUSALS):
        for outputs in results:
            found.append(sampling.errors_of(outputs, expected[len(found)], floors, strict=strict))
    failed = dict.fromkeys(floors, Errors(math.inf, math.inf, 0.0))
    return found + [failed] * (len(expected) - len(found))


def _repeatable(moved: Sequence[Mapping[str, Errors]]) -> int:
    """How many checkpoints PyTorch itself repeats. In a chaotic model, rounding grows until no two runs agree."""
    for count, errors in enumerate(moved):
        worst = compare.worst_of(errors.values())
        multiple = compare.OWN_ERROR_MULTIPLE
        allowed = dataclasses.replace(worst, relative=multiple * worst.relative, worst=multiple * worst.worst)
        if count and compare.as_rounding(allowed) != allowed:
            return count
    return len(moved)


def _emulated(module: nn.Module, spec: ComponentSpec, model: nn.Module, arguments: dict[str, Any]) -> Any:
    """A component's result in its engine's precision, in the dtypes that its caller expects."""
    assert spec.call is not None
    outputs = precision.emulate(module, spec, structure.flatten_arguments(arguments)[0])
    restored = {name: tensor.to(getattr(torch, spec.call["dtypes"][name])) for name, tensor in outputs.items()}
    return structure.rebuild(spec.call["result"], restored, model)


def _without_state(state: DeclaredState, chunk: Chunk) -> Arrays:
    tensors = structure.flatten_arguments(chunk)[0]
    return precision.stored({name: tensor for name, tensor in tensors.items() if not is_declared(state, name)})
