"""Finding how a model sees: by its `get_image_features`, its image processor, and a trial of the tower."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pipeline.errors import InputError, listing, summary
from pipeline.export.reference import REFUSALS
from pipeline.recipes.huggingface.export.pictures.samples import PictureSizes
from pipeline.recipes.huggingface.export.pictures.towers import (
    ArrangedTileTower,
    GridTower,
    StackedTileTower,
    TileTower,
)
from pipeline.recipes.huggingface.runtime.pictures.calls import seeing
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout
from pipeline.wiring.calls import invoke

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel
    from transformers.utils import ModelOutput

#: Of the greatest feature. Another order of summation stays below it.
_ROUNDING = 1e-4
#: The tokens of the trial's picture, where it may have any size.
_TRIAL_TOKENS = 35


@dataclass(frozen=True)
class Vision:
    """A model's tower with its projector."""

    module: nn.Module
    #: The children of the base model that only a picture calls, and those that only a text does.
    own_children: list[nn.Module]
    text_children: list[nn.Module]
    layout: PictureLayout
    sizes: PictureSizes


def unsupported(model: PreTrainedModel, cause: str) -> InputError:
    return InputError(
        f"{type(model).__name__} cannot be built with its pictures: {cause}.",
        "Leave out --kv-cache, and name the submodules to build in a config's `components`, with a model.sample.",
    )


def vision_of(model: PreTrainedModel, processor: BaseImageProcessor | None, most: int) -> Vision:
    """The tower of a model whose prompts have up to `most` tokens.

    Raises:
        InputError: It takes neither tiles of one size nor a grid of patches, or its module here gives other features.
    """
    takes = inspect.signature(model.base_model.get_image_features).parameters
    layout = PictureLayout(model.config.image_token_id, 0)
    if "pixel_attention_mask" in takes:
        layout = dataclasses.replace(layout, tiles="stacked")
    elif "image_sizes" in takes and hasattr(model.base_model, "image_newline"):
        layout = dataclasses.replace(layout, tiles="arranged")
    elif "image_grid_thw" not in takes:
        layout = dataclasses.replace(layout, tiles="listed")
    given = _processed(model, processor)
    required = [name for name, parameter in takes.items() if parameter.default is parameter.empty and name != "kwargs"]
    passed = given.keys() & inspect.signature(model.forward).parameters.keys()
    others = sorted({*required, *passed} - set(layout.arguments))
    if others:
        raise unsupported(model, f"its tower also takes {listing(others)}, and so neither tiles nor a grid of patches")
    try:
        if layout.tiles is None:
            return _tried(model, layout, _grid_sizes(model, processor, most))
        return _tried(model, layout, _tile_sizes(model, layout, given))
    except InputError:
        raise
    except (*REFUSALS, AttributeError, TypeError, KeyError) as error:
        taken = "a tile" if layout.tiles else "a grid of patches"
        raise unsupported(model, f"its tower fails on {taken} of its own size, with {summary(error)}") from error


@torch.no_grad()
def _tried(model: PreTrainedModel, layout: PictureLayout, sizes: PictureSizes) -> Vision:
    """With the layout and the sizes completed by what the model gives for one picture."""
    base = model.base_model
    picture = sizes.picture(_TRIAL_TOKENS)
    with _called_children(base) as children:
        expected = _levels(base.get_image_features(**picture, return_dict=True))
    layout = dataclasses.replace(layout, width=expected.shape[-1], levels=len(expected), merge=sizes.merge)
    module: nn.Module
    if layout.tiles is None:
        module = GridTower(children[0])
    elif layout.tiles == "stacked":
        module = StackedTileTower(children, picture["pixel_values"][0])
    else:
        module = ArrangedTileTower(model) if layout.tiles == "arranged" else TileTower(model)
    with seeing(model, layout, functools.partial(invoke, module)):
        actual = _levels(base.get_image_features(**picture))
    if actual.shape != expected.shape or (actual - expected).abs().max() > _ROUNDING * expected.abs().max():
        raise unsupported(model, f"its {type(children[0]).__name__} computes more than a tower of its kind does")
    if layout.tiles:
        sizes = dataclasses.replace(sizes, tokens=expected.shape[1])
    with _called_children(base) as of_text:
        model(input_ids=torch.full((1, 2), int(layout.token == 0)))
    own_children = [child for child in children if child not in of_text]
    return Vision(module, own_children, [child for child in of_text if child not in children], layout, sizes)


def _processed(model: PreTrainedModel, processor: BaseImageProcessor | None) -> Mapping[str, Tensor]:
    """What the processor gives for a wide picture. Its tiles must be whole, and those of a tall one alike."""
    if processor is None:
        return {}
    results = []
    for shape in ((60, 330, 3), (500, 90, 3)):
        results.append(processor(images=[Image.fromarray(np.full(shape, 200, np.uint8))], return_tensors="pt"))
    wide, tall = results
    if "pixel_values" not in wide:
        raise unsupported(model, f"its processor gives {listing(list(wide))}, and no pixel_values")
    is_cut = any(not result.get("pixel_attention_mask", torch.ones(1)).all() for result in results)
    if "image_grid_thw" not in wide and (is_cut or wide["pixel_values"].shape[-2:] != tall["pixel_values"].shape[-2:]):
        raise unsupported(model, "its processor keeps a picture's proportions, and gives no image_grid_thw")
    return dict(wide)


def _tile_sizes(model: PreTrainedModel, layout: PictureLayout, given: Mapping[str, Tensor]) -> PictureSizes:
    if given:
        tile = tuple(given["pixel_values"].shape[-3:])
    else:
        config = model.config.vision_config
        size = config.image_size
        tile = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if layout.tiles != "arranged":
        return PictureSizes((1, 1, *tile) if layout.tiles == "stacked" else (1, *tile), 0)
    # The model takes as many of these as the picture's size calls for. A slender one has few tokens.
    edge = tile[-1]
    grids = model.config.image_grid_pinpoints
    count = 1 + max(math.ceil(height / edge) * math.ceil(width / edge) for height, width in grids)
    return PictureSizes((1, count, *tile), 0, image_size=(edge // 2, 2 * edge))


def _grid_sizes(model: PreTrainedModel, processor: BaseImageProcessor | None, most: int) -> PictureSizes:
    """The largest picture is the processor's, as far as it fits between two tokens of text."""
    config = model.config.vision_config
    merge = config.spatial_merge_size
    values = config.in_channels * config.temporal_patch_size * config.patch_size**2
    pixels = dict(processor.size).get("longest_edge") if processor is not None else None
    largest = most if pixels is None else pixels // (merge * config.patch_size) ** 2
    return PictureSizes((values,), min(largest, most - 2), merge)


@contextlib.contextmanager
def _called_children(module: nn.Module) -> Iterator[list[nn.Module]]:
    """A list that gains each child when it, or any module within it, is first called."""
    called: list[nn.Module] = []

    def note(child: nn.Module, *_: object) -> None:
        if child not in called:
            called.append(child)

    with contextlib.ExitStack() as stack:
        for child in module.children():
            for inner in child.modules():
                stack.enter_context(inner.register_forward_pre_hook(functools.partial(note, child)))
        yield called


def _levels(result: ModelOutput) -> Tensor:
    """`[levels, tokens, width]`, from features that may be divided by picture."""
    levels = []
    for pieces in (result.pooler_output, *(result.get("deepstack_features") or ())):
        levels.append(torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces]))
    return torch.stack(levels)
