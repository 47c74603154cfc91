"""A config's `matrix` as one plain config for each variant."""

from __future__ import annotations

import itertools

from pipeline.config.schema import Config, MatrixConfig


def variants(config: Config) -> dict[str, Config]:
    """By name, which is also the variant's folder. Empty if the config has no matrix."""
    matrix, found = config.matrix, {}
    if not (matrix.batch_size or matrix.precision or matrix.backend or matrix.gpus):
        return {}
    lists = (matrix.batch_size, matrix.precision, matrix.backend, matrix.gpus)
    for batch_size, precision, backend, gpu in itertools.product(*(each or [None] for each in lists)):
        if (backend or config.backend) == "onnxruntime":
            gpu = None  # One bundle serves, whatever the GPU.
        name = "-".join(str(part) for part in (batch_size and f"batch{batch_size}", precision, backend, gpu) if part)
        found[name or "onnxruntime"] = config.model_copy(
            update={
                "batch_size": [batch_size] if batch_size else config.batch_size,
                "precision": config.precision | ({"default": precision} if precision else {}),
                "backend": backend or config.backend,
                "tensorrt": config.tensorrt.model_copy(update={"gpus": [gpu]} if gpu else {}),
                "matrix": MatrixConfig(),
            }
        )
    return found
