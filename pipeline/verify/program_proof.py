"""Proving a traced program against the untouched model.

PyTorch stands in for the components, so the proof is at the limits of fp32, whatever the precision of the engines.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pipeline import compare
from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import TensorSpec, counts_of, format_sizes, own_outputs, sizes_of
from pipeline.errors import EnginesmithError, VerificationError, summary
from pipeline.export import capture, precision, reference, sampling
from pipeline.export.axes import Sizes, around
from pipeline.export.frames import blame
from pipeline.export.program import noise
from pipeline.export.program.refusal import Untraceable
from pipeline.export.ranking.alternatives import with_alternatives
from pipeline.export.ranking.decisions import Watch
from pipeline.export.ranking.reruns import Search
from pipeline.export.ranking.search import with_rankings
from pipeline.export.synthetic import stored_recordings
from pipeline.family.end_to_end import IMAGE
from pipeline.store.samples import Arrays, Sample
from pipeline.verify.gate import Gate, Measured, make_gate
from pipeline.verify.pixels import PixelProof
from pipeline.verify.program import NAME, as_component
from pipeline.verify.program_runs import ProgramRuns
from pipeline.verify.program_ties import ProgramTies
from pipeline.verify.replay import own_errors
from pipeline.verify.selections import Selecting, assert_results_fit, compare_selections
from pipeline.wiring import structure
from pipeline.wiring.encoders import unfused

_BRANCH_REMEDY = "Leave that size out of the range under `axes`, or write the branch with torch.where."


@dataclass(frozen=True)
class _Case:
    sizes: Sizes
    inputs: Mapping[str, Any]


class ProgramProof:
    """Compares one traced program with its model.

    Attributes:
        runs: Runs the program.
        samples: After `prove`: the model's results at the planned sizes.
    """

    def __init__(self, runs: ProgramRuns) -> None:
        self.runs = runs
        self.samples: list[Sample] = []
        self._whole = runs.whole
        self._traced = runs.traced
        self._metadata = runs.metadata
        self._spec = runs.spec
        self._cases: list[_Case] = []
        self._pixels = PixelProof(runs.whole, self._on_photo)
        self._watch = Watch()

    @property
    def example(self) -> Mapping[str, object]:
        """After `prove`: the model's arguments in one call. A sample holds only their tensors."""
        return self._cases[0].inputs

    def prove(self) -> None:
        """Compare at the sizes of every component's samples, and wherever the trace has left a doubt.

        Raises:
            EnginesmithError: The program differs from the model, or one of them fails.
        """
        preprocessing = self._whole.subject.preprocessing
        if preprocessing and preprocessing.reference is not preprocessing.run:
            self._pixels.prove()
        for index, sizes in enumerate(self._whole.plan):
            with unfused(self._whole.subject.model) if index == 0 else contextlib.nullcontext():
                case, sample = self._planned(sizes, index)
            self._cases.append(case)
            self.samples.append(sample)
        assert_results_fit(NAME, self._spec.outputs, self.samples)
        gate = self._compare(self.samples)
        if self._traced.selections or self._traced.branches or counts_of(self._spec.outputs):
            self._compare_selections()
        usual = self._whole.plan[0]
        compared = list(self._whole.plan)
        for probe in self._traced.probes:
            asked = {axis: size for axis, size in probe.sizes.items() if axis in usual}
            sizes = around(self._whole.ranges, asked, usual)
            place = f"behaves differently at {format_sizes(probe.sizes)}.\n  {probe.line}"
            if probe.users_code and asked != probe.sizes:
                raise Untraceable(place, _BRANCH_REMEDY)  # `sample` cannot be asked for those sizes.
            if sizes in compared:
                continue
            compared.append(sizes)
            try:
                self._compare([self._expected(_Case(sizes, self._whole.draw(sizes, len(compared))))], gate)
            except VerificationError as error:
                if probe.line:
                    raise Untraceable(place, _BRANCH_REMEDY) from error
                raise

    def made_up(self) -> Iterator[list[Sample]]:
        """Sets of samples that hold none of the user's data. `VerificationError` if the program differs on one."""
        whole = self._whole
        recordings = [capture.record(whole.subject, case.inputs, case.sizes) for case in self._cases]
        for made in stored_recordings(whole.subject, recordings, whole.batch_size, whole.seed):
            samples = [self._expected(_Case(recording.sizes, recording.inputs)) for recording in made]
            # `verify` replays these, and there a difference would fail the build.
            self._compare(samples)
            yield samples

    def with_near_ties(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """The samples with what near ties allow in the components' own precisions."""
        samples = self._ranked(samples, self.runs.components)
        if self._traced.draws:
            return samples
        return self._searched(with_alternatives, samples, self.runs.components)

    def _compare_selections(self) -> None:
        """A component may select rows on the same lines, so it is forced on both sides."""
        # A model that draws noise gets the same from now on.
        samples = list(map(self._expected, self._cases)) if self._traced.draws else self.samples
        cases = {id(sample): case for sample, case in zip(samples, self._cases, strict=True)}
        selections = self._traced.selections

        selecting = Selecting(
            self._spec,
            [line for selection in selections.values() for line in selection.lines.values()],
            self._traced.branches,
            lambda sample: self._expected(cases[id(sample)]).outputs,
            self.runs.forced,
            lambda sample: self._ranked([sample], self.runs.in_fp32)[0],
            takes_padded_rows=any(counts_of(spec.outputs) for spec in self.runs.components),
        )
        compare_selections(selecting, samples, self._metadata.verify)

    def _planned(self, sizes: Sizes, index: int) -> tuple[_Case, Sample]:
        """The second case has padding, unless the model ties its mask to something else in the sample."""
        case = _Case(sizes, self._whole.draw(sizes, index))
        padded = capture.with_padding(case.inputs) if index == 1 else None
        if padded:
            with contextlib.suppress(EnginesmithError):
                return _Case(sizes, padded), self._expected(_Case(sizes, padded))
        return case, self._expected(case, is_watched=index == 0)

    def _expected(self, case: _Case, *, is_watched: bool = False) -> Sample:
        """A call of the untouched model. What it draws is among the sample's inputs."""
        draws: list[Tensor] = []
        inputs = structure.flatten_arguments(case.inputs)[0]
        reference.seed_everything(self._whole.seed, "program noise", sorted(case.sizes.items()), len(self.samples))
        try:
            with (
                self._pixels.rounding_alike(inputs[IMAGE]) if self._is_staged else contextlib.nullcontext(),
                noise.recording(draws) if self._traced.draws else contextlib.nullcontext(),
                # Last, since the comparison of pixels selects with masks itself.
                self._watch if is_watched else contextlib.nullcontext(),
            ):
                outputs = structure.flatten_result(reference.call_model(self._whole.subject, case.inputs), inputs)[0]
        except MemoryError:
            raise
        except Exception as error:
            raise VerificationError(
                f"the model fails in PyTorch at {format_sizes(case.sizes)}: {summary(error)}{blame(error)}"
            ) from error
        names = [tensor.name for tensor in own_outputs(self._spec.outputs)]
        if set(outputs) != set(names):
            raise VerificationError(f"{NAME} gives {names}, but PyTorch gives {list(outputs)}.")
        if max(self._traced.draws.values(), default=-1) >= len(draws):
            raise VerificationError(f"{NAME} draws more noise than PyTorch does at {format_sizes(case.sizes)}.")
        for tensor in self._spec.inputs:
            if tensor.name in self._traced.draws:
                inputs[tensor.name] = _padded(draws[self._traced.draws[tensor.name]], tensor)
        return Sample(precision.stored(inputs), precision.stored(outputs))

    @property
    def _is_staged(self) -> bool:
        """Whether it starts at a photo, and the same one always leads to the same inputs of the model."""
        return self._whole.subject.preprocessing is not None and not self._traced.draws

    def _on_photo(self, image: Tensor, component: Callable[[Mapping[str, Any]], Any]) -> Arrays:
        return self.runs.run({IMAGE: arrays.to_numpy(image)}, lambda _module, _spec, inputs: component(inputs))

    def _compare(self, samples: Sequence[Sample], like: Gate | None = None) -> Gate:
        """Only a failure is worth the calls that show whether the model magnifies rounding."""
        floors = like.floors if like else compare.noise_floors([sample.outputs for sample in samples])
        gate = like or make_gate("fp32", floors, [], self._metadata.verify)
        results = [Sample(sample.inputs, self.runs.run(sample.inputs)) for sample in samples]

        def measured(references: Sequence[Sample]) -> list[Measured]:
            return [
                gate.measure_against(sizes_of(self._spec.inputs, sample.shapes), result.outputs, sample)
                for sample, result in zip(references, results, strict=True)
            ]

        calls = measured(samples)
        if gate.fault(calls):
            calls = measured(self._ranked(samples, self.runs.in_fp32))
        if gate.fault(calls):
            noted = [sampling.with_own_errors(result, *self.runs.rounding_errors(result, floors)) for result in results]
            gate = make_gate("fp32", floors, own_errors(self._spec, noted), self._metadata.verify)
        fault = gate.fault(calls)
        if fault:
            raise VerificationError(f"{NAME}, as it was traced, does not match PyTorch in {fault}.")
        return gate

    def _ranked(self, samples: Sequence[Sample], specs: Collection[ComponentSpec]) -> Sequence[Sample]:
        """With what near ties allow, if the components compute as these do."""
        return self._searched(with_rankings, samples, specs) if self._watch.has_ranking else samples

    def _searched(
        self, search: Search, samples: Sequence[Sample], specs: Collection[ComponentSpec]
    ) -> Sequence[Sample]:
        pixels = self._pixels if self._is_staged else None
        ties = ProgramTies(self._whole.subject, self._metadata, self.example, specs, pixels)
        return ties.searched(search, samples, as_component(self._traced.program, specs))


def _padded(draw: Tensor, spec: TensorSpec) -> Tensor:
    """A program may take more noise than the model draws, and use the first of it."""
    shape = [size if isinstance(wanted, str) else wanted for wanted, size in zip(spec.shape, draw.shape, strict=True)]
    padded = draw.new_zeros(shape)
    padded[tuple(map(slice, draw.shape))] = draw
    return padded
