"""Does each integer kernel compute what the graph says? Alone, it is held to the limits of fp32.

Within a model, rounded activations differ so much from one right result to another that a faulty kernel would pass.
Here no value lies near the border between two codes, so both sides round alike.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline import compare
from pipeline.backends import graphs
from pipeline.backends.arrays import Array
from pipeline.backends.onnxruntime import nodes
from pipeline.backends.onnxruntime.integer_products import Finder, Product
from pipeline.backends.onnxruntime.session import open_session, point_at_spans, run_session
from pipeline.backends.protocol import LoadOptions
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.errors import VerificationError
from pipeline.pace import counted

#: One row has kernels of its own. The other number is no multiple of any tile.
_ROWS = (1, 19)
_TOP = 127


def verify_kernels(component: ComponentSpec, spans: Mapping[str, Span]) -> None:
    """Compare each product that has a kernel with its nodes in the graph.

    Raises:
        VerificationError: One differs.
    """
    model = graphs.read_graph(component.onnx, spans[component.onnx])
    pointed = copy.deepcopy(model)
    side_files = point_at_spans(component.name, pointed, spans)
    finder = Finder(pointed.graph, side_files[0].path.resolve().parent if side_files else Path())
    makers = nodes.makers_of(model.graph)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for product in counted(list(finder.products()), "integer kernels compared"):
        feeds = list(_feeds(product, finder))
        results = []
        for literal in (False, True):
            graph = _alone(product, list(feeds[0]), makers, initializers)
            part = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
            session = open_session(component.name, part, spans, LoadOptions(literal=literal, takes_turns=True))
            results.append([run_session(component.name, session, [product.node.output[0]], feed)[0] for feed in feeds])
        for actual, expected in zip(*results, strict=True):
            breach = compare.limits_for("fp32").breach(compare.measure(actual, expected))
            if breach:
                raise VerificationError(
                    f"ONNX Runtime's integer kernel for {product.node.name} of {component.name} does not match the "
                    f"graph on this processor: {breach}.",
                    "Install another release of onnxruntime, or choose the format int8-weights.",
                )


def _alone(
    product: Product,
    inputs: list[str],
    makers: Mapping[str, onnx.NodeProto],
    initializers: Mapping[str, onnx.TensorProto],
) -> onnx.GraphProto:
    """The nodes between a product's inputs and its result."""
    graph = onnx.GraphProto(name="product")
    graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in inputs)
    graph.output.append(helper.make_tensor_value_info(product.node.output[0], TensorProto.FLOAT, None))
    known = {"", *inputs}

    def add(name: str) -> None:
        if name in known:
            return
        if name in initializers:
            known.add(name)
            graph.initializer.append(initializers[name])
            return
        known.update(makers[name].output)
        for operand in makers[name].input:
            add(operand)
        graph.node.append(makers[name])

    add(product.node.output[0])
    return graph


def _feeds(product: Product, finder: Finder) -> Iterator[dict[str, Array]]:
    """Inputs that use every code. The sums then reach the sizes at which a kernel might saturate."""
    generator = np.random.default_rng(0)
    outputs, inputs, *window = product.weight.codes.dims
    dilations = next((attribute.ints for attribute in product.node.attribute if attribute.name == "dilations"), ())
    edges = [size * max(dilations, default=1) + 2 for size in window]
    for rows in _ROWS[:1] if window else _ROWS:
        codes = generator.integers(-_TOP, _TOP + 1, (rows, inputs, *edges))
        if product.input_scale:
            values = (codes + generator.choice([-9.3, 0.3, 9.3], codes.shape)) * finder.values_of(product.input_scale)
        else:
            blocks = codes.reshape(-1, product.input_block or inputs)
            blocks[:, 0] = _TOP
            values = (blocks * generator.uniform(0.001, 0.03, (len(blocks), 1))).reshape(codes.shape)
        feed = {product.source: values.astype(np.float32)}
        if product.bias and product.bias != product.source:
            feed[product.bias] = generator.standard_normal(outputs, np.float32) * np.float32(0.01)
        yield feed
