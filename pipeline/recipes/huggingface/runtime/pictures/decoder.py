"""Generation after a prompt with pictures, on a bundle's engines and with no torch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.contract.kv_cache import IMAGE_FEATURES, POSITIONS_3D, TOKEN_TYPES
from pipeline.recipes.huggingface.runtime.engines import Arrays, Engines
from pipeline.recipes.huggingface.runtime.pictures.layout import VISION, assert_tokens_match, layout_in
from pipeline.recipes.huggingface.runtime.pictures.vision_inputs import vision_inputs
from pipeline.runtime.component import LoadedComponent
from pipeline.runtime.kv_cache import KvCache


class PictureDecoder:
    """A `Decoder`. `source` has one row of the model's inputs for its prompt, or its pictures' `features`."""

    def __init__(self, engines: Engines, source: Arrays) -> None:
        self._engines = engines
        self._source = source
        self._layout = layout_in(engines.metadata.described_wiring)
        self._takes = engines.inputs_of("model")

    def start(self, prompt: Sequence[int]) -> NDArray[np.float32]:
        layout = self._layout
        component = self._engines.runs["model"]
        assert isinstance(component, LoadedComponent)
        ids = np.array([prompt], np.int64)
        features = self._features(ids)
        types = np.full_like(ids, layout.types.causal) if layout.types else ids
        if layout.types and layout.types.argument in self._source:
            types = self._source[layout.types.argument].astype(np.int64)
        first = int(self._engines.metadata.described_wiring.get("positions") == "places_from_one")
        positions = np.arange(first, first + len(prompt))[None]
        if layout.has_3d_positions:
            positions = self._source["position_ids"].astype(np.int64).transpose(1, 2, 0)
        self._cache = KvCache(component, np.zeros((1, 0), np.int64), {})
        return self._step(ids, positions, features, types)

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> NDArray[np.float32]:
        self._cache.select_rows(parents)
        ids = np.array(tokens, np.int64)[:, None]
        no_features = np.zeros((len(ids), 0, self._layout.levels * self._layout.width), np.float32)
        return self._step(ids, self._last_position.repeat(len(ids), 0) + 1, no_features, ids[:, :0])

    def _features(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        layout = self._layout
        calls = vision_inputs(layout, self._source)
        pieces = [self._engines.run(VISION, inputs)["features"][0] for inputs in calls]
        if "features" in self._source:
            pieces = [self._source["features"]]
        features = np.zeros((*ids.shape, layout.levels * layout.width), np.float32)
        assert_tokens_match(int((ids == layout.token).sum()), sum(map(len, pieces)))
        if pieces:
            features[ids == layout.token] = np.concatenate(pieces)
        return features

    def _step(
        self,
        ids: NDArray[np.int64],
        positions: NDArray[np.int64],
        features: NDArray[np.float32],
        types: NDArray[np.int64],
    ) -> NDArray[np.float32]:
        self._last_position = positions[:1, -1:]
        offered: Arrays = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": positions,
            POSITIONS_3D: positions,
            IMAGE_FEATURES: features,
            TOKEN_TYPES: types,
        }
        inputs = {name: array for name, array in offered.items() if name in self._takes}
        return self._cache.extend(inputs, np.array([ids.shape[1] - 1], np.int64))[:, 0]
