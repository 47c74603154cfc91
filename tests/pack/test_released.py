"""What any release stored stays readable, whole. See tests/fixtures/README.md."""

import runpy
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import GPT2LMHeadModel

from pipeline import load_bundle
from pipeline.backends.protocol import LoadOptions
from pipeline.contract.metadata import Metadata
from pipeline.errors import InputError
from pipeline.pack.write import pack, unpack
from pipeline.recipes.huggingface.runtime.engines import Engines
from pipeline.recipes.huggingface.runtime.generating.decoders import decoder_of
from pipeline.runtime.contents import open_bundle
from pipeline.runtime.diff import compare_bundles
from pipeline.verify.target import replay_bundle
from tests.support import ROOT, enginesmith, snapshot

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(params=["0.1.0"])
def release(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "release")


@pytest.mark.parametrize("name", ["engines", "model.espack"])
def test_its_bundle_replays_its_samples(release, name):
    replayed = replay_bundle(open_bundle(release / name), LoadOptions())["head"]
    assert {1, 3, 6} <= {each["sizes"]["seq_len"] for each in replayed["samples"]}
    assert replayed["limits"] == {"scores": {"relative_error": 1e-5, "worst_error": 1e-4}}


@pytest.mark.parametrize("name", ["onnx", "engines", "model.espack"])
def test_its_graphs_attach_to_its_model(release, name):
    model, x = runpy.run_path(str(release / "model.py"))["Net"](3), torch.linspace(-1, 1, 30).view(2, 5, 3)
    with load_bundle(release / name) as bundle, bundle.attach(model):
        result = model(x)
    model.load_state_dict(safetensors.torch.load_file(release / "weights.safetensors"))
    torch.testing.assert_close(result, model(x))


def test_its_pack_and_its_bundle_still_give_each_other_to_the_byte(release, tmp_path):
    assert snapshot(unpack(release / "model.espack", tmp_path / "folder").path) == snapshot(release / "engines")
    assert pack(release / "engines", tmp_path / "file").path.read_bytes() == (release / "model.espack").read_bytes()


def test_its_onnx_folder_builds_alone(release, tmp_path):
    shutil.copytree(release / "onnx", tmp_path / "out/onnx")
    result = enginesmith("build", "--steps", "build,verify", "--backend", "onnxruntime", "--json", cwd=tmp_path)
    assert result.assert_ok().json["verification"] == "engine"
    assert snapshot(tmp_path / "out/onnx") == snapshot(release / "onnx")


def test_its_config_builds_a_bundle_that_its_callers_can_use(release, tmp_path):
    enginesmith("build", release / "config.yaml", cwd=tmp_path).assert_ok()
    changes = compare_bundles(open_bundle(release / "engines"), open_bundle(tmp_path / "out"))
    assert [each for each in changes if each.breaking] == []


def test_an_earlier_pack_with_a_kv_cache_is_told_how_to_generate_not_to_build_again():
    assert "bundle.answer" in open_bundle(FIXTURES / "schema-2/model.espack").program.remedy


@pytest.mark.parametrize("schema", ["schema-2", "schema-3"])
def test_a_stored_pack_generates_with_its_cache(schema):
    model = GPT2LMHeadModel.from_pretrained(FIXTURES / schema / "model")
    ids = torch.tensor([[3, 4], [5, 1]])
    settings = {"max_new_tokens": 7, "min_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **settings)
    with load_bundle(FIXTURES / schema / "model.espack") as bundle, bundle.attach(model):
        torch.testing.assert_close(model.generate(ids, **settings).logits, expected.logits)
        decoder = decoder_of(Engines(Metadata.from_json(bundle.metadata), dict(bundle)), {})
        decoder.start([3, 4])
        logits = decoder.extend([0], expected.sequences[0, 2:3].tolist())
    torch.testing.assert_close(torch.from_numpy(logits), model(expected.sequences[:1, :3]).logits[:, -1])
    replayed = replay_bundle(open_bundle(FIXTURES / schema / "model.espack"), LoadOptions())["model"]
    sizes = [sample["sizes"] for sample in replayed["samples"]]
    assert (2, 1, 7) in [(size["batch"], size["seq_len"], size["past_len"]) for size in sizes]


def test_a_stored_pack_with_padded_outputs_gives_the_true_rows():
    with load_bundle(FIXTURES / "padded/model.espack") as bundle:
        outputs = bundle.run({"x": np.float32([[0, 2, 0, 0, 3, 0]])})
        found = {name: value.tolist() for name, value in outputs.items()}
        assert found == {"places": [1, 4], "heights": [2, 3], "total": [5]}
        assert bundle.run({"x": np.zeros((1, 6), np.float32)})["places"].shape == (0,)
        with pytest.raises(InputError, match="has 6 results"):
            bundle.run({"x": np.full((1, 6), 2, np.float32)})
    assert replay_bundle(open_bundle(FIXTURES / "padded/model.espack"), LoadOptions())["model"]["samples"]


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="this is not a Git checkout")
def test_git_neither_ignores_a_fixture_nor_converts_its_line_endings():
    def git(*arguments):
        done = subprocess.run(["git", "-c", "safe.directory=*", *arguments], cwd=ROOT, capture_output=True, text=True)
        return done.stdout.splitlines()

    files = [str(path.relative_to(ROOT)) for path in FIXTURES.rglob("*") if path.is_file()]
    files = [name for name in files if "__pycache__" not in name]
    assert git("check-ignore", "--no-index", *files) == []
    assert git("check-attr", "text", *files) == [f"{name}: text: unset" for name in files]
