"""Results as text for people."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.contract.manifest import LEVELS, Manifest

if TYPE_CHECKING:
    from pipeline.runner.report import Report


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def step_table(steps: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = ("variant", "stage", "component", "status", "reason")
    return table([[each[key] or "" for key in keys if key in each] for each in steps], "  ")


def summary(report: Report) -> list[str]:
    """The end of a build: each component's result, error, size and time, and the verification in plain words."""
    if report.variants:
        parts = {name: summary(each) + ["It failed."] * (not each.ok) for name, each in report.variants.items()}
        return [line for name, lines in parts.items() for line in ("", f"== {name} ==", *lines)][1:]
    manifest = report.manifest
    rows: list[tuple[str, ...]] = [("component", "result", "relative error", "size", "time")]
    for name in dict.fromkeys(step.component for step in report.steps if step.component):
        rows.append((name, *_cells(report, manifest, name)))
    if any((step.stage, step.component) == ("verify", None) and step.status != "skipped" for step in report.steps):
        rows.append(("(whole model)", *_cells(report, manifest, None)))
    lines = table(rows) if len(rows) > 1 else []
    if manifest:
        lines += [*dimension_lines(manifest), "", f"Bundle: {report.bundle} ({manifest.target})"]
        lines += [*verification_lines(manifest), *(f"  {note}" for note in report.notes)]
    elif report.ok:
        lines += ["", "The graphs are exported. Nothing was built or verified."]
    if report.benchmark:
        from pipeline.stages.benchmark import latency_lines

        lines += ["", *latency_lines(report.benchmark)]
    return lines


def verification_lines(manifest: Manifest) -> list[str]:
    lines = [f"Verification: {manifest.verification}. {LEVELS[manifest.verification]}"]
    narrow = {
        each.precision
        for each in manifest.components.values()
        if each.comparison and each.comparison["computed_in"] != each.precision
    }
    if narrow:
        lines.append(
            f"  On the CPU, {' and '.join(sorted(narrow))} graphs compute in fp32, with the weights as stored. "
            "The rounding of activations was checked in PyTorch only."
        )
    return lines


def dimension_lines(manifest: Manifest) -> list[str]:
    lines = []
    for output, errors in (manifest.whole_model or {}).get("dimensions", {}).items():
        lines += ["", f"Largest error in each dimension of {output}:"]
        cells = [f"{label} {error:.1e}" for label, error in errors.items()]
        cells += [""] * (-len(cells) % 4)
        lines += table([cells[start : start + 4] for start in range(0, len(cells), 4)], "  ")
    return lines


def _cells(report: Report, manifest: Manifest | None, name: str | None) -> tuple[str, ...]:
    steps = [step for step in report.steps if step.component == name and (name or step.stage == "verify")]
    ran = [step.stage for step in steps if step.status == "ran"]
    failed = [step.stage for step in steps if step.status == "failed"]
    words = {"export": "exported", "build": "built", "verify": "verified"}
    idle = "cached" if any(step.status == "cached" for step in steps) else "skipped"
    result = f"{failed[0]} failed" if failed else ", ".join(words[stage] for stage in ran if stage in words) or idle
    built = manifest.components[name] if manifest and name else None
    comparison = built.comparison if built else manifest.whole_model if manifest else None
    return (
        result,
        f"{comparison['relative_error']:.1e}" if comparison else "-",
        size(manifest.size_of(name)) if manifest and name else "-",
        f"{sum(step.seconds for step in steps):.1f} s",
    )
