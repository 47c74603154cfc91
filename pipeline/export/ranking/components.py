"""The search for near ties, for a component's samples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.export import activations, arithmetic, precision, reference
from pipeline.export.ranking.alternatives import with_alternatives
from pipeline.export.ranking.decisions import Deciding, Decision, as_pytorch
from pipeline.export.ranking.margins import Following
from pipeline.export.ranking.reruns import Reruns
from pipeline.export.ranking.search import with_rankings
from pipeline.store.samples import Arrays, Sample

#: What PyTorch gives for a component.
Compute = Callable[[nn.Module, ComponentSpec, Mapping[str, arrays.Tensor]], Mapping[str, Tensor]]


def ranked(spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples with what near ties allow in the component's precision, as `with_rankings` gives them."""
    return with_rankings(samples, _reruns(spec, module, samples), _precision_of(spec))


def with_tied_labels(spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample]) -> Sequence[Sample]:
    """The same for integers that are no ranked list, as `with_alternatives` gives them."""
    return with_alternatives(samples, _reruns(spec, module, samples), _precision_of(spec))


def _reruns(spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample]) -> list[Reruns]:
    def run(compute: Compute, sample: Sample) -> Arrays:
        return precision.stored(compute(module, spec, sample.inputs))

    return [
        Reruns(functools.partial(run, precision.recompute, sample), functools.partial(run, as_engine, sample))
        for sample in samples
    ]


def _precision_of(spec: ComponentSpec) -> str:
    return "rounded" if spec.rounds_activations else spec.precision


def with_reference_choices(spec: ComponentSpec, module: nn.Module, sample: Sample) -> tuple[Arrays, Decision | None]:
    """A component's result in its precision, if it is made to choose as in fp32; and where it first would not."""
    with Deciding(as_pytorch) as deciding:
        precision.recompute(module, spec, sample.inputs)
    following = Following(deciding.decisions)
    with Deciding(following):
        outputs = precision.stored(as_engine(module, spec, sample.inputs))
    differing = [
        original
        for original, other in following.pairs
        if original.kind != "best" and not np.array_equal(original.chosen, other.chosen)
    ]
    return outputs, next(iter(differing), None)


def as_engine(module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, arrays.Tensor]) -> dict[str, Tensor]:
    """A component's result, about as far from the reference as a right engine's is."""
    if spec.precision == "fp32" and not spec.rounds_activations:
        return jittered(module, spec, inputs)
    with activations.unrounded():
        return precision.emulate(module, spec, inputs)


def jittered(module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, arrays.Tensor]) -> dict[str, Tensor]:
    """A component's result with the last bits of its float inputs and of its embeddings changed."""
    moved = reference.jittered({name: arrays.to_tensor(value) for name, value in inputs.items()})
    return precision.emulate(module, spec, moved, arithmetic.JitteredLookups())
