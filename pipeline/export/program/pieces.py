"""A piece of the whole model's trace becomes an ONNX graph in fp32, in the way that a component does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.fx import traceback as fx_traceback

from pipeline.contract.components import ComponentSpec
from pipeline.contract.tensors import DTYPES, TensorSpec, axes_of
from pipeline.errors import StageError
from pipeline.export import torch_private, trace, weights
from pipeline.export.frames import line_in
from pipeline.export.guards import Probe
from pipeline.export.intervals import name_of, value_of
from pipeline.export.layout import Selections
from pipeline.export.program.refusal import BETWEEN, Untraceable
from pipeline.export.program.sharing import Shared, with_tensor_for_number
from pipeline.export.program.sizes import Formulas

#: A constant of more elements goes into the side file.
_MOST_INLINE = 1024


@dataclass(frozen=True)
class ExportedPiece:
    #: Its inputs are the piece's, and then its varying constants.
    spec: ComponentSpec
    #: The sizes of its own axes at which it is still to be compared with PyTorch.
    probes: list[Probe]
    selections: Selections


def export_piece(
    name: str, shared: Shared, formulas: Formulas, folder: Path, max_results: int | None, branches: Sequence[str]
) -> ExportedPiece:
    """Write the graph of some pieces, with its side file. `branches` are those of the whole trace.

    Raises:
        StageError: They cannot be exported.
    """
    spec = _spec(name, shared, formulas)
    domain = formulas.domain_of(axes_of(spec.inputs))
    sizes = domain.observed[trace.generic_example(domain)]
    example = {}
    for tensor in spec.inputs:
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
        example[tensor.name] = torch.zeros(shape, dtype=getattr(torch, tensor.dtype))
    module = _Replay(shared, spec)
    try:
        graph, layout = trace.trace(module, spec, example, domain, max_results, branches)
    except StageError as error:
        named = (node for node in shared.first.nodes if name_of(node) and f".{name_of(node)}" in error.cause)
        line = next((line_in(node.stack_trace) for node in named), "")
        raise StageError(error.cause.replace(name, BETWEEN, 1) + line, error.remedy) from error
    (folder / spec.onnx).write_bytes(graph.SerializeToString(deterministic=True))
    if layout.slots:
        weights.write_weights(folder / f"{spec.onnx}.data", module, layout.slots)
    spec = dataclasses.replace(
        spec,
        outputs=layout.outputs,
        index_ranges=layout.checks.index_ranges or None,
        assertions=tuple(layout.checks.assertions) or None,
    )
    return ExportedPiece(spec, layout.probes, layout.selections)


def engine_dtype(node: fx.Node) -> str:
    """The type in which a node's tensor passes from call to call."""
    value = value_of(node)
    dtype = "float32" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        raise Untraceable(
            f"keeps a tensor of {dtype} over a call of a component, and no engine has that.{line_in(node.stack_trace)}",
            "Convert it to a real type before that call.",
        )
    return dtype


def output_spec(name: str, node: fx.Node, formulas: Formulas) -> TensorSpec:
    sizes = map(formulas.known_name, formulas.shape_of(value_of(node)))
    shape = tuple(f"{name}_dim{index}" if size is None else size for index, size in enumerate(sizes))
    return TensorSpec(name, engine_dtype(node), shape)


def _input_spec(name: str, node: fx.Node, formulas: Formulas) -> TensorSpec:
    shape: list[int | str] = []
    for formula in formulas.shape_of(value_of(node)):
        if formula is None:
            raise Untraceable(
                f"passes on a tensor whose size depends on values, and so has no range.{line_in(node.stack_trace)}",
                "Pad it to a fixed size, or move the code that reads it into the component that makes it.",
            )
        shape.append(formulas.name(formula))
    return TensorSpec(name, engine_dtype(node), tuple(shape))


def _spec(name: str, shared: Shared, formulas: Formulas) -> ComponentSpec:
    piece = shared.first
    inputs = [_input_spec(f"input_{index}", node, formulas) for index, node in enumerate(piece.inputs)]
    for position in shared.varying:
        inputs.append(constant_spec(f"constant_{position}", shared.pieces[piece][position].value))
    outputs = tuple(output_spec(f"result_{index}", node, formulas) for index, node in enumerate(piece.outputs))
    call = {"arguments": {tensor.name: {"tensor": tensor.name} for tensor in inputs}}
    # With these suffixes, a script that takes every *.onnx or *.engine still finds the components alone.
    return ComponentSpec(name, f"program.{name}.pb", f"program.{name}.plan", "fp32", tuple(inputs), outputs, call=call)


def constant_spec(name: str, value: Tensor) -> TensorSpec:
    dtype = "float32" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")
    return TensorSpec(name, dtype, tuple(value.shape))


class _Replay(nn.Module):
    """Runs a piece's nodes, so that they can be traced by themselves."""

    def __init__(self, shared: Shared, spec: ComponentSpec) -> None:
        super().__init__()
        self.shared = shared
        self.spec = spec
        self.varying = shared.varying
        for position, constant in enumerate(shared.pieces[shared.first]):
            if constant.is_number or position in self.varying:
                continue
            if constant.value.numel() > _MOST_INLINE:
                self.register_buffer(f"constant_{position}", constant.value.detach())
            else:
                setattr(self, f"constant_{position}", constant.value)

    def forward(self, **tensors: Tensor) -> dict[str, Tensor]:
        piece = self.shared.first
        values: dict[fx.Node, Any] = {
            node: tensors[tensor.name].to(value_of(node).dtype)
            for node, tensor in zip(piece.inputs, self.spec.inputs, strict=False)
        }
        numbers = {}
        for position, constant in enumerate(self.shared.pieces[piece]):
            name = f"constant_{position}"
            if not constant.is_number:
                value = tensors[name] if position in self.varying else getattr(self, name)
                values[constant.node] = value.to(value_of(constant.node).dtype)
            elif position in self.varying:
                numbers[constant.node] = tensors[name]
        with fx_traceback.preserve_node_meta():
            for node in piece.nodes:
                fx_traceback.set_stack_trace([node.stack_trace or ""])
                values[node] = self._value(node, values, numbers)
        return {tensor.name: values[node] for tensor, node in zip(self.spec.outputs, piece.outputs, strict=True)}

    def _value(self, node: fx.Node, values: Mapping[fx.Node, Any], numbers: Mapping[fx.Node, Tensor]) -> Any:
        operands = self.shared.first.sizes.get(node, node.args)
        args, kwargs = fx.map_arg((operands, node.kwargs), values.__getitem__)
        if node in numbers:
            return with_tensor_for_number(node, args, kwargs, numbers[node])
        if name_of(node) == "_assert_scalar":
            # The nodes after it may have been traced with that knowledge.
            torch_private.assume(cast(bool, args[0]))
        target: Any = node.target
        return target(*args, **kwargs)
