"""`build`, as programs call it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.contract.manifest import LEVELS
from pipeline.errors import InputError
from pipeline.runner import currency
from pipeline.runner.progress import Display
from pipeline.runner.report import Report
from pipeline.runner.request import DEFAULT_STEPS, STAGES, STEPS, Request, choose, choose_one
from pipeline.runner.run import Options, run
from pipeline.stages.model import hand_over
from pipeline.store.cache import Cache

if TYPE_CHECKING:
    from torch import nn

StrPath = str | os.PathLike[str]


def build(
    config: StrPath | Mapping[str, object] | None = None,
    output_dir: StrPath = "out",
    *,
    model: StrPath | nn.Module | None = None,
    sample: object = None,
    axes: Mapping[str, object] | None = None,
    backend: str | None = None,
    precision: str | Mapping[str, str] | None = None,
    batch_size: int | str | Sequence[int] | None = None,
    kv_cache: bool = False,
    end_to_end: bool = False,
    data: StrPath | None = None,
    quantize: str | Mapping[str, str] | None = None,
    min_quality: float | None = None,
    overrides: Mapping[str, object] | None = None,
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
    _display: Display | None = None,
) -> Report:
    """Build a bundle, as `enginesmith build` does. Steps that are in the cache are not done again.

    Args:
        config: A YAML or JSON file, or a mapping with the same keys.
        output_dir: The folder that gets `onnx/`, `engines/`, the reports and the log.
        model: A folder, a hub id or `demo`, which sets `model.path`; or a module, which is left as it is.
        sample: `FILE.py:FUNCTION`, which sets `model.sample`. For a module, also that function itself, one example
            of its inputs, or a list of examples whose differences show the axes.
        axes: The range of each axis, by name, in the forms of the config.
        backend: `auto`, or a backend's name. This and the next two set the config keys of their names.
        precision: `fp32`, `tf32`, `fp16` or `bf16`, or one of those for each component and for `default`.
        batch_size: One size, or the least, the usual and the greatest.
        kv_cache: For a model that generates: keep keys and values between tokens.
        end_to_end: Have the program take a photo and give the answer, with the checkpoint's own steps.
        data: Your own examples: a file, a folder or `FILE.py:FUNCTION`.
        quantize: A format such as `int8`, or one for each component and for `default`. It needs `data`.
        min_quality: The least quality on `data`, where 1 is the fp32 model.
        overrides: Values by dotted config key, as `--set` takes them. They outrank all else.
        steps: Some of `export`, `build`, `verify` and `benchmark`, or `all`: a list, or text with commas.
        force: The stages to run even if they are cached, or `all`, in the same forms.
        require: `graph` or `engine`: fail at once unless verification can reach that level.
        cache_dir: By default `ENGINESMITH_CACHE_DIR`, else the user's cache folder.
        jobs: How many steps run at once. By default, as the cores and the free memory allow.
        executor: `local`, or `ray` for a running cluster.
        dry_run: Only report what would run, and why.
        junit: A file to write JUnit XML to.
        log_file: A file that gets the log too.
        allow_default_hints: Build an old `onnx/` folder that has no metadata.

    Returns:
        The report of a run that succeeded.

    Raises:
        InputError: An argument, the config or the model's files are wrong.
        StageError: A stage could not do its work.
        VerificationError: A result does not match PyTorch, or `require` or the quality budget is out of reach.
        BundleError: A stored `onnx/` folder or bundle is damaged. Each of these has the run's `report`, once it began.
    """
    steps = steps if isinstance(steps, str) else tuple(steps)
    if not dry_run:
        currency.announce(output_dir, steps)
    is_module = not isinstance(model, str | os.PathLike | None)
    if not (is_module or isinstance(sample, str | None)):
        raise InputError(f"sample is a {type(sample).__name__}, but model is no module.", "Write FILE.py:FUNCTION.")
    if not isinstance(data, str | os.PathLike | None):
        raise InputError(f"data is a {type(data).__name__}.", "Save the examples to a file, or write FILE.py:FUNCTION.")
    flags = {
        "model.path": os.fspath(model) if isinstance(model, str | os.PathLike) else None,
        "model.sample": sample if isinstance(sample, str) else None,
        **{f"axes.{name}": axis for name, axis in (axes or {}).items()},
        "backend": backend,
        "precision": precision,
        "batch_size": list(batch_size) if isinstance(batch_size, tuple) else batch_size,
        "kv_cache": kv_cache or None,
        "end_to_end": end_to_end or None,
        "data": data if data is None else os.fspath(data),
        "quantize": quantize,
        "quality.min": min_quality,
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
    junit, log_file = (Path(path).expanduser() if path else None for path in (junit, log_file))
    options = Options(choose("--force", force, STAGES), jobs, dry_run, junit=junit, log_file=log_file, display=_display)
    folder = Path(output_dir).expanduser()
    if not is_module:
        return run(request, folder, options)
    with Cache(cache_dir).session() as scratch:
        keys = hand_over(model, None if isinstance(sample, str) else sample, request.load()[0], scratch)
        request = dataclasses.replace(request, overrides={**request.overrides, **keys}, in_memory=True)
        return run(request, folder, options)
