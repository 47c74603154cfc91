"""Proving the steps after a model that finds nothing in its samples, as one that was trained on a special domain does.

Its program then gives only padding, whatever those steps do to a box or a label. So some elements of what the
components give are replaced by higher values, until the model's own steps find something in them. Nothing needs to say
which elements are scores.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from pipeline import compare
from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.contract.program import Program
from pipeline.contract.tensors import own_outputs
from pipeline.errors import InputError
from pipeline.export import precision, reference, sampling
from pipeline.export.ranking.alternatives import with_alternatives
from pipeline.export.ranking.components import Compute
from pipeline.export.ranking.reruns import Reruns, attempt
from pipeline.export.ranking.search import with_rankings
from pipeline.measures.blank import new_values
from pipeline.store.samples import Arrays, Sample
from pipeline.verify.raised import after_components
from pipeline.verify.replay import Run

#: By component, what each of its calls gives.
Results = Mapping[str, Sequence[Arrays]]

#: A raised element lies between 0 and one of these. The first suits probabilities, and the others logits.
_HEIGHTS = (1, 4, 16, 64, 256)
#: The shares of the elements that are raised. The fewer there are, the more boxes stay as the model gave them.
_SHARES = (*(4.0**-power for power in range(9, 0, -1)), 0.5)
#: With so many distinct values, an answer shows enough.
_ENOUGH = 64
#: With fewer, the next height is tried too.
_FEW = 24
#: The greatest share of a mask's pixels that may nearly tie. Heights that saturate a sigmoid make most of them tie.
_MOST_TIED = 0.02


@dataclass(frozen=True)
class BlankCall:
    """A call of a program whose answer shows nothing."""

    program: Program
    sample: Sample
    #: The outputs that are blank.
    names: Collection[str]
    #: Runs the model's own code on the sample, with a function in place of each component.
    in_pytorch: Callable[[Compute], Arrays]


def raised_sample(call: BlankCall, run_steps: Run) -> Sample | None:
    """A sample for `after_components` of the program, with its near ties.

    Args:
        call: What it is made from.
        run_steps: Runs those steps. A sample that they refuse, as with more rows than `max_results`, is passed over.

    Returns:
        `None` if no raised outputs make the model find anything.
    """
    results = _recorded(call)
    calls = collections.Counter(made.component for made in call.program.calls)
    if any(calls[name] != len(outputs) for name, outputs in results.items()):
        return None
    steps = after_components(call.program)
    for _, height, share in sorted(_tried(call, results), reverse=True):
        raised = _raised(results, height, share)
        values = {**call.sample.inputs, **_as_values(call.program, raised)}
        inputs = {tensor.name: arrays.cast(values[tensor.name], tensor.dtype) for tensor in steps.inputs}
        try:
            run_steps(inputs)
        except InputError:
            continue
        sample = _with_near_ties(call, steps, raised, inputs)
        masks = sample.alternatives.keys() & sample.masks
        if all(np.mean(sample.alternatives[name] != sample.outputs[name]) <= _MOST_TIED for name in masks):
            return sample
    return None


def _recorded(call: BlankCall) -> Results:
    results = collections.defaultdict(list)

    def compute(module: nn.Module, spec: ComponentSpec, inputs: Mapping[str, arrays.Tensor]) -> Mapping[str, Tensor]:
        outputs = precision.recompute(module, spec, inputs)
        results[spec.name].append({name: value.copy() for name, value in precision.stored(outputs).items()})
        return outputs

    call.in_pytorch(compute)
    return results


def _tried(call: BlankCall, results: Results) -> Iterator[tuple[int, float, float]]:
    """For each height and share with which it finds something, first the number of new values in its answer."""
    for height in _HEIGHTS:
        most = 0
        for share in _SHARES:
            outputs = attempt(functools.partial(_answer, call, _raised(results, height, share)))
            count = new_values(outputs, call.sample.outputs, call.names)
            if count:
                yield count, height, share
            most = max(most, count)
            if count >= _ENOUGH:
                break
        if most >= _FEW:
            return


def _raised(results: Results, height: float, share: float) -> Results:
    generator = np.random.default_rng(0)

    def raised(value: arrays.Array) -> arrays.Array:
        count = int(share * value.size)
        if value.dtype.kind != "f" or not count:
            return value
        changed = value.copy()
        changed.flat[generator.integers(value.size, size=count)] = generator.uniform(0, height, count)
        return changed

    return {
        component: [{name: raised(value) for name, value in outputs.items()} for outputs in calls]
        for component, calls in results.items()
    }


def _answer(call: BlankCall, results: Results, *, is_jittered: bool = False) -> Arrays:
    """What the model's own code makes of these results."""
    waiting = {component: iter(calls) for component, calls in results.items()}

    def compute(_module: nn.Module, spec: ComponentSpec, _inputs: object) -> Mapping[str, Tensor]:
        outputs = {name: arrays.to_tensor(value.copy()) for name, value in next(waiting[spec.name]).items()}
        return reference.jittered(outputs) if is_jittered else outputs

    return call.in_pytorch(compute)


def _as_values(program: Program, results: Results) -> Arrays:
    """Under the names that the program gives them."""
    waiting = {component: iter(calls) for component, calls in results.items()}
    values: dict[str, arrays.Array] = {}
    for call in program.calls:
        if call.component in waiting:
            outputs = next(waiting[call.component])
            values |= {value: outputs[name] for name, value in call.outputs.items()}
    return values


def _with_near_ties(call: BlankCall, steps: Program, results: Results, inputs: Arrays) -> Sample:
    def run(*, is_jittered: bool) -> Arrays:
        outputs = _answer(call, results, is_jittered=is_jittered)
        return {tensor.name: outputs[tensor.name] for tensor in own_outputs(steps.outputs)}

    reruns = Reruns(functools.partial(run, is_jittered=False), functools.partial(run, is_jittered=True))
    samples = with_alternatives([Sample(inputs, reruns.exact())], [reruns], "fp32")
    (sample,) = with_rankings(samples, [reruns], "fp32")
    errors = sampling.errors_of(reruns.inexact(), sample, compare.noise_floors([sample.outputs]), strict=True)
    own_errors = {name: compare.as_rounding(error).to_json() for name, error in errors.items()}
    return dataclasses.replace(sample, own_errors=own_errors)
