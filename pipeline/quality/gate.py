"""The budget, on the held-out examples."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config.schema import QualityConfig
from pipeline.contract.quality import TrueLabelsRecord
from pipeline.data.batches import Batch, Data
from pipeline.errors import VerificationError, listing
from pipeline.export import mixed_precision
from pipeline.family.subject import Subject
from pipeline.measures.figures import Figure
from pipeline.quality.evaluation import EvaluatedModel
from pipeline.quality.scoring import Evaluator, Score
from pipeline.runtime.attach import Run
from pipeline.verify.whole import verify_cases

#: Where nothing is meant to change results, so many batches are also held to the usual limits.
_STRICT_BATCHES = 8
#: The most that a manifest lists.
_MOST_FIGURES = 24
_MOST_UNJUDGED = 100


def measure_quality(
    model: EvaluatedModel, runs: Mapping[str, Run], data: Data, settings: QualityConfig, folder: Path
) -> dict[str, Any]:
    """Judge the model with `runs` attached, and return the record for the manifest. `folder` is for scratch files.

    Raises:
        InputError: Too many examples are skipped.
        VerificationError: A figure is below its budget.
    """
    data = model.fitting(data)
    batches = data.held_out
    evaluator = Evaluator(model.subject, settings, folder, model.ranked_outputs(batches))
    _assert_no_overflow(model, batches)
    if not model.metadata.is_transformed:
        cases = [
            ({"held-out batch": number}, model.on_device(batch))
            for number, batch in enumerate(batches[:_STRICT_BATCHES], 1)
        ]
        verify_cases(model.subject, model.metadata, model.specs, runs, cases, model.seed)
    score = evaluator.score(batches, model.outputs(batches), model.outputs(batches, runs))
    figure = score.deciding
    if figure.margin < 0:
        is_quantized = bool(model.metadata.quantize)
        wider = "give more data, or choose a more precise format" if is_quantized else "or choose a higher precision"
        raise VerificationError(
            f"the quality is below the budget of {figure.budget:g}: the {figure.subject} is {figure.value:.4f} on "
            f"{score.examples} held-out examples.",
            f"Lower --min-quality, list layers under quality.keep, {wider}.",
        )
    return _record(score, model.subject) | {"drawn": data.drawn, "skipped": dict(data.skipped)}


def _record(score: Score, subject: Subject) -> dict[str, Any]:
    """A score that meets its budget, as the manifest holds it."""
    figures = sorted(score.figures, key=lambda figure: (not figure.is_main, figure.margin))
    first = _figure_record(figures[0])
    record = {key: first[key] for key in ("measure", "value", "min")}
    record["examples"] = score.examples
    record["outputs"] = list(score.outputs)
    record["figures"] = [_figure_record(figure) for figure in figures[:_MOST_FIGURES]]
    record["unjudged"] = {}
    for output, names in score.unjudged.items():
        is_declared = output in subject.readings or output in subject.dimensions or output in ("boxes", "labels")
        record["unjudged"][output] = {"count": len(names), "names": names[:_MOST_UNJUDGED], "declared": is_declared}
    truth = score.on_true_labels
    if truth:
        record["true_labels"] = TrueLabelsRecord(
            measure=truth.measure, reference=round(truth.reference, 6), value=round(truth.value, 6)
        )
    if score.dimensions:
        # A policy gives its actions both normalized and in the robot's units. The worse of the two makes the score.
        output = next(figure.output for figure in figures if figure.output in score.dimensions)
        record["dimensions_of"] = output
        record["dimensions"] = {
            channel.label: {"error": float(f"{channel.error:.3g}"), "relative": float(f"{channel.relative:.3g}")}
            for channel in score.dimensions[output]
        }
    return record


def _figure_record(figure: Figure) -> dict[str, Any]:
    least = figure.budget if figure.is_main else round(figure.budget, 4)
    return {
        "output": figure.output,
        "part": figure.part,
        "measure": figure.measure,
        "value": max(round(figure.value, 6), least),
        "min": least,
    }


def _assert_no_overflow(model: EvaluatedModel, batches: Sequence[Batch]) -> None:
    _, overflowing = mixed_precision.without_overflow(model.subject, model.specs, (batch.inputs for batch in batches))
    if overflowing:
        raise VerificationError(
            f"a held-out example overflows fp16 in {listing(overflowing)}, though none that calibration saw does.",
            f"Set quality.keep to {json.dumps(dict.fromkeys(overflowing, 'fp32'))}, or choose bf16.",
        )
