"""How far the outputs of one bundle are from another's, on the same inputs. This does not import torch."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline import compare
from pipeline.backends import arrays
from pipeline.backends.arrays import Array
from pipeline.backends.protocol import LoadOptions
from pipeline.compare import Errors
from pipeline.contract.bundle import Contents
from pipeline.contract.program import NoProgram
from pipeline.errors import InputError
from pipeline.measures.pairing import by_likeness, by_near_ties
from pipeline.measures.readings import Reading
from pipeline.runtime.bundle import load_contents
from pipeline.runtime.closeness import Closeness, Quality, activated
from pipeline.runtime.component import LoadedComponent
from pipeline.store.rankings import Ranking
from pipeline.store.samples import Sample, read_samples

Tensors = Mapping[str, Any]
#: One call: its inputs, the old bundle's outputs and the new one's.
Call = tuple[Tensors, Tensors, Tensors]

#: Outputs with one value for each token.
_SPANS = ("start_logits", "end_logits")


@dataclass(frozen=True)
class Answers:
    """Which outputs are a model's answers, and how the callers of each release read them."""

    #: `None` stands for all.
    names: Collection[str] | None = None
    old: Mapping[str, Reading] = field(default_factory=dict)
    new: Mapping[str, Reading] = field(default_factory=dict)


@dataclass(frozen=True)
class Moved:
    #: `None` for the whole model.
    component: str | None
    #: A `*` stands for the number of each layer.
    output: str
    calls: int
    #: Those of the worst call, with the old bundle as the reference.
    errors: Errors
    #: For logits, the share of rows or tokens that keep their top choice.
    agreement: float | None
    #: `None` for an output that is only a step on the way to the answer.
    quality: Quality | None

    def to_json(self) -> dict[str, object]:
        described: dict[str, object] = {"component": self.component, "output": self.output, "calls": self.calls}
        described |= self.errors.to_json()
        described |= {"agreement": self.agreement, "judged": self.quality is not None, "quality": None, "where": None}
        if self.quality:
            described["quality"] = round(self.quality.value, 6) if math.isfinite(self.quality.value) else None
            described["where"] = self.quality.where
        return described


@dataclass(frozen=True)
class Outcome:
    """What came of running two bundles."""

    outputs: Sequence[Moved]
    #: For each call that the old bundle answers and the new one refuses, why.
    refusals: Sequence[str]
    #: How many examples they ran on. `None` for the stored samples.
    examples: int | None = None
    #: The components that only one bundle has, or that have no sample which both take.
    not_compared: Sequence[str] = ()


def on_samples(old: Contents, new: Contents, options: LoadOptions) -> Outcome:
    """Compare each component on the stored samples of both bundles."""
    outputs: list[Moved] = []
    refusals: list[str] = []
    for name in old.components:
        if name not in new.components:
            continue
        samples = _samples_of(name, (old, new))
        # One component at a time, so that two large bundles fit in memory.
        with load_contents(old, options, name) as before, load_contents(new, options, name) as after:
            outputs += moved(name, _calls(samples, before[name], after[name], refusals), _noise_floors(samples))
    compared = {output.component for output in outputs}
    not_compared = [name for name in {**old.components, **new.components} if name not in compared]
    return Outcome(outputs, refusals, not_compared=not_compared)


def stored_rankings(bundles: Iterable[Contents]) -> list[Ranking]:
    """Those in the samples of some bundles' components and programs."""
    rankings = []
    for contents in bundles:
        files = [spec.samples for spec in contents.components.values()]
        files += [] if isinstance(contents.program, NoProgram) else [contents.program.samples]
        for file in filter(None, dict.fromkeys(files)):
            rankings += [ranking for sample in read_samples(contents.spans[file]) for ranking in sample.rankings]
    return rankings


def with_rows_paired(call: Call, rankings: Sequence[Ranking]) -> Call:
    """A call on an example, with the new bundle's ranked rows where the old one has them."""
    inputs, old, new = call
    return (inputs, old, by_likeness(_all_widened(old), _all_widened(new), rankings)) if rankings else call


def _samples_of(component: str, bundles: Iterable[Contents]) -> list[Sample]:
    distinct: dict[bytes, Sample] = {}
    for contents in bundles:
        file = contents.components[component].samples
        for sample in read_samples(contents.spans[file]) if file else ():
            digest = hashlib.sha256(repr(sample.shapes).encode())
            for value in sample.inputs.values():
                digest.update(value.tobytes())
            # A narrower precision has more near ties, and one bundle may have none stored.
            distinct[digest.digest()] = max(sample, distinct.get(digest.digest(), sample), key=_near_ties)
    return list(distinct.values())


def _near_ties(sample: Sample) -> int:
    """A measure of how much the order and the choice of its rows may differ."""
    lists = [candidates for ranking in sample.rankings for candidates in ranking.lists]
    return sum(int((one.latest - one.earliest + ~one.required).sum()) for one in lists)


def _noise_floors(samples: Sequence[Sample]) -> dict[str, float]:
    names = {name for sample in samples for name in sample.outputs}
    return {
        name: compare.noise_floor(sample.outputs[name] for sample in samples if name in sample.outputs)
        for name in names
    }


def _calls(
    samples: Iterable[Sample], old: LoadedComponent, new: LoadedComponent, refusals: list[str]
) -> Iterator[Call]:
    for sample in samples:
        try:
            before = run_cast(old, sample.inputs)
        except InputError:
            continue  # Only the new bundle takes it.
        try:
            after = run_cast(new, sample.inputs)
        except InputError as error:
            refusals.append(error.headline)
            continue
        if sample.rankings:
            after = by_near_ties(_all_widened(before), _all_widened(after), sample.rankings)
        yield sample.inputs, before, after


def run_cast(component: LoadedComponent, inputs: Tensors) -> Tensors:
    """Run a component on those of the inputs that it takes, in its own dtypes."""
    dtypes = {stream.tensor_id: stream.dtype for stream in component.inputs}
    return component.run({name: arrays.cast(inputs[name], dtype) for name, dtype in dtypes.items() if name in inputs})


def moved(
    component: str | None,
    calls: Iterable[Call],
    floors: Mapping[str, float] | None = None,
    answers: Answers | None = None,
) -> list[Moved]:
    """Measure each output that both bundles give. `floors` is as for `compare.measure`."""
    floors = floors or {}
    lines: dict[str, _Line] = {}
    for number, (inputs, old, new) in enumerate(calls):
        for name in old:
            if name not in new:
                continue
            key = re.sub(r"\.\d+\.", ".*.", name)
            if key not in lines:
                lines[key] = _Line(answers or Answers())
            lines[key].add(number, name, inputs, _widened(old[name]), _widened(new[name]), floors.get(name, 0.0))
    return [line.result(component, key) for key, line in lines.items()]


class _Line:
    """The figures of an output, or of the outputs of several layers that share a line."""

    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._errors: dict[int, Errors] = {}
        self._closeness: dict[str, Closeness] = {}
        self._choices = 0
        self._kept_choices = 0

    def add(self, call: int, name: str, inputs: Tensors, old: Array, new: Array, floor: float) -> None:
        mask = _mask_of(name, old, inputs) if old.shape == new.shape else None
        before = old if mask is None else old[mask]
        after = new if mask is None else new[mask]
        errors = compare.measure(after, before, floor)
        self._errors[call] = compare.worst_of([errors, self._errors.get(call, errors)])
        axis = _axis_of_choices(name, before)
        if axis and before.shape == after.shape:
            is_kept = before.argmax(axis) == after.argmax(axis)
            self._choices += is_kept.size
            self._kept_choices += int(is_kept.sum())
        if self._answers.names is None or name in self._answers.names:
            self._judge(name, inputs, old, new, mask)

    def _judge(self, name: str, inputs: Tensors, old: Array, new: Array, mask: Array | None) -> None:
        reading = self._answers.old.get(name)
        if name not in self._closeness:
            self._closeness[name] = Closeness(name, reading)
        has_rows = old.ndim > 0 and old.shape == new.shape and len(old) == _batch_size(inputs)
        examples = list(zip(old, new, strict=True)) if has_rows else [(old, new)]
        for row, (before, after) in enumerate(examples):
            if mask is not None:
                before = before[mask[row]]
                after = after[mask[row]]
            before, after = np.atleast_1d(before, after)
            if reading and before.shape == after.shape and before.ndim >= -reading.axis:
                new_reading = self._answers.new.get(name, reading)
                before = activated(before, reading)
                after = _in_order_of(reading, activated(after, new_reading), new_reading)
            self._closeness[name].add(before, after)

    def result(self, component: str | None, output: str) -> Moved:
        agreement = round(self._kept_choices / self._choices, 6) if self._choices else None
        qualities = [closeness.quality() for closeness in self._closeness.values()]
        worst = min(qualities, key=lambda quality: quality.value, default=None)
        return Moved(component, output, len(self._errors), compare.worst_of(self._errors.values()), agreement, worst)


def _in_order_of(wanted: Reading, scores: Array, given: Reading) -> Array:
    """Callers know a class by its label, wherever it lies."""
    labels = list(given.labels)
    if sorted(labels) != sorted(wanted.labels) or len(set(labels)) != scores.shape[given.axis]:
        return scores
    places = {label: index for index, label in enumerate(labels)}
    return np.take(scores, [places[label] for label in wanted.labels], given.axis)


def _widened(value: Any) -> Array:
    array = arrays.to_numpy(value)
    return array.astype(np.float32, copy=False) if arrays.is_float(arrays.dtype_name(array)) else array


def _all_widened(outputs: Tensors) -> dict[str, Array]:
    return {name: _widened(value) for name, value in outputs.items()}


def _batch_size(inputs: Tensors) -> int | None:
    """The first size of the first input that has one. An observation has its inputs in groups."""
    values: list[Any] = [inputs.get("attention_mask"), *inputs.values()]
    for value in values:
        if isinstance(value, Mapping) and value:
            return _batch_size(value)
        if getattr(value, "ndim", 0):
            return len(value)
    return None


def _mask_of(name: str, output: Array, inputs: Tensors) -> Array | None:
    """The positions that callers read, which are no padding. Beside a decoder's tokens, a mask is its encoder's."""
    mask = None if "decoder_input_ids" in inputs else inputs.get("attention_mask")
    if mask is None or output.ndim != (2 if name in _SPANS else 3) or tuple(mask.shape) != output.shape[:2]:
        return None
    return arrays.to_numpy(mask) != 0


def _axis_of_choices(name: str, output: Array) -> int | None:
    """For logits. A model's only output counts as such if it has one vector a row."""
    is_logits = re.search("logit|prob|score", name, re.IGNORECASE) or (name == "output" and output.ndim == 2)
    axis = 1 if output.ndim == 4 else -1  # A segmentation has its labels before its pixels.
    return axis if is_logits and output.ndim > 1 and output.size and output.shape[axis] > 1 else None
