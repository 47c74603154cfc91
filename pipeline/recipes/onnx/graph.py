"""An ONNX file as a module that ONNX Runtime computes, and as the graph of a component."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import nn

from pipeline.backends import arrays, graphs
from pipeline.backends.anonymize import anonymize
from pipeline.backends.onnxruntime.session import FAILURES, open_session
from pipeline.backends.protocol import LoadOptions
from pipeline.backends.retype import NARROW, retype_to_fp32
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.contract.tensors import DTYPE_OF_PRECISION, DTYPES, TensorSpec
from pipeline.errors import InputError, VerificationError, listing, summary
from pipeline.export import precision
from pipeline.export.fingerprint import state_of
from pipeline.export.passes import ROOT
from pipeline.export.ranking.nudging import note_unknown_step
from pipeline.recipes.onnx import half, quantizable
from pipeline.recipes.onnx.pieces import Pieces
from pipeline.recipes.onnx.products import products_of

if TYPE_CHECKING:
    import onnxruntime

logger = logging.getLogger(__name__)

#: Smaller tensors stay in the graph, where shape inference can read them.
_LEAST_WEIGHT = 1024
_SIZED_BY_VALUES = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression"})
#: By file and process: a session's threads do not survive a fork, and its destructor would wait for them.
_sessions: dict[tuple[Path, int], onnxruntime.InferenceSession] = {}
_rounding_twins: dict[tuple[Path, int], tuple[onnxruntime.InferenceSession, list[arrays.Array]]] = {}
_pieces: dict[tuple[Path, int, bool], Pieces] = {}


class GivenGraph(nn.Module):
    """Its buffers hold the bytes of the weights, so that they are hashed and written as any model's are.

    With `to_quantize`, the weights of its products are parameters, and torch multiplies by them.
    """

    def __init__(self, path: Path, *, to_quantize: bool = False) -> None:
        super().__init__()
        self._to_quantize = to_quantize
        model = graphs.read_graph(path.name, Span.of(path))
        for value in (*model.graph.input, *model.graph.output):
            if not value.type.HasField("tensor_type"):
                raise InputError(f"'{value.name}' of {path.name} is no tensor.", "Export it with tensors alone.")
        self.path, (self.inputs, self.outputs) = path, graphs.interface(model)
        if odd := [spec for spec in (*self.inputs, *self.outputs) if spec.dtype not in DTYPES]:
            raise InputError(
                f"{path.name} has a tensor that no engine takes: {odd[0]}.", "Export it with another dtype."
            )
        graphs.assert_no_nan(model, path)
        anonymize(model)
        self._architecture = [
            *(node.op_type for node in model.graph.node),
            *(str(list(tensor.dims)) for tensor in model.graph.initializer),
        ]
        for tensor, place in graphs.external_tensors(model):
            tensor.raw_data = graphs.read_external(place, path.parent)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        dtypes = {spec.dtype for spec in (*self.inputs, *self.outputs)}
        dtypes |= {onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).name for weight in model.graph.initializer}
        self.precision = next((name for name in ("bf16", "fp16") if DTYPE_OF_PRECISION[name] in dtypes), "fp32")
        if to_quantize:
            quantizable.assert_unquantized(path.name, model, self.precision)
            quantizable.store_weights_plainly(model.graph)
        self.weights: dict[str, str] = {}
        for index, tensor in enumerate(model.graph.initializer):
            if len(data := tensor.raw_data) >= _LEAST_WEIGHT:
                self.weights[tensor.name] = f"weight_{index}"
                self.register_buffer(f"weight_{index}", torch.frombuffer(bytearray(data), dtype=torch.uint8))
                tensor.ClearField("raw_data")
        self.rest = model.SerializeToString(deterministic=True)
        self.digest = hashlib.sha256(self.rest).hexdigest()
        self.register_buffer("rest_digest", torch.tensor(list(bytes.fromhex(self.digest)), dtype=torch.uint8))
        if to_quantize:
            self._make_parameters()

    def _make_parameters(self) -> None:
        model = self.graph()
        for value, data in self._stored(model).items():
            if products_of(model.graph, value):
                weight = nn.Parameter(arrays.to_tensor(_values_of(value, data)), requires_grad=False)
                setattr(self, str(value.name).removeprefix(f"{ROOT}."), weight)

    def extra_repr(self) -> str:
        """Its operators and the shapes of its weights, which training does not change."""
        return " ".join(self._architecture)

    def forward(self, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        feed = self._feed(inputs)
        names = [spec.name for spec in self.outputs]
        if not all(arrays.is_float(spec.dtype) for spec in self.outputs):
            note_unknown_step()
        is_narrowed = self.is_narrowed_in(precision.emulated.get())
        if self._to_quantize:
            weights = {f"{ROOT}.{name}": weight for name, weight in self.named_parameters()}
            results = self._pieces(is_narrowed).run(feed, weights)
        else:
            results = self._run_rounded(feed) if is_narrowed else self._session().run(names, feed)
        if is_narrowed and results.pop() == np.inf:
            raise VerificationError(
                f"{self.path.name} overflows in fp16: a weight or a result passes 65,504.", "Set precision to fp32."
            )
        return dict(zip(names, map(arrays.to_tensor, results), strict=True))

    def _feed(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, arrays.Array]:
        if inputs.keys() != {spec.name for spec in self.inputs}:
            raise ValueError(f"it takes {listing(spec.name for spec in self.inputs)}, not {listing(inputs)}")
        feed = {spec.name: arrays.to_numpy(inputs[spec.name]) for spec in self.inputs}
        for spec in self.inputs:
            if arrays.is_float(spec.dtype):
                feed[spec.name] = feed[spec.name].astype("float64" if spec.dtype == "float64" else "float32")
        return feed

    def _pieces(self, is_narrowed: bool) -> Pieces:
        key = self.path, os.getpid(), is_narrowed
        if key not in _pieces:
            model = self.graph()
            stored = self._stored(model)
            products = [product for weight in stored for product in products_of(model.graph, weight)]
            if is_narrowed:
                half.round_graph(model, self._plan(model))
            for value, data in stored.items():
                if not isinstance(data, nn.Parameter):
                    value.const_value = ir.tensor(_values_of(value, data), name=value.name)
            common.NameFixPass()(model)
            _pieces[key] = Pieces(self.path.name, model, products)
        return _pieces[key]

    def is_narrowed_in(self, wanted: str) -> bool:
        return (self.precision, wanted) == ("fp32", "fp16")

    def _run_rounded(self, feed: Mapping[str, arrays.Array]) -> list[arrays.Array]:
        """What the engine in fp16 should give. The last result is the greatest size on the way."""
        key = self.path, os.getpid()
        if key not in _rounding_twins:
            _rounding_twins[key] = self._rounding_twin()
        session, weights = _rounding_twins[key]
        names = [value.name for value in session.get_inputs()]
        results: list[arrays.Array] = session.run(None, dict(zip(names, [*feed.values(), *weights], strict=True)))
        return results

    def _rounding_twin(self) -> tuple[onnxruntime.InferenceSession, list[arrays.Array]]:
        """The weights become its last inputs, so that none is copied."""
        model = self.graph()
        half.round_graph(model, self._plan(model))
        weights = []
        for value, buffer in self._stored(model).items():
            held = value.const_value
            assert held is not None
            weights.append(_values_of(value, buffer))
            del model.graph.initializers[str(value.name)]
            value.const_value = None
            value.dtype = held.dtype
            model.graph.inputs.append(value)
        common.NameFixPass()(model)
        options = LoadOptions(literal=True)
        return open_session(self.path.name, ir.to_proto(model), {}, options, keeps_casts=True), weights

    def _plan(self, model: ir.Model) -> half.Plan:
        plan = half.plan_of(model)
        if not plan or any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes()):
            reason = "it is quantized already" if plan else "it multiplies by no weight in fp32"
            raise InputError(f"{self.path.name} cannot be converted to fp16: {reason}.", "Leave precision out.")
        return plan

    def _stored(self, model: ir.Model) -> dict[ir.Value, torch.Tensor]:
        """The weights of what `graph` gave, each with its bytes."""
        buffers = {f"{ROOT}.{name}": buffer for name, buffer in state_of(self).items()}
        return {value: buffers[name] for name, value in model.graph.initializers.items() if name in buffers}

    def has_sizes_by_values(self) -> bool:
        """Whether it has an operator whose result's size depends on values."""
        return any(node.op_type in _SIZED_BY_VALUES for node in self.graph().graph.all_nodes())

    def runs_on(self, inputs: Mapping[str, torch.Tensor]) -> bool:
        """Whether ONNX Runtime takes these inputs. `StageError` if it cannot load the graph."""
        session = self._session()
        try:
            session.run(None, self._feed(inputs))
        except FAILURES:
            return False
        return True

    def _session(self) -> onnxruntime.InferenceSession:
        if (key := (self.path, os.getpid())) not in _sessions:
            model = graphs.read_graph(self.path.name, Span.of(self.path))
            files = {place["location"] for _, place in graphs.external_tensors(model)}
            spans = {file: Span.of(self.path.parent / file) for file in files}
            _sessions[key] = open_session(self.path.name, model, spans, LoadOptions(literal=True))
        return _sessions[key]

    def graph(self, *, widened: bool = False, for_engine: bool = False) -> ir.Model:
        """Each of its weights has a buffer's name, and no values."""
        proto = onnx.load_model_from_string(self.rest)
        if for_engine and self._to_quantize:
            proto = quantizable.in_recent_opset(self.path.name, proto)
        if widened:
            retype_to_fp32(proto, NARROW)
        try:
            model = ir.from_proto(proto)
            common.RemoveInitializersFromInputsPass()(model)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{self.path.name} is not valid ONNX: {summary(error)}", "Export it again.") from error
        model.ir_version = max(model.ir_version, 4)  # Before that, each weight had to be an input too.
        for name, value in list(model.graph.initializers.items()):
            if buffer := self.weights.get(name) or self.weights.get(name.removesuffix("::stored")):
                value.name = f"{ROOT}.{buffer}"
        return model

    def interface(self, spec: ComponentSpec) -> ComponentSpec:
        """The component with its inputs in the file's order, and each tensor in the file's dtype.

        Only float64, which no engine has, becomes float32. So do 16 bits, where the config asks for fp32.

        Args:
            spec: As the recorded calls show it: with its inputs sorted by name, and all floats in its precision.
        """

        def typed(tensor: TensorSpec, declared: TensorSpec) -> TensorSpec:
            if declared.dtype == "float64":
                logger.warning("'%s' is float64, which no engine has, so the bundle has it in float32", tensor.name)
                return dataclasses.replace(tensor, dtype="float32")
            if spec.precision in ("fp32", "tf32"):
                return tensor
            return dataclasses.replace(tensor, dtype=declared.dtype)

        if self.is_narrowed_in(spec.precision):
            self._plan(self.graph())  # A graph that cannot be converted is refused before its samples are run.
        assert spec.call is not None
        arguments = {declared.name: spec.call["arguments"][declared.name] for declared in self.inputs}
        recorded = {tensor.name: tensor for tensor in spec.inputs}
        inputs = tuple(typed(recorded[arguments[declared.name]["tensor"]], declared) for declared in self.inputs)
        outputs = tuple(typed(tensor, declared) for tensor, declared in zip(spec.outputs, self.outputs, strict=True))
        return dataclasses.replace(spec, inputs=inputs, outputs=outputs, call={**spec.call, "arguments": arguments})

    def graph_for(self, spec: ComponentSpec) -> ir.Model:
        """The graph with the tensors of a component that `interface` gave."""
        model = self.graph(widened=DTYPE_OF_PRECISION[spec.precision] == "float32", for_engine=True)
        if self.is_narrowed_in(spec.precision):
            half.narrow_graph(model, self._plan(model), self._stored(model))
            # As in any model, a parameter is stored in the engine's precision.
            for name, _ in self.named_parameters():
                half.store_narrow(model.graph, model.graph.initializers[f"{ROOT}.{name}"])
        graph = model.graph
        by_values = self.has_sizes_by_values()
        axes = {size for given in self.inputs for size in given.shape}
        given = list(graph.inputs)
        graph.inputs.clear()
        for old, wanted in zip(given, spec.inputs, strict=True):
            kind = ir.TensorType(_element_type(wanted.dtype))
            graph.inputs.append(new := ir.Value(name=wanted.name, type=kind, shape=ir.Shape(wanted.shape)))
            graph.insert_before(graph[0], node := _converted(new, old.dtype))
            old.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        for index, (declared, wanted) in enumerate(zip(self.outputs, spec.outputs, strict=True)):
            graph.outputs[index].name = f"{graph.outputs[index].name}:given"
            graph.append(node := _converted(graph.outputs[index], _element_type(wanted.dtype)))
            # The samples may share a size that depends on values.
            free = {
                at for at, size in enumerate(declared.shape) if by_values and type(size) is str and size not in axes
            }
            shape = [f"{wanted.name}_dim{at}" if at in free else size for at, size in enumerate(wanted.shape)]
            graph.outputs[index] = result = node.outputs[0]
            result.name = wanted.name
            result.shape = ir.Shape(shape)
        common.NameFixPass()(model)
        return model


def _values_of(weight: ir.Value, data: torch.Tensor) -> arrays.Array:
    """A view of a weight's bytes, with the type and the shape that it has in the graph."""
    assert weight.const_value is not None
    return arrays.to_numpy(data).view(weight.const_value.dtype.numpy()).reshape(weight.const_value.shape.numpy())


def _element_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(arrays.numpy_dtype(dtype))


def _converted(value: ir.Value, dtype: Any) -> ir.Node:
    node = ir.node("Identity", [value]) if value.dtype == dtype else ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype = dtype
    return node
