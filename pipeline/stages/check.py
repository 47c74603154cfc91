"""`check`: a fresh process reads the bundle back through the public validators, before it is published."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline.contract.bundle import check_export, check_folder
from pipeline.contract.metadata import METADATA_FILE
from pipeline.errors import BundleError
from pipeline.stages.step import Step
from pipeline.store.digests import Digests


def check_step(engines: Path | None, onnx: Path | None, digests: Digests) -> Step:
    """Check the folders that are about to be published. They are new copies, so every byte is hashed."""
    return Step("check", None, {}, functools.partial(_check, engines, onnx, digests))


def check_published(engines: Path, digests: Digests) -> None:
    check_folder(engines, digests.of_span)


def _check(engines: Path | None, onnx: Path | None, digests: Digests, _: Path) -> dict[str, Any]:
    with ThreadPoolExecutor(2) as threads:
        checks = ((check_folder, engines), (check_export, onnx))
        for each in [threads.submit(check, folder, digests.of_span) for check, folder in checks if folder]:
            each.result()
    if engines and onnx and (engines / METADATA_FILE).read_bytes() != (onnx / METADATA_FILE).read_bytes():
        raise BundleError(f"the two copies of {METADATA_FILE} differ.\nRun the same command again.")
    return {}
