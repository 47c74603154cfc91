"""Comparing both sides of each `torch.cond` with PyTorch. The samples may all take one side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import nn

from pipeline.backends.arrays import Array
from pipeline.backends.graphs import read_graph
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.errors import VerificationError
from pipeline.export import branches, precision
from pipeline.export.layout import Layout
from pipeline.store.samples import Sample
from pipeline.verify.proof import run_with_model_weights
from pipeline.verify.replay import fault_in, gate_of


def verify_branches(
    spec: ComponentSpec,
    graph: Path,
    module: nn.Module,
    layout: Layout,
    samples: Sequence[Sample],
    chosen: Mapping[str, float],
) -> None:
    """Make the fp32 graph and PyTorch take the same side of every branch, whatever its condition, and compare them.

    Raises:
        VerificationError: They differ on a side, or PyTorch has no result there for any sample.
    """
    for sides in itertools.product((True, False), repeat=max(layout.branches.values()) + 1):
        side = "the side " + ", then ".join(map(str, sides)) + " of torch.cond"
        references = _references(spec, module, samples, sides)
        if not references:
            raise VerificationError(
                f"{spec.name} cannot be verified on {side}: there, PyTorch fails or gives NaN for every sample.",
                "Have `sample` give values that take each side, at least now and then.",
            )
        model = read_graph(spec.onnx, Span.of(graph))
        branches.force_graph(model, layout.branches, sides)
        run = run_with_model_weights(spec, model, module, layout.slots)
        gate = gate_of(spec, references, chosen)
        for reference in references:
            if fault := fault_in(spec, run, reference, gate):
                raise VerificationError(
                    f"{spec.name} does not match PyTorch on {side}, in {fault}.",
                    "Rewrite that branch, or leave it out with `components`.",
                )


def _references(
    spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample], sides: Sequence[bool]
) -> list[Sample]:
    """A side may be there for some values only, as a logarithm is. So positive and small values are tried too."""
    changes: list[Callable[[Array], Array]] = [np.asarray, np.abs, _between_zero_and_one]
    for change in changes:
        references = []
        for sample in samples:
            inputs = {
                name: change(value) if value.dtype.kind == "f" else value for name, value in sample.inputs.items()
            }
            try:
                with branches.forcing_pytorch(sides):
                    outputs = precision.stored(precision.recompute(module, spec, inputs))
            except (RuntimeError, ValueError, IndexError, AssertionError):
                continue
            if not any(np.isnan(output).any() for output in outputs.values()):
                references.append(Sample(inputs, outputs, sample.own_errors))
        if references:
            return references
    return []


def _between_zero_and_one(values: Array) -> Array:
    return np.abs(values) / (np.abs(values) + 1)
