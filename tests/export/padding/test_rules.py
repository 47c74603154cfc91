"""Each operator's rule gives PyTorch's answer for no rows, one, some and all."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.errors import StageError
from pipeline.runtime.values import RefusedValues
from tests.export.padding.graphs import LENGTH, PaddedGraph, with_positive_rows
from tests.export.workbench import NEEDS_RECENT_TORCH


def selections(_, x):
    mask = x[:, 0] > 0
    rows, columns = torch.where((x > 0.3) & mask[:, None])
    chosen = x[mask]
    again = chosen[chosen[:, 1] > 0]
    return (
        chosen,
        again,
        mask.nonzero(),
        x[rows, columns],
        x.masked_select(mask[:, None]),
        x.T[:, mask],
        chosen[chosen > 0],
    )


def row_by_row(model, x):
    chosen = x[x[:, 0] > 0]
    whole = (chosen[:, 0] * 10).long() + 1
    planes = model.norm(model.conv(chosen.reshape(-1, 1, 2, 3))).flatten(1)
    stacked = torch.cdist(torch.stack(chosen.unbind(1)[:2], 1), x[:, :2] + 3)
    return (
        model.mix(chosen).softmax(1),
        chosen[:, 0].log(),
        (whole + 100) // whole,
        100 // whole,
        planes,
        stacked,
        model.table(whole % 5),
    )


def reductions(_, x):
    chosen = x[x[:, 0] > 0]
    roots = chosen[:, 0].sqrt()
    count = chosen.shape[0]
    gram = chosen.T @ roots[:, None]
    flags = (chosen[:, 1] > 0).any(), (chosen[:, 0] > 0).all()
    return (
        roots.sum(),
        chosen.prod(0),
        roots.softmax(0),
        roots.cumsum(0),
        gram,
        roots.norm(),
        chosen / count,
        count,
        *flags,
    )


def extremes(_, x):
    chosen = x[x[:, 0] > 0]
    return chosen.max(), chosen.amin(0), *chosen.max(0), chosen.mean(0), chosen.var(0, correction=0), chosen[-1]


def rankings(_, x):
    chosen = x[x[:, 0] > 0]
    best, places = chosen[:, 1].topk(min(3, len(chosen)))
    return best, chosen[places], *chosen[:, 2].sort(), chosen[chosen[:, 3].argsort(descending=True)[:4]], chosen.flip(0)


def distinct(_, x):
    labels = x[x[:, 0] > 0][:, 1:3].round().long()
    return labels[:, 0].unique(), *labels.unique(return_inverse=True, return_counts=True), x.round().unique()


def layouts(_, x):
    first = x[x[:, 0] > 0]
    second = x[x[:, 1] > 0]
    joined = torch.cat([first, x[:1], second])
    parts = (joined * 2).split([len(first), 1, len(second)])
    pairs = (first[:, None, 0] * second[None, :, 1]).flatten()
    return joined, parts[2], first.T.reshape(-1), first[1:], first[-2:], first[:-1:2], pairs, torch.arange(len(first))


def writes(model, x):
    mask = x[:, 0] > 0
    places = mask.nonzero()[:, 0]
    mixed = torch.zeros_like(x)
    mixed[mask] = model.mix(x[mask]).cumsum(0)
    placed = x.clone()
    placed[places] = x[places, :1].sqrt()
    summed = torch.zeros(2, 6).index_add(0, places % 2, x[places, :1].sqrt().expand(-1, 6))
    front = torch.zeros(12, 6)
    front[: len(places)] = x[places]
    return mixed, placed, summed, front, functional.pad(x[mask], (0, 0, 0, 12 - len(places)), value=-1.0)


LAYERS = {"conv": nn.Conv2d(1, 2, 1), "norm": nn.BatchNorm2d(2), "table": nn.Embedding(5, 3)}


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(reductions, marks=NEEDS_RECENT_TORCH),
        rankings,
        layouts,
        writes,
        *(pytest.param(slow, marks=pytest.mark.slow) for slow in (selections, row_by_row, distinct)),
    ],
)
def test_padded_rows_give_pytorchs_answer(function):
    graph = PaddedGraph(function, **LAYERS)
    assert "NonZero" not in graph.operators
    for count in (0, 1, 2, 5, LENGTH):
        graph.assert_matches(with_positive_rows(LENGTH, count))
    graph.reverse_ties()
    graph.assert_matches(with_positive_rows(LENGTH, 5))


@pytest.mark.slow
@pytest.mark.parametrize("function", [selections, row_by_row, reductions, rankings, layouts, writes])
def test_a_bound_may_follow_an_axis(function):
    graph = PaddedGraph(function, is_dynamic=True, **LAYERS)
    for length, count in ((1, 0), (1, 1), (2, 1), (7, 0), (7, 4), (12, 12)):
        graph.assert_matches(with_positive_rows(length, count))


def test_what_pytorch_refuses_on_no_rows_fails():
    graph = PaddedGraph(extremes)
    for count in (1, 4, LENGTH):
        graph.assert_matches(with_positive_rows(LENGTH, count))
    assert graph.fails(with_positive_rows(LENGTH, 0))


def test_the_padding_never_wins_a_tie_with_a_true_row():
    def masked(_, x):
        chosen = x[x[:, 0] > 0]
        scores = chosen[:, 1].masked_fill(chosen[:, 1] < 0.5, -torch.inf)
        places = scores.topk(min(4, len(scores))).indices
        named = places.max(), scores.argmax(), (-scores).min(0).indices
        in_order = scores.sort(stable=True, descending=True).indices
        return torch.stack(named) < len(scores), chosen[scores.argsort(descending=True)].sum(0), in_order

    graph = PaddedGraph(masked)
    graph.reverse_ties()
    for count in (1, 3, 6, LENGTH):
        x = with_positive_rows(LENGTH, count)
        graph.assert_matches(x)
        x[:, 1] = 0
        graph.assert_matches(x)


def test_assertions_on_a_count_are_computed():
    def asserting(_, x):
        chosen = x[x[:, 0] > 0]
        torch._check(chosen.shape[0] != 8)
        return chosen.view(2, -1).sum(1), chosen[torch.tensor([3])]

    graph = PaddedGraph(asserting)
    graph.assert_matches(with_positive_rows(LENGTH, 5))
    assert graph.fails(with_positive_rows(LENGTH, 8))
    assert graph.fails(with_positive_rows(LENGTH, 3))


@NEEDS_RECENT_TORCH
def test_rows_that_do_not_fit_where_they_are_written_fail():
    def written(_, x):
        chosen = x[x[:, 0] > 0]
        front = torch.zeros(7, 6)
        front[: len(chosen)] = chosen
        return front

    graph = PaddedGraph(written)
    for count in (0, 1, 7):
        graph.assert_matches(with_positive_rows(LENGTH, count))
    assert graph.fails(with_positive_rows(LENGTH, 8))


def test_two_selections_that_meet_must_be_of_one_size():
    graph = PaddedGraph(lambda _, x: x[x[:, 0] > 0] + x[x[:, 0] > 0.001].flip(0), max_results=6)
    x = with_positive_rows(LENGTH, 4)
    graph.assert_matches(x)
    x[x[:, 0].argmin(), 0] = 0.0005
    assert graph.fails(x)
    with pytest.raises(RefusedValues, match="has 7 results for these values, but was built with max_results: 6"):
        graph.run({"x": with_positive_rows(LENGTH, 7).numpy()})


def asserted(_, x):
    chosen = x[x[:, 0] > 0]
    torch._check(chosen.shape[0] == 6)
    return chosen[chosen[:, 1] > 0] / chosen.shape[0]


@pytest.mark.parametrize("function", [asserted, lambda _, x: x[x > 0] - x[x[:, 0] > 0].max()])
def test_what_pytorch_checks_of_a_count_needs_the_key(function):
    with pytest.raises(StageError, match="Add the line `max_results"):
        PaddedGraph(function, max_results=None)


def test_an_assertion_on_a_count_is_computed_for_fixed_outputs_without_the_key():
    def total(_, x):
        chosen = x[x[:, 0] > 0]
        torch._check(chosen.shape[0] < 8)
        return chosen.sum()

    graph = PaddedGraph(total, max_results=None)
    graph.assert_matches(with_positive_rows(LENGTH, 7))
    assert graph.fails(with_positive_rows(LENGTH, 8))


def test_checks_that_cannot_fail_need_no_key():
    def best(_, x):
        rows = x[x[:, 0] > 0] + x.square()[x[:, 0] > 0]
        return rows.topk(min(4, rows.shape[0]), dim=0).values

    graph = PaddedGraph(best, max_results=None)
    graph.assert_matches(with_positive_rows(LENGTH, 3))


@pytest.mark.slow
def test_fixed_outputs_need_no_key():
    graph = PaddedGraph(lambda model, x: model.mix(x[x[:, 0] > 0]).softmax(0).square().sum(0), max_results=None)
    assert "NonZero" not in graph.operators
    graph.assert_matches(with_positive_rows(LENGTH, 3))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, x: x[x[:, 0] > 0].median(0)[0], r"(?s)median reads across rows.*test_rules.py:\d+"),
        (lambda _, x: (x[:, 0] > 0).nonzero().squeeze(), r"squeeze\(1\)"),
        (lambda _, x: x[x[:, 0] > 0] if x[x > 0].numel() == 9 else x, "branches on"),
    ],
)
def test_what_has_no_rule_is_refused_by_its_line(function, words):
    with pytest.raises(StageError, match=words):
        PaddedGraph(function)
