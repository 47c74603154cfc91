"""From a model's map of depths to one of the photo's size, by its image processor's own step."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedModel
from transformers.utils import ModelOutput

from pipeline.family.end_to_end import Postprocessing
from pipeline.recipes.huggingface.export.end_to_end.processor_methods import method_of


def postprocessing(model: PreTrainedModel, processor: BaseImageProcessor) -> Postprocessing:
    """`predicted_depth`. The library loops over the photos, so the batch has one size.

    Raises:
        InputError: The processor has no such step.
    """
    enlarge = method_of(processor, "post_process_depth_estimation", model)

    def run(output: ModelOutput, image: Tensor | None) -> dict[str, Tensor]:
        assert image is not None
        batch_size, height, width, _ = image.shape
        photos = enlarge(output, target_sizes=[(height, width)] * batch_size)
        return {"predicted_depth": torch.stack([found["predicted_depth"] for found in photos])}

    return Postprocessing(run, run)
