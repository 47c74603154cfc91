"""After a failed comparison: the first submodule whose output the graph does not reproduce."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import onnx
import torch
from torch import nn

from pipeline import compare, torch_private
from pipeline.backends import arrays, graphs
from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.onnxruntime.session import open_session, run_session
from pipeline.backends.protocol import LoadOptions
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.export import precision
from pipeline.export.ranking.components import with_reference_choices
from pipeline.store.samples import Sample
from pipeline.verify.replay import fault_in, feed_of, gate_of, own_errors, with_true_rows
from pipeline.wiring.encoders import unfused

#: An element that overflow turned to zero is off by this much, which is less than the ceilings allow.
_PLAINLY_WRONG = 0.5


def locate_fault(
    module: nn.Module,
    spec: ComponentSpec,
    spans: Mapping[str, Span],
    samples: Sequence[Sample],
    chosen: Mapping[str, float],
) -> str:
    """A sentence on where a component's failed comparison comes from."""
    gate = gate_of(spec, samples, chosen)
    limits = max(gate.limits.values(), key=lambda errors: errors.relative)
    inexact = [sample for sample, own in zip(samples, own_errors(spec, samples), strict=True) if gate.fault([own])]
    if inexact and spec.precision != "fp32":
        outputs, decision = with_reference_choices(spec, module, inexact[0])
        if decision and not gate.fault([gate.measure_against({}, outputs, inexact[0])]):
            return f"It comes of near ties in {decision.description}, which change more than the order of rows."
        path = _narrow_divergence(
            module, spec, inexact[0], compare.Limits(limits.relative, min(limits.worst, _PLAINLY_WRONG))
        )
    else:
        engine = OnnxRuntimeBackend().load(spec, spec.onnx, spans, LoadOptions(literal=True))
        run = with_true_rows(spec, engine.run)
        wrong = next((sample for sample in samples if fault_in(spec, run, sample, gate)), None)
        if wrong is None:
            return "Its ONNX graph does match PyTorch in ONNX Runtime, so the difference arises in the engine."
        path = _graph_divergence(module, spec, spans, wrong, limits)
    if path is None:
        return f"No submodule diverges first: it begins in the forward of {type(module).__name__} itself."
    place = f"The first submodule that diverges is {path} ({type(module.get_submodule(path)).__name__})."
    return place + (_underflow(module, spec, inexact[0], path) if inexact and spec.precision == "fp16" else "")


def _underflow(module: nn.Module, spec: ComponentSpec, sample: Sample, path: str) -> str:
    """Sentences to add, if a submodule's values are too small for fp16."""
    outputs = _submodule_outputs(module, lambda: precision.recompute(module, spec, sample.inputs))
    size = min(compare.typical_size(values) for name, values in outputs if name == path)
    least = torch.finfo(torch.float16).smallest_normal
    if not 0 < size < least:
        return ""
    return (
        f" Its values, of about {size:.0e}, underflow: fp16 loses digits below {least:.0e}, and then gives zeros."
        " That is common in a model that was never trained. bf16 has the range of fp32."
    )


def _graph_divergence(
    module: nn.Module, spec: ComponentSpec, spans: Mapping[str, Span], sample: Sample, limits: compare.Limits
) -> str | None:
    """The submodule's path; `None` if every submodule agrees, which leaves the component's own code."""
    model = graphs.read_graph(spec.onnx, spans[spec.onnx])
    leaving = _values_leaving_scopes(model.graph)
    names = sorted(
        {name for values in leaving.values() for name in values} - {output.name for output in model.graph.output}
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    names = [output.name for output in model.graph.output]
    feed = {
        name: arrays.cast(v, "float32") if arrays.is_float(arrays.dtype_name(v)) else v
        for name, v in feed_of(spec, sample).items()
    }
    session = open_session(spec.name, model, spans, LoadOptions(literal=True))
    in_graph = dict(zip(names, run_session(spec.name, session, names, feed), strict=True))

    for path, expected in _submodule_outputs(module, lambda: precision.recompute(module, spec, sample.inputs)):
        alike = [
            in_graph[name] for name in leaving.get(path, ()) if getattr(in_graph[name], "shape", None) == expected.shape
        ]
        if alike and all(
            limits.breach(compare.measure(value, expected, strict=spec.precision == "fp32")) for value in alike
        ):
            return path
    return None


def _narrow_divergence(module: nn.Module, spec: ComponentSpec, sample: Sample, limits: compare.Limits) -> str | None:
    """As `_graph_divergence`, for PyTorch itself in the component's precision."""
    wide = _submodule_outputs(module, lambda: precision.recompute(module, spec, sample.inputs))
    narrow = _submodule_outputs(module, lambda: precision.emulate(module, spec, sample.inputs))
    pairs = zip(wide, narrow, strict=False)
    return next(
        (path for (path, expected), (_, actual) in pairs if limits.breach(compare.measure(actual, expected))), None
    )


def _values_leaving_scopes(graph: onnx.GraphProto) -> dict[str, set[str]]:
    """For each submodule, the values that its nodes make and that something outside it reads."""

    def scopes(node: onnx.NodeProto) -> set[str]:
        parts = node.name.rpartition("/")[0].split(".")
        return {".".join(parts[: count + 1]) for count in range(len(parts))} - {""}

    makers = {value: scopes(node) for node in graph.node for value in node.output}
    leaving = defaultdict(set)
    for node in graph.node:
        for value in node.input:
            for scope in makers.get(value, set()) - scopes(node):
                leaving[scope].add(value)
    return leaving


def _submodule_outputs(module: nn.Module, call: Callable[[], object]) -> list[tuple[str, arrays.Array]]:
    """Each submodule's first float output, in the order in which they finish."""
    outputs: list[tuple[str, arrays.Array]] = []

    def keep(path: str, _module: nn.Module, _arguments: object, result: object) -> None:
        floats = [
            leaf for leaf in torch_private.tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_floating_point()
        ]
        outputs.extend((path, arrays.to_numpy(leaf.float().clone())) for leaf in floats[:1])

    with unfused(module), contextlib.ExitStack() as hooks:
        for path, child in module.named_modules():
            if path:
                hooks.enter_context(child.register_forward_hook(functools.partial(keep, path)))
        call()
    return outputs
