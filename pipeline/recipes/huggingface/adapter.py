"""Merging a PEFT adapter, such as a LoRA, into the model that it lies beside."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from pipeline.errors import InputError, listing, summary


def merged(model: Any, folder: Path) -> Any:
    """The model with the folder's adapter in its weights. `InputError` if any of the adapter would be lost."""
    remedy = "Correct the adapter, move its files away to build the base alone, or load it in a factory of your own."
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise InputError(f"the adapter in {folder} learns a prompt, which cannot be merged.\n{remedy}")
        # It only names the folder that it was trained from, which peft would warn of.
        config.base_model_name_or_path = None
        adapted = peft.get_peft_model(model, config)
        found = adapted.load_adapter(str(folder), "default", torch_device="cpu")
        if odd := [*found.missing_keys, *found.unexpected_keys]:
            raise InputError(f"the adapter in {folder} does not fit the model in {listing(odd, 4)}.\n{remedy}")
        _untie(adapted)
        return adapted.merge_and_unload(safe_merge=True)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError, KeyError, AttributeError) as error:
        raise InputError(f"peft cannot merge the adapter in {folder}: {summary(error)}\n{remedy}") from error


def _untie(adapted: nn.Module) -> None:
    """Merging into a head would also change the embedding that shares its weight."""
    uses = collections.Counter(id(each) for _, each in adapted.named_parameters(remove_duplicate=False))
    for layer in (each.get_base_layer() for each in adapted.modules() if isinstance(each, BaseTunerLayer)):
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
