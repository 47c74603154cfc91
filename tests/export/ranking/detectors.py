"""Small models whose outputs are ranked lists."""

import torch
from torch import nn


def cells(batch_size, length):
    return {"x": torch.randn(batch_size, length, 16)}


def examples():
    generator = torch.Generator().manual_seed(1)
    return [{"x": torch.randn(400, 16, generator=generator)} for _ in range(40)]


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(16, 6)
        self.box = nn.Linear(16, 4)


class BestBoxes(Head):
    """One output of `[batch, rows, 5]`."""

    def forward(self, x):
        scores, kept = self.score(x).amax(-1, keepdim=True).topk(50, 1)
        return torch.cat([self.box(x).gather(1, kept.expand(-1, -1, 4)), scores], -1).sigmoid()


class Labelled(Head):
    """Outputs that share their rows, with zeros past a count, beside one that is not ranked."""

    def forward(self, x):
        logits = self.score(x)
        scores, labels = logits.sigmoid().max(-1)
        scores, kept = scores.topk(50, 1)
        boxes = self.box(x).gather(1, kept[..., None].expand(-1, -1, 4))
        passes = scores > 0.81
        return {
            "where": boxes * passes[..., None],
            "sure": scores * passes,
            "what": labels.gather(1, kept) * passes,
            "found": passes.sum(1),
            "first_cells": logits[:, :50, 0],
        }


class Indices(Head):
    """No float tells the rows apart, and the end of the list is a slice."""

    def forward(self, x):
        return self.score(x)[..., 0].argsort(dim=1, descending=True)[:, :50]


class Transposed(BestBoxes):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)


class TwoLists(Head):
    def forward(self, x):
        scores = self.score(x)
        return (*scores[..., 0].topk(50), *scores[..., 1].topk(50, largest=False))


class Thresholded(Head):
    """The rows have no order of their own, and their number depends on values."""

    def forward(self, x):
        scores = self.score(x[0])[:, 0].sigmoid()
        passes = scores > 0.5
        return {"boxes": self.box(x[0])[passes], "scores": scores[passes]}


class Queries(Head):
    """The chosen cells attend to each other, and are then ranked again."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.classes = nn.Linear(16, 3)

    def forward(self, x):
        kept = self.score(x).amax(-1).topk(40, 1).indices
        queries = x.gather(1, kept[..., None].expand(-1, -1, 16))
        queries = queries + self.attention(queries, queries, queries)[0]
        scores, best = self.classes(queries).sigmoid().flatten(1).topk(30, 1)
        boxes = self.box(queries).gather(1, (best // 3)[..., None].expand(-1, -1, 4))
        return {"boxes": boxes, "scores": scores, "labels": best % 3}


class Suppressing(Head):
    """Needs torchvision."""

    def forward(self, x):
        from torchvision.ops import batched_nms

        scores, labels = self.score(x[0]).sigmoid().max(-1)
        centres, sides = self.box(x[0]).sigmoid().split(2, -1)
        boxes = torch.cat([centres - sides / 8, centres + sides / 8], -1) * 320
        passes = scores > 0.72
        boxes = boxes[passes]
        scores = scores[passes]
        labels = labels[passes]
        kept = batched_nms(boxes, scores, labels, 0.5)
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


class Twins(Head):
    """As a trained detector does, it has two boxes on each object, which score alike. Needs torchvision."""

    def forward(self, x):
        from torchvision.ops import nms

        cells = x[0, :300]
        logits = self.score(cells)
        scores = torch.cat([logits[:, 0], logits[:, 0] + logits[:, 1] / 5000]).sigmoid()
        places = torch.arange(len(cells))
        corners = 4 * torch.stack([places % 20, places // 20], 1) + self.box(cells)[:, :2].sigmoid()
        boxes = torch.cat([corners, corners + 2], 1)
        boxes = torch.cat([boxes, boxes + 0.125])
        passes = scores > 0.5
        kept = nms(boxes[passes], scores[passes], 0.5)
        return {"boxes": boxes[passes][kept], "scores": scores[passes][kept]}
