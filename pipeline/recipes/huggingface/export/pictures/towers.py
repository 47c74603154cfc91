"""The modules that are exported for a vision tower with its projector. Each gives `features`: `[1, tokens, width]`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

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
        return {"features": features[None]}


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


class GridTower(nn.Module):
    """For a tower that takes a picture of any size as a list of patches, as Qwen-VL's does.

    Its own forward loops over the grid's values in Python. Here each patch's row and column are computed in the graph.
    """

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower
        self.merge = tower.spatial_merge_size
        (self.frequencies,) = [name for name, _ in tower.named_buffers() if name.endswith(".inv_freq")]

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> dict[str, Tensor]:
        """`pixel_values` is `[1, tokens, patches of a token, values]`."""
        tower = self.tower
        # The convolution's kernel is one whole patch, so it is a matrix product, which every precision has.
        kernel = tower.patch_embed.proj
        hidden = functional.linear(pixel_values.flatten(0, 2), kernel.weight.flatten(1), kernel.bias)
        rows, columns = self._places(pixel_values.shape[1], image_grid_thw[0, 2])
        if hasattr(tower, "pos_embed"):
            hidden = hidden + self._learned_positions(rows, columns, image_grid_thw[0]).to(hidden.dtype)
        frequencies = functools.reduce(getattr, self.frequencies.split("."), tower)
        angles = torch.cat([places[:, None].float() * frequencies for places in (rows, columns, rows, columns)], -1)
        rotation = (angles.cos()[:, None], angles.sin()[:, None])
        windows = self._same_window(rows, columns) if hasattr(tower, "fullatt_block_indexes") else None
        deep_blocks = list(getattr(tower, "deepstack_visual_indexes", ()))
        levels = []
        for index, block in enumerate(tower.blocks):
            mask = None if windows is None or index in tower.fullatt_block_indexes else windows
            hidden = hidden + _attended(block.attn, block.norm1(hidden), rotation, mask)
            hidden = hidden + block.mlp(block.norm2(hidden))
            if index in deep_blocks:
                levels.append(tower.deepstack_merger_list[deep_blocks.index(index)](hidden))
        return {"features": torch.cat([tower.merger(hidden), *levels], -1)[None]}

    def _places(self, tokens: int, width: Tensor) -> tuple[Tensor, Tensor]:
        """The row and the column of each patch. Tokens go line by line, and so do the patches within each."""
        token = torch.arange(tokens, device=width.device)[:, None]
        patch = torch.arange(self.merge**2, device=width.device)
        in_a_line = (width // self.merge).clamp(min=1)
        rows = token // in_a_line * self.merge + patch // self.merge
        columns = token % in_a_line * self.merge + patch % self.merge
        return rows.flatten(), columns.flatten()

    def _learned_positions(self, rows: Tensor, columns: Tensor, grid: Tensor) -> Tensor:
        """The square table of positions, stretched from corner to corner of the picture."""
        side = self.tower.num_grid_per_side
        terms = []
        for row, row_share in _neighbours(rows, grid[1], side):
            for column, column_share in _neighbours(columns, grid[2], side):
                terms.append(self.tower.pos_embed(row * side + column).float() * (row_share * column_share)[:, None])
        return sum(terms[1:], terms[0])

    def _same_window(self, rows: Tensor, columns: Tensor) -> Tensor:
        edge = self.tower.window_size // self.merge // self.tower.patch_size * self.merge
        down = rows // edge
        across = columns // edge
        return (down[:, None] == down) & (across[:, None] == across)


def _neighbours(places: Tensor, count: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    """The two of a table's lines that each of `count` places lies between, with the share of each."""
    last = (count - 1).clamp(min=1)
    before = (places * (side - 1) // last).clamp(0, side - 1)
    share = (places * (side - 1) % last).float() / last.float()
    return [(before, 1 - share), ((before + 1).clamp(max=side - 1), share)]


def _attended(attention: Any, hidden: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
    query, key, value = attention.qkv(hidden).unflatten(-1, (3, attention.num_heads, -1)).unbind(1)
    heads = [_rotated(query, *rotation), _rotated(key, *rotation), value]
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in heads)
    result = functional.scaled_dot_product_attention(query, key, value, mask)
    return attention.proj(result[0].transpose(0, 1).flatten(1))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, -1)
    return (heads.float() * cos + torch.cat([-second, first], -1) * sin).to(heads.dtype)
