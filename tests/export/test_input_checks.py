"""What PyTorch refuses for its values, the bundle refuses too."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.errors import InputError, StageError
from tests.export.workbench import NEEDS_RECENT_TORCH, Formula, rows, run_module, tokens


def with_table(function):
    return Formula(function, table=nn.Embedding(10, 6))


def in_autocast(model, x):
    with torch.autocast("cpu", enabled=False):
        return model.table(x)


def cleaned_in_place(model, x):
    x = x.clone()
    x.view(-1).clamp_(0, 9)
    return model.table(x)


def shifted_right(model, x):
    shifted = x.new_zeros(x.shape)
    shifted[:, 1:] = x[:, :-1]
    return model.table(shifted)


def raised_in_place(model, x):
    places = x.clamp(0, 9)
    places[:, :1].add_(1)
    return model.table(places)


LOOKUPS = {
    "an embedding": lambda model, x: model.table(x.flatten()),
    "a subscript": lambda model, x: model.table.weight[x],
    "one hot": lambda model, x: functional.one_hot(x, 10).float() @ model.table.weight,
    "an offset": lambda model, x: model.table(x + 1),
    "one column": lambda model, x: model.table(x[:, 0]),
    "a gather along an axis": lambda model, x: x.float().repeat(1, 9).gather(1, x),
    "a scatter": lambda model, x: torch.zeros(x.shape[0], 10).scatter(1, x, 1.0),
    "a result of integers": lambda model, x: model.table(x[:, 0]).argmax(-1),
    "within autocast": in_autocast,
    "within autocast, before an argmax": lambda model, x: in_autocast(model, x).argmax(-1),
    "a count that starts at -1": lambda model, x: model.table((x[:, :2] >= 0).long().cumsum(1) - 1),
    "clamped too widely": lambda model, x: model.table(x.clamp(-1, 9)),
    "a class of a loss": lambda model, x: functional.cross_entropy(
        model.table.weight.T[:1].expand(x.shape[0], -1), x[:, 0], reduction="none"
    ),
    "clamped": lambda model, x: model.table(x.clamp(0, 9)),
    "clamped through a view": cleaned_in_place,
    "written into zeros": shifted_right,
    "clamped, and then raised through a view": raised_in_place,
    "within autocast, of an input that is written to": lambda model, x: in_autocast(model, x.mul_(1)).argmax(-1),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_is_refused_exactly_where_pytorch_refuses_it(tmp_path, name):
    model = with_table(LOOKUPS[name])
    # TensorRT has no such loss.
    run = run_module(tmp_path, model, tokens, engine="loss" not in name).runs["model"]
    for index in (-100, -11, -10, -2, -1, 0, 8, 9, 10, 17, 18, 10**6):
        x = torch.tensor([[3, 4], [index, 5]])
        try:
            expected = model(x=x).detach()
        except (IndexError, RuntimeError):
            with pytest.raises(InputError, match="index"):
                run({"x": x.numpy()})
        else:
            np.testing.assert_allclose(run({"x": x.numpy()})["output"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "places",
    [
        lambda x: x.argmax(1),
        lambda x: (x * 100 + torch.arange(x.shape[1])).topk(1).indices,
        lambda x: (x > 3).cumsum(1) * (x > 3) + 1,
        lambda x: x % 26,
        lambda x: (x * 2.5).clip(0, 25).round().long(),
    ],
)
def test_an_index_that_cannot_leave_its_table_is_not_checked(tmp_path, places):
    model = Formula(lambda model, x: model.table(places(x)), table=nn.Embedding(26, 6))
    spec = run_module(tmp_path, model, tokens, engine=False).specs["model"]
    assert (spec.index_ranges, spec.assertions) == (None, None)


def test_nan_in_a_table_outside_the_state_dict_is_refused(tmp_path):
    model = Formula(lambda model, x: model.prices[x])
    model.prices = torch.ones(50).index_fill(0, torch.tensor([40]), torch.nan)
    with pytest.raises(InputError, match="hold NaN: prices"):
        run_module(tmp_path, model, tokens)


def test_an_input_that_is_an_index_costs_the_graph_nothing(tmp_path):
    spec = run_module(tmp_path, with_table(LOOKUPS["an embedding"]), tokens, engine=False).specs["model"]
    assert (spec.index_ranges, spec.assertions) == ({"x": (0, 9)}, None)


ASSERTIONS = {
    "on the device": lambda x: torch._assert_async((x < 50).all(), "x is in metres"),
    "on a number": lambda x: torch._check(x.max().item() < 50.0),
    "on a truth value": lambda x: torch._check((x < 50).all().item()),
    "on the greater and the lesser": lambda x: torch._check(
        torch.sym_min(torch.sym_max(x.long().max().item(), x.shape[1]), 70) < 50
    ),
    "on a number and a size": lambda x: torch._check(x.long().max().item() < x.shape[1] + 40),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ASSERTIONS)
@NEEDS_RECENT_TORCH
def test_a_failed_assertion_of_the_model_is_refused(tmp_path, name, precision):
    def checked(model, x):
        ASSERTIONS[name](x)
        return model.mix(x)

    exported = run_module(tmp_path, Formula(checked), precision=precision)
    x = torch.ones(2, 3, 6, dtype=getattr(torch, exported.specs["model"].inputs[0].dtype))
    assert exported.runs["model"]({"x": x})["output"].isfinite().all()
    x[1, 2, 0] = 60
    with pytest.raises(InputError, match="one of the model's checks fails"):
        exported.runs["model"]({"x": x})


UNCOMPUTABLE = {
    "a whole part": lambda x: math.trunc(x.max().item()),
    "a ceiling": lambda x: math.ceil(x.max().item()),
    "an integer as a float": lambda x: torch.sym_float(x.long().max().item()) * 0.5,
    "a share of the rows": lambda x: torch.sym_float(x[x > 0].shape[0]) * 0.5,
    "a root": lambda x: torch.sym_sqrt(x.abs().max().item()),
}


@pytest.mark.parametrize("name", UNCOMPUTABLE)
def test_a_check_that_the_graph_cannot_compute_is_refused_at_export(tmp_path, name):
    def checked(model, x):
        torch._check(UNCOMPUTABLE[name](x) < 130)
        return model.mix(x)

    with pytest.raises(StageError, match="which a graph cannot check"):
        run_module(tmp_path, Formula(checked), max_results=500)


def test_a_check_that_no_output_could_show_is_refused_at_export(tmp_path):
    with pytest.raises(StageError, match="clamp the index"):
        run_module(tmp_path, with_table(lambda model, x: model.table(x + 1) > 0), tokens)


def test_a_finite_input_never_gives_nan_in_silence(tmp_path):
    run = run_module(tmp_path, Formula(lambda model, x: model.mix((x + 20).log())), rows, engine=False).runs["model"]
    with pytest.raises(InputError, match="gives NaN in 'output'"):
        run({"x": np.full((2, 3, 6), -30, np.float32)})
    assert np.isnan(run({"x": np.full((2, 3, 6), np.nan, np.float32)})["output"]).all()
