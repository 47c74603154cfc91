"""In place of `export` and `stamp`: taking up an `onnx/` folder that is already there."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.config import Config
from pipeline.contract.bundle import Contents, check_export
from pipeline.contract.files import parse_records
from pipeline.contract.metadata import METADATA_FILE
from pipeline.contract.profiles import axis_ranges
from pipeline.errors import BundleError, InputError
from pipeline.stages.capture import Captured
from pipeline.stages.graph import Graph
from pipeline.stages.stamp import Export
from pipeline.steps import Step, derived
from pipeline.store.digests import Digests
from pipeline.store.output import Stored

_EXPORT_AGAIN = "Add export to --steps, or leave that setting out."


def open_export(folder: Path, digests: Digests, *, allow_default_hints: bool) -> Contents | None:
    """The checked folder; `None` if it has no metadata, and need not have any."""
    if not folder.is_dir():
        raise InputError(
            f"--steps leaves out export, but there is no {folder}.\n"
            "Copy an exported onnx/ folder there, point -o at the folder that holds one, or add export to --steps."
        )
    if not (folder / METADATA_FILE).exists():
        if allow_default_hints and not any(folder.glob("*.samples.safetensors")):
            return None
        raise InputError(
            f"{folder} has no {METADATA_FILE}, which gives the engines their shapes.\n"
            "Copy the whole folder, or export again. For an old export of NVIDIA's script, pass --allow-default-hints."
        )
    try:
        return check_export(folder, digests.of_span)
    except BundleError as error:
        raise InputError(str(error)) from error


def adopt(contents: Contents, digests: Digests) -> Export:
    """An export of our own, whose metadata describes its components."""
    records = parse_records(contents.metadata["files"])

    def stored(*names: str | None) -> dict[str, Stored]:
        return {name: Stored(contents.path / name, records[name]) for name in names if name and name in records}

    graphs = [
        Graph(spec, stored(spec.onnx, f"{spec.onnx}.data"), stored(spec.samples))
        for spec in contents.components.values()
    ]
    path = contents.path / METADATA_FILE
    return Export(contents.metadata, Stored(path, digests.of(path)), graphs)


def graph_step(graph: Graph, needs: Sequence[Step[Any]]) -> Step[Graph]:
    return derived("graph", graph.spec.name, lambda _: graph, needs)


def assert_settings_agree(export: Export, config: Config) -> None:
    """What export baked in cannot be changed now, and a setting must not be ignored in silence."""
    metadata, specs = export.metadata, {graph.spec.name: graph.spec for graph in export.graphs}
    pairs: list[tuple[str, Any, Any]] = [("batch_size", config.batch_size, metadata["batch_size"])]
    pairs.append(("components", config.components or None, list(specs)))
    for recipe, section in config.recipe_sections().items():
        baked_in = [key for key in section.BAKED_IN if key in section.model_fields_set and key in metadata]
        pairs += [(f"{recipe}.{key}", getattr(section, key), metadata[key]) for key in baked_in]
    for name, precision in config.precision.items():
        baked = (
            metadata["precision"] if name == "default" else getattr(specs.get(name), "precision", "no such component")
        )
        pairs.append(("precision" if name == "default" else f"precision.{name}", precision, baked))
    try:
        ranges = axis_ranges(metadata, [tensor for spec in specs.values() for tensor in spec.inputs])
    except ValueError as error:
        raise InputError(f"onnx/ cannot be built: {error}") from error
    for name, axis in config.axes.items():
        for point, size in axis.model_dump().items():
            fixed = metadata.get(name, "no such axis")
            pairs.append((f"axes.{name}.{point}", size, getattr(ranges[name], point) if name in ranges else fixed))
    for key, asked, baked in pairs:
        if asked is not None and asked != baked:
            raise InputError(f"{key} is set to {asked}, but onnx/ was exported with {baked}.\n{_EXPORT_AGAIN}")


def as_exported(config: Config, export: Export) -> Config:
    """The config under which the model, if it is at hand, runs as it did for the export."""
    precision = {"default": export.metadata["precision"]} | {
        each.spec.name: each.spec.precision for each in export.graphs
    }
    return config.model_copy(update={"batch_size": export.metadata["batch_size"], "precision": precision})


def same_model(export: Export, captured: Captured) -> Captured:
    """The model at hand, over the export's ranges. An export of another model, or of an older one, is refused."""
    specs, now = [graph.spec for graph in export.graphs], captured.specs
    stale = {
        "weights": export.metadata.get("model_digest") != captured.summary.weights_digest,
        "code or settings": export.metadata.get("definition_digest") != captured.definition_digest,
        "components": [each.name for each in specs] != [each.name for each in now],
        "inputs": [(each.inputs, each.call) for each in specs] != [(each.inputs, each.call) for each in now],
    }
    if what := next((what for what, differs in stale.items() if differs), None):
        raise InputError(
            f"onnx/ is stale: the model's {what} are not those that it was exported from.\n"
            "Add export to --steps. To build onnx/ as it is, give no model."
        )
    exported = axis_ranges(export.metadata, [tensor for graph in export.graphs for tensor in graph.spec.inputs])
    ranges = {name: exported.get(name, axis) for name, axis in captured.summary.ranges.items()}
    return dataclasses.replace(captured, summary=dataclasses.replace(captured.summary, ranges=ranges))
