"""Replaying the steps after a model on raised outputs, in which they find something. This needs no torch.

`raised_proof.py` makes those samples, for a model that finds nothing in its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from pipeline.backends.arrays import Array
from pipeline.contract.metadata import Metadata
from pipeline.contract.program import Call, Program
from pipeline.contract.tensors import sizes_of
from pipeline.errors import VerificationError
from pipeline.store.samples import Sample
from pipeline.verify.program import NAME, as_component, runner_of
from pipeline.verify.replay import Run, gate_of, measure_sample


def after_components(program: Program) -> Program:
    """The calls of graphs that lead from the components to the outputs. It takes what the components give."""
    needed = {tensor.name for tensor in program.outputs}
    calls: list[Call] = []
    for call in reversed(program.calls):
        if call.component in program.graphs and needed & set(call.outputs.values()):
            calls.insert(0, call)
            needed |= set(call.inputs.values())
    made = {value for call in calls for value in call.outputs.values()}
    known = made | {tensor.name for tensor in program.constants}
    inputs = {}
    for call in calls:
        for tensor in program.graphs[call.component].inputs:
            value = call.inputs[tensor.name]
            if value not in known:
                inputs[value] = dataclasses.replace(tensor, name=value)
    return Program(
        inputs=tuple(inputs.values()),
        outputs=tuple(tensor for tensor in program.outputs if tensor.name in made),
        calls=tuple(calls),
        graphs={call.component: program.graphs[call.component] for call in calls},
        constants=program.constants,
    )


def run_of(steps: Program, graphs: Mapping[str, Run], metadata: Metadata, tensors: Mapping[str, Array]) -> Run:
    """Runs what `after_components` gave, with a function for each of its graphs, and with its constants."""
    return runner_of(steps, list(steps.graphs.values()), graphs, metadata, tensors).run


def verify_raised(
    steps: Program, run: Run, sample: Sample, metadata: Metadata, chosen: Mapping[str, float]
) -> Mapping[str, object] | None:
    """Compare the steps after a model with PyTorch's, at the limits of their own precision.

    Args:
        steps: What `after_components` gave.
        run: Runs them once.
        sample: That of `program.raised_samples`.
        metadata: Gives the ranges of the axes.
        chosen: The limits that the config set.

    Returns:
        The record of the comparison, or `None` if the ranges were narrowed and no longer hold the sample.

    Raises:
        VerificationError: An output differs.
    """
    spec = as_component(steps, steps.graphs.values())
    ranges = metadata.ranges_of(spec.inputs)
    if not all(ranges[axis].holds(size) for axis, size in sizes_of(spec.inputs, sample.shapes).items()):
        return None
    gate = gate_of(spec, [sample], chosen)
    calls = [measure_sample(spec, run, sample, gate)]
    fault = gate.fault(calls)
    if fault:
        raise VerificationError(
            f"{NAME} does not match PyTorch where the model's outputs are raised so that it finds something, in "
            f"{fault}.",
            "Rewrite the steps after the model that differ, or run them outside the bundle.",
        )
    return gate.summary(calls)


def verify_stored(
    program: Program,
    graphs: Mapping[str, Run],
    metadata: Metadata,
    tensors: Mapping[str, Array],
    samples: Sequence[Sample],
    chosen: Mapping[str, float],
) -> dict[str, object]:
    """`verify_raised` for a whole program. Returns what that adds to the record of the program's comparison."""
    steps = after_components(program)
    (sample,) = samples
    record = verify_raised(steps, run_of(steps, graphs, metadata, tensors), sample, metadata, chosen)
    return {"raised": record} if record else {}
