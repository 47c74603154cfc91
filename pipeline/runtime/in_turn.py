"""Running a schedule on the host: one engine after another, with every value checked as it passes."""

from __future__ import annotations

from collections.abc import Container, Mapping

from pipeline.backends import arrays
from pipeline.backends.arrays import Array
from pipeline.backends.protocol import Engine
from pipeline.backends.schedule import CastStep, EngineStep, Schedule
from pipeline.runtime import values
from pipeline.runtime.results import check_counts


def run_in_turn(
    schedule: Schedule, engines: Mapping[str, Engine], inputs: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the outputs and the next state. None of them shares memory with another, or with an input."""
    known = {**schedule.constants, **inputs}
    for step in schedule.steps:
        if isinstance(step, CastStep):
            known[step.target] = values.cast_floats(known[step.source], step.dtype, step.place)
        else:
            _call(step, engines[step.spec.name], known, inputs)
        for name in step.frees:
            del known[name]
    owned = {*inputs, *schedule.constants}

    def hand_over(value: str) -> Array:
        if value in owned:
            return known[value].copy()
        owned.add(value)
        return known[value]

    outputs = {name: hand_over(value) for name, value in schedule.outputs.items()}
    return outputs, {name: hand_over(value) for name, value in schedule.state.items()}


def _call(step: EngineStep, engine: Engine, known: dict[str, Array], given: Container[str]) -> None:
    """An error names a tensor as the caller does, if it is one of those that were `given`."""
    spec = step.spec
    checks = step.checks
    feed = {name: known[value] for name, value in step.inputs.items()}
    if checks.shapes:
        checks.shapes(tuple([array.shape for array in feed.values()]))
    for name, index_range in checks.index_ranges.items():
        shown = step.inputs[name] if step.inputs[name] in given else name
        values.check_indices(spec.name, {shown: index_range}, {shown: feed[name]})
    results = engine.run(feed)
    values.check_outputs(spec, checks.watched, feed, results, makes_state=step.makes_state)
    check_counts(spec.name, spec.outputs, results)
    for name, value in step.outputs.items():
        known[value] = arrays.to_numpy(results[name])
