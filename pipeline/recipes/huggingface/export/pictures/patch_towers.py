"""The modules that are exported for a tower that takes a picture of any size, with its projector.

Such a tower loops over the picture's size in Python. Here each patch's row and column are computed in the graph, and
the layers are the model's own. Each module takes `pixel_values` as `[1, tokens, patches of a token, values]` and
`image_grid_thw`, and gives `features`: `[1, tokens, width]`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.wiring.calls import patched


class GridTower(nn.Module):
    """For a tower that is given a list of patches and their grid, as Qwen-VL's and GLM-4V's are."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower
        self.merge = tower.spatial_merge_size
        (self.frequencies,) = [name for name, _ in tower.named_buffers() if name.endswith(".inv_freq")]

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> dict[str, Tensor]:
        tower = self.tower
        rows, columns = _places(pixel_values, image_grid_thw)
        hidden = self._embedded(pixel_values.flatten(0, 2), rows, columns, image_grid_thw)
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
        hidden = _through(tower, "post_layernorm", hidden)
        if hasattr(tower, "downsample"):
            hidden = _convolved(tower.downsample, _by_token(hidden, self.merge))
        return {"features": torch.cat([tower.merger(hidden), *levels], -1)[None]}

    def _embedded(self, patches: Tensor, rows: Tensor, columns: Tensor, grids: Tensor) -> Tensor:
        tower = self.tower
        hidden = _through(tower, "post_conv_layernorm", _convolved(tower.patch_embed.proj, patches))
        if hasattr(tower, "embeddings"):
            return tower.embeddings(hidden, [hidden.shape[0]], grids, rows, columns)
        if hasattr(tower, "pos_embed"):
            return hidden + self._learned_positions(rows, columns, grids[0]).to(hidden.dtype)
        return hidden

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


class SizedTower(nn.Module):
    """For a tower that is given pixels and their `image_sizes`, as Pixtral's is.

    Args:
        tower, projector: The model's.
        depths: The projector takes the states after so many layers, side by side. -1 stands for all of them.
    """

    def __init__(self, tower: Any, projector: Any, depths: Sequence[int]) -> None:
        super().__init__()
        self.tower = tower
        self.projector = projector
        self.depths = tuple(depths)

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> dict[str, Tensor]:
        tower = self.tower
        states = [tower.ln_pre(_convolved(tower.patch_conv, pixel_values.flatten(1, 2)))]
        rotation = self._rotation(states[0], *_places(pixel_values, image_grid_thw))
        for layer in tower.transformer.layers:
            states.append(layer(states[-1], None, position_embeddings=rotation))
        chosen = torch.cat([states[depth] for depth in self.depths], -1)
        if not hasattr(self.projector, "patch_merger"):
            return {"features": self.projector(chosen)}
        with patched(self.projector.patch_merger, "forward", self._merged):
            return {"features": self.projector(chosen[0], None)[None]}

    def _rotation(self, hidden: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        (rotary,) = [child for child in self.tower.children() if hasattr(child, "inv_freq")]
        if rotary.inv_freq.ndim == 1:
            return rotary(hidden, torch.stack([rows, columns], -1))
        # transformers 5.5 has a table with a line for each place of the largest picture.
        return rotary(hidden, rows * (self.tower.config.image_size // self.tower.patch_size) + columns)

    def _merged(self, hidden: Tensor, _sizes: None) -> Tensor:
        merger = self.projector.patch_merger
        return merger.merging_layer(_by_token(hidden, merger.spatial_merge_size))


class ShapedTower(nn.Module):
    """For a tower that is given rows of patches and their `spatial_shapes`, as SigLIP 2's is in LFM2-VL."""

    def __init__(self, tower: Any, projector: nn.Module) -> None:
        super().__init__()
        self.tower = tower
        self.projector = projector

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> dict[str, Tensor]:
        rows, columns = _places(pixel_values, image_grid_thw)

        def resized(table: Tensor, *_: object, **__: object) -> Tensor:
            down = _shares(rows, image_grid_thw[0, 1], len(table))
            across = _shares(columns, image_grid_thw[0, 2], len(table))
            shares = (down[:, :, None] * across[:, None]).flatten(1)
            return (shares @ table.flatten(0, 1).float()).to(table.dtype)[None]

        method = "resize_positional_embeddings"
        (embeddings,) = [module for module in self.tower.modules() if hasattr(module, method)]
        with patched(embeddings, method, resized):
            result = self.tower(pixel_values.flatten(1, 2), pixel_attention_mask=None, spatial_shapes=None)
        # To the projector, each token's patches are a picture of their own.
        merge = math.isqrt(pixel_values.shape[2])
        features = self.projector(result.last_hidden_state[0].unflatten(0, (-1, merge, merge)))
        return {"features": features.flatten(0, 2)[None]}


class MaskedTower(nn.Module):
    """For a tower that is given pixels and their mask, and whose patches are then resampled, as in Idefics2.

    Args:
        tower, resampler: The model's.
        longest_edge: The most patches along an edge.
    """

    lines: Tensor

    @torch.no_grad()
    def __init__(self, tower: Any, resampler: nn.Module, longest_edge: int) -> None:
        super().__init__()
        self.tower = tower
        self.resampler = resampler
        # The model finds a patch's line in its table of positions by comparing floats that may be equal but for
        # rounding, which an engine would not keep. So its answer is noted for each length of an edge.
        embeddings = tower.embeddings
        kernel = embeddings.patch_embedding.weight
        lines: list[Tensor] = []
        with embeddings.position_embedding.register_forward_pre_hook(lambda _, given: lines.append(given[0][0])):
            for length in range(1, longest_edge + 1):
                strip = torch.zeros_like(kernel[:1]).repeat(1, 1, 1, length)
                embeddings(strip, strip.new_ones((1, 1, length), dtype=torch.bool))
        self.register_buffer("lines", nn.utils.rnn.pad_sequence(lines, batch_first=True))

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> dict[str, Tensor]:
        tower = self.tower
        embeddings = tower.embeddings
        rows, columns = _places(pixel_values, image_grid_thw)
        down = self._lines(rows, image_grid_thw[0, 1])
        across = self._lines(columns, image_grid_thw[0, 2])
        hidden = _convolved(embeddings.patch_embedding, pixel_values.flatten(1, 2))
        hidden = hidden + embeddings.position_embedding(down * embeddings.num_patches_per_side + across)
        hidden = tower.post_layernorm(tower.encoder(inputs_embeds=hidden).last_hidden_state)
        return {"features": self.resampler(hidden, attention_mask=torch.ones_like(rows[None], dtype=torch.bool))}

    def _lines(self, places: Tensor, length: Tensor) -> Tensor:
        lines = self.lines.flatten()
        return lines[((length - 1) * len(self.lines) + places).clamp(0, len(lines) - 1)]


def _places(pixel_values: Tensor, grids: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each patch. Tokens go line by line, and so do the patches within each."""
    merge = math.isqrt(pixel_values.shape[2])
    token = torch.arange(pixel_values.shape[1], device=grids.device)[:, None]
    patch = torch.arange(merge**2, device=grids.device)
    in_a_line = (grids[0, 2] // merge).clamp(min=1)
    rows = token // in_a_line * merge + patch // merge
    columns = token % in_a_line * merge + patch % merge
    return rows.flatten(), columns.flatten()


def _convolved(convolution: Any, values: Tensor) -> Tensor:
    """For the values under one whole kernel. That is a matrix product, which every precision has."""
    return functional.linear(values, convolution.weight.flatten(1), convolution.bias)


def _by_token(hidden: Tensor, merge: int) -> Tensor:
    """A row for each token, in which its patches lie as they do under a convolution's kernel."""
    return hidden.unflatten(0, (-1, merge**2)).transpose(1, 2).flatten(1)


def _through(owner: nn.Module, layer: str, hidden: Tensor) -> Tensor:
    """For a layer that only some models have."""
    return getattr(owner, layer)(hidden) if hasattr(owner, layer) else hidden


def _neighbours(places: Tensor, count: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    """The two of a table's lines that each of `count` places lies between, with the share of each."""
    last = (count - 1).clamp(min=1)
    before = (places * (side - 1) // last).clamp(0, side - 1)
    share = (places * (side - 1) % last).float() / last.float()
    return [(before, 1 - share), ((before + 1).clamp(max=side - 1), share)]


def _shares(places: Tensor, count: Tensor, side: int) -> Tensor:
    """`[places, side]`: how much each takes of a table's lines, which are resized to `count` with antialiasing."""
    scale = side / count.clamp(min=1).float()
    centres = ((places[:, None] + 0.5) * scale).clamp(max=side)
    distances = (torch.arange(side, device=places.device) + 0.5 - centres).abs()
    weights = (1 - distances / scale.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


def _attended(attention: Any, hidden: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
    query, key, value = attention.qkv(hidden).unflatten(-1, (3, attention.num_heads, -1)).unbind(1)
    query = _rotated(_through(attention, "q_norm", query), *rotation)
    key = _rotated(_through(attention, "k_norm", key), *rotation)
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    result = functional.scaled_dot_product_attention(query, key, value, mask)
    return attention.proj(result[0].transpose(0, 1).flatten(1))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, -1)
    return (heads.float() * cos + torch.cat([-second, first], -1) * sin).to(heads.dtype)
