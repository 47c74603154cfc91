"""Calling two bundles with the same examples, each through its own processors, and with no checkpoint."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from pipeline.config.schema import DataConfig
from pipeline.contract.bundle import Contents
from pipeline.contract.metadata import BATCH
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import TensorSpec
from pipeline.data import Unfit, batches
from pipeline.data.layout import Layout, layout_of
from pipeline.errors import InputError, listing
from pipeline.export import reference
from pipeline.family.changes import CarriedFiles
from pipeline.family.installed import family_named, family_of_files
from pipeline.family.subject import Subject
from pipeline.measures.readings import Reading
from pipeline.runtime.bundle import Bundle
from pipeline.runtime.diff_run import (
    Answers,
    Call,
    Outcome,
    Tensors,
    moved,
    run_cast,
    stored_rankings,
    with_rows_paired,
)
from pipeline.runtime.meaning import carries_its_model
from pipeline.runtime.model_files import call_with_files
from pipeline.store.samples import read_samples
from pipeline.wiring import structure

MOST_EXAMPLES = 128
MADE_UP_EXAMPLES = 32
_SEED = 0
#: What transformers' models give beside their answer: steps on the way to it.
_INTERMEDIATE = re.compile(r"hidden_state|pooler_output|attentions|extract_features|past_key_values")
_DECODER = "decoder_input_ids"


@dataclass(frozen=True)
class _Release:
    """How one bundle is called."""

    layout: Layout
    encode: batches.Encode
    run: Callable[[Mapping[str, object]], Tensors]
    #: `None` where the bundle carries no model, and its only component is called.
    subject: Subject | None = None


def on_data(data: DataConfig, contents: Sequence[Contents], bundles: Sequence[Bundle]) -> Outcome:
    """Compare two bundles on the user's examples.

    Raises:
        InputError: The data cannot be read or does not fit, or the bundles take no inputs in common.
    """
    component = None
    if all(map(_can_call_model, contents)):
        old, new = _models(contents, bundles, data)
    else:
        component, layout = _only_component(contents)
        encode = batches.encoder_of(None, layout, data)
        old, new = (_Release(layout, encode, functools.partial(run_cast, bundle[component])) for bundle in bundles)
    rows = _rows(contents, is_whole=component is None)
    drawn = batches.draw(data, old.encode, old.layout, rows, _SEED, rows, max(MOST_EXAMPLES, rows))
    batches.warn_of_skipped(data.path, drawn.skipped)
    return _compare(component, contents, old, new, [single.examples[0] for single in drawn.singles], rows)


def on_made_up_examples(contents: Sequence[Contents], bundles: Sequence[Bundle]) -> Outcome:
    """Compare two bundles that carry their models, on examples that the old one's recipe makes up.

    Raises:
        InputError: A model or its processors cannot be made here, or the old one does not take those examples.
    """
    old, new = _models(contents, bundles, DataConfig(path="made-up examples"))
    rows = _rows(contents, is_whole=True)
    family = family_named(contents[0].metadata.recipe)
    assert family.made_up_examples is not None
    examples = family.made_up_examples(CarriedFiles.of(contents[0]), math.ceil(MADE_UP_EXAMPLES / rows) * rows)
    try:
        return _compare(None, contents, old, new, examples, rows)
    except Unfit as error:
        raise InputError(f"a made-up example does not fit the model: {error}.", "Pass --data.") from error


def _can_call_model(contents: Contents) -> bool:
    family = family_of_files(contents.metadata) if carries_its_model(contents) else None
    return family is not None and family.subject is not None


def _models(contents: Sequence[Contents], bundles: Sequence[Bundle], data: DataConfig) -> list[_Release]:
    releases = []
    for own, bundle in zip(contents, bundles, strict=True):
        subject = call_with_files(own, "subject", family_named(own.metadata.recipe).subject, bundle.model())
        ranges = {axis: _shared(axis, _range(contents[0], axis), _range(contents[1], axis)) for axis in subject.axes}
        reference.seed_everything(_SEED)
        layout = layout_of(subject, ranges)
        encode = batches.encoder_of(subject, layout, data)
        releases.append(_Release(layout, encode, functools.partial(_call, subject), subject))
    return releases


def _call(subject: Subject, inputs: Mapping[str, object]) -> Tensors:
    # A policy draws noise. With the same in every call, its actions spread only as the observations make them.
    reference.seed_everything(_SEED)
    return structure.flatten_result(reference.call_model(subject, inputs))[0]


def _compare(
    component: str | None,
    contents: Sequence[Contents],
    old: _Release,
    new: _Release,
    examples: Sequence[object],
    rows: int,
) -> Outcome:
    groups = [examples[end - rows : end] for end in range(rows, len(examples) + 1, rows)]
    refusals: list[str] = []
    rankings = stored_rankings(contents)
    calls = (with_rows_paired(call, rankings) for call in _calls(old, new, groups, refusals))
    first = next(calls, None)
    if first is None:
        return Outcome([], refusals, len(groups) * rows)
    answers = Answers()
    if old.subject and new.subject:
        answers = Answers(_answer_names(old.subject, first[1]), _readings(old.subject), _readings(new.subject))
    outputs = moved(component, itertools.chain([first], calls), answers=answers)
    return Outcome(outputs, refusals, len(groups) * rows)


def _calls(old: _Release, new: _Release, groups: Sequence[Sequence[object]], refusals: list[str]) -> Iterator[Call]:
    for group in groups:
        inputs = old.encode(group)
        before = old.run(inputs)
        try:
            own_inputs = dict(new.encode(group))
            if _DECODER in inputs:
                # Without a target, each decoder would continue its own answer, and no two positions would compare.
                own_inputs[_DECODER] = inputs[_DECODER]
            after = new.run(own_inputs)
        except (InputError, Unfit) as error:
            refusals.append(error.headline if isinstance(error, InputError) else str(error))
            continue
        yield inputs, before, after


def _answer_names(subject: Subject, outputs: Collection[str]) -> list[str]:
    if subject.dimensions:
        return list(subject.dimensions)
    return [name for name in outputs if not _INTERMEDIATE.search(name)] or list(outputs)


def _readings(subject: Subject) -> dict[str, Reading]:
    of_actions = {name: Reading(labels=labels) for name, labels in subject.dimensions.items()}
    return {**subject.readings, **of_actions}


def _rows(contents: Sequence[Contents], *, is_whole: bool) -> int:
    """The least batch size that both bundles take."""
    old, new = (_batch(own, is_whole=is_whole) for own in contents)
    return _shared("batch_size", old, new).min


def _only_component(contents: Sequence[Contents]) -> tuple[str, Layout]:
    """The component that is each bundle's only one, and the inputs that both take."""
    names = list({name: None for bundle in contents for name in bundle.components})
    if len(names) != 1:
        raise InputError(
            f"the bundles have the components {listing(names)}, and not the model that leads examples through them.",
            "Leave out --data, to compare each component on its stored samples.",
        )
    old, new = specs = [bundle.components[names[0]] for bundle in contents]
    others = {tensor.name: tensor for tensor in new.inputs}
    if {tensor.name: len(tensor.shape) for tensor in old.inputs} != {
        name: len(tensor.shape) for name, tensor in others.items()
    }:
        raise InputError(f"{names[0]} takes other inputs in each bundle.", "Plain `diff` lists them.")
    stated = [bundle.metadata.ranges_of(spec.inputs) for bundle, spec in zip(contents, specs, strict=True)]
    shapes = {}
    ranges = {}
    for tensor in old.inputs:
        shape: list[int | str] = []
        for index, pair in enumerate(zip(tensor.shape, others[tensor.name].shape, strict=True)):
            leading = ((BATCH, bundle.metadata.batch_size) for bundle in contents)
            if BATCH in pair or (index == 0 and all(map(tuple.__contains__, leading, pair))):
                shape.append(BATCH)
                continue
            sizes = (
                own_ranges[size] if isinstance(size, str) else AxisRange(size, size, size)
                for own_ranges, size in zip(stated, pair, strict=True)
            )
            shape.append(axis := next((size for size in pair if isinstance(size, str)), pair[0]))
            ranges[str(axis)] = _shared(f"{tensor.name}'s dimension {index}", *sizes)
        shapes[tensor.name] = tuple(shape)
    # The samples of a module that was handed over are made up, so they do not show how its inputs are scaled.
    has_real_samples = old.samples and contents[0].metadata.recipe != "module"
    stored = read_samples(contents[0].spans[str(old.samples)])[0].inputs if has_real_samples else {}
    samples = {tensor.name: torch.tensor(stored[tensor.name]) if stored else _zero(tensor) for tensor in old.inputs}
    return names[0], Layout(samples, shapes, ranges)


def _zero(tensor: TensorSpec) -> torch.Tensor:
    return torch.zeros(1, dtype=getattr(torch, tensor.dtype))


def _range(contents: Contents, axis: str) -> AxisRange:
    if axis not in contents.metadata.axes:
        raise InputError(
            f"{contents.path} has no axis {axis}: it is of another model, or was built with a sample of its own.",
            "Leave out --data, to compare each component on its stored samples.",
        )
    return contents.metadata.axes[axis]


def _batch(contents: Contents, *, is_whole: bool) -> AxisRange:
    sizes = contents.metadata.batch_sizes
    # `bundle.model()` divides or fills up any number of rows, where they do not affect each other.
    return (
        AxisRange(1, 1, 1024) if is_whole and contents.metadata.any_batch else AxisRange(sizes[0], sizes[0], sizes[-1])
    )


def _shared(what: str, old: AxisRange, new: AxisRange) -> AxisRange:
    if not (sizes := [size for size in old.sizes if new.holds(size)]):
        raise InputError(
            f"{what} is {old} in one bundle and {new} in the other.", "No input fits both: build one again."
        )
    usual = min(sizes, key=lambda size: abs(size - old.opt))
    return AxisRange(sizes[0], usual, sizes[-1], sizes[1] - sizes[0] if len(sizes) > 1 else 1)
