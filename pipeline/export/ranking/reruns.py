"""Computing a sample again in PyTorch, under a mode that changes its choices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.errors import EnginesmithError
from pipeline.store.samples import Arrays, Sample

Run = Callable[[], Arrays]

#: What a model raises for choices that it cannot go on with.
_REFUSALS = (RuntimeError, ValueError, TypeError, AssertionError, IndexError, EnginesmithError)


@dataclass(frozen=True)
class Reruns:
    """Ways to compute one sample. Each gives the same whenever it is called."""

    #: As the sample's outputs were computed.
    exact: Run
    #: With the rounding of an engine.
    inexact: Run


#: Gives the samples with what near ties allow in them, from their reruns and the engine's precision.
Search = Callable[[Sequence[Sample], Sequence[Reruns], str], Sequence[Sample]]


def attempt(run: Run, mode: contextlib.AbstractContextManager[object] | None = None) -> Arrays:
    """The outputs of a run under a mode, or none if it fails. Such a run allows a result nothing more."""
    try:
        with mode or contextlib.nullcontext():
            return run()
    except _REFUSALS:
        return {}
