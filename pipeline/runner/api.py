"""`build`, as programs call it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.contract.manifest import LEVELS
from pipeline.errors import InputError
from pipeline.runner.report import Report
from pipeline.runner.request import DEFAULT_STEPS, STAGES, STEPS, Request, choose, choose_one
from pipeline.runner.run import Options, run
from pipeline.runner.scheduler import Observer
from pipeline.store.cache import Cache

StrPath = str | os.PathLike[str]


def build(
    config: StrPath | Mapping[str, Any] | None = None,
    output_dir: StrPath = "out",
    *,
    model: StrPath | None = None,
    backend: str | None = None,
    precision: str | Mapping[str, str] | None = None,
    batch_size: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    steps: str | Iterable[str] = DEFAULT_STEPS,
    force: str | Iterable[str] = (),
    require: str | None = None,
    cache_dir: StrPath | None = None,
    jobs: int | None = None,
    executor: str = "local",
    dry_run: bool = False,
    junit: StrPath | None = None,
    log_file: StrPath | None = None,
    allow_default_hints: bool = False,
    _observer: Observer | None = None,
) -> Report:
    """Build a bundle, as `enginesmith build` does. A failure raises an `EnginesmithError` that has the `report`.

    `config` is a file or a mapping. `overrides` maps its dotted keys to values, as `--set` does.
    """
    flags = {
        "model.path": model and os.fspath(model),
        "backend": backend,
        "precision": precision,
        "batch_size": batch_size,
    }
    request = Request(
        config=config if config is None or isinstance(config, Mapping) else os.fspath(config),
        overrides={key: value for key, value in flags.items() if value is not None} | dict(overrides or {}),
        cwd=str(Path.cwd()),
        steps=choose("--steps", steps, STEPS),
        require=choose_one("--require", require or "none", tuple(LEVELS)),
        cache_dir=str(Cache(cache_dir).folder),
        allow_default_hints=allow_default_hints,
        on_cluster=choose_one("--executor", executor, ("local", "ray")) == "ray",
    )
    if not request.steps:
        raise InputError(f"--steps is empty. Choose from {', '.join(STEPS)}.")
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs is {jobs}, but must be 1 or more.")
    junit, log_file = (Path(each).expanduser() if each else None for each in (junit, log_file))
    options = Options(
        choose("--force", force, STAGES), jobs, dry_run, junit=junit, log_file=log_file, observer=_observer
    )
    return run(request, Path(output_dir).expanduser(), options)
