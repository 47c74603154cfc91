"""The layers that cost the most, or that overflow, are kept wider."""

import json
import re

import onnx
import pytest
import torch
from torch import nn

from pipeline.errors import VerificationError
from tests.export.workbench import Formula, run_module
from tests.quantize.models import LENGTH, WIDTH, manifest, quantized, sample, stack
from tests.support import Project


def one_loud_layer():
    """Nearly all of the result comes from mix.2."""
    torch.manual_seed(0)

    def forward(model, x):
        return sum(layer(x) * (1 if index == 2 else 0.02) for index, layer in enumerate(model.mix))

    return Formula(forward, mix=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6)))


@pytest.mark.parametrize(("format", "least", "wider"), [("int4", 0.985, "int8-weights"), ("fp8", 0.99, "none")])
def test_only_the_costly_layer_is_widened_and_that_can_be_pinned(tmp_path, format, least, wider):
    found = quantized(tmp_path / "found", one_loud_layer(), format, least=least).metadata
    assert found["mixed_precision"]["kept"] == {"mix.2": wider} and found["quality"]["value"] >= least
    first, chosen = found["mixed_precision"]["search"]
    assert first["quality"] < least < chosen["quality"] and first["bytes"] < chosen["bytes"]
    pinned = quantized(tmp_path / "pinned", one_loud_layer(), format, least=least, quality={"keep": {"*.2": wider}})
    assert len(pinned.metadata["mixed_precision"]["search"]) == 1 and pinned.metadata["files"] == found["files"]


def overflowing():
    """On loud data, the result of `up` passes 65,504, and the norm brings it back."""
    model = stack(2)
    layers = {"up": nn.Linear(WIDTH, WIDTH), "norm": nn.LayerNorm(WIDTH), "mix": model.mix}
    layers["up"].weight.data *= 1000
    return Formula(lambda model, x: model.mix[1](model.norm(model.up(model.mix[0](x)))), **layers)


@pytest.mark.parametrize("format", ["none", "int8"])
def test_a_layer_that_overflows_on_the_data_computes_in_fp32(tmp_path, format):
    exported = quantized(tmp_path, overflowing(), format, data="loud", precision="fp16", engine=True)
    assert (
        exported.metadata["mixed_precision"]["kept"] == {"up": "fp32"} and manifest(tmp_path)["quality"]["value"] > 0.9
    )
    types = {each.name: each.data_type for each in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert (types["module.up.weight"], types["module.mix.0.bias"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def test_without_data_an_overflow_is_refused_unless_its_layer_is_kept(tmp_path):
    def loud(batch_size, length):
        return {"x": sample(batch_size, length)["x"] * 100}

    with pytest.raises(VerificationError, match="not accurate in fp16"):
        run_module(tmp_path / "plain", overflowing(), loud, LENGTH, precision="fp16", engine=False)
    kept = run_module(tmp_path, overflowing(), loud, LENGTH, precision="fp16", engine=False, quality={"keep": ["up"]})
    assert kept.specs["model"].wide == ("up",)


SOURCE = """
import torch
from tests.quantize.models import sample
from tests.quantize.test_search import one_loud_layer
"""


def test_a_build_reports_its_search_caches_it_and_keeps_no_data(tmp_path):
    project, generator = Project(tmp_path), torch.Generator().manual_seed(0)
    rows = [(torch.randn(6, WIDTH, generator=generator) + 0.1234567).tolist() for _ in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"x": each, "note": "confidential"}) for each in rows))
    (tmp_path / "model.py").write_text(SOURCE)
    config = {"model": {"factory": "model.py:one_loud_layer", "sample": "model.py:sample"}, "axes": LENGTH}
    (tmp_path / "config.yaml").write_text(json.dumps(config | {"backend": "onnxruntime"}))
    flags = ("--quantize", "INT4", "--data", "rows.jsonl", "--min-quality", 0.98)

    report = project.build(*flags).assert_ok().json
    assert report["quality"]["examples"] == 10 and report["mixed_precision"]["kept"] == {"mix.2": "int8-weights"}
    page = (tmp_path / "out/report.html").read_text()
    assert "Quality against size" in page and re.search(r'keep:\s+"mix.2": int8-weights', page)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"confidential" not in stored and not any(
        torch.tensor(each[0][:2]).numpy().tobytes() in stored for each in rows
    )
    assert "quantize" in project.build(*flags).assert_ok().steps("cached")
    assert "Kept wider: mix.2 (int8-weights)" in project.run("inspect", "out").assert_ok().stdout

    # A machine with onnx/ alone builds it, and the figure comes along.
    result = project.build("--steps", "build,verify", "--backend", "tensorrt-rtx", config=None).assert_ok()
    built = result.json
    assert "quantized for a CPU" in result.stderr
    assert built["quality"] == report["quality"] and built["layers"]["model"]["unfused_qdq"] == 0
