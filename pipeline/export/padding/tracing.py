"""Tracing code that may select rows, and ask how many there are."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch.export import ExportedProgram

from pipeline import patches
from pipeline.export.padding import suppression
from pipeline.export.padding.questions import with_counted_masks, with_dynamic_len
from pipeline.export.padding.sides import with_both_sides


def export_with_selections(name: str, export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """A trace that holds for any number of selected rows. Code that selects none is traced once.

    Args:
        name: The component's.
        export: Makes a trace.

    Raises:
        StageError: One graph cannot stand for both sides of a branch on that number.
    """
    proven = functools.partial(with_both_sides, name, export)
    with patches.applied(patches.BATCHED_NMS, suppression.as_one_operator):
        return with_counted_masks(functools.partial(with_dynamic_len, proven))
