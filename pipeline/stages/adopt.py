"""In place of `export` and `stamp`: taking up an `onnx/` folder that is already there."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline import log
from pipeline.config import AxisConfig, Config, RecipeSection
from pipeline.config.sections import section_class, section_names
from pipeline.contract.bundle import Contents, check_export
from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import BATCH, METADATA_FILE
from pipeline.contract.program import Program, read_program
from pipeline.contract.state import STATE_FILES
from pipeline.errors import BundleError, InputError
from pipeline.stages.capture import Captured
from pipeline.stages.export import trace_step
from pipeline.stages.graph import Graph, StoredProgram, digests_of, stored_program
from pipeline.stages.program import Exported, program_step
from pipeline.stages.stamp import Export, exporter_digest
from pipeline.steps import Step, Values, derived
from pipeline.store.digests import Digests
from pipeline.store.output import Stored

_EXPORT_AGAIN = "Add export to --steps, or leave that setting out."


def open_export(folder: Path, digests: Digests, *, allow_default_hints: bool) -> Contents | None:
    """The checked folder; `None` if it has no metadata, and need not have any."""
    if not folder.is_dir():
        raise InputError(
            f"--steps leaves out export, but there is no {folder}.",
            "Copy an exported onnx/ folder there, point -o at the folder that holds one, or add export to --steps.",
        )
    if not (folder / METADATA_FILE).exists():
        if allow_default_hints and not any(folder.glob("*.samples.safetensors")):
            return None
        raise InputError(
            f"{folder} has no {METADATA_FILE}, which gives the engines their shapes.",
            "Copy the whole folder, or export again. For an old export of NVIDIA's script, pass --allow-default-hints.",
        )
    try:
        return check_export(folder, digests.of_span)
    except BundleError as error:
        raise InputError(error.cause, error.remedy) from error


def adopt(contents: Contents, digests: Digests) -> Export:
    """An export of our own, whose metadata describes its components."""
    records = contents.metadata.files

    def stored(*names: str | None) -> dict[str, Stored]:
        return {name: Stored(contents.path / name, records[name]) for name in names if name and name in records}

    graphs = [
        Graph(spec, stored(spec.onnx, f"{spec.onnx}.data"), stored(spec.samples))
        for spec in contents.components.values()
    ]
    path = contents.path / METADATA_FILE
    model_files = stored(*contents.metadata.model_files, *STATE_FILES)
    program = (
        read_program(contents.metadata["program"], contents.components) if "program" in contents.metadata else None
    )
    own = stored_program(program, stored(*records)) if isinstance(program, Program) else None
    return Export(contents.metadata, Stored(path, digests.of(path)), graphs, model_files, own)


def graph_steps(
    export: Export, graph: Graph, captured: Captured | None, needs: Sequence[Step[object]]
) -> tuple[list[Step[object]], Step[Graph]]:
    """Where the model is at hand, it is traced again, and so the graph is held to the standard of a cached one."""
    if captured is None:
        return [], derived("graph", graph.spec.name, lambda _: graph, needs)
    own = captured.summary.components[graph.spec.name].spec
    trace = trace_step(captured, own, needs)
    metadata = export.metadata
    # To call the model takes the texts among its arguments, which the metadata lacks.
    graph = dataclasses.replace(graph, spec=dataclasses.replace(graph.spec, call=own.call))

    def checked(values: Values) -> Graph:
        if values(trace).files[graph.spec.onnx] == graph.files[graph.spec.onnx].record:
            return graph
        comparable = metadata.exporter_digest == exporter_digest() and not metadata.is_transformed
        if comparable or not captured.is_defined_as(metadata.definition_digest):
            raise _stale("code or settings")
        log.record(
            logging.WARNING,
            f"{graph.spec.onnx} comes from other tool versions or a transform, so only its weights, code and arguments "
            "were compared with the model's",
        )
        return graph

    return [trace], derived("graph", graph.spec.name, checked, [trace])


def program_steps(
    export: Export, graphs: Sequence[Step[Graph]], captured: Captured | None
) -> tuple[list[Step[object]], Step[Exported]]:
    """As `graph_steps`, for the code between the components."""
    stored = export.program
    if captured is None or stored is None:
        return [], derived("stored program", None, lambda _: stored)
    metadata = export.metadata
    traced = program_step(captured, graphs, metadata)

    def checked(values: Values) -> Exported:
        now = values(traced)
        if isinstance(now, StoredProgram) and _computation(now) == _computation(stored):
            return stored
        if metadata.exporter_digest == exporter_digest() or not captured.is_defined_as(metadata.definition_digest):
            raise _stale("code or settings")
        log.record(
            logging.WARNING,
            "the program comes from other tool versions, so only its weights, code and arguments were compared with "
            "the model's",
        )
        return stored

    return [traced], derived("stored program", None, checked, [traced])


def _computation(stored: StoredProgram) -> object:
    """All of a program but its samples, whose last bits differ from machine to machine."""
    digests = digests_of(stored.files)
    for name in filter(None, (stored.program.samples, stored.program.raised_samples)):
        del digests[name]
    return stored.program, digests


def assert_settings_agree(export: Export, config: Config) -> None:
    """What export baked in cannot be changed now, and a setting must not be ignored in silence."""
    metadata = export.metadata
    specs = {graph.spec.name: graph.spec for graph in export.graphs}
    batches = (sizes and ",".join(map(str, sizes)) for sizes in (config.batch_size, metadata.batch_sizes))
    pairs: list[tuple[str, object, object]] = [("batch_size", next(batches), next(batches))]
    pairs.append(("kv_cache", config.kv_cache or None, metadata.has_kv_cache))
    program = export.program.program if export.program else None
    if config.has_steps and not (program and program.is_required):
        raise InputError("the config asks for steps around the model, but onnx/ was exported with none.", _EXPORT_AGAIN)
    if program and program.is_required:
        pairs.append(("labels", config.labels or None, list(program.labels)))
    outputs = [tensor for spec in specs.values() for tensor in spec.outputs]
    for tensor in (*outputs, *(program.outputs if program else ())):
        if tensor.padding:
            pairs.append(("max_results", config.max_results, tensor.shape[tensor.padding.dimension]))
    pairs.append(("components", config.components or None, list(specs)))
    pairs.append(("transforms", config.transforms or None, list(metadata.transforms)))
    pairs.append(("quality.keep", config.quality.keep or None, metadata.mixed_precision.pins))
    if config.quantize:
        pairs += [
            (f"quantize.{name}", config.format_of(name) or "none", spec.quantization or "none")
            for name, spec in specs.items()
        ]
    for recipe, section in config.recipe_sections().items():
        recorded = {**section.ASSUMED, **metadata}
        baked_in = [key for key in section.BAKED_IN if key in section.model_fields_set and key in recorded]
        pairs += [(f"{recipe}.{key}", getattr(section, key), recorded[key]) for key in baked_in]
    for name, precision in config.precision.items():
        baked = metadata.precision if name == "default" else getattr(specs.get(name), "precision", "no such component")
        pairs.append(("precision" if name == "default" else f"precision.{name}", precision, baked))
    try:
        inputs = [tensor for spec in specs.values() for tensor in spec.inputs]
        ranges = metadata.ranges_of([*inputs, *(program.inputs if program else ())])
    except ValueError as error:
        raise InputError(f"onnx/ cannot be built: {error}") from error
    for name, axis in config.axes.items():
        for point, size in axis.model_dump().items():
            fixed = metadata.get(name, "no such axis")
            pairs.append((f"axes.{name}.{point}", size, getattr(ranges[name], point) if name in ranges else fixed))
    for key, asked, baked in pairs:
        if asked is not None and asked != baked:
            raise InputError(f"{key} is set to {asked}, but onnx/ was exported with {baked}.", _EXPORT_AGAIN)


def _sections_in_force(config: Config, recipe: str) -> dict[str, RecipeSection]:
    """The config's sections of recipes, with the defaults of the export's own recipe if it has none for that."""
    sections = config.recipe_sections()
    if recipe in section_names():
        kind = section_class(recipe)
        if issubclass(kind, RecipeSection):
            sections[recipe] = config.section(kind)
    return sections


def same_model(export: Export, config: Config, capture: Callable[[Config], Captured]) -> Captured:
    """The model at hand, run as it was for the export. An export of another model, or of an older one, is refused."""
    specs = [graph.spec for graph in export.graphs]
    metadata = export.metadata
    for recipe, section in _sections_in_force(config, metadata.recipe).items():
        for key in section.BAKED_IN:
            if (now := getattr(section, key)) not in (None, baked := metadata.get(key, now)):
                raise InputError(
                    f"onnx/ was exported with the {recipe}.{key} {baked}.", "Set that again, or give no model."
                )
    precision = {"default": metadata.precision} | {spec.name: spec.precision for spec in specs}
    kept = metadata.mixed_precision.kept
    quality = config.quality.model_copy(update={"keep": {name: "fp32" for name in kept if kept[name] == "fp32"}})
    config = config.model_copy(update={"batch_size": metadata.batch_sizes, "precision": precision, "quality": quality})
    summary = (captured := capture(config)).summary
    inputs = [tensor for spec in specs for tensor in spec.inputs]
    exported = metadata.ranges_of([*inputs, *(export.program.program.inputs if export.program else ())])
    ranges = {name: exported[name] for name in summary.sampled_axes if name in exported}
    if any(axis != summary.ranges[name] for name, axis in ranges.items()):
        implied = {axis.after for axis in metadata.axes.values()} | {BATCH if summary.has_dynamic_batch else None}
        axes = {
            name: AxisConfig(min=axis.min, opt=axis.opt, max=axis.max, step=axis.step)
            for name, axis in ranges.items()
            if name not in implied
        }
        captured = capture(config.model_copy(update={"axes": config.axes | axes}))
    stale = {
        "weights": metadata.model_digest != captured.summary.weights_digest,
        "components": [spec.name for spec in specs] != [spec.name for spec in captured.specs],
        "inputs": list(map(_interface, specs)) != list(map(_interface, captured.specs)),
        "state": metadata.stream_state != captured.summary.state,
        "files": bool(export.model_files) and not captured.is_defined_as(metadata.definition_digest),
    }
    if what := next((what for what, differs in stale.items() if differs), None):
        raise _stale(what)
    if config.data and metadata.quantize and metadata.split_digest != captured.split_digest:
        raise InputError(
            "onnx/ was calibrated with other data, seed or quality.examples, so it may have seen the examples that "
            "would judge it.",
            "Give the export's, or add export to --steps. `enginesmith diff --run` takes any data.",
        )
    return captured


def _interface(spec: ComponentSpec) -> object:
    return spec.inputs, spec.published().call


def _stale(what: str) -> InputError:
    return InputError(
        f"onnx/ is stale: the model's {what} are not those that it was exported from.",
        "Add export to --steps. To build onnx/ as it is, give no model.",
    )
