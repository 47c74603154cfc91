"""The files of a transformers model."""

from __future__ import annotations

import dataclasses
import importlib.util
from pathlib import Path

from pipeline.errors import InputError
from pipeline.recipes import checkpoints, hub
from pipeline.recipes.source import Source

ADAPTER_CONFIG = "adapter_config.json"
#: Arguments of `from_pretrained` that can name a file or a repository anywhere.
_NAMING_OTHER_FILES = frozenset({"config", "generation_config", "adapter_kwargs", "_configuration_file"})


def locate(source: Source) -> Source:
    if source.folder is None:
        raise InputError("the huggingface recipe needs model.path.\nSet it to a folder or a hub id.")
    if source.model.factory:
        raise InputError("the config sets both model.path and model.factory.\nKeep one of them.")
    args = source.model.args
    folder = folder_of(source)
    if not (folder / "config.json").exists():
        remedy = "Give the folder that save_pretrained wrote. For any other module, write a config: `enginesmith init`."
        if (folder / ADAPTER_CONFIG).exists():
            remedy = "It holds an adapter alone. Save its base model into the same folder."
        raise InputError(f"{folder} holds no config.json, so it is no transformers model.\n{remedy}")
    names = checkpoints.pretrained_names(args, checkpoints.read_json(folder / "config.json"))
    # Without a usual file, the folder itself shows best what is wrong.
    otherwise = folder if names == checkpoints.pretrained_names({}, {}) else folder / names[0]
    files = {
        "weights": checkpoints.weight_files(checkpoints.first_present(folder, names) or otherwise),
        "model files": [path for each in dict.fromkeys((folder, source.folder)) for path in descriptions(each)],
    }
    if (folder / ADAPTER_CONFIG).exists() or checkpoints.first_present(folder, checkpoints.ADAPTER_NAMES):
        files["adapter weights"] = _adapter_files(folder)
    if source.model.weights:
        files["other weights"] = checkpoints.weight_files(Path(source.model.weights))
    # Remote code can fetch more code, from repositories that no file here pins.
    complete = not (source.model.trust_remote_code or args.keys() & _NAMING_OTHER_FILES)
    return dataclasses.replace(source, files=files, complete=complete)


def folder_of(source: Source) -> Path:
    """The folder of config.json and the weights."""
    assert source.folder is not None
    return source.folder / str(source.model.args.get("subfolder") or "")


def _adapter_files(folder: Path) -> list[Path]:
    checkpoints.read_json(folder / ADAPTER_CONFIG)
    files = checkpoints.weight_files(
        checkpoints.first_present(folder, checkpoints.ADAPTER_NAMES) or folder / checkpoints.ADAPTER_NAMES[0]
    )
    if importlib.util.find_spec("peft") is None:
        raise InputError(
            f"{folder} holds an adapter beside its base model, and merging it needs peft, which is not installed.\n"
            "Run `pip install '.[peft]'` in a checkout. To build the base alone, move the adapter's files away."
        )
    return files


def descriptions(folder: Path) -> list[Path]:
    """The files that describe a model and its processors."""
    files = [path for path in sorted(folder.iterdir()) if path.suffix in hub.DESCRIPTIONS and path.is_file()]
    for path in files:
        checkpoints.assert_no_pointer(path)
    return [path for path in files if path.name != "report.json"]
