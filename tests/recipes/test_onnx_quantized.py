"""An ONNX file in fp32, quantized under the same gates as a model in PyTorch."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper

from pipeline import InputError, VerificationError, load_bundle
from pipeline.recipes.onnx import products
from pipeline.recipes.onnx.graph import GivenGraph
from tests.export.workbench import run_subject
from tests.recipes.test_onnx import subject_in

KINDS = onnx.TensorProto
CONVOLUTIONS = """
g (float[1, 16, 6, 6] x) => (float[1, 40] y) {
    first = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
    active = Relu(first)
    second = Conv<pads = [1, 1, 1, 1]>(active, other)
    sum = Add(second, active)
    smaller = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(sum, last)
    mean = ReduceMean<axes = [2, 3], keepdims = 0>(smaller)
    y = Gemm<transB = 1, alpha = 0.5>(mean, head)
}"""
TOKENS = """
g (int64[1, 5] x) => (float[1, 5, 4096] logits) {
    rows = Gather(table, x)
    wide = MatMul(rows, up)
    active = Tanh(wide)
    turned = Transpose(down)
    narrow = MatMul(active, turned)
    sum = Add(narrow, rows)
    tied = Transpose(table)
    logits = MatMul(sum, tied)
}"""
SHAPES = {"kernel": (16, 16, 3, 3), "other": (16, 16, 3, 3), "last": (16, 16, 3, 3), "bias": (16,), "head": (40, 16)}
SHAPES |= {"table": (4096, 64), "up": (64, 128), "down": (64, 128)}


def saved(folder, text):
    """In an old opset. One weight is the constant of a node, and one a list of numbers."""
    model = onnx.parser.parse_model(f'<ir_version: 6, opset_import: ["": 11]> {text}')
    random = np.random.default_rng(0)
    for name in sorted({name for node in model.graph.node for name in node.input} & SHAPES.keys()):
        values = (random.normal(size=SHAPES[name]) * 0.1).astype(np.float32)
        if name == "other":
            model.graph.node.insert(
                0, onnx.helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))
            )
        else:
            model.graph.initializer.append(
                onnx.helper.make_tensor(name, KINDS.FLOAT, values.shape, values, raw=name != "up")
            )
    onnx.save(model, folder / "given.onnx")
    return folder / "given.onnx"


def images():
    generator = torch.Generator().manual_seed(0)
    return [{"x": torch.randn(16, 6, 6, generator=generator)} for _ in range(24)]


def tokens():
    generator = torch.Generator().manual_seed(0)
    return [{"x": torch.randint(4096, (5,), generator=generator)} for _ in range(24)]


def build(folder, text, format, least=0.5, **settings):
    data = f"{__name__}:{'tokens' if text is TOKENS else 'images'}"
    subject = subject_in(saved(folder, text), quantize=format, data=data)
    settings |= {"quantize": format, "data": data, "quality": {"min": least}, "batch_size": 1}
    return run_subject(folder / "build", subject, **settings)


@pytest.mark.parametrize(
    ("text", "format", "settings", "codes"),
    [
        (CONVOLUTIONS, "int8", {"precision": "fp16"}, [KINDS.INT8] * 4),
        (TOKENS, "int4", {"engine": False}, [KINDS.INT8, KINDS.INT4, KINDS.INT4]),
        pytest.param(CONVOLUTIONS, "int8", {"engine": False}, [KINDS.INT8] * 4, marks=pytest.mark.slow),
        pytest.param(
            TOKENS, "int4", {"precision": "fp16"}, [KINDS.INT8, KINDS.INT4, KINDS.INT4], marks=pytest.mark.slow
        ),
    ],
    ids=["int8 for RTX", "int4 for a CPU", "int8 for a CPU", "int4 for RTX"],
)
def test_its_weights_become_codes_and_its_results_stay_near_the_files(tmp_path, text, format, settings, codes):
    build(tmp_path, text, format, **settings)
    graph = onnx.load(tmp_path / "build/model.onnx", load_external_data=False).graph
    assert (
        sorted(
            tensor.data_type
            for tensor in graph.initializer
            if min(tensor.dims[:2] or [0]) >= 16 and len(tensor.dims) > 1
        )
        == codes
    )
    manifest = json.loads((tmp_path / "build/out/engines/manifest.json").read_text())
    assert manifest["reference"] == "simulation" and manifest["quality"]["examples"] == 8
    x = (tokens() if text is TOKENS else images())[0]["x"][None].flip(1)
    with load_bundle(tmp_path / "build/out/onnx") as bundle:
        (actual,) = bundle["model"].run({"x": x.numpy()}).values()
    (expected,) = GivenGraph(tmp_path / "given.onnx")(x=x).values()
    assert 1e-3 < np.linalg.norm(actual - expected.numpy()) / expected.norm() < {"int8": 0.03, "int4": 0.15}[format]


def test_the_budget_holds_for_a_file_too(tmp_path):
    with pytest.raises(VerificationError, match="out of reach"):
        build(tmp_path, CONVOLUTIONS, "int8", least=0.99999, engine=False)


def test_pieces_that_do_not_add_up_to_the_file_fail_the_build(tmp_path, monkeypatch):
    pads = products._pads
    monkeypatch.setattr(products, "_pads", lambda *given: [pair[::-1] for pair in pads(*given)])
    with pytest.raises(VerificationError, match="does not match"):
        build(tmp_path, CONVOLUTIONS, "int8", engine=False)


@pytest.mark.parametrize(
    "attributes",
    [
        "pads = [0, 3, 2, 0], strides = [2, 3]",
        "pads = [0, 0, 1, 4], dilations = [2, 1]",
        'auto_pad = "SAME_LOWER", strides = [2, 2]',
        'auto_pad = "VALID"',
    ],
)
def test_a_convolution_in_torch_is_the_files(tmp_path, attributes):
    path = saved(tmp_path, f"g (float[1, 16, 6, 7] x) => (float[] y) {{ y = Conv<{attributes}>(x, kernel, bias) }}")
    x = torch.randn(1, 16, 6, 7)
    torch.testing.assert_close(GivenGraph(path, to_quantize=True)(x=x), GivenGraph(path)(x=x))


FIXED_SCALE = """g (float[2] x) => (float[2] y) <float scale = {0.1}> {
    codes = QuantizeLinear(x, scale)
    y = DequantizeLinear(codes, scale)
}"""
DYNAMIC_SCALE = """g (float[1, 2] x) => (int32[1, 1] y) <uint8[2, 1] weight = {1, 2}> {
    codes, scale, zero = DynamicQuantizeLinear(x)
    y = MatMulInteger(codes, weight, zero)
}"""


@pytest.mark.parametrize("text", [FIXED_SCALE, DYNAMIC_SCALE], ids=["fixed", "dynamic"])
def test_a_file_that_is_quantized_already_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="quantized already"):
        GivenGraph(saved(tmp_path, text), to_quantize=True)
