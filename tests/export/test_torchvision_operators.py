"""torchvision's operators build for RTX with no plugin, and match its kernels with every option."""

import pytest
import torch
from torch import nn

from tests.export.workbench import Formula, assert_exports, run_module

pytestmark = pytest.mark.torchvision

SIZES = {"length": {"min": 1, "opt": 9, "max": 17, "step": 4}, "count": {"min": 1, "opt": 31, "max": 61, "step": 30}}


def regions(batch_size, length, count):
    """Some are smaller than a pixel, and some lie partly or wholly outside the image."""
    corners = torch.rand(count, 2) * 50 - 12
    sides = torch.rand(count, 2) ** 2 * 60 + 0.1
    images = torch.randint(batch_size, (count, 1)).float()
    return {"x": torch.randn(batch_size, 12, 11, length), "rois": torch.cat([images, corners, corners + sides], 1)}


def roi_align(_, x, rois):
    from torchvision import ops

    options = [(-1, False), (2, True)]
    return [
        *(ops.roi_align(x, rois, (3, 2), 0.5, ratio, aligned) for ratio, aligned in options),
        ops.roi_align(x, [rois[:, 1:], rois[:1, 1:] + 3], 2, 0.25, 1),
    ]


def roi_pool(_, x, rois):
    from torchvision import ops

    return ops.roi_pool(x, rois, (3, 2), 0.5), ops.roi_pool(x, rois.round(), 1, 0.5)


def position_sensitive(_, x, rois):
    from torchvision import ops

    return [
        *(ops.ps_roi_align(x, rois, (3, 2), 0.5, ratio) for ratio in (-1, 2)),
        ops.ps_roi_pool(x, rois, (2, 3), 0.5),
    ]


@pytest.mark.parametrize(
    "function",
    [roi_align, *(pytest.param(function, marks=pytest.mark.slow) for function in (roi_pool, position_sensitive))],
)
def test_regions_build_and_match(tmp_path, function):
    assert_exports(tmp_path, Formula(function), regions, SIZES)


class Deforming(nn.Module):
    def __init__(self, offset_groups, has_mask, groups=1, bias=True, **window):
        from torchvision import ops

        super().__init__()
        self.has_mask = has_mask
        self.moves = nn.Conv2d(12, offset_groups * 18, (3, 2), **window)
        self.deform = ops.DeformConv2d(12, 6, (3, 2), groups=groups, bias=bias, **window)
        self.norm = nn.BatchNorm2d(6)

    def forward(self, x):
        down, right, gates = self.moves(x).chunk(3, 1)
        return self.norm(self.deform(x, torch.cat([down, right], 1) * 4, gates.sigmoid() if self.has_mask else None))


def test_deformable_convolutions_build_and_match(tmp_path):
    layers = nn.ModuleList(
        [
            Deforming(1, True, padding=1),
            Deforming(3, False, groups=2, bias=False, stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
            Deforming(2, True, groups=3, stride=2, padding=1, dilation=(2, 1)),
        ]
    )
    model = Formula(lambda model, x, rois: [layer(x) for layer in model.layers], layers=layers)
    assert_exports(tmp_path, model, regions, SIZES)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_regions_in_fp32_meet_features_in_half_precision(tmp_path, precision):
    def pooled(model, x):
        from torchvision import ops

        features = model.layer(x)
        return ops.roi_align(features, model.rois, 2, 0.5, 2), ops.roi_pool(features, model.rois, 2, 0.5)

    model = Formula(pooled, layer=Deforming(1, True, padding=1))
    model.register_buffer("rois", regions(2, 9, 20)["rois"])
    exported = run_module(
        tmp_path, model, lambda batch_size: {"x": torch.rand(batch_size, 12, 9, 9)}, {}, precision=precision
    )
    assert exported.specs["model"].precision == precision
