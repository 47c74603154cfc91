"""With `end_to_end`, a program does what the checkpoint's image processor does, or the build says why it cannot."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from pipeline import load_bundle
from pipeline.config import Config, load_config
from pipeline.contract.profiles import AxisRange
from pipeline.errors import InputError, VerificationError
from pipeline.family import registry
from pipeline.family.installed import family_named
from pipeline.family.subject import Subject
from pipeline.loading import photos
from pipeline.recipes.huggingface.export.end_to_end import preprocessing, processor_rule
from pipeline.recipes.huggingface.export.end_to_end.processor_steps import steps_of
from pipeline.recipes.huggingface.export.end_to_end.steps import with_own_steps
from tests.export.workbench import run_subject
from tests.recipes.huggingface.processors import BOUNDED, KNOWN, SQUARE, processor_of

TAKEN = ("pixel_values", "pixel_mask")
SMALL = {"image_height": [16, 48, 130], "image_width": [16, 64, 130]}


def resnet(**settings):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3, **settings)
    return transformers.ResNetForImageClassification(config).eval()


def built(folder, model, processor, *, engine=False):
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    settings = {"model": {"path": str(folder / "model")}, "end_to_end": True, "axes": SMALL}
    subject = family_named("huggingface").load(registry.locate(*load_config(settings)))
    run_subject(folder / "built", subject, engine=engine, recipe="huggingface", **settings)
    return load_bundle(folder / "built/out/onnx")


def logits_of(model, processor, image):
    inputs = processor(images=[Image.fromarray(photo) for photo in image], return_tensors="pt")
    with torch.no_grad():
        return model(inputs["pixel_values"]).logits


@pytest.mark.parametrize("case", KNOWN)
def test_a_processors_steps_are_found_from_what_it_does(case):
    model, settings, rule, window = KNOWN[case]
    geometry = steps_of(processor_of(model, **settings), TAKEN).geometry
    assert geometry.window == window
    assert geometry.rule == rule if rule else geometry.rule.multiple == 16


@pytest.mark.parametrize(("model", "keeps_upright"), [("Detr", True), ("Yolos", False)])
def test_rules_that_differ_for_a_narrow_band_of_photos_are_told_apart(model, keeps_upright, monkeypatch):
    monkeypatch.setattr(processor_rule, "_around_settings", lambda _: [])
    processor = processor_of(model, size={"shortest_edge": 512, "longest_edge": 864})
    assert processor_rule.rule_of(processor).keeps_upright == keeps_upright


@pytest.mark.parametrize(
    ("case", "problem", "activation"),
    [
        ("crop_pct", None, lambda logits: logits.softmax(-1)),
        ("bounded", "multi_label_classification", torch.sigmoid),
        *(
            pytest.param(case, None, lambda logits: logits.softmax(-1), marks=pytest.mark.slow)
            for case in sorted(KNOWN.keys() - {"crop_pct", "bounded"})
        ),
    ],
)
def test_a_classifier_gives_the_librarys_scores_for_photos_of_any_size(tmp_path, case, problem, activation):
    model = resnet(problem_type=problem)
    processor = processor_of(KNOWN[case][0], **KNOWN[case][1])
    with built(tmp_path, model, processor, engine=case != "bounded") as bundle:
        for size in ((16, 130), (97, 31), (130, 129)):
            image = photos.drawn(2, *size).numpy()
            expected = activation(logits_of(model, processor, image))
            np.testing.assert_allclose(bundle.run({"image": image})["scores"], expected, rtol=1e-4)


def test_a_program_that_resizes_with_another_filter_fails_the_build(tmp_path, monkeypatch):
    def with_another_filter(*args):
        steps = steps_of(*args)
        return dataclasses.replace(steps, geometry=dataclasses.replace(steps.geometry, kernel="lanczos"))

    monkeypatch.setattr(preprocessing, "steps_of", with_another_filter)
    with pytest.raises(VerificationError, match="pixel_values differs from the image processor's"):
        built(tmp_path, resnet(), processor_of("ViT", size=SQUARE, resample=3))


class SmallerAtItsLimit(transformers.ViTImageProcessorPil):
    def resize(self, image, size, *args, **options):
        is_at_limit = image.shape[-1] == self.limit
        return super().resize(image, dataclasses.replace(size, width=20) if is_at_limit else size, *args, **options)


class Gamma(transformers.ViTImageProcessorPil):
    def rescale(self, image, scale, **options):
        return super().rescale(image, scale) ** 0.9


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (processor_of("ViT", size=SQUARE, resample=Image.Resampling.HAMMING), "the filter hamming"),
        (SmallerAtItsLimit(size=SQUARE, limit=701), "a rule of its own"),
        (processor_of("Detr", size=BOUNDED, resample=0), "nearest pixel"),
        (Gamma(size=SQUARE), "does more than resize"),
    ],
    ids=["filter", "size", "nearest", "levels"],
)
def test_a_processor_that_does_something_else_is_refused(processor, cause):
    with pytest.raises(InputError, match=cause) as raised:
        steps_of(processor, TAKEN)
    assert "preprocess" in raised.value.remedy


def test_a_processor_with_code_of_its_own_is_refused_unless_the_photos_have_one_size():
    class Own(transformers.ViTImageProcessorPil):
        pass

    def with_steps(**axes):
        config = Config.model_validate({"end_to_end": True, "axes": axes})
        return with_own_steps(Subject(resnet(), dict), Own(size=SQUARE), config)

    assert with_steps(image_height=[72] * 3, image_width=[128] * 3).preprocessing
    with pytest.raises(InputError, match="may branch on their size"):
        with_steps()


def test_photos_that_would_become_too_thin_for_the_model_are_left_out_unless_asked_for():
    def narrowed(**axes):
        config = Config.model_validate({"end_to_end": True, "axes": axes})
        subject = Subject(resnet(), dict)
        steps = preprocessing.with_preprocessing(subject, processor_of("Detr"), config).preprocessing
        return steps.narrowed(steps.axes, dict.fromkeys(("height", "width"), AxisRange(32, 800, 1376)))

    assert narrowed()["image_height"] == AxisRange(102, 480, 4288)
    with pytest.raises(InputError, match=r"a height of 6, and the model needs 32\.\nRaise axes\.image_height\.min"):
        narrowed(image_height={"min": 20})
