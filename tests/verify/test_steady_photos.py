"""A stored photo is drawn again only where PyTorch's own error crowds the tolerance."""

import dataclasses
import math

import pytest
from torch import nn

from pipeline.compare import Errors
from pipeline.contract.profiles import AxisRange
from pipeline.export.program.whole_call import WholeCall
from pipeline.family.subject import Subject
from pipeline.loading import photos
from pipeline.store.samples import Sample
from pipeline.verify.steady_photos import with_steady_photos


def with_error(sample, error):
    return dataclasses.replace(sample, own_errors={"scores": Errors(error, error).to_json()})


@pytest.mark.parametrize(
    ("first", "others", "kept"),
    [
        (0.013, [], 0.013),
        (0.03, [0.035, 0.02, 0.01], 0.01),
        (0.03, [0.05, 0.02, 0.05, 0.05, 0.05, 0.05], 0.02),
        (math.inf, [], math.inf),
        (0.03, [math.inf], math.inf),
    ],
    ids=["steady", "drawn again", "the best of all", "an overflow", "a later overflow"],
)
def test_the_steadiest_photo_is_stored_and_no_overflow_is_hidden(first, others, kept):
    ranges = dict.fromkeys(("image_height", "image_width"), AxisRange(8, 8, 8))
    whole = WholeCall(Subject(nn.Identity(), photos.sample), dict, ranges, {}, 1, 0)
    samples = [with_error(Sample({}, {}), error) for error in (0.001, first, 0.001)]
    errors = iter(others)
    chosen = with_steady_photos(whole, samples, "fp16", lambda sample: with_error(sample, next(errors)))
    assert [Errors.from_json(sample.own_errors["scores"]).relative for sample in chosen] == [0.001, kept, 0.001]
    assert next(errors, None) is None
