"""Finding the rule by which an image processor chooses the resized size, from the sizes that it chooses."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from transformers import BaseImageProcessor

from pipeline.export.resizing.rules import Rule, resized
from pipeline.export.size_grids import Integers
from pipeline.recipes.huggingface.export.end_to_end.watching import Size, Unreproducible, resized_size

_SQUARE = (101, 101)
_RANDOM_PHOTOS = 64
#: A larger photo takes long to hand to a processor.
_EDGES = range(16, 2000)
#: Two rules are compared for each length of one edge up to this, beside each of `_OTHER_EDGES`.
_LONGEST_EDGE = 4288
_OTHER_EDGES = (17, 75, 333, 1001)
_PHOTOS_PER_DISPUTE = 4


def rule_of(processor: BaseImageProcessor) -> Rule:
    """The rule that gives a processor's sizes.

    Raises:
        Unreproducible: None does.
    """
    limits = {name: edge for name, edge in dict(getattr(processor, "size", None) or {}).items() if edge}
    photos = [_SQUARE, *_random_photos(), *_around_settings(processor)]
    chosen = {photo: resized_size(processor, photo) for photo in photos}
    multiple = math.gcd(*itertools.chain(*chosen.values()))
    rules = [rule for rule in dict.fromkeys(_rules(limits, chosen[_SQUARE], multiple)) if _gives(rule, chosen)]
    # Some differ only for a narrow band of photos, as those of DETR and YOLOS do.
    for first, second in itertools.combinations(rules, 2):
        chosen |= {photo: resized_size(processor, photo) for photo in _disputed(first, second)}
    for rule in rules:
        if _gives(rule, chosen):
            return rule
    raise Unreproducible(processor, "the size that it resizes to follows from the photo's by a rule of its own")


def _random_photos() -> list[Size]:
    powers = np.random.default_rng(0).uniform(math.log(_EDGES.start), math.log(_EDGES.stop), (_RANDOM_PHOTOS, 2))
    return [(int(height), int(width)) for height, width in np.exp(powers)]


def _around_settings(processor: BaseImageProcessor) -> list[Size]:
    """Photos with an edge at or beside a number of the processor's. Its code may branch there."""
    settings = list(processor.to_dict().values())
    settings += [number for setting in settings if isinstance(setting, dict) for number in setting.values()]
    photos = []
    for number in sorted({setting for setting in settings if type(setting) is int and setting in _EDGES}):
        for edge in (number - 1, number, number + 1):
            photos.append((edge, edge))
            for other in (edge // 3, edge * 4 // 3):
                photos += [(edge, other), (other, edge)]
    return photos


def _rules(limits: Mapping[str, int], of_square: Size, multiple: int) -> Iterator[Rule]:
    """Those that a processor may follow, given its settings and the size that it gives a square."""
    yield Rule("fixed", of_square)
    rules = [Rule("same"), Rule("shortest", (of_square[0],))]
    if "shortest_edge" in limits:
        rules.append(Rule("shortest", (limits["shortest_edge"],)))
    if {"shortest_edge", "longest_edge"} <= limits.keys():
        edges = limits["shortest_edge"], limits["longest_edge"]
        rules += [Rule("bounded", edges), Rule("bounded", edges, keeps_upright=False)]
    if {"max_height", "max_width"} <= limits.keys():
        rules.append(Rule("within", (limits["max_height"], limits["max_width"])))
    for rule, rounds_up in itertools.product(rules, (False, multiple > 1)):
        yield dataclasses.replace(rule, multiple=multiple, rounds_up=rounds_up)
    if {"height", "width"} <= limits.keys():
        yield Rule("closest", (limits["height"], limits["width"]), multiple)


def _gives(rule: Rule, chosen: Mapping[Size, Size]) -> bool:
    return np.array_equal(_sizes_by(rule, list(chosen)), list(chosen.values()))


def _disputed(first: Rule, second: Rule) -> list[Size]:
    """The smallest photos to which two rules give different sizes."""
    wide_or_upright = list(itertools.product(range(_EDGES.start, _LONGEST_EDGE + 1), _OTHER_EDGES))
    photos = wide_or_upright + [(width, height) for height, width in wide_or_upright]
    differs = (_sizes_by(first, photos) != _sizes_by(second, photos)).any(1)
    return sorted(itertools.compress(photos, differs), key=math.prod)[:_PHOTOS_PER_DISPUTE]


def _sizes_by(rule: Rule, photos: Sequence[Size]) -> Integers:
    """With zeros for a photo so thin that nothing is left of it. A processor fails on those."""
    heights, widths = np.array(photos).T
    sizes: Integers = np.stack(resized(rule, heights, widths), 1)
    return sizes * sizes.all(1, keepdims=True)
