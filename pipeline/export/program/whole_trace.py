"""One trace of the whole model, in which each call of a component, and each draw of noise, is an opaque operator."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import TensorSpec, counts_of
from pipeline.export import reference, torch_private, trace
from pipeline.export.frames import blame
from pipeline.export.guards import Probe, check_guards, function_of
from pipeline.export.padding.between import with_true_rows
from pipeline.export.padding.emptiness import taking_sides
from pipeline.export.padding.sides import branches_of
from pipeline.export.program import texts
from pipeline.export.program.constants import RealConstants
from pipeline.export.program.given_graphs import output_ranges
from pipeline.export.program.noise import OTHER_DRAWS_REMEDY, StandardNoise
from pipeline.export.program.photo_sizes import ranges_after_resizing
from pipeline.export.program.refusal import BETWEEN, Untraceable
from pipeline.export.program.whole_call import Interface, WholeCall
from pipeline.family.installed import routed
from pipeline.family.recording import Recorded
from pipeline.torch_private import buffers_of
from pipeline.wiring import structure

#: A size is `None` where it depends on values, and a range where it follows from others by no known formula.
Shape = Sequence[int | torch.SymInt | AxisRange | None]

#: The shapes and the types of what each opaque operator gives, in the trace that is under way.
_results: list[list[tuple[Shape, torch.dtype]]] = []


@torch.library.custom_op("enginesmith::opaque", mutates_args=())
def _opaque(operands: list[Tensor], index: int, name: str) -> list[Tensor]:
    """The name tells apart the calls of two traces, which may have taken different sides of a branch."""
    raise NotImplementedError("it is only ever traced")


@_opaque.register_fake
def _(operands: list[Tensor], index: int, name: str) -> list[Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    # By identity: two axes may have equal ranges.
    ranged: dict[int, torch.SymInt] = {}

    def traced(size: int | torch.SymInt | AxisRange | None) -> int | torch.SymInt:
        if isinstance(size, AxisRange):
            if id(size) not in ranged:
                ranged[id(size)] = new_size(min=size.min, max=size.max)
            return ranged[id(size)]
        return new_size() if size is None else size

    return [torch.empty(list(map(traced, shape)), dtype=dtype) for shape, dtype in _results[index]]


OPAQUE = torch.ops.enginesmith.opaque.default


@dataclass(frozen=True)
class Noise:
    distribution: str
    #: How many draws the model made before this one.
    position: int


@dataclass(frozen=True)
class WholeTrace:
    #: It has no operation in place, and no block.
    exported: ExportedProgram
    #: What each opaque operator stands for, by its `index`. A component's operands and results are in its spec's order.
    sites: list[ComponentSpec | Noise]
    #: The names of its outputs.
    outputs: list[str]
    #: The sizes at which it is still to be compared with PyTorch.
    probes: list[Probe]
    #: The lines that ask whether a selection found anything.
    branches: list[str]
    #: The range of each size of a component's output that the tracer has no formula for.
    ranges: dict[sympy.Expr, AxisRange]


def trace_whole(
    whole: WholeCall, interface: Interface, components: Mapping[str, ComponentSpec], axes: Mapping[str, AxisRange]
) -> WholeTrace:
    """Trace the model over the whole range of its inputs. `axes` are those of its components.

    Raises:
        StageError: It cannot be traced, or not over that range.
    """
    spec = interface.spec
    domain = interface.domain
    example = interface.samples[trace.generic_example(domain)]
    tracing = _Tracing(whole, interface, example, components)
    try:
        exported = trace.trace_over(_Whole(tracing), spec, example.inputs, domain)
    except Untraceable as error:
        error.cause += blame(error)
        raise
    functional = exported
    # This second trace takes longer than the first.
    if any(node.op == "get_attr" or _writes_in_place(node) for node in exported.graph.nodes):
        exported.example_inputs = None  # Or its guards would run as Python.
        with trace.explained(spec), trace.tracer_settings(), taking_sides(only_for_any=True):
            functional = exported.run_decompositions({})
    probes = check_guards(BETWEEN, exported, spec.inputs, domain)
    sites = {node: tracing.sites[node.args[1]] for node in functional.graph.nodes if node.target is OPAQUE}
    calls = {node: site for node, site in sites.items() if isinstance(site, ComponentSpec)}
    return WholeTrace(
        functional,
        tracing.sites,
        tracing.outputs,
        probes,
        branches_of(exported),
        _ranges_in(functional.graph) | ranges_after_resizing(calls, whole.subject, axes),
    )


def _ranges_in(graph: fx.Graph) -> dict[sympy.Expr, AxisRange]:
    ranges = {}
    for node in graph.find_nodes(op="call_function", target=OPAQUE):
        for tensor, (shape, _) in zip(node.meta["val"], _results[node.args[1]], strict=True):
            for traced, size in zip(tensor.shape, shape, strict=True):
                if isinstance(size, AxisRange):
                    ranges[traced.node.expr] = size
    return ranges


def _writes_in_place(node: fx.Node) -> bool:
    """The tracer follows each constant that it sees being made with `detach_`, which writes nothing."""
    return torch_private.writes_in_place(node.target) and node.target is not torch.ops.aten.detach_.default


class _Whole(nn.Module):
    """The model is no submodule of this one, so the tracer leaves its weights real."""

    def __init__(self, tracing: _Tracing) -> None:
        super().__init__()
        self.tracing = tracing

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.tracing.run(tensors)


class _Tracing:
    def __init__(
        self, whole: WholeCall, interface: Interface, example: Recorded, components: Mapping[str, ComponentSpec]
    ) -> None:
        self._whole = whole
        self._interface = interface
        self._arguments = {name: texts.sealed(template) for name, template in example.arguments.items()}
        self._dtypes = {name: tensor.dtype for name, tensor in example.inputs.items()}
        #: The axis that each of the tracer's symbols stands for.
        self._axes: dict[sympy.Expr, str] = {}
        self._components = components
        self._seen = {name: output_ranges(whole, spec) for name, spec in components.items()}
        self._generators: object = None
        self._shapes: dict[str, dict[str, Shape]] = {}
        self.sites: list[ComponentSpec | Noise] = []
        self.outputs: list[str] = []

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.sites.clear()
        self._shapes.clear()
        _results.clear()
        self._generators = _generators()
        self._axes = _axes_of_sizes(self._interface.spec.inputs, tensors)
        subject = self._whole.subject
        named = {
            name: tensor.to(dtype).clone() for (name, dtype), tensor in zip(self._dtypes.items(), tensors, strict=True)
        }
        inputs = {key: structure.rebuild(template, named, subject.model) for key, template in self._arguments.items()}
        calls = {name: functools.partial(self._call, spec) for name, spec in self._components.items()}
        constants = RealConstants(OPAQUE)
        with _attributes_kept(subject.model), routed(subject, calls), constants.active(), StandardNoise(self._draw):
            outputs = structure.flatten_result(texts.unsealed(self._whole.run(inputs, calls)), named)[0]
        self._assert_generators_stand()
        self.outputs = list(outputs)
        return tuple(constants.traced(tensor).clone() for tensor in outputs.values())

    def _call(self, spec: ComponentSpec, arguments: dict[str, Any]) -> Any:
        assert spec.call is not None
        tensors, template = structure.flatten_arguments(
            {name: texts.unsealed(value) for name, value in arguments.items()}
        )
        for name in {**spec.call["arguments"], **template}:
            if structure.canonical(spec.call["arguments"].get(name)) != structure.canonical(template.get(name)):
                raise Untraceable(
                    f"gives {spec.name} another '{name}' when it is traced than when it runs.",
                    "Make the same calls whatever `torch.compiler.is_exporting()` says.",
                )
        shapes = self._output_shapes(spec, tensors)
        dtypes = {output.name: output.dtype for output in spec.outputs} | spec.call["dtypes"]
        results = [(shapes[output.name], getattr(torch, dtypes[output.name])) for output in spec.outputs]
        outputs = self._site(spec, [tensors[tensor.name] for tensor in spec.inputs], results)
        named = {output.name: tensor for output, tensor in zip(spec.outputs, outputs, strict=True)}
        return structure.rebuild(spec.call["result"], with_true_rows(spec.outputs, named), self._whole.subject.model)

    def _output_shapes(self, spec: ComponentSpec, tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
        """From its spec. Where an output has a size that no input has, only the component itself knows the formula."""
        assert spec.call is not None
        sizes: dict[int | str, int] = {
            axis: size
            for tensor in spec.inputs
            for axis, size in zip(tensor.shape, tensors[tensor.name].shape, strict=True)
            if isinstance(axis, str)
        }
        sizes |= {size: size for output in spec.outputs for size in output.shape if isinstance(size, int)}
        is_known = all(axis in sizes for output in spec.outputs for axis in output.shape)
        # The tracer has no formula for the size of a resized photo, so it cannot run the component.
        if is_known or counts_of(spec.outputs) or has_free_unbacked_symbols(list(sizes.values())):
            return {output.name: [sizes.get(axis) for axis in output.shape] for output in spec.outputs}
        part = self._whole.subject.parts[spec.name]
        if part.graph:
            seen = self._seen[spec.name]
            return {output.name: [sizes.get(axis, seen.get(axis)) for axis in output.shape] for output in spec.outputs}
        key = f"{spec.name} {sizes}"
        if key not in self._shapes:
            with torch_private.only_for_shapes(tensors.values()):
                outputs = reference.replay(part.module, spec.call["arguments"], tensors)
            self._shapes[key] = {
                name: [None if has_free_unbacked_symbols(size) else size for size in tensor.shape]
                for name, tensor in outputs.items()
            }
        return self._shapes[key]

    def _draw(self, distribution: str, zeros: Tensor) -> Tensor:
        self._assert_generators_stand()
        noise = Noise(distribution, sum(isinstance(site, Noise) for site in self.sites))
        shape = [self._size_of_noise(size) for size in zeros.shape]
        drawn = self._site(noise, [], [(shape, zeros.dtype)])[0]
        for dimension, (whole, needed) in enumerate(zip(shape, zeros.shape, strict=True)):
            if isinstance(whole, int) and isinstance(needed, torch.SymInt):
                drawn = drawn.index_select(dimension, torch.arange(needed))
        return drawn

    def _size_of_noise(self, size: int | torch.SymInt) -> int | torch.SymInt:
        """The runner knows only the inputs' sizes. For one that follows from them, it draws the most that is needed."""
        if isinstance(size, int) or size.node.expr in self._axes:
            return size
        formula = size.node.expr
        if not formula.free_symbols <= self._axes.keys():
            raise Untraceable("draws noise whose size depends on values.", "Draw it in a fixed size.")
        axes = sorted({self._axes[symbol] for symbol in formula.free_symbols})
        size_at = function_of(formula, self._axes, axes)
        return max(int(size_at(*point)) for point in self._interface.domain.product(axes))

    def _site(
        self, site: ComponentSpec | Noise, operands: list[Tensor], results: list[tuple[Shape, torch.dtype]]
    ) -> list[Tensor]:
        self.sites.append(site)
        _results.append(results)
        return OPAQUE(operands, len(self.sites) - 1, site.distribution if isinstance(site, Noise) else site.name)

    def _assert_generators_stand(self) -> None:
        """What they gave would be baked into the graph."""
        if _generators() != self._generators:
            raise Untraceable(
                "seeds a generator, or draws random numbers in a way that a program cannot.", OTHER_DRAWS_REMEDY
            )


def _axes_of_sizes(specs: Sequence[TensorSpec], tensors: Sequence[Tensor]) -> dict[sympy.Expr, str]:
    axes = {}
    for spec, tensor in zip(specs, tensors, strict=True):
        shape: Shape = tensor.shape
        for axis, size in zip(spec.shape, shape, strict=True):
            if isinstance(size, torch.SymInt):
                axes[size.node.expr] = str(axis)
    return axes


def _generators() -> object:
    with torch_private.outside_the_trace():
        of_torch = torch.get_rng_state().numpy().tobytes()
    return of_torch, random.getstate(), repr(np.random.get_state())


@contextlib.contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """Leave no traced tensor behind in the model, and refuse one that counts its calls."""
    before = [(held, dict(held)) for module in model.modules() for held in (vars(module), buffers_of(module))]
    try:
        yield
        for held, values in before:
            for name, value in values.items():
                now = held.get(name)
                if type(value) in (int, float) and type(now) in (int, float) and repr(now) != repr(value):
                    raise Untraceable(
                        f"changes the attribute '{name}', and so keeps state between calls.",
                        "Keep that number outside the model, or make it a buffer and declare it under `state`.",
                    )
    finally:
        for held, values in before:
            held.clear()
            held.update(values)
