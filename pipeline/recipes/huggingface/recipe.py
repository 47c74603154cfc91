"""The recipe's entry point. Only `load` imports torch."""

from __future__ import annotations

from pipeline.export.subject import Subject
from pipeline.recipes.huggingface.locate import locate
from pipeline.recipes.source import Source

__all__ = ["WIRINGS", "load", "locate"]

WIRINGS = {kind: f"{__package__}.{kind}" for kind in ("causal", "seq2seq", "cached")}


def load(source: Source) -> Subject:
    from pipeline.recipes.huggingface.load import load

    return load(source)
