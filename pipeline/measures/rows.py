"""Outputs seen as lists of rows, and how unlike two rows are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.arrays import Array
from pipeline.store.rankings import RowLayout, Rows

Indices = NDArray[np.int64]

PADDING_VALUES = (0, -1)
#: Larger values are fill, which each precision writes in its own way.
_FILL = 1e4
#: So many columns of an output tell its rows apart.
_FLOAT_COLUMNS = 512
_INTEGER_COLUMNS = 16
#: What another label adds to a distance: far more than rounding does, and less than another box.
_OTHER_INTEGER = 0.1


def as_lists(value: Array, layout: RowLayout) -> Array:
    """An output as `[lists, rows, columns]`."""
    moved = np.moveaxis(value, layout.axis, layout.lead)
    lists = math.prod(moved.shape[: layout.lead])
    columns = math.prod(moved.shape[layout.lead + 1 :])
    return moved.reshape(lists, moved.shape[layout.lead], columns)[..., :: layout.stride]


def lists_of(outputs: Mapping[str, Array], layouts: Mapping[str, RowLayout]) -> list[Rows] | None:
    """The rows of each list. `None` if the outputs do not have the same lists and the same number of rows."""
    if any(name not in outputs or outputs[name].ndim <= layout.axis for name, layout in layouts.items()):
        return None
    arranged = {name: as_lists(outputs[name], layout) for name, layout in layouts.items()}
    sizes = {value.shape[:2] for value in arranged.values()}
    if len(sizes) != 1:
        return None
    return [{name: value[index] for name, value in arranged.items()} for index in range(sizes.pop()[0])]


def shape_of_rows(value: Array, layout: RowLayout) -> list[int]:
    """The shape, with -1 for the number of rows."""
    return [*value.shape[: layout.axis], -1, *value.shape[layout.axis + 1 :]]


def count_of(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def taken(rows: Rows, indices: slice | Indices) -> Rows:
    return {name: value[indices] for name, value in rows.items()}


def joined(*parts: Rows) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def padding_in(lists: Sequence[Rows]) -> Rows:
    """The first last row that holds nothing but padding's values, or no row."""
    for rows in lists:
        last = taken(rows, slice(-1, None))
        if count_of(last) and all(np.isin(value, PADDING_VALUES).all() for value in last.values()):
            return last
    return taken(lists[0], slice(0))


def without_padding(rows: Rows, padding: Rows) -> Rows:
    """The rows up to the last one that is no padding."""
    return taken(rows, slice(int(real_rows(rows, padding).max(initial=-1)) + 1))


def real_rows(rows: Rows, padding: Rows) -> Indices:
    """The indices of the rows that are no padding."""
    if not count_of(padding):
        return np.arange(count_of(rows))
    return np.flatnonzero(np.any([(rows[name] != padding[name]).any(1) for name in rows], axis=0))


def distances(rows: Rows, others: Rows) -> NDArray[np.float64]:
    """For each row and each of the others, the mean square of their differences, at the scale of each column."""
    total = np.zeros((count_of(rows), count_of(others)))
    for name, value in rows.items():
        if not (total.size and value.size):
            continue
        if others[name].dtype.kind in "biu":
            columns = range(0, value.shape[1], -(-value.shape[1] // _INTEGER_COLUMNS))
            for column in columns:
                total += (value[:, column, None] != others[name][:, column]) * (_OTHER_INTEGER / len(columns))
        else:
            total += _mean_squares(value, others[name]) / len(rows)
    return total


def _mean_squares(rows: Array, others: Array) -> NDArray[np.float64]:
    step = -(-rows.shape[1] // _FLOAT_COLUMNS)
    left = np.nan_to_num(rows[:, ::step].astype(np.float64)).clip(-_FILL, _FILL)
    right = np.nan_to_num(others[:, ::step].astype(np.float64)).clip(-_FILL, _FILL)
    sizes = np.median(np.abs(right), axis=0)
    scales = sizes + 0.01 * (sizes.mean() or np.abs(right).mean() or 1.0)
    # Far above its column's scale, a value's differences count relative to itself.
    left = np.arcsinh(left / scales)
    right = np.arcsinh(right / scales)
    squares = np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T
    return np.maximum(squares, 0) / left.shape[1]
