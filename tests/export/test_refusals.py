"""Models that no graph can stand for. Each is refused with its cause."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.errors import EnginesmithError, InputError, StageError, VerificationError
from tests.export.workbench import TWO_LENGTHS, Formula, masked, rows, run_module, two_sequences

WIDE = {"length": {"min": 1, "opt": 5, "max": 3000}}


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        (lambda x: x.shape[1] > 700, "above 700.*Set axes.length.max to 700"),
        (lambda x: x.numel() > 200, "above 16"),
        (lambda x: x.shape[1] == 2345, "at length=2345"),
        (lambda x: x.shape[1] == 1, "at length=1"),
        (lambda x: x.shape[1] % 811 == 0, "at length=811 and other sizes"),
    ],
)
def test_a_branch_on_the_length_is_found_without_sampling_it(tmp_path, condition, words):
    with pytest.raises(StageError, match=f"(?s){words}") as refusal:
        run_module(tmp_path, Formula(lambda _, x: -x if condition(x) else x), axes=WIDE)
    assert "test_refusals.py:" in str(refusal.value)


def test_a_branch_outside_the_range_is_no_fault(tmp_path):
    run_module(tmp_path, Formula(lambda _, x: -x if x.shape[1] > 24 else x)).assert_matches(length=24)


def test_a_branch_between_two_lengths_is_found(tmp_path):
    model = Formula(lambda _, x, y: x * y.sum() if x.shape[1] == y.shape[1] + 9 else x + y.sum())
    with pytest.raises(StageError, match="length=10, other=1"):
        run_module(tmp_path, model, two_sequences, TWO_LENGTHS)


@pytest.mark.parametrize("cut", [lambda x: x[..., 7:], lambda x: x[..., :-7], lambda x: x[..., 3:20][..., 4:]])
def test_a_squeeze_that_bites_at_one_inner_length_is_found(tmp_path, cut):
    model = Formula(lambda _, x: cut(x.mT).squeeze(-1).softmax(-1).flatten(1))
    with pytest.raises(StageError, match="length=8"):
        run_module(tmp_path, model, engine=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * math.log2(x.shape[1] + 3) * math.cos(x.shape[1]),
        lambda _, x: x / np.sqrt(x.shape[1]),
        lambda _, x: sum(x[:, step] * step for step in range(x.shape[1])),
    ],
)
def test_a_length_that_would_be_baked_in_is_named(tmp_path, function):
    with pytest.raises(StageError, match=r"length (into|as) a Python number"):
        run_module(tmp_path, Formula(function))


def positioned():
    return Formula(lambda model, x: x + model.table(torch.arange(x.shape[1])), table=nn.Embedding(11, 6))


def test_a_written_range_that_the_model_cannot_run_is_refused_with_the_one_that_it_can(tmp_path):
    with pytest.raises(InputError, match=r"Set axes\.length\.max to 11"):
        run_module(tmp_path / "long", positioned())
    with pytest.raises(InputError, match=r"Set axes\.length\.min to 4"):
        run_module(tmp_path / "short", Formula(lambda _, x: functional.avg_pool1d(x.mT, 4)))


def test_a_default_range_is_narrowed_to_what_the_model_runs(tmp_path):
    assert run_module(tmp_path, positioned(), axes={"length": 5}).metadata["axis_ranges"] == {"length": [1, 11]}


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        self.average.lerp_(x.mean((0, 1)), 0.1)
        return x * 2


def remembers(model, x):
    before, model.previous = getattr(model, "previous", 0), x.mean()
    return x + before


class WarmsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x * 2 if self.steps > 500 else x


def counts_in_a_dict(model, x):
    model.tally["seen"] += 1
    return x * model.tally["seen"]


def drifts(model, x):
    model.mix.bias.data += 1
    return model.mix(x)


@pytest.mark.parametrize(
    ("make", "state"),
    [
        (Averaging, "average"),
        (lambda: Formula(remembers), "previous"),
        (WarmsUp, "steps"),
        (lambda: Formula(counts_in_a_dict, tally={"seen": 0}), "tally.seen"),
        (lambda: Formula(drifts), "mix.bias"),
    ],
)
def test_state_is_refused_by_name(tmp_path, make, state):
    with pytest.raises(StageError, match=rf"changes its state \({state}\)"):
        run_module(tmp_path, make())


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x + np.random.default_rng().normal(),
        lambda _, x: x + 1e-9 * torch.randn_like(x),
        lambda _, x: x * 2 if random.random() < 0.05 else x,
        lambda _, x: functional.dropout(x, 0.5),
    ],
)
def test_randomness_is_refused_however_faint_or_rare(tmp_path, function):
    with pytest.raises(StageError, match="random"):
        run_module(tmp_path, Formula(function))


def test_an_overflow_in_fp16_is_found_though_the_cpu_computes_in_fp32(tmp_path):
    def make():
        pool = Formula(lambda _, x: (x * 8).exp().sum(-1).log())
        return Formula(lambda model, x: model.pool(x=x), pool=pool)

    with pytest.raises(VerificationError, match=r"(?s)not accurate in fp16.*diverges is pool"):
        run_module(tmp_path / "fp16", make(), precision="fp16")
    run_module(tmp_path / "bf16", make(), precision="bf16")


def test_an_overflow_in_one_row_of_thousands_is_found(tmp_path):
    def one_loud_row(batch_size, length):
        x = rows(batch_size, length)["x"]
        x[0, 0] *= 1000
        return {"x": x}

    model = Formula(lambda _, x: x * (x * x).mean(-1, keepdim=True).rsqrt())
    with pytest.raises(VerificationError, match="not accurate in fp16"):
        run_module(tmp_path, model, one_loud_row, {"length": {"min": 2000, "opt": 2001, "max": 2002}}, precision="fp16")


@pytest.mark.parametrize(
    ("function", "sample", "cause"),
    [
        (lambda _, x, mask: x[mask], masked, "NonZero"),
        (lambda _, x: x.masked_select(x > 0), rows, "NonZero"),
        (lambda _, x: torch.linalg.inv(x.mT @ x + torch.eye(6)), rows, "linalg_inv"),
        (lambda _, x: torch.linalg.det(x.mT @ x + torch.eye(6)), rows, "Det"),
        (lambda _, x: (x * 100).short(), rows, "int16"),
        (lambda _, x: -x if x.sum() > 1000 else x, rows, "values of a tensor"),
    ],
)
def test_what_no_engine_can_compute_is_named(tmp_path, function, sample, cause):
    with pytest.raises(EnginesmithError, match=cause):
        run_module(tmp_path, Formula(function), sample)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_what_the_builder_lacks_is_refused_with_its_line(tmp_path, precision):
    def selects(model, x):
        hidden = model.mix(x)
        return hidden[hidden > 0] + 1

    with pytest.raises(StageError, match=r"(?s)NonZero.*test_refusals.py:\d+   return hidden\[hidden > 0\] \+ 1\n"):
        run_module(tmp_path, Formula(selects), precision=precision)


@pytest.mark.parametrize(
    ("call", "condition"),
    [
        (lambda part, x, y: part(x=x[:, ::2], y=y), lambda x, y: x.shape[1] == y.shape[1] + 4),
        (lambda part, x, y: part(x=x[:, ::2], y=x) + y.mean(), lambda x, y: x.shape[1] + y.shape[1] == 14),
    ],
    ids=["free", "tied"],
)
def test_a_branch_between_a_derived_length_and_another_is_found(tmp_path, call, condition):
    part = Formula(lambda model, x, y: model.mix(x) * (2 if condition(x, y) else 1) + y.mean())
    model = Formula(lambda model, x, y: call(model.part, x, y), part=part)
    with pytest.raises(StageError, match=r"behaves differently at .*part_length="):
        run_module(tmp_path, model, two_sequences, TWO_LENGTHS, components=["part"], engine=False)


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (lambda batch_size, length: rows(batch_size, 5), "axes.length, but no tensor's shape changes"),
        (lambda batch_size, length: rows(1, length), r"batch_size is 2, but .*\[1, 5, 6\]"),
    ],
)
def test_a_size_that_the_sample_ignores_is_bad_input(tmp_path, sample, words):
    with pytest.raises(InputError, match=words):
        run_module(tmp_path, Formula(lambda model, x: model.mix(x)), sample)
