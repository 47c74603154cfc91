"""Kill builds at random moments while the weights keep changing. It takes too long for CI.

Usage: python -m tests.faults.soak [KILLS [SEED]]
"""

import collections
import contextlib
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from pipeline import load_bundle
from pipeline.contract.bundle import check_export, check_folder
from tests.support import Project, finish, wait_for


def weights_of(project):
    return safetensors.numpy.load_file(project / "weights.safetensors")


def holds(project, weights):
    """Whether the published graphs compute what NumPy does with these weights, and the engines were built from them."""
    x = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
    hidden = 2 * np.tanh(x @ weights["encoder.linear.weight"].T + weights["encoder.linear.bias"])
    with load_bundle(project / "out/onnx") as graphs:
        found = graphs["head"].run({"input": graphs["encoder"].run({"x": x})["output"]})["output"]
    one_export = (
        len({(project / "out" / name / "export_metadata.json").read_bytes() for name in ("onnx", "engines")}) == 1
    )
    return one_export and np.allclose(found, hidden @ weights["head.weight"].T + weights["head.bias"], atol=1e-5)


def survivors(project):
    """Workers name their task's folder, which lies in the project's cache."""
    lines = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return [line for line in lines if any(str(project.folder) in word for word in line)]


def kill_once(project, delay, number):
    """Returns the last step that had begun, or `None` if the run ended before it could be killed."""
    before = project.published()
    run = project.start("--log-level", "verbose")
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.wait(delay)
    run.send_signal(number)
    result = finish(run)
    assert result.status in (0, -number, 128 + number), result.stderr
    wait_for(lambda: not survivors(project), seconds=10)
    check_folder(project / "out/engines")
    check_export(project / "out/onnx")
    if result.status == 0 or project.published()["engines"] != before["engines"]:
        assert holds(project, weights_of(project)), "a new bundle was published, and it is not the current one"
    if result.status == 0:
        return None
    begun = re.findall(r"(?m)^(?!error)(\w+)", result.stderr)
    return begun[-1] if begun else "start"


def soak(folder, kills, chance):
    project, moments = Project.create(folder), collections.Counter()
    project.build().assert_ok()
    project.write_weights(encoder=1, head=1)
    began = time.monotonic()
    project.build().assert_ok()
    usual = time.monotonic() - began
    while moments.total() < kills:
        project.write_weights(encoder=chance.randrange(2**32), head=chance.randrange(2**32))
        number = chance.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT])
        # Loading takes most of a run and writes little, so half of the kills aim at the rest.
        began = time.monotonic()
        moment = kill_once(project, usual * chance.uniform(chance.choice([0.05, 0.6]), 1), number)
        # The machine's load may change, so the estimate creeps up until a run ends before its kill.
        usual = usual * 1.03 if moment else time.monotonic() - began
        moments.update([moment] if moment else [])
        if chance.random() < 0.25 or moments.total() == kills:
            project.build().assert_ok()
            assert holds(project, weights_of(project)), "the resumed run exited 0 with a stale bundle"
        print(f"{moments.total()} of {kills} kills survived; by stage: {json.dumps(moments)}", flush=True)


if __name__ == "__main__":
    kills, seed = [*map(int, sys.argv[1:]), *(100, 0)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), kills, random.Random(seed))
