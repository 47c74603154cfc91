"""Keeping a component's stored samples small: inputs that repeat, and outputs of which some elements are kept."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.backends import arrays
from pipeline.contract.kv_cache import PAST, PAST_MASK
from pipeline.errors import summary
from pipeline.export.reference import REFUSALS
from pipeline.store.rankings import with_fewer_columns
from pipeline.store.samples import Arrays, Sample, Subset, repeated

logger = logging.getLogger(__name__)

#: For the tensors of one component's samples. The file's header fits in what is left of 16 MiB.
BUDGET = 15 << 20
#: A ranked output keeps at least so many columns, whatever the budget.
_LEAST_COLUMNS = 8


def inputs_fit(samples: Sequence[Sample]) -> bool:
    """Whether they leave room for the outputs as they are."""
    return sum(value.nbytes for sample in samples for value in sample.inputs.values()) <= BUDGET * 3 // 4


def with_small_inputs(name: str, run: Callable[[Arrays], Arrays], samples: Sequence[Sample]) -> Sequence[Sample]:
    """Where the inputs would fill the budget, each large one repeats its first rows, and PyTorch runs again."""
    if inputs_fit(samples):
        return samples
    sizes = [value.nbytes for sample in samples for value in sample.inputs.values()]
    share = _share(sizes, BUDGET // 2)
    repeating = []
    for sample in samples:
        cycles = {
            name: _cycle(sample.inputs, name, share) for name, value in sample.inputs.items() if value.nbytes > share
        }
        periods = {name: cycle.shape for name, cycle in cycles.items()}
        try:
            inputs = {**sample.inputs, **{name: repeated(cycle, sample.shapes[name]) for name, cycle in cycles.items()}}
            outputs = run(inputs) if periods else sample.outputs
            if any(np.isnan(output).any() for output in outputs.values()):
                raise ValueError("it gives NaN")
            repeating.append(Sample(inputs, outputs, periods=periods))
        except REFUSALS as error:
            logger.warning("a sample of %s stays large: with inputs that repeat, %s", name, summary(error))
            repeating.append(sample)
    return repeating


def with_small_outputs(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Of each output that does not fit in the rest of the budget, keep elements from every row and every column."""
    used = sum(
        math.prod(sample.periods.get(name, value.shape)) * value.itemsize
        for sample in samples
        for name, value in sample.inputs.items()
    )
    sizes = [value.nbytes for sample in samples for value in (*sample.outputs.values(), *sample.alternatives.values())]
    room = max(BUDGET - used, BUDGET // 4)
    if sum(sizes) + _ranking_bytes(samples) <= room:
        return samples
    samples = _with_small_rankings(samples, max(room - sum(sizes), room // 2))
    room = max(room - _ranking_bytes(samples), room // 4)
    share = _share(sizes, room)
    thinned = []
    for sample in samples:
        subsets = {
            name: Subset(
                value.shape, _coprime(-(-value.nbytes // share), value.size, 1), bool(np.isfinite(value).all())
            )
            for name, value in sample.outputs.items()
            if value.nbytes > share
        }
        sample = dataclasses.replace(sample, subsets=subsets)
        others = sample.subsets_of({**sample.outputs, **sample.alternatives})
        alternatives = {name: others[name] for name in sample.alternatives}
        thinned.append(
            dataclasses.replace(sample, outputs=sample.subsets_of(sample.outputs), alternatives=alternatives)
        )
    return thinned


def _with_small_rankings(samples: Sequence[Sample], room: int) -> list[Sample]:
    """Every row stays, with fewer columns."""
    most = max(
        (rows.shape[1] for sample in samples for ranking in sample.rankings for rows in ranking.padding.values()),
        default=0,
    )
    thinned = list(samples)
    while _ranking_bytes(thinned) > room and most > _LEAST_COLUMNS:
        most = max(most // 2, _LEAST_COLUMNS)
        thinned = [
            dataclasses.replace(sample, rankings=[with_fewer_columns(ranking, most) for ranking in sample.rankings])
            for sample in samples
        ]
    return thinned


def _ranking_bytes(samples: Sequence[Sample]) -> int:
    return sum(ranking.nbytes for sample in samples for ranking in sample.rankings)


def _share(sizes: Sequence[int], room: int) -> int:
    """The most bytes that one tensor may take, if the smaller ones stay whole and all are to fit."""
    for index, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - index) > room:
            return room // (len(sizes) - index)
        room -= size
    return max(sizes)


def _cycle(inputs: Arrays, name: str, share: int) -> arrays.Array:
    """The part of an input that is to repeat, of at most `share` bytes."""
    value = inputs[name]
    if name.startswith(PAST) and PAST_MASK in inputs:
        tokens = share * value.shape[2] // value.nbytes
        if tokens > 1:
            return _first_and_last_tokens(value, inputs[PAST_MASK], tokens)
    return value.flat[: _period(value, share)]


def _first_and_last_tokens(cache: arrays.Array, mask: arrays.Array, count: int) -> arrays.Array:
    """Attention leans on a text's first token and its latest ones. Without its own, a head magnifies every rounding."""
    places = np.tile(np.arange(cache.shape[2] - count, cache.shape[2]), (len(cache), 1))
    places[:, 0] = (mask != 0).argmax(1)
    return np.take_along_axis(cache, places[:, None, :, None], 2)


def _period(value: arrays.Array, share: int) -> int:
    """Whole rows, so that each column keeps its kind of values; and so many that no two planes or images are alike."""
    row = value.shape[-1] if 8 * value.shape[-1] * value.itemsize <= share else 1
    return row * _coprime(share // (row * value.itemsize), value.size // row, -1)


def _coprime(start: int, other: int, step: int) -> int:
    return next(number for number in itertools.count(start, step) if math.gcd(number, other) == 1)
