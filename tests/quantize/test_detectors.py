"""A detector's budget is on mAP, and its bundle answers a photo."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from pipeline import load_bundle
from pipeline.errors import InputError, VerificationError
from pipeline.family.subject import Subject
from pipeline.runner.report import Report
from pipeline.runner.reports import page
from pipeline.runtime.contents import open_bundle
from pipeline.runtime.diff import compare_bundles
from tests.export.workbench import run_subject
from tests.quantize import shapes
from tests.quantize.models import manifest
from tests.support import environment

STEPS = {"preprocess": f"{shapes.__name__}:preprocess", "postprocess": f"{shapes.__name__}:postprocess"}
PHOTOS = {"image_height": {"min": 16, "opt": 32, "max": 96}, "image_width": {"min": 16, "opt": 48, "max": 96}}
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None); from pipeline.cli import main; main()"


def build(folder, model, data, steps=STEPS, **settings):
    settings = {"labels": shapes.LABELS, "quantize": "int8", "axes": PHOTOS if steps else {}} | steps | settings
    run_subject(folder, Subject(model, shapes.sample), engine=False, batch_size=1, data=data, **settings)
    return manifest(folder)


@pytest.fixture(scope="module")
def folder(made_once):
    def make(folder):
        shapes.save_dataset(folder / "data")
        model = shapes.trained()
        torch.save(model.state_dict(), folder / "weights.pt")
        build(folder, model, str(folder / "data"))

    return made_once("shapes", make)


@pytest.fixture
def model(folder):
    model = shapes.Detector().eval()
    model.load_state_dict(torch.load(folder / "weights.pt"))
    return model


@pytest.fixture(scope="module")
def bundle(folder):
    with load_bundle(folder / "out/engines") as bundle:
        yield bundle


def test_an_int8_detector_meets_its_budget_on_map_and_on_the_true_labels(folder):
    quality = manifest(folder)["quality"]
    figures = {figure["measure"]: figure for figure in quality["figures"]}
    assert figures["mAP against the fp32 model's answers"]["value"] >= 0.9
    assert figures["share that is kept of the fp32 model's mAP on the true labels"]["min"] == 0.95
    assert quality["true_labels"]["reference"] > 0.6
    assert b"QuantizeLinear" in (folder / "out/onnx/model.onnx").read_bytes()


def test_the_report_draws_both_sets_of_boxes_and_names_stay_text(folder):
    contents = open_bundle(folder / "out/engines")
    picture = contents.manifest.program.comparison["picture"]
    assert len(picture["reference"]) == len(picture["bundle"]) > 0
    picture["bundle"][0]["label"] = shapes.LABELS[2]
    html = page.render(Report(True, manifest=contents.manifest, metadata=contents.metadata)).decode()
    assert html.count('<path class="reference"') == html.count('<path class="bundle"') == len(picture["bundle"])
    assert "On the true labels, its mAP is 0." in html
    assert "&lt;b&gt;blue" in html
    assert "<b>" not in html


def test_diff_breaks_where_labels_trade_places(folder):
    old = open_bundle(folder / "out/engines")
    program = old.metadata["program"] | {"labels": shapes.LABELS[::-1]}
    new = dataclasses.replace(old, metadata=old.metadata.updated(program=program))
    assert [(change.kind, change.breaking) for change in compare_bundles(old, new)] == [("labels", True)]


def test_a_detector_that_int8_ruins_ends_with_status_3(folder, model, tmp_path):
    with pytest.raises(VerificationError, match="out of reach") as caught:
        build(tmp_path, shapes.with_offset(model, 60.0), str(folder / "data"))
    assert caught.value.exit_code == 3
    assert not list(tmp_path.glob("out/[eo]*"))


class OwnBoxes(nn.Module):
    """It gives the boxes itself, in the pixels of its input."""

    def __init__(self, detector, weight=1.0):
        super().__init__()
        self.detector = detector
        self.weight = weight

    def forward(self, pixels):
        found = shapes.postprocess(self.detector(pixels), pixels.permute(0, 2, 3, 1))
        return found["boxes"], found["scores"] * self.weight, found["labels"]


def own_boxes(folder, model, tmp_path, **settings):
    data = {"path": str(folder / "data/annotations/instances.json"), "resize": "stretch", "normalize": "0..1"}
    return build(tmp_path, model, data, {}, quantize="none", **settings)


def test_a_model_that_gives_its_boxes_itself_is_judged_in_the_pixels_of_its_input(folder, model, tmp_path):
    quality = own_boxes(folder, OwnBoxes(model), tmp_path)["quality"]
    assert quality["value"] == 1
    assert quality["true_labels"]["reference"] > 0.6


@pytest.mark.slow
def test_a_reference_that_finds_nothing_is_no_pass(folder, model, tmp_path):
    with pytest.raises(InputError, match="finds nothing in any of 20 examples"):
        own_boxes(folder, OwnBoxes(model, 0.01), tmp_path)


@pytest.mark.slow
def test_categories_whose_ids_are_not_the_models_classes_ask_for_labels(folder, model, tmp_path):
    with pytest.raises(InputError, match=r"own mAP on the true labels is 0\.0000") as caught:
        own_boxes(folder, OwnBoxes(model), tmp_path, labels=[])
    assert "`labels`" in caught.value.remedy


def test_run_gives_the_true_boxes_and_a_picture_without_torch(folder, tmp_path):
    photo = folder / "data/images/0.png"
    arguments = ["run", folder / "out/engines", "--image", photo, "--picture", tmp_path / "boxes.png", "--json"]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *arguments], env=environment())
    rows = json.loads(printed)["labels"]
    document = json.loads((folder / "data/annotations/instances.json").read_text())
    truth = [found for found in document["annotations"] if found["image_id"] == 0]
    assert len(rows) == len(truth) > 0
    for found in truth:
        left, top, width, height = found["bbox"]
        (row,) = (row for row in rows if np.allclose(row["box"], [left, top, left + width, top + height], atol=3))
        assert row["label"] == shapes.LABELS[shapes.CATEGORY_IDS.index(found["category_id"])]
    drawn = np.asarray(Image.open(tmp_path / "boxes.png"))
    assert drawn.shape == (32, 48, 3)
    assert (drawn != np.asarray(Image.open(photo))).any()


def test_a_photo_is_turned_as_its_camera_noted_and_loses_its_alpha(folder, bundle, tmp_path):
    upright = Image.open(folder / "data/images/0.png")
    notes = Image.Exif()
    notes[0x0112] = 6
    turned = upright.transpose(Image.Transpose.ROTATE_90)
    turned.putalpha(100)
    turned.save(tmp_path / "turned.png", exif=notes)
    assert bundle.answer(image=tmp_path / "turned.png") == bundle.answer(image=folder / "data/images/0.png")
    Image.new("L", (20, 20), 10).save(tmp_path / "grey.png")
    assert bundle.answer(image=tmp_path / "grey.png") == {"labels": []}


@pytest.mark.parametrize(
    ("size", "more", "words"),
    [
        ((200, 20), {}, r"200 pixels wide and 20 high, and the bundle takes a width of 16\.\.96"),
        ((20, 20), {"text": "cats"}, "one photo, and nothing else"),
        ((20, 20), {"picture": "photo.png"}, "would replace the photo"),
        ((20, 20), {"picture": "boxes.txt"}, "no known format"),
    ],
)
def test_a_question_that_does_not_fit_is_refused(bundle, tmp_path, monkeypatch, size, more, words):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", size).save("photo.png")
    with pytest.raises(InputError, match=words):
        bundle.answer(image=tmp_path / "photo.png", **more)
