"""Is the quantized graph what was meant? A comparison with the simulation that leaves no room for a wrong scale.

Where activations are rounded, a last bit can tip a value to the next code, and a few layers on the two sides differ as
much as each does from fp32. So the graph runs with that rounding led past its products, and is held to the usual
limits. Each rounding runs on the side, and is compared on the very input that the graph gave it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from pipeline import compare
from pipeline.backends import arrays, graphs
from pipeline.backends.onnxruntime.session import open_session, run_session
from pipeline.backends.protocol import LoadOptions
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import folder_spans
from pipeline.errors import VerificationError
from pipeline.export import activations
from pipeline.export.sampling import with_rounding_error
from pipeline.pace import counted
from pipeline.quantize.graph import Written
from pipeline.quantize.rounding import Quantized
from pipeline.runtime.results import trimmed
from pipeline.store.samples import Sample
from pipeline.verify.gate import Measured, widened
from pipeline.verify.replay import feed_of, gate_of, measure_sample, own_errors

#: Of each activation, about so many rows are compared.
_ROWS = 16
_REMEDY = "Leave out any `transforms` that edit its Q/DQ nodes, or list that layer under quality.keep."


def prove(
    spec: ComponentSpec,
    folder: Path,
    layers: Mapping[str, Quantized],
    written: Mapping[str, Written],
    unrounded: Sequence[Sample],
    limits: Mapping[str, float],
    module: nn.Module,
) -> None:
    """`unrounded` holds the results of the simulated `module`, with quantized weights and activations as they come."""
    spans = folder_spans(folder)
    model = graphs.read_graph(spec.onnx, spans[spec.onnx])
    taps = _tap(spec.name, model, layers, written)
    session = open_session(spec.name, model, spans, LoadOptions(literal=True))
    names = [e.name for e in spec.outputs]

    def run(inputs: Mapping[str, arrays.Array]) -> dict[str, arrays.Array]:
        feed = {
            name: arrays.cast(array, "float32") if arrays.is_float(array.dtype.name) else array
            for name, array in inputs.items()
        }
        results = dict(zip([*names, *taps], run_session(spec.name, session, [*names, *taps], feed), strict=True))
        for name, layer in layers.items():
            _assert_same(spec.name, f"weights of {name}", results[f"{written[name].weight}/tap"], expected[name])
            for rounding in written[name].inputs:
                rounded = layer.rounded(torch.from_numpy(results[f"{rounding.source}/tap"])).numpy()
                _assert_same(spec.name, f"rounded input of {name}", results[f"{rounding.result}/tap"], rounded)
        return trimmed(spec.name, spec.outputs, {name: results[name] for name in names})

    expected = {name: _probed_weight(layer, written[name].factor) for name, layer in layers.items()}
    if not any(layer.inputs for layer in written.values()):
        # Only weights are rounded, so `verify` compares the rest at the usual limits.
        run(feed_of(spec, min(unrounded, key=lambda sample: sum(array.size for array in sample.inputs.values()))))
        return
    gate = gate_of(spec.unrounded(), unrounded, limits)
    calls = [measure_sample(spec, run, sample, gate) for sample in counted(unrounded, "samples compared")]

    def own_errors_in(index: int) -> list[Measured]:
        with activations.unrounded():
            return own_errors(spec, [with_rounding_error(spec, module, gate.floors, unrounded[index])])

    if spec.precision == "fp32":
        gate = widened(gate, calls, own_errors_in, limits)
    if fault := gate.fault(calls):
        raise VerificationError(f"{spec.name} does not match its quantization in PyTorch in {fault}.", _REMEDY)


def _assert_same(component: str, what: str, actual: arrays.Array, expected: arrays.Array) -> None:
    if breach := compare.limits_for("fp32").breach(compare.measure(actual, expected)):
        raise VerificationError(
            f"{component} does not match its quantization in PyTorch in the {what}: {breach}.", _REMEDY
        )


def _probed_weight(layer: Quantized, factor: torch.Tensor | None) -> arrays.Array:
    product: arrays.Array = layer.weight().flatten(1).numpy() @ _probe(layer)
    return product if factor is None else product * factor.numpy()


def _probe(layer: Quantized) -> arrays.Array:
    """Its product with a weight shows a fault in any of it, and is far smaller."""
    return np.random.default_rng(0).standard_normal(layer.codes[0].numel(), np.float32)


def _tap(
    component: str, model: onnx.ModelProto, layers: Mapping[str, Quantized], written: Mapping[str, Written]
) -> list[str]:
    """Lead the graph's products past the rounding of their inputs, and add an output for each value to compare."""
    graph = model.graph
    roundings = [rounding for layer in written.values() for rounding in layer.inputs]
    bypass = {rounding.result: rounding.smoothed for rounding in roundings}
    taps = {name: _some_rows(name) for rounding in roundings for name in (rounding.source, rounding.result)}
    for name, layer in layers.items():
        taps[written[name].weight] = _probed(written[name].weight, _probe(layer))
    if lost := sorted(taps.keys() - {name for node in graph.node for name in node.input}):
        raise VerificationError(f"the quantization of {component} cannot be checked: {lost[0]} is gone.", _REMEDY)
    # Each tap follows its value at once, so that the value need not stay in memory.
    nodes = [node for value in (*graph.input, *graph.initializer) for node in taps.get(value.name, ())]
    for node in graph.node:
        node.input[:] = [bypass.get(name, name) for name in node.input]
        nodes += [node, *(tap for name in node.output for tap in taps.get(name, ()))]
    ordered = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(ordered.node)
    graph.output.extend(helper.make_tensor_value_info(f"{name}/tap", TensorProto.FLOAT, None) for name in taps)
    return [f"{name}/tap" for name in taps]


def _some_rows(name: str) -> list[onnx.NodeProto]:
    rows, count, start, most, share, one, step = (f"{name}/tap{index}" for index in range(7))
    return [
        *(_constant(key, np.array([value])) for key, value in ((start, 0), (most, _ROWS), (one, 1))),
        helper.make_node("Flatten", [name], [rows], axis=-1),
        helper.make_node("Shape", [rows], [count], end=1),
        helper.make_node("Div", [count, most], [share]),
        helper.make_node("Add", [share, one], [step]),
        helper.make_node("Slice", [rows, start, count, start, step], [f"{name}/tap"]),
    ]


def _probed(name: str, probe: arrays.Array) -> list[onnx.NodeProto]:
    return [
        _constant(f"{name}/tap0", probe),
        helper.make_node("Flatten", [name], [f"{name}/tap1"], axis=1),
        helper.make_node("MatMul", [f"{name}/tap1", f"{name}/tap0"], [f"{name}/tap"]),
    ]


def _constant(name: str, value: arrays.Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
