"""Layers that mix each token with the few before it and keep nothing else, as LFM2's convolutions do.

transformers gives such a layer a state of its own. Here its inputs go into the KV cache, one half as keys and one as
values, and it is given the last of them again before the new tokens.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from pipeline.export.reference import REFUSALS
from pipeline.recipes.huggingface.runtime.kv_cache import cache_keyword
from pipeline.wiring.calls import patched

#: Of the greatest logit. Another order of summation stays below it.
_ROUNDING = 1e-4


def cache_short_convolutions(model: PreTrainedModel) -> None:
    """Let them keep keys and values, as attention does. A model in which that would change a result stays as it is."""
    decoder = model.get_decoder()
    reaches = {module: _reach(module) for module in decoder.modules() if hasattr(module, "layer_idx")}
    reaches = {module: reach for module, reach in reaches.items() if reach}
    if not reaches:
        return
    forward = functools.partial(_decoder_forward, decoder, reaches)
    if _gives_the_same(model, decoder, forward, 2 * max(reaches.values()) + 3):
        decoder.forward = forward


@torch.no_grad()
def _reach(module: nn.Module) -> int:
    """How many earlier tokens its convolution sees. 0 if it has none, or if a NaN before those gets through."""
    convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
    if len(convolutions) != 1:
        return 0
    (convolution,) = convolutions
    reach = convolution.kernel_size[0] - 1
    states = convolution.weight.new_ones((1, reach + 2, convolution.in_channels))
    states[:, 0] = torch.nan
    try:
        return reach if module(states)[:, -1].isfinite().all() else 0
    except (*REFUSALS, TypeError):
        return 0


def _decoder_forward(decoder: nn.Module, reaches: Mapping[nn.Module, int], *args: object, **kwargs: Any) -> object:
    """The decoder would show these layers the mask of the new tokens at most."""
    with contextlib.ExitStack() as stack:
        for module, reach in reaches.items():
            forward = functools.partial(_layer_forward, module, reach, kwargs.get("attention_mask"))
            stack.enter_context(patched(module, "forward", forward))
        return type(decoder).forward(decoder, *args, **kwargs)


def _layer_forward(module: Any, reach: int, mask: Tensor | None, hidden_states: Tensor, **others: object) -> Tensor:
    """The module's own forward with no state. Padding, and whatever would lie before the first token, is zeros."""
    halves: tuple[Tensor, ...] = (hidden_states[:, None],)
    cache = next((value for value in others.values() if isinstance(value, Cache)), None)
    if cache is not None:
        index = module.layer_idx
        if index < len(cache.layers) and not isinstance(cache.layers[index], DynamicLayer):
            cache.layers[index] = DynamicLayer()
        keys, values = hidden_states[:, None].chunk(2, -1)
        halves = cache.update(keys, values, index)
    count = hidden_states.shape[1]
    places = torch.arange(count + reach, device=hidden_states.device) + (halves[0].shape[2] - count - reach)
    slots = places.clamp(min=0)
    is_token = (places >= 0)[None]
    if mask is not None:
        is_token = is_token & (mask.index_select(1, slots) != 0)
    states = torch.cat([half[:, 0].index_select(1, slots) for half in halves], -1)
    return type(module).forward(module, states.masked_fill(~is_token[:, :, None], 0))[:, reach:]


@torch.no_grad()
def _gives_the_same(model: PreTrainedModel, decoder: nn.Module, forward: object, length: int) -> bool:
    """In several calls as the untouched model gives in one, for a whole row and one with padding on the left."""
    ids = torch.arange(2 * length, device=model.device).reshape(2, length)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    expected = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    keyword = cache_keyword(model)
    cache = None
    logits = []
    with patched(decoder, "forward", forward):
        for start, end in ((0, 3), (3, 4), (4, length)):
            tokens = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
            result = model(**tokens, **{keyword: cache}, use_cache=True)
            cache = result[keyword]
            logits.append(result.logits)
    errors = (torch.cat(logits, 1) - expected)[mask == 1]
    return bool(errors.abs().max() <= _ROUNDING * expected.abs().max())
