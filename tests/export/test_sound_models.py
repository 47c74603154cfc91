"""Models that a plain export gets wrong or cannot take, and that must come out right at every length."""

import collections
import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.contract.files import Span
from pipeline.store.samples import read_samples
from tests.export.workbench import NEEDS_RECENT_TORCH, TWO_LENGTHS, Formula, assert_exports, masked, rows, two_sequences

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Decision:
    choice: torch.Tensor
    detail: dict


def test_a_tiny_epsilon_survives(tmp_path):
    def silent_end(batch_size, length):
        x = rows(batch_size, length)["x"]
        x[:, -1] = 0
        return {"x": x}

    def normalized(_, x):
        return (x.abs() + 1e-12).log(), x / (x.norm(dim=-1, keepdim=True) + 1e-9), functional.normalize(x, dim=-1)

    assert_exports(tmp_path, Formula(normalized), silent_end)


def test_one_tensor_given_for_two_inputs_stays_two_inputs(tmp_path):
    def shared(batch_size, length):
        x = rows(batch_size, length)["x"]
        return {"query": x, "memory": [x]}

    exported = assert_exports(tmp_path, Formula(lambda _, query, memory: query - 3 * memory[0]), shared)
    result = exported.runs["model"]({"query": torch.ones(2, 4, 6), "memory.0": torch.zeros(2, 4, 6)})
    assert torch.equal(result["output"], torch.ones(2, 4, 6))


def test_tensors_take_the_names_of_their_arguments_whatever_the_order(tmp_path):
    class Ratio(nn.Module):
        def forward(self, top, *, bottom):
            return {"ratio": top / bottom, "gap": top - bottom}

    def backwards(batch_size, length):
        return {"bottom": 1 + torch.rand(batch_size, length), "top": torch.randn(batch_size, length)}

    run = assert_exports(tmp_path, Ratio(), backwards).runs["model"]
    result = run({"bottom": torch.full((2, 1), 4.0), "top": torch.ones(2, 1)})
    assert (result["ratio"][0, 0], result["gap"][0, 0]) == (0.25, -3)


def test_nested_arguments_and_results_keep_their_classes(tmp_path):
    def nested(batch_size, length):
        return {"scene": {"pair": Pair(*(rows(batch_size, length)["x"] for _ in "ab"))}, "hint": None}

    def decide(model, scene, hint):
        first, second = scene["pair"]
        return Decision(first.argmax(-1), {"scores": Pair(model.mix(second), None), "length": first.shape[1]})

    exported = assert_exports(tmp_path, Formula(decide), nested)
    with exported.attach():
        result = exported.subject.model(**nested(2, 9))
    assert (type(result), type(result.detail["scores"]), result.detail["length"]) == (Decision, Pair, 9)


def test_an_output_may_be_an_input_a_weight_a_constant_or_another_output(tmp_path):
    assert_exports(tmp_path, Formula(lambda model, x, mask: (x, x, model.mix.weight, torch.ones(3), x.sum())), masked)


def test_an_input_may_be_changed_in_place(tmp_path):
    def overwrite(model, x):
        x[x < 0] = 0.1
        x[:, 0] = 1
        x += 1
        return model.mix(x)

    assert_exports(tmp_path, Formula(overwrite))


def test_a_model_in_training_mode_is_exported_for_inference(tmp_path):
    layers = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout1d())
    assert_exports(tmp_path, Formula(lambda model, x: model.layers(x.mT), layers=layers).train())


def test_two_axes_with_one_usual_size_stay_apart(tmp_path):
    model = Formula(lambda model, x, y: model.attend(x, y, y), attend=nn.MultiheadAttention(6, 2, batch_first=True))
    spec = assert_exports(tmp_path, model, two_sequences, TWO_LENGTHS).specs["model"]
    assert [each.shape[1] for each in spec.inputs] == ["length", "other"]


@pytest.mark.parametrize(
    ("before", "least", "most"),
    [
        (lambda x: x[:, ::3], 1, 8),
        (lambda x: x.repeat_interleave(2, 1), 2, 48),
        (lambda x: functional.pad(x, (0, 0, 0, -x.shape[1] % 5)), 5, 25),
    ],
)
def test_a_length_that_follows_an_axis_gets_its_own_range(tmp_path, before, least, most):
    exported = assert_exports(tmp_path, Formula(lambda model, x: model.mix(before(x))), components=["mix"])
    assert exported.metadata["axis_ranges"][exported.specs["mix"].inputs[0].shape[1]] == [least, most]


@pytest.mark.parametrize("use", [lambda mix, x, y: mix(torch.cat([x, y], 1)), lambda mix, x, y: (mix(x), mix(y))])
def test_a_component_may_serve_two_axes(tmp_path, use):
    model = Formula(lambda model, x, y: use(model.mix, x, y))
    assert_exports(tmp_path, model, two_sequences, TWO_LENGTHS, components=["mix"])


def test_slices_and_arithmetic_on_the_length_stay_dynamic(tmp_path):
    def uses(_, x):
        n = x.shape[1]
        cuts = x[:, :16], x[:, -4:], x[:, -1], x[:, 1:] - x[:, :-1], x.topk(min(3, n), 1)[0]
        return *cuts, x.sum(1) / n + math.sqrt(n), x[:, (torch.arange(n) + 2) % n]

    assert_exports(tmp_path, Formula(uses))


def test_a_cache_that_does_not_change_the_result_is_no_state(tmp_path):
    def with_table(model, x):
        if getattr(model, "table", None) is None or model.table.shape[0] < x.shape[1]:
            model.table = torch.arange(x.shape[1]).sin()
        model.latest = x + model.table[: x.shape[1], None]
        return model.latest

    assert_exports(tmp_path, Formula(with_table))


@NEEDS_RECENT_TORCH
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_not_unrolled_for_one_length(tmp_path, kind):
    assert_exports(tmp_path, Formula(lambda model, x: model.cell(x), cell=kind(6, 4, batch_first=True)))


def test_torchs_transformer_takes_a_causal_mask_and_padding(tmp_path):
    def encode(model, x, mask):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return model.encoder(x, mask=causal), model.encoder(x, src_key_padding_mask=~mask)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
    assert_exports(tmp_path, Formula(encode, encoder=encoder), masked)


def test_a_row_that_may_attend_to_nothing_gives_zeros_as_in_pytorch(tmp_path):
    def attend(_, x, mask):
        return functional.scaled_dot_product_attention(x, x, x, mask[:, None] & mask[..., None])

    assert_exports(tmp_path, Formula(attend), masked)


def test_a_check_that_two_tied_lengths_agree_is_no_branch(tmp_path):
    def halves(model, x, y):
        assert x.shape[1] == (y.shape[1] + 1) // 2
        return model.mix(x) + y[:, ::2]

    model = Formula(lambda model, x: model.part(x=x[:, ::2] * 2, y=x), part=Formula(halves))
    assert_exports(tmp_path, model, axes={"length": {"min": 3, "opt": 8, "max": 24}}, components=["part"], engine=False)


@pytest.mark.parametrize("keeps", [True, False])
def test_a_nested_mask_that_hides_nothing_is_verified_with_padding(tmp_path, keeps):
    def sample(batch_size, length):
        return {"batch": {**rows(batch_size, length), "mask": torch.full((batch_size, length), keeps)}}

    model = Formula(lambda model, batch: model.mix(batch["x"]) * (batch["mask"] == keeps)[..., None])
    exported = assert_exports(tmp_path, model, sample, engine=False)
    samples = read_samples(Span.of(tmp_path / exported.specs["model"].samples))
    assert any((each.inputs["batch.mask"] != keeps).any() for each in samples)
