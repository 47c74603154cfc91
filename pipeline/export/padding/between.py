"""Selected rows in a program's trace: those that a component gives, and the assertions on their number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from pipeline.contract.tensors import TensorSpec, counts_of
from pipeline.export.intervals import name_of, value_of
from pipeline.export.padding.calls import Call, require, rule
from pipeline.export.padding.selections import counted_symbols, symbols_in
from pipeline.export.padding.tensors import Padded


@torch.library.custom_op("enginesmith::first_rows", mutates_args=())
def _first_rows(count: Tensor, most: int) -> Tensor:
    raise NotImplementedError("it is only ever traced")


@_first_rows.register_fake
def _(count: Tensor, most: int) -> Tensor:
    return count.new_empty(torch.library.get_ctx().new_dynamic_size())


@rule("first_rows")
def first_rows(call: Call) -> Padded:
    """The indices of the true rows in a component's padded output."""
    count = call.operand().tensor.reshape(())
    most = call.number("most")
    require(count <= most, "there must be no more results than max_results")
    return Padded(torch.arange(most), {0: count.clamp(0, most)})


def with_true_rows(specs: Sequence[TensorSpec], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In a trace, the outputs of a component's engine as the component itself gives them."""
    counts = counts_of(specs)
    own = {name: tensor for name, tensor in outputs.items() if name not in counts}
    rows: dict[str, Tensor] = {}
    for spec in specs:
        if spec.padding is None:
            continue
        dimension = spec.padding.dimension
        count = spec.padding.count
        if count not in rows:
            rows[count] = torch.ops.enginesmith.first_rows(outputs[count], spec.shape[dimension])
        own[spec.name] = own[spec.name].index_select(dimension, rows[count])
    return own


def checks_of_counts(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """Each assertion on the number of selected rows, with the tensors of those rows."""
    counted = counted_symbols(graph)

    def tensors_of(number: fx.Node) -> set[fx.Node]:
        if isinstance(value_of(number), Tensor):
            return {number} if counted & symbols_in(value_of(number)) else set()
        return set().union(*map(tensors_of, number.all_input_nodes))

    checks = {node: tensors_of(node) for node in graph.nodes if name_of(node) == "_assert_scalar"}
    return {node: tensors for node, tensors in checks.items() if tensors}
