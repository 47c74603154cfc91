"""Replaying the whole model's stored samples through its program. This needs neither the model nor torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pipeline.backends.arrays import Array
from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import PRECISIONS, Metadata
from pipeline.contract.profiles import AxisRange
from pipeline.contract.program import Program
from pipeline.errors import InputError, VerificationError
from pipeline.runtime.component import LoadedComponent
from pipeline.runtime.program import LoadedProgram
from pipeline.runtime.results import padded
from pipeline.store.samples import Sample
from pipeline.verify.replay import Run, verify_component

NAME = "the program"
_REMEDY = "Build the bundle again. If that fails too, set the precision of its components to fp32."


@dataclasses.dataclass(frozen=True)
class _Function:
    """In place of an engine."""

    spec: ComponentSpec
    #: It gives the true rows of an output whose size depends on values.
    function: Run

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return padded(self.spec.outputs, self.function(inputs))

    def close(self) -> None:
        """It holds nothing."""


def runner_of(
    program: Program,
    specs: Collection[ComponentSpec],
    runs: Mapping[str, Run],
    metadata: Metadata,
    tensors: Mapping[str, Array],
) -> LoadedProgram:
    """The runner of `Bundle.run`, with a function for each component and graph. It lets NaN through to be measured."""
    loaded = {
        spec.name: LoadedComponent(spec, metadata, _Function(spec, runs[spec.name]), passes_nan=True) for spec in specs
    }
    return LoadedProgram(program, loaded, metadata, tensors)


def as_component(program: Program, components: Collection[ComponentSpec]) -> ComponentSpec:
    """The program as one component, which is as exact as the least exact of those that it calls."""
    precision = max((spec.precision for spec in components), key=PRECISIONS.index)
    is_rounded = any(spec.rounds_activations for spec in components)
    return ComponentSpec(NAME, "", "", precision, program.inputs, program.outputs, rounds_inputs=is_rounded or None)


def verify_program(
    program: Program,
    components: Collection[ComponentSpec],
    run: Run,
    samples: Sequence[Sample],
    ranges: Mapping[str, AxisRange],
    chosen: Mapping[str, float],
) -> dict[str, Any]:
    """Compare a program's outputs with PyTorch's on every sample.

    Args:
        program: It says which outputs count.
        components: The model's. The limits follow from their precisions.
        run: Runs it once.
        samples: Those of `program.samples`.
        ranges: Those of the axes of its inputs.
        chosen: The limits that the config set.

    Returns:
        The record of the comparison, as a component's.

    Raises:
        VerificationError: An output differs, or the program fails on a sample.
    """
    names = {tensor.name for tensor in program.outputs}
    kept = [
        dataclasses.replace(
            sample,
            outputs={name: value for name, value in sample.outputs.items() if name in names},
            own_errors={name: errors for name, errors in sample.own_errors.items() if name in names},
            subsets={name: subset for name, subset in sample.subsets.items() if name in names},
        )
        for sample in samples
    ]
    try:
        return verify_component(as_component(program, components), run, kept, ranges, chosen)
    except VerificationError as error:
        raise VerificationError(error.cause, _REMEDY) from error
    except InputError as error:
        raise VerificationError(f"{NAME} refuses one of its own samples: {error.cause}", _REMEDY) from error
