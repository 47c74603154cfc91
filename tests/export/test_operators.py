"""Operators that RTX or the stock translation lacks. Each must build, and match PyTorch at every length."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.export.workbench import NEEDS_RECENT_TORCH, Formula, assert_exports, masked, rows, run_module, tokens


def fill(model, x, mask):
    y = model.mix(x)
    y[mask] = x[mask].exp() * 2
    y[~mask] = 0
    return y


def two_marks(batch_size, length):
    mask = torch.zeros(batch_size, length + 1, dtype=torch.bool)
    mask.scatter_(1, torch.rand(mask.shape).argsort()[:, :2], True)
    return {**rows(batch_size, length + 1), "mask": mask}


def image_bytes(batch_size, length):
    return {"x": torch.randint(0, 256, (batch_size, length, 6), dtype=torch.uint8)}


def one_in_each_row(_, x):
    marks = torch.zeros_like(x)
    marks[torch.arange(2), x.argmax(1)] = 1
    return marks


CASES = {
    "masked writes": (fill, masked),
    "masked_scatter": (lambda model, x, mask: x.masked_scatter(mask[..., None], model.mix(x)), masked),
    "masked pooling": (
        lambda _, x, mask: (x[mask].mean(0), x[mask].sum(0), (x[mask] ** 2).mean(), x[x > 0].log().sum()),
        masked,
    ),
    "marked positions": (lambda _, x, mask: [x[mask].view(2, -1, 6)[:, index] for index in (0, -1)], two_marks),
    "indexed writes": (one_in_each_row, tokens),
    "counting": (
        lambda _, x: (torch.zeros(2, 9).scatter_add(1, x, x.float()), torch.zeros(9).index_add(0, x[0], x[1].float())),
        tokens,
    ),
    "lookups": (
        lambda _, x: (torch.isin(x, torch.tensor([1, 3])), torch.bucketize(x, torch.tensor([2, 5])), x & 3, x >> 1),
        tokens,
    ),
    "fourier": (lambda _, x: torch.fft.rfft(x).abs(), rows),
    "fourier over the length": (lambda _, x: torch.fft.irfft(torch.fft.rfft(x, dim=1) * 2, x.shape[1], 1), rows),
    "stft": (lambda _, x: torch.stft(x.flatten(1), 4, 2, window=torch.hann_window(4), return_complex=True).abs(), rows),
    "order statistics": (lambda _, x: (x.median(1)[0], x.cummax(1)[0], x.cumprod(-1), torch.cdist(x, x + 1)), rows),
    "small results": (lambda _, x: ((x * 1e-7).log1p() * 1e7, (x * 1e-7).expm1() * 1e7), rows),
    "logsigmoid": (lambda _, x: functional.logsigmoid(x * 200), rows),
    "pooling": (lambda _, x: (functional.adaptive_avg_pool1d(x.mT, 3), functional.max_pool1d(x.mT, 3, 2, 1)), rows),
    "inverted masks": (lambda _, x: (1.0 - x, 1 - x, 2 - x.float(), x.shape[1] - x), tokens),
    "choosing between masks": (lambda _, x, mask: torch.where(x[..., 0] > 0, mask, ~mask), masked),
    "eye and linspace": (lambda _, x: torch.eye(x.shape[1]) + torch.linspace(-1, 2, x.shape[1]), rows),
    "diagonal": (lambda _, x: ((x @ x.mT).diagonal(0, 1, 2), x.diagonal(2, 1, 2), x.diagonal(-1, 2, 0)), rows),
    "squeeze": (lambda _, x: (x.squeeze(-1), x.sum(1, keepdim=True)[None].squeeze()), rows),
    "split": (lambda _, x: (x.chunk(2, -1), x.split([1, 5], -1)), rows),
    "bytes": (lambda _, x: (x.mT.flip(1).float(), x + 100, x // 2, x > 5, (x.short() * 200).float()), image_bytes),
    "float64": (lambda _, x: (x.double() * 3).sum(1), rows),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[NEEDS_RECENT_TORCH] * (name == "pooling")) for name in CASES]
)
def test_a_rewritten_operator_builds_and_matches(tmp_path, name):
    function, sample = CASES[name]
    assert_exports(tmp_path, Formula(function), sample)


def test_embedding_bags_build_in_each_mode(tmp_path):
    bags = nn.ModuleList(nn.EmbeddingBag(9, 4, mode=mode, padding_idx=0) for mode in ("sum", "mean", "max"))
    assert_exports(tmp_path, Formula(lambda model, x: [bag(x) for bag in model.bags], bags=bags), tokens)


def test_a_size_that_depends_on_values_runs_in_onnx_runtime(tmp_path):
    exported = run_module(tmp_path, Formula(lambda _, x: (x > 0).nonzero()), engine=False)
    assert exported.specs["model"].outputs[0].shape == ("output_dim0", 3)
    exported.assert_matches(length=17)
