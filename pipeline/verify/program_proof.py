"""Proving a traced program against the untouched model, and writing the samples that its bundle holds.

The real runner runs the program's graphs in ONNX Runtime, and PyTorch stands in for the components. So the proof is
at the limits of fp32, whatever the precision of the engines.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipeline import compare
from pipeline.backends import arrays
from pipeline.backends.graphs import read_graph
from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.protocol import LoadOptions
from pipeline.compare import Errors
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span, folder_spans
from pipeline.contract.metadata import Metadata
from pipeline.contract.tensors import TensorSpec, counts_of, format_sizes, own_outputs, sizes_of
from pipeline.errors import EnginesmithError, VerificationError, summary
from pipeline.export import activations, capture, precision, reference, sample_budget, sampling
from pipeline.export.axes import Sizes, around
from pipeline.export.frames import blame
from pipeline.export.padding.forcing import Forcing, ForcingPyTorch, force_graph
from pipeline.export.program import noise
from pipeline.export.program.assembly import TracedProgram
from pipeline.export.program.refusal import Untraceable
from pipeline.export.program.whole_call import WholeCall
from pipeline.export.ranking.alternatives import with_alternatives
from pipeline.export.ranking.components import Compute, jittered
from pipeline.export.ranking.decisions import Watch
from pipeline.export.ranking.reruns import Search
from pipeline.export.ranking.search import with_rankings
from pipeline.export.synthetic import stored_recordings
from pipeline.family.end_to_end import IMAGE
from pipeline.measures.blank import blank_outputs
from pipeline.runtime.program import read_tensors
from pipeline.store.samples import Arrays, Sample, write_samples
from pipeline.verify.gate import Gate, Measured, assert_precision_serves, make_gate
from pipeline.verify.pixels import PixelProof
from pipeline.verify.program import NAME, as_component, runner_of
from pipeline.verify.program_ties import ProgramTies
from pipeline.verify.raised import after_components, run_of, verify_raised
from pipeline.verify.raised_proof import BlankCall, raised_sample
from pipeline.verify.replay import Run, feed_of, gate_of, own_errors, with_true_rows
from pipeline.verify.selections import Selecting, assert_results_fit, compare_selections
from pipeline.wiring import structure
from pipeline.wiring.encoders import unfused

logger = logging.getLogger(__name__)

_BRANCH_REMEDY = "Leave that size out of the range under `axes`, or write the branch with torch.where."


@dataclass(frozen=True)
class _Case:
    sizes: Sizes
    inputs: Mapping[str, Any]


class ProgramProof:
    """Compares one traced program with its model.

    Args:
        whole: The call that was traced.
        traced: What came of that.
        components: The model's.
        metadata: Gives the range of each axis, and the config's limits.
        folder: Holds the program's files.
    """

    def __init__(
        self,
        whole: WholeCall,
        traced: TracedProgram,
        components: Mapping[str, ComponentSpec],
        metadata: Metadata,
        folder: Path,
    ) -> None:
        self._whole = whole
        self._traced = traced
        self._components = components
        self._metadata = metadata
        program = traced.program
        self._spec = as_component(program, components.values())
        spans = folder_spans(folder)
        self._spans = spans
        self._tensors = read_tensors(program, spans)
        self._graphs = {name: _run_of(spec, spans) for name, spec in program.graphs.items()}
        self._cases: list[_Case] = []
        self._samples: list[Sample] = []
        self._pixels = PixelProof(whole, self._on_photo)
        self._watch = Watch()

    def prove(self) -> None:
        """Compare at the sizes of every component's samples, and wherever the trace has left a doubt.

        Raises:
            EnginesmithError: The program differs from the model, or one of them fails.
        """
        preprocessing = self._whole.subject.preprocessing
        if preprocessing and preprocessing.reference is not preprocessing.run:
            self._pixels.prove()
        for index, sizes in enumerate(self._whole.plan):
            with contextlib.ExitStack() as watching:
                if index == 0:
                    watching.enter_context(unfused(self._whole.subject.model))
                    watching.enter_context(self._watch)
                case, sample = self._planned(sizes, index)
            self._cases.append(case)
            self._samples.append(sample)
        assert_results_fit(NAME, self._spec.outputs, self._samples)
        gate = self._compare(self._samples)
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

    def write_samples(
        self, path: Path, *, is_private: bool, rewritten: Callable[[], contextlib.AbstractContextManager[object]] | None
    ) -> Sequence[Sample]:
        """Write the samples of a proven program, with PyTorch's own error in the components' precisions.

        Args:
            path: Of the file.
            is_private: Whether the model's sample may hold the user's data, so that made-up values are stored.
            rewritten: Where their graphs were: gives a context in which the components compute what those should.

        Returns:
            Those samples, with their whole outputs.

        Raises:
            EnginesmithError: There are no samples that a bundle may hold, or the program differs on those.
        """
        refusal: EnginesmithError = Untraceable(
            "fails on made-up values, and the sample's own may be private.",
            "Give `sample` as a function that draws valid inputs from torch's generators.",
        )
        for samples in self._made_up() if is_private else [self._samples]:
            with rewritten() if rewritten else contextlib.nullcontext():
                if rewritten:
                    samples = [Sample(sample.inputs, self._run(sample.inputs)) for sample in samples]
                stored = self._with_own_errors(sample_budget.with_small_inputs(NAME, self._call, samples))
            gate = gate_of(self._spec, stored, self._metadata.verify)
            try:
                assert_precision_serves(NAME, gate, own_errors(self._spec, stored), "the precision of some components")
            except VerificationError as error:
                refusal = error
                continue
            write_samples(path, sample_budget.with_small_outputs(stored))
            return stored
        raise refusal

    def prove_on_raised(self, samples: Sequence[Sample], path: Path) -> bool:
        """If the model finds nothing in some samples, compare the steps after it on values in which they do.

        Args:
            samples: Those that a bundle may hold.
            path: Where to write the sample with those values.

        Returns:
            Whether it was written. It is not if it would take too much room.

        Raises:
            VerificationError: Those steps differ from the model's own.
        """
        program = self._traced.program
        steps = after_components(program)
        blank = set(blank_outputs([sample.outputs for sample in samples])) & {tensor.name for tensor in steps.outputs}
        specs = [spec.in_fp32() for spec in self._components.values()]
        if not blank or self._traced.draws or any(counts_of(spec.outputs) for spec in specs):
            return False
        model = ProgramTies(self._whole.subject, self._metadata, self._cases[0].inputs, specs, None)
        run = run_of(steps, self._graphs, self._metadata, self._tensors)
        raised = raised_sample(BlankCall(program, samples[0], blank, functools.partial(model.run, samples[0])), run)
        if raised is None:
            logger.warning("'%s' is the same for all samples, so %s is compared only on that answer", min(blank), NAME)
            return False
        verify_raised(steps, run, raised, self._metadata, self._metadata.verify)
        if not sample_budget.inputs_fit([raised]):
            return False
        write_samples(path, sample_budget.with_small_outputs([raised]))
        return True

    def _compare_selections(self) -> None:
        """A component may select rows on the same lines, so it is forced on both sides."""
        # A model that draws noise gets the same from now on.
        samples = list(map(self._expected, self._cases)) if self._traced.draws else self._samples
        cases = {id(sample): case for sample, case in zip(samples, self._cases, strict=True)}
        selections = self._traced.selections

        def in_graph(sample: Sample, forcing: Forcing) -> Arrays:
            with tempfile.TemporaryDirectory() as scratch, ForcingPyTorch(forcing):
                forced = {}
                before: list[str] = []
                for name, selection in selections.items():
                    spec = self._traced.program.graphs[name]
                    model = read_graph(spec.onnx, self._spans[spec.onnx])
                    force_graph(model, selection.lines, forcing, before)
                    before += selection.lines.values()
                    path = Path(scratch, spec.onnx)
                    path.write_bytes(model.SerializeToString())
                    forced[name] = _run_of(spec, {**self._spans, spec.onnx: Span.of(path)})
                return self._call(sample.inputs, graphs=forced)

        selecting = Selecting(
            self._spec,
            [line for selection in selections.values() for line in selection.lines.values()],
            self._traced.branches,
            lambda sample: self._expected(cases[id(sample)]).outputs,
            in_graph,
            lambda sample: self._ranked([sample], [spec.in_fp32() for spec in self._components.values()])[0],
            takes_padded_rows=any(counts_of(spec.outputs) for spec in self._components.values()),
        )
        compare_selections(selecting, samples, self._metadata.verify)

    def _planned(self, sizes: Sizes, index: int) -> tuple[_Case, Sample]:
        """The second case has padding, unless the model ties its mask to something else in the sample."""
        case = _Case(sizes, self._whole.draw(sizes, index))
        padded = capture.with_padding(case.inputs) if index == 1 else None
        if padded:
            with contextlib.suppress(EnginesmithError):
                return _Case(sizes, padded), self._expected(_Case(sizes, padded))
        return case, self._expected(case)

    def _made_up(self) -> Iterator[list[Sample]]:
        whole = self._whole
        recordings = [capture.record(whole.subject, case.inputs, case.sizes) for case in self._cases]
        for made in stored_recordings(whole.subject, recordings, whole.batch_size, whole.seed):
            samples = [self._expected(_Case(recording.sizes, recording.inputs)) for recording in made]
            # `verify` replays these, and there a difference would fail the build.
            self._compare(samples)
            yield samples

    def _expected(self, case: _Case) -> Sample:
        """A call of the untouched model. What it draws is among the sample's inputs."""
        draws: list[Tensor] = []
        inputs = structure.flatten_arguments(case.inputs)[0]
        reference.seed_everything(self._whole.seed, "program noise", sorted(case.sizes.items()), len(self._samples))
        try:
            with (
                self._pixels.rounding_alike(inputs[IMAGE]) if self._is_staged else contextlib.nullcontext(),
                noise.recording(draws) if self._traced.draws else contextlib.nullcontext(),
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
        return self._run({IMAGE: arrays.to_numpy(image)}, lambda _module, _spec, inputs: component(inputs))

    def _compare(self, samples: Sequence[Sample], like: Gate | None = None) -> Gate:
        """Only a failure is worth the calls that show whether the model magnifies rounding."""
        floors = like.floors if like else compare.noise_floors([sample.outputs for sample in samples])
        gate = like or make_gate("fp32", floors, [], self._metadata.verify)
        results = [Sample(sample.inputs, self._run(sample.inputs)) for sample in samples]

        def measured(references: Sequence[Sample]) -> list[Measured]:
            return [
                gate.measure_against(sizes_of(self._spec.inputs, sample.shapes), result.outputs, sample)
                for sample, result in zip(references, results, strict=True)
            ]

        calls = measured(samples)
        if gate.fault(calls):
            calls = measured(self._ranked(samples, [spec.in_fp32() for spec in self._components.values()]))
        if gate.fault(calls):
            noted = [sampling.with_own_errors(result, *self._rounding_errors(result, floors)) for result in results]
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
        ties = ProgramTies(self._whole.subject, self._metadata, self._cases[0].inputs, specs, pixels)
        return ties.searched(search, samples, as_component(self._traced.program, specs))

    def _with_own_errors(self, samples: Sequence[Sample]) -> list[Sample]:
        samples = self._ranked(samples, self._components.values())
        if not self._traced.draws:
            samples = self._searched(with_alternatives, samples, self._components.values())
        floors = compare.noise_floors([sample.outputs for sample in samples])
        is_exact = self._spec.precision == "fp32" and not self._spec.rounds_activations
        errors_in = self._rounding_errors if is_exact else self._precision_errors
        return [sampling.with_own_errors(sample, *errors_in(sample, floors)) for sample in samples]

    def _rounding_errors(self, sample: Sample, floors: Mapping[str, float]) -> Iterator[dict[str, Errors]]:
        """How far the result moves with the last bits of each component's inputs, and then of its sums."""
        for compute in (jittered, _with_exact_sums):
            try:
                outputs = self._run(sample.inputs, compute)
            except VerificationError:
                continue  # It takes exact values only, as for a mask of floats.
            errors = sampling.errors_of(outputs, sample, floors, strict=True)
            yield {name: compare.as_rounding(error) for name, error in errors.items()}
            if compare.worst_of(errors.values()).relative < sampling.CALM:
                return

    def _precision_errors(self, sample: Sample, floors: Mapping[str, float]) -> Iterator[dict[str, Errors]]:
        with activations.unrounded():
            narrow = self._run(sample.inputs, precision.emulate, in_fp32=False)
        yield sampling.errors_of(narrow, sample, floors)
        for way in activations.perturbed(sample.outputs.values()) if self._spec.rounds_activations else ():
            with way:
                outputs = self._run(sample.inputs)
            yield sampling.errors_of(outputs, sample, floors)

    def _run(self, inputs: Arrays, compute: Compute = precision.recompute, *, in_fp32: bool = True) -> Arrays:
        try:
            return self._call(inputs, compute, in_fp32=in_fp32)
        except (EnginesmithError, *reference.REFUSALS) as error:
            sizes = format_sizes(sizes_of(self._spec.inputs, Sample(inputs, {}).shapes))
            fault = error.headline if isinstance(error, EnginesmithError) else summary(error)
            raise VerificationError(f"{NAME} fails at {sizes}, where PyTorch runs: {fault}") from error

    def _call(
        self,
        inputs: Arrays,
        compute: Compute = precision.recompute,
        *,
        in_fp32: bool = True,
        graphs: Mapping[str, Run] | None = None,
    ) -> Arrays:
        """`graphs` stand in for some of the program's own."""
        program = self._traced.program
        specs = [spec.in_fp32() if in_fp32 else spec for spec in self._components.values()]
        parts = self._whole.subject.parts
        runs = {spec.name: functools.partial(compute, parts[spec.name].module, spec) for spec in specs}
        every: dict[str, Run] = {**runs, **self._graphs, **(graphs or {})}
        runner = runner_of(program, [*specs, *program.graphs.values()], every, self._metadata, self._tensors)
        outputs = runner.run(feed_of(self._spec, Sample(inputs, {})))
        return precision.stored({name: arrays.to_tensor(value) for name, value in outputs.items()})


def _run_of(graph: ComponentSpec, spans: Mapping[str, Span]) -> Run:
    engine = OnnxRuntimeBackend().load(graph, graph.onnx, spans, LoadOptions(literal=True, takes_turns=True))
    return with_true_rows(graph, engine.run)


def _padded(draw: Tensor, spec: TensorSpec) -> Tensor:
    """A program may take more noise than the model draws, and use the first of it."""
    shape = [size if isinstance(wanted, str) else wanted for wanted, size in zip(spec.shape, draw.shape, strict=True)]
    padded = draw.new_zeros(shape)
    padded[tuple(map(slice, draw.shape))] = draw
    return padded


def _with_exact_sums(module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return precision.emulate(module, spec, inputs, precision.ExactSums())
