"""The modules that sentence-transformers puts after a model. They give the output `sentence_embedding`."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.errors import InputError
from pipeline.recipes import checkpoints
from pipeline.recipes.huggingface.locate import sentence_modules
from pipeline.recipes.weights import load_weights
from pipeline.wiring.calls import name_arguments

logger = logging.getLogger(__name__)

#: The flags of an older config, in the order in which their results are joined.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
_FLAGS |= {"weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken"}
#: What the library does to a text before the model, or to its embedding afterwards.
_APART = {
    "sentence_bert_config.json": ("do_lower_case",),
    "config_sentence_transformers.json": ("default_prompt_name", "truncate_dim"),
}


class _Head(nn.Module):
    def __init__(self, modes: list[str], layers: list[nn.Module]) -> None:
        super().__init__()
        self.modes, self.layers = modes, nn.Sequential(*layers)
        # They are no part of the model's state dict, so `attach` does not look for them in a user's model.
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach(), persistent=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        pooled = [_pooled(mode, tokens.float(), mask[..., None].float()) for mode in self.modes]
        return self.layers(torch.cat(pooled, -1)).to(tokens.dtype)


class _Normalize(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.normalize(values, dim=-1)


def _pooled(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return tokens.masked_fill(mask == 0, -torch.inf).amax(1)
    if mode == "cls":
        mask = mask * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        mask = mask * torch.ones_like(mask).cumsum(1)
    count = mask.sum(1).clamp(min=1e-9)
    return (tokens * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def add_embedding(model: Any, folder: Path) -> None:
    """Have the model of a sentence-transformers folder give its embedding too."""
    modules = sentence_modules(folder)
    if not modules:
        return
    (first, pooling), *rest = modules
    layers = [_layer(*each) for each in rest]
    if first != "Pooling" or None in layers:
        kinds = ", ".join(kind for kind, _ in modules)
        logger.warning("there will be no sentence_embedding: %s after a %s is not known", kinds, type(model).__name__)
        return
    config = checkpoints.read_json(pooling / "config.json")
    modes = config.get("pooling_mode") or [mode for key, mode in _FLAGS.items() if config.get(f"pooling_mode_{key}")]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_FLAGS.values()):
        raise InputError(f"{pooling / 'config.json'} pools by {modes}.\nChoose from {', '.join(_FLAGS.values())}.")
    model.sentence_head = _Head(modes, [each for each in layers if each is not None])
    # The tokens come from below any task head.
    states: list[Tensor] = []
    model.base_model.register_forward_hook(functools.partial(_keep_tokens, states))
    model.register_forward_hook(functools.partial(_with_embedding, states), with_kwargs=True)
    for name, keys in _APART.items():
        settings = checkpoints.read_json(folder / name) if (folder / name).exists() else {}
        for key in filter(settings.get, keys):
            logger.warning("%s sets %s, which the bundle does not apply. Its callers must.", name, key)


def _keep_tokens(states: list[Tensor], _model: Any, _args: Any, result: Any) -> None:
    states[:] = [result[0]]


def _with_embedding(states: list[Tensor], model: Any, args: Any, kwargs: Any, result: Any) -> None:
    tokens = states.pop()
    if isinstance(result, dict):
        mask = name_arguments(model, args, kwargs).get("attention_mask")
        mask = torch.ones_like(tokens[..., 0]) if mask is None else mask
        result["sentence_embedding"] = model.sentence_head(tokens, mask)


def _layer(kind: str, folder: Path) -> nn.Module | None:
    if kind in ("Normalize", "Dropout"):
        return _Normalize() if kind == "Normalize" else nn.Identity()
    if kind not in ("Dense", "LayerNorm"):
        return None
    config, layer = checkpoints.read_json(folder / "config.json"), nn.Sequential()
    if kind == "LayerNorm":
        layer.add_module("norm", nn.LayerNorm(config["dimension"]))
    else:
        package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
        names = {config.get(f"module_{side}_name") for side in ("input", "output")} - {None, "sentence_embedding"}
        if not (package.startswith("torch.nn") and hasattr(nn, name)) or names or config.get("use_residual"):
            return None
        layer.add_module("linear", nn.Linear(config["in_features"], config["out_features"], config.get("bias", True)))
        layer.add_module("activation", getattr(nn, name)())
    load_weights(layer, checkpoints.weight_files(folder))
    return layer
