"""Finding a model's recipe and its files, without loading it or importing torch."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from pipeline.config import Config
from pipeline.errors import InputError, nearest, summary
from pipeline.export.subject import Subject
from pipeline.recipes import checkpoints, hub
from pipeline.recipes.gr00t import locate as gr00t
from pipeline.recipes.huggingface import locate as huggingface
from pipeline.recipes.source import Source

ENTRY_POINTS = "enginesmith.recipes"
_LOADERS = {
    "torch": "pipeline.recipes.factory",
    "huggingface": "pipeline.recipes.huggingface.load",
    "gr00t": "pipeline.recipes.gr00t.load",
}


def locate(config: Config, root: Path) -> Source:
    """Resolve the config's model, downloading it if need be."""
    model = config.model
    if model is None or not (model.path or model.factory or model.recipe):
        raise InputError(
            "no model was given.\nPass --model with a folder or a hub id, or a config that sets model.path or "
            "model.factory. `enginesmith init` writes one."
        )
    if model.recipe and model.recipe not in _LOADERS and model.recipe not in (known := recipe_names()):
        raise InputError(
            f"there is no recipe '{model.recipe}'.{nearest(model.recipe, known)} Choose from {', '.join(known)}."
        )
    for key, reference in (("factory", model.factory), ("sample", model.sample)):
        _assert_reference(key, reference)
    is_demo = model.path == gr00t.DEMO
    folder, origin = hub.resolve(model.path, model.revision) if model.path and not is_demo else (None, {})
    recipe = model.recipe or ("gr00t" if is_demo else _recipe_of(folder))
    loading = Config.model_construct(
        model=model, components=config.components, axes=config.axes, seed=config.seed, gr00t=config.gr00t
    )
    source = Source(recipe, folder, loading, root, origin=origin)
    if source.recipe == "gr00t":
        return gr00t.locate(source)
    if settings := sorted(config.gr00t.model_fields_set):
        raise InputError(
            f"gr00t.{settings[0]} is set, but the model is no GR00T policy: its recipe is {recipe}.\n"
            "Remove that setting or flag, or give a GR00T N1.7 checkpoint."
        )
    if source.recipe == "huggingface":
        return huggingface.locate(source)
    if source.recipe == "torch":
        return _locate_factory(source)
    return source


def recipe_names() -> list[str]:
    return [*_LOADERS, *sorted(importlib.metadata.entry_points(group=ENTRY_POINTS).names - set(_LOADERS))]


def loader(recipe: str) -> Callable[[Source], Subject]:
    if recipe in _LOADERS:
        return importlib.import_module(_LOADERS[recipe]).load
    try:
        return importlib.metadata.entry_points(group=ENTRY_POINTS)[recipe].load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"the recipe '{recipe}' cannot be imported: {summary(error)}\nReinstall its package."
        ) from error


def _recipe_of(folder: Path | None) -> str:
    if folder is None:
        return "torch"
    return "gr00t" if gr00t.is_gr00t(folder) else "huggingface"


def _locate_factory(source: Source) -> Source:
    for key, meaning in (("factory", "returns the nn.Module"), ("sample", "returns its keyword inputs")):
        if not getattr(source.model, key):
            raise InputError(
                f"the config lacks model.{key}.\nSet it to FILE.py:FUNCTION, for a function that {meaning}."
            )
    if not source.model.weights:
        return source
    weights = Path(source.model.weights)
    return dataclasses.replace(source, files={"weights": checkpoints.weight_files(weights)}, complete=True)


def _assert_reference(key: str, reference: str | None) -> None:
    if reference is None:
        return
    place, _, function = reference.rpartition(":")
    if not place or not all(part.isidentifier() for part in function.strip().split(".")):
        raise InputError(
            f"model.{key} is '{reference}', which names no function.\nWrite FILE.py:FUNCTION or MODULE:FUNCTION."
        )
    if place.lower().endswith(".py") and not Path(place).is_file():
        raise InputError(
            f"model.{key} names the file {place}, which does not exist.\nPaths count from the config's folder."
        )
