"""The program through the stages: stored, shipped, built alone, and never stale or wrong behind status 0."""

import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from pipeline import build as build_bundle
from pipeline import load_bundle
from pipeline.backends.protocol import LoadOptions
from pipeline.contract.documents import dump_json
from pipeline.contract.files import Span
from pipeline.contract.manifest import own_digest
from pipeline.errors import BundleError, InputError
from pipeline.export.program import assembly
from pipeline.pack.write import pack
from pipeline.runtime.contents import open_bundle
from pipeline.runtime.diff import compare_bundles
from pipeline.store.samples import read_samples
from pipeline.verify.target import replay_program
from tests.export.program.models import build, program_in, sampler, scaled
from tests.support import ROOT, enginesmith, environment

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np
from pipeline import load_bundle
with load_bundle("model.espack") as bundle:
    for name, x in np.load("inputs.npz").items():
        np.savez(name, **bundle.run({"x": x}))
"""


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return build(tmp_path_factory.mktemp("loop"), sampler)


def plant_fault(graph_file):
    """Each subtraction becomes a sum, and each product a quotient."""
    model = onnx.load_from_string(graph_file.read_bytes())
    for node in model.graph.node:
        node.op_type = {"Sub": "Add", "Mul": "Div"}.get(node.op_type, node.op_type)
    graph_file.write_bytes(model.SerializeToString())


def test_the_steps_of_a_loop_share_their_component_and_their_graph(loop):
    program = program_in(loop)
    called = [call.component for call in program.calls]
    assert called.count("step") == 5 and max(map(called.count, program.graphs)) == 4
    assert sorted(path.name for path in loop.folder.glob("out/engines/*.onnx")) == ["mix.onnx", "step.onnx"]


def test_its_pack_gives_pytorchs_result_at_the_ends_where_torch_cannot_be_imported(loop, tmp_path):
    pack(loop.folder / "out/engines", tmp_path / "model.espack")
    inputs = {"least": torch.randn(2, 1, 6), "greatest": torch.randn(2, 24, 6)}
    np.savez(tmp_path / "inputs.npz", **inputs)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, env=environment(), check=True)
    for name, x in inputs.items():
        for output, expected in loop.subject.model(x=x).items():
            np.testing.assert_allclose(np.load(tmp_path / f"{name}.npz")[output], expected.detach(), atol=1e-5)


def test_its_onnx_folder_alone_builds_and_verifies_it_for_rtx(loop, tmp_path):
    shutil.copytree(loop.folder / "out/onnx", tmp_path / "out/onnx")
    arguments = ("--steps", "build,verify", "--backend", "tensorrt-rtx", "--set", "tensorrt.gpus=[sm89]")
    assert "Program: 13 calls" in enginesmith("build", *arguments, cwd=tmp_path).assert_ok().stdout
    built = open_bundle(tmp_path / "out").manifest.program
    assert built.graphs.keys() == program_in(loop).graphs.keys()
    assert all(graph.layers.total for graph in built.graphs.values())
    assert {1, 24} <= {sample["sizes"]["length"] for sample in built.comparison["samples"]}


def test_a_fault_in_a_stored_graph_fails_the_build(loop, tmp_path):
    folder = shutil.copytree(loop.folder / "out/onnx", tmp_path / "out/onnx")
    graph_file = folder / program_in(loop).graphs["after_step"].onnx
    plant_fault(graph_file)
    metadata = json.loads((folder / "export_metadata.json").read_text())
    metadata["files"][graph_file.name] = {"size": graph_file.stat().st_size, "sha256": Span.of(graph_file).sha256()}
    (folder / "export_metadata.json").write_bytes(dump_json(metadata))
    result = enginesmith("build", "--steps", "build,verify", "--backend", "onnxruntime", cwd=tmp_path)
    result.assert_fails(3, "the program does not match PyTorch in '")
    assert not (tmp_path / "out/engines").exists()


def test_a_fault_of_the_exporter_leaves_no_program_even_in_bf16(tmp_path, monkeypatch):
    export_piece = assembly.export_piece

    def faulty(name, shared, formulas, folder, *rest):
        piece = export_piece(name, shared, formulas, folder, *rest)
        plant_fault(folder / piece.spec.onnx)
        return piece

    monkeypatch.setattr(assembly, "export_piece", faulty)
    exported = build(tmp_path, lambda model, x: model.step(model.mix(x) * 1.001), precision="bf16")
    assert "does not match PyTorch" in program_in(exported).reason


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest["program"]["graphs"].pop("after_step"), "the program's graphs"),
        (lambda manifest: manifest["program"]["graphs"]["after_step"].update(profile={}), "the profile of after_step"),
    ],
)
def test_a_manifest_that_disagrees_with_the_program_is_refused(loop, tmp_path, change, words):
    folder = shutil.copytree(loop.folder / "out/engines", tmp_path / "engines")
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_bytes(dump_json(manifest | {"digest": own_digest(manifest)}))
    with pytest.raises(BundleError, match=words):
        open_bundle(folder)


def test_a_bundle_that_a_release_without_programs_built_from_this_export_still_opens(loop, tmp_path):
    folder = shutil.copytree(loop.folder / "out/engines", tmp_path / "engines")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["program"]
    for path in folder.glob("program.*"):
        path.unlink()
        del manifest["files"][path.name]
    (folder / "manifest.json").write_bytes(dump_json(manifest | {"digest": own_digest(manifest)}))
    with load_bundle(folder) as bundle, pytest.raises(InputError, match="an earlier release built it"):
        assert list(bundle) == ["mix", "step"]
        bundle.run({"x": np.zeros((2, 3, 6), np.float32)})


def test_a_stored_pack_with_a_loop_and_noise_gives_its_models_result():
    folder = ROOT / "tests/fixtures/program"
    model = runpy.run_path(str(folder / "model.py"))["Sampler"]()
    x = torch.linspace(-1, 1, 36).view(2, 6, 3)
    torch.manual_seed(0)
    expected = model(x)
    torch.manual_seed(0)
    with load_bundle(folder / "model.espack") as bundle:
        actual = bundle.run({"x": x, "noise": torch.randn(2, 3, 3)})["output"]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert replay_program(open_bundle(folder / "model.espack"), LoadOptions())["relative_error"] < 1e-5


def test_diff_tells_what_changed_for_the_callers_of_run(loop, tmp_path):
    build(tmp_path, scaled)
    changes = compare_bundles(open_bundle(loop.folder / "out"), open_bundle(tmp_path / "out"))
    found = [(change.detail, change.breaking) for change in changes if change.kind == "program"]
    assert any("state" in detail and breaking for detail, breaking in found)
    assert ("the code between the components computes something else", False) in found


def test_an_export_is_stale_once_the_code_between_its_components_changes(project):
    project.edit("model.py", ".mean(1)", ".sum(1)")
    project.build("--steps", "build,verify", "--backend", "onnxruntime", output="cpu").assert_fails(2, "is stale")


class Records(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(4, 3)

    def forward(self, readings):
        return self.encoder(readings / 100).softmax(-1)


@pytest.mark.slow
def test_the_programs_samples_hold_none_of_the_users_values(tmp_path):
    readings = torch.tensor([[61.25, 72.5, 183.75, 94.125]])
    build_bundle(
        model=Records(),
        sample={"readings": readings},
        overrides={"components": ["encoder"]},
        backend="onnxruntime",
        output_dir=tmp_path,
    )
    contents = open_bundle(tmp_path)
    samples = read_samples(contents.spans[contents.program.samples])
    assert samples and not any(np.isin(sample.inputs["readings"], readings).any() for sample in samples)
    assert enginesmith("check", tmp_path, "--run", "--json").assert_ok().json["whole_model"]["relative_error"] < 1e-4
