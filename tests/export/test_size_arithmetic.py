"""Arithmetic on a size gives what Python and PyTorch give, at every size and not only at the samples."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from pipeline.errors import StageError
from pipeline.export import size_arithmetic
from tests.export import random_models
from tests.export.workbench import (
    NEEDS_RECENT_TORCH,
    TWO_LENGTHS,
    Formula,
    assert_exports,
    masked,
    rows,
    run_module,
    two_sequences,
)

LONG = {"length": {"min": 2, "opt": 64, "max": 200}}
NUMBERS = [
    lambda n: (100 - n) // 3,
    lambda n: n // -4,
    lambda n: (50 - n) % 7,
    lambda n: n % -5,
    lambda n: -(-n // 8),
    lambda n: math.ceil(n * 0.3),
    lambda n: math.ceil(n * 0.1 * 3),
    lambda n: math.floor(n * 0.7),
    lambda n: math.floor(n * -0.55),
    lambda n: math.ceil((60 - n) / 7),
    lambda n: math.trunc((60 - n) * 0.29),
    lambda n: round(n / 2),
    lambda n: round(n * 0.35),
    lambda n: math.floor(math.sqrt(n * 49)),
    lambda n: math.floor((n * 3) ** (1 / 3)),
    lambda n: math.floor(n // 0.1),
    lambda n: math.floor(7 // (n * 0.1)),
    lambda n: n**2,
]


def test_whole_numbers_from_a_length_are_exact(tmp_path):
    def numbers(_, x):
        return torch.stack([torch.full((), number(x.shape[1])) for number in NUMBERS])

    run = run_module(tmp_path, Formula(numbers), axes=LONG).runs["model"]
    for n in range(2, 201):
        assert run(rows(2, n))["output"].tolist() == [number(n) for number in NUMBERS], n


def test_a_shape_from_floats_is_computed_with_integers_and_no_table(tmp_path):
    def cut(_, x):
        n = x.shape[1]
        blocks = -(-n // 8)
        padded = functional.pad(x, (0, 0, 0, blocks * 8 - n)).unflatten(1, (blocks, 8))
        return x[:, : math.ceil(n * 0.3)], x[:, math.floor(n * 0.7) :], padded

    exported = assert_exports(tmp_path, Formula(cut), axes=LONG)
    nodes = onnx.load(tmp_path / exported.specs["model"].onnx, load_external_data=False).graph.node
    assert not {"Ceil", "Floor"} & {node.op_type for node in nodes}
    assert max(np.prod(node.attribute[0].t.dims) for node in nodes if node.op_type == "Constant") < 10


def test_floats_from_a_length_keep_their_last_bit_where_it_decides(tmp_path):
    def picks(_, x):
        n = x.shape[1]
        return (
            torch.arange(n) < n * 0.3,
            x * (n * 0.1 % 1),
            torch.linspace(0, n - 1, 8).long(),
            torch.linspace(0, 30, n).round(),
            torch.linspace(-3, 50, n, dtype=torch.int64),
            torch.arange(0, n, 0.7).floor(),
            torch.arange(0, 1 - 1e-6, 1 / n) >= 0.5,
            torch.arange(n * 0.3),
            torch.linspace(-1, 2, n)[:, None] * x / math.sqrt(n),
        )

    assert_exports(tmp_path, Formula(picks), axes=LONG)


def test_two_lengths_may_meet_in_one_float(tmp_path):
    def shares(_, x, y):
        n, m = x.shape[1], y.shape[1]
        numbers = math.ceil(n / m), (m - n) // m, math.floor(n / m * 0.7 * m), math.ceil(n * m * 0.1)
        return [torch.full((), each) for each in numbers], functional.interpolate(x.mT, m)

    exported = run_module(tmp_path, Formula(shares), two_sequences, TWO_LENGTHS)
    for length in range(1, 25):
        for other in range(1, 13):
            exported.assert_matches(length=length, other=other)


@pytest.mark.parametrize(
    "modes",
    [
        ("nearest", "nearest"),
        ("linear", "bilinear"),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in [("nearest-exact", "nearest-exact"), ("linear", "bicubic")]
        ),
    ],
)
def test_a_resize_picks_the_places_that_pytorch_picks(tmp_path, modes):
    settings = [{"size": 32}, {"scale_factor": 0.7}, {"scale_factor": 1.1}, {"scale_factor": 2.1}]
    if modes[0] == "linear":
        settings[-1] |= {"align_corners": True}

    def resized(_, x):
        pairs = zip((x.mT, x[:, None]), modes, strict=True)
        return [functional.interpolate(tensor, mode=mode, **each) for tensor, mode in pairs for each in settings]

    assert_exports(tmp_path, Formula(resized), axes=LONG)


class KeepsAShare(torch.nn.Module):
    def forward(self, x):
        return x * math.ceil(x.shape[1] * 0.3)


class PicksFrames(torch.nn.Module):
    def forward(self, x):
        return x[:, torch.linspace(0, x.shape[1] - 1, 8).long()]


@pytest.mark.parametrize(
    ("model", "fault"),
    [(KeepsAShare, "at length=50, Python computes 15 and the graph 16"), (PicksFrames, "evenly spaced floats")],
)
def test_what_has_no_exact_form_is_refused_with_its_line(tmp_path, monkeypatch, model, fault):
    monkeypatch.setattr(size_arithmetic, "_MOST_ENTRIES", 100)
    with pytest.raises(StageError, match=rf"{fault}.*\n  test_size_arithmetic\.py:\d+ .*shape"):
        run_module(tmp_path, model(), axes=LONG, engine=False)


def test_a_count_of_values_may_be_divided_but_not_scaled_by_a_float(tmp_path):
    def using(number):
        return Formula(lambda _, x, mask: x + number(mask.sum().item()))

    assert_exports(tmp_path / "integers", using(lambda k: (9 - k) // 4 + math.ceil(k / 3)), masked, engine=False)
    with pytest.raises(StageError, match="depends on a tensor's values"):
        run_module(tmp_path / "floats", using(lambda k: math.ceil(k * 0.3)), masked, engine=False)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda _, x: x / float(x.shape[1]), "torch.sym_float(...) for float(...)"),
        (lambda _, x: x / len(x[0]), ".shape[0] for len(...)"),
    ],
)
def test_a_plain_number_from_a_length_is_refused_with_what_to_write(tmp_path, function, remedy):
    with pytest.raises(StageError, match=r"length into a Python number.*\n  test_size_arithmetic\.py") as refusal:
        run_module(tmp_path, Formula(function), engine=False)
    assert f"write {remedy}" in str(refusal.value)


def from_lines(folder, *lines):
    """A model in a module of its own."""
    return random_models.load(random_models.SOURCE.format("\n".join(f"        {line}" for line in lines)), folder)


def test_int_of_a_size_stays_a_size(tmp_path):
    model = from_lines(
        tmp_path,
        "n: int = int(x.shape[1])",
        "assert isinstance(n, int)",
        "x = x[:, : int(n * 0.7) + 1] + int((20 - n) * 0.35) + int('10', 2)",
    )
    assert_exports(tmp_path, model, axes=LONG)
    assert "int" not in model.forward.__globals__


@pytest.mark.parametrize(
    ("condition", "fault"), [("type(97) is int", r"math\.floor\(...\) for int"), ("isinstance(n, int)", "length=97")]
)
def test_a_branch_beside_int_of_a_size_is_not_lost(tmp_path, condition, fault):
    model = from_lines(tmp_path, "n = int(x.shape[1])", f"x = x * 2 if {condition} and n % 97 == 0 else x / n")
    with pytest.raises(StageError, match=fault):
        run_module(tmp_path, model, axes=LONG, engine=False)


def test_what_that_refusal_advises_stays_dynamic_and_len_of_the_batch_is_no_fault(tmp_path):
    def converts(_, x):
        n = x[0].shape[0]
        return x[:, : math.floor(n * 0.7) + 1] / torch.sym_float(n) + len(x), x * math.floor((n + 1) // 2 * 0.7)

    assert_exports(tmp_path, Formula(converts))


def test_the_lesser_of_a_length_and_a_number_is_no_branch_in_a_second_trace(tmp_path):
    def best(_, x):
        x = x.repeat_interleave(2, 1)[:, : x.shape[1] + 1]
        return x.narrow(1, 0, min(x.shape[1], 37))

    assert_exports(tmp_path, Formula(best), axes={"length": {"min": 5, "opt": 34, "max": 109}})


def test_the_size_of_a_slice_follows_from_its_bounds_whatever_their_sign(tmp_path):
    def parts(_, x):
        n = x.shape[1]
        head, tail = x[:, : math.ceil(math.sqrt(n))].mT, x[:, -math.ceil(n * 0.7) :].mT
        either = x[:, : 2 * n - 7].shape[1]
        return functional.pad(head, (1, 1), "circular"), functional.interpolate(tail, None, 2), x + round(either * 0.3)

    assert_exports(tmp_path, Formula(parts))


def test_pooling_and_rolling_take_a_size(tmp_path):
    def moves(_, x):
        n = x.shape[1]
        pooled = functional.adaptive_max_pool2d(x, (5, 4), return_indices=True)
        return pooled, functional.interpolate(x.mT, (n + 1) // 2, mode="area"), x.roll(7 - n * 2, 1), x.roll(n // 3)

    assert_exports(tmp_path, Formula(moves))


def test_a_window_far_larger_than_the_image_averages_all_of_it(tmp_path):
    def moves(_, x):
        return functional.avg_pool2d(x, 2560, ceil_mode=True)

    assert_exports(tmp_path, Formula(moves))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, k: x[:, : k.max()].sum(1),
        lambda x, k: x.sum() * torch.arange(k[0]),
        lambda x, k: x.repeat(1, k[1], 1),
    ],
)
@NEEDS_RECENT_TORCH
def test_an_input_whose_value_sets_a_size_runs_in_onnx_runtime_and_is_refused_for_tensorrt(tmp_path, use):
    def sample(batch_size, length):
        return {**rows(batch_size, length), "k": torch.randint(1, length + 1, (batch_size,))}

    model = Formula(lambda _, x, k: use(x, k))
    assert_exports(tmp_path / "graph", model, sample, engine=False)
    with pytest.raises(StageError, match=r"(?s)value of its input 'k' sets the size.*onnxruntime"):
        run_module(tmp_path / "engine", model, sample)
