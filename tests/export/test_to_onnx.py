"""A graph is traced a second time only where it must be, and gives what torch's own exporter gives."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

from pipeline.export import to_onnx
from tests.export.workbench import Formula, assert_exports, rows, run_module


def no_ops(model, x):
    y = functional.dropout(model.mix(x).mT.contiguous().detach(), 0.5, training=False)
    return y, y.to(torch.float32).view(2, -1), y.to(torch.int32).type_as(x), (y > 0) & (y < 1)


def writes(model, x):
    y = model.mix(x)
    part = y[..., 0]
    y[..., :2].mul_(2)
    return y.detach().contiguous().float().neg_() + y, part * 2


@pytest.mark.parametrize(("function", "is_short"), [(no_ops, True), (writes, False)])
def test_the_graph_computes_what_the_stock_exporters_does(tmp_path, monkeypatch, function, is_short):
    taken, made_ready = [], to_onnx._made_ready
    monkeypatch.setattr(to_onnx, "_made_ready", lambda *given: taken.append(made_ready(*given)) or taken[-1])
    model, inputs = Formula(function), rows(2, 7)
    ours = run_module(tmp_path, model, engine=False).runs["model"](inputs)
    stock = torch.onnx.export(model, (), kwargs=inputs, optimize=False, opset_version=20, verbose=False).model_proto
    theirs = onnxruntime.InferenceSession(stock.SerializeToString()).run(None, {"x": inputs["x"].numpy()})
    assert taken == [is_short]
    for one, other in zip(ours.values(), theirs, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


def test_the_graph_has_no_form_for_which_a_literal_run_copies_weights(tmp_path):
    def function(model, x):
        chosen = model.table.weight[(x[..., 0] > 0).long()]
        return functional.scaled_dot_product_attention(*[(x + chosen)[:, None]] * 3).clamp(min=0)

    assert_exports(tmp_path, Formula(function, table=torch.nn.Embedding(2, 6)))
    nodes = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph.node
    orders = [list(each.ints) for node in nodes if node.op_type == "Transpose" for each in node.attribute]
    assert "CastLike" not in {node.op_type for node in nodes}
    assert all(order != sorted(order) for order in orders)
