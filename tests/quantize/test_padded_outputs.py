"""INT8 for a detector whose number of results depends on values."""

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import load_bundle
from pipeline.family.subject import Subject
from tests.export.workbench import run_subject
from tests.quantize import shapes
from tests.quantize.models import manifest

pytestmark = pytest.mark.slow


def confident(output, image):
    found = shapes.postprocess(output, image)
    is_kept = found["scores"][0] > 0.5
    return {name: tensor[0][is_kept] for name, tensor in found.items()}


class Selecting(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, pixels):
        return confident(self.detector(pixels), pixels.permute(0, 2, 3, 1))


@pytest.fixture(scope="module")
def detector():
    return shapes.trained()


@pytest.mark.parametrize("selects_itself", [False, True])
def test_it_meets_its_budget_on_map_and_gives_the_true_rows(tmp_path, detector, selects_itself):
    shapes.save_dataset(tmp_path / "data")
    data = {"path": str(tmp_path / "data/annotations/instances.json")}
    if selects_itself:
        model = Selecting(detector)
        settings = {"data": data | {"resize": "stretch", "normalize": "0..1"}}
        blank = {"pixels": np.zeros_like(shapes.sample(1)["pixels"].numpy())}
    else:
        model = detector
        steps = {"preprocess": f"{shapes.__name__}:preprocess", "postprocess": f"{__name__}:confident"}
        axes = {axis: {"min": 16, "opt": 32, "max": 96} for axis in ("image_height", "image_width")}
        settings = {"data": data, "axes": axes, **steps}
        blank = {"image": np.zeros((1, 32, 48, 3), np.uint8)}
    torch.manual_seed(0)
    settings |= {"labels": shapes.LABELS, "quantize": "int8", "max_results": 16}
    run_subject(tmp_path, Subject(model, shapes.sample), batch_size=1, **settings)
    quality = manifest(tmp_path)["quality"]
    figures = {figure["measure"]: figure["value"] for figure in quality["figures"]}
    assert figures["mAP against the fp32 model's answers"] >= 0.9
    assert quality["true_labels"]["reference"] > 0.6
    assert b"QuantizeLinear" in (tmp_path / "out/onnx/model.onnx").read_bytes()
    with load_bundle(tmp_path / "out/onnx") as bundle:
        assert bundle.run(blank)["boxes"].shape == (0, 4)
