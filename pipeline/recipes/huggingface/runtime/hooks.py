"""The run-time half. Each hook imports its work when it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.contract.metadata import Metadata
from pipeline.family.changes import CarriedFiles, Finding
from pipeline.family.protocol import Answer, ComponentRun, Question, RuntimeHalf

if TYPE_CHECKING:
    from pipeline.wiring import Wiring


def empty_model(folder: Path, metadata: Metadata) -> object:
    from pipeline.recipes.huggingface.runtime.model_files import empty_model

    return empty_model(folder, metadata)


def processor(folder: Path, metadata: Metadata) -> object:
    from pipeline.recipes.huggingface.runtime.model_files import processor

    return processor(folder, metadata)


def answerer(folder: Path, metadata: Metadata, runs: Mapping[str, ComponentRun]) -> Callable[[Question], Answer]:
    from pipeline.recipes.huggingface.runtime.answering.answerer import Answerer
    from pipeline.recipes.huggingface.runtime.pictures.layout import PICTURES

    if PICTURES in metadata.described_wiring:
        from pipeline.recipes.huggingface.runtime.answering.pictures import PictureAnswerer

        return PictureAnswerer(folder, metadata, runs)
    return Answerer(folder, metadata, runs)


def compare_meaning(old: CarriedFiles, new: CarriedFiles) -> Iterator[Finding]:
    from pipeline.recipes.huggingface.runtime.changes import compare_meaning

    return compare_meaning(old, new)


def _causal() -> Wiring:
    from pipeline.recipes.huggingface.runtime import causal
    from pipeline.wiring import Wiring

    return Wiring(causal.route)


def _seq2seq() -> Wiring:
    from pipeline.recipes.huggingface.runtime import seq2seq
    from pipeline.wiring import Wiring

    return Wiring(seq2seq.route)


def _cached() -> Wiring:
    from pipeline.recipes.huggingface.runtime import kv_cache
    from pipeline.wiring import Wiring

    return Wiring(kv_cache.route, checked=kv_cache.checked)


def _towers() -> Wiring:
    from pipeline.recipes.huggingface.runtime import towers
    from pipeline.wiring import Wiring

    return Wiring(towers.route)


RUNTIME = RuntimeHalf(
    wirings={"causal": _causal, "seq2seq": _seq2seq, "cached": _cached, "towers": _towers},
    empty_model=empty_model,
    processor=processor,
    answerer=answerer,
    compare_meaning=compare_meaning,
)
