"""`check`: a fresh process reads the bundle back through the public validators, before it is published."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.contract.bundle import check_export, check_folder
from pipeline.contract.metadata import METADATA_FILE
from pipeline.errors import BundleError
from pipeline.steps import Done, Job, Step, Values
from pipeline.store.digests import Digests
from pipeline.store.output import ENGINES, ONNX, Output

if TYPE_CHECKING:
    from pipeline.stages.publish import Folder


def check_step(folders: Sequence[Step[Folder]], output: Output, digests: Digests, *, silent: bool) -> Step[None]:
    """Check the folders that are about to be published. They are new copies, so every byte is hashed."""

    def prepare(values: Values) -> Job[None] | Done[None]:
        staged = {folder.name: folder.staged for folder in map(values, folders)}
        engines = (staged[ENGINES] or output.folder / ENGINES) if ENGINES in staged else None
        job = Job(
            functools.partial(_check, engines, staged.get(ONNX), digests), lambda _: None, reason="the bundle is new"
        )
        if any(staged.values()):
            return job
        if engines:
            check_folder(engines, digests.of_span)
        return Done(None, "the bundle is as it was when it was checked", forced=job)

    return Step("check", None, prepare, folders, silent=silent)


def _check(engines: Path | None, onnx: Path | None, digests: Digests, _: Path) -> None:
    with ThreadPoolExecutor(2) as threads:
        checks = ((check_folder, engines), (check_export, onnx))
        for future in [threads.submit(check, folder, digests.of_span) for check, folder in checks if folder]:
            future.result()
    if engines and onnx and (engines / METADATA_FILE).read_bytes() != (onnx / METADATA_FILE).read_bytes():
        raise BundleError(f"the two copies of {METADATA_FILE} differ.", "Run the same command again.")
