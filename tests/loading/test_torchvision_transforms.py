"""torchvision's own transforms serve as `preprocess`, for photos either way up."""

import numpy as np
import pytest
import torch

from pipeline import load_bundle
from pipeline.export.operators.resampling import sizes_without_branch
from pipeline.family.subject import Subject
from pipeline.loading import photos
from tests.export.workbench import run_subject
from tests.loading import steps
from tests.loading.test_user_steps import SMALL, classifier, sample

pytestmark = pytest.mark.torchvision


def by_shorter_edge(image):
    from torchvision import transforms

    resized = transforms.Resize(18)(image.permute(0, 3, 1, 2))
    return transforms.CenterCrop(steps.SIZE)(resized) / 255


def to_fixed_size(image):
    from torchvision.transforms import v2

    return v2.ToDtype(torch.float32, scale=True)(v2.Resize((20, 20))(image.permute(0, 3, 1, 2)))[..., :12, :16]


@pytest.mark.parametrize("prepare", [pytest.param(by_shorter_edge, marks=pytest.mark.slow), to_fixed_size])
def test_a_transform_builds_for_every_size(tmp_path, prepare):
    reference = f"{__file__}:{prepare.__name__}"
    run_subject(tmp_path, Subject(classifier(), sample), engine=False, axes=SMALL, preprocess=reference)
    with load_bundle(tmp_path / "out/engines") as bundle, torch.no_grad():
        for size in ((18, 30), (20, 20), (59, 17), (16, 80)):
            image = photos.drawn(2, *size)
            (output,) = bundle.run({"image": image.numpy()}).values()
            np.testing.assert_allclose(output, classifier()(prepare(image)), atol=1e-3)


@pytest.mark.parametrize(("size", "max_size"), [([30], None), ([30], 47), (None, 47), ([30, 20], None)])
def test_the_traced_size_is_torchvisions(size, max_size):
    from torchvision.transforms.functional import _compute_resized_output_size as original

    for image_size in np.random.default_rng(0).integers(1, 500, (2000, 2)).tolist():
        assert sizes_without_branch(image_size, size, max_size) == original(image_size, size, max_size, True)
