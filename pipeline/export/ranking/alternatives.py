"""Which elements of an integer output a near tie may change, such as a pixel between two classes, and to what."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from pipeline.export.ranking.nudging import Nudging
from pipeline.export.ranking.reruns import Reruns, attempt
from pipeline.pace import counted
from pipeline.store.samples import Arrays, Sample

#: A sample keeps only a part of a larger output, and each run takes long.
_MOST_ELEMENTS = 1 << 22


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
        alternatives: Arrays = expected
        if expected and has_steps:
            alternatives, has_steps = _alternatives(expected, rerun, precision)
        names -= expected.keys() - alternatives.keys()
        found.append(alternatives)
    return [
        dataclasses.replace(sample, alternatives=_only(names, alternatives))
        for sample, alternatives in zip(samples, found, strict=True)
    ]


def _alternatives(expected: Arrays, reruns: Reruns, precision: str) -> tuple[Arrays, bool]:
    """Those that are known, and whether the model makes integers of floats at all."""
    watching = Nudging(0, precision)
    rounded = attempt(reruns.inexact, watching)
    upwards = Nudging(1, precision, watching)
    runs = [attempt(reruns.exact, upwards)]
    if upwards.has_unknown_step:
        return {}, True
    if upwards.has_monotone:
        runs.append(attempt(reruns.exact, Nudging(-1, precision, watching)))
    alternatives = {}
    for name, value in expected.items():
        if any(name not in outputs or outputs[name].shape != value.shape for outputs in (rounded, *runs)):
            continue
        other = np.where(runs[0][name] != value, runs[0][name], runs[-1][name])
        if not ((rounded[name] != value) & (other == value)).any():
            alternatives[name] = other
    return alternatives, upwards.has_best or upwards.has_monotone


def _only(names: Collection[str], outputs: Arrays) -> Arrays:
    return {name: outputs[name] for name in sorted(outputs) if name in names}
