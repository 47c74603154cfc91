"""A detector's and a segmenter's steps give what their processors do, in shapes that depend on no value."""

import dataclasses
import re
import types

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from pipeline import load_bundle
from pipeline.cli import tables
from pipeline.config import Config
from pipeline.errors import InputError, VerificationError
from pipeline.family.source import Source
from pipeline.loading.photos import PHOTO
from pipeline.recipes.huggingface.export.end_to_end import detection, photo_ranges, segmentation
from pipeline.recipes.huggingface.recipe import load, locate
from pipeline.runner.report import Report
from pipeline.runtime.contents import open_bundle
from pipeline.runtime.triton.repository import write_repository
from tests.export.workbench import run_subject
from tests.recipes.huggingface import families
from tests.runtime.triton.servers import InProcess, Refused, load_schema
from tests.support import enginesmith

PHOTOS = torch.zeros(2, 37, 50, 3, dtype=torch.uint8)
AXES = {"image_height": {"min": 16, "opt": 40, "max": 90}, "image_width": {"min": 16, "opt": 50, "max": 90}}
SIZES = ((16, 23), (64, 48), (90, 77))


def processor_of(name):
    return getattr(hf, f"{name}ImageProcessor")()


@pytest.mark.parametrize("name", ["Detr", "Yolos", "ConditionalDetr", "DeformableDetr", "RTDetr"])
def test_each_detectors_own_step_is_followed(name):
    torch.manual_seed(0)
    output = types.SimpleNamespace(logits=torch.randn(2, 20, 7) * 2 - 3, pred_boxes=torch.rand(2, 20, 4))
    output.logits[1] = -9
    processor = processor_of(name)
    steps = detection.postprocessing(None, processor)
    answer = steps.run(output, PHOTOS)
    found, _ = processor.post_process_object_detection(output, target_sizes=[(37, 50)] * 2)
    assert answer["count"].tolist() == [len(found["scores"]), 0]
    torch.testing.assert_close(answer["boxes"][0, 0], found["boxes"][found["scores"].argmax()])
    torch.testing.assert_close(answer, steps.reference(output, PHOTOS))


@pytest.mark.parametrize("name", ["Segformer", "MobileViT", "MobileNetV2", "Beit", "DPT", "Mask2Former"])
def test_a_mask_that_is_made_in_parts_is_the_librarys(name, monkeypatch):
    torch.manual_seed(0)
    scores = torch.randn(2, 19, 6, 8)
    output = types.SimpleNamespace(
        logits=scores, masks_queries_logits=scores, class_queries_logits=torch.randn(2, 19, 12)
    )
    processor = processor_of(name)
    expected = torch.stack(processor.post_process_semantic_segmentation(output, target_sizes=[(37, 50)] * 2))
    steps = segmentation.postprocessing(None, processor)
    monkeypatch.setattr(segmentation, "_MOST_SCORES", 0)
    for step in (steps.run, steps.reference):
        assert torch.equal(step(output, PHOTOS)["labels"].long(), expected)


def test_a_processor_without_the_step_is_refused():
    with pytest.raises(InputError, match=r"post_process_object_detection, which the checkpoint's ViT\w+ lacks"):
        detection.postprocessing(torch.nn.Identity(), processor_of("ViT"))


def test_a_step_that_needs_more_than_the_outputs_is_refused():
    with pytest.raises(InputError, match="needs target_sizes"):
        segmentation.postprocessing(None, processor_of("Eomt"))


def test_a_step_that_does_more_than_scale_its_boxes_is_refused():
    def on_a_square(outputs, target_sizes=None, **options):
        squares = target_sizes and [(max(size), max(size)) for size in target_sizes]
        return processor_of("Detr").post_process_object_detection(outputs, target_sizes=squares, **options)

    with pytest.raises(InputError, match="cannot be put into fixed shapes"):
        detection.postprocessing(None, types.SimpleNamespace(post_process_object_detection=on_a_square))


def segformer():
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [7], "strides": [4]}
    sizes |= {"num_encoder_blocks": 1, "num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 16}
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(**sizes, num_labels=11, initializer_range=0.3))
    return model, hf.SegformerImageProcessor(size={"height": 32, "width": 32})


def yolos():
    sizes = families.IMAGE | {"image_size": [32, 32], "num_detection_tokens": 12, "initializer_range": 0.3}
    model = hf.YolosForObjectDetection(hf.YolosConfig(**sizes, id2label={0: "<b>cup</b>", 1: "a\nspoon"}))
    model.class_labels_classifier.layers[-1].bias.data = torch.tensor([3.0, 3.0, -30.0])
    return model, hf.YolosImageProcessor(size={"height": 32, "width": 32})


def depth_anything():
    backbone = hf.Dinov2Config(**families.IMAGE, out_indices=[1], reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 16, "reassemble_factors": [1], "neck_hidden_sizes": [8], "patch_size": 8}
    config = hf.DepthAnythingConfig(
        backbone_config=backbone, **sizes, fusion_hidden_size=8, head_hidden_size=8, initializer_range=0.3
    )
    processor = hf.DPTImageProcessor(size={"height": 48, "width": 48}, keep_aspect_ratio=True, ensure_multiple_of=8)
    return hf.DepthAnythingForDepthEstimation(config), processor


def built(folder, make, change=lambda steps: steps, **settings):
    torch.manual_seed(0)
    model, processor = make()
    model.eval().save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    settings = {"end_to_end": True, "axes": AXES, "batch_size": 1, "model": {"path": str(folder / "model")}} | settings
    engine = settings.pop("engine", False)
    subject = load(locate(Source("huggingface", folder / "model", Config.model_validate(settings), folder)))
    subject = dataclasses.replace(subject, postprocessing=change(subject.postprocessing))
    run_subject(folder, subject, engine=engine, recipe="huggingface", **settings)
    return model, processor


def photos_in(folder, model, processor):
    """Files of three sizes, each with its height and width and with the library's outputs."""
    for width, height in SIZES:
        photo = Image.open(PHOTO).resize((width, height))
        photo.save(folder / "photo.png")
        with torch.no_grad():
            yield folder / "photo.png", [(height, width)], model(**processor(images=photo, return_tensors="pt"))


def test_a_segmenter_gives_the_librarys_mask_and_draws_it(tmp_path):
    model, processor = built(tmp_path, segformer)
    with load_bundle(tmp_path / "out/engines") as bundle:
        for path, sizes, outputs in photos_in(tmp_path, model, processor):
            (expected,) = processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)
            answer = bundle.answer(image=path, picture=tmp_path / "mask.png")
            np.testing.assert_array_equal(answer["mask"], expected)
            assert answer["labels"][0]["label"] == f"LABEL_{expected.flatten().mode().values}"
            assert len(answer["labels"]) > 2
            assert Image.open(tmp_path / "mask.png").size == Image.open(path).size
    printed = enginesmith("run", tmp_path / "out/engines", "--image", path).assert_ok().stdout
    largest = answer["labels"][0]
    assert printed.splitlines()[0] == f"{largest['label']}  {largest['share']:.1%} of the pixels"
    contents = open_bundle(tmp_path / "out/engines")
    report = Report(True, bundle="engines", manifest=contents.manifest, metadata=contents.metadata)
    assert "`enginesmith run --image`" in tables.summary(report)[-1]


@pytest.mark.slow
def test_a_detector_gives_the_librarys_boxes_under_its_own_names(tmp_path):
    model, processor = built(tmp_path, yolos, batch_size=[1, 1, 2])
    with load_bundle(tmp_path / "out/engines") as bundle:
        for path, sizes, outputs in photos_in(tmp_path, model, processor):
            (found,) = processor.post_process_object_detection(outputs, target_sizes=sizes)
            order = found["scores"].argsort(descending=True)
            rows = bundle.answer(image=path, picture=tmp_path / "boxes.jpg")["labels"]
            assert len(rows) > 3
            assert [row["label"] for row in rows] == [model.config.id2label[int(i)] for i in found["labels"][order]]
            np.testing.assert_allclose([row["box"] for row in rows], found["boxes"][order], atol=0.01)


def test_a_depth_model_gives_the_librarys_depths_and_refuses_too_long_a_photo(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(photo_ranges, "_MOST_MODEL_EDGE", 0)  # As for photos of a real range.
    model, processor = built(tmp_path, depth_anything)
    assert not re.search(r"\b(height|width): the default range", caplog.text)
    too_long = {"image": np.zeros((1, 20, 41, 3), np.uint8)}
    write_repository(open_bundle(tmp_path / "out/engines"), tmp_path / "triton")
    with pytest.raises(Refused, match="at most 2 times"):
        InProcess(tmp_path / "triton", load_schema()).infer("ensemble", too_long)
    with load_bundle(tmp_path / "out/engines") as bundle:
        for path, sizes, outputs in photos_in(tmp_path, model, processor):
            (found,) = processor.post_process_depth_estimation(outputs, target_sizes=sizes)
            depths = bundle.run({"image": np.array(Image.open(path))[None]})["predicted_depth"]
            np.testing.assert_allclose(depths[0], found["predicted_depth"], rtol=1e-3, atol=1e-3)
        assert bundle.metadata["schema_version"] == 3
        with pytest.raises(InputError, match="image_width is 41 and image_height is 20, but one may be at most 2"):
            bundle.run(too_long)


def prepare(image):
    return {"pixel_values": torch.nn.functional.interpolate(image.permute(0, 3, 1, 2) / 255, (32, 32), mode="bilinear")}


def best_box(logits, pred_boxes, image):
    best = logits.softmax(-1)[..., 0].argmax(1)
    return {"box": pred_boxes[0, best] * image.shape[2]}


@pytest.mark.slow
@pytest.mark.parametrize("own", [["preprocess"], ["postprocess"], ["preprocess", "postprocess"]], ids=" and ".join)
def test_a_checkpoint_takes_the_users_function_for_either_half(tmp_path, own):
    functions = {"preprocess": f"{__name__}:prepare", "postprocess": f"{__name__}:best_box"}
    model, processor = built(tmp_path, yolos, end_to_end=len(own) == 1, **{key: functions[key] for key in own})
    image = torch.tensor(np.array(Image.open(PHOTO).resize((77, 50))))[None]
    inputs = prepare(image) if "preprocess" in own else processor(images=image[0].numpy(), return_tensors="pt")
    with load_bundle(tmp_path / "out/engines") as bundle, torch.no_grad():
        outputs = model(**inputs)
        found = bundle.run({"image": image.numpy()})
    if "postprocess" in own:
        np.testing.assert_allclose(found["box"], best_box(outputs.logits, outputs.pred_boxes, image)["box"], atol=0.01)
    else:
        (expected,) = processor.post_process_object_detection(outputs, target_sizes=[(50, 77)])
        np.testing.assert_allclose(found["boxes"][0, 0], expected["boxes"][expected["scores"].argmax()], atol=0.01)


@pytest.mark.slow
def test_a_segmenter_whose_input_follows_the_photos_size_gives_the_librarys_mask(tmp_path):
    def with_shortest_edge():
        size = {"shortest_edge": 32, "longest_edge": 64}
        return segformer()[0], hf.SegformerImageProcessor(size=size)

    model, processor = built(tmp_path, with_shortest_edge, engine=True)
    with load_bundle(tmp_path / "out/onnx") as bundle:
        for path, sizes, outputs in photos_in(tmp_path, model, processor):
            (expected,) = processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)
            (mask,) = bundle.run({"image": np.array(Image.open(path))[None]})["labels"]
            np.testing.assert_array_equal(mask, expected)


def mask2former():
    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [1, 2, 3, 4]}
    backbone = hf.ResNetConfig(embedding_size=8, layer_type="basic", **stages)
    widths = dict.fromkeys(
        ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"), 32
    )
    counts = {"encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2, "num_queries": 5, "num_labels": 3}
    model = hf.Mask2FormerForUniversalSegmentation(hf.Mask2FormerConfig(backbone_config=backbone, **widths, **counts))
    return model, hf.Mask2FormerImageProcessor(size={"height": 64, "width": 64})


@pytest.mark.slow
def test_a_segmenter_that_sees_one_class_is_not_raised_until_its_scores_tie(tmp_path):
    built(tmp_path, mask2former, axes={"image_height": {"opt": 40, "max": 90}, "image_width": {"opt": 50, "max": 90}})
    assert open_bundle(tmp_path / "out/engines").program.raised_samples


@pytest.mark.slow
def test_a_segmenter_builds_for_rtx_in_fp16(tmp_path):
    built(tmp_path, segformer, engine=True, precision="fp16")
    assert (tmp_path / "out/engines/program.after_model.plan").exists()


@pytest.mark.slow
def test_a_mask_that_is_one_pixel_aside_fails(tmp_path):
    def shifted(steps):
        return dataclasses.replace(steps, run=lambda *given: {"labels": steps.run(*given)["labels"].roll(1, 2)})

    with pytest.raises(VerificationError, match="does not match PyTorch in 'labels'"):
        built(tmp_path, segformer, shifted)
