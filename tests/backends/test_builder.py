"""That each builder option reaches TensorRT's own config. See `spy_builder.py` for what is real here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.backends.tensorrt import installation
from tests.support import Result, environment

pytestmark = pytest.mark.skipif(not installation.version("tensorrt-rtx"), reason="TensorRT-RTX is not installed")


def build(folder, backend, env=None, **options):
    command = [sys.executable, Path(__file__).with_name("spy_builder.py"), folder, backend, json.dumps(options)]
    done = subprocess.run(command, env=environment(**env or {}), capture_output=True, text=True, check=False)
    result = Result(done.returncode, done.stdout.rstrip().rpartition("\n")[2], done.stderr).assert_ok()
    assert (folder / "head.engine").read_bytes().startswith(b"vtrt")
    return result


def test_rtx_gets_its_gpus_and_workspace_and_no_tf32(tmp_path):
    seen = build(tmp_path, "tensorrt-rtx", workspace_mb=64, timing_cache=str(tmp_path / "timing")).json
    assert (seen["gpus"], seen["workspace"], seen["tf32"]) == (["SM86", "SM120"], 64 << 20, False)
    assert not (tmp_path / "timing").exists()


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_tf32_is_on_for_that_precision(tmp_path, backend):
    assert build(tmp_path, backend, {"SPY_PRECISION": "tf32"}).json["tf32"] is True


@pytest.mark.parametrize(("release", "warns"), [("10.3.0", True), ("10.8.0", False)])
def test_a_cumulative_sum_is_warned_of_where_it_becomes_a_loop(tmp_path, release, warns):
    assert ("slow loop" in build(tmp_path, "tensorrt", {"SPY_CUMSUM": "1", "SPY_RELEASE": release}).stderr) == warns


def test_tensorrt_gets_its_options_and_the_timings_of_the_last_build(tmp_path):
    cache = str(tmp_path / "new folder/timing")
    options = {"workspace_mb": 32, "version_compatible": True, "hardware_compatibility": "ampere_plus"}
    first = build(tmp_path, "tensorrt", timing_cache=cache, **options).json
    assert (first["workspace"], first["version_compatible"], first["hardware"]) == (32 << 20, True, "AMPERE_PLUS")
    assert (first["tf32"], first["timings"]) == (False, "")
    second = build(tmp_path, "tensorrt", timing_cache=cache).json
    assert (second["version_compatible"], second["hardware"], second["timings"]) == (False, "NONE", "timed;")


def test_a_timing_cache_that_tensorrt_rejects_is_told_and_left_alone(tmp_path):
    (tmp_path / "timing").write_text("of another GPU")
    assert (
        "is not a timing cache for this GPU"
        in build(tmp_path, "tensorrt", timing_cache=str(tmp_path / "timing")).stderr
    )
    assert (tmp_path / "timing").read_text() == "of another GPU"
