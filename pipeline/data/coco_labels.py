"""A COCO file's annotations of one image, in the classes and the pixels of a model."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline import log
from pipeline.data import Unfit, coco, columns
from pipeline.errors import InputError
from pipeline.measures.average_precision import Targets
from pipeline.measures.true_labels import UNLABELLED, TrueLabels

_PLACEHOLDER = re.compile(r"LABEL_\d+")
#: An image may have been scaled since it was annotated, and its edges rounded.
_PROPORTIONS_SLACK = 0.03
#: In COCO's compressed run lengths, each letter holds five bits, and a sixth that says whether more follow.
_BITS = 5


def annotations_of(example: object) -> coco.Annotations | None:
    found = example.get(coco.COLUMN) if isinstance(example, Mapping) else None
    return found if isinstance(found, coco.Annotations) else None


def assert_fit(example: object) -> None:
    """Raise `Unfit` if an annotated image is missing, or is another picture than the one that was annotated."""
    annotations = annotations_of(example)
    if annotations and isinstance(example, Mapping) and isinstance(example.get("image"), str):
        raise Unfit("its image is missing from the folder that has the COCO file's other images")
    if annotations and annotations.size:
        width, height = columns.image_of(example).size
        if abs(width * annotations.size[1] / (height * annotations.size[0]) - 1) > _PROPORTIONS_SLACK:
            raise Unfit("its image, turned as its camera noted, has other proportions than its annotations state")


def true_labels(example: object, labels: Sequence[str], size: tuple[int, int], *, is_cropped: bool) -> TrueLabels:
    """What an example's annotations say.

    Args:
        example: One that has annotations.
        labels: The names of the model's classes. Without any, a category's id is its class.
        size: The width and the height to which the image was brought.
        is_cropped: Whether that was done by cutting off its edges, and not by stretching it.
    """
    annotations = annotations_of(example)
    assert annotations is not None
    own_size = annotations.size or columns.image_of(example).size
    window = np.array(own_size, np.float64)
    if is_cropped:
        window = np.array(size) * (window / size).min()
    placed = _Placed(annotations, labels, own_size, (own_size - window) / 2, window)
    return TrueLabels(size, functools.partial(placed.objects, size), placed.mask)


@dataclass(frozen=True)
class _Placed:
    annotations: coco.Annotations
    labels: Sequence[str]
    size: tuple[float, float]
    #: The corner and the size of the part of the image that the model sees.
    corner: NDArray[np.float64]
    window: NDArray[np.float64]

    def objects(self, size: tuple[int, int]) -> Targets:
        classes = _classes(tuple(self.annotations.categories.items()), tuple(self.labels))
        known = [found for found in self.annotations.objects if found.category in classes and found.box]
        corners = (np.array([found.box for found in known]).reshape(-1, 2, 2) - self.corner) * size / self.window
        if self.corner.any():
            corners = corners.clip(0, size)
        is_crowd = np.array([found.is_crowd for found in known], bool)
        is_empty = (corners[:, 1] <= corners[:, 0]).any(1)
        labels = np.array([classes[found.category] for found in known], np.int64)
        return Targets(corners.reshape(-1, 4), labels, is_crowd | is_empty, is_crowd)

    def mask(self, height: int, width: int) -> NDArray[np.int64]:
        """Smaller objects lie on top. What none covers is the background, if the model has a class for that."""
        classes = _classes(tuple(self.annotations.categories.items()), tuple(self.labels))
        own_width, own_height = map(round, self.size)
        mask = np.full((own_height, own_width), _background(self.labels, classes))
        regions = [(_region(found, own_width, own_height), found.category) for found in self.annotations.objects]
        for region, category in sorted(regions, key=lambda pair: -pair[0].sum()):
            mask[region] = classes.get(category, UNLABELLED)
        rows = self.corner[1] + (np.arange(height) + 0.5) * self.window[1] / height
        places = self.corner[0] + (np.arange(width) + 0.5) * self.window[0] / width
        return mask[np.ix_(rows.astype(int).clip(max=own_height - 1), places.astype(int).clip(max=own_width - 1))]


def _has_names(labels: Sequence[str]) -> bool:
    return not all(map(_PLACEHOLDER.fullmatch, labels))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


@functools.lru_cache(maxsize=1)
def _classes(categories: tuple[tuple[str, str], ...], labels: tuple[str, ...]) -> dict[str, int]:
    """By a category's id, the model's class. A label may list synonyms, as in "tv, monitor"."""
    if not _has_names(labels):
        return {category: int(category) for category, _ in categories if category.isdecimal()}
    numbers: dict[str, int] = {}
    for number, label in enumerate(labels):
        numbers.setdefault(_plain(label), number)
    for number, label in enumerate(labels):
        for synonym in re.split(r"[,;]", label):
            numbers.setdefault(_plain(synonym), number)
    classes = {category: numbers[_plain(name)] for category, name in categories if _plain(name) in numbers}
    if not classes:
        raise InputError(
            f"none of the data's {len(categories)} categories has the name of one of the model's classes.",
            "Rename them, list the model's classes by those names under `labels`, or give the images alone.",
        )
    if len(classes) < len(categories):
        log.once(
            "categories with no class",
            f"{len(categories) - len(classes)} of the data's {len(categories)} categories have the name of none of the "
            "model's classes, and are left out of the true labels",
        )
    return classes


def _background(labels: Sequence[str], classes: Mapping[str, int]) -> int:
    if not _has_names(labels):
        return UNLABELLED if 0 in classes.values() else 0
    names = [_plain(label) for label in labels]
    return names.index("background") if "background" in names else UNLABELLED


def _region(annotation: coco.Annotation, width: int, height: int) -> NDArray[np.bool_]:
    segmentation = annotation.segmentation
    if not segmentation or not isinstance(segmentation, dict | list):
        raise InputError(
            "the model gives masks, and an annotation of the data has no segmentation.",
            "Give annotations with polygons or run lengths, or the images alone.",
        )
    try:
        if isinstance(segmentation, dict):
            return np.asarray(_decoded(segmentation["counts"], *segmentation["size"]).resize((width, height)))
        return np.logical_or.reduce([_filled(polygon, width, height) for polygon in segmentation])
    except (LookupError, TypeError, ValueError):
        raise InputError(
            "a segmentation of the data is neither a list of polygons nor run lengths that fill its size.",
            "Export it again in COCO's format, or give the images alone.",
        ) from None


def _filled(polygon: Sequence[float], width: int, height: int) -> NDArray[np.bool_]:
    """The pixels whose centres have an odd number of its edges to their left. Pillow adds all that it touches."""
    starts = np.array(polygon, np.float64).reshape(-1, 2)
    ends = np.roll(starts, 1, 0)
    centres = np.arange(height)[:, None] + 0.5
    rows, edges = np.nonzero((starts[:, 1] < centres) != (ends[:, 1] < centres))
    along = (rows + 0.5 - starts[edges, 1]) / (ends - starts)[edges, 1]
    places = starts[edges, 0] + along * (ends - starts)[edges, 0]
    crossings = np.zeros((height, width + 1), np.int64)
    np.add.at(crossings, (rows, np.ceil(places - 0.5).clip(0, width).astype(int)), 1)
    return np.asarray(crossings[:, :-1].cumsum(1) % 2 == 1)


def _decoded(counts: str | Sequence[int], height: int, width: int) -> Image.Image:
    """The runs go down each column in turn, and start outside the object."""
    lengths = _decompressed(counts) if isinstance(counts, str) else counts
    if sum(lengths) != height * width:
        raise ValueError("the runs do not fill the size")
    is_inside = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    return Image.fromarray(is_inside.reshape(width, height).T)


def _decompressed(text: str) -> list[int]:
    """From the fourth on, each is the signed difference from the last run of its kind."""
    lengths: list[int] = []
    number = 0
    shift = 0
    for letter in text:
        has_more, bits = divmod(ord(letter) - ord("0"), 1 << _BITS)
        number += bits << shift
        shift += _BITS
        if has_more:
            continue
        if bits >> (_BITS - 1):
            number -= 1 << shift
        lengths.append(number + lengths[-2] if len(lengths) > 2 else number)
        number = 0
        shift = 0
    return lengths
