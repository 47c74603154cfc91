"""Real engines on a real GPU: `scripts/test --gpu`. Elsewhere the same tests run on the stand-in, which keeps them
working and proves nothing about a GPU."""

import json
import shutil
import types

import numpy as np
import pytest
import torch

from pipeline import InputError, load_bundle
from pipeline.backends import arrays, gpu
from pipeline.backends.tensorrt import installation, targets
from pipeline.pack.write import pack
from pipeline.recipes.gr00t import demo
from tests.backends import gpu_tensors
from tests.backends.stand_in import Machine
from tests.handmade import model_of
from tests.support import ROOT, Project

REAL = [pytest.param(backend, marks=pytest.mark.gpu) for backend in ("tensorrt", "tensorrt-rtx")]


def stand_in_environment(built):
    return {"PYTHONPATH": str(ROOT / "tests/backends/site"), "STAND_IN_OUTPUT": str(built / "out")}


def skip_unless_it_runs(backend):
    assert gpu.find_gpu(), "the tests marked gpu need an NVIDIA GPU"
    if not installation.version(backend):
        pytest.skip(f"{backend} is not installed")
    if backend == "tensorrt-rtx" and gpu.find_gpu().architecture not in targets.RTX_GPUS:
        pytest.skip(f"RTX engines do not run on {gpu.find_gpu()}")


@pytest.fixture(params=["stand-in", *REAL])
def rig(request, made_once, monkeypatch):
    """The project, built and verified on the GPU in `out/` and packed, and a way to put a tensor on that GPU."""
    is_real = request.param != "stand-in"
    if is_real:
        skip_unless_it_runs(request.param)
    built = None if is_real else request.getfixturevalue("built")
    env = {} if is_real else stand_in_environment(built)

    def make(folder):
        if is_real:
            Project.create(folder)
        else:
            shutil.copytree(built.folder, folder, dirs_exist_ok=True)
        backend = request.param if is_real else "tensorrt-rtx"
        Project(folder).build("--backend", backend, "--require", "engine", env=env).assert_ok()
        pack(folder / "out/engines", folder / "a.espack")

    project, to_device = Project(made_once(f"gpu-{request.param}", make)), torch.Tensor.cuda
    if not is_real:
        monkeypatch.setattr(targets, "why_cannot_run", lambda _: None)
        Machine().install(monkeypatch, "tensorrt-rtx").learn(project / "out")
        to_device = gpu_tensors.to_device
    return types.SimpleNamespace(project=project, pack=project / "a.espack", env=env, to_device=to_device)


def inputs(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected):
    torch.testing.assert_close(arrays.to_tensor(actual).cpu(), expected.detach(), rtol=1e-4, atol=1e-4)


def test_verify_runs_the_engines_and_reaches_engine(rig):
    manifest = json.loads((rig.project / "out/engines/manifest.json").read_text())
    assert (manifest["verification"], manifest["backend"][:8]) == ("engine", "tensorrt")
    assert manifest["whole_model"]["relative_error"] < 1e-4


def test_a_pack_proves_itself_without_torch(rig):
    result = rig.project.run("check", rig.pack, "--run", "--json", env=rig.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.assert_ok().json["verification"] == "engine"
    assert result.json["whole_model"]["relative_error"] < 1e-4
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert modules & {"cuda.bindings", "torch", "transformers", "model", "layers"} == {"cuda.bindings"}


def test_the_replays_of_cuda_graphs_are_compared_too(rig):
    result = rig.project.run("check", rig.pack, "--run", "--cuda-graphs", env=rig.env).assert_ok()
    assert "without a CUDA graph" not in result.stderr


def test_bench_names_the_gpu(rig):
    facts = rig.project.run("bench", rig.pack, "--cuda-graphs", "--json", env=rig.env).assert_ok().json
    assert "(sm" in facts["device"]
    assert 0 < facts["whole_model"]["engine"]["median_ms"] <= facts["whole_model"]["engine"]["p99_ms"]


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("kind", ["numpy", "host", "device"])
def test_every_call_keeps_its_own_right_result(rig, kind, cuda_graphs):
    convert = {"numpy": np.asarray, "host": torch.clone, "device": rig.to_device}[kind]
    values = [inputs(2, length, 16) + index for index, length in enumerate((6, 6, 6, 6, 1, 40, 40, 40, 6))]
    given = list(map(convert, values))
    with load_bundle(rig.pack, cuda_graphs=cuda_graphs) as bundle:
        results = [bundle["head"].run({"input": each})["output"] for each in given]
    for value, each, result in zip(values, given, results, strict=True):
        assert (type(result), getattr(result, "device", None)) == (type(each), getattr(each, "device", None))
        assert_close(result, model_of(rig.project).head(value))


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_whole_model_runs_from_a_tensor_on_the_device(rig, cuda_graphs):
    model = model_of(rig.project)
    with load_bundle(rig.pack, cuda_graphs=cuda_graphs) as bundle:
        for index, length in enumerate((6, 6, 6, 1, 40)):
            x = inputs(2, length, 8) + index
            assert_close(bundle.run({"x": rig.to_device(x)})["output"], model(x))


def test_strided_and_misaligned_tensors_on_the_device_give_the_right_result(rig):
    views = [lambda x: x[1:161].view(2, 5, 16), lambda x: x[:160].view(16, 5, 2).permute(2, 1, 0)]
    with load_bundle(rig.pack) as bundle:
        for view in views:
            result = bundle["head"].run({"input": view(rig.to_device(inputs(200)))})["output"]
            assert_close(result, model_of(rig.project).head(view(inputs(200))))


def test_a_length_outside_the_profile_never_reaches_the_engine(rig):
    with load_bundle(rig.pack) as bundle, pytest.raises(InputError, match=r"41, outside 1\.\.40"):
        bundle["head"].run({"input": rig.to_device(inputs(2, 41, 16))})


def test_an_attached_model_runs_the_engines(rig):
    model, x = model_of(rig.project), inputs(2, 9, 8)
    expected = model(x)
    model.head.weight.data.zero_()
    with load_bundle(rig.project / "out") as bundle, bundle.attach(model, check_weights=False):
        assert_close(model(rig.to_device(x)), expected)


def test_a_second_start_uses_the_runtime_cache(rig, tmp_path, caplog):
    for _ in range(2):
        with load_bundle(rig.pack, runtime_cache=tmp_path / "kernels") as bundle:
            result = bundle["head"].run({"input": inputs(2, 6, 16)})["output"]
        assert_close(result, model_of(rig.project).head(inputs(2, 6, 16)))
    is_rtx = "rtx" in json.loads((rig.project / "out/engines/manifest.json").read_text())["backend"]
    assert (tmp_path / "kernels/head.rtxcache").exists() == is_rtx
    assert "rtxcache" not in caplog.text


@pytest.mark.parametrize("kernels", ["all", "specialized"])
def test_a_wrong_engine_fails_verification_although_its_graph_is_right(built, project, kernels):
    before = project.published()
    result = project.build(env=stand_in_environment(built) | {"STAND_IN_WRONG": kernels})
    result.assert_fails(3, "does not match PyTorch")
    assert project.published() == before


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("backend", REAL)
def test_a_narrow_precision_is_verified_and_timed_on_the_gpu(tmp_path, backend, precision):
    skip_unless_it_runs(backend)
    arguments = ("--backend", backend, "--precision", precision, "--require", "engine", "--steps", "all")
    timed = Project.create(tmp_path).build(*arguments).assert_ok().json["benchmark"]["whole_model"]
    assert min(timed["engine"]["median_ms"], timed["eager"]["median_ms"]) > 0


@pytest.mark.parametrize("backend", REAL)
def test_doctor_proves_the_gpu(tmp_path, backend):
    skip_unless_it_runs(backend)
    proof = {
        each["name"]: each["status"] for each in Project(tmp_path).run("doctor", "--prove", "--json").json["proof"]
    }
    stages = ("build", "run", "time", "CUDA graphs", "ResNet", "generation")
    assert [proof[f"{backend}: {stage}"] for stage in stages] == ["ok"] * 6


@pytest.mark.parametrize("backend", REAL)
def test_the_demo_policy_is_verified_on_the_gpu(tmp_path, backend):
    skip_unless_it_runs(backend)
    Project(tmp_path).build("--model", "demo", "--backend", backend, "--require", "engine", config=None).assert_ok()
    Project(tmp_path).run("check", "out", "--run").assert_ok()


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("backend", REAL)
def test_the_optimized_demo_runs_as_one_chain_on_the_gpu(tmp_path, caplog, backend, cuda_graphs):
    skip_unless_it_runs(backend)
    flags = ("--model", "demo", "--execution-profile", "optimized", "--backend", backend, "--require", "engine")
    Project(tmp_path).build(*flags, config=None).assert_ok()
    policy = demo.policy().cuda()

    def actions(seed):
        torch.manual_seed(seed)
        return policy.get_action(demo.observation(seed=seed))["action_pred"]

    expected = [actions(seed) for seed in range(4)]
    with load_bundle(tmp_path / "out", cuda_graphs=cuda_graphs) as bundle, bundle.attach(policy):
        assert all((actions(seed) - each).norm() < 0.02 * each.norm() for seed, each in enumerate(expected))
    assert "without a CUDA graph" not in caplog.text
