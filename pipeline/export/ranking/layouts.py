"""Which outputs are ranked lists, and which share their rows. A run with shuffled choices shows that."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.export.ranking.decisions import ORDERING, Deciding, Decision
from pipeline.export.ranking.reruns import Run, attempt
from pipeline.measures.rows import as_lists, distances, lists_of, shape_of_rows, taken
from pipeline.store.rankings import Layouts, RowLayout
from pipeline.store.samples import Arrays

#: Only the first entries are shuffled, since the model may go on to drop the rest.
_SHUFFLED = 5
#: The distance within which a row is found again, and the same as a share of an element.
_SAME_ROW = 1e-8
_SAME_ELEMENT = 1e-4
#: So many lists, and rows of each, are evidence enough.
_EVIDENCE = 16


def layouts_of(expected: Arrays, run: Run) -> list[Layouts]:
    """Each set of ranked outputs that share their rows. `run` gives `expected`, and is called once or twice."""
    shuffled = Deciding(_shuffling)
    layouts = _find_layouts(expected, attempt(run, shuffled))
    if not layouts and any(decision.kind == "threshold" for decision in shuffled.decisions):
        return _find_layouts(expected, attempt(run, Deciding(_dropping)))
    return layouts


def _shuffling(decision: Decision) -> Array:
    """The first entries of an ordered choice in an order of their own.

    That follows from the keys, since a model may sort the same scores once for each of its outputs.
    """
    if decision.kind not in ORDERING:
        return decision.chosen
    first = decision.chosen[:, :_SHUFFLED]
    shuffled = np.random.default_rng(zlib.crc32(decision.keys.tobytes())).permuted(first, axis=1)
    chosen = decision.chosen.copy()
    chosen[:, :_SHUFFLED] = np.where((shuffled == first).all(1, keepdims=True), first[:, ::-1], shuffled)
    return chosen


def _dropping(decision: Decision) -> Array:
    """The first value that passes a threshold does not. That moves up the rows of a list that has no order."""
    if decision.kind != "threshold":
        return decision.chosen
    return decision.chosen & (decision.chosen.cumsum(1) > 1)


def _find_layouts(expected: Arrays, moved: Arrays) -> list[Layouts]:
    """Each set of outputs whose rows moved together, and stayed what they were.

    Args:
        expected: The reference's outputs.
        moved: Those of a run that chose with `_shuffling` or `_dropping`.
    """
    found: list[dict[str, RowLayout]] = []
    # Floats tell rows apart best. Labels may be alike in all rows that moved, and can only be seen to go along.
    names = sorted(
        expected.keys() & moved.keys(), key=lambda name: (expected[name].dtype.kind != "f", -expected[name].size, name)
    )
    changed = [
        name
        for name in names
        if expected[name].shape != moved[name].shape or _differs(moved[name], expected[name]).any()
    ]
    for name in (*changed, *(name for name in names if name not in changed)):
        options = list(_possible_layouts(expected[name], moved[name]))
        for layouts, layout in itertools.product(found, options):
            together = _evidence(expected, moved, {**layouts, name: layout})
            alone = _evidence(expected, moved, layouts)
            if together and alone and together[1] <= alone[1]:
                layouts[name] = layout
                break
        else:
            shares = {layout: _share_found(expected, moved, {name: layout}) for layout in options if name in changed}
            if shares and max(shares.values()) > 0.5:
                found.append({name: max(shares, key=shares.__getitem__)})
    return list(found)


def _possible_layouts(expected: Array, moved: Array) -> Iterator[RowLayout]:
    """The fewest lists first. A leading dimension of 1 is taken for a batch, which other samples may have more of."""
    for lead in sorted(range(expected.ndim), key=lambda lead: (math.prod(expected.shape[:lead]), -lead)):
        for axis in range(lead, expected.ndim):
            layout = RowLayout(lead, axis)
            if expected.size and shape_of_rows(expected, layout) == shape_of_rows(moved, layout):
                yield layout


def _share_found(expected: Arrays, moved: Arrays, layouts: Layouts) -> float:
    found, lost = _evidence(expected, moved, layouts) or (0, 0)
    return found / max(found + lost, 1)


def _evidence(expected: Arrays, moved: Arrays, layouts: Layouts) -> tuple[int, int] | None:
    """Of the rows that changed, how many the reference has elsewhere, and how many it does not have."""
    before = lists_of(expected, layouts)
    after = lists_of(moved, layouts)
    if before is None or after is None:
        return None
    differences = []
    for name, layout in layouts.items():
        new = as_lists(moved[name], layout)
        old = as_lists(expected[name], layout)
        shared = min(new.shape[1], old.shape[1])
        differences.append(_differs(new[:, :shared], old[:, :shared]).any(2))
    has_changed = np.any(differences, axis=0)
    found = 0
    lost = 0
    for index in np.flatnonzero(has_changed.any(1))[:_EVIDENCE]:
        rows = taken(after[index], np.flatnonzero(has_changed[index])[:_EVIDENCE])
        nearest = distances(rows, before[index]).min(1)
        found += int((nearest <= _SAME_ROW).sum())
        lost += int((nearest > _SAME_ROW).sum())
    return found, lost


def _differs(values: Array, expected: Array) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(values != expected)
    sizes = np.abs(expected[np.isfinite(expected)])
    typical = float(np.median(sizes[:: sizes.size // 4096 + 1])) if sizes.size else 0.0
    return ~np.isclose(values, expected, rtol=_SAME_ELEMENT, atol=_SAME_ELEMENT * typical, equal_nan=True)
