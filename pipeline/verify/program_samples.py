"""Writing the samples that a bundle holds of a proven program."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline import compare
from pipeline.contract.tensors import counts_of
from pipeline.errors import EnginesmithError, VerificationError
from pipeline.export import sample_budget, sampling
from pipeline.export.program.refusal import Untraceable
from pipeline.measures.blank import blank_outputs
from pipeline.store.samples import Sample, write_samples
from pipeline.verify.gate import assert_precision_serves
from pipeline.verify.program import NAME
from pipeline.verify.program_proof import ProgramProof
from pipeline.verify.program_ties import ProgramTies
from pipeline.verify.raised import after_components, run_of, verify_raised
from pipeline.verify.raised_proof import BlankCall, raised_sample
from pipeline.verify.replay import gate_of, own_errors

logger = logging.getLogger(__name__)


def write_proven_samples(
    proof: ProgramProof,
    path: Path,
    *,
    is_private: bool,
    rewritten: Callable[[], contextlib.AbstractContextManager[object]] | None,
) -> Sequence[Sample]:
    """Write the samples of a proven program, with PyTorch's own error in the components' precisions.

    Args:
        proof: One that has passed.
        path: Of the file.
        is_private: Whether the model's sample may hold the user's data, so that made-up values are stored.
        rewritten: Where their graphs were: gives a context in which the components compute what those should.

    Returns:
        Those samples, with their whole outputs.

    Raises:
        EnginesmithError: There are no samples that a bundle may hold, or the program differs on those.
    """
    runs = proof.runs
    refusal: EnginesmithError = Untraceable(
        "fails on made-up values, and the sample's own may be private.",
        "Give `sample` as a function that draws valid inputs from torch's generators.",
    )
    for samples in proof.made_up() if is_private else [proof.samples]:
        with rewritten() if rewritten else contextlib.nullcontext():
            if rewritten:
                samples = [Sample(sample.inputs, runs.run(sample.inputs)) for sample in samples]
            stored = _with_own_errors(proof, sample_budget.with_small_inputs(NAME, runs.call, samples))
        gate = gate_of(runs.spec, stored, runs.metadata.verify)
        try:
            assert_precision_serves(NAME, gate, own_errors(runs.spec, stored), "the precision of some components")
        except VerificationError as error:
            refusal = error
            continue
        write_samples(path, sample_budget.with_small_outputs(stored))
        return stored
    raise refusal


def prove_on_raised(proof: ProgramProof, samples: Sequence[Sample], path: Path) -> bool:
    """If the model finds nothing in some samples, compare the steps after it on values in which they do.

    Args:
        proof: One that has passed.
        samples: Those that a bundle may hold.
        path: Where to write the sample with those values.

    Returns:
        Whether it was written. It is not if it would take too much room.

    Raises:
        VerificationError: Those steps differ from the model's own.
    """
    runs = proof.runs
    program = runs.traced.program
    steps = after_components(program)
    blank = set(blank_outputs([sample.outputs for sample in samples])) & {tensor.name for tensor in steps.outputs}
    if not blank or runs.traced.draws or any(counts_of(spec.outputs) for spec in runs.components):
        return False
    model = ProgramTies(runs.whole.subject, runs.metadata, proof.example, runs.in_fp32, None)
    run = run_of(steps, runs.graphs, runs.metadata, runs.tensors)
    raised = raised_sample(BlankCall(program, samples[0], blank, functools.partial(model.run, samples[0])), run)
    if raised is None:
        logger.warning("'%s' is the same for all samples, so %s is compared only on that answer", min(blank), NAME)
        return False
    verify_raised(steps, run, raised, runs.metadata, runs.metadata.verify)
    if not sample_budget.inputs_fit([raised]):
        return False
    write_samples(path, sample_budget.with_small_outputs([raised]))
    return True


def _with_own_errors(proof: ProgramProof, samples: Sequence[Sample]) -> list[Sample]:
    runs = proof.runs
    samples = proof.with_near_ties(samples)
    floors = compare.noise_floors([sample.outputs for sample in samples])
    is_exact = runs.spec.precision == "fp32" and not runs.spec.rounds_activations
    errors_in = runs.rounding_errors if is_exact else runs.precision_errors
    return [sampling.with_own_errors(sample, *errors_in(sample, floors)) for sample in samples]
