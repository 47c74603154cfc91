import contextlib
import json
import os
import pty
import re
import subprocess
import textwrap

import numpy as np
import pytest

from tests.support import COMMAND, Project, enginesmith, environment, imported_by, snapshot

HEAVY = {"torch", "tensorrt", "tensorrt_rtx", "onnxruntime", "transformers"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.yaml"], "absent.yaml does not exist"),
        (["--model", "./absent"], "does not exist"),
        (["--model", "."], "config.json"),
        (["config.yaml", "--set", "batchsize=2"], "Did you mean 'batch_size'"),
        (["config.yaml", "--set", "batch_size"], "KEY=VALUE"),
        (["config.yaml", "--precision", "int4"], "'fp32', 'fp16' or 'bf16'"),
        (["config.yaml", "--batch-size", "two"], "two"),
        (["config.yaml", "--steps", "biuld"], "Did you mean 'build'"),
        (["config.yaml", "--set", "model.weights=absent.pt"], "absent.pt"),
        (["config.yaml", "--set", "components=[encoder, haed]"], "Did you mean 'head'"),
        (["config.yaml", "--set", "tensorrt.gpus=H100"], "sm90"),
        (["config.yaml", "-o", "config.yaml"], "a file is in its way"),
        ([], "no model was given"),
    ],
)
def test_bad_input_gets_status_2_a_cause_and_one_json_object(project, arguments, words):
    before = project.published()
    result = project.run("build", "--cache-dir", "cache", "--json", *arguments).assert_fails(2, words)
    assert (result.json["ok"], result.json["bundle"]) == (False, None)
    assert words in result.json["error"]
    assert project.published() == before


def test_a_hub_id_that_cannot_be_had_is_bad_input(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    enginesmith("build", "--model", "no/such", cwd=tmp_path, env=offline).assert_fails(2, "no/such was not found")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["--help", "status out", "inspect out/engines", "check out/engines"])
def test_looking_imports_neither_torch_nor_tensorrt(built, command):
    assert not HEAVY & imported_by(*command.split(), cwd=built.folder)


def test_what_init_writes_builds_from_anywhere_and_is_never_overwritten(tmp_path):
    folder = tmp_path / "mon modèle"
    enginesmith("init", folder).assert_ok()
    written = snapshot(folder)
    enginesmith("init", folder).assert_fails(2, "would overwrite")
    built = Project(tmp_path).build(config="mon modèle/enginesmith.yaml", output="sortie é").assert_ok()
    assert {"build encoder", "build head", "verify"} <= built.steps("ran").keys()
    assert snapshot(folder) == written
    assert "not done before" not in built.stderr
    assert len(re.findall(r"(?m)^encoder: .*export .*build ", built.stderr)) == 1
    assert "build encoder: not done before" in (tmp_path / "sortie é/pipeline.log").read_text()


def test_the_summary_says_what_changed_and_has_python_that_loads_the_bundle(project, monkeypatch):
    output = 'it\'s "here"'
    (project / "cpu").rename(project / output)
    arguments = ("-o", output, "--cache-dir", "cache", "--steps", "build,verify", "--backend", "onnxruntime")
    summary = project.run("build", *arguments, "--set", "verify.relative_error=0.001").assert_ok().stdout
    assert re.search(r"(?m)^head +verified .* limits changed$", summary)
    monkeypatch.chdir(project.folder)
    code, names = re.search(r"(?s)To load it:\n(.*)\nIts", summary)[1], {"x": np.ones((2, 5, 8), np.float32)}
    exec(textwrap.dedent(code).replace("...", "x"), names)
    assert names["outputs"]["output"].shape == (2, 3)


def test_doctor_names_the_backend_that_auto_takes():
    found = enginesmith("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""}).assert_ok().json
    checks = {check["name"]: check for check in found["checks"]}
    assert checks["gpu"]["status"] == "absent"
    assert checks["backend auto"]["detail"].startswith("tensorrt-rtx, because")


@pytest.mark.slow
def test_doctor_proves_what_it_can_without_a_gpu_and_says_what_it_left_out(tmp_path):
    result = enginesmith("doctor", "--prove", env={"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)}).assert_ok()
    rows = {cells[0]: cells[1:] for line in result.stdout.splitlines() if (cells := re.split(" {2,}", line))}
    assert [(name, cells[0]) for name, cells in rows.items()][3:] == [
        *((f"onnxruntime: {stage}", "ok") for stage in ("build", "run", "time", "ResNet", "generation")),
        ("tensorrt", "left out"),
        ("tensorrt-rtx: build", "ok"),
        ("tensorrt-rtx: run, time, CUDA graphs, ResNet, generation", "left out"),
    ]
    assert rows["tensorrt-rtx: build"][1].startswith("7 components in bf16")
    assert re.fullmatch(r"a chunk takes [\d.]+ ms on the CPU; in PyTorch, [\d.]+ ms", rows["onnxruntime: time"][1])
    assert re.fullmatch(r"ResNet-18 takes [\d.]+ ms on the CPU; in PyTorch, [\d.]+ ms", rows["onnxruntime: ResNet"][1])
    assert re.fullmatch(
        r"the first token .* a second; in PyTorch, [\d.]+ ms and \d+", rows["onnxruntime: generation"][1]
    )
    assert not list(tmp_path.glob("enginesmith-*"))


def test_a_trial_that_crashes_fails_the_proof_and_is_in_the_table(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'demo' in sys.orig_argv:\n    os.kill(os.getpid(), 9)\n"
    )
    result = enginesmith("doctor", "--prove", "--json", env={"PYTHONPATH": str(tmp_path)})
    assert (result.status, result.json["ok"]) == (1, False)
    crashed = {"name": "onnxruntime: build", "status": "failed", "detail": "it crashed, with status -9"}
    assert crashed in result.json["proof"]


def test_prune_empties_the_cache_and_leaves_the_bundle(project):
    held = project.run("cache", "info", "--cache-dir", "cache", "--json").assert_ok().json
    entries = held["entries"]
    (model,) = held["models"]
    assert "model.py" in model["model"] and model["bytes"] == held["bytes"]
    foretold = project.run("cache", "prune", "--cache-dir", "cache", "--dry-run").assert_ok().stdout
    assert foretold.startswith(f"Would remove {entries} entries") and model["model"] in foretold
    removed = project.run("cache", "prune", "--json", env={"ENGINESMITH_CACHE_DIR": "cache"}).assert_ok().json
    assert removed["removed_entries"] == entries > 0
    project.run("check", "out/engines").assert_ok()


def test_on_a_terminal_progress_goes_to_stderr_and_json_alone_to_stdout(project):
    ours, theirs = pty.openpty()
    run = subprocess.Popen(
        [*COMMAND, *project.arguments("--steps", "build", "--force", "build", config=None)],
        cwd=project.folder,
        env=environment(CI="", TERM="xterm"),
        stdout=subprocess.PIPE,
        stderr=theirs,
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert json.loads(run.communicate()[0])["ok"]
    assert re.search(rb"head +build \d+ s so far \(--force build\)", shown)
    assert b"head: " not in shown
