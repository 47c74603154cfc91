"""A function of tensors as a padded graph in ONNX Runtime, without the steps of a whole build."""

import copy

import numpy as np
import torch
from onnx import helper

from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import TensorSpec
from pipeline.export import trace
from pipeline.export.guards import Domain
from pipeline.runtime.values import has_failed
from pipeline.verify.proof import run_with_model_weights
from pipeline.wiring import structure
from tests.export.workbench import Formula

LENGTH = 9


def with_positive_rows(length, count):
    """Rows of which so many start with a positive number."""
    x = torch.randn(length, 6)
    x[:, 0] = x[:, 0].abs() * torch.where(torch.randperm(length) < count, 1, -1)
    return x


def with_ties_reversed(model):
    """A copy in which the last of equal values wins, as it may in TensorRT."""
    nodes = []

    def add(operator, *operands, **attributes):
        nodes.append(helper.make_node(operator, operands, [f"reversed/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    model = copy.deepcopy(model)
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "TopK":
            axis = add("Constant", value_ints=[attributes.get("axis", -1)])
            back = add("Constant", value_ints=[-1])
            last = add("Add", add("Gather", add("Shape", node.input[0]), axis), back)
            node.input[0] = add("Slice", node.input[0], back, add("Constant", value_ints=[-(2**62)]), axis, back)
            places = node.output[1]
            node.output[1] = f"{places}/reversed"
            nodes += [node, helper.make_node("Sub", [last, node.output[1]], [places])]
        elif node.op_type in ("ArgMax", "ArgMin"):
            nodes.append(
                helper.make_node(node.op_type, node.input, node.output, **attributes | {"select_last_index": 1})
            )
        else:
            nodes.append(node)
    graph = helper.make_graph(nodes, "reversed", [], [])
    del model.graph.node[:]
    model.graph.node.extend(graph.node)
    return model


class PaddedGraph:
    """Of `function(model, x)`, for an `x` of `LENGTH` rows, or with `is_dynamic` of 1 to 12."""

    def __init__(self, function, max_results=200, *, is_dynamic=False, **layers):
        torch.manual_seed(0)
        self.model = Formula(function, **layers).eval()
        example = {"x": with_positive_rows(LENGTH, 6)}
        outputs = tuple(
            TensorSpec(name, str(value.dtype).removeprefix("torch."), tuple(value.shape))
            for name, value in self.expected(example["x"]).items()
        )
        inputs = (TensorSpec("x", "float32", ("length" if is_dynamic else LENGTH, 6)),)
        call = {"arguments": {"x": {"tensor": "x"}}}
        spec = ComponentSpec("model", "model.onnx", "model.engine", "fp32", inputs, outputs, call=call)
        domain = Domain({"length": AxisRange(1, LENGTH, 12)} if is_dynamic else {}, [], [{"length": LENGTH}])
        self.graph, self.layout = trace.trace(self.model, spec, example, domain, max_results)
        self.operators = {node.op_type for node in self.graph.graph.node}
        self.spec = ComponentSpec("model", "model.onnx", "model.engine", "fp32", inputs, self.layout.outputs, call=call)
        self.run = run_with_model_weights(self.spec, copy.deepcopy(self.graph), self.model, self.layout.slots)

    def reverse_ties(self):
        self.run = run_with_model_weights(self.spec, with_ties_reversed(self.graph), self.model, self.layout.slots)

    def expected(self, x):
        with torch.no_grad():
            return structure.flatten_result(self.model(x=x.clone()))[0]

    def fails(self, x):
        return any(map(has_failed, self.run({"x": x.numpy()}).values()))

    def assert_matches(self, x):
        actual = self.run({"x": x.numpy()})
        expected = self.expected(x)
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert actual[name].shape == value.shape, name
            np.testing.assert_allclose(actual[name], value, rtol=1e-4, atol=1e-5, err_msg=name)
