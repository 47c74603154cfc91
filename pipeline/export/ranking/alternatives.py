"""Which elements of an integer output a near tie may change, such as a pixel between two classes, and to what."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from pipeline.export.ranking.nudging import Nudging
from pipeline.export.ranking.reruns import Reruns, attempt
from pipeline.export.ranking.totals import leeway_of_totals
from pipeline.pace import counted
from pipeline.store.samples import Arrays, Sample

#: A sample keeps only a part of a larger output, and each run takes long.
_MOST_ELEMENTS = 1 << 22


@dataclasses.dataclass(frozen=True)
class _Found:
    #: As in `Sample`, for the outputs of which they are known.
    alternatives: Arrays
    totals: Collection[str] = ()
    #: Whether the model makes integers of floats at all.
    has_steps: bool = True


def with_alternatives(samples: Sequence[Sample], reruns: Sequence[Reruns], precision: str) -> Sequence[Sample]:
    """Note with each sample where its integers and booleans may differ. Everywhere else, they then must not.

    Args:
        samples: With their whole outputs.
        reruns: For each sample.
        precision: The engine's, as `compare.limits_for` takes it.

    Returns:
        The samples with their `alternatives`. An output has none if near ties do not explain what rounding does to it
        in PyTorch itself, in any sample.
    """
    names = {name for name, value in samples[0].outputs.items() if value.dtype.kind in "biu"}
    if not names:
        return samples
    found = []
    has_steps = True
    for sample, rerun in counted(list(zip(samples, reruns, strict=True)), "samples searched for near ties"):
        expected = {name: sample.outputs[name] for name in names if sample.outputs[name].size <= _MOST_ELEMENTS}
        ties = _Found(expected)
        if expected and has_steps:
            ties = _alternatives(expected, rerun, precision)
            has_steps = ties.has_steps
        names -= expected.keys() - ties.alternatives.keys()
        found.append(ties)
    return [
        dataclasses.replace(
            sample, alternatives=_only(names, ties.alternatives), totals=sorted(names.intersection(ties.totals))
        )
        for sample, ties in zip(samples, found, strict=True)
    ]


def _alternatives(expected: Arrays, reruns: Reruns, precision: str) -> _Found:
    watching = Nudging(0, precision)
    rounded = attempt(reruns.inexact, watching)
    upwards = Nudging(1, precision, watching)
    runs = [attempt(reruns.exact, upwards)]
    if upwards.has_unknown_step:
        return _Found({})
    modes = [upwards]
    if upwards.has_monotone:
        modes.append(Nudging(-1, precision, watching))
        runs.append(attempt(reruns.exact, modes[-1]))
    has_steps = upwards.has_best or upwards.has_monotone
    leeways = leeway_of_totals(expected, reruns.exact, modes, runs) if has_steps and upwards.sums else {}
    alternatives = {}
    for name, value in expected.items():
        if any(name not in outputs or outputs[name].shape != value.shape for outputs in (rounded, *runs)):
            continue
        if name in leeways:
            other = np.asarray(value + leeways[name])
            is_unexplained = np.abs(rounded[name].astype(np.int64) - value) > leeways[name]
        else:
            other = np.where(runs[0][name] != value, runs[0][name], runs[-1][name])
            is_unexplained = (rounded[name] != value) & (other == value)
        if not is_unexplained.any():
            alternatives[name] = other
    return _Found(alternatives, leeways.keys(), has_steps)


def _only(names: Collection[str], outputs: Arrays) -> Arrays:
    return {name: outputs[name] for name in sorted(outputs) if name in names}
