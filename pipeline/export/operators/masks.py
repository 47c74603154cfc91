"""The attention masks of transformers."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from pipeline import patches
from pipeline.export.operators.table import substitute


@substitute(patches.MASK_BY_VMAP)
def mask_by_broadcasting(original: object, rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A rule compares and looks up the indices of one element, so it serves for all of them at once."""

    def mask(rows: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        seen = rule(rows[:, None, None, None], heads[:, None, None], queries[:, None], keys)
        return seen.expand(rows.shape[0], heads.shape[0], queries.shape[0], keys.shape[0])

    return mask
