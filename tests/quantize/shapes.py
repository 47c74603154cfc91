"""Photos of coloured rectangles with their COCO file, and a detector that learns them in seconds."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

LABELS = ["red", "light green", "<b>blue</b>"]
#: By the place of a label. They are neither contiguous nor in order.
CATEGORY_IDS = [17, 3, 40]
EDGE = 16
#: The corner of each quarter of a photo, twice. A quarter holds one rectangle or none.
QUARTERS = torch.tensor([[0, 0], [0.5, 0], [0, 0.5], [0.5, 0.5]]).repeat(1, 2)


def scenes(count, height, width):
    """Photos, each quarter's label, which is 3 for none, and its box in shares of the photo."""
    labels = torch.randint(4, (count, 4))
    boxes = QUARTERS + torch.rand(count, 4, 4) * 0.15 + torch.tensor([0, 0, 0.35, 0.35])
    left, top, right, bottom = boxes[..., None].unbind(2)
    rows = _covered(top, bottom, height)
    columns = _covered(left, right, width)
    pixels = torch.einsum("nqh,nqw,nqc->nhwc", rows, columns, functional.one_hot(labels, 4)[..., :3].float())
    return (pixels * 220 + torch.rand_like(pixels) * 20).to(torch.uint8), labels, boxes


def _covered(start, end, size):
    places = torch.arange(size)
    return (torch.minimum(end * size, places + 1) - torch.maximum(start * size, places)).clamp(0)


class Detector(nn.Module):
    """With an `offset`, it computes the same from activations that INT8 cannot tell apart."""

    def __init__(self, offset=0.0):
        super().__init__()
        self.offset = offset
        self.layers = nn.ModuleList([nn.Conv2d(3, 32, 4, 4), nn.Conv2d(32, 64, 2, 2), nn.Conv2d(64, 8, 1)])

    def forward(self, pixels):
        for layer in self.layers:
            result = layer(pixels + self.offset)
            pixels = result.relu()
        rows = result.flatten(2).transpose(1, 2)
        return rows[..., :4], QUARTERS + rows[..., 4:].sigmoid() / 2


def trained():
    torch.manual_seed(0)
    model = Detector()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 250)
    for _ in range(250):
        photos, labels, boxes = scenes(32, EDGE, EDGE)
        logits, found = model(preprocess(photos))
        loss = functional.cross_entropy(logits.transpose(1, 2), labels) + 20 * (found - boxes)[labels < 3].abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def with_offset(model, offset):
    shifted = Detector(offset)
    shifted.load_state_dict(model.state_dict())
    for layer in shifted.layers:
        layer.bias.data -= offset * layer.weight.data.sum((1, 2, 3))
    return shifted.eval()


def sample(batch_size):
    return {"pixels": preprocess(scenes(batch_size, EDGE, EDGE)[0])}


def preprocess(image):
    return functional.interpolate(image.permute(0, 3, 1, 2) / 255, (EDGE, EDGE), mode="bilinear")


def postprocess(output, image):
    logits, boxes = output
    scores, labels = logits.softmax(-1)[..., :3].max(-1)
    _, height, width, _ = image.shape
    left, top, right, bottom = boxes.unbind(-1)
    boxes = torch.stack([left * width, top * height, right * width, bottom * height], -1)
    return {"boxes": boxes, "scores": torch.where(scores > 0.5, scores, 0), "labels": labels}


def save_dataset(folder, count=60, height=32, width=48):
    """Write `images/` and `annotations/instances.json`, and return what that holds."""
    torch.manual_seed(1)
    (folder / "images").mkdir(parents=True)
    (folder / "annotations").mkdir()
    names = [label.replace(" ", "_").title() for label in LABELS]
    categories = [{"id": number, "name": name} for number, name in zip(CATEGORY_IDS, names, strict=True)]
    document = {"images": [], "annotations": [], "categories": categories}
    for index, (photo, labels, boxes) in enumerate(zip(*scenes(count, height, width), strict=True)):
        Image.fromarray(photo.numpy()).save(folder / f"images/{index}.png")
        document["images"].append({"id": 7 * index, "file_name": f"{index}.png", "width": width, "height": height})
        for label, box in zip(labels[labels < 3], boxes[labels < 3], strict=True):
            left, top, right, bottom = (box.numpy() * np.tile([width, height], 2)).tolist()
            box = [left, top, right - left, bottom - top]
            document["annotations"].append({"image_id": 7 * index, "category_id": CATEGORY_IDS[label], "bbox": box})
    (folder / "annotations/instances.json").write_text(json.dumps(document))
    return document
