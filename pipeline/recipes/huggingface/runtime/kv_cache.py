"""The wiring of a transformers model whose graphs take its KV cache as inputs.

On a bundle's engines, the cache object that `generate` holds stands for a `KvCache`. Elsewhere it holds tensors: while
the model is recorded or computed in PyTorch, and for a bundle of schema 2, whose graph gives the whole cache back.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import modeling_outputs
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from pipeline.contract.kv_cache import CROSS, LOGITS_AT, PAST, PAST_LENGTH, PAST_MASK, POSITIONS_3D
from pipeline.contract.metadata import Metadata
from pipeline.errors import InputError
from pipeline.recipes.huggingface.runtime import masks, seq2seq
from pipeline.recipes.huggingface.runtime.held_cache import PlainLayer, held_by, hold
from pipeline.recipes.huggingface.runtime.pictures.calls import seeing, with_pictures
from pipeline.recipes.huggingface.runtime.pictures.layout import PICTURES, VISION, layout_in
from pipeline.runtime.attach import CallWithCache
from pipeline.runtime.component import LoadedComponent
from pipeline.runtime.kv_cache import KvCache
from pipeline.wiring.calls import Call, intercept, redirected
from pipeline.wiring.conventions import is_neutral, is_packed

if TYPE_CHECKING:
    from transformers import Cache, GenerationConfig, PreTrainedModel

#: For each layer, its "key" and its "value", as [batch, heads, tokens, width].
Layers = Sequence[Mapping[str, torch.Tensor]]
#: How a model numbers its tokens when it is given no positions, from the mask of all tokens so far.
POSITIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "places": lambda mask: torch.ones_like(mask).cumsum(-1) - 1,
    "counted": lambda mask: (mask.cumsum(-1) - 1).clamp(min=0),
    "places_from_one": lambda mask: torch.ones_like(mask).cumsum(-1),
}
#: The key of a wiring whose graph takes `logits_at`.
SELECTS_LOGITS = "selects_logits"


def cache_keyword(model: PreTrainedModel) -> str:
    """transformers has renamed it within version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def holding(layers: Layers, cache: Cache | None = None) -> Cache:
    """A cache, new unless one is given, with these tensors in place of its own."""
    cache = DynamicCache() if cache is None else cache
    cache.layers = [PlainLayer(layer["key"], layer["value"]) for layer in layers]
    return cache


def layers_of(cache: Cache) -> Layers:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers if layer.keys is not None]


@contextlib.contextmanager
def route(model: PreTrainedModel, wiring: Mapping[str, Any], calls: Mapping[str, Call]) -> Iterator[None]:
    step = functools.partial(_step, model, cache_keyword(model), wiring, calls)
    is_pair = "encoder" in calls
    decoder = calls["decoder" if is_pair else "model"]
    with contextlib.ExitStack() as stack:
        if isinstance(decoder, CallWithCache) and decoder.component._cache_runner is None:
            stack.enter_context(redirected(model, "generate", _on_one_thread))
        if is_pair:
            stack.enter_context(seq2seq.encoded_first(model, wiring, calls["encoder"], step))
        elif PICTURES in wiring:
            layout = layout_in(wiring)
            stack.enter_context(seeing(model, layout, calls[VISION]))
            stack.enter_context(intercept(model, functools.partial(with_pictures, model, layout, step)))
        else:
            stack.enter_context(intercept(model, step))
        yield


def _on_one_thread(generate: Callable[..., object], *args: object, **kwargs: object) -> object:
    """For an engine on the CPU. After choosing a token, torch's threads would spin on the cores that it needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return generate(*args, **kwargs)
    finally:
        torch.set_num_threads(threads)


def checked(
    model: PreTrainedModel, metadata: Metadata, components: Sequence[str]
) -> contextlib.AbstractContextManager[None]:
    """Refuse a generation that cannot fit, before its first token. Only this private method is told its length."""
    (axis,) = [name for name, sizes in metadata.axes.items() if sizes.after]
    room = metadata.axes[axis].max + 1  # The last token is not fed back.

    def validate(
        original: Callable[..., None], settings: GenerationConfig, prompt: int, *args: object, **kwargs: object
    ) -> None:
        if settings.max_length > room:
            remedy = f"Set max_new_tokens to {room - prompt} or less" if prompt < room else "Shorten the prompt"
            raise InputError(
                f"a prompt of {prompt} tokens and {settings.max_length - prompt} new ones do not fit: the bundle "
                f"has room for {room}.",
                f"{remedy}, or build with a higher axes.{axis}.max.",
            )
        original(settings, prompt, *args, **kwargs)

    return redirected(model, "_validate_generated_length", validate)


def _step(
    model: PreTrainedModel,
    keyword: str,
    wiring: Mapping[str, Any],
    calls: Mapping[str, Call],
    arguments: dict[str, Any],
    of_pictures: Mapping[str, torch.Tensor] | None = None,
) -> object:
    """One call of the model. What is left of its arguments goes on to the component, which refuses what it lacks."""
    is_pair = "encoder" in calls
    prefix = "decoder_" * is_pair
    rest = dict(arguments)
    ids, mask, positions = (rest.pop(prefix + name, None) for name in ("input_ids", "attention_mask", "position_ids"))
    if not isinstance(ids, torch.Tensor) or (mask is not None and mask.ndim != 2):
        raise InputError(
            f"this bundle takes {prefix}input_ids, and a mask of two dimensions or none.", "Call it with those."
        )
    passed = [rest.pop(name, None) for name in ("cache", "past_key_values")]
    given = [cache for cache in passed if cache is not None]
    use_cache = rest.pop("use_cache", None)
    if mask is None:
        keeps_cache = bool(given) or (getattr(model.config, "use_cache", False) if use_cache is None else use_cache)
        if is_packed(positions) and not keeps_cache:
            raise InputError(
                f"{prefix}position_ids packs several texts into a row. With no mask and no cache, PyTorch keeps them "
                "apart, and this bundle would not.",
                "Give each text a row of its own.",
            )
        if not is_pair:
            masks.assert_needs_no_mask(wiring, ids)
    cache = next(iter(given), EncoderDecoderCache(DynamicCache(), DynamicCache()) if is_pair else DynamicCache())
    own = cache.self_attention_cache if is_pair else cache
    cross = cache.cross_attention_cache if is_pair else None
    length = _length_of(own)
    if mask is None:
        mask = ids.new_ones((len(ids), length + ids.shape[1]))
    mask = masks.as_integers(f"{prefix}attention_mask", mask)
    feed = {"input_ids": ids, "attention_mask": mask[:, length:], PAST_MASK: mask[:, :length]}
    if positions is None and wiring.get("positions") in POSITIONS:
        positions = POSITIONS[wiring["positions"]](mask)[:, length:]
    feed |= of_pictures or {}
    if positions is not None and POSITIONS_3D not in feed:
        feed["position_ids"] = positions.expand_as(ids)
    if cross is not None:
        states = rest.pop("encoder_hidden_states")
        if not cross.get_seq_length():
            holding(calls["cross"]({"encoder_hidden_states": states})["cross"], cross)
            cache.is_updated = dict.fromkeys(range(len(wiring["cache"])), True)
        feed |= {"encoder_mask": rest.pop("attention_mask")} if "attention_mask" in rest else {}
    keep = rest.pop("logits_to_keep", None)
    places = torch.arange(ids.shape[1])[keep.cpu() if isinstance(keep, torch.Tensor) else slice(-(keep or 0), None)]
    return_dict = rest.pop("return_dict", None)
    call = calls["decoder" if is_pair else "model"]
    if isinstance(call, CallWithCache) and all(is_neutral(model, name, value) for name, value in rest.items()):
        logits = _on_held_cache(call.component, feed, places, own, cross, len(wiring["cache"])).to(model.dtype)
    else:
        past = _past(own, wiring["cache"], ids, model.dtype)
        logits = _on_tensors(call, wiring, feed | rest, places.to(ids.device), past, own, cross)
    kind = modeling_outputs.Seq2SeqLMOutput if is_pair else modeling_outputs.CausalLMOutputWithPast
    result = kind(logits=logits, **({} if use_cache is False else {keyword: cache}))
    return result.to_tuple() if return_dict is False else result


def _on_held_cache(
    component: LoadedComponent,
    feed: Mapping[str, torch.Tensor],
    places: torch.Tensor,
    own: Cache,
    cross: Cache | None,
    layer_count: int,
) -> torch.Tensor:
    device = feed["input_ids"].device
    inputs = {name: tensor.numpy(force=True) for name, tensor in feed.items()}
    past_mask = inputs.pop(PAST_MASK)
    caches = {PAST: own} if cross is None else {PAST: own, CROSS: cross}
    held = held_by(own, cross)
    if held is not None and held.component is component and np.array_equal(held.mask, past_mask):
        return torch.from_numpy(held.extend(inputs, places.numpy())).to(device)
    contents: dict[str, torch.Tensor] = {}
    for prefix, cache in caches.items():
        for index, layer in enumerate(layers_of(cache) if cache.get_seq_length() else ()):
            contents |= {f"{prefix}{index}.{part}": tensor for part, tensor in layer.items()}
    held = KvCache(component, past_mask, contents)
    logits = held.extend(inputs, places.numpy())
    hold(held, caches, layer_count, device)
    return torch.from_numpy(logits).to(device)


def _on_tensors(
    call: Call,
    wiring: Mapping[str, Any],
    feed: Mapping[str, torch.Tensor],
    places: torch.Tensor,
    past: Layers,
    own: Cache,
    cross: Cache | None,
) -> torch.Tensor:
    ids = feed["input_ids"]
    arguments: dict[str, object] = {**feed, "past": past}
    if cross is not None:
        arguments["cross"] = layers_of(cross)
    if wiring.get("in_place", {}).get("free_slots") == "moved":
        arguments[PAST_LENGTH] = places.new_full((len(ids),), feed[PAST_MASK].shape[1])
    if wiring.get(SELECTS_LOGITS):
        arguments[LOGITS_AT] = places.repeat(len(ids), 1)
    answer = call(arguments)
    if "in_place" in wiring:
        present = []
        for old, new in zip(past, answer["new"], strict=True):
            present.append({part: torch.cat([old[part].to(new[part].dtype), new[part]], -2) for part in new})
        holding(present, own)
    else:
        holding(answer["present"], own)
    return answer["logits"] if LOGITS_AT in arguments else answer["logits"][:, places]


def _length_of(cache: Cache) -> int:
    """It reads no tensor of a layer that stands for a `KvCache`."""
    is_whole = isinstance(cache, DynamicCache)
    for layer in cache.layers if is_whole else ():
        keys = vars(layer).get("keys")
        if keys is not None and keys.numel() and keys.shape[-2] != cache.get_seq_length():
            is_whole = False
        # PyTorch keeps only the last few inputs of a convolution, in a layer of another kind.
        if not isinstance(layer, DynamicLayer) and cache.get_seq_length():
            is_whole = False
    if not is_whole:
        raise InputError(
            f"this bundle needs a DynamicCache that holds every token, and the {type(cache).__name__} is none.",
            "Leave out cache_implementation, and pass only a cache that the bundle has filled.",
        )
    return cache.get_seq_length()


def _past(cache: Cache, shapes: Sequence[Mapping[str, Sequence[int]]], ids: torch.Tensor, dtype: torch.dtype) -> Layers:
    if cache.get_seq_length():
        return layers_of(cache)
    return [
        {name: ids.new_zeros((len(ids), heads, 0, width), dtype=dtype) for name, (heads, width) in layer.items()}
        for layer in shapes
    ]
