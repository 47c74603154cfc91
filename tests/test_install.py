"""The package, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from pipeline import __version__
from tests.support import ROOT


def call(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["folder", "git"])
def test_the_runtime_installs_without_torch_and_runs_a_released_bundle(tmp_path, origin):
    if origin == "git" and not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is no git checkout")
    # pip 23 takes such a URL only if it has a host.
    repository = ROOT.as_uri().replace("file://", "file://localhost")
    url = f"enginesmith-runtime[cpu] @ git+{repository}#subdirectory=packaging/runtime"
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/enginesmith"
    call(python, "-m", "pip", "install", url if origin == "git" else f"{ROOT}/packaging/runtime[cpu]")
    assert "torch" not in call(python, "-m", "pip", "list")
    assert "matched the stored" in call(command, "check", ROOT / "tests/fixtures/0.1.0/model.espack", "--run")
    assert __version__ in call(command, "--version")


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_builds_a_bundle(tmp_path, origin):
    if origin == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    elif not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is no git checkout")
    package = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/enginesmith"
    call(python, "-m", "pip", "install", "--no-deps", package)
    # The dependencies are borrowed from this environment. Its editable install of the checkout is not.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import pipeline; print(pipeline.__file__)", cwd=tmp_path).startswith(str(tmp_path))

    call(command, "init", cwd=tmp_path)
    model = ["--model", "demo"] if origin == "wheel" else ["enginesmith.yaml"]
    assert "Bundle: out/engines" in call(command, "build", *model, cwd=tmp_path)
    call(command, "pack", "out/engines", "-o", "out.espack", cwd=tmp_path)
    call(command, "check", "out.espack", cwd=tmp_path)
