"""Comparisons of the model's final output with the untouched model's: at export, and with its engines attached."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pipeline import compare
from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import PRECISIONS, Metadata
from pipeline.contract.tensors import format_sizes
from pipeline.errors import EnginesmithError, StageError, VerificationError, summary
from pipeline.export import activations, arithmetic, precision, reference
from pipeline.export.axes import Sizes
from pipeline.export.frames import blame
from pipeline.export.ranking.alternatives import with_alternatives
from pipeline.export.ranking.components import as_engine
from pipeline.export.ranking.decisions import Watch
from pipeline.export.ranking.reruns import Reruns, Search
from pipeline.export.ranking.search import with_rankings
from pipeline.family.installed import find_wiring, routed
from pipeline.family.recording import Recorded, Recording
from pipeline.family.subject import Subject
from pipeline.pace import counted
from pipeline.runtime.attach import Run, attached
from pipeline.store.samples import Arrays, Sample
from pipeline.verify.gate import Gate, Measured, assert_precision_serves, make_gate, widened
from pipeline.verify.replay import stored_errors
from pipeline.wiring import structure
from pipeline.wiring.encoders import unfused

_NAME = "the whole model"
_ATTACHED = "with its components attached"
_DIVIDED = "divided into components, in fp32,"
_BETWEEN = (
    "Look between the components: for a tensor that one changes in place for its caller, state that outlives a call, "
    "or code that magnifies small errors."
)

Context = Callable[[], contextlib.AbstractContextManager[object]]


class _Calls:
    """Calls of the whole model. Each gets the same inputs and the same seed every time, and so the same noise."""

    def __init__(self, subject: Subject, cases: Sequence[tuple[Sizes, Mapping[str, object]]], seed: int) -> None:
        self.subject = subject
        self.cases = cases
        self.seed = seed
        self.expected = self.results("")
        self.floors = compare.noise_floors(self.expected)
        self.samples: Sequence[Sample] = [Sample({}, outputs) for outputs in self.expected]

    def allow_near_ties(self, search: Search, precision: str, exactly: Context, as_engines: Context) -> None:
        """From now on, allow what a search finds. Within the contexts, the model computes as their names say."""

        def run(context: Context, index: int) -> Arrays:
            with context():
                return self._result(index, *self.cases[index], "")

        reruns = [
            Reruns(functools.partial(run, exactly, index), functools.partial(run, as_engines, index))
            for index in range(len(self.cases))
        ]
        self.samples = search(self.samples, reruns, precision)

    def results(self, how: str) -> list[Arrays]:
        cases = counted(self.cases, f"calls made of {_NAME} {how or 'in PyTorch'}")
        return [self._result(index, sizes, inputs, how) for index, (sizes, inputs) in enumerate(cases)]

    def measure(self, precision: str, actual: Sequence[Arrays]) -> list[Measured]:
        if any(outputs.keys() != expected.keys() for outputs, expected in zip(actual, self.expected, strict=True)):
            raise VerificationError(
                f"{_NAME} gives {list(actual[0])} when attached, but {list(self.expected[0])} in PyTorch."
            )
        gate = make_gate(precision, self.floors, [], {})
        sizes = (sizes for sizes, _ in self.cases)
        return [gate.measure_against(*case) for case in zip(sizes, actual, self.samples, strict=True)]

    def has_other_integers(self, precision: str, actual: Sequence[Arrays]) -> bool:
        """Whether more of some output's integers differ than the least limits allow."""
        limits = compare.limits_for(precision)
        names = [name for name, value in self.expected[0].items() if value.dtype.kind != "f"]
        calls = self.measure(precision, actual) if names else []
        return any(limits.breach(call.errors[name]) for call in calls for name in names)

    def fp32_gate(self, calls: Sequence[Measured], chosen: Mapping[str, float]) -> Gate:
        """Only a failure is worth the calls that show whether the model magnifies rounding."""
        gate = make_gate("fp32", self.floors, [], chosen)
        return widened(gate, calls, functools.partial(self._rounding_errors, gate), chosen)

    def _rounding_errors(self, gate: Gate, index: int) -> Iterator[Measured]:
        sizes, inputs = self.cases[index]
        trials = [(arithmetic.JitteredLookups(), reference.jittered(inputs)), (arithmetic.ExactSums(), inputs)]
        for mode, given in trials:
            with mode:
                outputs = self._result(index, sizes, given, "")
            moved = gate.measure_against(sizes, outputs, self.samples[index])
            yield Measured(sizes, {name: compare.as_rounding(errors) for name, errors in moved.errors.items()})

    def _result(self, index: int, sizes: Sizes, inputs: Mapping[str, object], how: str) -> Arrays:
        reference.seed_everything(self.seed, "noise", index)
        try:
            tensors = structure.flatten_result(reference.call_model(self.subject, inputs))[0]
        except structure.Unsupported as error:
            raise StageError(
                f"the output of {_NAME} cannot be compared: {error}.",
                "Return tensors, or lists, dicts or dataclasses of them.",
            ) from error
        except MemoryError:
            raise
        except Exception as error:
            place = f"{_NAME} {how or 'in PyTorch'} fails at {format_sizes(sizes)}"
            if isinstance(error, EnginesmithError):
                raise VerificationError(f"{place}: {error.cause}", error.remedy) from error
            raise VerificationError(f"{place}: {summary(error)}{blame(error)}", _BETWEEN) from error
        if not tensors:
            raise StageError(
                f"{_NAME} returns no tensor, so there is nothing to compare.", "Return its result from forward."
            )
        return precision.stored(tensors)


def verify_wiring(subject: Subject, recordings: Sequence[Recording], seed: int, chosen: Mapping[str, float]) -> None:
    """Show at the limits of fp32 that the components, as engines are called, add up to the untouched model.

    Each answers with its recorded result and, like an engine, has no other effect. It must get its recorded inputs.
    """

    def answer(name: str, made: Iterator[tuple[Sizes, Recorded]], arguments: dict[str, object]) -> object:
        sizes, call = next(made, ({}, None))
        given = precision.stored(structure.flatten_arguments(arguments)[0])
        if call is None or given.keys() != call.inputs.keys():
            raise VerificationError(f"it calls {name} in another way than before.", _BETWEEN)
        recorded = precision.stored(call.inputs)
        gate = make_gate("fp32", compare.noise_floors([recorded]), [], chosen)
        differing = {
            key: array for key, array in recorded.items() if not np.array_equal(array, given[key], equal_nan=True)
        }
        if fault := gate.fault([gate.measure(sizes, given, differing)]):
            raise VerificationError(f"{name} gets another {fault}.", _BETWEEN)
        return structure.rebuild(
            call.result, {key: tensor.clone() for key, tensor in call.outputs.items()}, subject.model
        )

    try:
        calls = _Calls(subject, [(recording.sizes, recording.inputs) for recording in recordings], seed)
    except StageError:
        return  # Its output cannot be compared. That is for `verify` to refuse.
    made = {
        name: [(recording.sizes, call) for recording in recordings for call in recording.calls[name]]
        for name in subject.parts
    }
    # What the components left behind is now that of the last call, and no longer follows the inputs.
    with routed(subject, {name: functools.partial(answer, name, iter(made[name])) for name in made}):
        actual = calls.results(_DIVIDED)
    measured = calls.measure("fp32", actual)
    _assert_passes(calls.fp32_gate(measured, chosen), measured, _DIVIDED)


def verify_whole(
    subject: Subject,
    metadata: Metadata,
    components: Mapping[str, ComponentSpec],
    runs: Mapping[str, Run],
    plan: Sequence[Sizes],
    seed: int,
) -> dict[str, Any]:
    """Compare the model with its engines attached, on fresh inputs, and return the record of that."""
    cases = []
    for index, sizes in enumerate(plan):
        reference.seed_everything(seed, "whole", index)
        inputs = reference.draw(subject, metadata.batch_size, sizes)
        cases.append((sizes, subject.stepwise(inputs) if subject.stepwise else inputs))
    return verify_cases(subject, metadata, components, runs, cases, seed)


def verify_cases(
    subject: Subject,
    metadata: Metadata,
    components: Mapping[str, ComponentSpec],
    runs: Mapping[str, Run],
    cases: Sequence[tuple[Sizes, Mapping[str, object]]],
    seed: int,
) -> dict[str, Any]:
    """As `verify_whole`, on the given inputs."""

    def in_pytorch(compute: Callable[..., Mapping[str, torch.Tensor]]) -> contextlib.AbstractContextManager[None]:
        stand_ins = {name: functools.partial(compute, subject.parts[name].module, components[name]) for name in runs}
        return attached(subject.model, find_wiring(subject.wiring), metadata, components, stand_ins)

    def in_reference() -> contextlib.AbstractContextManager[None]:
        """Quantization is simulated within each component, so there the reference is divided too."""
        return in_pytorch(precision.recompute) if metadata.quantize else contextlib.nullcontext()

    with in_reference():
        calls = _Calls(subject, cases, seed)
        chosen = metadata.verify
    narrowest = max((spec.precision for spec in components.values()), key=PRECISIONS.index)
    narrowest = "rounded" if any(spec.rounds_activations for spec in components.values()) else narrowest
    with attached(subject.model, find_wiring(subject.wiring), metadata, components, runs):
        actual = calls.results(_ATTACHED)
    measured = calls.measure(narrowest, actual)
    emulated = actual
    if narrowest == "fp32":
        may_have_ties = bool(make_gate(narrowest, calls.floors, [], chosen).fault(measured))
    else:
        with in_pytorch(precision.emulate), activations.unrounded(), unfused(subject.model), Watch() as watch:
            emulated = calls.results(_ATTACHED)
        may_have_ties = watch.has_ranking
    searches: list[Search] = [with_rankings] if may_have_ties else []
    if any(calls.has_other_integers(narrowest, results) for results in (actual, emulated)):
        searches.append(with_alternatives)
    for search in searches:
        calls.allow_near_ties(search, narrowest, in_reference, functools.partial(in_pytorch, as_engine))
        measured = calls.measure(narrowest, actual)
    if narrowest == "fp32":
        with in_reference():
            gate = calls.fp32_gate(measured, chosen)
    else:
        own = calls.measure(narrowest, emulated)
        own += [Measured(sizes, stored_errors(sample)) for (sizes, _), sample in zip(cases, calls.samples, strict=True)]
        for way in activations.perturbed(calls.expected[0].values()) if narrowest == "rounded" else ():
            with in_reference(), way:
                own += calls.measure(narrowest, calls.results(_ATTACHED))
        gate = make_gate(narrowest, calls.floors, own, chosen, compare.softmax_gains(calls.expected))
        assert_precision_serves(_NAME, gate, own, "the precision of some components")
    _assert_passes(gate, measured, _ATTACHED)
    return gate.summary(measured) | _by_dimension(subject, actual, calls.expected)


def _assert_passes(gate: Gate, calls: Sequence[Measured], how: str) -> None:
    if fault := gate.fault(calls):
        raise VerificationError(f"{_NAME} {how} does not match PyTorch in {fault}.", _BETWEEN)


def _by_dimension(subject: Subject, actual: Sequence[Arrays], expected: Sequence[Arrays]) -> dict[str, object]:
    """The largest absolute error at each index of an output's last dimension."""
    report = {}
    for name, labels in subject.dimensions.items():
        gaps = [
            np.abs(one[name] - other[name]).reshape(-1, other[name].shape[-1])
            for one, other in zip(actual, expected, strict=True)
        ]
        report[name] = {
            label: float(f"{gap:.3g}") for label, gap in zip(labels, np.concatenate(gaps).max(0), strict=False)
        }
    return {"dimensions": report} if report else {}
