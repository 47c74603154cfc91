"""Chooses the measures of each output, and gathers what they find."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.channels import masked
from pipeline.measures.classes import Integers, Logits, Span
from pipeline.measures.detections import DetectionMeasure
from pipeline.measures.figures import Figure, Measure, main_budget
from pipeline.measures.masks import MaskMeasure, is_mask
from pipeline.measures.objects import NAMES, has_lost_numbers, holds_detections
from pipeline.measures.ranked import RankedMeasure, RankedOutputs
from pipeline.measures.readings import Reading
from pipeline.measures.true_labels import OnTrueLabels, TrueLabels
from pipeline.measures.undeclared import Undeclared
from pipeline.measures.values import CLOSENESS_BUDGET, ChannelError, Embeddings, Values

#: One example's outputs, by name, without the batch's dimension.
Outputs = Mapping[str, Array]

_EMBEDDINGS = ("sentence_embedding", "text_embeds", "image_embeds", "embeddings")
_SPANS = ("start_logits", "end_logits")
#: What transformers' models give beside their answer: steps on the way to it.
_INTERMEDIATE = re.compile(r"last_hidden_state|hidden_states|pooler_output|attentions|extract_features")
#: So many logits are hardly regressions or separate labels, and one of them need only not be lost.
_MANY_CLASSES = 100
_MANY_CLASSES_BUDGET = 0.4


class Comparison:
    """Compares all of a model's outputs with a reference's, and keeps of an example no more than a detector's boxes.

    Args:
        readings: By output, how it is read, where that is known.
        dimensions: For a policy's actions, by output, the label of each index of the last axis.
        labels: The names of a detector's or a segmenter's classes.
        ranked: The other outputs that are ranked lists.
    """

    def __init__(
        self,
        readings: Mapping[str, Reading] | None = None,
        dimensions: Mapping[str, Sequence[str]] | None = None,
        labels: Sequence[str] = (),
        ranked: Sequence[RankedOutputs] = (),
    ) -> None:
        self._readings = readings or {}
        self._dimensions = dimensions or {}
        self._labels = labels
        self._measures: dict[str, list[Measure]] = {}
        self._detections: DetectionMeasure | None = None
        self._ranked = [RankedMeasure(outputs) for outputs in ranked]
        self._masks: dict[str, MaskMeasure] = {}
        #: By output, what made an example incomparable.
        self._faults: dict[str, str] = {}

    @property
    def outputs(self) -> list[str]:
        """The names of those that were judged."""
        return [*(NAMES if self._detections else ()), *self._masks, *self._measures]

    def add(self, expected: Outputs, actual: Outputs, truth: TrueLabels | None = None) -> None:
        """Count one example. Floats are of a type that NumPy has."""
        if holds_detections(expected) and expected["scores"].ndim == 1:
            expected, actual = self._add_detections(expected, actual, truth)
        for ranked in self._ranked:
            expected, actual = ranked.add(expected, actual)
        for name, before in expected.items():
            fault = fault_of(before, actual.get(name))
            if fault:
                self._faults.setdefault(name, fault)
            elif is_mask(name, before):
                self._masks.setdefault(name, MaskMeasure(name, self._labels)).add(before, actual[name], truth)
            elif before.size:
                if name not in self._measures:
                    self._measures[name] = self._measures_for(name, before, expected.keys())
                for measure in self._measures[name]:
                    measure.add(before, actual[name])

    def figures(self, budget: float | None = None) -> list[Figure]:
        """All that was found. `budget` is the user's, and `None` leaves each figure its default."""
        least = main_budget(CLOSENESS_BUDGET, budget)
        figures = [
            Figure(name, "closeness", -math.inf, least, fault, is_main=True) for name, fault in self._faults.items()
        ]
        for of_photos in self._of_photos:
            found = of_photos.figures(budget)
            if not found:
                return figures  # With nothing found, no other output speaks for the model.
            figures += found
        for ranked in self._ranked:
            figures += ranked.figures(budget)
        for measures in self._measures.values():
            for measure in measures:
                figures += measure.figures(budget)
        return figures

    def on_true_labels(self) -> OnTrueLabels | None:
        """Where the examples had true labels, and the model gives boxes or a mask."""
        return self._of_photos[0].on_true_labels() if self._of_photos else None

    def unjudged(self, budget: float | None = None) -> dict[str, list[str]]:
        """By output, the classes or channels that had too few examples to judge."""
        found: dict[str, list[str]] = {}
        for of_photos in self._of_photos:
            found |= of_photos.unjudged(budget)
        for name, measures in self._measures.items():
            parts = [part for measure in measures for part in measure.unjudged(budget)]
            if parts:
                found[name] = parts
        return found

    def dimension_errors(self) -> dict[str, list[ChannelError]]:
        """By output, the error in each of a policy's dimensions."""
        found = {}
        for name in self._dimensions:
            for measure in self._measures.get(name, ()):
                if isinstance(measure, Values):
                    found[name] = measure.by_channel()
        return found

    def cost(self) -> float:
        """A smooth error of all outputs, for ranking small changes."""
        if self._faults:
            return math.inf
        others = [measure for measures in self._measures.values() for measure in measures]
        costs = [measure.cost() for measure in self._of_photos] + [measure.cost() for measure in self._ranked]
        return sum(costs) + sum(measure.cost() for measure in others)

    @property
    def _of_photos(self) -> list[DetectionMeasure | MaskMeasure]:
        return [*filter(None, [self._detections]), *self._masks.values()]

    def _add_detections(self, expected: Outputs, actual: Outputs, truth: TrueLabels | None) -> tuple[Outputs, Outputs]:
        """Returns the other outputs. Of one with a row for each detection, the rows that show the same objects."""
        if not holds_detections(actual) or has_lost_numbers(actual):
            self._faults.setdefault("boxes", "which is missing, or has NaN or an infinity")
            return {}, {}
        self._detections = self._detections or DetectionMeasure(self._labels)
        expected_rows, actual_rows = self._detections.add(expected, actual, truth)
        before = {name: values for name, values in expected.items() if name not in NAMES}
        after = dict(actual)
        for name in before.keys() & after.keys():
            if (before[name].shape[:1], after[name].shape[:1]) == (expected["scores"].shape, actual["scores"].shape):
                before[name] = before[name][expected_rows]
                after[name] = after[name][actual_rows]
        return before, after

    def _measures_for(self, name: str, first: Array, names: Collection[str]) -> list[Measure]:
        if first.dtype.kind != "f":
            return [Integers(name, first)]
        if name in self._dimensions:
            return [Values(name, Reading(labels=self._dimensions[name]), first, one_unit=True)]
        if name in _SPANS and first.ndim == 1:
            return [Span(name, Reading("softmax"), first)]
        if name.startswith("logits_per_") and {"text_embeds", "image_embeds"} <= set(names):
            return []  # The products of the two, between examples that share a batch by chance.
        reading = self._readings.get(name)
        may_be_features = first.ndim > 0 and (reading is None or reading.activation is None)
        if may_be_features and name in _EMBEDDINGS:
            return [Embeddings(name, first, is_main=True)]
        if may_be_features and _INTERMEDIATE.search(name):
            return [Embeddings(name, first, is_main=_is_answer(name, names))]
        if reading and -max(first.ndim, 1) <= reading.axis < 0:
            return _declared(name, reading, first)
        if name == "logits" and first.ndim in (1, 2) and first.shape[-1] > 1:
            return _named_logits(name, first)
        return [Undeclared(name, first)]


def deciding(figures: Iterable[Figure]) -> Figure:
    """The figure that speaks for all: the one furthest below its budget, or else the main one nearest to it."""
    candidates = [figure for figure in figures if figure.is_main or figure.margin < 0]
    return min(candidates, key=lambda figure: figure.margin)


def fault_of(expected: Array, actual: Array | None) -> str | None:
    """Why an output cannot be compared, if it cannot."""
    if actual is None:
        return "which is missing"
    if actual.shape != expected.shape:
        return "which has another shape"
    is_finite = np.isfinite(expected) & np.isfinite(actual)
    if not is_finite.all() and not (is_finite | masked(expected, actual)).all():
        return "which has NaN or an infinity"
    return None


def _declared(name: str, reading: Reading, first: Array) -> list[Measure]:
    if reading.activation is None:
        return [Values(name, reading, first)]
    if first.ndim and first.shape[reading.axis] > 1:
        return [Logits(name, reading, first)]
    # A lone score ranks its examples, even where all of them are far below a half.
    return [Logits(name, Reading("sigmoid", reading.axis, reading.labels), first), Values(name, reading, first)]


def _named_logits(name: str, first: Array) -> list[Measure]:
    """Most likely a softmax follows, but they may be separate labels, or regressions."""
    top = Logits(name, Reading("softmax"), first)
    if first.shape[-1] > _MANY_CLASSES:
        return [top, Undeclared(name, first, guard=_MANY_CLASSES_BUDGET)]
    labels = Logits(name, Reading("sigmoid"), first, is_guess=True)
    return [top, labels, Undeclared(name, first, guard=CLOSENESS_BUDGET)]


def _is_answer(name: str, names: Collection[str]) -> bool:
    """Whether a model with no head gives this as its result."""
    if not all(_INTERMEDIATE.search(other) for other in names):
        return False
    return name == "last_hidden_state" or "last_hidden_state" not in names
