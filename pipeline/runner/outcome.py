"""A run's report, however far it got."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from pipeline import log
from pipeline.config import ModelConfig
from pipeline.contract.manifest import LEVELS
from pipeline.contract.metadata import Metadata
from pipeline.contract.validation import load_export_metadata
from pipeline.errors import EnginesmithError, StageError, from_os_error, summary
from pipeline.runner.bundle_run import BundleRun
from pipeline.runner.report import Report
from pipeline.runner.task import Cancelled
from pipeline.store.output import ENGINES

Outcome = tuple[Report, EnginesmithError | None]


def of_bundle(run: BundleRun, error: Exception | None) -> Outcome:
    """The outcome of one bundle's run, which `error` may have ended."""
    failure = _as_failure(error) if error else None
    if failure:
        log.detail.log(logging.ERROR, "error: %s", failure)
    reports = run.scheduler.reports(failure is not None)
    manifest = run.manifest
    steps = [step for step in reports if not step.part_of]
    if not steps:
        # Until the model has loaded, its components are not known. What kept it from loading is told in their place.
        stage = "export" if "export" in run.request.steps else "verify"
        steps = [dataclasses.replace(step, stage=stage) for step in reports if step.status in ("failed", "skipped")]
    bundle = run.output.folder / ENGINES
    document = load_export_metadata(bundle) if manifest else None
    metadata = Metadata.from_json(document) if document else None
    weights = metadata.weights_source if metadata else None
    report = Report(
        ok=failure is None,
        bundle=str(bundle) if manifest else None,
        backend=run.backend.target.backend if run.backend else None,
        verification=manifest.verification if manifest else None,
        error=str(failure) if failure else None,
        steps=tuple(steps),
        benchmark=run.latencies,
        model=_model_name(run.config.model) or (weights.hub_id if weights else None),
        weights=run.weights,
        manifest=manifest,
        metadata=metadata,
        preparation=tuple(step for step in reports if step.part_of),
        notes=tuple(run.notes),
    )
    return report, failure


def of_failure(error: Exception, report: Report | None = None) -> Outcome:
    """The outcome of a failure outside any bundle's run."""
    failure = _as_failure(error)
    return dataclasses.replace(report or Report(ok=False), ok=False, error=str(failure)), failure


def of_matrix(outcomes: Mapping[str, Outcome]) -> Outcome:
    """The run fails if any variant does, with the exit status of the first."""
    variants = {name: report for name, (report, _) in outcomes.items()}
    failed = {name: failure for name, (_, failure) in outcomes.items() if failure}
    causes: dict[str, list[str]] = {}
    for name, failure in failed.items():
        causes.setdefault(str(failure), []).append(name)
    lines = [f"{len(failed)} of {len(variants)} variants failed."]
    lines += [f"{', '.join(names)}: {cause}" for cause, names in causes.items()]
    levels = [report.verification for report in variants.values()]
    report = Report(
        ok=not failed,
        verification=None if None in levels else min(levels, key=list(LEVELS).index),  # type: ignore[arg-type]
        error="\n".join(lines) if failed else None,
        steps=tuple(step for variant in variants.values() for step in variant.steps),
        variants=variants,
        model=next((variant.model for variant in variants.values() if variant.model), None),
        weights=next((variant.weights for variant in variants.values() if variant.weights), None),
    )
    return report, type(next(iter(failed.values())))("\n".join(lines)) if failed else None


def _model_name(model: ModelConfig | None) -> str | None:
    """Without the folders above it: a report is passed on to others."""
    name = (model.path or model.factory or model.recipe) if model else None
    return Path(os.path.normpath(name)).name if name and Path(name).is_absolute() else name


def _as_failure(error: Exception) -> EnginesmithError:
    if isinstance(error, Cancelled):
        return StageError("the run was interrupted.", "Finished steps are kept; the same command resumes it.")
    if isinstance(error, EnginesmithError):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    return StageError(
        f"enginesmith failed unexpectedly: {summary(error)}",
        "Please report it, with the traceback that --log-level debug shows.",
    )
