"""Putting one release's ranked rows where another has them, so that `diff` can compare the two element by element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.matching import Arrays, counts_in, match_lists
from pipeline.measures.rows import Indices, count_of, distances, lists_of, shape_of_rows, without_padding
from pipeline.store.rankings import Ranking, RowLayout, Rows

#: For one list: places in the old result, and the rows of the new one that go there.
Pairs = tuple[Indices, Indices]


def by_near_ties(old: Arrays, new: Arrays, rankings: Sequence[Ranking]) -> dict[str, Array]:
    """Rearrange `new` as far as a sample's near ties explain.

    Args:
        old: The result that gives the order. Its row stands in wherever a near tie kept that out of `new`.
        new: The other result.
        rankings: Those of a sample with the inputs of both.

    Returns:
        All the outputs of `new`.
    """
    arranged = dict(new)
    for ranking in rankings:
        before = match_lists(old, ranking)
        after = match_lists(new, ranking)
        if before is None or after is None:
            continue
        pairs = [
            np.intersect1d(old_picks, new_picks, return_indices=True)[1:]
            for (_, old_picks), (_, new_picks) in zip(before, after, strict=True)
        ]
        arranged |= _arranged(old, new, ranking.layouts, pairs)
        arranged |= _recounted(new, ranking, counts_in(after, ranking) - counts_in(before, ranking))
    return arranged


def by_likeness(old: Arrays, new: Arrays, rankings: Sequence[Ranking]) -> dict[str, Array]:
    """Rearrange `new` for inputs whose near ties nobody knows, as far as those of the stored samples reach.

    A row goes to the nearest old one within as many places as any stored row may move, and a list may grow or shrink
    by as much as any stored one may.

    Args:
        old: The result that gives the order.
        new: The other result.
        rankings: Those of all stored samples.

    Returns:
        All the outputs of `new`.
    """
    arranged = dict(new)
    for names in dict.fromkeys(tuple(ranking.layouts) for ranking in rankings):
        alike = [ranking for ranking in rankings if tuple(ranking.layouts) == names]
        # Of these, one that has seen padding knows its value and the count.
        ranking = max(alike, key=lambda ranking: (len(ranking.counts), count_of(ranking.padding)))
        stored = [candidates for ranking in alike for candidates in ranking.lists]
        slack = max(candidates.longest - candidates.shortest for candidates in stored)
        reach = slack + max(int((candidates.latest - candidates.earliest).max(initial=0)) for candidates in stored)
        before = lists_of(old, ranking.layouts)
        after = lists_of(new, ranking.layouts)
        if not (before and after and _have_its_columns(old, new, ranking, before[0])):
            continue
        before = [without_padding(rows, ranking.padding) for rows in before]
        after = [without_padding(rows, ranking.padding) for rows in after]
        growth = np.array([count_of(rows) for rows in after]) - [count_of(rows) for rows in before]
        if np.abs(growth).max() <= slack:
            pairs = [_nearest_pairs(*rows, reach) for rows in zip(before, after, strict=True)]
            arranged |= _arranged(old, new, ranking.layouts, pairs) | _recounted(new, ranking, growth)
    return arranged


def _have_its_columns(old: Arrays, new: Arrays, ranking: Ranking, rows: Rows) -> bool:
    return all(
        shape_of_rows(old[name], layout) == shape_of_rows(new[name], layout)
        and rows[name].shape[1] == ranking.padding[name].shape[1]
        for name, layout in ranking.layouts.items()
    )


def _nearest_pairs(old: Rows, new: Rows, reach: int) -> Pairs:
    """The nearest first. Rows that then have no partner within reach are paired in their order."""
    gaps = distances(new, old)
    new_rows, old_rows = np.nonzero(np.abs(np.subtract.outer(np.arange(len(gaps)), np.arange(gaps.shape[1]))) <= reach)
    partners: dict[int, int] = {}
    used: set[int] = set()
    for index in np.lexsort((np.abs(new_rows - old_rows), gaps[new_rows, old_rows])):
        if old_rows[index] not in partners and new_rows[index] not in used:
            partners[int(old_rows[index])] = int(new_rows[index])
            used.add(int(new_rows[index]))
    lone_old = [row for row in range(gaps.shape[1]) if row not in partners]
    lone_new = [row for row in range(len(gaps)) if row not in used]
    partners |= dict(zip(lone_old, lone_new, strict=False))
    return np.array(list(partners), np.int64), np.array(list(partners.values()), np.int64)


def _arranged(old: Arrays, new: Arrays, layouts: Mapping[str, RowLayout], pairs: Sequence[Pairs]) -> dict[str, Array]:
    arranged = {}
    for name, layout in layouts.items():
        arranged[name] = old[name].astype(new[name].dtype)
        target = np.moveaxis(arranged[name], layout.axis, layout.lead)
        source = np.moveaxis(new[name], layout.axis, layout.lead)
        for place, (old_rows, new_rows) in zip(np.ndindex(target.shape[: layout.lead]), pairs, strict=True):
            target[place][old_rows] = source[place][new_rows]
    return arranged


def _recounted(new: Arrays, ranking: Ranking, growth: Indices) -> dict[str, Array]:
    """The counts without what the lists were allowed to grow by."""
    names = [name for name in ranking.counts if name in new and new[name].size == growth.size]
    return {name: new[name] - growth.reshape(new[name].shape).astype(new[name].dtype) for name in names}
