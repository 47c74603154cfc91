"""What a bundle carries of a transformers model besides its engines, and how that is read back. It is data only."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn

from pipeline.errors import InputError, summary

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("vocab.txt", "vocab.json", "spiece.model"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
AUDIO = ("input_features", "input_values")
#: Checkpoint folders also hold logs and data, so only such names are taken.
_PATTERNS = (
    *("tokenizer*.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.codes"),
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json", "chat_template.j*", "*processor_config.json"),
)
#: The parameters of the model itself, outside its submodules, where its own forward stays in PyTorch.
_OUTSIDE = "outside.safetensors"


def files_of(model: Any, folders: Sequence[Path], *, keeps_forward: bool) -> dict[str, bytes]:
    """The config as it was loaded, and the processors' files as they are. The first folder that has one wins."""
    paths = (path for folder in reversed(folders) for path in sorted(folder.iterdir()) if path.is_file())
    files = {
        path.name: path.read_bytes()
        for path in paths
        if not path.name.startswith(".") and any(map(path.match, _PATTERNS))
    }
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    files["config.json"] = json.dumps(config, indent=2, sort_keys=True).encode()
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    if keeps_forward:
        files[_OUTSIDE] = safetensors.torch.save({name: each.data for name, each in model.named_parameters("", False)})
    return files


def empty_model(folder: Path, metadata: Mapping[str, Any]) -> Any:
    """The model with tensors of no elements, so that any use of one fails."""
    if metadata["wiring"].get("paths", {"model": ""}) != {"model": ""}:
        raise InputError(
            f"this bundle holds only {', '.join(metadata['components'])} of its model.\n"
            "Attach it to the model, or build it without `components`."
        )
    (name,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"transformers {transformers.__version__} has no {name}, and a bundle brings no code.\n"
            "Upgrade transformers, or load the model yourself and attach the bundle to it."
        )
    # Any other implementation may name a kernel that transformers would download.
    config = load("AutoConfig", folder, attn_implementation="eager", experts_implementation="eager")
    with torch.device("meta"):
        model: Any = kind(config)
    for module in model.modules():
        for name, each in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, nn.Parameter(torch.empty(0, dtype=each.dtype), requires_grad=False))
        for name, each in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(0, dtype=each.dtype))
    if (folder / _OUTSIDE).exists():
        for name, value in safetensors.torch.load((folder / _OUTSIDE).read_bytes()).items():
            model.get_parameter(name).data = value
    if (folder / "generation_config.json").exists():
        model.generation_config = load("GenerationConfig", folder)
    model.save_pretrained = _refuse_saving
    return model.eval()


def _refuse_saving(*_: Any, **__: Any) -> None:
    raise InputError("this model has no weights to save: they are in its engines.\nCopy the bundle, or pack it.")


def processor(folder: Path, metadata: Mapping[str, Any]) -> Any:
    takes, has_text = inputs_of(metadata), has_any(folder, TOKENIZER_FILES)
    if takes.isdisjoint((*AUDIO, "pixel_values")):
        return load("AutoTokenizer", folder)
    if has_text:
        return load("AutoProcessor", folder)
    return load("AutoImageProcessor" if "pixel_values" in takes else "AutoFeatureExtractor", folder)


def inputs_of(metadata: Mapping[str, Any]) -> set[str]:
    return {tensor["name"] for component in metadata["components"].values() for tensor in component["inputs"]}


def has_any(folder: Path, names: Sequence[str]) -> bool:
    return any((folder / name).exists() for name in names)


def load(kind: str, folder: Path, **options: Any) -> Any:
    """Have a class of transformers read the bundle's files."""
    remedy = "Save it into the model's folder, and build again."
    # From a config alone, transformers would make up a tokenizer with no words.
    if kind == "AutoTokenizer" and not has_any(folder, TOKENIZER_FILES):
        raise InputError(f"this bundle carries no tokenizer.\n{remedy}")
    if kind != "GenerationConfig":
        options["trust_remote_code"] = False
    try:
        return getattr(transformers, kind).from_pretrained(str(folder), local_files_only=True, **options)
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = summary(error).replace(str(folder), "the bundle")
        raise InputError(f"{kind} finds nothing that it can load in this bundle: {cause}\n{remedy}") from error
