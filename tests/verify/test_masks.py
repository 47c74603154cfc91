"""Near ties at single pixels of a mask pass, and a wrong mask does not."""

import numpy as np
import pytest

from pipeline.export.sample_budget import with_small_outputs
from pipeline.store.samples import Sample
from pipeline.verify.gate import make_gate


def sample_of(edge, input_dtype=np.uint8):
    """Two halves, and an object on a 2,500th of a large photo."""
    mask = np.zeros((1, edge, edge), np.int32)
    mask[:, edge // 2 :] = 1
    mask[:, : edge // 50, : edge // 50] = 2
    return Sample({"image": np.zeros((1, edge, edge, 3), input_dtype)}, {"labels": mask})


def fault(precision, actual, sample):
    gate = make_gate(precision, {"labels": 0.0}, [], {})
    return gate.fault([gate.measure_against({}, {"labels": actual}, sample)])


def with_ties(mask):
    tipped = mask.copy()
    tipped[0, mask.shape[1] // 2, 3:12:3] = 0
    return tipped


def test_single_pixels_of_a_small_mask_may_differ_and_those_of_other_integers_may_not():
    tipped = with_ties(sample_of(16).outputs["labels"])
    assert fault("fp32", tipped, sample_of(16)) is None
    assert "relative error" in fault("fp32", tipped, sample_of(16, np.int64))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("edge", [300, 1200])
@pytest.mark.parametrize(
    "ruin", [lambda mask: np.roll(mask, 3, 1), lambda mask: mask % 2, lambda mask: np.where(mask == 2, 3, mask)]
)
def test_a_shifted_mask_and_a_small_object_that_is_lost_or_misnamed_fail(precision, edge, ruin):
    whole = sample_of(edge)
    stored = with_small_outputs([whole, whole])[0]
    assert bool(stored.subsets) == (edge == 1200)
    assert fault(precision, with_ties(whole.outputs["labels"]), stored) is None
    assert "'labels'" in fault(precision, ruin(whole.outputs["labels"]), stored)
