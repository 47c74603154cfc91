"""The `torch` recipe: any module, from a factory and a sample function. Only `load` imports torch."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from pipeline.checkpoints import model_folder
from pipeline.errors import InputError
from pipeline.family.protocol import Family
from pipeline.family.source import Source
from pipeline.family.subject import Subject


def locate(source: Source) -> Source:
    for key, meaning in (("factory", "returns the nn.Module"), ("sample", "returns its keyword inputs")):
        if not (getattr(source.model, key) or (key == "sample" and source.config.preprocess)):
            raise InputError(
                f"the config lacks model.{key}.", f"Set it to FILE.py:FUNCTION, for a function that {meaning}."
            )
    if not source.model.weights:
        return source
    weights = Path(source.model.weights)
    return dataclasses.replace(source, files={"weights": model_folder.weight_files(weights)}, complete=True)


def load(source: Source) -> Subject:
    from torch import nn

    from pipeline.checkpoints.state_dicts import load_weights
    from pipeline.export.reference import widen
    from pipeline.loading import user_functions, user_steps

    sample = user_functions.resolve("sample", source.model.sample) if source.model.sample else None
    axes = user_functions.axes_of_sample(sample, source) if sample else {}
    model = user_functions.call_factory(str(source.model.factory), **source.model.args)
    if not isinstance(model, nn.Module):
        raise InputError(f"model.factory returned a {type(model).__name__}.", "It must return a torch.nn.Module.")
    if weights := source.files.get("weights"):
        load_weights(widen(model), weights)
    return Subject(model, sample or user_steps.needed_sample(source.config, model), axes)


FAMILY = Family(load, locate=locate)
