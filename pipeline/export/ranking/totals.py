"""Outputs that add up what near ties may change, such as the area of a mask or the length of a decoded text.

An engine tips only some of those ties, and they may cancel. So a total may be off by as much as all its terms together.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from pipeline.backends.arrays import Array
from pipeline.export.ranking.nudging import Nudging, Sum
from pipeline.export.ranking.reruns import Run, attempt
from pipeline.store.samples import Arrays


def leeway_of_totals(expected: Arrays, exact: Run, modes: Sequence[Nudging], runs: Sequence[Arrays]) -> Arrays:
    """For each output that is the result of a sum in every run, how far near ties may move each of its elements.

    Args:
        expected: The outputs of integers.
        exact: Computes them.
        modes: Those under which it has run with its near ties tipped.
        runs: What it gave under each.
    """
    plain = Nudging(0, "fp32")
    attempt(exact, plain)
    leeways = {}
    for original, *tipped in zip(plain.sums, *(mode.sums for mode in modes), strict=False):
        if any(other.terms.shape != original.terms.shape for other in tipped):
            continue
        for name, value in expected.items():
            pairs = zip((original, *tipped), (expected, *runs), strict=True)
            if all(name in outputs and _gives(made, outputs[name]) for made, outputs in pairs):
                moves = torch.stack([(other.terms.long() - original.terms.long()).abs() for other in tipped])
                leeways[name] = original.of(moves.amax(0)).long().numpy().reshape(value.shape)
    return leeways


def _gives(made: Sum, output: Array) -> bool:
    return output.dtype.kind in "iu" and np.array_equal(made.of(made.terms).numpy().reshape(-1), output.reshape(-1))
