"""A file of annotations in COCO's format, as rows with an image each. This does not import torch."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pipeline.contract.documents import read_limited
from pipeline.data import tables
from pipeline.data.cells import Row
from pipeline.errors import InputError

#: The column that holds a row's `Annotations`.
COLUMN = "annotations"
_START = re.compile(r'\s*\{.*?"(images|annotations|categories)"\s*:\s*\[', re.DOTALL)
_START_BYTES = 1 << 16
_REPAIR = "Export it again in COCO's format, or give the folder of images without it."


@dataclass(frozen=True)
class Annotation:
    category: str
    #: As x1, y1, x2, y2.
    box: tuple[float, float, float, float] | None
    is_crowd: bool
    #: Polygons or run lengths, as the file has them.
    segmentation: object


@dataclass(frozen=True)
class Annotations:
    """Those of one image."""

    objects: Sequence[Annotation]
    #: By id, the name of each of the file's categories.
    categories: Mapping[str, str]
    #: The width and the height that the coordinates count in, if the file states them.
    size: tuple[float, float] | None


def is_coco(path: Path) -> bool:
    """Whether it holds one object with images and annotations. `InputError` if it starts like one and is damaged."""
    return path.suffix.lower() == ".json" and _document(path) is not None


def files_in(folder: Path) -> list[Path]:
    """Those that annotate the images of a folder."""
    candidates = [*sorted(folder.glob("*.json")), *sorted(folder.glob("annotations/*.json"))]
    return [path for path in candidates if not path.name.startswith(".") and path.is_file() and is_coco(path)]


def rows_of(path: Path) -> list[Row]:
    """A row for each image, in the order of their names. An image that is missing has its name in place of a path.

    Raises:
        InputError: The file is damaged, or none of its images is found.
    """
    document = _document(path) or {}
    categories = {}
    for place, record in _records(path, document, "categories"):
        categories[_id(place, record, "id")] = str(record.get("name", ""))
    images: dict[str, Mapping[str, object]] = {}
    for place, record in _records(path, document, "images"):
        if not isinstance(record.get("file_name"), str):
            raise InputError(f"{place} has no file_name.", _REPAIR)
        if images.setdefault(_id(place, record, "id"), record) is not record:
            raise InputError(f"{place} has the id of an earlier image.", "Give each image an id of its own.")
    objects: dict[str, list[Annotation]] = {image: [] for image in images}
    for place, record in _records(path, document, "annotations"):
        # People cut a file down by deleting images alone.
        objects.get(_id(place, record, "image_id"), []).append(_annotation(place, record, categories))

    names = {image: str(record["file_name"]).replace("\\", "/") for image, record in images.items()}
    files = _located(path, list(names.values()))
    rows = []
    for image in sorted(images, key=names.__getitem__):
        annotations = Annotations(objects[image], categories, _size(images[image]))
        rows.append({"image": files.get(names[image], names[image]), COLUMN: annotations})
    return rows


def _document(path: Path) -> Mapping[str, object] | None:
    with tables.reading(path):
        start = read_limited(path, _START_BYTES)
        if not _START.match(start.decode(json.detect_encoding(start), "ignore")):
            return None
        try:
            document: dict[str, object] = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return None  # It has an object on each line.
            raise InputError(f"{path}: line {error.lineno} is cut short or is not JSON.", _REPAIR) from None
        except RecursionError:
            return None
    return document if {"images", "annotations"} <= document.keys() else None


def _records(path: Path, document: Mapping[str, object], key: str) -> list[tuple[str, Mapping[str, object]]]:
    """Each with the words by which an error names it."""
    records = document.get(key, [])
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{path}: `{key}` is no list of objects.", _REPAIR)
    return [(f"{path}: item {number} of `{key}`", record) for number, record in enumerate(records, 1)]


def _id(place: str, record: Mapping[str, object], key: str) -> str:
    """The same for 7, 7.0 and "7"."""
    value = record.get(key)
    if not isinstance(value, int | float | str):
        raise InputError(f"{place} has no {key}.", _REPAIR)
    return str(value).removesuffix(".0")


def _annotation(place: str, record: Mapping[str, object], categories: Mapping[str, str]) -> Annotation:
    if "category_id" not in record and ("caption" in record or "segments_info" in record):
        raise InputError(
            f"{place} is a caption or a panoptic mask.", "Give the file of instances, or the images alone."
        )
    category = _id(place, record, "category_id")
    if category not in categories:
        raise InputError(f"{place} has a category_id that `categories` lacks.", _REPAIR)
    box = None
    if record.get("bbox"):
        numbers = _numbers(record["bbox"])
        if len(numbers) != 4 or min(numbers[2:]) < 0:
            raise InputError(f"{place} has a bbox that is not [x, y, width, height].", _REPAIR)
        left, top, width, height = numbers
        box = (left, top, left + width, top + height)
    return Annotation(category, box, record.get("iscrowd") in (1, "1"), record.get("segmentation"))


def _size(image: Mapping[str, object]) -> tuple[float, float] | None:
    numbers = _numbers([image.get("width"), image.get("height")])
    return (numbers[0], numbers[1]) if numbers and min(numbers) > 0 else None


def _numbers(values: object) -> list[float]:
    """Empty unless all are finite numbers."""
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _located(path: Path, names: Sequence[str]) -> dict[str, Path]:
    """By name, the images in whichever of the usual folders has the most. A name may start with another machine's."""
    split = path.stem.rpartition("_")[2]
    here = path.absolute().parent
    folders = [top / below for top in (here, here.parent) for below in ("", "images", split, f"images/{split}", "data")]
    best: dict[str, Path] = {}
    for spelled in (PurePosixPath, lambda name: PurePosixPath(name).name):
        for folder in filter(os.path.isdir, folders):
            files = {name: folder / spelled(name) for name in names}
            found = {name: file for name, file in files.items() if os.path.isfile(file)}  # noqa: PTH113 (never raises)
            if len(found) > len(best) and len(set(found.values())) == len(found):
                best = found
    if not best:
        raise InputError(
            f"none of the {len(names)} images that {path} lists is found.",
            f"Put them beside it, or into a folder images or {split} that lies beside it or one level up.",
        )
    return best
