"""The ways to run a step of generation on a bundle's engines: with a KV cache, and from the first token on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.contract.kv_cache import CROSS
from pipeline.errors import InputError
from pipeline.recipes.huggingface.runtime.engines import Arrays, Engines
from pipeline.recipes.huggingface.runtime.generating.search import Decoder
from pipeline.recipes.huggingface.runtime.pictures.decoder import PictureDecoder
from pipeline.recipes.huggingface.runtime.pictures.layout import PICTURES
from pipeline.runtime.component import LoadedComponent
from pipeline.runtime.kv_cache import KvCache


def decoder_of(engines: Engines, source: Arrays) -> Decoder:
    """The bundle's decoder. An encoder-decoder's attends to `source`, the inputs of its encoder."""
    if PICTURES in engines.metadata.described_wiring:
        return PictureDecoder(engines, source)
    has_cache = engines.metadata.wiring.kind == "cached"
    cached = _InPlace if engines.metadata.wiring.in_place else _WholeCache
    if "encoder" not in engines:
        return cached(engines, "model", {}) if has_cache else _Uncached(engines, "model", "input_ids", {})
    encoded = engines.run("encoder", source)
    states = {"encoder_hidden_states": next(iter(encoded.values()))}
    # An encoder that shortens its input gives the mask of what is left. No output may have an input's name.
    mask = encoded.get("attention_mask_out", source.get("attention_mask"))
    if has_cache:
        masks = {} if mask is None else {"encoder_mask": mask}
        return cached(engines, "decoder", engines.run("cross", states) | masks)
    masks = {} if mask is None else {"attention_mask": mask}
    return _Uncached(engines, "decoder", "decoder_input_ids", states | masks)


def room_after(engines: Engines, prompt: int) -> tuple[int, str]:
    """How many tokens can follow a prompt of that length, and the axis that limits them."""
    axis = "decoder_seq_len" if "encoder" in engines else "seq_len"
    longest = engines.longest(axis)
    if longest is None:
        raise InputError(f"this bundle has no axis {axis} for a text to grow along.", "Build it without model.sample.")
    return max(longest - prompt + 1, 0), axis  # The last token is not fed back.


class _Uncached:
    def __init__(self, engines: Engines, component: str, ids_name: str, constants: Arrays) -> None:
        self._engines = engines
        self._component = component
        self._ids_name = ids_name
        self._constants = constants
        self._ids = np.empty((0, 0), np.int64)

    def start(self, prompt: Sequence[int]) -> NDArray[np.float32]:
        return self._step(np.array([prompt], np.int64))

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._step(np.column_stack([self._ids[list(parents)], tokens]))

    def _step(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        self._ids = ids
        inputs = {self._ids_name: ids, "attention_mask": np.ones_like(ids), **self._constants}
        return _last_logits(self._engines.run(self._component, inputs))


class _InPlace:
    def __init__(self, engines: Engines, component: str, constants: Arrays) -> None:
        loaded = engines.runs[component]
        assert isinstance(loaded, LoadedComponent) and engines.metadata.wiring.in_place
        self._component = loaded
        self._takes = engines.inputs_of(component)
        self._recomputed_after = engines.metadata.wiring.in_place.recomputed_after
        self._constants = constants

    def start(self, prompt: Sequence[int]) -> NDArray[np.float32]:
        return self._from_the_start(np.array([prompt], np.int64))

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> NDArray[np.float32]:
        ids = np.column_stack([self._ids[list(parents)], tokens])
        if self._cache.length == self._recomputed_after:
            return self._from_the_start(ids)
        self._cache.select_rows(parents)
        return self._step(ids)

    def _from_the_start(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        cross = {name: array.repeat(len(ids), 0) for name, array in self._constants.items() if name.startswith(CROSS)}
        self._cache = KvCache(self._component, np.zeros((len(ids), 0), np.int64), cross)
        return self._step(ids)

    def _step(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """`ids` has the cached tokens too."""
        self._ids = ids
        new = ids[:, self._cache.length :]
        offered: Arrays = {
            "input_ids": new,
            "attention_mask": np.ones_like(new),
            "position_ids": np.tile(np.arange(self._cache.length, ids.shape[1]), (len(ids), 1)),
        }
        if "encoder_mask" in self._constants:
            offered["encoder_mask"] = self._constants["encoder_mask"].repeat(len(ids), 0)
        inputs = {name: array.astype(self._takes[name].dtype) for name, array in offered.items() if name in self._takes}
        return self._cache.extend(inputs, np.array([new.shape[1] - 1], np.int64))[:, 0]


class _WholeCache:
    """For a bundle of schema 2, whose graph gives its whole cache back."""

    def __init__(self, engines: Engines, component: str, constants: Arrays) -> None:
        self._engines = engines
        self._component = component
        self._constants = constants
        self._past: Arrays = {}

    def start(self, prompt: Sequence[int]) -> NDArray[np.float32]:
        past: Arrays = {}
        for name, tensor in self._engines.inputs_of(self._component).items():
            if name.startswith("past."):
                _, heads, _, width = tensor.shape
                past[name] = np.zeros((1, int(heads), 0, int(width)), np.float32)
        return self._step(np.array([prompt], np.int64), past)

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> NDArray[np.float32]:
        past = self._past
        # A cache of one row serves all rows as it is.
        if len(next(iter(past.values()))) > 1:
            past = {name: array[list(parents)] for name, array in past.items()}
        return self._step(np.array(tokens, np.int64)[:, None], past)

    def _step(self, ids: NDArray[np.int64], past: Arrays) -> NDArray[np.float32]:
        length = next(iter(past.values())).shape[2]
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(length, length + ids.shape[1])[None],
            "past_mask": np.ones((1, length), np.int64),
        }
        outputs = self._engines.run(self._component, {**inputs, **past, **self._constants})
        self._past = {name: outputs[name.replace("past.", "present.", 1)] for name in past}
        return _last_logits(outputs)


def _last_logits(outputs: Mapping[str, NDArray[np.generic]]) -> NDArray[np.float32]:
    return outputs["logits"][:, -1].astype(np.float32)
