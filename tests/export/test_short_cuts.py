"""Models that seem to branch or to keep state, and do neither. Their near relatives that do are still refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.errors import StageError
from tests.export.workbench import Formula, assert_exports, run_module

SIDES = {"height": {"min": 2, "opt": 9, "max": 14}, "width": {"min": 2, "opt": 9, "max": 14}}


def image(batch_size, height, width):
    return {"x": torch.randn(batch_size, 2, height, width)}


def with_positions(at_its_own_size):
    def add(model, x):
        if x.shape[2:] == model.table.shape[2:]:
            return at_its_own_size(x, model.table)
        return x + functional.interpolate(model.table, size=x.shape[2:], mode="bicubic")

    return Formula(add, table=nn.Parameter(torch.randn(1, 2, 5, 5)))


def test_a_branch_that_skips_an_idle_resizing_builds(tmp_path):
    exported = assert_exports(tmp_path, with_positions(lambda x, table: x + table), image, SIDES)
    exported.assert_matches(height=5, width=5)


def test_a_branch_that_skips_an_idle_padding_builds(tmp_path):
    def in_pairs(_, x):
        if x.shape[1] % 7 != 0:
            x = functional.pad(x, (0, 0, 0, -x.shape[1] % 7))
        return x.softmax(1)[:, ::7]

    assert_exports(tmp_path, Formula(in_pairs))


@pytest.mark.parametrize(
    "at_its_own_size",
    [lambda x, table: x + table.mT, lambda x, table: x.clamp(max=100) + table],
    ids=["moves values", "differs for rare values"],
)
def test_a_branch_that_does_more_is_refused(tmp_path, at_its_own_size):
    with pytest.raises(StageError, match="behaves differently at height=5"):
        run_module(tmp_path, with_positions(at_its_own_size), image, SIDES, engine=False)


def with_rates(choose):
    def scale(model, x):
        choose(model, x.mean((0, 1)))
        return x * model.rates

    model = Formula(scale)
    model.register_buffer("rates", torch.ones(6), persistent=False)
    return model


@pytest.mark.parametrize(
    "choose",
    [
        lambda model, new: model.rates.copy_(new),
        lambda model, new: model.rates.zero_()[:3].add_(new[3:]),
        lambda model, new: setattr(model, "rates", new),
    ],
    ids=["copied", "cleared", "assigned"],
)
def test_a_buffer_that_is_overwritten_before_it_is_read_is_no_state(tmp_path, choose):
    assert_exports(tmp_path, with_rates(choose))


def test_a_buffer_that_is_kept_for_rare_values_is_state(tmp_path):
    model = with_rates(lambda model, new: model.rates.copy_(torch.where(new > 50, model.rates, new)))
    with pytest.raises(StageError, match=r"changes its state \(rates\)"):
        run_module(tmp_path, model, engine=False)
