"""Finding a model's recipe and its files, without loading it or importing torch."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from pipeline import plugins
from pipeline.checkpoints import hub
from pipeline.config import Config
from pipeline.errors import InputError
from pipeline.family.installed import families, family_named
from pipeline.family.source import Source


def locate(config: Config, root: Path) -> Source:
    """Resolve the config's model, downloading it if need be. Its modules are imported from `root`.

    Raises `InputError` if there is no model or no recipe, or if the recipe refuses the settings or the files.
    """
    model = config.model
    if model is None or not (model.path or model.factory or model.recipe):
        raise InputError(
            "no model was given.",
            "Pass --model with a folder or a hub id, or a config that sets model.path or "
            "model.factory. `enginesmith init` writes one.",
        )
    if model.recipe:
        plugins.find("recipe", model.recipe)
    for key, reference in (("factory", model.factory), ("sample", model.sample)):
        assert_reference(f"model.{key}", reference)
    assert_reference("preprocess", config.preprocess)
    assert_reference("postprocess", config.postprocess)
    installed = dict(families())
    suffix = Path(model.path).suffix.lower() if model.path and not Path(model.path).is_dir() else None
    claims = [name for name, family in installed.items() if model.path in family.models or suffix in family.suffixes]
    folder, origin = hub.resolve(model.path, model.revision, model.args) if model.path and not claims else (None, {})
    if folder and not model.recipe:
        inner = folder / str(model.args.get("subfolder") or "")
        shown = inner if (inner / "config.json").exists() else folder
        claims = [name for name, family in installed.items() if family.recognizes(shown)]
    if len(claims) > 1 and not model.recipe:
        raise InputError(
            f"the recipes {' and '.join(claims)} each take {model.path} for their own.", "Choose with model.recipe."
        )
    name = model.recipe or next(iter(claims), "huggingface" if folder else "torch")
    sections = config.recipe_sections()
    for owner, section in sections.items():
        if owner != name and section.model_fields_set:
            raise InputError(
                f"{owner}.{min(section.model_fields_set)} is set, but the model's recipe is {name}.",
                f"Remove that setting or flag, or give a checkpoint of the recipe {owner}.",
            )
    kept = {key: getattr(config, key) for key in ("model", "components", "axes", "kv_cache", "seed")}
    kept |= {name: sections[name]} if name in sections else {}
    if config.has_steps:
        kept |= {key: getattr(config, key) for key in ("end_to_end", "preprocess", "postprocess")}
    kept |= {"labels": config.labels} if config.labels else {}
    kept |= {"max_results": config.max_results} if config.max_results else {}
    kept |= {"state": config.state} if config.state.is_declared else {}
    if config.formats and name in installed and installed[name].loads_for_quantization:
        kept["quantize"] = config.quantize
    source = Source(name, folder, Config.model_construct(**kept), root, origin=origin)
    entry = plugins.find("recipe", name)
    if entry.attr is None:
        source = family_named(name).locate(source)
    # A package that is being worked on changes without a new version.
    code = plugins.code_of(entry)
    return dataclasses.replace(source, files={**source.files, "recipe's code": code}) if code else source


def assert_reference(key: str, reference: str | None) -> None:
    if reference is None:
        return
    place, _, function = reference.rpartition(":")
    if not place or not all(part.isidentifier() for part in function.strip().split(".")):
        raise InputError(
            f"{key} is '{reference}', which names no function.", "Write FILE.py:FUNCTION or MODULE:FUNCTION."
        )
    if place.lower().endswith(".py") and not Path(place).is_file():
        raise InputError(
            f"{key} names the file {place}, which does not exist.", "Paths count from the config's folder."
        )
