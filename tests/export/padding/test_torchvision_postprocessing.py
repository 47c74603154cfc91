"""Functions as users write them after a detector, through a whole build: with no results, few and too many."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from pipeline import load_bundle
from pipeline.errors import InputError
from pipeline.family.subject import Subject
from pipeline.wiring import structure
from tests.export.workbench import run_subject

pytestmark = [pytest.mark.torchvision, pytest.mark.slow]

CLASSES = 3


def corners_of(centred):
    corners = torch.empty_like(centred)
    half = centred[..., 2:] / 2
    corners[..., :2] = centred[..., :2] - half
    corners[..., 2:] = centred[..., :2] + half
    return corners


def to_the_photo(boxes):
    boxes[:, [0, 2]] -= 4
    boxes[:, [1, 3]] -= 8
    boxes[:, :4] /= 0.5
    boxes[:, 0].clamp_(0, 100)
    boxes[:, 2].clamp_(0, 100)
    boxes[:, 1::2].clamp_(0, 90)
    return boxes


def in_a_loop(prediction):
    """Of rows with a box, its confidence and the scores of its classes."""
    from torchvision.ops import nms

    candidates = prediction[..., 4] > 0.5
    found = [torch.zeros((0, 6), device=prediction.device)] * prediction.shape[0]
    for image, rows in enumerate(prediction):
        rows = rows[candidates[image]]
        if not rows.shape[0]:
            continue
        rows[:, 5:] *= rows[:, 4:5]
        boxes = corners_of(rows[:, :4] * 64)
        scores, labels = rows[:, 5:].max(1, keepdim=True)
        rows = torch.cat((boxes, scores, labels.float()), 1)[scores.view(-1) > 0.4]
        count = rows.shape[0]
        if not count:
            continue
        elif count > 30:
            rows = rows[rows[:, 4].argsort(descending=True)[:30]]
        keep = nms(rows[:, :4] + rows[:, 5:6] * 4096, rows[:, 4], 0.45)
        if keep.shape[0] > 20:
            keep = keep[:20]
        found[image] = rows[keep]
    for rows in found:
        if len(rows):
            rows[:, :4] = to_the_photo(rows[:, :4]).round()
    return found


def with_many_labels(prediction):
    from torchvision.ops import batched_nms

    results = []
    for rows in prediction:
        boxes, scores = rows[:, :4] * 64, rows[:, 5:] * rows[:, 4:5]
        places, labels = torch.where(scores > 0.5)
        boxes, scores = corners_of(boxes[places]), scores[places, labels]
        keep = batched_nms(boxes, scores, labels, 0.6)[:20]
        results.append({"boxes": to_the_photo(boxes[keep]), "scores": scores[keep], "labels": labels[keep]})
    return results


def peaks(prediction):
    heat = prediction[0, :, 5:].T.reshape(1, CLASSES, 8, 8)
    heat = heat * (functional.max_pool2d(heat, 3, 1, 1) == heat)
    scores, places = heat.flatten().topk(20)
    labels, places = places // 64, places % 64
    centres = torch.stack([places % 8, places // 8], 1) + prediction[0, places, :2]
    sizes = prediction[0, places, 2:4]
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1) * 4
    boxes = boxes[scores > 0.5]
    labels = labels[scores > 0.5]
    scores = scores[scores > 0.5]
    if len(boxes) == 0:
        return {"boxes": torch.empty(0, 4), "scores": torch.empty(0), "labels": torch.empty(0, dtype=torch.long)}
    return {"boxes": boxes.clamp(0, 32), "scores": scores, "labels": labels}


def keypoints(prediction):
    people = prediction[0][prediction[0, :, 4] > 0.8]
    points = people[:, :6].reshape(-1, 2, 3)
    is_visible = points[..., 2] > 0.5
    points[..., :2] *= 64
    points[~is_visible] = 0
    confidence = people[:, 4].mean() if len(people) > 0 else torch.tensor(0.0)
    return {"points": points, "visible": is_visible.sum(1), "confidence": confidence}


def sample(batch_size):
    return {"input": torch.randn(batch_size, 64, 5 + CLASSES) - 1.5}


@pytest.mark.parametrize("function", [in_a_loop, with_many_labels, peaks, keypoints])
def test_it_builds_for_rtx_and_gives_its_own_answer(tmp_path, function):
    model = torch.nn.Sigmoid()
    run_subject(tmp_path, Subject(model, sample, {}), postprocess=f"{__name__}:{function.__name__}", max_results=18)
    torch.manual_seed(0)
    noise = torch.randn(2, 64, 5 + CLASSES)
    few = noise - 20
    few[0, [5, 40]] = noise[0, [5, 40]] / 3 + 3
    many = noise.clone()
    many[..., 2:4] -= 3
    many[..., 4:] += 3
    with load_bundle(tmp_path / "out/onnx") as bundle:
        for logits in (noise - 20, few, few.flip(0), noise - 1.5):
            expected = structure.flatten_result(function(model(logits)))[0]
            actual = bundle.run({"input": logits.numpy()})
            assert actual.keys() == expected.keys()
            for name, tensor in expected.items():
                np.testing.assert_allclose(actual[name], tensor, atol=1e-4, strict=True)
        with pytest.raises(InputError, match="max_results: 18"):
            bundle.run({"input": many.numpy()})
