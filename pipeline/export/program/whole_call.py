"""The call that a program stands for, with its inputs and the range of each of their axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import BATCH
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import axes_of, sizes_of
from pipeline.export import axes, reference
from pipeline.export.axes import Sizes
from pipeline.export.guards import Domain
from pipeline.export.program.refusal import BETWEEN, Untraceable
from pipeline.export.signature import AxisTable, infer_signature
from pipeline.export.summary import ModelSummary
from pipeline.family.end_to_end import EndToEnd
from pipeline.family.recording import Recorded, Recording
from pipeline.family.subject import Subject
from pipeline.wiring import structure
from pipeline.wiring.calls import Call

_NAME = "program"


@dataclass(frozen=True)
class WholeCall:
    """The model's own call, or the wider one of its family."""

    #: Its `sample` gives the inputs, and `call_model` the reference.
    subject: Subject
    #: What is traced, given the inputs and each component's stand-in.
    run: Callable[[Mapping[str, Any], Mapping[str, Call]], Any]
    #: The axes that `sample` takes.
    ranges: Mapping[str, AxisRange]
    #: The inputs that the family says are noise.
    noise: Mapping[str, str]
    batch_size: int
    seed: int

    @property
    def plan(self) -> list[Sizes]:
        return axes.sample_sizes(self.ranges)

    def draw(self, sizes: Sizes, index: int) -> dict[str, Any]:
        reference.seed_everything(self.seed, "program", index)
        return reference.draw(self.subject, self.batch_size, sizes)


@dataclass(frozen=True)
class Interface:
    """What the samples show of a whole call's inputs."""

    #: The call as if it were a component. It has no outputs, since only its trace shows those.
    spec: ComponentSpec
    domain: Domain
    #: The sample at each of the domain's observed sizes.
    samples: list[Recorded]


def whole_call(subject: Subject, summary: ModelSummary, seed: int) -> WholeCall:
    ranges = {axis: summary.ranges[axis] for axis in summary.sampled_axes}
    wider = subject.program
    if not isinstance(wider, EndToEnd):
        return WholeCall(
            subject, lambda inputs, _: reference.call_model(subject, inputs), ranges, {}, summary.batch_size, seed
        )
    if wider.sample is None:
        whole = dataclasses.replace(subject, run=wider.reference)
        return WholeCall(whole, wider.run, ranges, wider.noise, summary.batch_size, seed)
    own = {BATCH: ranges[BATCH]} if summary.has_dynamic_batch else {}
    largest_batch = own[BATCH].max if own else summary.batch_size
    offered = wider.narrowed(ranges, largest_batch) if wider.narrowed else wider.axes
    own |= {axis: axis_range or ranges[axis] for axis, axis_range in offered.items()}
    whole = dataclasses.replace(
        subject, sample=wider.sample, run=wider.reference, stored_sample=None, has_users_sample=False
    )
    return WholeCall(whole, wider.run, own, wider.noise, summary.batch_size, seed)


def interface_of(whole: WholeCall, taken: Mapping[str, AxisRange]) -> Interface:
    """`taken` has the model's axes, whose names a new one must not get."""
    recordings = []
    for index, sizes in enumerate(whole.plan):
        inputs = whole.draw(sizes, index)
        try:
            tensors, arguments = structure.flatten_arguments(inputs)
        except structure.Unsupported as error:
            raise Untraceable(
                f"cannot be traced: the input {error}.", "Pass tensors, or containers of them."
            ) from error
        recordings.append(
            Recording(sizes, inputs, {_NAME: [Recorded(tensors, arguments, tensors, {"constant": None})]})
        )
    samples = [recording.calls[_NAME][0] for recording in recordings]
    _assert_same_constants(samples)
    table = AxisTable(whole.ranges, recordings)
    table.ranges = {**taken, **table.ranges}
    signature = infer_signature(_NAME, recordings, table, "fp32", {})
    shapes = [{name: tensor.shape for name, tensor in sample.inputs.items()} for sample in samples]
    domain = Domain(
        {axis: table.ranges[axis] for axis in axes_of(signature.inputs)},
        signature.derived,
        [sizes_of(signature.inputs, shape) for shape in shapes],
    )
    spec = ComponentSpec(BETWEEN, "", "", "fp32", signature.inputs, (), call=signature.call)
    return Interface(spec, domain, samples)


def _assert_same_constants(samples: Sequence[Recorded]) -> None:
    """The message holds no value, since the bundle stores it."""
    first = samples[0].arguments
    for sample in samples:
        for name in first | sample.arguments:
            if structure.canonical(first.get(name)) != structure.canonical(sample.arguments.get(name)):
                raise Untraceable(
                    f"takes '{name}', which changes from sample to sample, and a program takes only tensors.",
                    "Pass it as a tensor.",
                )
