"""What a sample holds of outputs that are ranked lists, such as detections: the rows that near ties allow there."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: By output, a matrix with one row for each entry of a list.
Rows = Mapping[str, NDArray[Any]]


class RowLayout(NamedTuple):
    """Where an output has its rows. Its other dimensions are a row's columns."""

    #: How many leading dimensions tell one list from another, as a batch does.
    lead: int
    axis: int
    #: Of a wide output, only every `stride`-th column is kept.
    stride: int = 1


#: By name, those of outputs that share their rows.
Layouts = Mapping[str, RowLayout]


@dataclass(frozen=True)
class Candidates:
    """The rows that one list may hold. Row `a` must come before row `b` if `latest[a] < earliest[b]`."""

    #: The reference's own come first, in its order.
    rows: Rows
    #: How far each element moves when other rows come or go, as under attention. Only for outputs that do move.
    leeway: Rows
    required: NDArray[np.bool_]
    #: Pairs of a row and one that may suppress it. A row that has any may only be missing if one of them is there.
    substitutes: NDArray[np.int64]
    earliest: NDArray[np.int64]
    latest: NDArray[np.int64]
    #: The length of the reference's list, and the range of lengths that near ties allow. Padding does not count.
    length: int
    shortest: int
    longest: int


@dataclass(frozen=True)
class Ranking:
    """Outputs that share their rows."""

    layouts: Layouts
    #: Of each output. A number of rows that near ties change is -1.
    shapes: Mapping[str, Sequence[int]]
    #: The one row that fills a list up, or no row.
    padding: Rows
    #: The outputs that hold the length of each list.
    counts: Sequence[str]
    lists: Sequence[Candidates]
    #: By output with leeway, which would hide them: PyTorch's own errors, when it is made to choose as the reference.
    own_errors: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in to_tensors(self).values())


def with_fewer_columns(ranking: Ranking, most: int) -> Ranking:
    """Keep about `most` columns of each wider output, from all along its rows."""
    steps = {}
    for name, padding in ranking.padding.items():
        columns = padding.shape[1]
        least = max(-(-columns // most), 1)
        steps[name] = next(step for step in itertools.count(least) if math.gcd(step, max(columns, 1)) == 1)

    def thinned(rows: Rows) -> Rows:
        return {name: value[:, :: steps[name]] for name, value in rows.items()}

    return dataclasses.replace(
        ranking,
        layouts={name: layout._replace(stride=layout.stride * steps[name]) for name, layout in ranking.layouts.items()},
        padding=thinned(ranking.padding),
        lists=[dataclasses.replace(one, rows=thinned(one.rows), leeway=thinned(one.leeway)) for one in ranking.lists],
    )


def to_note(ranking: Ranking) -> dict[str, object]:
    return {
        "layouts": ranking.layouts,
        "shapes": ranking.shapes,
        "counts": ranking.counts,
        "own_errors": ranking.own_errors,
    }


def to_tensors(ranking: Ranking) -> dict[str, NDArray[Any]]:
    """The lists lie end to end."""
    lists = ranking.lists
    tensors: dict[str, NDArray[Any]] = {
        "lengths": np.array([[len(one.required), one.length, one.shortest, one.longest] for one in lists], np.int64),
        "required": np.concatenate([one.required for one in lists]),
        "substitutes": np.concatenate([np.insert(one.substitutes, 0, index, 1) for index, one in enumerate(lists)]),
        "earliest": np.concatenate([one.earliest for one in lists]),
        "latest": np.concatenate([one.latest for one in lists]),
    }
    for name in ranking.layouts:
        tensors[f"padding/{name}"] = ranking.padding[name]
        tensors[f"rows/{name}"] = np.concatenate([one.rows[name] for one in lists])
        if any(name in one.leeway for one in lists):
            leeways = [one.leeway.get(name, np.zeros_like(one.rows[name])) for one in lists]
            tensors[f"leeway/{name}"] = np.concatenate(leeways)
    return tensors


def from_stored(note: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]]) -> Ranking:
    """The reverse of `to_note` and `to_tensors`."""

    def rows_of(kind: str, part: slice) -> Rows:
        return {name: tensors[f"{kind}/{name}"][part] for name in note["layouts"] if f"{kind}/{name}" in tensors}

    substitutes = tensors.get("substitutes", np.empty((0, 3), np.int64))
    lists = []
    start = 0
    for index, (size, *lengths) in enumerate(tensors["lengths"].tolist()):
        part = slice(start, start + size)
        start += size
        lists.append(
            Candidates(
                rows_of("rows", part),
                rows_of("leeway", part),
                tensors["required"][part],
                substitutes[substitutes[:, 0] == index, 1:],
                tensors["earliest"][part],
                tensors["latest"][part],
                *lengths,
            )
        )
    layouts = {name: RowLayout(*layout) for name, layout in note["layouts"].items()}
    return Ranking(layouts, note["shapes"], rows_of("padding", slice(None)), note["counts"], lists, note["own_errors"])
