"""Photos that would become too large for a model are left out, and the model's axes hold all the others."""

import numpy as np
import pytest

from pipeline.config import IMAGE_AXES, Config
from pipeline.contract.profiles import AxisRange, out_of_proportion
from pipeline.errors import InputError
from pipeline.export.axes import sample_sizes
from pipeline.export.resizing.rules import Rule, resized
from pipeline.loading import photos
from pipeline.recipes.huggingface.export.end_to_end import photo_ranges

DEPTH_ANYTHING = Rule("closest", (518, 518), 14)


def ranges_for(rule, **axes):
    config = Config.model_validate({"end_to_end": True, "axes": axes})
    return photo_ranges.without_too_large(rule, config, photos.ranges(config))


def test_a_processor_that_keeps_proportions_takes_all_but_the_longest_photos():
    ranges = ranges_for(DEPTH_ANYTHING)
    assert [(axis.min, axis.max, axis.aspect_ratio) for axis in ranges.values()] == [(16, 4288, 2)] * 2
    assert photo_ranges.bounds(DEPTH_ANYTHING, ranges) == ((252, 1036), (252, 1036))
    assert not any(out_of_proportion(ranges, sizes) for sizes in sample_sizes(ranges))


def test_a_longer_usual_photo_raises_the_aspect_ratio():
    ranges = ranges_for(DEPTH_ANYTHING, image_height={"opt": 500}, image_width={"opt": 1400})
    assert ranges["image_width"].aspect_ratio == 3


def test_a_processor_that_keeps_the_size_takes_smaller_photos_unless_larger_ones_are_asked_for():
    rule = Rule("same", multiple=32)
    assert [axis.max for axis in ranges_for(rule).values()] == [2048, 2048]
    with pytest.raises(InputError, match="a width of up to 2976"):
        ranges_for(rule, image_width={"max": 3000})


@pytest.mark.parametrize("ratio", [None, 2])
@pytest.mark.parametrize("rule", [Rule("closest", (60, 84), 4), Rule("shortest", (50,)), Rule("bounded", (48, 80))])
def test_the_photos_on_the_rim_reach_the_bounds_of_all(rule, ratio, monkeypatch):
    monkeypatch.setattr(photo_ranges, "_MOST_PHOTOS", 0)
    axis = AxisRange(16, 48, 200, aspect_ratio=ratio)
    heights, widths = np.meshgrid(axis.sizes, axis.sizes)
    is_taken = np.maximum(heights, widths) <= (ratio or np.inf) * np.minimum(heights, widths)
    olds = np.stack([heights[is_taken], widths[is_taken]])
    news = np.stack(resized(rule, *olds))
    ranges = dict.fromkeys(IMAGE_AXES, axis)
    assert photo_ranges.bounds(rule, ranges) == tuple(zip(news.min(1), news.max(1), strict=True))
    assert photo_ranges.most_shrinking(rule, ranges) == tuple(np.ceil((olds / news).max(1)))
