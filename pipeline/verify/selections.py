"""Comparing a padded graph with PyTorch where its selections find nothing, and where they find something.

The samples may show only one of these: a trained detector finds nothing in noise.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from pipeline import compare
from pipeline.backends.graphs import read_graph
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.contract.tensors import TensorSpec, sizes_of
from pipeline.errors import EnginesmithError, InputError, VerificationError
from pipeline.export import precision
from pipeline.export.guards import spread
from pipeline.export.layout import Layout
from pipeline.export.padding.forcing import Forced, Forcing, ForcingPyTorch, force_graph
from pipeline.export.padding.questions import CountingMasks
from pipeline.export.ranking.components import ranked
from pipeline.export.reference import REFUSALS
from pipeline.runtime.values import has_failed
from pipeline.store.samples import Arrays, Sample
from pipeline.verify.gate import make_gate
from pipeline.verify.proof import run_with_model_weights
from pipeline.verify.replay import feed_of, own_errors

logger = logging.getLogger(__name__)

#: How many rows a selection that finds nothing is made to give. The next is for results beyond `max_results`.
_FEW = (7, 1)
#: Of a line that runs several times, so many runs are each emptied alone.
_MOST_RUNS = 4


@dataclass(frozen=True)
class Selecting:
    """A component or a program that selects rows, with what runs it on a sample's inputs."""

    spec: ComponentSpec
    #: The lines of its graph's selections, and those that ask whether anything was found.
    lines: Sequence[str]
    branches: Sequence[str]
    in_pytorch: Callable[[Sample], Arrays]
    in_graph: Callable[[Sample, Forcing], Arrays]
    #: Gives a sample with the other rows that its near ties allow.
    with_ties: Callable[[Sample], Sample]
    #: Whether it is a program with a component that has padded outputs.
    takes_padded_rows: bool = False


def assert_results_fit(name: str, outputs: Sequence[TensorSpec], samples: Sequence[Sample]) -> None:
    """Raise `InputError` if PyTorch gives more rows for a sample than a padded output holds."""
    for output in outputs:
        if output.padding is None:
            continue
        dimension = output.padding.dimension
        count = max(_shape_in(sample, output.name)[dimension] for sample in samples)
        if count > int(output.shape[dimension]):
            raise InputError(
                f"{name} has {count} results for one of its samples, but max_results is {output.shape[dimension]}.",
                f"Set max_results to {count} or more, or have the model keep only its best rows.",
            )


def _shape_in(sample: Sample, name: str) -> Sequence[int]:
    return sample.subsets[name].shape if name in sample.subsets else sample.outputs[name].shape


def verify_selections(
    spec: ComponentSpec,
    graph: Path,
    module: nn.Module,
    layout: Layout,
    samples: Sequence[Sample],
    chosen: Mapping[str, float],
) -> None:
    """`compare_selections`, for a component's fp32 graph."""

    def in_pytorch(sample: Sample) -> Arrays:
        return precision.stored(precision.recompute(module, spec, sample.inputs))

    def in_graph(sample: Sample, forcing: Forcing) -> Arrays:
        model = read_graph(spec.onnx, Span.of(graph))
        force_graph(model, layout.selections.lines, forcing)
        return run_with_model_weights(spec, model, module, layout.slots)(feed_of(spec, sample))

    lines = list(layout.selections.lines.values())
    selecting = Selecting(
        spec, lines, layout.selections.branches, in_pytorch, in_graph, lambda sample: ranked(spec, module, [sample])[0]
    )
    compare_selections(selecting, samples, chosen)
    if any(_is_always_empty(output, samples) for output in spec.outputs):
        logger.warning(
            "%s finds nothing in its samples. Its graph was compared on rows that it was made to select, but its "
            "engine only on finding nothing too. Have `sample` give inputs in which it finds something.",
            spec.name,
        )


def compare_selections(selecting: Selecting, samples: Sequence[Sample], chosen: Mapping[str, float]) -> None:
    """Make the graph and PyTorch select some rows, and then none, whatever their masks say, and compare them.

    Raises:
        VerificationError: They differ, or there is no way to see a result.
    """
    questions = CountingMasks([*selecting.branches, *selecting.lines])
    with questions:
        _compare(selecting, samples, chosen, questions)


def _compare(
    selecting: Selecting, samples: Sequence[Sample], chosen: Mapping[str, float], questions: CountingMasks
) -> None:
    name = selecting.spec.name
    sample = max(samples, key=lambda sample: sum(value.size for value in sample.outputs.values()))
    comparison = _Comparison(selecting, sample, samples, chosen)
    watch = ForcingPyTorch({}, otherwise=_FEW[0])
    # A selection that only steers a branch is not in the graph. Nor is one in a program's component.
    if selecting.branches or selecting.takes_padded_rows:
        comparison.expected(watch)
    groups = _with_equal_masks([*selecting.lines, *watch.lines], watch)
    # The graph uses a mask as it is if the code only asks `mask.any()`, and selects no rows with it.
    groups = [group for group in groups if not set(group) <= questions.asked - set(selecting.lines)]
    lines = [line for group in groups for line in group]
    unseen = [output.name for output in selecting.spec.outputs if _is_always_empty(output, samples)]
    some = _compare_some(comparison, lines, unseen)
    if unseen and some is None:
        raise VerificationError(
            f"{name} cannot be verified: '{unseen[0]}' is empty for every sample, and PyTorch gives nothing or fails "
            "on the rows that the model's own conditions leave out.",
            "Have `sample` give inputs for which the model finds something.",
        )
    emptied: list[Forcing] = [dict.fromkeys(lines, ("none",))]
    if selecting.branches:
        emptied += _emptied_alone(groups, selecting.lines, watch, some or {})
    for forcing in emptied:
        fault = comparison.fault_without_rows({**(some or {}), **forcing})
        if fault and selecting.branches:
            places = "".join(f"\n  {line}" for line in dict.fromkeys(selecting.branches))
            raise VerificationError(
                f"{name} cannot be exported: where it finds nothing, it does not give what its usual code would on no "
                f"rows ({fault}).{places}",
                "Give empty tensors there, or write that branch with torch.where.",
            )
        if fault:
            raise VerificationError(
                f"{name} does not match PyTorch where it finds nothing, in {fault}.",
                "Rewrite the code after its selections, or leave it out with `components`.",
            )


def _with_equal_masks(lines: Sequence[str], watch: ForcingPyTorch) -> list[list[str]]:
    """The lines in groups that are emptied together, since the code may compute one mask on several."""
    groups: dict[object, list[str]] = {}
    for line in dict.fromkeys(lines):
        groups.setdefault(watch.masks_of(line) or line, []).append(line)
    return list(groups.values())


def _emptied_alone(
    groups: Sequence[Sequence[str]], in_graph: Sequence[str], watch: ForcingPyTorch, some: Forcing
) -> Iterator[Forcing]:
    """Each group, and single runs of a line. Only then does it show what fails on no rows outside a branch."""
    for group in groups:
        if len(groups) > 1:
            yield dict.fromkeys(group, ("none",))
        if len(group) > 1:
            continue
        (line,) = group
        runs = watch.runs_of(line)
        total = watch.lines.count(line)
        # The graph's selections must be known to stand for PyTorch's, one by one.
        if runs < 2 or total % runs or in_graph.count(line) not in (0, total):
            continue
        each_run = total // runs
        for run in spread(range(runs), _MOST_RUNS):
            turns: list[Forced] = list(some.get(line, [None])) * total
            turns[run * each_run : (run + 1) * each_run] = ["none"] * each_run
            yield {line: turns}


def _compare_some(comparison: _Comparison, lines: Sequence[str], unseen: Sequence[str]) -> Forcing | None:
    """Returns what makes each selection give rows, or `None` if PyTorch then has none for an `unseen` output."""
    for few in _FEW:
        forcing: Forcing = dict.fromkeys(lines, (few,))
        mode = ForcingPyTorch(forcing)
        expected = comparison.expected(mode)
        if expected is None or not all(expected[name].size for name in unseen):
            continue
        if not mode.has_changed:
            return {}
        if any(_overflows(output, expected) for output in comparison.selecting.spec.outputs):
            continue
        fault = comparison.fault(forcing, expected)
        if fault:
            raise VerificationError(
                f"{comparison.selecting.spec.name} does not match PyTorch where each selection is made to give rows, "
                f"in {fault}.",
                "Rewrite the part that differs, or have `sample` give inputs for which the model finds something.",
            )
        return forcing
    return None


def _is_always_empty(output: TensorSpec, samples: Sequence[Sample]) -> bool:
    return output.padding is not None and not any(sample.outputs[output.name].size for sample in samples)


def _overflows(output: TensorSpec, expected: Arrays) -> bool:
    if output.padding is None:
        return False
    return expected[output.name].shape[output.padding.dimension] > int(output.shape[output.padding.dimension])


@dataclass(frozen=True)
class _Comparison:
    selecting: Selecting
    sample: Sample
    samples: Sequence[Sample]
    chosen: Mapping[str, float]

    def expected(self, mode: ForcingPyTorch) -> Arrays | None:
        """`None` if PyTorch fails or gives NaN."""
        try:
            with mode:
                outputs = self.selecting.in_pytorch(self.sample)
        except (EnginesmithError, ZeroDivisionError, *REFUSALS):
            return None
        return None if any(np.isnan(output).any() for output in outputs.values()) else outputs

    def fault(self, forcing: Forcing, expected: Arrays) -> str | None:
        spec = self.selecting.spec
        try:
            actual = self.selecting.in_graph(self.sample, forcing)
        except EnginesmithError as error:
            return error.headline
        if actual.keys() != expected.keys():
            return f"its outputs, which are {list(expected)}"
        floors = compare.noise_floors([expected, *(sample.outputs for sample in self.samples)])
        gate = make_gate("fp32", floors, own_errors(spec, self.samples), self.chosen)
        sizes = sizes_of(spec.inputs, self.sample.shapes)
        if not gate.fault([gate.measure(sizes, actual, expected)]):
            return None
        # Each run of the search for ties must start at a line's first turn, also where the model leaves a loop early.
        one_run = ForcingPyTorch(forcing)
        self.expected(one_run)
        with ForcingPyTorch({line: turns[: one_run.lines.count(line) or None] for line, turns in forcing.items()}):
            reference = self.selecting.with_ties(Sample(self.sample.inputs, expected))
        return gate.fault([gate.measure_against(sizes, actual, reference)])

    def fault_without_rows(self, forcing: Forcing) -> str | None:
        """Where PyTorch has no answer, the graph must not make one up."""
        expected = self.expected(ForcingPyTorch(forcing))
        if expected is not None:
            return self.fault(forcing, expected)
        try:
            actual = self.selecting.in_graph(self.sample, forcing)
        except EnginesmithError:
            return None
        if any(map(has_failed, actual.values())) or not any(value.size for value in actual.values()):
            return None
        return "a call that has no result in PyTorch"
