"""`doctor --prove`: models are built, run and timed with each backend, through the commands that users run."""

from __future__ import annotations

import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import log, plugins
from pipeline.backends.protocol import Backend
from pipeline.backends.selection import select_backend
from pipeline.config import Config
from pipeline.errors import InputError
from pipeline.export import installation

_TIMED_MODELS = "pipeline.cli.timed_models"
_SOFTWARE = ("enginesmith", "enginesmith-runtime", "torch", "onnx", "onnxscript", "python")


@dataclass(frozen=True)
class Trial:
    name: str
    #: `ok`, `failed`, or `left out`.
    status: str
    detail: str
    exit_code: int = 0

    def to_json(self) -> dict[str, str]:
        return {"name": self.name, "status": self.status, "detail": self.detail}


class _Failed(Exception):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def try_backends() -> list[Trial]:
    """It works in a folder and a cache of its own, so nothing is taken from an earlier run, and nothing is left."""
    installation.assert_installed("doctor --prove")
    trials = []
    with tempfile.TemporaryDirectory(prefix="enginesmith-") as folder:
        for name in plugins.registered("backend"):
            try:
                backend = select_backend(name, Config())[0]
            except InputError as error:
                trials.append(Trial(name, "left out", error.headline.rstrip(".")))
            else:
                trials += _trials(backend, Path(folder))
    return trials


def rows_for_report(checks: Sequence[Mapping[str, str]], trials: Sequence[Trial]) -> list[tuple[str, ...]]:
    """A short table for a bug report: the machine, any problem, and the trials."""
    found = {check["name"]: check["detail"] for check in checks}
    software = ", ".join(f"{name} {found[name]}" for name in _SOFTWARE if name in found)
    rows = [("software", "", software), ("gpu", "", found["gpu"])]
    rows += [("machine", "", f"{found['cores']} cores, {found['memory']}")]
    rows += [(check["name"], "problem", check["detail"]) for check in checks if check["status"] == "problem"]
    return [*rows, *((trial.name, trial.status, trial.detail) for trial in trials)]


def _trials(backend: Backend, folder: Path) -> Iterator[Trial]:
    name = backend.target.backend
    reason = backend.why_cannot_run()
    stages = {"build": _build, "run": _run, "time": _time} | ({"CUDA graphs": _graphs} if backend.target.gpus else {})
    stages |= {"ResNet": _resnet, "generation": _generation}
    for stage, action in stages.items():
        if reason and stage != "build":
            yield Trial(f"{name}: {', '.join(list(stages)[1:])}", "left out", reason)
            return
        log.record(logging.INFO, f"{name}: {stage} ...")
        try:
            yield Trial(f"{name}: {stage}", "ok", action(backend, folder))
        except _Failed as failure:
            yield Trial(f"{name}: {stage}", "failed", str(failure), failure.exit_code)
            return


def _build(backend: Backend, folder: Path) -> str:
    began = time.monotonic()
    report = _enginesmith(folder, *_build_arguments(backend))
    count = sum(step["stage"] == "build" for step in report["steps"])
    seconds = time.monotonic() - began
    built = f"{count} components in {_precision(backend)} with version {backend.target.version}"
    return f"{built}, in {seconds:.0f} s; verification {report['verification']}"


def _run(backend: Backend, folder: Path) -> str:
    compared = _enginesmith(folder, "check", backend.target.backend, "--run")["components"].values()
    samples = sum(len(comparison["samples"]) for comparison in compared)
    error = max(comparison["relative_error"] for comparison in compared)
    return f"{samples} samples match PyTorch, with a relative error of at most {error:.1e}"


def _time(backend: Backend, folder: Path) -> str:
    return f"a chunk takes {_beside_pytorch(folder, _build_arguments(backend))}"


def _resnet(backend: Backend, folder: Path) -> str:
    return f"ResNet-18 takes {_beside_pytorch(folder, _saved_to_build('resnet', backend, folder))}"


def _generation(backend: Backend, folder: Path) -> str:
    _enginesmith(folder, *_saved_to_build("decoder", backend, folder), "--kv-cache")
    device = "cuda" if backend.target.gpus else "cpu"
    speeds = _python(folder, _TIMED_MODELS, "generate", f"decoder-{backend.target.backend}", device)
    engine = speeds["engine"]
    eager = speeds["eager"]
    return (
        f"the first token takes {engine['first_token_ms']:.1f} ms, then {engine['tokens_per_second']:.0f} come a "
        f"second; in PyTorch, {eager['first_token_ms']:.1f} ms and {eager['tokens_per_second']:.0f}"
    )


def _saved_to_build(model: str, backend: Backend, folder: Path) -> list[str]:
    """Save one of the timed models, and return the arguments that build it."""
    _python(folder, _TIMED_MODELS, "save", model)
    name = backend.target.backend
    arguments = ["build", "--model", f"./{model}", "--backend", name, "-o", f"{model}-{name}", "--cache-dir", "cache"]
    return [*arguments, "--precision", "fp16" if backend.target.gpus else "fp32"]


def _beside_pytorch(folder: Path, build: Sequence[str]) -> str:
    latencies = _enginesmith(folder, *build, "--steps", "all", "--set", "benchmark.compile=false")["benchmark"]
    engine, eager = (latencies["whole_model"][kind] for kind in ("engine", "eager"))
    if reason := engine.get("reason") or eager.get("reason"):
        raise _Failed(reason, 1)
    device = latencies["device"]
    return f"{engine['median_ms']:.1f} ms on {device}; in PyTorch, {eager['median_ms']:.1f} ms"


def _graphs(backend: Backend, folder: Path) -> str:
    _enginesmith(folder, "check", backend.target.backend, "--run", "--cuda-graphs")
    plain, replayed = (
        _enginesmith(folder, "bench", backend.target.backend, *flag)["whole_model"]["engine"]["median_ms"]
        for flag in ((), ("--cuda-graphs",))
    )
    return f"they match too; a run takes {replayed:.2f} ms with them, and {plain:.2f} ms without"


def _precision(backend: Backend) -> str:
    """Turing has no bf16. Any other backend gets the default, so that they share one export."""
    return "fp16" if any(int(name.removeprefix("sm")) < 80 for name in backend.target.gpus) else "bf16"


def _build_arguments(backend: Backend) -> list[str]:
    name = backend.target.backend
    narrow = ["--precision", "fp16", "--set", "precision.vit=fp16"] if _precision(backend) == "fp16" else []
    return ["build", "--model", "demo", "--backend", name, "-o", name, "--cache-dir", "cache", *narrow]


def _enginesmith(folder: Path, *arguments: str) -> dict[str, Any]:
    return _python(folder, "pipeline", *arguments, "--json", "--log-level", "info")


def _python(folder: Path, module: str, *arguments: str) -> dict[str, Any]:
    """In a process of its own: a crash in a driver is a finding, and two TensorRTs do not share a process."""
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if given_up := re.search(r"\S+ runs without a CUDA graph.*", done.stderr):
        raise _Failed(given_up[0], 1)
    if done.returncode == 0:
        for line in done.stderr.splitlines():
            log.record(log.VERBOSE, line)
        return json.loads(done.stdout)
    # The folder will be gone, so what would help with a report is shown now.
    logs = [path.read_text(errors="replace") for path in folder.glob("*/pipeline.log")]
    log.record(logging.WARNING, f"`python -m {module} {' '.join(arguments)}` failed. Its last lines:")
    for line in "".join([*logs, done.stderr]).splitlines()[-40:]:
        log.record(logging.ERROR, line)
    try:
        cause = " ".join(json.loads(done.stdout)["error"].split())
    except ValueError:
        cause = f"it crashed, with status {done.returncode}"
    raise _Failed(cause.replace(str(folder), "."), max(done.returncode, 1))
