"""`build`: a graph and the profile that the metadata gives become an engine."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.backends.protocol import Backend
from pipeline.backends.selection import backend_of, fingerprint_of, gpus_for, select_backend, settings_of
from pipeline.contract.components import ComponentSpec
from pipeline.contract.manifest import EngineFacts
from pipeline.contract.metadata import Metadata
from pipeline.contract.profiles import Profile
from pipeline.contract.validation import validate_export_metadata
from pipeline.errors import InputError, StageError
from pipeline.stages import foreign
from pipeline.stages.graph import Built, Graph
from pipeline.steps import Demands, Job, Step, data_of, derived, files_of

__all__ = [
    "Backend",
    "backend_of",
    "build_step",
    "gpus_for",
    "profile_of",
    "select_backend",
    "settings_of",
    "support_step",
]

#: TensorRT peaks at about three times the weights.
_MEMORY_PER_BYTE = 3


def profile_of(graph: Graph, metadata: Metadata) -> Profile:
    try:
        validate_export_metadata(metadata, source="build")
        return metadata.profile_of(graph.spec.inputs)
    except ValueError as error:
        raise InputError(f"{graph.spec.name} cannot be built: {error}") from error


def support_step(specs: Sequence[ComponentSpec], backend: Backend | None) -> Step[None]:
    """Refuse what the backend is known to lack, before any export."""

    def check(_: object) -> None:
        for spec in specs:
            if backend:
                backend.assert_supports(spec)

    return derived("support", None, check)


def build_step(graph: Step[Graph], metadata: Metadata, backend: Backend, section: Mapping[str, object]) -> Step[Built]:
    """`section` is what `settings_of` gives for the backend."""
    return Step("build", graph.component, lambda values: _job(values(graph), metadata, backend, section), [graph])


def _job(graph: Graph, metadata: Metadata, backend: Backend, section: Mapping[str, object]) -> Job[Built]:
    profile = profile_of(graph, metadata)
    backend.assert_supports(graph.spec, graph.files[graph.spec.onnx].path)
    # fp32 and tf32 have one graph.
    settings = {"profile": profile, "precision": graph.spec.precision, "file name": backend.file_name(graph.spec)}
    return Job(
        functools.partial(build_engine, graph, profile, backend),
        lambda entry: Built(files_of(entry), data_of(entry, EngineFacts)),
        {**graph.inputs, **settings, **section, **fingerprint_of(backend)},
        reads=list(graph.files.values()),
        demands=demands_of_build(graph, backend),
    )


def demands_of_build(graph: Graph, backend: Backend) -> Demands:
    return Demands(_MEMORY_PER_BYTE * graph.size, backend.target.gpus[0] if backend.builds_on_gpu else None)


def _files_to_build(graph: Graph, folder: Path) -> contextlib.AbstractContextManager[Mapping[str, Path]]:
    if graph.spec.call is None:
        return foreign.fit_to_publish(graph, folder)
    return contextlib.nullcontext({name: file.path for name, file in graph.files.items()})


def build_engine(graph: Graph, profile: Profile, backend: Backend, folder: Path) -> EngineFacts:
    try:
        with _files_to_build(graph, folder) as files:
            facts = backend.build(graph.spec, files, profile, folder)
    except StageError as error:
        line_of = {node.rpartition("/")[2]: line for line, nodes in graph.lines.items() for node in nodes}
        if line := next(filter(None, map(line_of.get, re.findall(r"/([A-Za-z0-9]+_\d+)", error.cause))), None):
            raise StageError(f"{error.cause}{line}", error.remedy) from error
        raise
    # Another package's backend may return anything.
    return facts if isinstance(facts, EngineFacts) else EngineFacts()
