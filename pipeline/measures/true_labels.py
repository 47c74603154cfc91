"""What a photo truly shows, and how much of the reference's accuracy on that a model keeps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pipeline.backends.arrays import Array
from pipeline.measures.average_precision import Targets
from pipeline.measures.figures import Figure, jackknife, main_budget

T = TypeVar("T")

#: In a true mask, a pixel of which nothing is known.
UNLABELLED = -1
_BUDGET = 0.95


@dataclass(frozen=True)
class TrueLabels:
    """One photo's, with the model's own numbers for the classes. They are made only for a model that needs them."""

    #: The width and the height of the photo as the model, or its `preprocess`, gets it.
    size: tuple[int, int]
    #: In those pixels.
    objects: Callable[[], Targets]
    #: `mask(height, width)` has the class of each pixel.
    mask: Callable[[int, int], Array]


@dataclass(frozen=True)
class OnTrueLabels:
    output: str
    measure: str
    #: The measure of the reference, and that of the other side.
    reference: float
    value: float
    #: Of the share that is kept.
    standard_error: float

    @classmethod
    def measured(
        cls, output: str, measure: str, function: Callable[[Sequence[T]], float], photos: Sequence[tuple[T, T]]
    ) -> OnTrueLabels:
        """`function` gives the measure of some photos' results. Each photo has the reference's, and the other's."""

        def of_both(some: Sequence[tuple[T, T]]) -> tuple[float, float]:
            return function([before for before, _ in some]), function([after for _, after in some])

        return cls(output, measure, *of_both(photos), jackknife(lambda some: _kept(*of_both(some)), photos))

    def figure(self, budget: float | None) -> Figure:
        return Figure(
            self.output,
            f"share that is kept of the fp32 model's {self.measure} on the true labels",
            _kept(self.reference, self.value),
            main_budget(_BUDGET, budget),
            standard_error=self.standard_error,
            is_main=True,
        )


def _kept(reference: float, value: float) -> float:
    return value / reference if value < reference else 1.0
