"""Small random models, each a few lines of source drawn from a seed.

Every line maps `x`, of shape [batch, n, 6] with n of 1 or more, to another such tensor. So PyTorch runs each model at
every length, and a refusal is the exporter's own.
"""

import importlib.util
import random

#: Whole numbers of either sign, from the current length.
NUMBERS = [
    "({far} - n) // {small}",
    "n // -{small}",
    "-(-n // {small})",
    "({far} - n) % {small}",
    "-n % {small}",
    "math.ceil(n * {share})",
    "math.floor(n * {share})",
    "math.floor(n / {factor})",
    "round(n * {share})",
    "math.trunc(({far} - n) * {share})",
    "math.ceil(n / {small})",
    "math.floor(math.sqrt(n * {small}))",
    "math.ceil(n ** {share})",
    "math.ceil(n * {share} * {factor})",
    "math.floor(n * {share} + 0.5)",
    "torch.sym_int(n * {share})",
    "n * {small} // {other}",
]
#: Sizes from 1 to the current length.
SIZES = [
    "math.ceil(n * {share})",
    "max(1, math.floor(n * {share}))",
    "max(1, round(n * {share}))",
    "max(1, torch.sym_int(n * {share}))",
    "-(-n // {small})",
    "(n + 1) // 2",
    "math.ceil(math.sqrt(n))",
    "min(n, {far})",
]
LINES = {
    "arithmetic": [
        "x + torch.sin((torch.arange(n) + {number}).float())[:, None]",
        "x + ({number}) % 3",
        "x * (n * {share} % 1 + 0.5)",
        "x / math.sqrt(n) + n ** -{share}",
        "x + ((torch.arange(n) - {number}) // {small} % 2)[:, None]",
        "x + torch.linspace(-1, {factor}, n)[:, None]",
        "x + (torch.linspace(0, {far}, n).long() % 2)[:, None]",
        "x + torch.arange(0, n, {factor}).floor().sum() % 2",
        "x + (torch.arange(n) * {far} / n).long()[:, None] % 2",
    ],
    "slicing": [
        "x[:, : {size}]",
        "x[:, -({size}) :]",
        "x[:, ({size}) - 1 :]",
        "x[:, ::{small}]",
        "x[:, :{far}]",
        "x[:, -{far}:]",
        "x.narrow(1, 0, {size})",
        "x.roll({number}, 1)",
        "x.flip(1)",
        "x + x[:, ({size}) - 1, None]",
        "x[:, torch.linspace(0, n - 1, {other}).long()]",
        "x[:, (torch.arange(n) + {number}) % n]",
        "torch.cat([x, x[:, : {size}]], 1)",
        "x.repeat_interleave(2, 1)[:, : n + 1]",
    ],
    "padding": [
        "F.pad(x, (0, 0, 0, -n % {small}))",
        "F.pad(x, (0, 0, {size}, 1), value=0.5)",
        "F.pad(x, (0, 0, {small}, -1))",
        "F.pad(x.mT, ({small}, 1), mode='replicate').mT",
        "F.pad(F.pad(x.mT, (1, 1)), (2, 1), mode='reflect').mT",
        "F.pad(x.mT, (1, 1), mode='circular').mT",
        "F.pad(x, (0, 0, 0, -(-n // {small}) * {small} - n)).unflatten(1, (-1, {small})).mean(2)",
    ],
    "resizing": [
        "F.interpolate(x.mT, size={far}, mode={mode}).mT",
        "F.interpolate(x.mT, size={size}, mode={mode}).mT",
        "F.interpolate(x.mT, scale_factor={factor}, mode={mode}).mT",
        "F.interpolate(F.pad(x.mT, (2, 2)), scale_factor={share}, mode={mode}).mT",
        "F.interpolate(x.mT, scale_factor={factor}, mode='linear', align_corners=True).mT",
        "F.interpolate(x.mT, scale_factor={factor}, mode={mode}, recompute_scale_factor=True).mT",
        "F.interpolate(x[:, None], scale_factor=({factor}, 1), mode={image_mode})[:, 0]",
        "F.interpolate(x[:, None], size=({size}, 6), mode={image_mode})[:, 0]",
        "F.adaptive_avg_pool1d(x.mT, {other}).mT",
        "F.adaptive_max_pool1d(x.mT, {other}).mT",
        "F.avg_pool1d(x.mT, 3, {stride}, 1, ceil_mode={flag}, count_include_pad={other_flag}).mT",
        "F.max_pool1d(x.mT, 3, {stride}, 1, ceil_mode={flag}).mT",
        "F.conv1d(x.mT, self.kernel, stride={stride}, padding=1).mT",
        "F.conv_transpose1d(x.mT, self.kernel, stride=2, padding=1).mT",
    ],
    "reductions": [
        "x - x.mean(1, keepdim=True) / 2",
        "x + x[:, : {size}].amax(1, keepdim=True)",
        "x + x.sum(1, keepdim=True) / ({size})",
        "x + x.var(1, keepdim=True, correction=0)",
        "x.cumsum(1) / torch.arange(1, n + 1)[:, None]",
        "x + x.softmax(1)",
        "x - x.logsumexp(1, keepdim=True)",
        "x.topk({size}, 1)[0]",
    ],
    "masks": [
        "x * (torch.arange(n) < n * {share})[:, None]",
        "x.masked_fill((torch.arange(n) >= {number})[:, None], 0.5)",
        "torch.where((torch.arange(n) / n <= {share})[:, None], x, -x)",
        "torch.ones(n, n).tril({number}) @ x / n + x",
        "F.scaled_dot_product_attention(x, x, x, (torch.arange(n)[:, None] - torch.arange(n)).abs() < {size})",
    ],
}
SOURCE = """\
import math

import torch
from torch.nn import functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = torch.nn.Parameter(torch.randn(6, 6, 3) / 4)

    def forward(self, x):
{}
        return x
"""


def draw(seed):
    """The source of a model, and its range of lengths."""
    chance = random.Random(seed)

    def filled(line):
        constants = {
            "small": chance.randint(2, 8),
            "other": chance.randint(3, 12),
            "far": chance.randint(10, 70),
            "stride": chance.randint(1, 3),
            "share": chance.choice([0.1 * 3, 0.3, 1 / 3, 0.35, 0.5, 0.55, 0.6, 0.7, 0.9]),
            "factor": chance.choice([1.1, 1.2, 1.3, 1.5, 1.7, 2, 2.3]),
            "mode": repr(chance.choice(["nearest", "nearest-exact", "linear", "area"])),
            "image_mode": repr(chance.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])),
            "flag": chance.random() < 0.5,
            "other_flag": chance.random() < 0.5,
        }
        number, size = (chance.choice(each).format(**constants) for each in (NUMBERS, SIZES))
        return line.format(number=f"({number})", size=size, **constants)

    lines = [filled(chance.choice(LINES[kind])) for kind in chance.choices(list(LINES), k=chance.randint(2, 4))]
    body = "\n".join(f"        n = x.shape[1]\n        x = {line}" for line in lines)
    least, most = chance.choice([1, 1, 2, 5]), chance.randint(60, 130)
    return SOURCE.format(body), {"min": least, "opt": chance.randint(least, most), "max": most}


def load(source, folder):
    """The model, from a file, so that a refusal can show its line."""
    (path := folder / "random_model.py").write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model()
