"""What changed between two bundles, and whether a caller of the old one would break."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.contract.bundle import Contents
from pipeline.contract.deployment import BINDING_KEYS
from pipeline.contract.manifest import BuiltComponent, Manifest, Target
from pipeline.contract.memory import BundleMemory, EngineMemory, format_bytes
from pipeline.contract.metadata import RESERVED_KEYS, key_of_axis
from pipeline.contract.profiles import AxisRange
from pipeline.contract.program import NoProgram, Program
from pipeline.contract.tensors import TensorSpec, format_shape
from pipeline.family.changes import Finding, compare_labels, differ
from pipeline.family.protocol import RuntimeHalf
from pipeline.runtime.meaning import compare_carried, compare_valid_values

Dimension = int | str
Ranges = Mapping[str, AxisRange]
#: The keys of the metadata on which callers rely. Each may be added, but not changed or removed.
_PROMISES = (*BINDING_KEYS, "any_batch")


@dataclass(frozen=True)
class Change:
    component: str | None
    #: Such as tensors, profile, weights or target; or a recipe's own, such as labels or cameras.
    kind: str
    detail: str
    breaking: bool


def compare_bundles(old: Contents, new: Contents, half: RuntimeHalf | None = None) -> list[Change]:
    """Every change, those that break callers first. `half` is the old one's family's, which knows its model files."""
    changes = [
        Change(None, *finding)
        for finding in (*compare_carried(old, new, half), *_bundle(old, new), *_program(old, new))
    ]
    for name in {**old.components, **new.components}:
        if name not in new.components:
            changes.append(Change(name, "components", "it was removed", True))
        elif name not in old.components:
            changes.append(Change(name, "components", "it was added", False))
        else:
            changes += [Change(name, *finding) for finding in _component(name, old, new)]
    return sorted(changes, key=lambda change: not change.breaking)


def _manifest(contents: Contents) -> Manifest:
    assert contents.manifest is not None
    return contents.manifest


def _bundle(old: Contents, new: Contents) -> Iterator[Finding]:
    before = _manifest(old)
    after = _manifest(new)
    yield from _target(before.target, after.target)
    yield from differ("verification", "level", before.verification, after.verification)
    qualities = [
        manifest.quality and f"{manifest.quality['value']:.4f} ({manifest.quality['measure']})"
        for manifest in (before, after)
    ]
    yield from differ("verification", "quality", qualities[0], qualities[1])
    yield from _memory(before.gpu_memory, after.gpu_memory, {"total": "in all", "kv_cache": "of the KV cache"})
    yield from differ("weights", "model digest", before.model_digest, after.model_digest)
    tools = [bundle.metadata.tools for bundle in (old, new)]
    for name in sorted({*tools[0], *tools[1]}):
        yield from differ("tools", name, tools[0].get(name), tools[1].get(name))
    axes = {
        key_of_axis(bundle.metadata.recipe, axis)
        for bundle in (old, new)
        for spec in bundle.components.values()
        for axis in bundle.metadata.ranges_of(spec.inputs)
    }
    told_elsewhere = axes | RESERVED_KEYS - {*BINDING_KEYS, "recipe", "model_source", "verify"}
    told_elsewhere |= {"batch_size"} if new.metadata.dynamic_batch else set()
    then = list(old.metadata.independent_rows)
    later = list(new.metadata.independent_rows)
    yield from differ("metadata", "components that a server may batch", then, later, not {*then} <= {*later})
    for key in sorted({*old.metadata, *new.metadata} - told_elsewhere):
        breaking = key in _PROMISES and key in old.metadata and not _kept(old.metadata[key], new.metadata.get(key))
        yield from differ("metadata", key, old.metadata.get(key), new.metadata.get(key), breaking)


def _memory(
    old: BundleMemory | EngineMemory | None, new: BundleMemory | EngineMemory | None, words: Mapping[str, str]
) -> Iterator[Finding]:
    """`words` name the figures to compare. Bundles for the CPU, and those of earlier releases, have none."""
    if old and new:
        for figure, label in words.items():
            sizes = format_bytes(getattr(old, figure)), format_bytes(getattr(new, figure))
            yield from differ("memory", f"GPU memory {label}", *sizes)


def _kept(old: object, new: object) -> bool:
    """Whether a value is the same but for new keys, such as the wiring of a component that was added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _kept(value, new[key]) for key, value in old.items())
    return old == new


def _target(old: Target, new: Target) -> Iterator[Finding]:
    """A change breaks if a machine that loaded the old engines, left as it is, would not load the new ones."""
    if old.backend != new.backend:
        yield from differ("target", "backend", f"{old.backend} {old.version}", f"{new.backend} {new.version}", True)
        return
    releases = [re.findall(r"\d+", target.version)[:3] for target in (old, new)]
    pinned = old.backend != "onnxruntime" and releases[0] != releases[1]
    yield from differ("tools", old.backend, old.version, new.version, pinned)
    yield from differ("target", "platform", old.platform, new.platform, new.platform is not None)
    widest = [target.hardware_compatibility == "ampere_plus" for target in (old, new)]
    dropped = [name for name in old.gpus if name not in new.gpus and not (widest[1] and int(name[2:]) >= 80)]
    yield from differ("target", "GPUs", ", ".join(old.gpus), ", ".join(new.gpus), bool(dropped))
    yield from differ(
        "target", "hardware compatibility", old.hardware_compatibility, new.hardware_compatibility, widest[0]
    )
    # Either way: it now needs `allow_host_code`, or no longer loads in later releases.
    yield from differ("target", "version compatible", old.version_compatible, new.version_compatible, True)


def _component(name: str, old: Contents, new: Contents) -> Iterator[Finding]:
    before = _manifest(old).components[name]
    after = _manifest(new).components[name]
    specs = old.components[name], new.components[name]
    yield from _interface(before, after, old, new)
    yield from compare_valid_values(name, old, new)
    if [tensor.name for tensor in before.inputs] == [tensor.name for tensor in after.inputs]:
        # Python arguments are baked into the graph, and `attach` refuses a call with others.
        calls = [(spec.published().call or {}).get("arguments", {}) for spec in specs]
        for key in {**calls[0], **calls[1]} if specs[0].call else ():
            then, later = (call.get(key, {}).get("constant", call.get(key)) for call in calls)
            yield from differ("tensors", f"argument {key}", then, later, True)
    yield from differ("precision", "precision", before.precision, after.precision)
    yield from differ("precision", "quantization", specs[0].quantization, specs[1].quantization)
    weights = list(differ("weights", "digest", specs[0].weights_digest, specs[1].weights_digest))
    yield from weights or differ("engine", "graph", before.graph_digest, after.graph_digest)
    yield from _memory(before.gpu_memory, after.gpu_memory, {"weights": "of weights", "activations": "of activations"})
    yield from differ("engine", "file", before.file, after.file, True)
    if before.graph_digest == after.graph_digest:
        digests = _manifest(old).files[before.file].sha256, _manifest(new).files[after.file].sha256
        yield from differ("engine", "bytes", *digests)


def _program(old: Contents, new: Contents) -> Iterator[Finding]:
    """What changed for the callers of `Bundle.run`. Of a model that is one component, that one's findings tell."""
    if "program" not in old.metadata and "program" not in new.metadata:
        return
    before = old.program
    after = new.program
    if isinstance(before, NoProgram):
        if isinstance(after, Program):
            yield Finding("program", "it now has one, for `bundle.run`", False)
        return
    if isinstance(after, NoProgram):
        yield Finding("program", f"it no longer has one, so `bundle.run` fails: {after.reason}", True)
        return
    # Callers give its tensors by name, and need not give a new one that is optional.
    unneeded = after.optional_inputs - {tensor.name for tensor in before.inputs}
    needed = tuple(tensor for tensor in after.inputs if tensor.name not in unneeded)
    for finding in _interface(_by_name(before), _by_name(replace(after, inputs=needed)), old, new):
        yield finding._replace(kind="program")
    # Where a bundle carries its model's config, its family compares the labels.
    if before.labels and not old.metadata.model_files:
        yield from compare_labels(before.labels, after.labels)
    for name in sorted((before.optional_inputs - after.optional_inputs) & {tensor.name for tensor in needed}):
        yield Finding("program", f"the input {name} must now be given", True)
    if _computation(before, old) != _computation(after, new):
        yield Finding("program", "the code between the components computes something else", False)


def _by_name(program: Program) -> Program:
    key = operator.attrgetter("name")
    return replace(
        program, inputs=tuple(sorted(program.inputs, key=key)), outputs=tuple(sorted(program.outputs, key=key))
    )


def _computation(program: Program, contents: Contents) -> object:
    names = [f"{graph.onnx}{ending}" for graph in program.graphs.values() for ending in ("", ".data")]
    return program.calls, [contents.metadata.files.get(name) for name in (*names, str(program.tensors_file))]


def _interface(
    before: BuiltComponent | Program, after: BuiltComponent | Program, old: Contents, new: Contents
) -> Iterator[Finding]:
    ranges = old.metadata.ranges_of(before.inputs), new.metadata.ranges_of(after.inputs)
    meaning: dict[str, Dimension] = {}
    yield from _membership("input", before.inputs, after.inputs)
    yield from _membership("output", before.outputs, after.outputs)
    for was, now in _pairs(before.inputs, after.inputs):
        yield from differ("tensors", f"dtype of the input {was.name}", was.dtype, now.dtype, True)
        fits = _accepts(was, now, *ranges, meaning)
        if was.shape != now.shape or not _tied_alike(was, now, meaning):
            yield Finding("tensors", _reshaped("input", was, now), not fits)
    for was, now in _pairs(before.outputs, after.outputs):
        yield from differ("tensors", f"dtype of the output {was.name}", was.dtype, now.dtype, True)
        if was.shape != now.shape:
            yield Finding("tensors", _reshaped("output", was, now), not _gives(was, now, ranges[0], meaning))
    for axis in sorted(ranges[0].keys() & ranges[1].keys()):
        first = ranges[0][axis]
        second = ranges[1][axis]
        yield from differ("profile", f"range of {axis}", str(first), str(second), not _covers(second, first))
        yield from differ("profile", f"usual {axis}", first.opt, second.opt)


def _reshaped(side: str, was: TensorSpec, now: TensorSpec) -> str:
    return f"shape of the {side} {was.name}: {format_shape(was.shape)} -> {format_shape(now.shape)}"


def _pairs(old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> list[tuple[TensorSpec, TensorSpec]]:
    return [(was, now) for was in old for now in new if was.name == now.name]


def _membership(side: str, old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> Iterator[Finding]:
    before = [tensor.name for tensor in old]
    after = [tensor.name for tensor in new]
    for tensor in old:
        if tensor.name not in after:
            yield Finding("tensors", f"the {side} {tensor} was removed", True)
    for tensor in new:
        if tensor.name not in before:
            yield Finding("tensors", f"the {side} {tensor} was added", side == "input")
    # Streams are indexed by position too, as TensorRT's own bindings are.
    orders = [name for name in before if name in after], [name for name in after if name in before]
    yield from differ("tensors", f"order of the {side}s", ", ".join(orders[0]), ", ".join(orders[1]), True)


def _covers(new: AxisRange, old: AxisRange) -> bool:
    return new.holds(old.min) and old.max <= new.max and (old.min == old.max or old.step % new.step == 0)


def _accepts(was: TensorSpec, now: TensorSpec, old: Ranges, new: Ranges, meaning: dict[str, Dimension]) -> bool:
    """Whether every old shape of an input still fits. `meaning` gathers what each new axis is to an old caller."""
    if len(was.shape) != len(now.shape):
        return False
    fits = True
    for before, after in zip(was.shape, now.shape, strict=True):
        sizes = [
            ranges[size] if isinstance(size, str) else AxisRange(size, size, size)
            for size, ranges in ((before, old), (after, new))
        ]
        if isinstance(after, str):
            meaning.setdefault(after, before)
        fits &= _covers(sizes[1], sizes[0])
    return fits and _tied_alike(was, now, meaning)


def _tied_alike(was: TensorSpec, now: TensorSpec, meaning: Mapping[str, Dimension]) -> bool:
    """Whether no two sizes that were free of each other now share an axis."""
    return all(
        meaning[after] == before for before, after in zip(was.shape, now.shape, strict=True) if isinstance(after, str)
    )


def _gives(was: TensorSpec, now: TensorSpec, old: Ranges, meaning: Mapping[str, Dimension]) -> bool:
    """Whether an old caller's inputs still give an output its old shape. An axis of outputs alone may be renamed."""

    def same(before: Dimension, after: Dimension) -> bool:
        if isinstance(after, str) and after not in meaning:
            return isinstance(before, str) and before not in old
        return before == (meaning[after] if isinstance(after, str) else after)

    return len(was.shape) == len(now.shape) and all(map(same, was.shape, now.shape))
