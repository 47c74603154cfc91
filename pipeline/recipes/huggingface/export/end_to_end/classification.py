"""From a classifier's logits to its `scores`."""

from __future__ import annotations

from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedModel
from transformers.utils import ModelOutput

from pipeline.family.end_to_end import Postprocessing
from pipeline.recipes.huggingface.runtime.tasks import class_scores


def postprocessing(model: PreTrainedModel, _: BaseImageProcessor) -> Postprocessing:
    """As transformers' pipeline reads the logits: a softmax, or a sigmoid where each class stands alone."""
    activation = class_scores(model.config).activation

    def run(output: ModelOutput, _: Tensor | None) -> dict[str, Tensor]:
        logits = output["logits"]
        if activation is None:
            return {"scores": logits}
        return {"scores": logits.softmax(-1) if activation == "softmax" else logits.sigmoid()}

    return Postprocessing(run, run)
