"""`bundle`: the engines, the metadata's very bytes, the samples, and a manifest of them all."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.backends.protocol import Backend
from pipeline.contract.bundle import check_folder
from pipeline.contract.documents import dump_json
from pipeline.contract.manifest import MANIFEST_FILE, BuiltComponent, Manifest
from pipeline.contract.metadata import METADATA_FILE
from pipeline.errors import BundleError, InputError
from pipeline.stages.build import profile_of
from pipeline.stages.stamp import Export, store_bytes
from pipeline.stages.step import Facts, Files, Graph
from pipeline.store.digests import Digests
from pipeline.store.output import Stored


def assemble(
    export: Export,
    backend: Backend,
    engines: Mapping[str, Files],
    comparisons: Mapping[str | None, Facts],
    level: str,
    scratch: Path,
) -> tuple[Manifest, dict[str, Stored]]:
    """The manifest, and every file of the bundle. `comparisons` has the whole model's under `None`."""
    files = {METADATA_FILE: export.metadata_file}
    components = {}
    for graph in export.graphs:
        spec = graph.spec
        files |= {**engines[spec.name], **graph.samples}
        components[spec.name] = BuiltComponent(
            file=backend.file_name(spec),
            precision=spec.precision,
            inputs=spec.inputs,
            outputs=spec.outputs,
            profile=profile_of(graph, export.metadata),
            graph_digest=graph.digest,
            comparison=None if level == "none" else comparisons[spec.name],
        )
    records = {name: file.record for name, file in files.items()}
    manifest = Manifest(
        backend.target, level, export.metadata.get("model_digest"), components, comparisons.get(None), records
    )
    return manifest, files | {MANIFEST_FILE: store_bytes(scratch / MANIFEST_FILE, dump_json(manifest.to_json()))}


def published_manifest(folder: Path, digests: Digests) -> Manifest:
    """For a run that leaves out `build`, and so works on the engines that are already published."""
    if not folder.is_dir():
        raise InputError(f"--steps leaves out build, but there is no {folder}.\nAdd build to --steps.")
    try:
        manifest = check_folder(folder, digests.of_span).manifest
    except BundleError as error:
        raise BundleError(f"{error}\nThat needs build among the --steps.") from error
    assert manifest is not None
    return manifest


def published_engine(folder: Path, manifest: Manifest, graph: Graph, metadata: Mapping[str, Any]) -> Files:
    """A published engine's files, if it was built from this very graph."""
    built = manifest.components.get(graph.spec.name)
    wanted = graph.digest, graph.spec.precision, profile_of(graph, metadata)
    if built is None or (built.graph_digest, built.precision, built.profile) != wanted:
        raise InputError(
            f"the engine of {graph.spec.name} is stale: it was built from another graph.\nAdd build to --steps."
        )
    names = {built.file, *graph.files} & manifest.files.keys()
    return {name: Stored(folder / name, manifest.files[name]) for name in sorted(names)}
