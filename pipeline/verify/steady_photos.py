"""Choosing the photos that a bundle in 16 bits stores as its program's samples.

A softmax turns a small error in the logits into a large one in the scores, wherever the model cannot decide between
classes. On such a photo, PyTorch's own error nearly fills the tolerance, and a sound engine would fail by chance. So
another photo of that size takes its place. The tolerances follow PyTorch's error, so this only ever tightens them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pipeline import compare
from pipeline.compare import Errors
from pipeline.export.program.whole_call import WholeCall
from pipeline.family.end_to_end import IMAGE
from pipeline.store.samples import Sample

_MOST_DRAWS = 6


def with_steady_photos(
    whole: WholeCall, samples: Sequence[Sample], precision: str, completed: Callable[[Sample], Sample]
) -> list[Sample]:
    """Draw again each photo on which PyTorch's own error leaves an engine less than the usual room.

    Args:
        whole: A call that starts at a photo.
        samples: One for each of its planned sizes, with PyTorch's own errors.
        precision: That of the least exact component.
        completed: Gives a sample of inputs its outputs and those errors.
    """
    chosen: list[Sample] = []
    for sizes, sample in zip(whole.plan, samples, strict=True):
        best = sample
        for draw in range(1, _MOST_DRAWS + 1):
            # An overflow is the precision's fault, and must show.
            if not 1 < _crowding(best, precision) < math.inf:
                break
            image = whole.draw(sizes, len(samples) * draw + len(chosen))[IMAGE].numpy()
            if IMAGE in sample.periods:
                image = np.resize(image.flat[: sample.periods[IMAGE]], image.shape)
            other = completed(Sample({IMAGE: image}, {}, periods=sample.periods))
            if not _crowding(best, precision) <= _crowding(other, precision) < math.inf:
                best = other
        chosen.append(best)
    return chosen


def _crowding(sample: Sample, precision: str) -> float:
    """What an engine may usually err, over what the precision's upper bounds allow."""
    own = compare.worst_of(map(Errors.from_json, sample.own_errors.values()))
    limits = compare.limits_for(precision, own)
    multiple = compare.OWN_ERROR_MULTIPLE
    return max(multiple * own.relative / limits.relative, multiple * own.worst / limits.worst)
