"""The search for near ties, for a program's samples. Its graphs cannot be made to choose, but the model can."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import Metadata
from pipeline.export import precision, reference
from pipeline.export.ranking.components import Compute, as_engine
from pipeline.export.ranking.reruns import Reruns, Search
from pipeline.family.end_to_end import IMAGE
from pipeline.family.installed import find_wiring
from pipeline.family.subject import Subject
from pipeline.runtime.attach import attached
from pipeline.store.samples import Arrays, Sample
from pipeline.verify.pixels import PixelProof
from pipeline.wiring import structure


class ProgramTies:
    """Runs the model's own code on a program's samples, with PyTorch standing in for the components.

    Args:
        subject: The call that the program was traced from.
        metadata: Says how the model is led through its components.
        example: The inputs of one call. A sample holds only their tensors.
        specs: The components, in the precisions whose near ties are wanted.
        pixels: Where the program starts at a photo, which the model's own steps may round otherwise.
    """

    def __init__(
        self,
        subject: Subject,
        metadata: Metadata,
        example: Mapping[str, object],
        specs: Collection[ComponentSpec],
        pixels: PixelProof | None,
    ) -> None:
        self._subject = subject
        self._metadata = metadata
        self._templates = structure.flatten_arguments(example)[1]
        self._specs = specs
        self._pixels = pixels

    def searched(self, search: Search, samples: Sequence[Sample], program: ComponentSpec) -> Sequence[Sample]:
        """The samples as a search gives them. `program` is the whole as one component."""
        wide = [spec.in_fp32() for spec in self._specs]
        reruns = [
            Reruns(
                functools.partial(self._run, sample, precision.recompute, wide),
                functools.partial(self._run, sample, as_engine, self._specs),
            )
            for sample in samples
        ]
        return search(samples, reruns, "rounded" if program.rounds_activations else program.precision)

    def run(self, sample: Sample, compute: Compute) -> Arrays:
        """What the model's own code gives for a sample, where `compute` stands in for each component."""
        return self._run(sample, compute, self._specs)

    def _run(self, sample: Sample, compute: Compute, specs: Collection[ComponentSpec]) -> Arrays:
        subject = self._subject
        tensors = {name: arrays.to_tensor(value) for name, value in sample.inputs.items()}
        inputs = {
            name: structure.rebuild(template, tensors, subject.model) for name, template in self._templates.items()
        }
        first_inputs = dict(self._pixels.of_program(tensors[IMAGE])) if self._pixels else {}

        def stand_in(spec: ComponentSpec, given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            feed = {**given, **first_inputs}
            first_inputs.clear()
            return compute(subject.parts[spec.name].module, spec, feed)

        components = {spec.name: spec for spec in specs}
        runs = {spec.name: functools.partial(stand_in, spec) for spec in specs}
        reference.seed_everything(0, "near ties")
        with attached(subject.model, find_wiring(subject.wiring), self._metadata, components, runs):
            result = reference.call_model(subject, inputs)
        return precision.stored(structure.flatten_result(result, tensors)[0])
