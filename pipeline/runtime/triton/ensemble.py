"""A program as a Triton ensemble: a check of the request, a step for each call, and a check of the results.

Triton keeps nothing between requests, so the client carries the state. A value goes by `value/NAME` between the steps.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.backends import arrays
from pipeline.backends.arrays import Array
from pipeline.contract.components import FAILED_INTEGER, ComponentSpec
from pipeline.contract.metadata import Metadata
from pipeline.contract.program import Call, Program
from pipeline.contract.tensors import TensorSpec
from pipeline.errors import listing
from pipeline.runtime.triton.check_model import Rule
from pipeline.runtime.triton.checks import Checked, checking_model
from pipeline.runtime.triton.config import ONNX_FILE, ONNX_PLATFORM, Model, quoted
from pipeline.runtime.values import watched_outputs


@dataclass(frozen=True)
class _Step:
    """`inputs` and `outputs` map the model's tensors to the ensemble's."""

    model: Model
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


def ensemble_models(
    name: str, program: Program, metadata: Metadata, engines: Mapping[str, Model], stored: Mapping[str, Array]
) -> list[Model]:
    """The models that a program needs beside its engines. The last one is the ensemble.

    Args:
        name: The ensemble's. The names of the others start with it.
        program: A sound one.
        metadata: The bundle's.
        engines: By name, the model of each component and graph that it calls.
        stored: Its constants and the first values of its state.
    """
    outputs = {tensor.name: tensor for tensor in program.outputs}
    for state in program.state:
        outputs.setdefault(state.output, replace(state.tensor, name=state.output))
    specs = {**metadata.components, **program.graphs}
    # NaN shows in the outputs, unless it may become an integer on its way there.
    may_hide_nan = not all(arrays.is_float(tensor.dtype) for tensor in outputs.values())
    layout = _Layout(name, [*program.inputs, *program.constants])
    for index, call in enumerate(program.calls):
        layout.add_call(index, call, specs[call.component], engines[call.component], may_hide_nan)

    # The first step checks the program's inputs, and the last one all else.
    own_rules = {tensor.name: layout.rules.pop(layout.values[tensor.name], None) for tensor in program.inputs}
    last = _last_step(f"{name}-outputs", layout, list(outputs.values()))
    steps = _needed([*layout.steps, last])
    first = _first_step(f"{name}-inputs", program, metadata, stored, own_rules, steps)
    steps = [first, *steps]

    settings = ['platform: "ensemble"', *_scheduling(steps)]
    if program.state:
        pairs = json.dumps({state.tensor.name: state.output for state in program.state})
        settings.append(f'parameters {{ key: "state" value {{ string_value: {quoted(pairs)} }} }}')
    ensemble = Model(
        name, settings, program.inputs, list(outputs.values()), optional_inputs=program.optional_inputs, is_public=True
    )
    engine_names = {model.name for model in engines.values()}
    own = {step.model.name: step.model for step in steps if step.model.name not in engine_names}
    return [*own.values(), ensemble]


class _Layout:
    """The steps between the two checks."""

    def __init__(self, name: str, given: Sequence[TensorSpec]) -> None:
        self._name = name
        self.steps: list[_Step] = []
        #: For each value of the program, the ensemble's tensor that holds it.
        self.values = {tensor.name: _between(tensor) for tensor in given}
        #: What those tensors must be, for a right result.
        self.rules: dict[TensorSpec, Rule] = {}

    def add_call(self, index: int, call: Call, spec: ComponentSpec, model: Model, watches_nan: bool) -> None:
        inputs = {}
        for tensor in spec.inputs:
            value = self.values[call.inputs[tensor.name]]
            if tensor.name in (spec.index_ranges or {}):
                self._bound_indices(value, spec, tensor.name)
            inputs[tensor.name] = self.converted(value, model.served(tensor)).name
        made = {}
        for tensor in spec.outputs:
            made[tensor.name] = replace(model.served(tensor), name=f"step/{index}/{tensor.name}")
        self.steps.append(_Step(model, inputs, {output: tensor.name for output, tensor in made.items()}))
        for output, value_name in call.outputs.items():
            self.values[value_name] = made[output]
        if spec.assertions or watches_nan:
            for output in watched_outputs(spec, ())[:1]:
                self.rules[made[output]] = _failure_rule(spec.name, made[output], spec.assertions or ())
        for tensor in spec.outputs:
            if tensor.padding:
                count = made[tensor.padding.count]
                most = int(tensor.shape[tensor.padding.dimension])
                self.rules[count] = replace(self.rules.get(count, Rule(spec.name)), max_results=most)

    def converted(self, value: TensorSpec, wanted: TensorSpec) -> TensorSpec:
        """The value in another tensor's dtype and rank. A vector is a column for a model whose requests are joined."""
        if (value.dtype, len(value.shape)) == (wanted.dtype, len(wanted.shape)):
            return value
        source = TensorSpec("input", value.dtype, tuple(f"size_{index}" for index in range(len(value.shape))))
        target = TensorSpec("output", wanted.dtype, (*source.shape, 1)[: len(wanted.shape)])
        form = f"{target.dtype}-{len(target.shape)}d"
        result = replace(wanted, name=f"{value.name} as {form}")
        if not any(result.name in step.outputs.values() for step in self.steps):
            from pipeline.runtime.triton.graphs import conversion

            name = f"{self._name}-{source.dtype}-{len(source.shape)}d-to-{form}"
            model = Model(name, [ONNX_PLATFORM], [source], [target], {ONNX_FILE: conversion(source, target)})
            self.steps.append(_Step(model, {source.name: value.name}, {target.name: result.name}))
        return result

    def _bound_indices(self, value: TensorSpec, spec: ComponentSpec, name: str) -> None:
        least, greatest = (spec.index_ranges or {})[name]
        rule = self.rules.get(value, Rule(f"the input '{name}' of {spec.name}"))
        known = rule.indices or (least, greatest)
        self.rules[value] = replace(rule, indices=(max(known[0], least), min(known[1], greatest)))


def _between(tensor: TensorSpec) -> TensorSpec:
    """An input or a constant, as the first step hands it on."""
    return TensorSpec(f"value/{tensor.name}", tensor.dtype, tensor.shape or (1,))


def _failure_rule(label: str, tensor: TensorSpec, assertions: Sequence[str]) -> Rule:
    failure = f"it is NaN, or one of the model's checks fails ({listing(assertions)})" if assertions else "it is NaN"
    return Rule(label, failure=failure, failed_integer=None if arrays.is_float(tensor.dtype) else FAILED_INTEGER)


def _first_step(
    name: str,
    program: Program,
    metadata: Metadata,
    stored: Mapping[str, Array],
    rules: Mapping[str, Rule | None],
    later: Sequence[_Step],
) -> _Step:
    carried = {state.tensor.name for state in program.state}
    inputs = []
    for tensor in program.inputs:
        own = rules[tensor.name]
        rule = Rule(
            f"the input '{tensor.name}'",
            shape=tensor.shape or (1,),
            indices=own.indices if own else None,
            noise=program.noise.get(tensor.name),
        )
        inputs.append(Checked(tensor, rule, stored[tensor.name] if tensor.name in carried else None))
    read = {value for step in later for value in step.inputs.values()}
    given = {_between(tensor): tensor.name for tensor in (*program.inputs, *program.constants)}
    outputs = {tensor: source for tensor, source in given.items() if tensor.name in read}
    constants = {tensor.name: stored[tensor.name] for tensor in program.constants}
    return _step_by_names(checking_model(name, inputs, outputs, metadata.ranges_of(program.inputs), constants))


def _last_step(name: str, layout: _Layout, outputs: Sequence[TensorSpec]) -> _Step:
    rules = {tensor.name: Checked(tensor, rule) for tensor, rule in layout.rules.items()}
    sources = {}
    for tensor in outputs:
        value = layout.converted(layout.values[tensor.name], replace(tensor, shape=tensor.shape or (1,)))
        label = f"the output '{tensor.name}'"
        rule = _failure_rule(label, value, ()) if arrays.is_float(value.dtype) else Rule(label)
        rules.setdefault(value.name, Checked(value, rule))
        sources[tensor] = value.name
    return _step_by_names(checking_model(name, list(rules.values()), sources, {}, {}))


def _step_by_names(model: Model) -> _Step:
    inputs = {tensor.name: tensor.name for tensor in model.inputs}
    return _Step(model, inputs, {tensor.name: tensor.name for tensor in model.outputs})


def _needed(steps: Sequence[_Step]) -> list[_Step]:
    """Without what the last step does not depend on. Triton refuses an ensemble with a tensor that nothing reads."""
    read = set(steps[-1].outputs.values())
    backwards = []
    for step in reversed(steps):
        outputs = {output: value for output, value in step.outputs.items() if value in read}
        if outputs:
            backwards.append(replace(step, outputs=outputs))
            read.update(step.inputs.values())
    return backwards[::-1]


def _scheduling(steps: Sequence[_Step]) -> list[str]:
    lines = ["ensemble_scheduling {"]
    for step in steps:
        lines += ["  step {", f"    {step_line(step.model.name)}", "    model_version: -1"]
        for side, tensors in (("input_map", step.inputs), ("output_map", step.outputs)):
            lines += [f"    {side} {{ key: {quoted(own)} value: {quoted(value)} }}" for own, value in tensors.items()]
        lines.append("  }")
    return [*lines, "}"]


def step_line(model: str) -> str:
    """The line with which an ensemble's config calls a model."""
    return f"model_name: {quoted(model)}"
