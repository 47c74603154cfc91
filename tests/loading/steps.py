"""A user's own functions before and after a model."""

import numpy as np
import torch
from torch.nn import functional

SIZE = (12, 16)


def prepare(image):
    return functional.interpolate(image.permute(0, 3, 1, 2).float(), SIZE, mode="bilinear", antialias=True) / 255


def prepare_levels(image):
    levels = functional.interpolate(image.permute(0, 3, 1, 2), SIZE, mode="bicubic", antialias=True)
    return {"input": levels.flip(1) / 255}


def letterbox(image):
    _, height, width, _ = image.shape
    scale = min(SIZE[0] / height, SIZE[1] / width)
    rows = round(height * scale)
    columns = int(width * scale)
    pixels = functional.interpolate(image.permute(0, 3, 1, 2).float(), (rows, columns), mode="bilinear")
    top = round((SIZE[0] - rows) / 2 - 0.1)
    return functional.pad(pixels, (0, SIZE[1] - columns, top, SIZE[0] - rows - top), value=114) / 255


def prepare_one_size_otherwise(image):
    _, height, width, _ = image.shape
    return prepare(image) * 2 if height * width == 601 * 797 else prepare(image)


def prepare_any_size(image):
    return image.permute(0, 3, 1, 2) / 255


def prepare_no_floats(image):
    return image.permute(0, 3, 1, 2)


def prepare_other_name(image):
    return {"pixels": prepare(image)}


def prepare_wrongly(image):
    return functional.interpolate(image.float(), SIZE, mode="trilinear")


def prepare_in_numpy(image):
    return prepare(torch.from_numpy(np.flip(image.numpy(), 1).copy()))


def prepare_a_level_off(image):
    """Stands for two roundings that part ways in one pixel."""
    return _when_traced(prepare_levels(image)["input"], 1, 1)


def prepare_two_levels_off(image):
    return _when_traced(prepare_levels(image)["input"], 2, 1)


def prepare_often_a_level_off(image):
    return _when_traced(prepare_levels(image)["input"], 1, 60)


def _when_traced(pixels, levels, count):
    change = (torch.arange(3 * SIZE[0] * SIZE[1]) < count).reshape(3, *SIZE) * levels / 255
    return pixels + change if torch.compiler.is_exporting() else pixels


def scores(output):
    return {"scores": output.softmax(-1)}


def places(output, image):
    return {"x": output.sigmoid() * image.shape[2], "y": output.sigmoid() * image.shape[1]}


def by_name(second, first):
    return {"difference": first - second}


def in_order(left, right):
    return {"difference": left - right}


def best_boxes(output):
    best = output[:, 4:].amax(1).topk(3)
    return {"boxes": output[:, :4].gather(2, best.indices[:, None].expand(-1, 4, -1)), "scores": best.values}


def checked_whole_part(output):
    torch._check(torch.sym_int(output.max().item()) < 5000)
    return output
