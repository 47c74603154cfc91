"""Prunes every weight below a threshold."""

import contextlib

import numpy as np
import onnx_ir as ir

THRESHOLD = 0.1


def apply(graph, component):
    for value in graph.graph.initializers.values():
        weights = value.const_value.numpy()
        value.const_value = ir.tensor(np.where(np.abs(weights) < THRESHOLD, 0, weights), name=value.name)
    return graph


@contextlib.contextmanager
def reference(module, component):
    originals = {parameter: parameter.data for parameter in module.parameters()}
    for parameter, weights in originals.items():
        parameter.data = weights * (weights.abs() >= THRESHOLD)
    yield
    for parameter, weights in originals.items():
        parameter.data = weights
