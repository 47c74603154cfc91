"""Times builds, and holds the ratios against their targets. Start it with scripts/benchmark."""

from __future__ import annotations

import argparse
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import convolutions
import detection
import first_answer
import generation
import gr00t_build
import int4
import measure
import runner_cost
from measure import Command

HERE = Path(__file__).parent
OPTIMUM = HERE.parent.parent / ".venv-optimum/bin"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
#: A case, the case that it is held against, and the most that the ratio of their times may be.
TIME_TARGETS = (
    ("cold", "script", 1.0),
    ("cold", "optimum", 1.0),
    ("unchanged", "script", 0.04),
    ("new-weights", "script", 0.7),
    ("wide", "cold", 10),
    ("demo", "demo-serial", 0.75),
)
MEMORY_TARGETS = (("cold", "script", 1.5), ("wide", "cold", 10))
MOST_ARITHMETIC = 0.8
#: These run once more, for their peak memory.
WEIGHED = ("script", "optimum", "cold", "unchanged", "wide")


@dataclass(frozen=True)
class Case:
    timed: list[Command]
    #: Runs first, untimed, with the same cache and output folder.
    before: Command | None = None
    #: What the timed command must neither export nor build.
    cached: tuple[str, ...] = ()


def cases(models: Path, work: Path) -> dict[str, Case]:
    def ours(model: object, *more: object) -> Command:
        places = ["-o", work / "out", "--cache-dir", work / "cache", "--backend", "tensorrt-rtx", "--batch-size", 2]
        return [Path(sys.executable).with_name("enginesmith"), "build", "--model", model, *places, *more]

    minilm, out = models / "minilm", work / "out"
    shapes = [
        word
        for point, length in (("min", 1), ("opt", 128), ("max", 256))
        for word in (
            f"--trt-{point}-shapes",
            *(f"{name}:[2,{length}]" for name in ("input_ids", "attention_mask", "token_type_ids")),
        )
    ]
    optimum: list[Command] = [
        [OPTIMUM / "optimum-cli", "export", "onnx", "--model", minilm, "--task", "feature-extraction", out],
        [
            "env",
            "POLYGRAPHY_USE_TENSORRT_RTX=1",
            OPTIMUM / "polygraphy",
            "convert",
            out / "model.onnx",
            "-o",
            out / "model.engine",
            *shapes,
        ],
    ]
    head_tuned = ours("demo", "--set", f"model.weights={models / 'head-tuned.safetensors'}")
    return {
        "script": Case([[sys.executable, HERE / "plain_script.py", minilm, out]]),
        "optimum": Case(optimum),
        "cold": Case([ours(minilm)]),
        "unchanged": Case([ours(minilm)], ours(minilm), ("model",)),
        "unchanged-hub": Case([ours(MINILM)], ours(MINILM), ("model",)),
        "new-weights": Case([ours(models / "tuned")], ours(minilm)),
        "wide": Case([ours(models / "wide")]),
        "demo": Case([ours("demo")]),
        "demo-serial": Case([ours("demo", "--jobs", 1)]),
        "demo-head": Case([head_tuned], ours("demo"), ("vit", "llm")),
    }


def run(case: Case, work: Path, log: IO[bytes], *, memory: bool) -> float:
    # A rerun with no change leaves its folder fit for the next repeat.
    if not (case.timed == [case.before] and work.exists()):
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        if case.before:
            measure.seconds(case.before, log)
    if memory:
        return max(measure.peak_bytes(command, log) for command in case.timed)
    seconds = sum(measure.seconds(command, log) for command in case.timed)
    for step in json.loads((work / "out/report.json").read_text())["steps"] if case.cached else ():
        if step["component"] in case.cached and step["stage"] in ("export", "build") and step["status"] != "cached":
            sys.exit(f"missed: {step['stage']} {step['component']} ran again, because {step['reason']}")
    return seconds


def verdicts(times: Mapping[str, list[float]], peaks: Mapping[str, float]) -> Iterator[tuple[bool, str]]:
    medians = {name: statistics.median(each) for name, each in times.items()}
    for what, figures, targets in (("time", medians, TIME_TARGETS), ("memory", peaks, MEMORY_TARGETS)):
        for name, other, most in targets:
            if name in figures and other in figures:
                ratio = figures[name] / figures[other]
                yield ratio <= most, f"{what} of {name} / {other}: {ratio:.3f}, target {most}"


def with_lerobot() -> Path:
    """An interpreter that has the extra `gr00t`: this one, or that of an environment of its own."""
    if importlib.util.find_spec("lerobot"):
        return Path(sys.executable)
    subprocess.run([HERE.parent / "venv-gr00t"], check=True)
    return HERE.parent.parent / ".venv-gr00t/bin/python"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    known = [
        *cases(Path(), Path()),
        "generation",
        "first-answer",
        "runner",
        "convolutions",
        "detection",
        "chunks",
        "arithmetic",
        "int4",
        "gr00t",
    ]
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"of {', '.join(known)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--without-optimum", action="store_true")
    parser.add_argument("--policy", default="demo", metavar="CHECKPOINT", help="the policy of chunks and gr00t")
    int4.add_options(parser)
    arguments = parser.parse_args()
    if "gr00t" in arguments.names and arguments.policy == "demo":
        parser.error("gr00t needs --policy, such as what scripts/make_gr00t_checkpoint.py --full-size writes")
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+b", buffering=0) as log:
        models, work = Path(scratch), {name: Path(scratch, f"work-{name}") for name in cases(Path(), Path())}
        every = {name: cases(models, folder)[name] for name, folder in work.items()}
        if unknown := set(arguments.names) - set(known):
            parser.error(f"there is no case {', '.join(unknown)}")
        wanted, optimum = arguments.names or known, None if arguments.without_optimum else OPTIMUM
        names = [name for name in every if name in wanted and (optimum or name != "optimum")]
        times: dict[str, list[float]] = {name: [] for name in names}
        try:
            if names:
                measure.seconds([sys.executable, HERE / "models.py", MINILM, models], log)
            # Memory comes first, which also warms the page cache. The cases then take turns, so drift hits all alike.
            peaks = {name: run(every[name], work[name], log, memory=True) for name in names if name in WEIGHED}
            for name in names * arguments.repeats:
                times[name].append(run(every[name], work[name], log, memory=False))
                print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
            results = list(verdicts(times, peaks))
            if "generation" in wanted:
                folder = Path(arguments.bundles or scratch, "generation")
                results += generation.verdicts(folder, optimum, arguments.repeats, log)
            if "first-answer" in wanted:
                results += first_answer.verdicts(Path(scratch, "first-answer"), arguments.repeats, log)
            if "runner" in wanted:
                results += runner_cost.verdicts(Path(scratch, "runner"), log)
            if "convolutions" in wanted:
                results += convolutions.verdicts(Path(scratch, "convolutions"), log)
            if "int4" in wanted:
                results += int4.verdicts(Path(scratch, "int4"), arguments, arguments.repeats, log)
            if "detection" in wanted:
                results += detection.verdicts(with_lerobot(), Path(scratch, "detection"), arguments.repeats, log)
            if "chunks" in wanted:
                python = sys.executable if arguments.policy == "demo" else with_lerobot()
                subprocess.run([python, HERE / "chunks.py", arguments.policy, scratch], stderr=log, check=True)
            if "gr00t" in wanted and arguments.policy != "demo":
                results += gr00t_build.verdicts(with_lerobot(), Path(arguments.policy), Path(scratch, "gr00t"), log)
            if "arithmetic" in wanted:
                printed = subprocess.check_output([with_lerobot(), HERE / "arithmetic.py"], stderr=log, text=True)
                print(printed, end="")
                ratio = float(printed.split()[-1])
                results.append(
                    (ratio <= MOST_ARITHMETIC, f"arithmetic of optimized / baseline: {ratio}, target {MOST_ARITHMETIC}")
                )
        except subprocess.CalledProcessError as error:
            log.seek(0)
            sys.exit(f"{log.read()[-3000:].decode(errors='replace')}\n{error}")
    if times:
        print(f"{'case':16}{'median':>9}{'range':>18}{'peak memory':>14}")
    for name, each in times.items():
        spread = f"{min(each):.2f}..{max(each):.2f}"
        peak = f"{peaks[name] / 2**20:10.0f} MiB" if name in peaks else ""
        print(f"{name:16}{statistics.median(each):7.2f} s{spread:>16} s{peak}")
    print("".join(f"\n{'met   ' if met else 'MISSED'} {words}" for met, words in results))
    sys.exit(not all(met for met, _ in results))


if __name__ == "__main__":
    main()
