"""On ONNX Runtime, integer weights run on its own kernels, and a fault there or around them fails the build."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

from pipeline import VerificationError, load_bundle
from pipeline.backends.onnxruntime import integer_kernels, session
from pipeline.backends.protocol import LoadOptions
from pipeline.contract import formats
from pipeline.pack.write import pack
from pipeline.runtime.contents import open_contents
from pipeline.verify import target
from tests.export.workbench import Formula
from tests.quantize.models import WIDTH, image, manifest, quantized, stack


def every_kind_of_product():
    def forward(model, x):
        x = model.table(x)
        x = model.twice(model.twice(x).relu()) + x @ model.bare.weight.T
        return {
            "logits": (torch.addmm(model.mix.bias, x[0], model.mix.weight) + model.rows(x[0])) @ model.table.weight.T
        }

    torch.manual_seed(0)
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("mix", "bare", "twice", "rows")}
    return Formula(forward, table=nn.Embedding(4096, WIDTH), **layers)


def ids(batch_size, length):
    return {"x": torch.randint(4096, (batch_size, length))}


def nodes_that_run(path, folder, monkeypatch):
    """Loads a bundle, and returns it with the nodes that are left after ONNX Runtime's own optimizer."""
    real = onnxruntime.InferenceSession

    def saving(model, settings, **options):
        settings.optimized_model_filepath = str(folder / "optimized.onnx")
        return real(model, settings, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", saving)
    bundle = load_bundle(path)
    return bundle, onnx.load(folder / "optimized.onnx", load_external_data=False).graph.node


def assert_alike(bundle, exported, x):
    """A last bit may tip a few values to the next code."""
    (actual,) = bundle["model"].run({"x": x}).values()
    (as_written,) = exported.runs["model"]({"x": x}).values()
    assert np.linalg.norm(actual.astype("f") - as_written) < 3e-3 * np.linalg.norm(as_written.astype("f"))


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
def test_int4_and_a_tied_head_run_in_integers_also_from_a_pack(tmp_path, monkeypatch, precision):
    exported = quantized(tmp_path, every_kind_of_product(), "int4", ids, data="tokens", precision=precision)
    assert exported.metadata["schema_version"] == 3 and exported.specs["model"].rounds_activations
    strict = manifest(tmp_path)["whole_model"]["unrounded"]
    assert {1, 5, 12} <= {sample["sizes"]["length"] for sample in strict["samples"]}
    bundle, nodes = nodes_that_run(
        pack(tmp_path / "out/engines", tmp_path / "model.espack").path, tmp_path, monkeypatch
    )
    attributes = [{item.name: item.i for item in node.attribute} for node in nodes if node.op_type == "MatMulNBits"]
    assert sorted((kernel["bits"], kernel["accuracy_level"]) for kernel in attributes) == [(4, 4)] * 5 + [(8, 4)]
    assert not {"MatMul", "Gemm", "FusedMatMul", "DequantizeLinear", "Round"} & {node.op_type for node in nodes}
    with bundle:
        for length in (1, 12):
            assert_alike(bundle, exported, ids(1, length)["x"].numpy())


def test_int4_that_was_exported_for_any_backend_keeps_its_inputs_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.stages.quantize.choices_for", lambda _: formats.EVERY_CHOICE)
    assert quantized(tmp_path, stack(1), "int4").metadata["schema_version"] == 2
    assert manifest(tmp_path)["components"]["model"]["comparison"]["relative_error"] < 1e-5
    bundle, nodes = nodes_that_run(tmp_path / "out/engines", tmp_path, monkeypatch)
    bundle.close()
    assert "MatMulNBits" in {node.op_type for node in nodes}


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
def test_int8_products_and_convolutions_run_in_integers(tmp_path, monkeypatch, precision):
    def forward(model, x):
        x = model.stem(x).relu()
        return model.mix(model.strided(model.same(x).relu() + x).flatten(2).mT)

    torch.manual_seed(0)
    layers = {"same": nn.Conv2d(32, 32, 3, padding=2, dilation=2), "strided": nn.Conv2d(32, 32, 3, 2, bias=False)}
    model = Formula(forward, stem=nn.Conv2d(3, 32, 1), mix=nn.Linear(32, 8), **layers)
    exported = quantized(tmp_path, model, "int8", image, {}, "images", precision=precision)
    bundle, nodes = nodes_that_run(tmp_path / "out/engines", tmp_path, monkeypatch)
    operators = collections.Counter(node.op_type for node in nodes)
    assert (operators["ConvInteger"], operators["MatMulInteger"] + operators["MatMulIntegerToFloat"]) == (2, 1)
    with bundle:
        assert_alike(bundle, exported, image(1)["x"].numpy().astype(exported.specs["model"].inputs[0].dtype))


def saturating(kernels, product, original=integer_kernels._Kernels.with_fixed_scale):
    """Sums that stop at a limit, as those of 16 bits do. Within the model, that is lost in the noise."""
    made = original(kernels, product)
    cast = next(node for node in made if node.op_type == "Cast")
    limit = kernels._constant("limit", np.array(1 << 16, np.int32))
    made.insert(made.index(cast), helper.make_node("Min", [cast.input[0], limit], [f"{cast.input[0]}::cut"]))
    cast.input[0] += "::cut"
    return made


@pytest.mark.parametrize(
    ("format", "fault"),
    [
        ("int4", (integer_kernels, "_TO_UNSIGNED", {onnx.TensorProto.INT4: 0x89})),
        ("int8", (integer_kernels._Kernels, "with_fixed_scale", saturating)),
    ],
)
def test_a_faulty_kernel_fails_the_build(tmp_path, monkeypatch, format, fault):
    monkeypatch.setattr(*fault)
    with pytest.raises(VerificationError, match=r"integer kernel .* does not match"):
        quantized(tmp_path, stack(1), format)


def test_the_machine_that_runs_a_pack_compares_its_own_kernels(tmp_path, monkeypatch):
    quantized(tmp_path, stack(1), "int8")
    contents = open_contents(pack(tmp_path / "out/engines", tmp_path / "model.espack").path)
    target._replay_component(contents, "model", LoadOptions())
    monkeypatch.setattr(integer_kernels._Kernels, "with_fixed_scale", saturating)
    with pytest.raises(VerificationError, match="integer kernel"):
        target._replay_component(contents, "model", LoadOptions())


@pytest.mark.parametrize("is_large", [False, True])
def test_a_fault_below_the_noise_of_rounding_fails_the_build(tmp_path, monkeypatch, is_large):
    """It is in a rewrite at loading, so the graph as it is written is right."""
    if is_large:
        monkeypatch.setattr("pipeline.stages.verify._LARGE", 0)

    def rewrite(model, folder):
        integer_kernels.use_integer_kernels(model, folder)
        for node in model.graph.node:
            if node.op_type == "Relu":
                node.op_type = "LeakyRelu"
                node.attribute.append(helper.make_attribute("alpha", 0.005))

    monkeypatch.setattr(session, "use_integer_kernels", rewrite)
    with pytest.raises(VerificationError, match=r"the whole model .* above the limit of 0\.0001"):
        quantized(tmp_path, stack(2), "int8")
