"""The measure of a segmenter: mean IoU against the reference's own masks, and on the true ones where there are any."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.decisions import Decisions, Tally
from pipeline.measures.figures import Figure, guard_budget, jackknife, main_budget
from pipeline.measures.readings import label_of
from pipeline.measures.true_labels import UNLABELLED, OnTrueLabels, TrueLabels

_BUDGET = 0.9
_CLASS_BUDGET = 0.8
#: This share of a photo counts as one clear find. A class with less in all photos together is a speck at a near tie.
_CLEAR_SHARE = 1e-3
_LEAST_EDGE = 8


@dataclass(frozen=True)
class _Confusion:
    """Each pair of classes that two masks give to some pixel, and to how many."""

    first: Array
    second: Array
    pixels: Array

    @classmethod
    def between(cls, first: Array, second: Array) -> _Confusion:
        least = int(second.min(initial=0))
        span = int(second.max(initial=0)) - least + 1
        pairs, pixels = np.unique(first.astype(np.int64) * span + second.astype(np.int64) - least, return_counts=True)
        return cls(pairs // span, pairs % span + least, pixels)

    @property
    def shares(self) -> Array:
        return self.pixels / self.pixels.sum()


def is_mask(name: str, values: Array) -> bool:
    """Whether one photo's output holds a class for each pixel."""
    has_name = name.rpartition(".")[2] in ("labels", "mask", "segmentation")
    return has_name and values.dtype.kind in "biu" and values.ndim == 2 and min(values.shape) >= _LEAST_EDGE


def mask_name(outputs: Mapping[str, Array]) -> str | None:
    """Which output of a `postprocess` holds a mask for each photo of a batch. A lone one may have any name."""
    for name, values in outputs.items():
        if values.ndim == 3 and is_mask("labels" if len(outputs) == 1 else name, values[0]):
            return name
    return None


class MaskMeasure:
    """Compares masks, a photo at a time. The mean hides one lost class among many, so the worst has a guard.

    Args:
        output: The output's name.
        labels: The names of the classes, if they have any.
    """

    def __init__(self, output: str, labels: Sequence[str]) -> None:
        self._output = output
        self._labels = labels
        self._photos: list[_Confusion] = []
        self._with_truth: list[tuple[_Confusion, _Confusion]] = []

    def add(self, expected: Array, actual: Array, truth: TrueLabels | None) -> None:
        self._photos.append(_Confusion.between(expected, actual))
        if truth:
            true = truth.mask(*expected.shape)
            is_known = true != UNLABELLED
            before = _Confusion.between(true[is_known], expected[is_known])
            self._with_truth.append((before, _Confusion.between(true[is_known], actual[is_known])))

    def figures(self, budget: float | None) -> list[Figure]:
        """None, if the reference gives all pixels one class."""
        classes = self._classes()
        expected = sum(_sums(classes, photo.first, photo.shares) for photo in self._photos)
        actual = sum(_sums(classes, photo.second, photo.shares) for photo in self._photos)
        if np.count_nonzero(expected >= _CLEAR_SHARE) < 2:
            return []
        measure = functools.partial(_mean_iou, classes=classes[np.maximum(expected, actual) >= _CLEAR_SHARE])
        agreement = Figure(
            self._output,
            "mean IoU against the fp32 model's answers",
            measure(self._photos),
            main_budget(_BUDGET, budget),
            standard_error=jackknife(measure, self._photos),
            is_main=True,
        )
        worst = self._tally(classes).worst(1 - guard_budget(_CLASS_BUDGET, budget), _CLEAR_SHARE)
        if worst is None:
            return [agreement]
        part = label_of(self._labels, int(classes[worst.index]), "class")
        return [
            agreement,
            Figure(self._output, "share of its pixels that the worst class keeps", worst.kept, worst.budget, part),
        ]

    def on_true_labels(self) -> OnTrueLabels | None:
        if not self._with_truth:
            return None
        classes = np.unique(np.concatenate([before.first for before, _ in self._with_truth]))
        measure = functools.partial(_mean_iou, classes=classes)
        return OnTrueLabels.measured(self._output, "mean IoU", measure, self._with_truth)

    def unjudged(self, budget: float | None) -> dict[str, list[str]]:
        classes = self._classes()
        rare = self._tally(classes).too_rare(1 - guard_budget(_CLASS_BUDGET, budget), _CLEAR_SHARE)
        names = [label_of(self._labels, int(classes[index]), "class") for index in rare]
        return {self._output: names} if names else {}

    def cost(self) -> float:
        return 1 - _mean_iou(self._photos, self._classes())

    def _classes(self) -> Array:
        seen = [side for photo in self._photos for side in (photo.first, photo.second)]
        return np.unique(np.concatenate([np.arange(len(self._labels)), *seen]))

    def _tally(self, classes: Array) -> Tally:
        tally = Tally()
        for photo in self._photos:
            before = Decisions(np.searchsorted(classes, photo.first), photo.shares)
            tally.add(before, Decisions(np.searchsorted(classes, photo.second), photo.shares), len(classes))
        return tally


def _sums(classes: Array, labels: Array, weights: Array) -> Array:
    return (classes[:, None] == labels) @ weights


def _mean_iou(photos: Sequence[_Confusion], classes: Array) -> float:
    """Over those of `classes` that either side gives. It is 0 if neither gives any."""
    shared = np.zeros(len(classes))
    both = np.zeros(len(classes))
    for photo in photos:
        shared += _sums(classes, photo.first, photo.pixels * (photo.first == photo.second))
        both += _sums(classes, photo.first, photo.pixels) + _sums(classes, photo.second, photo.pixels)
    is_seen = both > 0
    return float(np.mean(shared[is_seen] / (both - shared)[is_seen])) if is_seen.any() else 0.0
