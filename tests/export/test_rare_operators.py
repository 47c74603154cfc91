"""Families of operators that TensorRT lacks as a whole. Each model must build, and match PyTorch at every length."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.export.workbench import NEEDS_RECENT_TORCH, Formula, assert_exports, rows, run_module, tokens


def pairs(x):
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def as_real(*results):
    return [torch.view_as_real(each) if each.is_complex() else each for each in results]


def complex_arithmetic(model, x):
    z, w = pairs(x), torch.complex(x[..., :3], x[..., 3:] + 5)
    return as_real(
        *(z * w.conj(), z / w, 2 / w, z * x[..., :3] + 1j, 1 - z / 3, torch.exp(1j * x), w.log(), w.sqrt(), z**2),
        *(z.abs(), w.angle(), z.real - z.imag, z.transpose(1, 2) @ w, torch.einsum("bli,blj->bij", z, w)),
    )


def complex_layouts(model, x):
    z = pairs(x)
    spectrum = torch.zeros(2, x.shape[1], 5, dtype=torch.cfloat)
    spectrum[..., :3] = z * model.filter
    return as_real(
        *(spectrum, z[:, -1], z[..., None].expand(-1, -1, -1, 2).flatten(1), torch.cat([z, z.flip(1)], 1).cumsum(1)),
        *(z.mean(1), torch.where(z.real > 0, z, 0), functional.pad(z, (1, 1)), x.to(torch.cfloat), *z.chunk(3, -1)),
        z * model.turns[: x.shape[1]].view(1, -1, 3),
    )


def inverse_stft(_, x):
    spectrum = torch.complex(x, x.flip(-1)).transpose(1, 2).repeat(1, 1, 2)
    return (
        torch.istft(spectrum, 10, 3, window=torch.hann_window(10)),
        spectrum[0].istft(11, 4, 9, torch.hamming_window(9), normalized=True, length=4 * x.shape[1]),
        torch.istft(spectrum, 10, 5, window=torch.ones(10), center=False),
    )


def folds(_, x):
    length, image = x.shape[1], functional.pad(x[:, None], (0, 0, 2, 2))
    settings = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 1), "stride": (2, 1)}
    return (
        functional.fold(x.mT, (2, 2 * length + 1), (2, 3), stride=2),
        functional.fold(functional.unfold(image, **settings), (length + 4, 6), **settings),
    )


def scatters(_, x):
    index, start = (x[..., :5].abs() * 2).long().clamp(max=3), x[:, :1].expand(-1, 5, -1)
    kinds = itertools.product(("sum", "mean", "prod", "amax", "amin"), (True, False))
    return [
        *(start.scatter_reduce(1, index, x, kind, include_self=own) for kind, own in kinds),
        *(
            (start * 9).long().scatter_reduce(1, index, (x * 9).long(), kind, include_self=False)
            for kind in ("mean", "amax")
        ),
        start.index_reduce(1, index[0, :, 0], x, "amax"),
    ]


def more_indices_than_places(_, x):
    index = (x > 0).long()
    start = x[..., :3]
    marked = torch.zeros_like(start)
    marked.scatter_(-1, index, 1.0)
    return [
        marked,
        start.scatter(2, index, index * 2.0 - 5),
        (start > 0).scatter(2, index, True),
        start.scatter_reduce(2, index, x, "amax", include_self=False),
        start.scatter_reduce(2, index, x, "mean", include_self=False),
    ]


def smooth_resizing(_, x):
    image = functional.pad(x[:, None], (0, 0, 1, 2), value=0.5)
    targets = {"size": (5, 4)}, {"size": (3, 9), "align_corners": True}, {"scale_factor": 0.6}
    return [
        functional.interpolate(image, mode=mode, antialias=True, **target)
        for mode in ("bilinear", "bicubic")
        for target in targets
    ]


def pooling_indices(_, x):
    image = functional.pad(x[:, None], (0, 0, 1, 2)).round()
    values, places = functional.max_pool2d(image, 2, return_indices=True)
    return (
        functional.max_unpool2d(values, places, 2, output_size=image.shape),
        functional.max_pool2d(image, (3, 2), 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        functional.max_pool1d(x.mT, 3, 2, 1, return_indices=True),
        functional.max_pool3d(image[None].transpose(1, 2), 2, 1, return_indices=True),
    )


def stable_sorts(_, x):
    return (
        x.sort(dim=1, stable=True),
        x.float().argsort(dim=1, descending=True, stable=True),
        (x > 4).argsort(stable=True),
    )


def bits_of_short_integers(_, x):
    byte, word = (x * 31).to(torch.uint8), (x * 77 - 300).int()
    unpacked = byte[..., None] >> torch.arange(0, 8, 2, dtype=torch.uint8) & 3
    word ^= word << 25
    return unpacked, byte << 3, ~byte, byte ^ byte.flip(1), byte | 0x81, word, word >> x.int() * 4, x & x.shape[1]


CASES = {
    "complex arithmetic": (complex_arithmetic, rows),
    "istft": (inverse_stft, rows),
    "fold": (folds, rows),
    "scatter_reduce": (scatters, rows),
    "more indices than places": (more_indices_than_places, rows),
    "antialiasing": (smooth_resizing, rows),
    "max-pool indices": (pooling_indices, rows),
    "stable sorts": (stable_sorts, tokens),
    "bits": (bits_of_short_integers, tokens),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[NEEDS_RECENT_TORCH] * (name == "max-pool indices")) for name in CASES]
)
def test_a_family_of_operators_builds_and_matches(tmp_path, name):
    function, sample = CASES[name]
    assert_exports(tmp_path, Formula(function), sample)


@NEEDS_RECENT_TORCH
def test_complex_weights_build_and_match(tmp_path):
    model = Formula(complex_layouts, filter=nn.Parameter(torch.randn(3, dtype=torch.cfloat)))
    model.register_buffer("turns", torch.randn(24, 3, dtype=torch.cfloat))
    assert_exports(tmp_path, model)


def routed(model, x):
    flat = x.flatten(0, 1)
    weights, chosen = model.mix(flat)[:, :2].sigmoid(), model.mix(flat)[:, 2:].topk(2)[1]
    added, written, masked = torch.zeros_like(flat), torch.zeros_like(flat), x.clone()
    for number, expert in enumerate(model.experts):
        slot, row = torch.where(functional.one_hot(chosen, 4).permute(2, 1, 0)[number])
        added.index_add_(0, row, expert(flat[None, row].reshape(-1, 6)) * weights[row, slot, None])
        row, slot = (chosen == number).nonzero(as_tuple=True)
        written[row] += expert(flat[row]) * weights[row, slot].unsqueeze(-1)
        mask = x.argmax(-1) == number
        masked[mask] = expert(x[mask])
    return added, written, masked


def test_tokens_are_routed_to_experts(tmp_path):
    experts = nn.ModuleList(nn.Sequential(nn.Linear(6, 5), nn.SiLU(), nn.Linear(5, 6)) for _ in range(2))
    assert_exports(tmp_path, Formula(routed, experts=experts))


@pytest.mark.parametrize("mixed", [lambda y: y.softmax(0), lambda y: y - y.amax(0), lambda y: y * y.shape[0]])
def test_rows_that_see_each_other_are_not_joined_by_the_rest(tmp_path, mixed):
    def route(_, x):
        (row,) = torch.where(x[0, :, 0] >= x[0, 0, 0])
        return x[1].index_add(0, row, mixed(x[0][row]))

    run_module(tmp_path, Formula(route), engine=False).assert_matches(length=17)


@pytest.mark.slow
def test_the_experts_of_transformers_build_and_match(tmp_path):
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MixtralConfig(vocab_size=9, num_hidden_layers=1, num_local_experts=4, initializer_range=0.3, **sizes)
    assert_exports(
        tmp_path, Formula(lambda model, x: model.net(x, use_cache=False)[0], net=MixtralModel(config)), tokens
    )


def recurrent_layers():
    return nn.ModuleList(
        [
            nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, proj_size=3),
            nn.LSTM(6, 3, batch_first=True, bias=False),
            nn.GRU(6, 3, batch_first=True, bidirectional=True),
            nn.RNN(6, 3, 2, batch_first=True),
            nn.RNN(6, 3, batch_first=True, nonlinearity="relu"),
        ]
    )


def first_state(x):
    return x[:, 0, :3].expand(4, -1, -1).contiguous(), x[:, -1, :5].expand(4, -1, -1).contiguous()


def test_recurrent_layers_build_and_match(tmp_path):
    def run(model, x):
        return model.cells[0](x, first_state(x)), model.cells[2](x[0]), [cell(x) for cell in model.cells[1:]]

    assert_exports(tmp_path, Formula(run, cells=recurrent_layers()))


def with_lengths(batch_size, length):
    return {**rows(batch_size, length), "lengths": torch.randint(1, length + 1, (batch_size,))}


@pytest.mark.slow
def test_packed_sequences_build_and_match(tmp_path):
    def run(model, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        results = [model.cells[0](packed, first_state(x)), *(cell(packed) for cell in model.cells[2:4])]
        return [(pad_packed_sequence(steps, True, -1, x.shape[1]), state) for steps, state in results]

    assert_exports(tmp_path, Formula(run, cells=recurrent_layers()), with_lengths)


@pytest.mark.parametrize("engine", [True, False])
def test_unpacking_to_the_longest_sequence(tmp_path, engine):
    def run(model, x):
        packed = pack_padded_sequence(x, (x[..., 0] > 0).sum(1).clamp(min=1), True, enforce_sorted=False)
        return pad_packed_sequence(model.cell(packed)[0], True)[0].mean(1)

    run_module(tmp_path, Formula(run, cell=nn.GRU(6, 3)), engine=engine).assert_matches(length=17)
