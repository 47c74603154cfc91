"""A model that generates, as components that keep a KV cache. One graph serves the prompt and each next token."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.utils import ModelOutput

from pipeline.config import AxisConfig
from pipeline.contract.components import ComponentSpec
from pipeline.contract.kv_cache import CHUNK, CROSS, NEW, InPlaceCache
from pipeline.contract.profiles import AxisRange, default_range
from pipeline.errors import InputError
from pipeline.export.reference import map_tensors
from pipeline.family.subject import Axis, Part, Subject
from pipeline.recipes.huggingface.export.kv_cache_step import Cross, StepTrials
from pipeline.recipes.huggingface.export.modalities import assert_none_left_out
from pipeline.recipes.huggingface.export.rotary import longest_with_one_table
from pipeline.recipes.huggingface.export.short_convolutions import cache_short_convolutions
from pipeline.recipes.huggingface.runtime.kv_cache import POSITIONS, SELECTS_LOGITS, Layers, cache_keyword, layers_of
from pipeline.recipes.huggingface.runtime.pictures.calls import joined
from pipeline.recipes.huggingface.runtime.pictures.layout import TYPE_ARGUMENTS

#: The most tokens by default, for a model whose own limit is higher. Verification runs PyTorch at that length.
_DEFAULT_TOKENS = 2048
#: The axis of the tokens whose logits a call gives.
_LOGITS = "logits_len"


def with_kv_cache(plain: Subject, written: Mapping[str, AxisConfig]) -> Subject:
    """The subject of a decoder or an encoder-decoder, with a cache. `written` holds the config's axes.

    Raises:
        InputError: The model does not generate, keeps a state other than keys and values, or would lose its pictures.
    """
    model: PreTrainedModel = plain.model.eval()
    prefix = "decoder_" if "encoder" in plain.parts else ""
    takes = inspect.signature(model.forward).parameters
    keyword = cache_keyword(model)
    axis = f"{prefix}seq_len"
    if not (model.can_generate() and axis in plain.axes and {keyword, f"{prefix}attention_mask"} <= takes.keys()):
        raise InputError(f"{type(model).__name__} does not generate with a KV cache.", "Leave out --kv-cache.")
    cache_short_convolutions(model)
    limit = min(plain.axes[axis].max or plain.axes[axis].default_max or _DEFAULT_TOKENS, _DEFAULT_TOKENS)
    # Most calls take one token, so that is what an engine is tuned for.
    axes = {**plain.axes, axis: Axis(1, max=plain.axes[axis].max, default_max=limit, after="past_len")}
    has_positions = f"{prefix}position_ids" in takes
    tokens = functools.partial(_tokens, plain.sample, prefix, has_positions)
    example = tokens(2, {name: known.opt for name, known in axes.items()} | {axis: 6})
    assert_none_left_out(model, example, "Leave out --kv-cache.", has_cache=True)
    with torch.no_grad():
        result = model(**example, use_cache=True)
    wiring = {**plain.wiring, "kind": "cached", "cache": _cache_shapes(model, result), "state": [NEW, CROSS]}
    wiring.pop("paths", None)
    if has_positions:
        wiring["positions"] = _default_positions(model, prefix, example)
    most = most_tokens(axes[axis], written.get(axis, AxisConfig()))
    trials = StepTrials.of(model, prefix, example, result)
    layout = _layout(model, trials, most)
    wiring["in_place"] = dataclasses.asdict(layout)
    token_axes: tuple[str, ...] = (axis,)
    if not prefix and "logits_to_keep" in takes and trials.selects_logits():
        wiring[SELECTS_LOGITS] = True
        axes[_LOGITS] = Axis(1, default_max=most)
        token_axes += (_LOGITS,)

    def sample(batch_size: int, past_len: int = 0, logits_len: int | None = None, **sizes: int) -> dict[str, object]:
        length = past_len + sizes[axis]
        # A padded row does not reach the last positions, so a lone row has no padding at the greatest length.
        made = tokens(batch_size, sizes | {axis: length}, is_padded=batch_size > 1 or length < most)
        inputs = map_tensors(made, lambda tensor: tensor.to(model.device))
        with torch.no_grad():
            first = {**inputs, "past": [], "ends": [past_len], "kept": logits_len and 1}
            past = _in_calls(model, prefix, first)[1] if past_len else []
        return {**inputs, "past": past, "ends": [length], "kept": logits_len}

    def encode(examples: Sequence[object], ranges: Mapping[str, AxisRange]) -> dict[str, object]:
        assert plain.encode is not None
        made = dict(plain.encode(examples, ranges))
        ids = made[f"{prefix}input_ids"]
        mask = made.get(f"{prefix}attention_mask", torch.ones_like(ids))
        made |= {f"{prefix}attention_mask": mask, f"{prefix}position_ids": POSITIONS["counted"](mask)}
        return {name: made[name] for name in example} | {"past": [], "ends": [ids.shape[1]], "kept": None}

    def with_token_axes(spec: ComponentSpec) -> ComponentSpec:
        return dataclasses.replace(spec, token_axes=token_axes)

    parts = {"model": Part(trials.step, interface=with_token_axes)}
    if prefix:
        encoder = plain.parts["encoder"]
        parts = {
            "encoder": encoder,
            "cross": Part(Cross(model), unused=[encoder.module]),
            "decoder": Part(trials.step, unused=[encoder.module], interface=with_token_axes),
        }
    run = functools.partial(_run, model, prefix)
    return dataclasses.replace(
        plain, sample=sample, encode=encode, axes=axes, parts=parts, wiring=wiring, run=run, stepwise=_stepwise
    )


def most_tokens(axis: Axis, given: AxisConfig) -> int:
    """The greatest size that the axis of the new tokens will have, with what the config gives for it."""
    return given.max or min(max(axis.default_max or 0, default_range(given.opt or 1).max), axis.max or 2**31)


def _layout(model: PreTrainedModel, trials: StepTrials, most: int) -> InPlaceCache:
    longest = longest_with_one_table(model)
    if longest is None or longest >= most:
        return InPlaceCache(trials.free_slots(most), CHUNK if trials.takes_chunks() else None)
    # The greatest position of a call then chooses the rotary frequencies of all its tokens, in all its rows.
    has_own_inputs = type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
    recomputed_after = getattr(model.config, "original_max_position_embeddings", None) if has_own_inputs else None
    return InPlaceCache(trials.free_slots(most), recomputed_after=recomputed_after, ties_rows=True)


def _tokens(
    sample: Callable[..., Mapping[str, torch.Tensor]],
    prefix: str,
    has_positions: bool,
    batch: int,
    sizes: Mapping[str, int],
    *,
    is_padded: bool = True,
) -> dict[str, torch.Tensor]:
    """The model's inputs. Any padding is on the left of the last row."""
    inputs = dict(sample(batch, **sizes))
    if not prefix:
        inputs = {"input_ids": inputs["input_ids"]}
    mask = torch.ones_like(inputs[f"{prefix}input_ids"])
    if is_padded:
        mask[-1, : mask.shape[1] // 4] = 0
    positions = {f"{prefix}position_ids": POSITIONS["counted"](mask)} if has_positions else {}
    return inputs | {f"{prefix}attention_mask": mask} | positions


def _run(model: PreTrainedModel, prefix: str, inputs: Mapping[str, Any]) -> dict[str, object]:
    """The logits, and the keys and values that are new.

    Those of padding are zeros. It attends to nothing, which some models answer with a mean over the call's slots.
    """
    logits, layers = _in_calls(model, prefix, inputs)
    start = inputs["past"][0]["key"].shape[-2] if inputs["past"] else 0
    is_padding = inputs[f"{prefix}attention_mask"][:, None, start : inputs["ends"][-1], None] == 0
    return {
        "logits": logits,
        "new": map_tensors(layers, lambda tensor: tensor[:, :, start:].masked_fill(is_padding, 0)),
    }


def _in_calls(model: PreTrainedModel, prefix: str, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, Layers]:
    """The untouched model with its own cache. It takes the tokens after `past`, in calls that stop at `ends`.

    Each call gives the logits of its last `kept` tokens, or of all. A lone call repeats tokens to reach that number.
    """
    rest = dict(inputs)
    past = rest.pop("past")
    ends = rest.pop("ends")
    kept = rest.pop("kept")
    logits = []
    mask = rest.pop(f"{prefix}attention_mask")
    pictures = rest.pop("pictures", ())
    names = (f"{prefix}input_ids", f"{prefix}position_ids", *(() if prefix else TYPE_ARGUMENTS))
    tokens = {name: rest.pop(name) for name in names if name in rest}
    cache = own = DynamicCache([(layer["key"], layer["value"]) for layer in past])
    if prefix:
        cache = EncoderDecoderCache(own, DynamicCache())
        source = rest.pop(model.main_input_name)
        rest["encoder_outputs"] = model.get_encoder()(source, **rest)
    for start, end in itertools.pairwise([own.get_seq_length(), *ends]):
        new = {name: tensor[..., start:end] for name, tensor in tokens.items()}
        new |= {f"{prefix}attention_mask": mask[:, :end], **_pictures_between(pictures, start, end)}
        is_padding = mask[:, start:end, None] == 0
        if kept:
            count = kept if len(ends) == 1 else min(kept, end - start)
            new["logits_to_keep"] = torch.arange(-count, 0, device=mask.device) % (end - start)
            is_padding = is_padding[:, new["logits_to_keep"]]
        result = model(**rest, **new, **{cache_keyword(model): cache}, use_cache=True)
        logits.append(result.logits.masked_fill(is_padding, 0))
    return torch.cat(logits, 1), layers_of(own)


def _pictures_between(pictures: Sequence[Mapping[str, Any]], start: int, end: int) -> dict[str, torch.Tensor]:
    """The model's arguments for those of a sample's pictures that lie between two columns."""
    return joined([picture["arguments"] for picture in pictures if start <= picture["start"] < end])


def _stepwise(inputs: Mapping[str, Any]) -> dict[str, object]:
    """Single tokens at both ends, and after each of the ever longer strides between. One by one would take minutes."""
    start, (end,) = inputs["past"][0]["key"].shape[-2] if inputs["past"] else 0, inputs["ends"]
    marks = {start + 2**power + more for power in range(end.bit_length()) for more in (0, 1)} | {end - 2, end - 1, end}
    return {**inputs, "ends": sorted(mark for mark in marks if start < mark <= end)}


def _cache_shapes(model: PreTrainedModel, result: ModelOutput) -> list[dict[str, list[int]]]:
    """The heads and the width of each layer's keys and values."""
    cache = result.get(cache_keyword(model))
    own = getattr(cache, "self_attention_cache", cache)
    kinds = {type(layer) for layer in getattr(own, "layers", [own])}
    if (others := kinds - {DynamicLayer, DynamicSlidingWindowLayer}) or not layers_of(own):
        raise InputError(
            f"{type(model).__name__} keeps a {next(iter(others), type(own)).__name__} between tokens, not plain keys "
            "and values.",
            "Leave out --kv-cache.",
        )
    return [{name: [tensor.shape[1], tensor.shape[3]] for name, tensor in layer.items()} for layer in layers_of(own)]


def _default_positions(model: PreTrainedModel, prefix: str, example: Mapping[str, torch.Tensor]) -> str | None:
    """The rule by which it numbers tokens if it is given no positions; `None` if callers must give them."""
    name = f"{prefix}position_ids"
    mask = example[f"{prefix}attention_mask"]

    def keys_and_logits(positions: torch.Tensor | None) -> torch.Tensor:
        with torch.no_grad():
            result = model(**{**example, name: positions}, use_cache=True)
        cache = result[cache_keyword(model)]
        keys = layers_of(getattr(cache, "self_attention_cache", cache))[0]["key"]
        return torch.cat([keys[:, :, -1].flatten(1), result.logits[:, -1]], 1)

    own = keys_and_logits(None)
    return next((rule for rule, of in POSITIONS.items() if torch.equal(keys_and_logits(of(mask)), own)), None)
