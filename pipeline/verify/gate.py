"""Judging a set of results against their references."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline import compare
from pipeline.backends.arrays import Array
from pipeline.compare import Errors, Limits
from pipeline.contract.tensors import format_sizes
from pipeline.errors import VerificationError
from pipeline.measures.matching import Tally, errors_in, match
from pipeline.store.samples import Sample


@dataclass(frozen=True)
class Measured:
    """The errors of each output in one call."""

    sizes: Mapping[str, int]
    errors: Mapping[str, Errors]
    #: For the outputs that were matched as sets.
    tallies: Sequence[Tally] = ()
    #: The ranked outputs that have another number of rows than near ties allow.
    unexplained: Sequence[str] = ()
    #: As in `Matched`.
    wrong_values: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Gate:
    """The limits for each output, and the least that counts as its typical size."""

    limits: Mapping[str, Limits]
    floors: Mapping[str, float]
    precision: str
    #: Those of `compare.softmax_gains`.
    gains: Mapping[str, float] = field(default_factory=dict)

    def measure(self, sizes: Mapping[str, int], actual: Mapping[str, Array], expected: Mapping[str, Array]) -> Measured:
        measure = functools.partial(compare.measure, strict=self.precision == "fp32")
        return Measured(sizes, {name: measure(actual[name], expected[name], self.floors[name]) for name in expected})

    def measure_against(self, sizes: Mapping[str, int], actual: Mapping[str, Array], sample: Sample) -> Measured:
        """As `measure`, on the elements that a sample keeps, and with the rows that its near ties allow."""
        matched = match(actual, sample)
        strict = self.precision == "fp32"
        errors = {name: errors_in(matched, name, sample, self.floors[name], strict=strict) for name in matched.expected}
        return Measured(sizes, errors, matched.tallies, matched.unexplained, matched.wrong_values)

    def fault(self, calls: Sequence[Measured]) -> str | None:
        """The tensor that is furthest beyond its limit, and the sizes at which it is."""
        failing = [
            (
                max(errors.relative / self.limits[name].relative, errors.worst / self.limits[name].worst),
                name,
                call,
                breach,
            )
            for call in calls
            for name, errors in call.errors.items()
            if (breach := self.limits[name].breach(errors))
        ]
        if not failing:
            return None
        _, name, call, breach = max(failing, key=lambda found: found[0])
        if name in call.unexplained:
            breach = "it has more or fewer rows than near ties in the ranking allow"
        if name in call.wrong_values:
            breach = f"it differs in {call.wrong_values[name]} of its values where no near tie explains that"
        is_matched = any(name in tally.outputs for tally in call.tallies)
        rows = ", with its rows matched as far as near ties in the ranking allow" if is_matched else ""
        return f"'{name}' at {format_sizes(call.sizes)}{rows}: {breach}"

    def summary(self, calls: Sequence[Measured]) -> dict[str, Any]:
        """What the manifest records of a comparison that passed."""
        return {
            **compare.worst_of(errors for call in calls for errors in call.errors.values()).to_json(),
            "limits": {name: limits.to_json() for name, limits in self.limits.items()},
            "samples": [
                {"sizes": dict(call.sizes), **compare.worst_of(call.errors.values()).to_json()} for call in calls
            ],
            **_as_sets([tally for call in calls for tally in call.tallies]),
        }


def _as_sets(tallies: Sequence[Tally]) -> dict[str, object]:
    record = {
        "outputs": sorted({name for tally in tallies for name in tally.outputs}),
        "rows": sum(tally.rows for tally in tallies),
        "optional_rows": sum(tally.optional for tally in tallies),
        "moved_rows": sum(tally.moved for tally in tallies),
        "new_rows": sum(tally.new for tally in tallies),
    }
    return {"as_sets": record} if tallies else {}


def make_gate(
    precision: str,
    floors: Mapping[str, float],
    own: Sequence[Measured],
    chosen: Mapping[str, float],
    gains: Mapping[str, float] | None = None,
) -> Gate:
    """`own` holds PyTorch's errors in that precision."""
    gains = gains or {}
    worst = {name: compare.worst_of(call.errors[name] for call in own if name in call.errors) for name in floors}
    limits = {name: compare.limits_for(precision, worst[name], chosen, gains.get(name, 1.0)) for name in floors}
    return Gate(limits, floors, precision, gains)


def widened(
    gate: Gate,
    calls: Sequence[Measured],
    own_errors_in: Callable[[int], Iterable[Measured]],
    chosen: Mapping[str, float],
) -> Gate:
    """Widen a gate by PyTorch's own error in one call after another, the failing ones first, until all pass.

    Each call can only widen it further. So it fails exactly what a gate from all calls would, and seldom needs any.

    Args:
        gate: With the least limits.
        calls: What is to be judged.
        own_errors_in: Runs PyTorch to find its own errors in the call with this index.
        chosen: The limits that the config set.
    """
    own: list[Measured] = []
    for index in sorted(range(len(calls)), key=lambda index: gate.fault([calls[index]]) is None):
        if not gate.fault(calls):
            break
        own += own_errors_in(index)
        gate = make_gate(gate.precision, gate.floors, own, chosen, gate.gains)
    return gate


def assert_precision_serves(name: str, gate: Gate, own: Sequence[Measured], setting: str) -> None:
    """A CPU computes narrow graphs in fp32, which would hide an overflow. PyTorch in that precision shows it."""
    errors = compare.worst_of(errors for call in own for errors in call.errors.values())
    precision = gate.precision
    if not (fault := gate.fault(own)) or (precision == "fp32" and compare.as_rounding(errors) == errors):
        return
    if precision == "rounded":
        if not math.isinf(errors.relative):
            return  # What quantization costs is for the quality budget to judge.
        raise VerificationError(f"{name} overflows in PyTorch itself, in {fault}.", f"Set {setting} to bf16 or fp32.")
    if precision == "fp32":
        raise VerificationError(
            f"{name} needs float64, which no engine has: PyTorch itself, in fp32, misses its float64 result for "
            f"{fault}.",
            "Keep that arithmetic outside the `components`, or pass in values that fp32 can hold.",
        )
    # bf16 has the range of fp32, but fewer digits than fp16.
    overflowed = precision == "fp16" and math.isinf(errors.relative)
    raise VerificationError(
        f"{name} is not accurate in {precision}: PyTorch itself, in {precision}, misses its fp32 result for {fault}.",
        f"Set {setting} to {'bf16 or fp32' if overflowed else 'fp32'}.",
    )
