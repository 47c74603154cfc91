"""The graph that resizes a photo gives the very pixels of Pillow and of PyTorch's uint8 kernels."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn import functional

from pipeline.export import to_onnx
from pipeline.export.operators.resampling import resize_photo
from pipeline.export.resizing.photo import Geometry
from pipeline.export.resizing.rules import Rule, resized
from pipeline.recipes.huggingface.export.end_to_end.watching import order_of_pillow

NEW = (56, 64)
#: The same size, whole factors, strips either way, and those whose height Pillow resizes first.
SIZES = [NEW, (112, 128), (1, 1), (17, 300), (1700, 16), (160, 40), (90, 70), (333, 500), (480, 640), (30, 23)]


class Resizing(torch.nn.Module):
    def __init__(self, geometry):
        super().__init__()
        self.geometry = geometry.to_text()

    def forward(self, image):
        return resize_photo(image, self.geometry)


def graph_of(geometry):
    axes = dict.fromkeys(range(3), torch.export.Dim.AUTO)
    example = torch.zeros(2, 5, 6, 3, dtype=torch.uint8)
    model = to_onnx.translate(torch.export.export(Resizing(geometry), (example,), dynamic_shapes=(axes,)))
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return lambda image: session.run(None, {"image": image})[0]


def by_library(image, kernel, arithmetic):
    if arithmetic == "pillow":
        resample = Image.Resampling[kernel.removesuffix("-exact").upper()]
        return np.stack([Image.fromarray(photo).resize(NEW[::-1], resample) for photo in image]).transpose(0, 3, 1, 2)
    pixels = torch.from_numpy(image).permute(0, 3, 1, 2)
    pixels = pixels.float() if arithmetic == "float" else pixels
    return functional.interpolate(pixels, NEW, mode=kernel, antialias="nearest" not in kernel).float().round().numpy()


def differences(kernel, arithmetic):
    order = order_of_pillow() if arithmetic == "pillow" and "nearest" not in kernel else "never"
    bounds = tuple((edge, edge) for edge in NEW)
    run = graph_of(Geometry(Rule("fixed", NEW), kernel, arithmetic, order, bounds=bounds, longest=1700))
    images = [np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8) for size in SIZES]
    return np.abs([run(image) - by_library(image, kernel, arithmetic) for image in images])


@pytest.mark.parametrize(
    ("kernel", "arithmetic"),
    [
        *((kernel, "pillow") for kernel in ("bilinear", "bicubic", "lanczos", "nearest-exact")),
        *((kernel, "torch") for kernel in ("bilinear", "bicubic", "nearest", "nearest-exact")),
    ],
)
def test_each_pixel_is_the_librarys(kernel, arithmetic):
    assert not differences(kernel, arithmetic).any()


def test_where_torchvision_computes_in_floats_few_pixels_are_a_level_off():
    found = differences("bilinear", "float")
    assert found.max() <= 1
    assert found.mean() < 0.002


def test_the_graph_computes_a_rules_sizes_also_where_floats_fall_short():
    rule = Rule("bounded", (24, 43))
    run = graph_of(Geometry(rule, "bilinear", "pillow", bounds=((1, 50), (1, 50))))
    heights, widths = np.random.default_rng(0).integers(5, 120, (2, 300))
    expected = np.stack(resized(rule, heights, widths), 1)
    is_bound = np.maximum(heights, widths) > 2 * np.minimum(heights, widths)
    assert {42, 43} <= set(expected.max(1)[is_bound])
    shapes = [run(np.zeros((1, *size, 3), np.uint8)).shape[2:] for size in zip(heights, widths, strict=True)]
    np.testing.assert_array_equal(shapes, expected)
