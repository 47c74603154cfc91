"""All that the pipeline learns from running a model: its components' signatures, digests and reference samples."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pipeline.config import Config
from pipeline.contract.components import ComponentSpec
from pipeline.contract.manifest import MANIFEST_FILE
from pipeline.contract.metadata import BATCH, METADATA_FILE, RESERVED_KEYS
from pipeline.contract.profiles import AxisRange
from pipeline.contract.program import NoProgram
from pipeline.contract.tensors import format_shape
from pipeline.errors import InputError, listing, nearest
from pipeline.export import mixed_precision
from pipeline.export.capture import record_range, shapes_of
from pipeline.export.fingerprint import Fingerprint
from pipeline.export.purity import assert_pure
from pipeline.export.reference import draw, seed_everything
from pipeline.export.rows import rows_are_independent
from pipeline.export.sampling import blank_outputs_in, write_made_up_samples, write_samples_of
from pipeline.export.signature import AxisTable, Signature, infer_signature
from pipeline.export.state.explicit import state_tensors
from pipeline.export.state.wide import with_wide_state
from pipeline.export.summary import ComponentSummary, ModelSummary
from pipeline.export.synthetic import stored_recordings
from pipeline.family.end_to_end import EndToEnd
from pipeline.family.recording import Recorded, Recording
from pipeline.family.subject import Subject
from pipeline.wiring.weights import METADATA_KEY, weight_checks

logger = logging.getLogger(__name__)


def survey(
    subject: Subject,
    prints: Mapping[str | None, Fingerprint],
    config: Config,
    folder: Path,
    examples: Callable[[Mapping[str, AxisRange]], Sequence[Mapping[str, object]]] | None = None,
) -> tuple[ModelSummary, list[Recording]]:
    """Write each component's samples into a folder, and return what was found.

    `examples` gives the user's data within some ranges. With it, modules that overflow in fp16 are kept in fp32.
    """
    for key in ("precision", "quantize"):
        _assert_components(subject, key, getattr(config, key))
    mixed_precision.assert_patterns_match(config.quality.keep, subject)
    precisions = _precisions(subject, config.precision)
    batch_size = config.batch.opt
    is_dynamic = config.batch.min < config.batch.max
    if is_dynamic and subject.static_batch:
        raise InputError(
            "batch_size is a range, but this model's engines take one batch size.",
            "Give one size, or list several under matrix.batch_size for a bundle of each.",
        )
    ranges, recordings = record_range(subject, config.model_axes, config.batch, config.seed)
    _assert_sizes_are_used(subject, config, recordings)
    table = AxisTable(ranges, recordings)
    signatures = {
        name: infer_signature(name, recordings, table, precisions[name], part.axis_names, part.occasional_axis)
        for name, part in subject.parts.items()
    }
    specs: mixed_precision.Specs = {
        name: _spec(subject, name, signatures[name], precisions[name], prints[name], config) for name in subject.parts
    }
    specs = {name: with_wide_state(subject, spec, recordings[0]) for name, spec in specs.items()}
    if examples:
        watched = [*(recording.inputs for recording in recordings), *examples(table.ranges)]
        specs, overflowing = mixed_precision.without_overflow(subject, specs, watched)
        if overflowing:
            logger.warning("the model would overflow in fp16, so it computes %s in fp32", listing(overflowing))
    components = {}
    for name, part in subject.parts.items():
        calls = _worth_keeping(name, recordings)
        seed_everything(config.seed, "replay")
        assert_pure(name, part.module, calls)
        # A wiring of the recipe's own fixes its components' dtypes.
        may_widen = "paths" in subject.wiring and not part.interface
        spec = write_samples_of(specs[name], part.module, calls, folder, may_widen=may_widen)
        components[name] = ComponentSummary(
            spec=spec,
            structure=prints[name].structure,
            derived=list(signatures[name].derived),
            shapes=[{key: list(value.shape) for key, value in call.inputs.items()} for call in calls],
            has_independent_rows=is_dynamic and rows_are_independent(spec, part.module, calls),
            parameters=sum(parameter.numel() for parameter in part.module.parameters()),
            blank_outputs=blank_outputs_in(calls),
        )
    is_private = _hide_real_samples(subject, recordings, components, config, folder)
    used = set(precisions.values())
    tensors = (*subject.model.parameters(), *subject.model.buffers())
    found = ModelSummary(
        components=components,
        ranges=dict(table.ranges),
        sampled_axes=list(ranges),
        batch_size=batch_size,
        has_dynamic_batch=is_dynamic,
        precision=config.precision.get("default") or (used.pop() if len(used) == 1 else subject.precision),
        wiring=dict(subject.wiring),
        described=_described(subject, recordings[0], batch_size, precisions),
        files=_write_files(subject, components, folder),
        size=sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        weights_digest=prints[None].weights,
        wide=mixed_precision.wide_names(subject, specs),
        pins=config.quality.keep,
        has_private_sample=is_private,
        is_end_to_end=isinstance(subject.program, EndToEnd),
        no_program=subject.program if isinstance(subject.program, NoProgram) else None,
    )
    return found, recordings


def _hide_real_samples(
    subject: Subject,
    recordings: Sequence[Recording],
    components: Mapping[str, ComponentSummary],
    config: Config,
    folder: Path,
) -> bool:
    """Store made-up samples where the real ones may be the user's data. Returns whether they may."""
    chosen = config.verify.model_dump(exclude_none=True)
    is_stored = False
    for stored in stored_recordings(subject, recordings, config.batch.opt, config.seed):
        if stored is recordings:
            return False
        served = [
            write_made_up_samples(components[name].spec, part.module, _worth_keeping(name, stored), folder, chosen)
            for name, part in subject.parts.items()
        ]
        is_stored = True
        if all(served):
            break
    # Where none served, the precision is too narrow for all that was tried, and verification says so.
    if not is_stored:
        raise InputError(
            "a bundle stores samples, and yours may be private. The model fails on made-up values of their kind, or "
            "gives other shapes for them.",
            "Give `sample` as a function that draws valid inputs from torch's "
            "generators, such as torch.rand, and your real inputs as `data`.",
        )
    return True


def _spec(
    subject: Subject, name: str, signature: Signature, precision: str, fingerprint: Fingerprint, config: Config
) -> ComponentSpec:
    part = subject.parts[name]
    spec = ComponentSpec(
        name=name,
        onnx=part.onnx.format(name=name, precision=precision),
        engine=part.engine.format(name=name, precision=precision),
        precision=precision,
        inputs=signature.inputs,
        outputs=signature.outputs,
        samples=f"{name}.samples.safetensors",
        weights_digest=fingerprint.weights,
        call=signature.call,
        quantization=config.format_of(name),
    )
    if part.interface:
        spec = part.interface(spec)
    return mixed_precision.with_pins(subject, spec, config.quality.keep)


def _write_files(subject: Subject, components: Mapping[str, ComponentSummary], folder: Path) -> list[str]:
    taken = {METADATA_FILE, MANIFEST_FILE, *(path.name for path in folder.iterdir())}
    taken |= {
        file + end
        for component in components.values()
        for file in (component.spec.onnx, component.spec.engine)
        for end in ("", ".data")
    }
    for name, data in subject.files.items():
        if name in taken or Path(name).name != name:
            raise InputError(f"the recipe gives the file {name}, a name that a bundle cannot hold.", "Rename it.")
        if callable(data):
            data(folder / name)
        else:
            (folder / name).write_bytes(data)
    return sorted(subject.files)


def _described(subject: Subject, usual: Recording, batch_size: int, precisions: Mapping[str, str]) -> dict[str, object]:
    own = dict(subject.describe(usual, batch_size, precisions)) if subject.describe else {}
    if taken := sorted(own.keys() & RESERVED_KEYS):
        raise InputError(f"the recipe gives the metadata key {taken[0]}, which is enginesmith's.", "Rename it.")
    own |= {"reference": subject.reference} if subject.reference else {}
    modules = {name: part.module for name, part in subject.parts.items()}
    return own | {METADATA_KEY: weight_checks(subject.model, modules, state_tensors(subject))}


def _assert_sizes_are_used(subject: Subject, config: Config, recordings: Sequence[Recording]) -> None:
    """If `sample` ignores a size, the metadata would promise shapes that no engine takes."""

    def shapes(recording: Recording) -> list[list[tuple[int, ...]]]:
        calls = (call for made in recording.calls.values() for call in made)
        return [shapes_of(recording.inputs), *(shapes_of(call.inputs) for call in calls)]

    for name in config.model_axes:
        pairs = [
            (one, other)
            for one, other in itertools.combinations(recordings, 2)
            if [axis for axis, size in one.sizes.items() if size != other.sizes[axis]] == [name]
        ]
        if pairs and all(shapes(one) == shapes(other) for one, other in pairs):
            raise InputError(
                f"the config has axes.{name}, but no tensor's shape changes with it.",
                f"Use {name} in sample, or remove the axis.",
            )
    batch = config.batch
    usual = shapes_of(recordings[0].inputs)
    other = next(size for size in (batch.min, batch.max, 1, 2) if size != batch.opt)
    sizes = {name: size for name, size in recordings[0].sizes.items() if name != BATCH or name in subject.axes}
    ignored = batch.min < batch.max or (batch.opt > 1 and not any(batch.opt in shape[:2] for shape in usual))
    if ignored and shapes_of(draw(subject, other, sizes)) == usual:
        raise InputError(
            f"batch_size is {batch if batch.min < batch.max else batch.opt}, but sample gives the same shapes "
            f"for any batch: {listing(map(format_shape, usual), 4)}.",
            "Set batch_size to the one that the model takes, or have sample use its first argument as the batch.",
        )


def _assert_components(subject: Subject, key: str, chosen: Mapping[str, str]) -> None:
    for name in chosen:
        if name != "default" and name not in subject.parts:
            raise InputError(
                f"the config sets {key}.{name}, but there is no such component.{nearest(name, subject.parts)}",
                f"The components are {', '.join(subject.parts)}.",
            )


def _precisions(subject: Subject, chosen: Mapping[str, str]) -> dict[str, str]:
    default = chosen.get("default", subject.precision)
    # A part that stays in fp32 does so for its range, which tf32 has too.
    own = {name: None if default == "tf32" else part.precision for name, part in subject.parts.items()}
    return {name: chosen.get(name) or own[name] or default for name in subject.parts}


def _worth_keeping(name: str, recordings: Sequence[Recording]) -> list[Recorded]:
    """Of a component that a forward calls many times: the first and last call, and one of each other shape."""
    kept = []
    for recording in recordings:
        calls = recording.calls[name]
        shapes = []
        for index, call in enumerate(calls):
            shape = [tensor.shape for tensor in call.inputs.values()]
            if shape not in shapes or index == len(calls) - 1:
                kept.append(call)
            shapes.append(shape)
    return kept
