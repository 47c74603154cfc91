"""A folder in timm's own layout builds with no config, and its bundle gives timm's scores."""

import pytest
import torch
from PIL import Image

from tests.recipes.huggingface.test_standalone import answer, picture
from tests.support import enginesmith

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.torchvision


@pytest.mark.parametrize("name", ["test_resnet", pytest.param("test_vit", marks=pytest.mark.slow)])
def test_a_classifier_gives_timm_s_scores(tmp_path, name):
    model = timm.create_model(name, num_classes=3).eval()
    torch.nn.init.normal_(model.get_classifier().weight)
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    enginesmith("build", "--model", tmp_path / "model", "--backend", "onnxruntime", "-o", tmp_path / "out").assert_ok()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    scores = model(transform(Image.open(picture(tmp_path / "a.png")))[None])[0].softmax(-1)
    labels = answer(tmp_path / "out", "--image", tmp_path / "a.png")["labels"]
    assert [each["score"] for each in labels] == pytest.approx(scores.sort(descending=True).values.tolist(), abs=1e-4)
