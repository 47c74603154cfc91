"""The module that is exported for a decoder that takes pictures."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.recipes.huggingface.export.kv_cache_step import Step
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout


class PictureStep(nn.Module):
    """A `Step` in which features take the place of the embeddings of a picture's tokens.

    `image_features` and `token_type_ids` have a column for each of the first new tokens. So a step of generation, in
    which they have none, sends neither.
    """

    def __init__(self, step: Step, layout: PictureLayout) -> None:
        super().__init__()
        self.step = step
        self.layout = layout

    def forward(
        self,
        input_ids: Tensor,
        image_features: Tensor,
        token_type_ids: Tensor | None = None,
        position_ids_3d: Tensor | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        layout = self.layout
        model = self.step.model
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        is_picture = ((input_ids == layout.token) & (places < image_features.shape[1]))[:, :, None]
        first, *deeper = _for_each_token(image_features, places, 0).split(layout.width, -1)
        if position_ids_3d is not None:
            others["position_ids"] = position_ids_3d.permute(2, 0, 1)
        if token_type_ids is not None and layout.types:
            others["types"] = {layout.types.argument: _for_each_token(token_type_ids, places, layout.types.causal)}
        with contextlib.ExitStack() as stack:
            embeddings = model.get_input_embeddings()
            stack.enter_context(embeddings.register_forward_hook(functools.partial(_replaced, is_picture, first)))
            for index, level in enumerate(deeper):
                layer = model.get_decoder().layers[index]
                stack.enter_context(layer.register_forward_hook(functools.partial(_added, is_picture, level)))
            return self.step(input_ids, **others)


def _for_each_token(columns: Tensor, places: Tensor, filling: int) -> Tensor:
    last = columns.new_full((columns.shape[0], 1, *columns.shape[2:]), filling)
    return torch.cat([columns, last], 1).index_select(1, places.clamp(max=columns.shape[1]))


def _replaced(is_picture: Tensor, features: Tensor, _module: nn.Module, _inputs: object, states: Tensor) -> Tensor:
    return torch.where(is_picture, features.to(states.dtype), states)


def _added(is_picture: Tensor, features: Tensor, _module: nn.Module, _inputs: object, states: Tensor) -> Tensor:
    return torch.where(is_picture, states + features.to(states.dtype), states)
