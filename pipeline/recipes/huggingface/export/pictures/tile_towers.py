"""The modules that are exported for a tower that takes tiles of one size, with its projector.

Each gives `features`: `[1, tokens, width]`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pipeline.wiring.calls import patched

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TileTower(nn.Module):
    """The model's own `get_image_features`, on one tile."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model.base_model

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        (features,) = self.model.get_image_features(pixel_values=pixel_values, return_dict=True).pooler_output
        # Some models keep the rows and the columns apart.
        return {"features": features.flatten(0, -2)[None]}


class ArrangedTileTower(nn.Module):
    """For a model whose `get_image_features` goes on to lay out a picture's tiles by its size.

    This is that method as far as its projector. One more feature follows, which the model puts after each line.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model.base_model

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        model = self.model
        projected = []

        def take(_module: nn.Module, _inputs: object, features: Tensor) -> Tensor:
            projected.append(features)
            return features[:0]

        # It is told of no picture, and is left with no tile to lay out.
        with (
            model.multi_modal_projector.register_forward_hook(take),
            patched(model, "pack_image_features", lambda *_, **__: ([], None)),
        ):
            model.get_image_features(pixel_values, [], return_dict=True)
        return {"features": torch.cat([*projected, model.image_newline[None, None]], 1)}


class StackedTileTower(nn.Module):
    """For a model whose `get_image_features` first picks the real tiles from padded rows, which no graph can do.

    Args:
        modules: Those that it then calls, in their order.
        tile: Any one. A tile is never cut short, so the rows that it looks up in a table are the same for all.
    """

    def __init__(self, modules: Sequence[nn.Module], tile: Tensor) -> None:
        super().__init__()
        self.chain = nn.ModuleList(modules)
        with contextlib.ExitStack() as stack, torch.no_grad():
            for index, table in enumerate(self._tables()):
                stack.enter_context(table.register_forward_pre_hook(functools.partial(self._note_rows, index)))
            self.chain[0](tile)

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        tower, *projectors = self.chain
        with contextlib.ExitStack() as stack:
            # The model finds them by comparing floats that are equal but for rounding, which an engine would not keep.
            for index, table in enumerate(self._tables()):
                stack.enter_context(table.register_forward_pre_hook(functools.partial(self._noted_rows, index)))
            features = tower(pixel_values).last_hidden_state
        for projector in projectors:
            features = projector(features)
        return {"features": features}

    def _tables(self) -> list[nn.Embedding]:
        return [module for module in self.chain[0].modules() if isinstance(module, nn.Embedding)]

    def _note_rows(self, index: int, _: nn.Module, arguments: tuple[Tensor]) -> None:
        self.register_buffer(f"rows_{index}", arguments[0])

    def _noted_rows(self, index: int, *_: object) -> Tensor:
        return getattr(self, f"rows_{index}")
