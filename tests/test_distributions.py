"""What the two distributions declare, and that the runtime's dependencies are enough for what it offers."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pipeline import plugins
from pipeline.export import installation
from tests.support import ROOT, Result, environment

try:
    import tomllib
except ImportError:
    import tomli as tomllib  # pytest brings it on Python 3.10.

#: What Isaac-GR00T's lock file holds, of the packages that the runtime needs.
ROBOT = {"click": "8.1.8", "numpy": "1.26.4", "onnx": "1.20.1", "protobuf": "6.33.5", "ml-dtypes": "0.5.4"}
ROBOT |= {"msgpack": "1.1.0"}


def requirements(folder, *extras):
    project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    return {each.name: each for each in map(Requirement, lines)}


def floor(requirement):
    return next(each.version for each in requirement.specifier if each.operator == ">=")


def test_every_library_that_the_source_imports_is_declared():
    nodes = [node for path in (ROOT / "pipeline").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"pipeline"}
    spelled = {"PIL": "pillow", "google": "protobuf", "yaml": "pyyaml", "cv2": "opencv-python-headless"}
    spelled["cuda"] = "cuda-bindings"
    imported = {spelled.get(name, canonicalize_name(name)) for name in modules}
    # Isaac-GR00T is on no index, and is used where it is installed. Triton brings the module for its own models.
    declared = requirements(".", "tensorrt", "ray", "serve", "gr00t", "lerobot", "peft", "diffusers")
    assert imported - set(declared) == {"gr00t", "triton-python-backend-utils"}


def test_every_range_has_two_ends_and_the_lower_one_is_the_one_that_is_tested():
    declared = requirements(".", "ray", "serve")
    assert [name for name, each in declared.items() if "<" not in {part.operator for part in each.specifier}] == []
    floors = {name: floor(each) for name, each in declared.items()}
    constraints = (ROOT / "constraints-oldest.txt").read_text()
    higher = dict(re.findall(r"(?m)^(\S+)==(\S+)  # Higher, since", constraints))
    assert all(version in declared[name].specifier for name, version in higher.items())
    assert dict(re.findall(r"(?m)^(\S+)==([^\s;]+)", constraints)) == floors | higher
    assert installation.LIBRARIES.items() <= floors.items()


def test_the_runtime_has_the_same_ranges_and_admits_a_robots_pins():
    runtime, full = (
        requirements("packaging/runtime", "audio", "cpu", "rtx", "tensorrt", "serve", "signing"),
        requirements(".", "tensorrt", "serve"),
    )
    assert runtime.items() <= full.items()
    assert not runtime.keys() & {"torch", "transformers", "huggingface-hub", "onnxscript"}
    assert all(version in runtime[name].specifier for name, version in ROBOT.items())


@pytest.mark.parametrize("folder", [".", "packaging/runtime"])
def test_each_distribution_registers_what_a_checkout_has(folder):
    groups = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]["entry-points"]
    assert groups == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    for group, declared in groups.items():
        found = plugins.registered(group.removeprefix("enginesmith.").removesuffix("s"))
        assert {name: each.value for name, each in found.items() if plugins.is_built_in(each)} == declared


def test_an_exporter_that_is_too_old_is_named_with_both_versions(monkeypatch):
    found = installation.LIBRARIES | {"torch": "2.7.1+cu128", "onnx-ir": "0.10.0", "onnxscript": None}
    monkeypatch.setattr(installation.tools, "version", found.get)
    assert installation.unmet() == [
        "torch 2.11 or later (this is 2.7.1+cu128)",
        "onnxscript 0.7.2 or later (not installed)",
    ]


def runtime_in(folder, *extras):
    """Runs Python in an environment that links to the runtime's dependencies in this one, and to nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    packages, waiting, seen = (
        next(folder.glob("venv/lib/*/site-packages")),
        list(requirements("packaging/runtime", *extras).values()),
        set(),
    )
    while waiting:
        wanted = waiting.pop()
        if wanted.name not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            seen.add(wanted.name)
            distribution = importlib.metadata.distribution(wanted.name)
            waiting += map(Requirement, distribution.requires or ())
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (packages / name).exists():
                    (packages / name).symlink_to(Path(distribution.locate_file(name)))

    def run(*arguments):
        command = [folder / "venv/bin/python", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, check=False)
        return Result(done.returncode, done.stdout, done.stderr)

    return lambda *arguments: run("-m", "pipeline", *arguments)


def test_the_runtime_does_all_that_needs_no_model(built, tmp_path):
    enginesmith = runtime_in(tmp_path, "cpu", "rtx")
    shutil.copytree(built / "out/onnx", tmp_path / "out/onnx")
    for backend, level in (("tensorrt-rtx", "graph"), ("onnxruntime", "engine")):
        result = enginesmith("build", "--steps", "build,verify,benchmark", "--backend", backend, "--json")
        assert result.assert_ok().json["verification"] == level
    for line in [
        "pack out -o a.espack",
        " check a.espack --run",
        " inspect a.espack",
        " unpack a.espack -o again",
        " diff out again",
        " bench a.espack",
        " triton a.espack -o models",
        " status",
        " cache info",
    ]:
        enginesmith(*line.split()).assert_ok()
    checks = {each["name"]: each["status"] for each in enginesmith("doctor", "--json").assert_ok().json["checks"]}
    assert (checks["torch"], checks["exporter"], checks["backend onnxruntime"]) == ("absent", "absent", "ok")


@pytest.mark.parametrize(
    "line", ["build --model demo", "build --model some/hub-id", "build {config} --steps build,verify", "doctor --prove"]
)
def test_what_needs_the_exporter_says_what_to_install(built, tmp_path, line):
    arguments = [word.format(config=built / "config.yaml") for word in line.split()]
    runtime_in(tmp_path, "cpu")(*arguments).assert_fails(2, "needs the exporter", "torch 2.11", "pip install .")


def test_without_onnx_runtime_engines_build_and_all_else_names_the_extra(built, tmp_path):
    enginesmith = runtime_in(tmp_path, "rtx")
    shutil.copytree(built / "out/onnx", tmp_path / "out/onnx")
    enginesmith("build", "--steps", "build", "--backend", "tensorrt-rtx").assert_ok()
    for backend in ("tensorrt-rtx", "onnxruntime"):
        enginesmith("build", "--steps", "build,verify", "--backend", backend).assert_fails(2, "[cpu]")
    enginesmith("check", built / "cpu", "--run").assert_fails(1, "[cpu]")
    enginesmith("bench", "out/onnx").assert_fails(1, "[cpu]")
