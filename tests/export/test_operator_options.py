"""Every option of operators that TensorRT takes only in their plainest form. Each must build, and match PyTorch."""

import itertools

import pytest
import torch
from torch import einsum, nn
from torch.nn import functional

from tests.export.workbench import NEEDS_RECENT_TORCH, Formula, assert_exports, rows, run_module

SHORT = {"length": {"min": 1, "opt": 5, "max": 9}}


def image_of(x):
    return functional.pad(x[:, None], (0, 0, 1, 2), value=0.5)


def averages(_, x):
    image = image_of(x)
    volume = torch.stack([image, image * 2, image.flip(-1)], 2)
    return [
        functional.avg_pool2d(image, 3, 1, 1, divisor_override=1),
        functional.avg_pool2d(image[0], (3, 2), 2, (1, 0), ceil_mode=True, divisor_override=5),
        functional.avg_pool2d(image, 2, ceil_mode=True),
        functional.avg_pool2d(image, 2560, ceil_mode=True),
        functional.avg_pool3d(volume, 2, divisor_override=3),
        *(functional.avg_pool1d(x.mT, 2, 2, 1, True, counts) for counts in (True, False)),
        *(functional.avg_pool2d(image, (3, 4), (2, 3), 1, True, counts) for counts in (True, False)),
        *(functional.avg_pool3d(volume, 3, 2, (1, 0, 1), True, counts) for counts in (True, False)),
        functional.max_pool2d(image, 2, 2, 1, ceil_mode=True),
        functional.max_pool3d(volume, (1, 2, 2), 3, ceil_mode=True),
    ]


def windows_as_long_as_a_side(_, x):
    image = image_of(x)
    return [
        functional.max_pool1d(x.mT, x.size(1)),
        functional.avg_pool1d(x.mT, kernel_size=x.size(1), stride=1),
        functional.avg_pool2d(image, image.shape[2:]),
        functional.max_pool2d(image, (image.shape[2], 3), (1, 2), (0, 1)),
        functional.avg_pool3d(image[:, None], image.shape[1:], count_include_pad=False),
    ]


def reductions_of_all(_, x):
    return [
        *(x.amax(), x.amin(), x.amax(keepdim=True), x.amin((), True), x.sum().amax(), x.aminmax(), x.aminmax(dim=1)),
        *((x > 2).amax(), (x > -2).amin(1), (x > 2).max(), (x > -2).min(), (x * 9).long().amin()),
        *(x.sum(()), x.mean(()), x.mean(None, True), x.sum(None, True), x.logsumexp((0, 1, 2)), x.norm()),
        *(x.argmax(keepdim=True), x.argmin(keepdim=True), x.var(), x.std(None, keepdim=True), x.nansum()),
        *(x.argmax(), x[0, 0].argmin(0), x[0, 0].max(0), x[0, 0].min(0, True), (x > 0).max(1), x[0, 0].sort()),
        *(x.relu().count_nonzero(), x.median(), x.kthvalue(2), (x > 2).any(()), (x > -2).all(None, True)),
    ]


def einsums(model, x):
    weight = model.mix.weight
    whole = (x * 3).long()
    return [
        einsum("bQd,bKd->bQK", x, x + 1),
        einsum(x, [0, 1, 2], x + 1, [0, 30, 2], [0, 30, 1]),
        einsum("...i,...ij->...j", x, weight),
        einsum("b...i, ...i -> ...b", x, x[0]),
        einsum("bld,Zd", x, weight),
        einsum("...d,ed", x, weight),
        einsum("bld,de,bme->blm", x, weight, x),
        einsum("bld,bld->bl", x, x[:1, :, :1]),
        einsum("bld,dd->lb", x, weight),
        einsum("bll->b", x @ x.mT),
        einsum("bld->dl", x),
        einsum("bld,bld", x, x),
        einsum("bld,->dlb", x, x.mean()),
        einsum("bld,bmd->blm", whole, whole),
        einsum("l,d->ld", x[0, :, 0], weight[0]),
    ]


def grid_samples(model, x):
    image = torch.cat([image_of(x), image_of(x.flip(-1))], 1)
    volume = torch.stack([image, image * 2, image.flip(-1)], 2)
    points = model.mix(x) * 2
    options = list(itertools.product(("zeros", "border", "reflection"), (True, False)))
    turned = functional.affine_grid(x[:, 0].view(-1, 2, 3), image.shape, align_corners=False)
    return [
        functional.grid_sample(image, turned, align_corners=False),
        *(
            functional.grid_sample(image, points.unflatten(-1, (3, 2)), mode, *option)
            for mode in ("bilinear", "nearest", "bicubic")
            for option in options
        ),
        *(
            functional.grid_sample(volume, points.unflatten(-1, (1, 2, 3)), mode, *option)
            for mode in ("bilinear", "nearest")
            for option in options
        ),
    ]


def sizes_in_tensors(_, x):
    shapes = [x.shape[1:], x[:, ::2].shape[1:]]
    return [
        x.mean() + torch.as_tensor(shapes),
        x.mean() + torch.tensor(shapes).prod(1),
        x.mean() + torch.asarray(x.shape),
        x.mean() + torch.as_tensor(x.shape[1] / 4, dtype=torch.float32),
        x.new_tensor([x.shape[1], 2]) / 3,
    ]


def factors_from_sizes(model, x):
    table = model.mix.weight[None, None]
    factors = [(size + 0.1) / 6 for size in x.shape[1:]]
    return [
        *(
            x + functional.interpolate(table, scale_factor=factors, mode=mode)[0]
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        ),
        functional.interpolate(table, scale_factor=factors, mode="bicubic", align_corners=True),
        functional.interpolate(table, scale_factor=factors, mode="bilinear", recompute_scale_factor=True),
        functional.interpolate(table, scale_factor=factors, mode="bicubic", antialias=True),
        functional.interpolate(table[0], scale_factor=factors[0], mode="linear"),
        functional.interpolate(table[None], scale_factor=[2.0, *factors], mode="trilinear"),
    ]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(averages, marks=NEEDS_RECENT_TORCH),
        *(windows_as_long_as_a_side, reductions_of_all, einsums, sizes_in_tensors),
        *(pytest.param(function, marks=pytest.mark.slow) for function in (grid_samples, factors_from_sizes)),
    ],
)
def test_every_option_builds_and_matches(tmp_path, function):
    assert_exports(tmp_path, Formula(function), rows, SHORT)


def scores_with_ties(batch_size, length):
    scores = torch.randint(-50, 50, (batch_size, length)).float()
    return {"x": scores.masked_fill(scores > 47, torch.inf).masked_fill(scores < -47, -torch.inf)}


def distinct_scores(batch_size, length):
    return {"x": torch.randperm(batch_size * length).view(batch_size, length).float()}


LONG = {"length": {"min": 1, "opt": 3841, "max": 9601, "step": 1920}}
LONG_SORTS = {
    "stable": (lambda _, x: x.argsort(dim=1, descending=True, stable=True), scores_with_ties),
    "columns": (lambda _, x: x.clamp(-9, 9).long().T.sort(dim=0, stable=True), scores_with_ties),
    "top k": (lambda _, x: x.topk(x.shape[1] // 2 + 1), distinct_scores),
    "median": (lambda _, x: x.median(1), distinct_scores),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "stable")) for name in LONG_SORTS]
)
def test_sorts_past_the_limit_of_top_k(tmp_path, name):
    function, sample = LONG_SORTS[name]
    assert_exports(tmp_path, Formula(function), sample, LONG)


def test_a_large_map_is_sampled_in_fp16(tmp_path):
    """PyTorch's kernel for a CPU computes the places in fp16 too, where the index of a pixel overflows."""

    def smooth_map(batch_size):
        image = functional.interpolate(torch.rand(batch_size, 2, 4, 4), size=(256, 256), mode="bilinear")
        return {"x": image, "points": torch.rand(batch_size, 8, 8, 2) * 2 - 1}

    def read(model, x, points):
        return functional.grid_sample(model.conv(x), points, padding_mode="border", align_corners=False)

    model = Formula(read, conv=nn.Conv2d(2, 2, 1))
    run = run_module(tmp_path, model, smooth_map, {}, precision="fp16").runs["model"]
    inputs = smooth_map(2)
    actual = run({name: tensor.half() for name, tensor in inputs.items()})["output"]
    torch.testing.assert_close(actual.float(), model(**inputs), rtol=0, atol=3e-3)
