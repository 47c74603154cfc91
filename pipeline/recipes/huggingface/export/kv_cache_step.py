"""The modules that are exported for a model with a KV cache, and the trials that show how its cache may be kept."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.utils import ModelOutput

from pipeline.contract.kv_cache import FreeSlots
from pipeline.export.reference import REFUSALS, map_tensors
from pipeline.recipes.huggingface.runtime.held_cache import PlainLayer
from pipeline.recipes.huggingface.runtime.kv_cache import Layers, cache_keyword, holding, layers_of
from pipeline.recipes.huggingface.runtime.seq2seq import encoder_result

#: Of the greatest logit. Another order of summation stays below it, and a trial that fails costs only speed.
_ROUNDING = 1e-5


class _ReadLayer(PlainLayer):
    """Notes the new keys and values. With an `order`, attention sees each row's slots in that order."""

    def __init__(self, layer: Mapping[str, Tensor], order: Tensor | None) -> None:
        super().__init__(layer["key"], layer["value"])
        self.order = order
        self.new: dict[str, Tensor] = {}

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.new = {"key": key_states, "value": value_states}
        self.keys = self._in_order(torch.cat([self.keys, key_states], -2))
        self.values = self._in_order(torch.cat([self.values, value_states], -2))
        return self.keys, self.values

    def _in_order(self, states: Tensor) -> Tensor:
        if self.order is None:
            return states
        # As whole rows of a table, which needs one index for a token and not one for each element.
        rows, heads, slots, _ = states.shape
        starts = torch.arange(rows * heads, device=states.device).reshape(rows, heads, 1) * slots
        places = (starts + self.order[:, None]).flatten()
        return states.flatten(0, 2).index_select(0, places).reshape(states.shape)


class Step(nn.Module):
    """The model's own forward on some new tokens. The mask comes in two parts, so that no axis is a sum of others."""

    def __init__(self, model: PreTrainedModel, encoder_width: int | None = None) -> None:
        super().__init__()
        self.model = model
        self.keyword = cache_keyword(model)
        self.encoder_width = encoder_width

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        past_mask: Tensor,
        past: Layers,
        position_ids: Tensor | None = None,
        cross: Layers = (),
        encoder_mask: Tensor | None = None,
        past_length: Tensor | None = None,
        logits_at: Tensor | None = None,
        types: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Any]:
        mask = torch.cat([past_mask, attention_mask], 1)
        order = None
        if past_length is not None:
            order = _free_slots_first(past_length, past_mask.shape[1], mask.shape[1])
            mask = mask.gather(1, order)
        tokens = {"input_ids": input_ids, "attention_mask": mask}
        tokens |= {} if position_ids is None else {"position_ids": position_ids}
        layers = [_ReadLayer(layer, order) for layer in past]
        cache = DynamicCache()
        cache.layers = list(layers)
        arguments: dict[str, Any] = {**tokens, **(types or {})}
        for layer in layers if types else ():
            # Such a model reads the types of its tokens only beside a cache that it takes for new.
            layer.is_initialized = False
        if self.encoder_width:
            # With its keys and values given, the decoder reads only the shape of the encoder's result.
            key = cross[0]["key"]
            states = key.new_zeros(key.shape[0], key.shape[-2], self.encoder_width)
            cache = EncoderDecoderCache(cache, holding(cross))
            arguments = {f"decoder_{name}": tensor for name, tensor in tokens.items()}
            arguments |= {"encoder_outputs": encoder_result(states, encoder_mask), "attention_mask": encoder_mask}
        with contextlib.ExitStack() as stack:
            if logits_at is not None:
                # The model's own `logits_to_keep` would be the same places for all rows.
                head = self.model.get_output_embeddings()
                stack.enter_context(head.register_forward_pre_hook(functools.partial(_states_at, logits_at)))
            logits = self.model(**arguments, **{self.keyword: cache}, use_cache=True).logits
        return {"logits": logits, "new": [layer.new for layer in layers]}


def _free_slots_first(taken: Tensor, past_slots: int, slots: int) -> Tensor:
    """For each row, an order of its slots in which the free ones are padding on the left."""
    places = torch.arange(slots, device=taken.device)[None]
    turned = places + taken[:, None]
    return torch.where(places < past_slots, torch.where(turned < past_slots, turned, turned - past_slots), places)


def _states_at(places: Tensor, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    states = arguments[0]
    return states.gather(1, places[:, :, None].expand(-1, -1, states.shape[-1])), *arguments[1:]


class Cross(nn.Module):
    """The keys and values of the encoder's result. The graph keeps of the decoder only the layers that give them."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.keyword = cache_keyword(model)

    def forward(self, encoder_hidden_states: Tensor) -> dict[str, Layers]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        ids = encoder_hidden_states.new_zeros(encoder_hidden_states.shape[0], 1, dtype=torch.int64)
        encoded = encoder_result(encoder_hidden_states)
        self.model(decoder_input_ids=ids, encoder_outputs=encoded, **{self.keyword: cache}, use_cache=True)
        return {"cross": layers_of(cache.cross_attention_cache)}


@dataclass(frozen=True)
class StepTrials:
    """A step's results on one short text, fed in different ways. Verification then tries the way that was chosen."""

    step: Step
    #: The step's inputs that have a column for each token.
    tokens: Mapping[str, Tensor]
    #: Its inputs for an empty cache, and for a cross-attention.
    others: Mapping[str, object]

    @classmethod
    def of(cls, model: PreTrainedModel, prefix: str, example: Mapping[str, Tensor], result: ModelOutput) -> StepTrials:
        """`result` is the model's own for the `example`, with its cache."""
        names = [name for name in ("input_ids", "attention_mask", "position_ids") if prefix + name in example]
        tokens = {name: example[prefix + name] for name in names}
        cache = result[cache_keyword(model)]
        past = map_tensors(layers_of(getattr(cache, "self_attention_cache", cache)), lambda tensor: tensor[:, :, :0])
        others: dict[str, object] = {"past": past, "past_mask": tokens["attention_mask"][:, :0]}
        if not prefix:
            return cls(Step(model), tokens, others)
        others["cross"] = layers_of(cache.cross_attention_cache)
        return cls(Step(model, result.encoder_last_hidden_state.shape[-1]), tokens, others)

    def selects_logits(self) -> bool:
        places = torch.tensor([[4, 2], [5, 3]])
        try:
            selected = self._whole(logits_at=places)
        except (*REFUSALS, AttributeError):
            return False
        return _agree(selected, self._whole()[[[0], [1]], places])

    def takes_chunks(self) -> bool:
        return _agree(self._last_two(0), self._whole()[:, -2:])

    def free_slots(self, most: int) -> FreeSlots:
        """Tried with as many as a cache for `most` tokens can have: a sliding window is no harm if it is wider."""
        free = max(most - self.tokens["input_ids"].shape[1], 1)
        expected = self._last_two(0)
        way: FreeSlots
        for way in ("masked", "moved"):
            with contextlib.suppress(*REFUSALS):
                if all(_agree(self._last_two(count, moved=way == "moved"), expected) for count in {1, free}):
                    return way
        return "none"

    @torch.no_grad()
    def _whole(self, **more: Tensor) -> Tensor:
        return self.step(**self.tokens, **self.others, **more)["logits"]

    @torch.no_grad()
    def _last_two(self, free: int, *, moved: bool = False) -> Tensor:
        """The logits of a second call, whose cache has so many free slots."""
        first = {name: tensor[:, :-2] for name, tensor in self.tokens.items()}
        second: dict[str, object] = {name: tensor[:, -2:] for name, tensor in self.tokens.items()}
        new = self.step(**first, **self.others)["new"]
        mask = first["attention_mask"]
        second["past"] = map_tensors(new, lambda tensor: nn.functional.pad(tensor, (0, 0, 0, free)))
        second["past_mask"] = nn.functional.pad(mask, (0, free))
        if moved:
            second["past_length"] = mask.new_full((len(mask),), mask.shape[1])
        return self.step(**{**self.others, **second})["logits"]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    limit = _ROUNDING * float(expected.abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=limit)
