"""A graph that is run as written gives its own values, and makes no copy of a weight."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from pipeline.backends.onnxruntime.session import open_session
from pipeline.backends.protocol import LoadOptions

WEIGHT = np.arange(16).reshape(4, 4) % 7 - 3
X = np.arange(8).reshape(1, 2, 4) % 3


def run(nodes, dtype, outputs=("y",)):
    """The results, and the operators that were left. `x` is in fp32, unless the weight holds integers."""
    x = X.astype(dtype if dtype == np.int64 else np.float32)
    weights = [numpy_helper.from_array(WEIGHT.astype(dtype), "w"), numpy_helper.from_array(np.array([[2]]), "row")]
    inputs = [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)]
    graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    results = open_session("model", model, {}, LoadOptions(literal=True)).run(None, {"x": x})
    return results, [node.op_type for node in model.graph.node]


def transpose(order):
    return helper.make_node("Transpose", ["w"], ["turned"], perm=order)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", [[1, 0], [0, 1]])
def test_a_product_takes_the_weight_in_the_order_that_the_graph_says(dtype, order):
    cast = helper.make_node("Cast", ["turned"], ["wide"], to=TensorProto.FLOAT)
    (y,), left = run([transpose(order), cast, helper.make_node("MatMul", ["x", "wide"], ["y"])], dtype)
    np.testing.assert_array_equal(y, X @ WEIGHT.transpose(order))
    assert ("Transpose" in left) == (order == [0, 1])


def test_a_product_of_integers_stays_as_it_is():
    (y,), left = run([transpose([1, 0]), helper.make_node("MatMul", ["x", "turned"], ["y"])], np.int64)
    np.testing.assert_array_equal(y, X @ WEIGHT.T)
    assert left == ["Transpose", "MatMul"]


def test_a_transpose_that_something_else_reads_is_kept():
    nodes = [transpose([1, 0]), helper.make_node("MatMul", ["x", "turned"], ["y"])]
    (y, turned), _ = run(nodes, np.float32, ("y", "turned"))
    np.testing.assert_array_equal(y, X @ WEIGHT.T)
    np.testing.assert_array_equal(turned, WEIGHT.T)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("operator", ["Gather", "GatherND"])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_lookup_widens_only_its_rows(dtype, operator, order):
    (y,), left = run([transpose(order), helper.make_node(operator, ["turned", "row"], ["y"])], dtype)
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y.reshape(-1), WEIGHT.transpose(order)[2])
    assert left == ([operator, "Cast"] if order == [0, 1] else ["Cast", "Transpose", operator])
