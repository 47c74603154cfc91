#!/usr/bin/env python3
"""`enginesmith build` for GR00T N1.7, under the name and the flags of NVIDIA's script.

It runs in the current environment if that has enginesmith-runtime, or enginesmith's dependencies. Otherwise it makes
one in the checkout.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_NEEDED = (
    "click",
    "pydantic",
    "filelock",
    "platformdirs",
    "psutil",
    "torch",
    "onnxscript",
    "onnxruntime",
    "polygraphy",
)


def environment_for(arguments: list[str]) -> tuple[str, list[str]]:
    """An environment's name, and the command that makes it. Only exporting needs the extra `gr00t`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model-path", "--model_path", nargs="?")
    parser.add_argument("--dataset-path", "--dataset_path", nargs="?")
    parser.add_argument("--steps", nargs="?")
    known = parser.parse_known_args(arguments)[0]
    exports = any(word in (known.steps or "all").lower() for word in ("all", "export"))
    is_real = known.model_path not in (None, "demo") or known.dataset_path
    if (exports and is_real) or (ROOT / ".venv-gr00t/stamp").exists():
        return ".venv-gr00t", [str(ROOT / "scripts/venv-gr00t")]
    return ".venv", [
        str(ROOT / "scripts/venv"),
        ".venv",
        os.environ.get("PYTHON", sys.executable),
        "constraints.txt",
        "dev",
    ]


def main() -> None:
    is_runtime = any(importlib.metadata.distributions(name="enginesmith-runtime"))
    if not (is_runtime or all(map(importlib.util.find_spec, _NEEDED))):
        name, make = environment_for(sys.argv[1:])
        if Path(sys.prefix) == ROOT / name:
            sys.exit(f"error: {ROOT / name} lacks some of enginesmith's dependencies. Delete it, and run this again.")
        if status := subprocess.call(make):
            sys.exit(status)
        python = str(ROOT / name / "bin/python")
        os.execv(python, [python, __file__, *sys.argv[1:]])
    sys.path.insert(0, str(ROOT))
    from pipeline.cli import gr00t, terminal

    terminal.run(gr00t.build_trt_pipeline, "build_trt_pipeline.py")


if __name__ == "__main__":
    main()
