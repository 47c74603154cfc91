"""From what a model's processor gives to the calls of the vision component. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.recipes.huggingface.runtime.engines import Arrays
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout

_Array = NDArray[np.generic]


def vision_inputs(layout: PictureLayout, given: Arrays) -> list[Arrays]:
    """The inputs of each call: one tile, or one picture's patches token by token with their grid.

    Args:
        layout: The model's.
        given: Its arguments, under transformers' names. With no `pixel_values`, there is no call.

    Raises:
        InputError: They are not as its processor gives them.
    """
    if "pixel_values" not in given:
        return []
    if layout.patches is None:
        return [{"pixel_values": tile[None]} for tile in _tiles(given)]
    read = {"grid": _in_a_grid, "shaped": _shaped, "sized": _sized, "masked": _masked}[layout.patches]
    return list(read(layout, given))


def _tiles(given: Arrays) -> list[_Array]:
    values = given["pixel_values"]
    if values.ndim != 5:
        return list(values)
    tiles = []
    for tile, mask in _of_rows(given):
        if not mask.all():
            raise InputError(
                "pixel_attention_mask hides a part of a tile, and this bundle takes whole tiles only.",
                "Let the model's processor resize the pictures.",
            )
        tiles.append(tile)
    return tiles


def _of_rows(given: Arrays) -> Iterator[tuple[_Array, _Array]]:
    """Each picture or tile with its mask, where each row has its own and blank ones fill it up."""
    values = given["pixel_values"]
    masks = given.get("pixel_attention_mask", np.ones_like(values[:, :, 0], bool))
    for row, row_masks in zip(values, masks, strict=True):
        for picture, mask in zip(row, row_masks, strict=True):
            if picture.any():
                yield picture, mask


def _in_a_grid(layout: PictureLayout, given: Arrays) -> Iterator[Arrays]:
    values = given["pixel_values"]
    grids = given["image_grid_thw"].tolist() if "image_grid_thw" in given else []
    are_stills = all(frames == 1 for frames, _, _ in grids)
    if values.ndim != 2 or not are_stills or sum(rows * columns for _, rows, columns in grids) != len(values):
        raise _unlike_the_processors(layout, f"image_grid_thw is {grids or None} for {len(values)} still patches")
    start = 0
    for _, rows, columns in grids:
        _assert_whole_tokens(layout, rows, columns)
        yield _call(layout, values[start : start + rows * columns], rows, columns)
        start += rows * columns


def _shaped(layout: PictureLayout, given: Arrays) -> Iterator[Arrays]:
    values = given["pixel_values"]
    shapes = given["spatial_shapes"].tolist() if "spatial_shapes" in given else []
    if values.ndim != 3 or len(shapes) != len(values) or "pixel_attention_mask" not in given:
        raise _unlike_the_processors(layout, f"not each of {len(values)} pictures has a shape and a mask")
    for patches, mask, (rows, columns) in zip(values, given["pixel_attention_mask"], shapes, strict=True):
        if mask.sum() != rows * columns or not mask[: rows * columns].all():
            raise _unlike_the_processors(layout, f"pixel_attention_mask does not mark {rows} x {columns} patches")
        yield _from_lines(layout, patches[: rows * columns], rows, columns)


def _sized(layout: PictureLayout, given: Arrays) -> Iterator[Arrays]:
    values = given["pixel_values"]
    sizes = given.get("image_sizes", np.tile(values.shape[-2:], (len(values), 1)))
    if values.ndim != 4 or sizes.shape != (len(values), 2) or (sizes > np.array(values.shape[-2:])).any():
        raise _unlike_the_processors(layout, f"image_sizes is {sizes.tolist()} for pixels of {list(values.shape)}")
    for picture, (height, width) in zip(values, sizes.tolist(), strict=True):
        yield _from_pixels(layout, picture[:, :height, :width])


def _masked(layout: PictureLayout, given: Arrays) -> Iterator[Arrays]:
    if given["pixel_values"].ndim != 5:
        raise _unlike_the_processors(layout, "pixel_values does not have a list of pictures for each row")
    for picture, mask in _of_rows(given):
        height = int(mask[:, 0].sum())
        width = int(mask[0].sum())
        if mask.sum() != height * width or not mask[:height, :width].all():
            raise _unlike_the_processors(layout, "pixel_attention_mask marks no rectangle at the top left")
        yield _from_pixels(layout, picture[:, :height, :width])


def _from_pixels(layout: PictureLayout, picture: _Array) -> Arrays:
    """Pixels beyond the last whole patch are left out, as the tower's convolution leaves them."""
    edge = layout.patch_edge
    assert edge is not None
    channels, height, width = picture.shape
    rows = height // edge
    columns = width // edge
    split = picture[:, : rows * edge, : columns * edge].reshape(channels, rows, edge, columns, edge)
    patches = split.transpose(1, 3, 0, 2, 4).reshape(rows * columns, channels * edge * edge)
    return _from_lines(layout, patches, rows, columns)


def _from_lines(layout: PictureLayout, patches: _Array, rows: int, columns: int) -> Arrays:
    """For patches that go line by line."""
    _assert_whole_tokens(layout, rows, columns)
    merge = layout.merge or 1
    by_token = patches.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2)
    return _call(layout, by_token, rows, columns)


def _call(layout: PictureLayout, by_token: _Array, rows: int, columns: int) -> Arrays:
    values = by_token.reshape(1, -1, (layout.merge or 1) ** 2, by_token.shape[-1])
    return {"pixel_values": values, "image_grid_thw": np.array([[1, rows, columns]], np.int64)}


def _assert_whole_tokens(layout: PictureLayout, rows: int, columns: int) -> None:
    merge = layout.merge or 1
    if min(rows, columns) < 1 or rows % merge or columns % merge:
        raise _unlike_the_processors(layout, f"a picture has {rows} x {columns} patches, and a token {merge} x {merge}")
    if layout.longest_edge and max(rows, columns) > layout.longest_edge:
        raise InputError(
            f"a picture has {rows} x {columns} patches, and this bundle takes {layout.longest_edge} along an edge.",
            "Scale it down, or build with a processor that gives larger pictures.",
        )


def _unlike_the_processors(layout: PictureLayout, cause: str) -> InputError:
    return InputError(f"{cause}.", f"Pass {' and '.join(layout.arguments)} as the model's processor gives them.")
