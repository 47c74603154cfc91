"""From a segmenter's outputs to a mask, by its image processor's own `post_process_semantic_segmentation`.

The library enlarges every class's scores to the photo's size at once, which takes 7 GB for 150 classes and 12
megapixels. So it is followed as far as those scores, and they are enlarged in parts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import BaseImageProcessor, PreTrainedModel
from transformers.utils import ModelOutput

from pipeline.errors import InputError
from pipeline.family.end_to_end import Postprocessing
from pipeline.recipes.huggingface.export.end_to_end.processor_methods import method_of

Segment = Callable[..., Sequence[Tensor]]

_CLASSES_AT_ONCE = 8
#: The most enlarged scores that the reference holds at once.
_MOST_SCORES = 1 << 26
_ROWS_AT_ONCE = 8


def postprocessing(model: PreTrainedModel, processor: BaseImageProcessor) -> Postprocessing:
    """`labels`: the class of each of the photo's pixels, in int32.

    Raises:
        InputError: The processor has no such step.
    """
    segment = method_of(processor, "post_process_semantic_segmentation", model)
    return Postprocessing(functools.partial(_by_classes, segment), functools.partial(_by_the_library, segment))


class _Reached(Exception):
    def __init__(self, scores: Tensor) -> None:
        self.scores = scores


class _UpToArgmax(TorchFunctionMode):
    """Ends a function at its argmax. A loop over the rows of a batch gets the whole batch as its only row."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.argmax, torch.argmax):
            raise _Reached(args[0])
        if func is Tensor.__len__:
            return 1
        if func == Tensor.shape.__get__:  # type: ignore[attr-defined]
            return (1, *func(*args)[1:])
        if func is Tensor.__getitem__ and isinstance(args[1], int):
            return args[0]
        return func(*args, **(kwargs or {}))


def _class_scores(segment: Segment, output: ModelOutput) -> Tensor:
    """As `[batch, classes, height, width]`, at the model's own resolution."""
    try:
        with _UpToArgmax():
            segment(output)
    except _Reached as reached:
        return reached.scores
    raise InputError(
        "the checkpoint's post_process_semantic_segmentation does not give each pixel its best class.",
        "Name a function of your own under `postprocess`.",
    )


def _by_classes(segment: Segment, output: ModelOutput, image: Tensor | None) -> dict[str, Tensor]:
    """Of equal scores the first wins, as in an argmax."""
    assert image is not None
    size = image.shape[1:3]
    first, *others = _class_scores(segment, output).split(_CLASSES_AT_ONCE, 1)
    best, places = _enlarged(first, size).max(1)
    labels = places.int()
    for number, scores in enumerate(others, 1):
        # Always true. Unless each part waits for the last, ONNX Runtime enlarges them all before it frees any.
        is_due = labels[:, None, :1, :1] >= 0
        values, places = _enlarged(torch.where(is_due, scores, 0), size).max(1)
        labels = torch.where(values > best, places.int() + number * _CLASSES_AT_ONCE, labels)
        best = torch.maximum(values, best)
    return {"labels": labels}


def _by_the_library(segment: Segment, output: ModelOutput, image: Tensor | None) -> dict[str, Tensor]:
    """For a photo at which the library would take too much memory, its arithmetic is done in bands of rows."""
    assert image is not None
    batch_size, height, width, _ = image.shape
    scores = _class_scores(segment, output)
    if scores.shape[1] * height * width <= _MOST_SCORES:
        return {"labels": torch.stack(list(segment(output, target_sizes=[(height, width)] * batch_size))).int()}
    own_height = scores.shape[2]
    row_weights = _enlarged(torch.eye(own_height).to(scores)[None, None], (height, own_height))[0, 0]
    # Small results that stayed between the bands would keep the allocator from using a band's memory again.
    labels = scores.new_empty((batch_size, height, width), dtype=torch.int32)
    for weights, rows in zip(row_weights.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE, 1), strict=True):
        band = (weights @ scores).contiguous(memory_format=torch.channels_last)
        rows.copy_(_enlarged(band, (len(weights), width)).argmax(1))
    return {"labels": labels}


def _enlarged(scores: Tensor, size: Sequence[int]) -> Tensor:
    enlarged: Tensor = functional.interpolate(scores, size=tuple(size), mode="bilinear", align_corners=False)
    return enlarged
