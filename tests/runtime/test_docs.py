"""The pages on shipping and running a bundle say what the code does."""

import importlib
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from pipeline.cli import enginesmith
from pipeline.pack.write import pack
from tests.handmade import model_of, write_bundle
from tests.support import ROOT, environment

WORKFLOW = ROOT / "docs/release-workflow.yml"
PUBLIC = [
    "pipeline",
    "pipeline.contract",
    "pipeline.log",
    "pipeline.recipes",
    "pipeline.wiring",
    "pipeline.backends",
    "pipeline.recipes.gr00t.demo",
]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PUBLIC)
def test_the_api_page_lists_exactly_the_exports_and_their_parameters(name):
    sections = dict(re.findall(r"(?ms)^## `([\w.]+)`$(.*?)(?=^##|\Z)", page("python-api.md")))
    module, listed = importlib.import_module(name), dict(re.findall(r"(?m)^\| `(\w+)(\(.*?\))?` \|", sections[name]))
    assert (list(sections), sorted(listed)) == (PUBLIC, sorted(module.__all__))
    for export, parameters in listed.items():
        if inspect.isfunction(value := getattr(module, export)):
            public = (each for each in inspect.signature(value).parameters.values() if not each.name.startswith("_"))
            assert parameters == str(inspect.Signature([inspect.Parameter(each.name, each.kind) for each in public]))


def test_the_format_page_names_every_key_that_is_written(built):
    text = page("bundle-format.md")
    for file in ("export_metadata.json", "manifest.json"):
        document = yaml.safe_load((built / "out/engines" / file).read_text())
        keys = {*document, *document["components"]["head"]} - {"seq_len"}
        assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize("name", ["deploying.md", WORKFLOW.name])
def test_every_command_shown_is_one_that_parses(name):
    lines = re.findall(r"(?m)^ *(?:run: )?enginesmith ([^>\n]*)", page(name))
    assert len(lines) >= 4
    for line in lines:
        command, words = enginesmith, shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("enginesmith", words)


def test_the_python_on_the_deploying_page_runs(built, cpu_pack, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copy(cpu_pack, tmp_path / "model.espack").parent)
    names = {"model": model_of(built), "inputs": {"x": torch.ones(2, 3, 8)}}
    for block in re.findall(r"(?s)```python\n(.*?)```", page("deploying.md")):
        exec(block, names)
    assert names["y"].shape == (2, 6, 3)
    torch.testing.assert_close(names["result"], names["model"](**names["inputs"]))


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed; conda-forge has it")
def test_the_workflow_passes_actionlint():
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("last_max", "allow", "status", "releases"),
    [(None, "", 0, True), (40, "", 0, False), (20, "", 0, True), (80, "false", 3, False), (80, "true", 0, True)],
    ids=["first", "unchanged", "safe", "breaking", "breaking with leave"],
)
def test_the_workflow_releases_what_is_new_and_breaks_no_caller(tmp_path, last_max, allow, status, releases):
    pack(write_bundle(tmp_path / "new"), tmp_path / "model.espack")
    if last_max:
        pack(write_bundle(tmp_path / "old", axes={"seq_len": (1, 6, last_max)}), tmp_path / "last/model.espack")
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["release"]["steps"]
    # GitHub's own command is replaced by one that finds the last release already downloaded.
    script = (
        'gh() { if [ "$2" = list ] && [ -d last ]; then echo engines-1; fi; }\n'
        f'enginesmith() {{ {shlex.quote(sys.executable)} -m pipeline "$@"; }}\n'
    ) + next(step["run"] for step in steps if step.get("id") == "compare")
    env = environment(ALLOW_BREAKING=allow, GITHUB_OUTPUT=os.fspath(tmp_path / "outputs"))
    assert subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, check=False).returncode == status
    assert (tmp_path / "outputs").exists() == releases
