"""The user's examples as the photos that a program takes, and through its steps as the model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.config.schema import DataConfig
from pipeline.data import coco_labels, columns
from pipeline.export import reference
from pipeline.family.end_to_end import Preprocessing
from pipeline.family.subject import Subject
from pipeline.measures.true_labels import TrueLabels


def photos_of(examples: Sequence[object]) -> Tensor:
    """As `[batch, height, width, 3]`. Those of one call share a size, so each is stretched to that of the first.

    Raises:
        Unfit: One has no image.
    """
    images = [columns.image_of(example) for example in examples]
    return torch.from_numpy(np.stack([np.asarray(image.resize(images[0].size)) for image in images]))


def encode(preprocessing: Preprocessing, examples: Sequence[object]) -> Mapping[str, object]:
    with torch.no_grad():
        return preprocessing.reference(photos_of(examples))


def true_labels_of(
    examples: Sequence[object], inputs: Mapping[str, object], subject: Subject, data: DataConfig
) -> list[TrueLabels]:
    """For each example of a batch, what its annotations say. Empty if they have none."""
    annotated = [coco_labels.annotations_of(example) for example in examples]
    images = [tensor for tensor in reference.tensors_in(inputs) if tensor.ndim >= 3]
    if not (all(annotated) and images):
        return []
    if subject.preprocessing:
        size = columns.image_of(examples[0]).size
    else:
        shape = images[0].shape
        height, width = shape[-2:] if shape[-3] in (1, 3) and shape[-1] not in (1, 3) else shape[-3:-1]
        size = (width, height)
    is_cropped = data.resize == "crop"
    return [coco_labels.true_labels(example, subject.labels, size, is_cropped=is_cropped) for example in examples]
