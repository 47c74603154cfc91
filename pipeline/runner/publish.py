"""The end of a run: new folders are copied out of the cache, checked, and only then put in place."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.runner.steps import Steps
from pipeline.stages.check import check_published, check_step
from pipeline.stages.step import Files
from pipeline.store.output import ENGINES, ONNX, Output

_STAGE_OF = {ONNX: "stamp", ENGINES: "bundle"}


def publish(output: Output, folders: Mapping[str, Files], steps: Steps) -> None:
    digests = steps.session.cache.digests
    staged = {}
    outdated = []
    for name, files in folders.items():
        stage = _STAGE_OF[name]
        differences = [f"--force {stage}"] if stage in steps.forced else output.differences(name, files, digests)
        if not differences:
            steps.note(stage, None, "cached", f"{name}/ is current")
            continue
        outdated.append(name)
        if steps.dry:
            steps.note(stage, None, "skipped", f"would run: {_reason(name, differences)}")
            continue
        with steps.timed(stage, None, _reason(name, differences)):
            steps.announce(stage, None, _reason(name, differences))
            staged[name] = output.stage(name, files)

    with ThreadPoolExecutor() as threads:
        flushes = [threads.submit(output.flush, name) for name in staged]
        _check(output, folders, staged, bool(outdated), steps)
    for flush in flushes:
        flush.result()
    steps.session.pause(0)
    for name in staged:
        output.publish(name)


def _check(output: Output, folders: Collection[str], staged: Mapping[str, Path], is_new: bool, steps: Steps) -> None:
    digests = steps.session.cache.digests
    if ENGINES in folders and not is_new and "check" not in steps.forced:
        check_published(output.folder / ENGINES, digests)
        steps.note("check", None, "cached", "the bundle is as it was when it was checked")
    elif ENGINES in folders:
        reason = "the bundle is new" if is_new else "--force check"
        if steps.dry:
            steps.note("check", None, "skipped", f"would run: {reason}")
            return
        with steps.timed("check", None, reason):
            steps.perform(check_step(staged.get(ENGINES, output.folder / ENGINES), staged.get(ONNX), digests))
    elif staged:
        steps.perform(check_step(None, staged[ONNX], digests))


def _reason(name: str, differences: list[str]) -> str:
    first = differences[0].partition(":")[0].replace("is altered", "differs").replace("is truncated", "differs")
    return first if first.startswith((name, "--")) else f"in {name}/, {first}"
