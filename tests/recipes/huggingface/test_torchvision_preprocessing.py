"""The steps of processors that resize with torchvision, and those of timm's configs."""

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import load_bundle
from pipeline.config import load_config
from pipeline.family import registry
from pipeline.family.installed import family_named
from pipeline.loading import photos
from pipeline.recipes.huggingface.export.end_to_end.processor_steps import steps_of
from tests.export.workbench import run_subject
from tests.recipes.huggingface.processors import KNOWN, processor_of
from tests.recipes.huggingface.test_preprocessing import built, logits_of, resnet

pytestmark = pytest.mark.torchvision


@pytest.mark.parametrize("case", ["wider crop", "flip", "nearest", "bounded", "padded"])
def test_a_processors_steps_are_found_from_what_it_does(case):
    model, settings, rule, window = KNOWN[case]
    geometry = steps_of(processor_of(model, "", **settings), ("pixel_values", "pixel_mask")).geometry
    assert (geometry.rule, geometry.window) == (rule, window)
    assert geometry.arithmetic != "pillow"


def test_a_processor_that_rescales_before_it_resizes_gives_the_librarys_scores(tmp_path):
    model = resnet()
    processor = processor_of("DepthPro", "", size={"height": 30, "width": 40})
    with built(tmp_path, model, processor) as bundle:
        for size in ((16, 130), (97, 31), (130, 129)):
            image = photos.drawn(2, *size).numpy()
            expected = logits_of(model, processor, image).softmax(-1)
            np.testing.assert_allclose(bundle.run({"image": image})["scores"], expected, rtol=1e-4)


@pytest.mark.parametrize("mode", ["center", pytest.param("squash", marks=pytest.mark.slow)])
def test_a_timm_model_gives_timms_scores_for_photos_of_any_size(tmp_path, mode):
    import timm

    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay={"crop_mode": mode}).eval()
    torch.nn.init.normal_(model.get_classifier().weight)
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    axes = {"image_height": {"max": 500}, "image_width": {"max": 700}}
    settings = {"model": {"path": str(tmp_path / "model")}, "end_to_end": True, "axes": axes, "batch_size": 1}
    subject = family_named("huggingface").load(registry.locate(*load_config(settings)))
    run_subject(tmp_path / "built", subject, engine=False, recipe="huggingface", **settings)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with load_bundle(tmp_path / "built/out/engines") as bundle, torch.no_grad():
        for size in ((16, 700), (333, 201), (480, 640)):
            image = photos.drawn(1, *size).numpy()
            expected = model(transform(Image.fromarray(image[0]))[None]).softmax(-1)
            np.testing.assert_allclose(bundle.run({"image": image})["scores"], expected, rtol=1e-3)
