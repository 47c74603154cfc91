"""From a component's recorded calls to the samples that its bundle holds, with PyTorch's own error on each."""

from __future__ import annotations

import dataclasses
import logging
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pipeline import compare
from pipeline.backends import arrays
from pipeline.compare import Errors
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.errors import StageError, summary
from pipeline.export import activations, arithmetic, precision, reference
from pipeline.export.frames import blame
from pipeline.export.ranking.components import ranked, with_tied_labels
from pipeline.export.ranking.decisions import Watch
from pipeline.export.reference import REFUSALS
from pipeline.export.sample_budget import with_small_inputs, with_small_outputs
from pipeline.export.summary import whole_samples_file
from pipeline.family.recording import Recorded
from pipeline.measures.blank import blank_outputs
from pipeline.measures.matching import errors_in, match
from pipeline.pace import counted
from pipeline.store.samples import Arrays, Sample, read_samples, write_samples

logger = logging.getLogger(__name__)

#: A model that answers jitter with a smaller relative error than this is far from needing wider limits.
CALM = 5e-6
#: Of a component with more parameters, only the largest call is asked that.
_LARGE = 1 << 28


def write_samples_of(
    spec: ComponentSpec, module: nn.Module, calls: Sequence[Recorded], folder: Path, *, may_widen: bool
) -> ComponentSpec:
    """Write a component's samples, and return its spec. With `may_widen`, that may have more inputs in fp32.

    Where those are not the calls themselves, the calls are written too, for the export's proof. That one has the
    model, and so finds PyTorch's own error in fp32 itself, if it needs it.
    """
    tensors = (*calls[0].inputs.values(), *module.parameters(), *module.buffers())
    has_float64 = torch.float64 in {tensor.dtype for tensor in tensors}
    whole: Sequence[Sample] = _distinct(
        [Sample(precision.stored(call.inputs), precision.stored(call.outputs)) for call in calls]
    )
    if has_float64:
        whole = _with_errors(_with_precision_errors, spec.in_fp32(), module, whole)
    samples = with_small_inputs(
        spec.name, lambda inputs: precision.stored(precision.recompute(module, spec, inputs)), whole
    )
    if spec.precision != "fp32":
        samples = _with_errors(_with_precision_errors, spec, module, samples)
        spec, samples = _keep_inputs_in_fp32(spec, module, samples) if may_widen else (spec, samples)
    elif samples is not whole:
        samples = _with_errors(_with_precision_errors if has_float64 else _with_rounding_errors, spec, module, samples)
    elif not has_float64:
        samples = whole = _with_errors(_with_rounding_errors, spec, module, whole)
    if samples is not whole and not has_float64 and any(sample.rankings for sample in samples):
        whole = ranked(spec.in_fp32(), module, whole)
    write_samples(folder / str(spec.samples), samples := with_small_outputs(samples))
    if samples is not whole:
        write_samples(folder / whole_samples_file(spec.name), whole)
    return spec


def blank_outputs_in(calls: Sequence[Recorded]) -> list[str]:
    """The outputs that show nothing in any of a component's calls."""
    return blank_outputs([precision.stored(call.outputs) for call in calls])


def _with_errors(
    add_errors: Callable[[ComponentSpec, nn.Module, Sequence[Sample]], list[Sample]],
    spec: ComponentSpec,
    module: nn.Module,
    samples: Sequence[Sample],
) -> list[Sample]:
    """Where outputs turn out to be ranked, the errors are found again, so that no swap of rows counts as one."""
    samples = with_tied_labels(spec, module, samples)
    with Watch() as watch:
        noted = add_errors(spec, module, samples)
    with_ties = ranked(spec, module, samples) if watch.has_ranking else samples
    return add_errors(spec, module, with_ties) if any(sample.rankings for sample in with_ties) else noted


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    """A component that no axis reaches may get the same call at several sizes of the model. One of those is enough."""

    def same(one: Arrays, other: Arrays) -> bool:
        return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)

    kept: list[Sample] = []
    for sample in samples:
        if not any(same(sample.inputs, other.inputs) and same(sample.outputs, other.outputs) for other in kept):
            kept.append(sample)
    return kept


def write_made_up_samples(
    spec: ComponentSpec, module: nn.Module, calls: Sequence[Recorded], folder: Path, chosen: Mapping[str, float]
) -> bool:
    """Put made-up calls in place of a component's real samples, which stay in the cache for the export's proof.

    Returns whether they can serve, which they cannot if PyTorch itself misses its limits on them.
    """
    stored = folder / str(spec.samples)
    whole = folder / whole_samples_file(spec.name)
    if not whole.exists():
        stored.rename(whole)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_samples_of(spec, module, calls, Path(scratch), may_widen=False)
        Path(scratch, stored.name).replace(stored)
    own = compare.worst_of(map(_own, read_samples(Span.of(stored))))
    return not compare.limits_for(spec.precision, own, chosen).breach(own)


def rewrite_samples(spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample], folder: Path) -> list[Sample]:
    """Write samples with the same inputs, and the outputs that the module gives now.

    Returns them whole, and with no activation quantized. What quantizing those adds counts as PyTorch's own error.
    Beside that, its error in fp32 is nothing, and is left out.
    """

    def again(sample: Sample) -> Sample:
        outputs = precision.stored(precision.recompute(module, spec, sample.inputs))
        return Sample(sample.inputs, outputs, periods=sample.periods)

    def rounded(plain: Sample, sample: Sample) -> Sample:
        errors = [errors_of(plain.outputs, sample, floors)]
        for way in activations.perturbed(plain.outputs.values()):
            with way:
                errors.append(errors_of(again(plain).outputs, sample, floors))
        return with_own_errors(
            sample, *errors, {name: Errors.from_json(stored_errors) for name, stored_errors in plain.own_errors.items()}
        )

    def with_ties(computed_as: ComponentSpec, plain: Sequence[Sample]) -> list[Sample]:
        labelled = with_tied_labels(computed_as, module, plain)
        return list(ranked(computed_as, module, labelled) if watch.has_ranking else labelled)

    with_errors = _with_rounding_errors if spec.precision == "fp32" else _with_precision_errors
    with activations.unrounded(), Watch() as watch:
        plain_samples = list(map(again, samples))
    with activations.unrounded():
        unrounded = with_ties(spec.unrounded(), plain_samples)
        if spec.precision != "fp32" or not spec.rounds_activations:
            unrounded = with_errors(spec, module, unrounded)
    floors = _floors(unrounded)
    stored = unrounded
    if spec.rounds_activations:
        stored = list(map(rounded, unrounded, with_ties(spec, list(map(again, samples)))))
    write_samples(folder / str(spec.samples), with_small_outputs(stored))
    return unrounded


def with_rounding_error(spec: ComponentSpec, module: nn.Module, floors: Mapping[str, float], sample: Sample) -> Sample:
    """A sample with PyTorch's own error in fp32. `floors` are those of all the component's samples."""
    return with_own_errors(
        sample, _by_jitter(spec, module, sample, floors), _by_exact_sums(spec, module, sample, floors)
    )


def _with_rounding_errors(spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample]) -> list[Sample]:
    """PyTorch's own error in fp32. Some models magnify rounding: wav2vec2 on long clips, others at a few tokens."""
    floors = _floors(samples)
    is_large = sum(parameter.numel() for parameter in module.parameters()) > _LARGE
    scouts = [max(samples, key=lambda sample: _size(sample.inputs))] if is_large else samples
    scouted = {id(scout): _by_jitter(spec, module, scout, floors) for scout in scouts}
    if (
        compare.worst_of(output_errors for errors in scouted.values() for output_errors in errors.values()).relative
        < CALM
    ):
        return list(samples)
    return [
        with_own_errors(
            sample,
            scouted.get(id(sample)) or _by_jitter(spec, module, sample, floors),
            _by_exact_sums(spec, module, sample, floors),
        )
        for sample in samples
    ]


def _by_jitter(
    spec: ComponentSpec, module: nn.Module, sample: Sample, floors: Mapping[str, float]
) -> dict[str, Errors]:
    inputs = reference.jittered({name: arrays.to_tensor(array) for name, array in sample.inputs.items()})
    return _moved(spec, module, inputs, arithmetic.JitteredLookups(), sample, floors)


def _by_exact_sums(
    spec: ComponentSpec, module: nn.Module, sample: Sample, floors: Mapping[str, float]
) -> dict[str, Errors]:
    return _moved(spec, module, sample.inputs, arithmetic.ExactSums(), sample, floors)


def _moved(
    spec: ComponentSpec,
    module: nn.Module,
    inputs: Mapping[str, arrays.Tensor],
    mode: TorchFunctionMode,
    sample: Sample,
    floors: Mapping[str, float],
) -> dict[str, Errors]:
    """How far the result lies from the sample's, on these inputs and under this mode."""
    try:
        outputs = precision.stored(precision.emulate(module, spec.in_fp32(), inputs, mode))
    except REFUSALS:
        return {}  # It takes exact values only, as for a mask of floats.
    errors = errors_of(outputs, sample, floors, strict=True)
    return {name: compare.as_rounding(error) for name, error in errors.items()}


def _with_precision_errors(spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample]) -> list[Sample]:
    """PyTorch's own error in the component's precision, where that is narrower than the model's."""
    floors = _floors(samples)
    noted = []
    for sample in counted(samples, f"samples of {spec.name} run in {spec.precision}"):
        try:
            outputs = precision.emulate(module, spec, sample.inputs)
        except (RuntimeError, TypeError, ValueError) as error:
            remedy = f"Set precision.{spec.name} to fp32." if spec.precision != "fp32" else "No engine has float64."
            raise StageError(
                f"{spec.name} does not run in {spec.precision} in PyTorch: {summary(error)}{blame(error)}", remedy
            ) from error
        outputs_here = {name: arrays.to_numpy(tensor) for name, tensor in outputs.items()}
        errors = errors_of(outputs_here, sample, floors, strict=spec.precision == "fp32")
        suspect = [name for name in errors if spec.precision == "fp16" and errors[name].worst > precision.SUSPECT]
        if suspect and precision.first_overflow(module, spec, sample.inputs)[1]:
            errors |= dict.fromkeys(suspect, Errors(math.inf, math.inf, 0.0))
        noted.append(with_own_errors(sample, errors))
    return noted


def _keep_inputs_in_fp32(
    spec: ComponentSpec, module: nn.Module, samples: Sequence[Sample]
) -> tuple[ComponentSpec, Sequence[Sample]]:
    """Leave an input wide, such as a timestep, if its rounding alone passes the least limits and causes most error."""
    limits = compare.limits_for(spec.precision)
    floors = _floors(samples)
    worst = max(samples, key=lambda sample: _own(sample).relative)

    def is_harmed(name: str, dtype: str) -> bool:
        rounded = {**worst.inputs, name: arrays.cast(worst.inputs[name], dtype).astype(np.float32)}
        try:
            outputs = precision.stored(precision.recompute(module, spec, rounded))
        except REFUSALS:
            return True
        return any(map(limits.breach, errors_of(outputs, worst, floors).values()))

    narrow = [
        tensor for tensor in spec.inputs if tensor.dtype in ("float16", "bfloat16") and limits.breach(_own(worst))
    ]
    if not (harmed := [tensor.name for tensor in narrow if is_harmed(tensor.name, tensor.dtype)]):
        return spec, samples
    inputs = (
        dataclasses.replace(tensor, dtype="float32") if tensor.name in harmed else tensor for tensor in spec.inputs
    )
    wider = dataclasses.replace(spec, inputs=tuple(inputs))
    try:
        if not _own(*_with_precision_errors(wider, module, [worst])).relative < _own(worst).relative / 2:
            return spec, samples
    except StageError:
        return spec, samples
    logger.warning("%s takes %s in fp32, since %s would spoil its result", spec.name, ", ".join(harmed), spec.precision)
    return wider, _with_precision_errors(wider, module, samples)


def _size(values: Arrays) -> int:
    return sum(value.size for value in values.values())


def _floors(samples: Sequence[Sample]) -> dict[str, float]:
    return compare.noise_floors([sample.outputs for sample in samples])


def errors_of(
    outputs: Arrays, sample: Sample, floors: Mapping[str, float], *, strict: bool = False
) -> dict[str, Errors]:
    names = sorted(outputs.keys() & sample.outputs.keys())
    matched = match(outputs, sample)
    return {name: errors_in(matched, name, sample, floors[name], strict=strict) for name in names}


def with_own_errors(sample: Sample, *found: Mapping[str, Errors]) -> Sample:
    """With the worst that was found of each output."""
    worst = {
        name: compare.worst_of(errors[name] for errors in found if name in errors) for some in found for name in some
    }
    return dataclasses.replace(sample, own_errors={name: errors.to_json() for name, errors in worst.items()})


def _own(sample: Sample) -> Errors:
    return compare.worst_of(map(Errors.from_json, sample.own_errors.values()))
