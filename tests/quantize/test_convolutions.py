"""A small ResNet in 8 bits: its norms, its shortcuts and its first layer."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from pipeline.errors import VerificationError
from pipeline.quantize import methods, rounding
from pipeline.quantize.component import simulated
from pipeline.quantize.graph import write
from pipeline.quantize.rounding import Quantized
from pipeline.quantize.statistics import Statistics
from pipeline.quantize.uses import quantizable
from tests.export.workbench import Formula
from tests.quantize.models import image, manifest, quantized, trained_norm


def normed(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), trained_norm(outputs))


def resnet():
    def forward(model, x):
        x = model.stem(x).relu()
        x = (model.first(x) + x).relu()
        result = model.second(x)
        result += x
        return result

    torch.manual_seed(0)
    return Formula(forward, stem=normed(3, 32), first=normed(32, 32), second=normed(32, 32))


def build(folder, format, **settings):
    quantized(folder, resnet(), format, image, {}, "images", least=0.5, **settings)
    return onnx.load(folder / "model.onnx", load_external_data=False).graph


def test_shortcuts_are_rounded_norms_are_gone_and_the_first_layer_is_left(tmp_path):
    graph = build(tmp_path, "int8", precision="fp16", engine=True)
    weights = {(tuple(tensor.dims[:2]), tensor.data_type) for tensor in graph.initializer if len(tensor.dims) == 4}
    assert weights == {((32, 3), onnx.TensorProto.FLOAT16), ((32, 32), onnx.TensorProto.INT8)}
    makers = {node.output[0]: node for node in graph.node}
    shortcuts = [makers[makers[node.input[1]].input[0]].op_type for node in graph.node if node.op_type == "Add"]
    assert shortcuts == ["DequantizeLinear"] * 2
    operators = [node.op_type for node in graph.node]
    assert (operators.count("QuantizeLinear"), operators.count("BatchNormalization")) == (2, 0)
    layers = manifest(tmp_path)["components"]["model"]["layers"]
    assert (layers["unfused_qdq"], layers["fp32_products"]) == (0, 0)


def test_the_simulation_rounds_what_the_graph_does(tmp_path):
    exported = quantized(tmp_path, resnet(), "int8", image, {}, "images", least=0.5)
    (layers_file,) = tmp_path.glob("steps/*/files/*/model.quantized.safetensors")
    model = exported.subject.model
    x = image(1)["x"]
    with torch.no_grad(), simulated(model, rounding.load(layers_file)):
        expected = model(x=x).numpy()
    (actual,) = exported.runs["model"]({"x": x.numpy()}).values()
    # A last bit may tip a few values to the next code.
    assert np.median(np.abs(actual - expected)) < 1e-5


@pytest.mark.parametrize("format", ["int8-weights", pytest.param("fp8", marks=pytest.mark.slow)])
def test_other_formats_fold_their_norms_too(tmp_path, format):
    graph = build(tmp_path, format, precision="fp16")
    assert "BatchNormalization" not in {node.op_type for node in graph.node}


def test_a_negative_factor_turns_every_weight_of_a_faint_channel():
    """fp16 rounds so small a scale far down, and the least weight would then get a code that has no opposite."""
    weight = torch.tensor([-1e-5, 1e-5, 2e-6]).reshape(1, 3, 1, 1)
    layer = methods.quantize(weight, "int8-weights", Statistics(), torch.float16, None)
    assert torch.equal(layer.times(torch.tensor([-2.0])).weight(), -2 * layer.weight())


def test_a_fold_that_loses_the_signs_is_caught(tmp_path, monkeypatch):
    times = Quantized.times
    monkeypatch.setattr(Quantized, "times", lambda layer, factor: times(layer, factor.abs()))
    with pytest.raises(VerificationError, match="does not match its quantization"):
        build(tmp_path, "int8")


def test_a_shortcut_in_fp32_is_rounded_too_and_no_wide_weight_stays(tmp_path):
    """A frozen norm, as in DETR and ACT, multiplies by buffers, and those stay in fp32."""

    def forward(model, x):
        x = model.stem(x) * model.frozen.running_var[:, None, None]
        return model.mix(x) * model.frozen.running_var[:, None, None] + x

    layers = {"stem": nn.Conv2d(3, 32, 1, bias=False), "mix": nn.Conv2d(32, 32, 3, padding=1, bias=False)}
    model = Formula(forward, frozen=trained_norm(32), **layers)
    quantized(tmp_path, model, "int8", image, {}, "images", precision="fp16", engine=True)
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    assert [tensor.data_type for tensor in graph.initializer if tensor.dims == [32, 32, 3, 3]] == [
        onnx.TensorProto.INT8
    ]
    assert "CastLike" in {node.op_type for node in graph.node}


@pytest.mark.parametrize("format", ["int8", "int8-weights"])
def test_a_weight_whose_shape_the_graph_reads_is_stored_only_as_codes(format):
    module = nn.Conv2d(16, 8, 1, bias=False)
    graph = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 20]>
        model (float[1, 16, 2, 2] x) => (float[1, 8, 2, 2] y) <float[1] zero = {0}, float[1] "module.weight" = {0}> {
            cast = Cast<to = 1>("module.weight")
            outputs = Shape<end = 1>(cast)
            bias = Expand(zero, outputs)
            sums = Conv(x, cast, bias)
            y = Relu(sums)
        }""")
    graph.graph.initializers["module.weight"].const_value = ir.tensor(module.weight.detach().numpy())
    layer = Quantized(format, torch.ones(8, 16, 1, 1, dtype=torch.int8), torch.ones(8, 1))
    layer = dataclasses.replace(layer, input_scale=torch.tensor(1.0) if format == "int8" else None)
    write(graph, quantizable(graph.graph, module), {"weight": layer}, {})
    stored = [value.dtype for value in graph.graph.initializers.values() if value.const_value.size == 128]
    assert stored == [ir.DataType.INT8] and "Shape" not in {node.op_type for node in graph.graph}
    (y,) = ReferenceEvaluator(ir.to_proto(graph)).run(None, {"x": np.ones((1, 16, 2, 2), np.float32)})
    assert np.array_equal(y, np.full((1, 8, 2, 2), 16))
