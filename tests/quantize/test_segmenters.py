"""A SegFormer's budget is on mean IoU, through the command and with a COCO file as tools write one."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image
from torch import nn

from tests.quantize import shapes
from tests.support import enginesmith

pytestmark = pytest.mark.slow

AXES = "axes: {image_height: {min: 32, opt: 32, max: 64}, image_width: {min: 32, opt: 48, max: 64}}\n"


def trained():
    torch.manual_seed(0)
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [16], "patch_sizes": [3], "strides": [2]}
    sizes |= {"num_encoder_blocks": 1, "num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 160}
    labels = dict(enumerate(["background", *shapes.LABELS]))
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(**sizes, id2label=labels))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        photos = shapes.scenes(8, 32, 32)[0].permute(0, 3, 1, 2) / 255
        classes = torch.where(photos.amax(1) > 0.5, photos.argmax(1) + 1, 0)
        loss = model(photos, labels=classes).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()


def ruined(model):
    """Its largest layer computes the same from activations that INT8 cannot tell apart."""
    head = model.decode_head
    (projection,) = (layer for layer in head.modules() if isinstance(layer, nn.Linear))
    projection.bias.data += 200
    head.batch_norm.running_mean += 200 * head.linear_fuse.weight.data.sum((1, 2, 3))
    return model


def save_dataset(folder):
    """With a mark of the byte order, a crowd in run lengths, images with no annotation, and one that is missing."""
    document = shapes.save_dataset(folder)
    for found in document["annotations"]:
        left, top, width, height = found["bbox"]
        right = left + width
        bottom = top + height
        found |= {"segmentation": [[left, top, right, top, right, bottom, left, bottom]], "iscrowd": 0}
    crowd = {"segmentation": {"counts": [0, 32, 32 * 47], "size": [32, 48]}, "iscrowd": 1, "bbox": [0, 0, 1, 32]}
    document["annotations"].append({"image_id": 0, "category_id": shapes.CATEGORY_IDS[0], **crowd})
    for number in (1000, 1001):
        Image.new("RGB", (48, 32), (number - 990,) * 3).save(folder / f"images/{number}.png")
        document["images"].append({"id": number, "file_name": f"{number}.png", "width": 48, "height": 32})
    (folder / "images/3.png").unlink()
    (folder / "annotations/instances.json").write_text(json.dumps(document, indent=1), encoding="utf-8-sig")


def build(folder, model):
    model.save_pretrained(folder / "model")
    hf.SegformerImageProcessor(size={"height": 32, "width": 32}, do_normalize=False).save_pretrained(folder / "model")
    save_dataset(folder / "data")
    (folder / "config.yaml").write_text(AXES)
    options = ["--end-to-end", "--quantize", "int8", "--precision", "fp32", "--backend", "onnxruntime"]
    places = ["--model", folder / "model", "--data", folder / "data", "-o", folder / "out", "--cache-dir", folder / "c"]
    return enginesmith("build", folder / "config.yaml", *options, *places)


def test_an_int8_segmenter_meets_its_budget_on_mean_iou_and_on_the_true_labels(tmp_path):
    result = build(tmp_path, trained()).assert_ok()
    assert result.stderr.count("are skipped") == 1
    quality = json.loads((tmp_path / "out/engines/manifest.json").read_text())["quality"]
    figures = {figure["measure"]: figure["value"] for figure in quality["figures"]}
    assert 0.9 <= figures["mean IoU against the fp32 model's answers"] < 1
    assert quality["true_labels"]["reference"] > 0.7
    assert sum(quality["skipped"].values()) == 1
    enginesmith("check", tmp_path / "out", "--run").assert_ok()


def test_a_segmenter_that_int8_ruins_ends_with_status_3(tmp_path):
    build(tmp_path, ruined(trained())).assert_fails(3, "out of reach")
    assert not (tmp_path / "out/engines").exists()
