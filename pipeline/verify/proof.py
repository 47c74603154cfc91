"""Proving a translation at the limits of fp32, whatever the precision, with the weights of the loaded model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from torch import nn

from pipeline.backends import graphs
from pipeline.backends.onnxruntime.session import open_session, run_session
from pipeline.backends.protocol import LoadOptions
from pipeline.backends.retype import NARROW
from pipeline.contract.components import ComponentSpec
from pipeline.export.weights import Slot, slot_bytes
from pipeline.runtime.results import trimmed
from pipeline.verify.replay import Run


def run_with_model_weights(
    spec: ComponentSpec, model: onnx.ModelProto, module: nn.Module, slots: Sequence[Slot]
) -> Run:
    """A traced fp32 graph in ONNX Runtime. Its weights become inputs, so that none is written or copied."""
    weights = {}
    values = {slot.offset: data for slot, data in zip(slots, slot_bytes(module, slots), strict=True)}
    for tensor, place in list(graphs.external_tensors(model)):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        value = np.frombuffer(values[int(place.get("offset", 0))], dtype).reshape(tensor.dims)
        weights[tensor.name] = value.astype(np.float32) if tensor.data_type in NARROW else value
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in weights:
            del model.graph.initializer[index]
    session = open_session(spec.name, model, {}, LoadOptions(literal=True))
    names = [tensor.name for tensor in spec.outputs]

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        results = run_session(spec.name, session, names, {**inputs, **weights})
        return trimmed(spec.name, spec.outputs, dict(zip(names, results, strict=True)))

    return run
