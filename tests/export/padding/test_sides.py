"""Branches on how many rows were selected: the graph holds on both sides, or is refused."""

import pytest
import torch

from pipeline.errors import StageError
from tests.export.padding.graphs import LENGTH, PaddedGraph, with_positive_rows
from tests.export.workbench import Formula, assert_exports, run_module


def experts(model, x):
    x = x.flatten(0, -2)
    mixed = torch.zeros_like(x)
    for expert in range(3):
        mask = (x[:, 0] > 0) & (x[:, 1:4].argmax(1) == expert)
        if mask.any():
            mixed[mask] += model.mix(x[mask]) * expert
    return mixed


def cut_short(_, x):
    rows = x[x[..., 0] > 0]
    count = rows.shape[0]
    if count > 7:
        rows = rows[:7]
    if rows.shape[0] > 4:
        rows = rows[rows[:, 1].argsort(descending=True)[:4]]
    return rows * 2


def fallbacks(_, x):
    rows = x[x[..., 0] > 0]
    best = rows.max() if len(rows) else 0
    return x * best, rows.mean(0) if len(rows) else torch.full((6,), -1.0), rows[0] if len(rows) else x.new_zeros(6)


def skipped(_, x):
    for column in range(2):
        mask = x[..., column] > 0
        if mask.sum() > 0:
            x = x.clamp(-1, 1) + x[mask].mean(0)
        hidden = x < -1
        if hidden.any():
            x = x.masked_fill(hidden, 0)
    return x


def twice_computed(_, x):
    rows = x[x[..., 0] > 0]
    scores = x[..., 1][x[..., 0] > 0]
    if not len(rows):
        return x.new_zeros(0, 7)
    rows[:, 1::2].clamp_(0, 1)
    return torch.cat([rows, scores[:, None]], 1)


@pytest.mark.parametrize(("function", "max_results"), [(cut_short, 4), (fallbacks, None), (experts, None)])
def test_a_graph_gives_what_either_side_does(function, max_results):
    graph = PaddedGraph(function, max_results)
    for count in range(LENGTH + 1):
        graph.assert_matches(with_positive_rows(LENGTH, count))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "max_results"),
    [(experts, None), (skipped, None), (fallbacks, None), (twice_computed, 24), (cut_short, 4)],
)
def test_such_code_builds_for_rtx(tmp_path, function, max_results):
    axes = {"length": {"min": 1, "opt": 5, "max": 12}}
    exported = assert_exports(tmp_path, Formula(function), axes=axes, max_results=max_results)
    nothing = -torch.rand(2, 5, 6) * 3
    with torch.no_grad():
        expected = exported.subject.model(x=nothing)
        with exported.attach():
            torch.testing.assert_close(exported.subject.model(x=nothing), expected)


@pytest.mark.slow
def test_experts_that_may_get_no_token_need_no_key(tmp_path):
    exported = run_module(
        tmp_path, Formula(experts), lambda batch_size: {"x": torch.randn(batch_size, 6)}, {}, engine=False
    )
    for _ in range(10):
        exported.assert_matches()


def other_values(_, x):
    rows = x[x[:, 0] > 0]
    return x + rows.sum() if len(rows) else x.clamp(-50, 50)


def skipped_write(_, x):
    mask = x[:, 0] > 0
    if mask.any():
        x[mask] = x[mask] * 2
        x[:, 1].clamp_(-50, 50)
    return x


def only_for_both(_, x):
    first = x[x[:, 0] > 0]
    second = x[x[:, 1] > 0]
    if not first.shape[0] and not second.shape[0]:
        x = x.clamp(-50, 50)
    return x + first.sum() + second.sum()


def left_early(_, x):
    first = x[x[:, 0] > 0]
    second = x[x[:, 1] > 0]
    if not first.shape[0]:
        return x.clamp(-50, 50)
    return x.clamp(-50, 50) if second.shape[0] else x


def asks_further(_, x):
    rows = x[x[:, 0] > 0]
    return x * 2 if not len(rows) and x.max() > 50 else x + rows.sum()


def by_length(_, x):
    rows = x[x[:, 0] > 0]
    return x * 2 if not rows.shape[0] and x.shape[0] == 11 else x + rows.sum()


def changed_mask(_, x):
    mask = x[:, 0] > 0
    found = mask.any()
    mask |= x[:, 1] > 50
    return x + x[mask].sum() if found else x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (other_values, r"(?s)computes something that its usual code does not.*else x.clamp"),
        (skipped_write, r"(?s)computes something.*if mask.any"),
        (only_for_both, "computes something"),
        (left_early, "computes something"),
        (asks_further, "the values of a tensor"),
        (by_length, "an input's size too"),
        (changed_mask, "the values of a tensor"),
    ],
)
def test_a_side_that_differs_only_for_inputs_unlike_the_samples_is_refused(function, words):
    with pytest.raises(StageError, match=words):
        PaddedGraph(function, is_dynamic=True)
