"""Outputs whose size depends on values. An engine gives them padded, with a count, and a caller gets the true rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

from pipeline.backends import arrays
from pipeline.backends.arrays import Array, Tensor
from pipeline.contract.tensors import TensorSpec, counts_of
from pipeline.runtime.values import RefusedValues, has_failed

Output = TypeVar("Output", bound=Tensor)


def check_counts(maker: str, specs: Sequence[TensorSpec], outputs: Mapping[str, Tensor]) -> None:
    """Raise `RefusedValues` if an output has more results than its padded tensor holds."""
    for spec in specs:
        if spec.padding is None:
            continue
        count = int(outputs[spec.padding.count][0])
        most = outputs[spec.name].shape[spec.padding.dimension]
        if count > most:
            raise RefusedValues(
                f"{maker} has {count} results for these values, but was built with max_results: {most}.",
                f"Build with `max_results: {count}` or more, or have the model keep only its best {most}.",
            )


def trimmed(maker: str, specs: Sequence[TensorSpec], outputs: Mapping[str, Output]) -> dict[str, Output]:
    """The model's own outputs: each with its true rows, and no counts. Raises as `check_counts` does."""
    counts = counts_of(specs)
    if not counts:
        return dict(outputs)
    check_counts(maker, specs, outputs)
    own = {name: value for name, value in outputs.items() if name not in counts}
    for spec in specs:
        if spec.padding is None:
            continue
        count = int(outputs[spec.padding.count][0])
        whole = own[spec.name]
        # A failed assertion shows in the padding too. With no rows, a comparison would see it nowhere else.
        if count > 0 or (count == 0 and not has_failed(whole)):
            own[spec.name] = cast(Output, whole[_first_rows(spec.padding.dimension, count)])
    return own


def padded(specs: Sequence[TensorSpec], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's own outputs as its engine gives them. A count is the true one, also where the rows do not fit."""
    given = dict(outputs)
    for spec in specs:
        if spec.padding is None:
            continue
        dimension = spec.padding.dimension
        rows: Array = arrays.to_numpy(outputs[spec.name])
        most = int(spec.shape[dimension])
        widths = [(0, most * (index == dimension)) for index in range(rows.ndim)]
        given[spec.name] = np.pad(rows, widths)[_first_rows(dimension, most)]
        given[spec.padding.count] = np.array([rows.shape[dimension]], np.int64)
    return given


def _first_rows(dimension: int, count: int) -> tuple[slice, ...]:
    return (*[slice(None)] * dimension, slice(count))
