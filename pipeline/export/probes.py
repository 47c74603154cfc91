"""Comparing a graph with PyTorch at the sizes where one of its guards fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import format_sizes
from pipeline.errors import StageError
from pipeline.export import capture, precision, reference
from pipeline.export.axes import Sizes
from pipeline.export.guards import Probe
from pipeline.family.subject import Subject
from pipeline.store.samples import Sample


def unsampled(probes: Sequence[Probe], observed: Sequence[Sizes]) -> list[Probe]:
    """The probes that verification will not make anyway, and those whose line the user should be shown."""
    return [
        probe
        for probe in probes
        if probe.users_code or not any(probe.sizes.items() <= sizes.items() for sizes in observed)
    ]


def sample_at(
    subject: Subject, spec: ComponentSpec, sizes: Sizes, usual: Sizes, batch_size: int, example: Sample
) -> Sample | None:
    """A call of the component at some sizes: a real one if `sample` can be asked for them, else `example` resized."""
    own_names = {alias: name for name, alias in subject.parts[spec.name].axis_names.items()}
    asked = {own_names.get(axis, axis): size for axis, size in sizes.items()}
    if asked.keys() <= usual.keys():
        reference.seed_everything(0, "probe")
        call = capture.record(subject, reference.draw(subject, batch_size, usual | asked), usual | asked).calls[
            spec.name
        ][0]
        inputs = call.inputs
        outputs = call.outputs
    else:
        inputs = resized(spec, example.inputs, sizes)
        try:
            outputs = precision.recompute(subject.parts[spec.name].module, spec, inputs)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None  # The size is tied to another one, so the model itself never makes this call.
        if any(tensor.isnan().any() for tensor in outputs.values()):
            return None
    return Sample(precision.stored(inputs), precision.stored(outputs), {})


def refusal(spec: ComponentSpec, probe: Probe, fault: str) -> StageError:
    return StageError(
        f"{spec.name} cannot be exported for its whole range: it behaves differently at "
        f"{format_sizes(probe.sizes)}.\n  {probe.line or fault}",
        "Leave that size out of the range under `axes`, or write the branch with torch.where.",
    )


def resized(spec: ComponentSpec, given: Mapping[str, arrays.Tensor], sizes: Sizes) -> dict[str, torch.Tensor]:
    """A component's inputs, cut or repeated along some axes to these sizes."""
    inputs = {}
    for tensor in spec.inputs:
        value = arrays.to_tensor(given[tensor.name])
        for index, axis in enumerate(tensor.shape):
            if isinstance(axis, str) and axis in sizes:
                value = value.index_select(index, torch.arange(sizes[axis]) % value.shape[index])
        inputs[tensor.name] = value
    return inputs
