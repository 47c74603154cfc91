"""The figures of some outputs on some batches: by the measures that the outputs call for, or by the user's metric."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import SupportsFloat

from pipeline import log
from pipeline.config.schema import QualityConfig
from pipeline.data.batches import Batch
from pipeline.errors import InputError
from pipeline.family.subject import Subject
from pipeline.loading import user_functions
from pipeline.measures.comparison import Comparison, Outputs, deciding
from pipeline.measures.figures import Figure, main_budget
from pipeline.measures.ranked import RankedOutputs
from pipeline.measures.true_labels import OnTrueLabels, TrueLabels
from pipeline.measures.values import CLOSENESS_BUDGET, ChannelError
from pipeline.quality.metric import MetricInputs
from pipeline.runtime.values import RefusedValues

_METRIC_BUDGET = 0.99
#: A model that does no better on the true labels finds none of them, so that any share of it is luck.
_LEAST_ACCURACY = 0.01


@dataclass(frozen=True)
class Score:
    figures: Sequence[Figure]
    #: The names of those that were judged.
    outputs: Sequence[str]
    examples: int
    #: By output, the classes or channels that had too few examples to judge.
    unjudged: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: By output, the error in each of a policy's dimensions.
    dimensions: Mapping[str, Sequence[ChannelError]] = field(default_factory=dict)
    on_true_labels: OnTrueLabels | None = None

    @property
    def deciding(self) -> Figure:
        return deciding(self.figures)


class Evaluator:
    """Scores a model's outputs against the untouched model's.

    Args:
        subject: The model.
        settings: The budget and any metric.
        folder: Where outputs wait for a metric, in a file that has no name.
        ranked: Those of its outputs that are ranked lists.
        is_search: Whether a metric's standard error is wanted, which takes several more calls.
    """

    def __init__(
        self,
        subject: Subject,
        settings: QualityConfig,
        folder: Path,
        ranked: Sequence[RankedOutputs] = (),
        *,
        is_search: bool = False,
    ) -> None:
        self._subject = subject
        self._settings = settings
        self._folder = folder
        self._ranked = ranked
        self._is_search = is_search
        self._metric = user_functions.resolve("quality.metric", settings.metric) if settings.metric else None

    def score(self, batches: Sequence[Batch], expected: Iterable[Outputs], actual: Iterable[Outputs]) -> Score:
        """`expected` and `actual` give each example's outputs, and are read in step.

        Raises:
            InputError: The metric fails, or there is nothing to judge.
        """
        examples = [example for batch in batches for example in batch.examples]
        try:
            if self._metric is None:
                return self._by_measures(expected, actual, batches)
            return self._by_metric(self._metric, expected, actual, examples)
        except RefusedValues:
            # The fp32 model took these batches, so the fault is not the data's.
            measure = "quality of a model that gives NaN or fails a check of its own"
            least = main_budget(_METRIC_BUDGET if self._metric else CLOSENESS_BUDGET, self._settings.min)
            return Score([Figure("", measure, -math.inf, least, is_main=True)], [], len(examples))

    def cost(self, expected: Iterable[Outputs], actual: Iterable[Outputs]) -> float:
        """A smooth error for ranking small changes, by the built-in measures whether or not there is a metric."""
        try:
            return self._compared(expected, actual).cost()
        except RefusedValues:
            return math.inf

    def _compared(
        self, expected: Iterable[Outputs], actual: Iterable[Outputs], truths: Sequence[TrueLabels] = ()
    ) -> Comparison:
        comparison = Comparison(self._subject.readings, self._subject.dimensions, self._subject.labels, self._ranked)
        for (before, after), truth in itertools.zip_longest(zip(expected, actual, strict=True), truths):
            comparison.add(before, after, truth)
        return comparison

    def _by_metric(
        self,
        metric: Callable[..., SupportsFloat],
        expected: Iterable[Outputs],
        actual: Iterable[Outputs],
        examples: list[object],
    ) -> Score:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            inputs = MetricInputs(metric, file)
            for before, after, example in zip(expected, actual, examples, strict=True):
                inputs.add(before, after, example)
            figure = Figure(
                output="",
                measure=Path(str(self._settings.metric)).name,
                value=inputs.value(),
                budget=main_budget(_METRIC_BUDGET, self._settings.min),
                standard_error=inputs.standard_error() if self._is_search else 0.0,
                is_main=True,
            )
        return Score([figure], inputs.outputs, len(examples))

    def _by_measures(self, expected: Iterable[Outputs], actual: Iterable[Outputs], batches: Sequence[Batch]) -> Score:
        examples = sum(len(batch.examples) for batch in batches)
        comparison = self._compared(expected, actual, [truth for batch in batches for truth in batch.truths])
        figures = comparison.figures(self._settings.min)
        if not any(figure.is_main for figure in figures):
            raise InputError(
                f"the model finds nothing in any of {examples} examples, so there is no quality to measure.",
                "Give data in which it finds something.",
            )
        on_true_labels = comparison.on_true_labels()
        if on_true_labels:
            _assert_finds_some(on_true_labels)
            figures.append(on_true_labels.figure(self._settings.min))
        elif batches[0].truths:
            log.once("true labels", "the model gives no boxes and no mask, so the data's annotations are not used")
        unjudged = comparison.unjudged(self._settings.min)
        return Score(figures, comparison.outputs, examples, unjudged, comparison.dimension_errors(), on_true_labels)


def _assert_finds_some(measured: OnTrueLabels) -> None:
    if measured.reference < _LEAST_ACCURACY:
        raise InputError(
            f"the fp32 model's own {measured.measure} on the true labels is {measured.reference:.4f}, so they say "
            "nothing of its quality.",
            "List the model's classes in order under `labels`, by the names of the data's categories, and check that "
            "it gives boxes as x1, y1, x2, y2. Or give the images without their annotations.",
        )
