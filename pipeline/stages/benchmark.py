"""`benchmark`: the latency of each component and of the whole model, beside PyTorch's where the model is at hand."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.stages.step import Facts, Step, spans_of

if TYPE_CHECKING:
    from pipeline.config.schema import BenchmarkConfig
    from pipeline.stages.capture import Captured
    from pipeline.stages.verify import Candidate

_COLUMNS = {"engine": "engine", "eager": "PyTorch eager", "compiled": "PyTorch compiled"}


def benchmark_step(
    captured: Captured | None, candidates: Sequence[Candidate], metadata: Mapping[str, Any], settings: BenchmarkConfig
) -> Step:
    """A step to run uncached, and alone. Its facts have the form of `enginesmith bench --json`.

    Each of `components`, and `whole_model`, has `sizes` and up to three figures: `engine`, `eager` and `compiled`.
    A figure has `median_ms` and `p99_ms`, or the `reason` why not. With an `obstacle`, there are none at all.
    """
    if not all(candidate.engine for candidate in candidates):
        obstacle = candidates[0].backend.obstacle() or "there are no engines"
        return Step("benchmark", None, {}, functools.partial(_unmeasured, obstacle))
    return Step(
        "benchmark",
        None,
        {},
        functools.partial(_benchmark, captured, candidates, metadata, settings),
        preloads=[captured.model.preload(candidates[0].gpu)] if captured else [],
        reads=[file for candidate in candidates for file in candidate.files.values()],
        memory=2 * sum(candidate.graph.size for candidate in candidates),
        model_memory=captured.memory if captured else 0,
        gpu=candidates[0].gpu,
        alone=True,
    )


def latency_lines(facts: Facts) -> list[str]:
    if facts["obstacle"]:
        return [f"Latency was not measured: {facts['obstacle']}."]
    whole = "(all, once each)" if facts["whole_model"].get("once_each") else "(whole model)"
    results = {**facts["components"], whole: facts["whole_model"]}
    columns = [key for key in _COLUMNS if any(key in each for each in results.values())]
    rows, notes = [["component", *(_COLUMNS[key] for key in columns), "at"]], []
    for name, result in results.items():
        figures = {key: result.get(key, {}) for key in columns}
        cells = [f"{f['median_ms']:.3f} / {f['p99_ms']:.3f}" if "median_ms" in f else "-" for f in figures.values()]
        rows.append([name, *cells, ", ".join(f"{axis}={size}" for axis, size in result["sizes"].items())])
        notes += [
            f"  No figure for {name}, {_COLUMNS[key]}: {f['reason']}" for key, f in figures.items() if "reason" in f
        ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        f"Latency in ms, median / p99, on {facts['device']}: {facts['iterations']} runs after {facts['warmup']} "
        "to warm up.",
        *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        *notes,
    ]


def _unmeasured(obstacle: str, _: Path) -> dict[str, Any]:
    return {"obstacle": obstacle, "components": {}, "whole_model": None}


def _benchmark(
    captured: Captured | None,
    candidates: Sequence[Candidate],
    metadata: Mapping[str, Any],
    settings: BenchmarkConfig,
    _: Path,
) -> dict[str, Any]:
    from pipeline.runtime.latency import Clock, time_components, usual_feed

    clock = Clock(settings.iterations, settings.warmup, candidates[0].gpu is not None)
    specs = {candidate.graph.spec.name: candidate.graph.spec for candidate in candidates}
    runs = {candidate.graph.spec.name: candidate.load(metadata).run for candidate in candidates}
    samples = {name: span for candidate in candidates for name, span in spans_of(candidate.graph.samples).items()}
    feeds = {name: usual_feed(spec, metadata, samples, clock.on_gpu) for name, spec in specs.items()}
    facts = time_components(specs, runs, feeds, clock)
    if captured is None:
        return facts
    from pipeline.verify.baseline import time_model

    sizes = {axis: captured.ranges[axis].opt for axis in captured.facts["sampled_axes"]}
    beside = time_model(captured.model.load(), metadata, specs, runs, feeds, sizes, clock, compiled=settings.compile)
    components = {name: figures | beside[name] for name, figures in facts["components"].items()}
    return facts | {"components": components, "whole_model": {"sizes": sizes, **beside[None]}}
