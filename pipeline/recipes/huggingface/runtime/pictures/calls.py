"""The calls of a transformers model with pictures, restated for its vision component and its decoder."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from pipeline.contract.kv_cache import IMAGE_FEATURES, POSITIONS_3D, TOKEN_TYPES
from pipeline.errors import InputError, listing
from pipeline.recipes.huggingface.runtime import masks
from pipeline.recipes.huggingface.runtime.pictures.layout import TYPE_ARGUMENTS, PictureLayout, assert_tokens_match
from pipeline.recipes.huggingface.runtime.pictures.vision_inputs import vision_inputs
from pipeline.wiring.calls import Call, intercept, patched, redirected

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel


@dataclass
class ImageFeatures(BaseModelOutputWithPooling):
    """As `get_image_features` gives them: one `[tokens, width]` for each tile or picture, at each level."""

    pooler_output: list[Tensor] | None = None
    deepstack_features: list[list[Tensor]] | None = None


@contextlib.contextmanager
def seeing(model: PreTrainedModel, layout: PictureLayout, vision: Call) -> Iterator[None]:
    """Lead `get_image_features` through the vision component. `generate` calls it before its first step."""

    def features(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        signature = inspect.signature(original)
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        arguments |= arguments.pop("kwargs", {})
        arguments.pop("return_dict", None)
        given = {name: value for name, value in arguments.items() if value is not None}
        others = [name for name in given if name not in layout.arguments]
        if others:
            raise InputError(f"this bundle's vision tower takes no {listing(others)}.", "Leave that out.")
        if layout.tiles == "arranged":
            return _arranged(model, vision, functools.partial(original, **given, return_dict=True))
        return _features(layout, vision, given)

    with contextlib.ExitStack() as stack:
        stack.enter_context(redirected(model.base_model, "get_image_features", features))
        if hasattr(model.base_model, "get_video_features"):
            stack.enter_context(redirected(model.base_model, "get_video_features", _refuse_videos))
        yield


def with_pictures(
    model: PreTrainedModel,
    layout: PictureLayout,
    step: Callable[[dict[str, Any], Mapping[str, Tensor]], object],
    arguments: dict[str, Any],
) -> object:
    """One call of the model. `step` gets its other arguments, and the decoder's inputs that its pictures give."""
    rest = dict(arguments)
    ids = rest.get("input_ids")
    if not isinstance(ids, Tensor):
        return step(rest, {})
    pictures = {name: rest.pop(name, None) for name in layout.arguments}
    types = {name: rest.pop(name, None) for name in TYPE_ARGUMENTS}
    encoded = rest.pop("mm_encoder_outputs", None) or {}
    if not isinstance(encoded, Mapping) or encoded.get("video") is not None:
        _refuse_videos()
    features = encoded.get("image")
    if pictures["pixel_values"] is not None:
        features = model.base_model.get_image_features(**pictures)
    cache = next((rest[name] for name in ("cache", "past_key_values") if rest.get(name) is not None), None)
    marks = _marks(layout, types, ids, cache)
    if features is None and marks is None:
        feed = {IMAGE_FEATURES: ids.new_zeros((len(ids), 0, layout.levels * layout.width), dtype=torch.float32)}
    else:
        feed = {IMAGE_FEATURES: _at_their_tokens(layout, features, ids)}
    if layout.types:
        causal = torch.full_like(ids, layout.types.causal)[:, : feed[IMAGE_FEATURES].shape[1]]
        feed[TOKEN_TYPES] = causal if marks is None else marks
    if layout.has_3d_positions:
        positions = rest.get("position_ids")
        if positions is None:
            positions = _own_positions(model, rest | pictures | types, cache)
        elif positions.ndim == 3:
            del rest["position_ids"]
        # `generate` puts the positions in the text before the three, and counts only those where there is no picture.
        positions = positions[-3:] if positions.ndim == 3 else positions
        feed[POSITIONS_3D] = positions.expand(3, *ids.shape).permute(1, 2, 0).contiguous()
    return step(rest, feed)


def called_with(function: Callable[..., Any], offered: Mapping[str, object]) -> Any:
    """Call a method of transformers with those arguments that it names. They differ between models and releases."""
    takes = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in takes})


def joined(pictures: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The arguments for several pictures in one call. Zeros fill up the smaller ones, as in a processor's batch."""
    arguments = {}
    for name in pictures[0] if pictures else ():
        parts = [picture[name] for picture in pictures]
        largest = torch.tensor([part.shape for part in parts]).amax(0).tolist()
        filled = [part.new_zeros((len(part), *largest[1:])) for part in parts]
        for part, zeros in zip(parts, filled, strict=True):
            zeros[tuple(map(slice, part.shape))] = part
        arguments[name] = torch.cat(filled)
    return arguments


def _features(layout: PictureLayout, vision: Call, arguments: Mapping[str, Any]) -> ImageFeatures:
    pixel_values = arguments["pixel_values"]
    given = {name: torch.as_tensor(value) for name, value in arguments.items()} | {"pixel_values": pixel_values.float()}
    pieces = []
    for arrays in vision_inputs(layout, {name: tensor.numpy(force=True) for name, tensor in given.items()}):
        inputs = {name: torch.tensor(array, device=pixel_values.device) for name, array in arrays.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(pixel_values.dtype)
        pieces.append(vision(inputs)["features"][0])
    levels = []
    for start in range(0, layout.levels * layout.width, layout.width):
        levels.append([piece[:, start : start + layout.width] for piece in pieces])
    return ImageFeatures(pooler_output=levels[0], deepstack_features=levels[1:] or None)


def _arranged(model: PreTrainedModel, vision: Call, get_image_features: Callable[[], object]) -> object:
    """The model's own method, in which the component stands for both the tower and the projector.

    Its last feature is the one that ends a line.
    """
    base = model.base_model
    pieces: list[Tensor] = []

    def tower(arguments: dict[str, Any]) -> BaseModelOutputWithPooling:
        pieces.extend(vision({"pixel_values": tile[None]})["features"] for tile in arguments["pixel_values"])
        stack.enter_context(patched(base, "image_newline", pieces[0][0, -1]))
        unread = [pieces[0]] * (model.config.vision_config.num_hidden_layers + 1)
        return BaseModelOutputWithPooling(last_hidden_state=pieces[0], hidden_states=tuple(unread))

    with contextlib.ExitStack() as stack:
        stack.enter_context(intercept(base.vision_tower, tower))
        stack.enter_context(intercept(base.multi_modal_projector, lambda _: torch.cat(pieces)[:, :-1]))
        return get_image_features()


def _at_their_tokens(layout: PictureLayout, features: ImageFeatures | None, ids: Tensor) -> Tensor:
    """`[rows, tokens, width]`, with zeros for the tokens of the text."""
    is_picture = ids == layout.token
    placed = ids.new_zeros((*ids.shape, layout.levels * layout.width), dtype=torch.float32)
    levels: Sequence[Sequence[Tensor]] = []
    if features is not None and features.pooler_output is not None and len(features.pooler_output):
        levels = [features.pooler_output, *(getattr(features, "deepstack_features", None) or ())]
    assert_tokens_match(int(is_picture.sum()), sum(map(len, levels[0])) if levels else 0)
    if levels:
        placed[is_picture] = torch.cat([torch.cat(list(level)) for level in levels], -1).to(placed)
    return placed


def _marks(
    layout: PictureLayout, types: Mapping[str, Tensor | None], ids: Tensor, cache: Cache | None
) -> Tensor | None:
    """The types of the new tokens, if some of them see later ones."""
    if layout.types is None:
        return None
    given = types[layout.types.argument]
    if given is None:
        return None
    marks = masks.as_integers(layout.types.argument, given[:, -ids.shape[1] :])
    if (marks == layout.types.causal).all():
        return None
    if cache is not None and cache.get_seq_length():
        raise InputError(
            f"{layout.types.argument} lets tokens see later ones, which this bundle takes only with an empty cache.",
            "Pass the whole conversation, and no cache.",
        )
    return marks


def _own_positions(model: PreTrainedModel, arguments: Mapping[str, Any], cache: Cache | None) -> Tensor:
    """As the model numbers its tokens when it is given no positions. It notes in itself how far pictures move them."""
    ids = arguments["input_ids"]
    offered = {"attention_mask": None, "video_grid_thw": None, **arguments, "cache": cache, "past_key_values": cache}
    offered["inputs_embeds"] = ids[:, :, None]  # Only its sizes are read.
    positions: Tensor | None = called_with(model.base_model.compute_3d_position_ids, offered)
    if positions is not None:
        return positions[..., -ids.shape[1] :]
    return torch.arange(ids.shape[1], device=ids.device) + (0 if cache is None else cache.get_seq_length())


def _refuse_videos(*_: object, **__: object) -> NoReturn:
    raise InputError("this bundle takes pictures, and no videos.", "Pass some of the frames as pictures.")
