"""The measure of a detector: mAP against the reference's own answers, and on the true labels where there are any."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.average_precision import Targets, match, mean_average_precision
from pipeline.measures.decisions import Decisions, Tally
from pipeline.measures.figures import Figure, guard_budget, jackknife, main_budget
from pipeline.measures.objects import Detections, overlaps
from pipeline.measures.readings import label_of
from pipeline.measures.true_labels import OnTrueLabels, TrueLabels

_OUTPUT = "boxes"
_BUDGET = 0.9
_CLASS_BUDGET = 0.8
_SCORE_BUDGET = 0.9
#: A detection with a lower score is no find, whatever the model's own threshold.
_LEAST_SCORE = 0.1
#: A clear find lies this far up the range of the reference's scores. Below, rounding may take it over a threshold.
_CLEAR = 0.25
#: Two boxes that overlap so much show the same object.
_SAME_OBJECT = 0.5
#: Of a photo. COCO counts no more than 100 of a class.
_MOST_DETECTIONS = 1000
_MOST_OF_A_CLASS = 100


class DetectionMeasure:
    """Compares detections as sets, a photo at a time.

    mAP alone is blind to a class that is made up, to one lost class among many, and to scores that shrink together.
    Each of those has a guard.

    Args:
        labels: The names of the classes, if they have any.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._as_given: list[tuple[Detections, Detections]] = []
        self._has_logits = False
        self._truths: list[TrueLabels] = []

    def add(
        self, expected: Mapping[str, Array], actual: Mapping[str, Array], truth: TrueLabels | None
    ) -> tuple[Array, Array]:
        """Count a photo, and return the rows of the two sides that show the same objects."""
        before = Detections.from_outputs(expected)[:_MOST_DETECTIONS]
        after = Detections.from_outputs(actual)[:_MOST_DETECTIONS]
        self._as_given.append((before, after))
        self._has_logits |= bool((before.scores < 0).any())
        if truth:
            self._truths.append(truth)
        is_paired, twins = _twins(before, after)
        return before.rows[is_paired], after.rows[twins]

    def figures(self, budget: float | None) -> list[Figure]:
        """None, if the reference finds nothing."""
        least_score, clear_score = self._score_levels()
        matches = [match(after, _as_targets(before, clear_score)) for before, after in self._photos]
        if not any(len(photo.wanted) for photo in matches):
            return []
        agreement = Figure(
            _OUTPUT,
            "mAP against the fp32 model's answers",
            mean_average_precision(matches),
            main_budget(_BUDGET, budget),
            standard_error=jackknife(mean_average_precision, matches),
            is_main=True,
        )
        figures = [agreement, *self._of_scores(clear_score, budget)]
        classes, tally = self._tally(least_score)
        worst = tally.worst(1 - guard_budget(_CLASS_BUDGET, budget), clear_score - least_score)
        if worst:
            part = label_of(self._labels, int(classes[worst.index]), "class")
            figures.append(
                Figure(_OUTPUT, "share of its objects that the worst class keeps", worst.kept, worst.budget, part)
            )
        return figures

    def on_true_labels(self) -> OnTrueLabels | None:
        if not self._truths:
            return None
        is_in_pixels = any((before.boxes > 2).any() for before, _ in self._photos)
        pairs = []
        for (before, after), truth in zip(self._photos, self._truths, strict=True):
            targets = truth.objects()
            if not is_in_pixels:
                targets = dataclasses.replace(targets, boxes=targets.boxes / np.tile(truth.size, 2))
            pairs.append((match(_as_coco_counts(before), targets), match(_as_coco_counts(after), targets)))
        return OnTrueLabels.measured(_OUTPUT, "mAP", mean_average_precision, pairs)

    def unjudged(self, budget: float | None) -> dict[str, list[str]]:
        least_score, clear_score = self._score_levels()
        classes, tally = self._tally(least_score)
        rare = tally.too_rare(1 - guard_budget(_CLASS_BUDGET, budget), clear_score - least_score)
        names = [label_of(self._labels, int(classes[index]), "class") for index in rare if index < len(classes)]
        return {_OUTPUT: names} if names else {}

    def cost(self) -> float:
        """How far each of the reference's detections is from the nearest of its class, weighted by its score."""
        total = 0.0
        weight = 0.0
        for before, after in self._photos:
            distances = 1 - _overlaps_in_class(before, after) + np.abs(before.scores[:, None] - after.scores)
            total += float((before.scores * distances.min(1, initial=1.0)).sum())
            weight += float(before.scores.sum())
        return total / weight if weight else 0.0

    @property
    def _photos(self) -> list[tuple[Detections, Detections]]:
        """Both sides of each. Where the reference has a negative score, all are logits, and become probabilities."""
        if not self._has_logits:
            return self._as_given
        return [(_after_sigmoid(before), _after_sigmoid(after)) for before, after in self._as_given]

    def _score_levels(self) -> tuple[float, float]:
        """The least score of a find, and that of a clear one."""
        scores = np.concatenate([before.scores for before, _ in self._photos])
        least = max(float(scores.min(initial=np.inf)), _LEAST_SCORE) if scores.size else _LEAST_SCORE
        return least, least + _CLEAR * (float(scores.max(initial=least)) - least)

    def _of_scores(self, clear_score: float, budget: float | None) -> list[Figure]:
        error = 0.0
        size = 0.0
        for before, after in self._photos:
            clear = before[before.scores >= clear_score]
            is_paired, twins = _twins(clear, after)
            error += float(np.abs(clear.scores[is_paired] - after.scores[twins]).sum())
            size += float(clear.scores[is_paired].sum())
        if not size:
            return []
        return [
            Figure("scores", "closeness (1 - relative error)", 1 - error / size, guard_budget(_SCORE_BUDGET, budget))
        ]

    def _tally(self, least_score: float) -> tuple[Array, Tally]:
        """The labels, and a tally with a class for each. Its last class is that of an object which one side lacks."""
        named = np.arange(len(self._labels))
        classes = np.unique(np.concatenate([named, *(side.labels for photo in self._photos for side in photo)]))
        tally = Tally()
        for before, after in self._photos:
            expected, found_again = _decisions(before, after, classes, least_score)
            actual, found_before = _decisions(after, before, classes, least_score)
            tally.add(_joined(expected, found_before), _joined(found_again, actual), len(classes) + 1)
        return classes, tally


def _after_sigmoid(found: Detections) -> Detections:
    return dataclasses.replace(found, scores=(1 + np.tanh(found.scores / 2)) / 2)


def _as_targets(found: Detections, clear_score: float) -> Targets:
    return Targets(found.boxes, found.labels, found.scores < clear_score, np.zeros(len(found.scores), bool))


def _as_coco_counts(found: Detections) -> Detections:
    places = np.tril(found.labels[:, None] == found.labels).sum(1)
    return found[places <= _MOST_OF_A_CLASS]


def _overlaps_in_class(first: Detections, second: Detections) -> Array:
    return overlaps(first.boxes, second.boxes) * (first.labels[:, None] == second.labels)


def _twins(first: Detections, second: Detections) -> tuple[Array, Array]:
    """Which of the first show an object that the second do too, and for each of those the nearest of the second."""
    shared = _overlaps_in_class(first, second)
    is_paired = shared.max(1, initial=0.0) >= _SAME_OBJECT
    nearness = np.where(shared >= _SAME_OBJECT, shared - np.abs(first.scores[:, None] - second.scores), -np.inf)
    return is_paired, nearness[is_paired].argmax(1) if is_paired.any() else np.zeros(0, np.int64)


def _decisions(own: Detections, other: Detections, classes: Array, least_score: float) -> tuple[Decisions, Decisions]:
    """One side's finds, each weighted by its lead over the least score, and what the other side makes of them."""
    finds = own[own.scores >= least_score]
    indices = np.searchsorted(classes, finds.labels)
    is_paired, _ = _twins(finds, other)
    answered = Decisions(np.where(is_paired, indices, len(classes)), np.zeros(len(indices)))
    # A model may give all of its finds one score.
    return Decisions(indices, finds.scores - least_score + 1e-6), answered


def _joined(first: Decisions, second: Decisions) -> Decisions:
    return Decisions(np.concatenate([first.classes, second.classes]), np.concatenate([first.leads, second.leads]))
