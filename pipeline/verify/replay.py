"""Replaying a component's stored samples. This needs neither the model nor torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pipeline.backends import arrays
from pipeline.compare import Errors, noise_floors, softmax_gains, worst_of
from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import format_sizes, sizes_of
from pipeline.errors import StageError, VerificationError
from pipeline.pace import counted
from pipeline.runtime.results import trimmed
from pipeline.runtime.values import RefusedValues
from pipeline.store.samples import Sample
from pipeline.verify.gate import Gate, Measured, assert_precision_serves, make_gate, widened

Run = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_REMEDY = "Rewrite the part that differs, or leave it out with `components`."


def verify_component(
    spec: ComponentSpec,
    run: Run,
    samples: Sequence[Sample],
    ranges: Mapping[str, AxisRange],
    chosen: Mapping[str, float],
    with_own_errors: Callable[[Sample], Sample] | None = None,
) -> dict[str, Any]:
    """Compare a component with PyTorch on every sample, and return the record of that.

    `with_own_errors` is for samples that do not hold PyTorch's own errors. It is called only while one fails.
    """
    samples = _covering(spec, samples, ranges)
    gate = gate_of(spec, samples, chosen)
    assert_precision_serves(spec.name, gate, own_errors(spec, samples), f"precision.{spec.name}")
    remedy = _REMEDY if spec.precision == "fp32" else f"Set precision.{spec.name} to fp32, or leave out that part."
    calls = []
    for sample in counted(samples, "samples compared"):
        try:
            calls.append(measure_sample(spec, run, sample, gate))
        except (StageError, RefusedValues) as error:
            sizes = format_sizes(sizes_of(spec.inputs, sample.shapes))
            raise VerificationError(f"{spec.name} fails at {sizes}, where PyTorch runs.\n  {error}", remedy) from error
    if with_own_errors:
        gate = widened(gate, calls, lambda index: own_errors(spec, [with_own_errors(samples[index])]), chosen)
    if fault := gate.fault(calls):
        raise VerificationError(f"{spec.name} does not match PyTorch in {fault}.", remedy)
    return gate.summary(calls)


def gate_of(spec: ComponentSpec, samples: Sequence[Sample], chosen: Mapping[str, float]) -> Gate:
    references = [sample.outputs for sample in samples]
    precision = "rounded" if spec.rounds_activations else spec.precision
    return make_gate(precision, noise_floors(references), own_errors(spec, samples), chosen, softmax_gains(references))


def measure_sample(spec: ComponentSpec, run: Run, sample: Sample, gate: Gate) -> Measured:
    outputs = {name: arrays.to_numpy(value) for name, value in run(feed_of(spec, sample)).items()}
    return gate.measure_against(sizes_of(spec.inputs, sample.shapes), outputs, sample)


def fault_in(spec: ComponentSpec, run: Run, sample: Sample, gate: Gate) -> str | None:
    try:
        return gate.fault([measure_sample(spec, run, sample, gate)])
    except StageError as error:
        return str(error)


def with_true_rows(spec: ComponentSpec, run: Run) -> Run:
    """An engine's own `run`, with its outputs as its component gives them."""
    return lambda inputs: trimmed(spec.name, spec.outputs, run(inputs))


def feed_of(spec: ComponentSpec, sample: Sample) -> dict[str, Any]:
    return {tensor.name: arrays.cast(sample.inputs[tensor.name], tensor.dtype) for tensor in spec.inputs}


def own_errors(spec: ComponentSpec, samples: Sequence[Sample]) -> list[Measured]:
    return [Measured(sizes_of(spec.inputs, sample.shapes), stored_errors(sample)) for sample in samples]


def stored_errors(sample: Sample) -> dict[str, Errors]:
    """By output, the worst of PyTorch's own errors that a sample and its rankings hold."""
    records = [sample.own_errors, *(ranking.own_errors for ranking in sample.rankings)]
    names = [name for record in records for name in record]
    return {name: worst_of(Errors.from_json(record[name]) for record in records if name in record) for name in names}


def _covering(spec: ComponentSpec, samples: Sequence[Sample], ranges: Mapping[str, AxisRange]) -> list[Sample]:
    """The samples within the profile. A range that was widened after the export has no reference, and is refused."""
    sizes = [sizes_of(spec.inputs, sample.shapes) for sample in samples]
    for axis, accepted in ranges.items():
        least = min(sampled[axis] for sampled in sizes)
        most = max(sampled[axis] for sampled in sizes)
        if accepted.min < least or accepted.max > most:
            raise VerificationError(
                f"{spec.name} was exported for {axis} {least}..{most}, but the metadata gives {accepted}.",
                "Export again with that range under `axes`.",
            )
    within = [
        sample
        for sample, sampled in zip(samples, sizes, strict=True)
        if all(ranges[axis].holds(sampled[axis]) for axis in sampled)
    ]
    if not within:
        raise VerificationError(
            f"{spec.name} has no sample within the metadata's ranges.", "Export again with those ranges."
        )
    return within
