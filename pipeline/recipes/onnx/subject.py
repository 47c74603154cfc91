"""An ONNX file as a subject."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

from pipeline.errors import InputError
from pipeline.family.source import Source
from pipeline.family.subject import Part, Subject
from pipeline.loading import user_functions, user_steps
from pipeline.recipes.onnx.graph import GivenGraph
from pipeline.recipes.onnx.samples import sampler
from pipeline.wiring import submodules


def load(source: Source) -> Subject:
    model = GivenGraph(Path(str(source.model.path)), to_quantize=bool(source.config.format_of("model")))
    if source.model.sample:
        sample = user_functions.resolve("sample", source.model.sample)
        axes = user_functions.axes_of_sample(sample, source)
    else:
        sample, axes = sampler(model, source.config.model_axes)
        if prepared := user_steps.sample_of_preprocess(source.config, model, [spec.name for spec in model.inputs]):
            sample = prepared
            axes = {}
    part = Part(
        model, graph=model.graph_for, has_sizes_by_values=model.has_sizes_by_values(), interface=model.interface
    )
    return Subject(
        model,
        sample,
        axes,
        precision=model.precision,
        parts={"model": part},
        wiring={"kind": submodules.KIND, "paths": {"model": ""}},
        describe=functools.partial(_describe, model),
        reference="onnxruntime",
    )


def _describe(model: GivenGraph, _usual: object, _batch: int, precisions: Mapping[str, str]) -> dict[str, object]:
    if precisions["model"] not in (model.precision, "fp32", "tf32") and not model.is_narrowed_in(precisions["model"]):
        raise InputError(
            f"precision is {precisions['model']}, but {model.path.name} is in {model.precision}. A file can be "
            "converted only to fp32, or from fp32 to fp16.",
            "Export the file in that precision, or give enginesmith the PyTorch model.",
        )
    return {}
