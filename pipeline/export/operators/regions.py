"""torchvision's operators that read an image at computed places. TensorRT-RTX has none of them without a plugin.

Places are computed in fp32, whatever the image's type is. A region is a row of `rois`: its image, x1, y1, x2 and y2.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from pipeline.export.operators.table import rewrite

#: Points that adapt to a region are over half a pixel apart, so four at most touch one pixel. Two more absorb rounding.
_POINTS_NEAR_A_PIXEL = 6
#: No side of an image has more pixels than 2 to this power.
_MOST_DOUBLINGS = 16


@rewrite("torchvision::roi_align")
def roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    """A fixed number of points in each bin is gathered. One that adapts to the region needs a weight for each pixel."""
    top, left, tall, wide = _extents(rois, scale, aligned)
    if sampling_ratio <= 0:
        rows = _bin_weights(top, tall, height, input.shape[2], sampling_ratio)
        columns = _bin_weights(left, wide, width, input.shape[3], sampling_ratio)
        images = input.permute(0, 2, 1, 3).flatten(0, 1).flatten(1)
        strips = _in_all_images(rows, rois, input).to(input.dtype) @ images
        strips = strips.unflatten(-1, (input.shape[1], input.shape[3])).transpose(1, 2)
        return (strips @ columns.transpose(1, 2)[:, None].to(input.dtype)).contiguous()
    numbers = torch.arange(sampling_ratio)
    row_taps = _taps(_points(top, tall, height, numbers, sampling_ratio).flatten(1), input.shape[2])
    column_taps = _taps(_points(left, wide, width, numbers, sampling_ratio).flatten(1), input.shape[3])
    pixels = input.permute(0, 2, 3, 1).flatten(0, 2)
    first_rows = rois[:, :1].long() * input.shape[2]
    corners = []
    for (row, row_weight), (column, column_weight) in itertools.product(row_taps, column_taps):
        places = (first_rows + row)[:, :, None] * input.shape[3] + column[:, None]
        weights = row_weight[:, :, None] * column_weight[:, None]
        corners.append(functional.embedding(places, pixels) * weights[..., None].to(input.dtype))
    points = sum(corners[1:], corners[0]).unflatten(2, (width, sampling_ratio)).unflatten(1, (height, sampling_ratio))
    return points.mean((2, 4)).permute(0, 3, 1, 2).contiguous()


@rewrite("torchvision::ps_roi_align")
def ps_roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """As for `roi_align`."""
    top, left, tall, wide = _extents(rois, scale, aligned=True)
    rows = _bin_weights(top, tall, height, input.shape[2], sampling_ratio)
    columns = _bin_weights(left, wide, width, input.shape[3], sampling_ratio)
    return _with_unused_indices(_position_sensitive(input, rois, rows, columns))


@rewrite("torchvision::ps_roi_pool")
def ps_roi_pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
    """A mean over whole pixels, as a product with their weights. torchvision leaves out the last row and column."""
    left, top, right, bottom = _rounded_corners(rois, scale)
    sides = []
    for start, end, bins, size in ((top, bottom, height, input.shape[2]), (left, right, width, input.shape[3])):
        first, past = _whole_bins(start, end - start, bins, size - 1)
        pixels = torch.arange(size)
        inside = ((pixels >= first[..., None]) & (pixels < past[..., None])).float()
        sides.append(inside / inside.sum(-1, keepdim=True).clamp(min=1))
    return _with_unused_indices(_position_sensitive(input, rois, *sides))


@rewrite("torchvision::roi_pool")
def roi_pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
    """ONNX Runtime's form differs. Any bin is covered by four windows whose sides are powers of two."""
    batch, _, rows, columns = input.shape
    left, top, right, bottom = _rounded_corners(rois, scale)
    first_row, past_row = _whole_bins(top, bottom - top + 1, height, rows)
    first_column, past_column = _whole_bins(left, right - left + 1, width, columns)
    maxima = _window_maxima(_window_maxima(input.permute(0, 2, 3, 1), -3), -2)
    column_levels, row_levels = maxima.shape[:2]
    row_level, row_starts = _covering_windows(first_row, past_row, row_levels, rows)
    column_level, column_starts = _covering_windows(first_column, past_column, column_levels, columns)
    images = (column_level[:, None] * row_levels + row_level[:, :, None]) * batch + rois[:, :1, None].long()
    table = maxima.flatten(0, -2)
    windows = [
        functional.embedding((images * rows + row[:, :, None]) * columns + column[:, None], table)
        for row, column in itertools.product(row_starts, column_starts)
    ]
    highest = windows[0].maximum(windows[1]).maximum(windows[2].maximum(windows[3]))
    has_pixels = (past_row > first_row)[:, :, None] & (past_column > first_column)[:, None]
    return _with_unused_indices(torch.where(has_pixels[..., None], highest, 0).permute(0, 3, 1, 2))


@rewrite("torchvision::deform_conv2d")
def deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    """Each point of the kernel is sampled into a channel of its own, and a 1x1 convolution sums those."""
    batch, channels, height, width = input.shape
    kernel_h, kernel_w = weight.shape[2:]
    out_h, out_w = offset.shape[2:]
    moves = offset.float().reshape(batch * offset_groups, kernel_h, kernel_w, 2, out_h, out_w)
    rows = torch.arange(kernel_h)[:, None] * dilation_h + torch.arange(out_h) * stride_h - pad_h
    columns = torch.arange(kernel_w)[:, None] * dilation_w + torch.arange(out_w) * stride_w - pad_w
    y = moves[:, :, :, 0] + rows[:, None, :, None].float()
    x = moves[:, :, :, 1] + columns[:, None].float()
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1).flatten(1, 3)
    images = input.float().reshape(batch * offset_groups, channels // offset_groups, height, width)
    sampled = torch.grid_sampler(images, grid, 0, 0, False).to(input.dtype)
    if use_mask:
        sampled = sampled * mask.reshape(batch * offset_groups, 1, kernel_h * kernel_w * out_h, out_w)
    sampled = sampled.reshape(batch, channels * kernel_h * kernel_w, out_h, out_w)
    return functional.conv2d(sampled, weight.flatten(1)[..., None, None], bias, groups=groups)


def _extents(rois: Tensor, scale: float, aligned: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The top, the left, the height and the width of each region, in pixels of the image."""
    corners = rois[:, 1:].float() * scale - (0.5 if aligned else 0.0)
    sides = corners[:, 2:] - corners[:, :2]
    if not aligned:
        sides = sides.clamp(min=1)
    return corners[:, 1], corners[:, 0], sides[:, 1], sides[:, 0]


def _points(start: Tensor, length: Tensor, bins: int, numbers: Tensor, count: Tensor | int) -> Tensor:
    """Along one side, where the points of these numbers lie if each bin has `count`: (regions, bins, points)."""
    bin_size = (length / bins)[:, None, None]
    edges = start[:, None, None] + torch.arange(bins).float()[:, None] * bin_size
    return edges + (numbers.float() + 0.5) * bin_size / count


def _taps(points: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The pixel on either side of each point, with its weight. A point over a pixel outside the image has none."""
    last = torch.full((), size - 1)
    is_inside = ((points >= -1) & (points <= last.float() + 1)).float()
    points = points.clamp(min=0).minimum(last.float())
    past = points - points.floor()
    # A point that is NaN must still give an index within the image.
    before = points.floor().long().clamp(min=0).minimum(last)
    return [(before, (1 - past) * is_inside), ((before + 1).minimum(last), past * is_inside)]


def _bin_weights(start: Tensor, length: Tensor, bins: int, size: int, sampling_ratio: int) -> Tensor:
    """Along one side, each pixel's share in the mean of each bin's points: (regions, bins, pixels)."""
    pixels = torch.arange(size)
    bin_size = (length / bins)[:, None, None]
    count = torch.full_like(bin_size, sampling_ratio) if sampling_ratio > 0 else bin_size.ceil()
    divisor = count.clamp(min=1)
    first = torch.zeros_like(bin_size)
    if sampling_ratio <= 0:
        distance = pixels.float() - 1 - _points(start, length, bins, first, divisor)
        first = (distance / (bin_size / divisor).clamp(min=0.5)).floor().minimum(divisor - 1).clamp(min=0)
    numbers = first + torch.arange(sampling_ratio if sampling_ratio > 0 else _POINTS_NEAR_A_PIXEL).view(-1, 1, 1, 1)
    taps = _taps(_points(start, length, bins, numbers, divisor), size)
    before, after = (torch.where(pixel == pixels, weight, 0) for pixel, weight in taps)
    return torch.where(numbers < count, before + after, 0).sum(0) / divisor


def _in_all_images(rows: Tensor, rois: Tensor, input: Tensor) -> Tensor:
    """Weights of rows as weights of the rows of all images, one image after another."""
    is_own = rois[:, :1].long() == torch.arange(input.shape[0])
    return (rows[:, :, None] * is_own[:, None, :, None].float()).flatten(2)


def _position_sensitive(input: Tensor, rois: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The weighted sum of pixels for each bin, each of which reads channels of its own."""
    height = rows.shape[1]
    width = columns.shape[1]
    channels = input.shape[1] // (height * width)
    images = input.unflatten(1, (channels, height, width)).permute(2, 0, 4, 1, 3, 5).flatten(3).flatten(1, 2)
    strips = _in_all_images(rows, rois, input).transpose(0, 1).to(input.dtype) @ images
    strips = strips.unflatten(-1, (channels, width, input.shape[3]))
    return (strips * columns[:, None].to(input.dtype)).sum(-1).permute(1, 2, 0, 3)


def _rounded_corners(rois: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Rounded as C does: halves go away from zero."""
    corners = rois[:, 1:].float() * scale
    whole = corners.abs().floor()
    rounded = (whole + (corners.abs() - whole >= 0.5).float()) * corners.sign()
    return tuple(rounded[:, column] for column in range(4))


def _whole_bins(start: Tensor, length: Tensor, bins: int, limit: int) -> tuple[Tensor, Tensor]:
    """Along one side, each bin's first pixel and the one past its last, between 0 and `limit`: (regions, bins)."""
    edges = torch.arange(bins + 1).float() * (length.clamp(min=1) / bins)[:, None]
    first, past = (
        (rounded + start[:, None]).long().clamp(min=0).minimum(torch.full((), limit))
        for rounded in (edges[:, :-1].floor(), edges[:, 1:].ceil())
    )
    return first, past


def _window_maxima(values: Tensor, dim: int) -> Tensor:
    """The largest of the 1, 2, 4, ... elements from each place on, stacked in a new first dimension."""
    size = values.shape[dim]
    levels = [values]
    while not statically_known_true(size < 1 << len(levels)) and len(levels) <= _MOST_DOUBLINGS:
        ahead = (torch.arange(size) + (1 << len(levels) - 1)).minimum(torch.full((), size - 1))
        levels.append(levels[-1].maximum(levels[-1].index_select(dim, ahead)))
    return torch.stack(levels)


def _covering_windows(first: Tensor, past: Tensor, levels: int, size: int) -> tuple[Tensor, list[Tensor]]:
    """The level of the widest window that fits in each bin, and the starts of the two such that cover it."""
    doublings = torch.arange(levels)
    widths = torch.exp2(doublings.float()).round().long()
    fits = (past - first)[..., None] >= widths
    level = torch.where(fits, doublings, 0).amax(-1)
    starts = (first, past - torch.where(fits, widths, 1).amax(-1))
    return level, [start.clamp(min=0).minimum(torch.full((), size - 1)) for start in starts]


def _with_unused_indices(result: Tensor) -> tuple[Tensor, Tensor]:
    """The second result of these operators serves the backward pass alone."""
    return result.contiguous(), torch.zeros(result.shape, dtype=torch.int32)
