"""From a detector's outputs to its boxes, by its image processor's own `post_process_object_detection`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import BaseImageProcessor, PreTrainedModel
from transformers.utils import ModelOutput

from pipeline.errors import InputError
from pipeline.family.end_to_end import Postprocessing
from pipeline.recipes.huggingface.export.end_to_end.processor_methods import method_of

Select = Callable[..., Sequence[Mapping[str, Tensor]]]


def postprocessing(model: PreTrainedModel, processor: BaseImageProcessor) -> Postprocessing:
    """`boxes`, `scores` and `labels`, best first, and the `count` of each row, past which they hold zeros.

    Raises:
        InputError: The processor has no such step, or one that does more than choose and scale boxes.
    """
    select = method_of(processor, "post_process_object_detection", model)
    if not _is_followed(select):
        raise InputError(
            f"the post_process_object_detection of {type(processor).__name__} cannot be put into fixed shapes.",
            "Name a function of your own under `postprocess`.",
        )
    return Postprocessing(functools.partial(_in_fixed_shapes, select), functools.partial(_by_the_library, select))


def _is_followed(select: Select) -> bool:
    """On made-up outputs with many objects. The model itself may find none in the photos that prove its program."""
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(2, 30, 5, generator=generator) - 3
    output: Any = types.SimpleNamespace(logits=logits, pred_boxes=torch.rand(2, 30, 4, generator=generator))
    image = torch.empty(2, 40, 70, 3)
    try:
        torch.testing.assert_close(_in_fixed_shapes(select, output, image), _by_the_library(select, output, image))
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return False
    return True


class _Unfiltered(TorchFunctionMode):
    """Has a loop over the rows of a batch run once, on the whole batch, and notes its filter in place of applying it.

    So no size depends on the batch's, or on values.
    """

    is_kept: Tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unbind and args[1:] == (0,):
            return (args[0],)
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
            self.is_kept = args[1]
            return args[0]
        return func(*args, **(kwargs or {}))


def _in_fixed_shapes(select: Select, output: ModelOutput, image: Tensor | None) -> dict[str, Tensor]:
    assert image is not None
    _, height, width, _ = image.shape
    with _Unfiltered() as mode:
        (found,) = select(output)
    left, top, right, bottom = found["boxes"].unbind(-1)
    boxes = torch.stack([left * width, top * height, right * width, bottom * height], -1)

    scores, order = torch.where(mode.is_kept, found["scores"], 0).topk(mode.is_kept.shape[1])
    is_kept = scores > 0
    return {
        "boxes": torch.where(is_kept[..., None], boxes.gather(1, order[..., None].expand(-1, -1, 4)), 0),
        "scores": scores,
        "labels": torch.where(is_kept, found["labels"].gather(1, order), 0),
        "count": is_kept.sum(1),
    }


def _by_the_library(select: Select, output: ModelOutput, image: Tensor | None) -> dict[str, Tensor]:
    assert image is not None
    batch_size, height, width, _ = image.shape
    sizes = [(height, width)] * batch_size
    row_count = len(select(output, threshold=-1.0, target_sizes=sizes)[0]["scores"])
    photos = select(output, target_sizes=sizes)
    answer = {}
    for name in ("boxes", "scores", "labels"):
        rows = [found[name][found["scores"].argsort(descending=True, stable=True)] for found in photos]
        answer[name] = torch.stack([_padded(values, row_count) for values in rows])
    answer["count"] = torch.tensor([len(found["scores"]) for found in photos])
    return answer


def _padded(values: Tensor, row_count: int) -> Tensor:
    return torch.cat([values, values.new_zeros(row_count - len(values), *values.shape[1:])])
