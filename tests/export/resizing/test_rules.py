"""The resized size, in integers, is the one that transformers computes in floats."""

import numpy as np
import pytest
from transformers.image_transforms import get_size_with_aspect_ratio
from transformers.image_utils import get_image_size_for_max_height_width
from transformers.models.dpt.image_processing_pil_dpt import get_resize_output_image_size

from pipeline.export.resizing.rules import Rule, resized

CASES = {
    "detr": (Rule("bounded", (800, 1333)), lambda size: get_size_with_aspect_ratio(size, 800, 1333)),
    "powers of two": (Rule("bounded", (512, 1024)), lambda size: get_size_with_aspect_ratio(size, 512, 1024)),
    "shortest": (Rule("shortest", (256,)), lambda size: get_size_with_aspect_ratio(size, 256)),
    "within": (Rule("within", (640, 481)), lambda size: get_image_size_for_max_height_width(size, 640, 481)),
}


def assert_agrees(case, heights, widths):
    rule, library = CASES[case]
    expected = [library(size) for size in zip(heights.tolist(), widths.tolist(), strict=True)]
    np.testing.assert_array_equal(np.stack(resized(rule, heights, widths), 1), expected)


@pytest.mark.parametrize("case", CASES)
def test_a_rule_is_the_librarys_at_random_sizes(case):
    assert_agrees(case, *np.random.default_rng(0).integers(1, 12_000, (2, 30_000)))


@pytest.mark.parametrize(("edges", "multiple"), [((518, 518), 14), ((384, 384), 32), ((384, 512), 1)])
def test_dpts_rule_is_the_librarys_also_where_its_two_scales_tie(edges, multiple):
    heights, widths = np.meshgrid(np.arange(1, 2200), np.arange(1, 2200))
    is_tied = edges[0] * widths + edges[1] * heights == 2 * heights * widths
    is_chosen = is_tied | (np.random.default_rng(0).random(heights.shape) < 0.004)
    sizes = heights[is_chosen], widths[is_chosen]
    expected = []
    for size in np.stack(sizes, 1).tolist():
        new = get_resize_output_image_size(np.broadcast_to(0, size), edges, True, multiple)
        expected.append((new.height, new.width))
    np.testing.assert_array_equal(np.stack(resized(Rule("closest", edges, multiple), *sizes), 1), expected)


@pytest.mark.slow
def test_detrs_rule_is_the_librarys_at_every_size_of_the_default_range():
    widths = np.arange(16, 4289)
    for height in widths:
        assert_agrees("detr", np.full_like(widths, height), widths)
