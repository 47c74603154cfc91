"""torchvision's suppression, and its detectors with their own postprocessing."""

import numpy as np
import pytest
import torch

from pipeline import load_bundle
from pipeline.config import load_config
from pipeline.family import registry
from pipeline.family.installed import family_named
from pipeline.family.subject import Subject
from tests.export.padding.graphs import LENGTH, PaddedGraph, with_positive_rows
from tests.export.workbench import run_subject

pytestmark = pytest.mark.torchvision

SIZE = 64


def suppressing(_, x):
    from torchvision.ops import batched_nms, nms

    x = x[x[:, 0] > 0]
    boxes = torch.cat([x[:, 1:3], x[:, 1:3] + 2 + x[:, 3:5].abs()], 1)
    scores = x[:, 5].round()
    return (
        nms(boxes, scores, 0.3),
        nms(boxes, scores, 0.5)[:2],
        batched_nms(boxes, x[:, 5], (x[:, 0] > 0.6).long(), 0.2),
    )


@pytest.mark.slow
def test_suppression_keeps_torchvisions_boxes_in_its_order():
    graph = PaddedGraph(suppressing)
    assert "NonMaxSuppression" not in graph.operators
    for count in [*range(LENGTH + 1)] * 5:
        graph.assert_matches(with_positive_rows(LENGTH, count))


class Head(torch.nn.Module):
    """As YOLO's: at each place, a box's centre and size, and the scores of two classes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(3, 6, 8, 8)

    def forward(self, images):
        found = (self.conv(images) * 4).flatten(2).sigmoid()
        return torch.cat([found[:, :4] * SIZE, found[:, 4:]], 1)


def decode(output):
    from torchvision.ops import batched_nms, box_convert

    rows = output[0].T
    rows = rows[rows[:, 4:].amax(1) > 0.8]
    if not rows.shape[0]:
        return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 4].long()}
    boxes = box_convert(rows[:, :4], "cxcywh", "xyxy")
    scores, labels = rows[:, 4:].max(1)
    keep = batched_nms(boxes, scores, labels, 0.45)[:20]
    return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def test_an_onnx_file_with_a_function_that_suppresses_builds_for_rtx(tmp_path):
    path = tmp_path / "yolo.onnx"
    names = {"input_names": ["images"], "output_names": ["output0"]}
    torch.onnx.export(Head().eval(), (torch.rand(1, 3, SIZE, SIZE),), path, dynamo=False, **names)
    source = registry.locate(*load_config({"model": str(path)}, cwd=tmp_path))
    settings = {"model": {"path": str(path)}, "batch_size": 1, "postprocess": f"{__name__}:decode", "max_results": 20}
    run_subject(tmp_path / "built", family_named("onnx").load(source), recipe="onnx", **settings)
    with load_bundle(tmp_path / "built/out/onnx") as bundle, torch.no_grad():
        for images, finds in ((torch.randn(1, 3, SIZE, SIZE), True), (torch.zeros(1, 3, SIZE, SIZE), False)):
            outputs = bundle.run({"images": images.numpy()})
            expected = decode(Head()(images))
            assert outputs.keys() == expected.keys()
            assert bool(len(outputs["boxes"])) == finds
            for name, tensor in expected.items():
                np.testing.assert_allclose(outputs[name], tensor, atol=1e-4, strict=True)


class Levels(torch.nn.Module):
    """A backbone of two levels."""

    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine = torch.nn.Conv2d(3, 8, 8, stride=8)
        self.coarse = torch.nn.Conv2d(8, 8, 2, stride=2)

    def forward(self, images):
        fine = self.fine(images)
        return {"0": fine, "1": self.coarse(fine)}


def detector(kind):
    from torchvision.models import detection
    from torchvision.models.detection import anchor_utils, faster_rcnn, ssd
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    anchors = anchor_utils.AnchorGenerator(((16,), (32,)), ((0.5, 1.0),) * 2)
    sizes = {"min_size": SIZE, "max_size": SIZE}
    if kind == "retinanet":
        model = detection.RetinaNet(Levels(), 3, anchor_generator=anchors, detections_per_img=10, **sizes)
        torch.nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.3)
        torch.nn.init.normal_(model.head.classification_head.conv[0][0].weight, std=0.3)
        for layer in model.head.classification_head.conv:
            torch.nn.init.kaiming_normal_(layer[0].weight)
        return model
    if kind == "ssd":
        boxes = anchor_utils.DefaultBoxGenerator([[2], [2]])
        head = ssd.SSDHead([8, 8], boxes.num_anchors_per_location(), 3)
        return ssd.SSD(Levels(), boxes, (SIZE, SIZE), 3, head=head, topk_candidates=20, detections_per_img=10)
    return detection.FasterRCNN(
        Levels(),
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=32),
        box_head=faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        box_detections_per_img=10,
        **sizes,
    )


def images(batch_size):
    return {"images": [torch.rand(3, 48, SIZE) for _ in range(batch_size)]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["retinanet", "ssd", "faster_rcnn"])
def test_a_detector_builds_for_rtx_and_gives_its_own_boxes(tmp_path, kind):
    exported = run_subject(tmp_path, Subject(detector(kind).eval(), images, {}), max_results=10)
    inputs = images(2)
    with torch.no_grad():
        expected = exported.subject.model(**inputs)
        with exported.attach():
            actual = exported.subject.model(**inputs)
    assert len(expected[0]["boxes"]) > 0
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
