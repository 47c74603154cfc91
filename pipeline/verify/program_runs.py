"""Running a traced program before it has engines.

The real runner runs the program's graphs in ONNX Runtime, and PyTorch stands in for the components.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Collection, Iterator, Mapping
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
from pipeline.contract.tensors import format_sizes, sizes_of
from pipeline.errors import EnginesmithError, VerificationError, summary
from pipeline.export import activations, arithmetic, precision, reference, sampling
from pipeline.export.padding.forcing import Forcing, ForcingPyTorch, force_graph
from pipeline.export.program.assembly import TracedProgram
from pipeline.export.program.whole_call import WholeCall
from pipeline.export.ranking.components import Compute, jittered
from pipeline.runtime.program import read_tensors
from pipeline.store.samples import Arrays, Sample
from pipeline.verify.program import NAME, as_component, runner_of
from pipeline.verify.replay import Run, feed_of, with_true_rows


class ProgramRuns:
    """Runs one traced program.

    Args:
        whole: The call that was traced.
        traced: What came of that.
        components: The model's.
        metadata: Gives the range of each axis, and the config's limits.
        folder: Holds the program's files.

    Attributes:
        spec: The whole program as one component.
        in_fp32: The components, each in fp32.
        graphs: By name, the program's own.
        tensors: Its constants.
    """

    def __init__(
        self,
        whole: WholeCall,
        traced: TracedProgram,
        components: Collection[ComponentSpec],
        metadata: Metadata,
        folder: Path,
    ) -> None:
        self.whole = whole
        self.traced = traced
        self.components = components
        self.metadata = metadata
        self.spec = as_component(traced.program, components)
        self.in_fp32 = [spec.in_fp32() for spec in components]
        self._spans = folder_spans(folder)
        self.tensors = read_tensors(traced.program, self._spans)
        self.graphs = {name: _run_of(spec, self._spans) for name, spec in traced.program.graphs.items()}

    def rounding_errors(self, sample: Sample, floors: Mapping[str, float]) -> Iterator[dict[str, Errors]]:
        """How far the result moves with the last bits of each component's inputs, and then of its sums."""
        for compute in (jittered, _with_exact_sums):
            try:
                outputs = self.run(sample.inputs, compute)
            except VerificationError:
                continue  # It takes exact values only, as for a mask of floats.
            errors = sampling.errors_of(outputs, sample, floors, strict=True)
            yield {name: compare.as_rounding(error) for name, error in errors.items()}
            if compare.worst_of(errors.values()).relative < sampling.CALM:
                return

    def precision_errors(self, sample: Sample, floors: Mapping[str, float]) -> Iterator[dict[str, Errors]]:
        """How far the result moves in the components' precisions, and with other roundings of their activations."""
        with activations.unrounded():
            narrow = self.run(sample.inputs, precision.emulate, in_fp32=False)
        yield sampling.errors_of(narrow, sample, floors)
        for way in activations.perturbed(sample.outputs.values()) if self.spec.rounds_activations else ():
            with way:
                outputs = self.run(sample.inputs)
            yield sampling.errors_of(outputs, sample, floors)

    def run(self, inputs: Arrays, compute: Compute = precision.recompute, *, in_fp32: bool = True) -> Arrays:
        """As `call`, on inputs that the model takes. So any failure is a `VerificationError`."""
        try:
            return self.call(inputs, compute, in_fp32=in_fp32)
        except (EnginesmithError, *reference.REFUSALS) as error:
            sizes = format_sizes(sizes_of(self.spec.inputs, Sample(inputs, {}).shapes))
            fault = error.headline if isinstance(error, EnginesmithError) else summary(error)
            raise VerificationError(f"{NAME} fails at {sizes}, where PyTorch runs: {fault}") from error

    def call(
        self,
        inputs: Arrays,
        compute: Compute = precision.recompute,
        *,
        in_fp32: bool = True,
        graphs: Mapping[str, Run] | None = None,
    ) -> Arrays:
        """The program's outputs. It raises what the runner and the components do.

        Args:
            inputs: The program's.
            compute: Stands in for each component.
            in_fp32: Whether they compute in fp32, and not in their own precisions.
            graphs: Stand in for some of the program's own.
        """
        program = self.traced.program
        specs = self.in_fp32 if in_fp32 else self.components
        parts = self.whole.subject.parts
        runs = {spec.name: functools.partial(compute, parts[spec.name].module, spec) for spec in specs}
        every: dict[str, Run] = {**runs, **self.graphs, **(graphs or {})}
        runner = runner_of(program, [*specs, *program.graphs.values()], every, self.metadata, self.tensors)
        outputs = runner.run(feed_of(self.spec, Sample(inputs, {})))
        return precision.stored({name: arrays.to_tensor(value) for name, value in outputs.items()})

    def forced(self, sample: Sample, forcing: Forcing) -> Arrays:
        """As `call`, with each selection of rows forced, in the graphs and in the components."""
        selections = self.traced.selections
        with tempfile.TemporaryDirectory() as scratch, ForcingPyTorch(forcing):
            graphs = {}
            before: list[str] = []
            for name, selection in selections.items():
                spec = self.traced.program.graphs[name]
                model = read_graph(spec.onnx, self._spans[spec.onnx])
                force_graph(model, selection.lines, forcing, before)
                before += selection.lines.values()
                path = Path(scratch, spec.onnx)
                path.write_bytes(model.SerializeToString())
                graphs[name] = _run_of(spec, {**self._spans, spec.onnx: Span.of(path)})
            return self.call(sample.inputs, graphs=graphs)


def _run_of(graph: ComponentSpec, spans: Mapping[str, Span]) -> Run:
    engine = OnnxRuntimeBackend().load(graph, graph.onnx, spans, LoadOptions(literal=True, takes_turns=True))
    return with_true_rows(graph, engine.run)


def _with_exact_sums(module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return precision.emulate(module, spec, inputs, arithmetic.ExactSums())
