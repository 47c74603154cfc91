"""Results as text for people."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.contract.kv_cache import IMAGE_LEN
from pipeline.contract.manifest import BuiltProgram, Manifest
from pipeline.contract.memory import format_bytes
from pipeline.contract.metadata import Metadata
from pipeline.contract.program import NoProgram, Program
from pipeline.errors import listing
from pipeline.family.end_to_end import takes_photo
from pipeline.pace import duration
from pipeline.runner.report import Report, first_cause
from pipeline.runner.reports.quality import quality_caveats
from pipeline.runtime.model_files import truncation_length

#: The most inputs that the example of a call spells out.
_MOST_LISTED = 6
#: The most of a quality's figures, and of an output's unjudged classes, that a summary names.
_MOST_FIGURES = 8
_MOST_CLASSES = 20


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def step_table(steps: Sequence[Mapping[str, object]]) -> list[str]:
    keys = ("variant", "stage", "component", "status", "reason")
    return table([[str(step[key] or "") for key in keys if key in step] for step in steps], "  ")


def summary(report: Report) -> list[str]:
    """The end of a build: each component's result, the verification in plain words, and how to load the bundle."""
    lines = [] if report.variants else _result(report)
    for name, variant in report.variants.items():
        lines += [*[""] * bool(lines), f"== {name} ==", *_result(variant), *["It failed."] * (not variant.ok)]
    usable = next((variant for variant in (report, *report.variants.values()) if variant.manifest), None)
    return lines + _usage(usable) if usable else lines


def _result(report: Report) -> list[str]:
    names: list[str | None] = [*dict.fromkeys(step.component for step in report.steps if step.component)]
    if any((step.stage, step.component) == ("verify", None) and step.status != "skipped" for step in report.steps):
        names.append(None)
    rows = [_row(report, name) for name in names]
    header = ("component", "result", "relative error", "size", "time", "why" * any(row[-1] for row in rows))
    lines = table([header, *rows]) if rows else []
    loading = [step for step in report.preparation if step.part_of == "export" and not step.component]
    if cause := first_cause(step.reason for step in loading if step.status == "ran"):
        lines.append(f"The model was loaded: {cause}.")
    ran = [
        step
        for step in report.steps
        if step.status == "ran" and step.stage in ("export", "stamp", "build", "bundle", "check")
    ]
    if ran and not any(step.component for step in ran):
        lines.append(f"{ran[0].label} ran: {ran[0].reason}.")
    if report.weights:
        lines.append(f"Weights: {report.weights}")
    if manifest := report.manifest:
        lines += [
            *dimension_lines(manifest),
            *quality_lines(manifest, report.metadata),
            "",
            f"Bundle: {report.bundle} ({manifest.target})",
        ]
        lines += [*verification_lines(manifest), *(f"  {note}" for note in report.notes)]
        lines += [*program_lines(report.program, manifest), *memory_lines(manifest)]
    elif report.ok:
        lines += ["", "The graphs are exported. Nothing was built or verified."]
    if report.benchmark:
        from pipeline.stages.benchmark import latency_lines

        lines += ["", *latency_lines(report.benchmark)]
    return lines


def _row(report: Report, name: str | None) -> tuple[str, ...]:
    steps = [step for step in report.steps if step.component == name and (name or step.stage == "verify")]
    ran = [step for step in steps if step.status == "ran"]
    parts = [step for step in report.preparation if step.status == "ran" and name and step.component == name]
    failed = [step.stage for step in steps if step.status == "failed"]
    words = {"export": "exported", "build": "built", "verify": "verified"}
    idle = "cached" if any(step.status == "cached" for step in steps) else "skipped"
    done = ", ".join(words[step.stage] for step in ran if step.stage in words)
    manifest = report.manifest
    comparison = manifest and (manifest.components[name].comparison if name else manifest.whole_model)
    return (
        name or "(whole model)",
        f"{failed[0]} failed" if failed else done or idle,
        f"{comparison['relative_error']:.1e}" if comparison else "-",
        format_bytes(manifest.size_of(name)) if manifest and name else "-",
        duration(sum(step.seconds for step in steps)),
        first_cause(step.reason for step in (*ran, *parts)),
    )


def _first_call(report: Report) -> str:
    """A line of Python that uses the bundle as a whole, as far as it can be."""
    assert report.manifest is not None
    specs = report.metadata.components.values() if report.metadata else ()
    if any(IMAGE_LEN in (spec.token_axes or ()) for spec in specs):
        if "tokenizer_config.json" in report.manifest.files:
            return "answer = bundle.answer('Describe this picture.', image='photo.jpg')"
        return "tokens = bundle.model().generate(**inputs)  # as the model's processor gives them"
    program = report.program
    if isinstance(program, Program):
        needed = [tensor.name for tensor in program.inputs if tensor.name not in program.optional_inputs]
        feed = ", ".join(f"{name!r}: ..." for name in needed)
        if len(needed) > _MOST_LISTED:
            feed = "tensor.name: ... for tensor in bundle.inputs"
        return f"outputs = bundle.run({{{feed}}})"
    name, built = next(iter(report.manifest.components.items()))
    feed = ", ".join(f"{tensor.name!r}: ..." for tensor in built.inputs)
    if len(built.inputs) > _MOST_LISTED:
        feed = f"each: ... for each in bundle[{name!r}].inputs"
    return f"outputs = bundle[{name!r}].run({{{feed}}})"


def _usage(report: Report) -> list[str]:
    assert report.manifest is not None and report.bundle is not None
    carried = "It carries its model's config: see `bundle.model()`, `bundle.processor()` and `enginesmith run`."
    if "policy_preprocessor.json" in report.manifest.files:
        carried = "It carries its policy's config and normalization: see `bundle.model()` and `bundle.processor()`."
    policy = "It needs no checkpoint: see `bundle.model()` and `enginesmith serve`."
    lines = [
        "",
        f"To load it{', on such a GPU' * bool(report.manifest.target.gpus)}:",
        "  from pipeline import load_bundle",
        f"  with load_bundle({report.bundle!r}) as bundle:",
        f"      {_first_call(report)}",
        f"Its tensors and their ranges are in {Path(report.bundle).with_name('report.html')}.",
    ]
    if "robot.json" in report.manifest.files and isinstance(report.program, Program):
        lines.append(
            "It takes a robot's raw observation, with no torch: see `enginesmith serve` and `bundle.policy()`."
        )
    elif isinstance(report.program, Program) and takes_photo(report.program):
        lines.append("It takes a photo, with no torch. For labels, boxes or a mask, see `enginesmith run --image`.")
    elif "config.json" in report.manifest.files:
        lines.append(carried)
    elif "policy.json" in report.manifest.files:
        lines.append(policy)
    length = truncation_length(report.metadata) if report.metadata else None
    if length is not None:
        lines.append(f"Its tokenizer truncates a text to {length} tokens, with `truncation=True`.")
    return lines


def program_lines(program: Program | NoProgram | None, manifest: Manifest) -> list[str]:
    if isinstance(program, NoProgram):
        return [f"No program, so no `bundle.run`: {program.reason}.", f"  {program.remedy}"]
    if program is None or not isinstance(manifest.program, BuiltProgram):
        return []
    traced = sum(call.component in program.graphs for call in program.calls)
    line = f"Program: {len(program.calls)} calls ({traced} of the code between the components)"
    comparison = manifest.program.comparison
    return [f"{line}, relative error {comparison['relative_error']:.1e}." if comparison else f"{line}."]


def memory_lines(manifest: Manifest) -> list[str]:
    memory = manifest.gpu_memory
    if memory is None:
        return []
    parts = [f"{format_bytes(memory.weights)} of weights", f"{format_bytes(memory.activations)} of activations"]
    if memory.kv_cache:
        parts.append(f"{format_bytes(memory.kv_cache)} of KV cache")
    engines = [(name, built.gpu_memory) for name, built in manifest.components.items() if built.gpu_memory]
    if isinstance(manifest.program, BuiltProgram):
        graphs = manifest.program.graphs.items()
        engines += [(f"program.{name}", built.gpu_memory) for name, built in graphs if built.gpu_memory]
    lines = [f"GPU memory: {format_bytes(memory.total)}, with {', '.join(parts)}."]
    if len(engines) > 1:
        rows = [(name, format_bytes(own.weights), format_bytes(own.activations)) for name, own in engines]
        lines += table([("engine", "weights", "activations (shared)"), *rows], "  ")
    return lines


def verification_lines(manifest: Manifest) -> list[str]:
    lines = [f"Verification: {manifest.verification}. {manifest.verification_in_words}"]
    if manifest.stream:
        lines.append(f"  A session matched PyTorch over a stream of {manifest.stream['calls']} calls.")
    narrow = {
        component.precision
        for component in manifest.components.values()
        if component.comparison and component.comparison["computed_in"] != component.precision
    }
    if narrow:
        checked = "not part of this comparison" if manifest.reference == "onnxruntime" else "checked in PyTorch only"
        lines.append(
            f"  On the CPU, {' and '.join(sorted(narrow))} graphs compute in fp32, with the weights as stored. "
            f"The rounding of activations was {checked}."
        )
    return lines


def quality_lines(manifest: Manifest, metadata: Metadata | None) -> list[str]:
    lines = _measured_lines(manifest.quality) if manifest.quality else []
    if metadata and metadata.quantize:
        listed = ", ".join(f"{name} in {format}" for name, format in metadata.quantize.items())
        share = metadata.mixed_precision.share
        lines.append(f"Quantized: {listed}, for {share:.0%} of the weights that can take that.")
    if metadata and metadata.mixed_precision.kept:
        kept = [f"{name} ({format})" for name, format in metadata.mixed_precision.kept.items()]
        lines.append(f"Kept wider: {listing(kept, 4)}.")
    return ["", *lines] if lines else []


def _measured_lines(quality: Mapping[str, Any]) -> list[str]:
    lines = [
        f"Quality: {quality['value']:.4f}, for a budget of {quality['min']:g}. That is the {quality['measure']}, "
        f"of the {quality['measured_on']}s on {quality['examples']} held-out examples."
    ]
    rows = []
    for figure in quality.get("figures", ())[:_MOST_FIGURES]:
        if figure["output"]:
            place = ", ".join(filter(None, (figure["output"], figure["part"])))
            rows.append((place, f"{figure['value']:.4f}", f"budget {figure['min']:g}", figure["measure"]))
    lines += table(rows, "  ")
    if quality.get("dimensions"):
        output = quality.get("dimensions_of", "the actions")
        lines.append(f"  Root mean square error in each dimension of {output}, and as a share of its spread:")
        errors = quality["dimensions"].items()
        lines += _grid([f"{label} {found['error']:.1e} ({found['relative']:.1%})" for label, found in errors], 3)
    lines += [f"  {sentence}" for sentence in quality_caveats(quality, _MOST_CLASSES)]
    return lines


def dimension_lines(manifest: Manifest) -> list[str]:
    """With a quality, its own errors stand in their place: those are against the fp32 model, on real data."""
    lines = []
    for output, errors in ({} if manifest.quality else manifest.whole_model or {}).get("dimensions", {}).items():
        lines += ["", f"Largest error in each dimension of {output}:"]
        lines += _grid([f"{label} {error:.1e}" for label, error in errors.items()], 4)
    return lines


def _grid(cells: Sequence[str], width: int) -> list[str]:
    cells = [*cells, *[""] * (-len(cells) % width)]
    return table([cells[start : start + width] for start in range(0, len(cells), width)], "  ")
