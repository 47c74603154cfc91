"""`stamp`: `export_metadata.json`, written once every graph is in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.contract.documents import digest_of, dump_json
from pipeline.contract.files import FileRecord, Span
from pipeline.contract.metadata import (
    EXPORT_METADATA_SCHEMA_VERSION,
    METADATA_FILE,
    Metadata,
    WiringSpec,
    key_of_axis,
    schema_of,
)
from pipeline.contract.records import read_as
from pipeline.contract.validation import validate_export_metadata
from pipeline.stages import provenance
from pipeline.stages.capture import Captured
from pipeline.stages.export import EXPORT_TOOLS
from pipeline.stages.graph import Files, Graph, StoredProgram
from pipeline.stages.program import Exported, with_program
from pipeline.steps import Step, Values, derived
from pipeline.store import tools
from pipeline.store.output import Stored


@dataclass(frozen=True)
class Export:
    """The contents of `onnx/`."""

    metadata: Metadata
    metadata_file: Stored
    graphs: Sequence[Graph]
    #: The model's config, its tokenizer and the like, and the files of its state.
    model_files: Files = field(default_factory=dict)
    program: StoredProgram | None = None

    @property
    def has_samples(self) -> bool:
        return all(graph.samples for graph in self.graphs)

    @property
    def files(self) -> dict[str, Stored]:
        return {METADATA_FILE: self.metadata_file, **_files(self.graphs, self.program), **self.model_files}


def draft(captured: Captured, limits: Mapping[str, float], transforms: Sequence[str]) -> Metadata:
    """The keys known before any graph is. Profiles need no more, so one component can build while another exports."""
    summary = captured.summary
    ranges = captured.summary.ranges
    source = captured.model.source
    document: dict[str, object] = {
        "schema_version": EXPORT_METADATA_SCHEMA_VERSION,
        "recipe": source.recipe,
        "batch_size": summary.batch_size,
        "precision": summary.precision,
        **summary.described,
    }
    document |= {key_of_axis(source.recipe, name): axis.opt for name, axis in ranges.items()}
    document["axis_ranges"] = {name: [axis.min, axis.max] for name, axis in ranges.items()}
    steps = {name: axis.step for name, axis in ranges.items() if axis.step > 1}
    independent = [name for name, component in summary.components.items() if component.has_independent_rows]
    in_place = read_as(WiringSpec, summary.wiring).in_place
    if in_place and in_place.ties_rows:
        independent = []
    mixed = {"kept": dict.fromkeys(summary.wide, "fp32"), "pins": summary.pins}
    optional: dict[str, object] = {
        "axis_steps": steps,
        "axis_after": {name: axis.after for name, axis in ranges.items() if axis.after},
        "dynamic_batch": summary.has_dynamic_batch and {"independent_rows": independent},
        "verify": dict(limits),
        "model_source": dict(source.origin),
        "model_files": summary.files,
        "stream_state": summary.state and summary.state.to_json(),
        "transforms": list(transforms),
        "quantize": {spec.name: spec.quantization for spec in captured.specs if spec.quantization},
        "reference": any(spec.quantization for spec in captured.specs) and "simulation",
        "mixed_precision": any(mixed.values()) and mixed,
        "split_digest": any(spec.quantization for spec in captured.specs) and captured.split_digest,
    }
    document |= {key: value for key, value in optional.items() if value}
    document["model_digest"] = summary.weights_digest
    document["weights_source"] = provenance.weights_source(captured).to_json()
    document["model_identity"] = provenance.model_identity(captured)
    document["definition_digest"] = captured.definition_digest
    document["exporter_digest"] = exporter_digest()
    document["tools"] = tools.versions("enginesmith", *EXPORT_TOOLS)
    document["wiring"] = summary.wiring
    document["schema_version"] = schema_of(document)
    validate_export_metadata(document, source="stamp")
    return Metadata.from_json(document)


def exporter_digest() -> str:
    """While this stays the same, so does the graph of an unchanged model."""
    return digest_of([tools.own_code(), tools.versions(*EXPORT_TOOLS)])


def metadata_step(
    adopted: Export | None,
    metadata: Metadata,
    graphs: Sequence[Step[Graph]],
    program: Step[Exported],
    model_files: Files,
    scratch: Path,
    after: Sequence[Step[object]],
    mixed_precision: Step[Mapping[str, Any]] | None,
    quality: Step[Mapping[str, Any]] | None,
) -> Step[Export]:
    """The contents of `onnx/`: the adopted ones, or the draft completed with the graphs and what was measured."""

    def make(values: Values) -> Export:
        found = {"quality": values(quality)} if quality else {}
        if mixed_precision:
            record = values(mixed_precision)
            drafted = metadata.section(dict[str, object], "mixed_precision")
            found["mixed_precision"] = {
                **drafted,
                **record,
                "kept": {**metadata.mixed_precision.kept, **record["kept"]},
            }
        if adopted:
            return adopted
        components = [values(graph) for graph in graphs]
        return _stamp(metadata.updated(**found), components, values(program), model_files, scratch)

    return derived("metadata", None, make, [*graphs, program, *after, *filter(None, (mixed_precision, quality))])


def _stamp(metadata: Metadata, graphs: Sequence[Graph], program: Exported, model_files: Files, scratch: Path) -> Export:
    stored = program if isinstance(program, StoredProgram) else None
    files = {**_files(graphs, stored), **model_files}
    whole = with_program(metadata, program).updated(
        components={graph.spec.name: graph.spec.published().to_json() for graph in graphs},
        files={name: file.record.to_json() for name, file in sorted(files.items())},
    )
    whole = whole.updated(schema_version=schema_of(whole))
    return Export(whole, store_bytes(scratch / METADATA_FILE, dump_json(whole.to_json())), graphs, model_files, stored)


def store_bytes(path: Path, data: bytes) -> Stored:
    path.write_bytes(data)
    return Stored(path, FileRecord(len(data), Span.of(path).sha256()))


def _files(graphs: Sequence[Graph], program: StoredProgram | None) -> dict[str, Stored]:
    files = {name: file for graph in graphs for name, file in {**graph.files, **graph.samples}.items()}
    return files | program.files if program else files
