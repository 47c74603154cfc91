"""What a measure finds, and what each measure offers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from pipeline.backends.arrays import Array

T = TypeVar("T")

_FOLDS = 8


@dataclass(frozen=True)
class Figure:
    """One measure of one output.

    Attributes:
        output: The output's name. Empty for a metric of all outputs.
        measure: What was measured, in words.
        value: 1 for an output that is the same as the reference's, and less for a worse one.
        budget: The least value that passes.
        part: The class or channel that the value is of, where the worst one decides.
        standard_error: How far other examples of the same kind would move the value.
        is_main: Whether it is held to the user's budget as it stands. The others guard against what the main figure
            of an output cannot see, and have budgets of their own.
    """

    output: str
    measure: str
    value: float
    budget: float
    part: str | None = None
    standard_error: float = 0.0
    is_main: bool = False

    @property
    def margin(self) -> float:
        """How far it is above its budget."""
        return self.value - self.budget

    @property
    def subject(self) -> str:
        """The measure with what it was taken of, for a sentence."""
        if not self.output:
            return self.measure
        place = f"{self.output}, {self.part}" if self.part else self.output
        return f"{self.measure} ({place})"


class Measure(Protocol):
    """Compares one output with the reference's, an example at a time."""

    def add(self, expected: Array, actual: Array) -> None:
        """Count an example. The two have the same shape and no NaN, and are not empty."""

    def figures(self, budget: float | None) -> list[Figure]:
        """What it has found so far. `budget` is the user's, and `None` leaves each figure its default."""

    def unjudged(self, budget: float | None) -> list[str]:
        """The classes or channels that had too few examples to judge."""

    def cost(self) -> float:
        """A smooth error, which tells apart even changes that are too small to tip a decision."""


def jackknife(measure: Callable[[Sequence[T]], float], examples: Sequence[T]) -> float:
    """The standard error of any measure, from how its value moves as each eighth of the examples is left out."""
    folds = min(_FOLDS, len(examples))
    if folds < 2:
        return 0.0
    values = []
    for fold in range(folds):
        values.append(measure([example for index, example in enumerate(examples) if index % folds != fold]))
    if not np.isfinite(values).all():
        return 0.0
    return float(np.std(values)) * math.sqrt(folds - 1)


def main_budget(default: float, budget: float | None) -> float:
    return default if budget is None else budget


def guard_budget(default: float, budget: float | None) -> float:
    """The user's budget is meant for another measure, so it can lower a guard's, but does not raise it."""
    return default if budget is None else min(default, budget)
