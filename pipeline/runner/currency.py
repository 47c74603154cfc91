"""Keeping track of which bundles in an output folder a run has brought up to date. `pack` refuses the others."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from pipeline import log
from pipeline.config.matrix import variants
from pipeline.contract.validation import load_export_metadata
from pipeline.errors import InputError, listing
from pipeline.runner.journal import Journal
from pipeline.runner.report import Report
from pipeline.runner.request import DEFAULT_STEPS, STEPS, Request, choose
from pipeline.store import unfinished
from pipeline.store.output import ENGINES, ONNX, Output


def announce(folder: str | os.PathLike[str], steps: str | Iterable[str]) -> None:
    """`begin`, before any argument is checked. Steps that cannot be read count as the default ones."""
    chosen: tuple[str, ...] = ()
    with contextlib.suppress(InputError):
        chosen = choose("--steps", steps, STEPS)
    begin(Output(Path(folder).expanduser()), Request(steps=chosen or DEFAULT_STEPS))


def begin(output: Output, request: Request) -> None:
    """From here on, no bundle in the folder counts as current."""
    steps = _steps_of(request)
    unfinished.enter(output, steps)
    if steps:
        for variant in _variants_in(output):
            unfinished.enter(variant, [unfinished.MATRIX])


def finish(output: Output, request: Request, report: Report) -> None:
    """Record what a run in this folder achieved. A matrix replaces no bundle in its own folder."""
    is_done = report.ok or report.bundle is not None  # A benchmark may fail after the bundle is in place.
    if is_done and not report.variants:
        steps = unfinished.STEPS if "build" in request.steps else _steps_of(request)
        unfinished.clear(output, [*steps, unfinished.MATRIX])
    # A flag may narrow a matrix. The variants that it leaves out are still current if they have the same model.
    models = {_model_in(output, name, ONNX) for name, variant in report.variants.items() if variant.ok} - {None}
    for variant in _variants_in(output):
        name = variant.folder.name
        if (
            name not in report.variants
            and _model_in(output, name, ENGINES) in models
            and name in _whole_matrix(request)
        ):
            unfinished.clear(variant, [unfinished.MATRIX])


def warn_of_other_bundles(output: Output, matrix: Collection[str]) -> None:
    """After a matrix was added, changed or removed, the bundles that it no longer makes are still there."""
    others = [variant for variant in _variants_in(output) if variant.folder.name not in matrix]
    if matrix:
        others.insert(0, output)
    left = [str(other.folder / ENGINES) for other in others if (other.folder / ENGINES).is_dir()]
    if left:
        log.record(logging.WARNING, f"this run does not update {listing(left)}, which an earlier run left")


def _whole_matrix(request: Request) -> Collection[str]:
    """The variants of the config, with no flag that narrows them. One that it no longer has is not current."""
    narrowing = ("batch_size", "precision", "backend", "tensorrt")
    overrides = {key: value for key, value in request.overrides.items() if key.partition(".")[0] not in narrowing}
    try:
        config, _ = dataclasses.replace(request, overrides=overrides).load()
    except InputError:
        return ()
    return variants(config)


def _steps_of(request: Request) -> list[str]:
    return [step for step in unfinished.STEPS if step in request.steps]


def _variants_in(output: Output) -> list[Output]:
    children = []
    with contextlib.suppress(OSError):  # It may not exist yet.
        children = [Output(child) for child in sorted(output.folder.iterdir())]
    return [child for child in children if getattr(Journal(child.private).request, "variant", None)]


def _model_in(output: Output, variant: str, folder: str) -> tuple[object, object] | None:
    document = load_export_metadata(output.folder / variant / folder)
    return (document.get("model_digest"), document.get("definition_digest")) if document else None
