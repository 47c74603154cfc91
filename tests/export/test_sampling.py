"""Stored samples stay within their budget, and still catch a wrong engine."""

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.contract.files import Span
from pipeline.errors import VerificationError
from pipeline.export import arithmetic, precision, sample_budget
from pipeline.store.samples import Sample, read_samples, write_samples
from pipeline.verify.replay import verify_component
from tests.export.workbench import Formula, run_module

BUDGET = 200_000
LONG = {"length": {"min": 1, "opt": 50, "max": 200}}


def wide_rows(batch_size, length):
    return {"x": torch.randn(batch_size, length, 128)}


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(sample_budget, "BUDGET", BUDGET)


def test_thinned_samples_catch_a_fault_in_any_one_row_or_column(tmp_path):
    exported = run_module(tmp_path, Formula(lambda model, x: model.mix(x), mix=nn.Linear(128, 500)), wide_rows, LONG)
    spec, run = exported.specs["model"], exported.runs["model"]
    assert (tmp_path / spec.samples).stat().st_size < BUDGET + 4096
    samples = read_samples(Span.of(tmp_path / spec.samples))
    assert samples[-1].periods and samples[-1].subsets

    def spoilt(place, value):
        def faulty(inputs):
            output = run(inputs)["output"]
            if output.shape[1] == 200:
                output[place] = value(output[place])
            return {"output": output}

        return faulty

    ranges = exported.metadata.ranges_of(spec.inputs)
    verify_component(spec, run, samples, ranges, {})
    faults = [(np.s_[1, row], np.negative) for row in (0, 77, 199)]
    faults += [(np.s_[..., column], np.negative) for column in (0, 250, 499)]
    for fault in (*faults, (np.s_[0, 0, 1:2], lambda _: np.nan), (np.s_[0, 0, 1:2], lambda _: np.inf)):
        with pytest.raises(VerificationError):
            verify_component(spec, spoilt(*fault), samples, ranges, {})


def test_a_stored_kv_cache_keeps_each_head_s_own_first_and_latest_tokens(tmp_path):
    keys = np.random.default_rng(0).standard_normal((2, 3, 500, 16), np.float32)
    mask = (np.arange(500) >= np.array([[0], [125]])).astype(np.int64)
    whole = Sample({"past.0.key": keys, "past_mask": mask}, {})
    (small,) = sample_budget.with_small_inputs("model", lambda inputs: {"sum": inputs["past.0.key"].sum(2)}, [whole])
    write_samples(tmp_path / "samples", [small])
    assert (tmp_path / "samples").stat().st_size < BUDGET
    (stored,) = read_samples(Span.of(tmp_path / "samples"))
    count = stored.periods["past.0.key"][2]
    for row, first in enumerate((0, 125)):
        places = np.resize([first, *range(501 - count, 500)], 500)
        assert np.array_equal(stored.inputs["past.0.key"][row], keys[row][:, places])
    assert np.array_equal(stored.outputs["sum"], stored.inputs["past.0.key"].sum(2))


def test_the_export_still_compares_every_element(tmp_path):
    def one_wrong(model, x):
        place = (torch.arange(x.shape[1])[:, None] == 199) & (torch.arange(500) == 1)
        return model.mix(x) + place * torch.compiler.is_exporting()

    with pytest.raises(VerificationError, match="length=200"):
        run_module(tmp_path, Formula(one_wrong, mix=nn.Linear(128, 500)), wide_rows, LONG, engine=False)


@pytest.mark.parametrize("exact", [False, True])
def test_weights_that_are_not_copied_for_a_narrow_precision_give_the_same_result(tmp_path, monkeypatch, exact):
    def function(model, x):
        rows = model.mix.weight[(x[..., 0] > 0).long()] * model.table((x[..., 1] > 0).long())
        return model.mix(x) + (x @ model.mix.weight.T).to(model.mix.weight.dtype) + rows

    model = Formula(function, table=nn.Embedding(2, 6))
    model = model.bfloat16().float() if exact else model
    spec, inputs = run_module(tmp_path, model, engine=False, precision="bf16").specs["model"], torch.randn(2, 3, 6)
    copied = precision.emulate(model, spec, {"x": inputs})
    monkeypatch.setattr(precision, "_LARGE", 0)
    torch.testing.assert_close(precision.emulate(model, spec, {"x": inputs}), copied, rtol=0, atol=0)


def test_pytorchs_own_error_counts_what_a_long_sum_drops():
    values = torch.cat([torch.ones(1, 1), torch.full((1, 4096), 2.0**-30)], 1)
    with arithmetic.ExactSums():
        total = values @ torch.ones(4097, 1)
    assert total.dtype == torch.float32 and total.item() == 1 + 2.0**-18


def test_a_token_that_magnifies_rounding_widens_the_limits_whichever_sample_has_it(tmp_path):
    table = nn.Embedding(2, 6)
    table.weight.data[1] = 1 + table.weight.data[1] / 100  # A norm takes away all but the last digits of this row.

    def sample(batch_size, length):
        return {"x": torch.full((batch_size, length), int(length == 1))}

    model = Formula(lambda model, x: model.mix(model.table(x)), table=table, mix=nn.LayerNorm(6, eps=0))
    limits = run_module(tmp_path, model, sample, engine=False).comparisons["model"]["limits"]
    assert 1e-4 < limits["output"]["relative_error"] <= 1e-3
