"""`build`: a graph and the profile that the metadata gives become an engine."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.backends.protocol import Backend
from pipeline.backends.selection import backend_of, select_backend
from pipeline.contract.metadata import validate_export_metadata
from pipeline.contract.profiles import Profile, derive_profile
from pipeline.errors import InputError
from pipeline.stages.step import Graph, Step

__all__ = ["Backend", "backend_of", "build_step", "profile_of", "select_backend"]

#: TensorRT peaks at about three times the weights.
_MEMORY_PER_BYTE = 3


def profile_of(graph: Graph, metadata: Mapping[str, Any]) -> Profile:
    try:
        validate_export_metadata(metadata, source="build")
        return derive_profile(metadata, graph.spec.inputs)
    except ValueError as error:
        raise InputError(f"{graph.spec.name} cannot be built: {error}") from error


def build_step(graph: Graph, metadata: Mapping[str, Any], backend: Backend) -> Step:
    profile = profile_of(graph, metadata)
    backend.assert_supports(graph.spec, graph.files[graph.spec.onnx].path)
    # fp32 and tf32 have one graph.
    settings = {"profile": profile, "precision": graph.spec.precision, "file name": backend.file_name(graph.spec)}
    return Step(
        "build",
        graph.spec.name,
        {**graph.inputs, **settings, **backend.fingerprint()},
        functools.partial(_build, graph, profile, backend),
        reads=list(graph.files.values()),
        memory=_MEMORY_PER_BYTE * graph.size,
        gpu=backend.target.gpus[0] if backend.target.backend == "tensorrt" else None,
    )


def _build(graph: Graph, profile: Profile, backend: Backend, folder: Path) -> dict[str, Any]:
    backend.build(graph.spec, {name: file.path for name, file in graph.files.items()}, profile, folder)
    return {}
