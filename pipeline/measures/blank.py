"""Answers that show nothing, as a detector's do where it finds nothing. To match them proves little."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.measures.rows import PADDING_VALUES
from pipeline.store.samples import Arrays


def blank_outputs(results: Sequence[Arrays]) -> list[str]:
    """The outputs that have at most one value in all results together.

    None, unless one of them is of floats and holds only padding, or unless there is no other output. The labels of a
    detector with one class are all alike too.
    """
    values = {name: _ends([outputs[name] for outputs in results]) for name in results[0]}
    names = [name for name, ends in values.items() if len(ends) <= 1]
    floats = [name for name in names if results[0][name].dtype.kind == "f"]
    has_only_padding = any(values[name] <= set(PADDING_VALUES) for name in floats)
    return names if has_only_padding or len(names) == len(values) else []


def new_values(outputs: Arrays, blank: Arrays, names: Collection[str]) -> int:
    """How many distinct values some outputs have that they lack in a blank result. 0 if any output is not finite."""
    if not outputs or not all(np.isfinite(value).all() for value in outputs.values()):
        return 0
    return sum(np.setdiff1d(outputs[name], blank[name]).size for name in names)


def _ends(values: Sequence[Array]) -> set[float]:
    return {float(end) for value in values if value.size for end in (value.min(), value.max())}
