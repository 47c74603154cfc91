"""Finding how a model sees: by its `get_image_features`, its image processor, and a trial of the tower."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pipeline.errors import InputError, listing, summary
from pipeline.export.reference import REFUSALS
from pipeline.recipes.huggingface.export.pictures.patch_towers import GridTower, MaskedTower, ShapedTower, SizedTower
from pipeline.recipes.huggingface.export.pictures.samples import PictureSizes, made_up_picture, oblong
from pipeline.recipes.huggingface.export.pictures.tile_towers import ArrangedTileTower, StackedTileTower, TileTower
from pipeline.recipes.huggingface.runtime.pictures.calls import seeing
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout
from pipeline.wiring.calls import invoke

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel
    from transformers.utils import ModelOutput

#: Of the greatest feature. Another order of summation stays below it.
_ROUNDING = 1e-4
#: The most tokens of the trial's picture, where it may have any size.
_TRIAL_TOKENS = 36
#: Under these, configs say how many patches lie along a token's edge.
_MERGE_KEYS = ("spatial_merge_size", "downsample_factor")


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
        InputError: It takes its pictures in no way that a layout describes, or its module here gives other features.
    """
    layout = _layout(model)
    given = _processed(model, layout, processor)
    passed = given.keys() & inspect.signature(model.forward).parameters.keys()
    others = sorted({*_required(model.base_model.get_image_features), *passed} - set(layout.arguments))
    if others:
        raise unsupported(model, f"its tower also takes {listing(others)}")
    try:
        if layout.tiles:
            return _tried(model, layout, _tile_sizes(model, layout, given))
        layout = _with_patch_edges(model, layout, processor)
        return _tried(model, layout, _patch_sizes(model, layout, processor, given, most))
    except InputError:
        raise
    except (*REFUSALS, AttributeError, TypeError, KeyError) as error:
        taken = "a tile of its own size" if layout.tiles else "a list of patches"
        raise unsupported(model, f"its tower fails on {taken}, with {summary(error)}") from error


def _layout(model: PreTrainedModel) -> PictureLayout:
    """As far as the arguments of the model and of its children tell it."""
    base = model.base_model
    takes = inspect.signature(base.get_image_features).parameters
    layout = functools.partial(PictureLayout, model.config.image_token_id, 0)
    if "image_grid_thw" in takes:
        return layout(patches="grid")
    if "spatial_shapes" in takes:
        return layout(patches="shaped")
    if "pixel_attention_mask" in takes:
        has_resampler = any("attention_mask" in _required(child.forward) for child in base.children())
        return layout(patches="masked") if has_resampler else layout(tiles="stacked")
    if any("image_sizes" in inspect.signature(child.forward).parameters for child in base.children()):
        return layout(patches="sized")
    return layout(tiles="arranged" if "image_sizes" in takes and hasattr(base, "image_newline") else "listed")


def _required(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters
    return [name for name, parameter in parameters.items() if parameter.default is parameter.empty and name != "kwargs"]


@torch.no_grad()
def _tried(model: PreTrainedModel, layout: PictureLayout, sizes: PictureSizes) -> Vision:
    """With the layout and the sizes completed by what the model gives for one picture."""
    base = model.base_model
    picture = made_up_picture(layout, sizes, oblong(min(sizes.longest, _TRIAL_TOKENS)))
    with _called_children(base) as children:
        expected = _levels(base.get_image_features(**picture, return_dict=True))
    layout = dataclasses.replace(layout, width=expected.shape[-1], levels=len(expected))
    module = _module(model, layout, children, picture["pixel_values"])
    with seeing(model, layout, functools.partial(invoke, module)):
        actual = _levels(base.get_image_features(**picture))
    if actual.shape != expected.shape or (actual - expected).abs().max() > _ROUNDING * expected.abs().max():
        raise unsupported(model, f"its {type(children[0]).__name__} computes more than a tower of its kind does")
    if layout.tiles or layout.patches == "masked":
        sizes = dataclasses.replace(sizes, tokens=expected.shape[1])
    with _called_children(base) as of_text:
        model(input_ids=torch.full((1, 2), int(layout.token == 0)))
    own_children = [child for child in children if child not in of_text]
    return Vision(module, own_children, [child for child in of_text if child not in children], layout, sizes)


def _module(model: PreTrainedModel, layout: PictureLayout, called: Sequence[nn.Module], pixels: Tensor) -> nn.Module:
    """From the children that the model called for a picture with these `pixel_values`, in their order."""
    tower = called[0]
    projector = called[-1]
    match layout.tiles or layout.patches:
        case "listed":
            return TileTower(model)
        case "arranged":
            return ArrangedTileTower(model)
        case "stacked":
            return StackedTileTower(called, pixels[0])
        case "grid":
            return GridTower(tower)
        case "shaped":
            return ShapedTower(tower, projector)
        case "sized":
            depths = getattr(model.config, "vision_feature_layer", -1)
            return SizedTower(tower, projector, [depths] if isinstance(depths, int) else depths)
    assert layout.longest_edge
    return MaskedTower(tower, projector, layout.longest_edge)


def _processed(
    model: PreTrainedModel, layout: PictureLayout, processor: BaseImageProcessor | None
) -> Mapping[str, Tensor]:
    """What the processor gives for a wide picture. Any tiles must be whole, and those of a tall one alike."""
    if processor is None:
        return {}
    results = []
    for shape in ((60, 330, 3), (500, 90, 3)):
        results.append(processor(images=[Image.fromarray(np.full(shape, 200, np.uint8))], return_tensors="pt"))
    wide, tall = results
    if "pixel_values" not in wide:
        raise unsupported(model, f"its processor gives {listing(list(wide))}, and no pixel_values")
    is_cut = any(not result.get("pixel_attention_mask", torch.ones(1)).all() for result in results)
    if layout.tiles and (is_cut or wide["pixel_values"].shape[-2:] != tall["pixel_values"].shape[-2:]):
        raise unsupported(model, "its processor keeps a picture's proportions, and its tower is not told of them")
    return dict(wide)


def _tile_sizes(model: PreTrainedModel, layout: PictureLayout, given: Mapping[str, Tensor]) -> PictureSizes:
    if given:
        tile = tuple(given["pixel_values"].shape[-3:])
    else:
        config = model.config.vision_config
        size = config.image_size
        tile = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if layout.tiles != "arranged":
        return PictureSizes((1, 1, *tile) if layout.tiles == "stacked" else (1, *tile))
    # The model takes as many of these as the picture's size calls for. A slender one has few tokens.
    edge = tile[-1]
    grids = model.config.image_grid_pinpoints
    count = 1 + max(math.ceil(height / edge) * math.ceil(width / edge) for height, width in grids)
    return PictureSizes((1, count, *tile), image_size=(edge // 2, 2 * edge))


def _with_patch_edges(
    model: PreTrainedModel, layout: PictureLayout, processor: BaseImageProcessor | None
) -> PictureLayout:
    tower = model.config.vision_config
    merges = [getattr(config, key, None) for config in (tower, model.config) for key in _MERGE_KEYS]
    return dataclasses.replace(
        layout,
        merge=next(filter(None, merges), 1),
        patch_edge=tower.patch_size,
        longest_edge=_longest_edge(model, processor) // tower.patch_size if layout.patches == "masked" else None,
    )


def _patch_sizes(
    model: PreTrainedModel,
    layout: PictureLayout,
    processor: BaseImageProcessor | None,
    given: Mapping[str, Tensor],
    most: int,
) -> PictureSizes:
    """The largest picture is the processor's, as far as it fits between two tokens of text."""
    assert layout.merge and layout.patch_edge
    config = model.config.vision_config
    if layout.longest_edge:
        # Its resampler makes as many tokens of any picture.
        return PictureSizes((config.num_channels,), longest=layout.longest_edge**2)
    token_edge = layout.merge * layout.patch_edge
    if layout.patches == "grid":
        shape: tuple[int, ...] = (config.in_channels, config.temporal_patch_size)
        # Under this name, these processors keep their greatest count of pixels.
        pixels = dict(processor.size).get("longest_edge") if processor is not None else None
        longest = most if pixels is None else pixels // token_edge**2
    elif layout.patches == "shaped":
        shape = (config.num_channels,)
        longest = given["pixel_values"].shape[1] // layout.merge**2 if given else most
    else:
        shape = (config.num_channels,)
        longest = math.ceil(_longest_edge(model, processor) / token_edge) ** 2
    return PictureSizes(shape, longest=max(min(longest, most - 2), 1))


def _longest_edge(model: PreTrainedModel, processor: BaseImageProcessor | None) -> int:
    """In pixels."""
    sizes = {} if processor is None else dict(processor.size)
    return max(filter(None, sizes.values()), default=model.config.vision_config.image_size)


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
