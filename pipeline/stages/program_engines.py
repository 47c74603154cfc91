"""The parts of `build` and `verify` that serve the program: its graphs become engines, and it is run as a whole."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.backends.protocol import Backend
from pipeline.backends.selection import fingerprint_of
from pipeline.contract.manifest import EngineFacts
from pipeline.contract.metadata import Metadata
from pipeline.contract.profiles import Profile
from pipeline.contract.program import NoProgram
from pipeline.errors import InputError, StageError, without_folders
from pipeline.stages.build import build_engine, demands_of_build, profile_of
from pipeline.stages.graph import Built, Graph, StoredProgram, digests_of, samples_in, spans_of
from pipeline.stages.program import Exported, with_program
from pipeline.stages.verify import Candidate, Comparison, in_turn
from pipeline.steps import Demands, Done, Job, Step, Values, data_of, files_of
from pipeline.store.cache import Entry

#: By name, the engine of each of the program's graphs; or why there are none. `None` where there is no program.
Engines = Mapping[str, Built] | NoProgram | None
_LONGEST_REASON = 400


@dataclass(frozen=True)
class _Written:
    #: By graph.
    files: dict[str, list[str]] = field(default_factory=dict)
    facts: dict[str, EngineFacts] = field(default_factory=dict)
    refusal: NoProgram | None = None


def build_step(
    program: Step[Exported], metadata: Metadata, backend: Backend, section: Mapping[str, object]
) -> Step[Engines]:
    """The graphs are small, so one process builds them all. One that is refused leaves no program, or fails."""

    def result(entry: Entry) -> Engines:
        written = data_of(entry, _Written)
        files = files_of(entry)
        return written.refusal or {
            graph: Built({name: files[name] for name in names}, written.facts[graph])
            for graph, names in written.files.items()
        }

    def prepare(values: Values) -> Job[Engines] | Done[Engines]:
        stored = values(program)
        if not isinstance(stored, StoredProgram):
            return Done(None, "there is no program")
        if not stored.graphs:
            return Done({}, "nothing lies between the components")
        with_axes = with_program(metadata, stored)
        profiles = [profile_of(graph, with_axes) for graph in stored.graphs]
        inputs = {
            "graph": {graph.spec.name: graph.digest for graph in stored.graphs},
            "profile": profiles,
            "steps around the model": stored.program.is_required,
            **section,
            **fingerprint_of(backend),
        }
        return Job(
            functools.partial(_build, stored, profiles, backend),
            result,
            inputs,
            reads=[file for graph in stored.graphs for file in graph.files.values()],
            demands=demands_of_build(max(stored.graphs, key=lambda graph: graph.size), backend),
        )

    return Step("build program", None, prepare, [program], part_of="build", title="build the program")


def verify_step(
    program: Step[Exported],
    program_engines: Step[Engines],
    components: Mapping[Step[Graph], Step[Built]],
    backend: Backend,
    metadata: Metadata,
    limits: Mapping[str, float],
    level: str,
    after: Sequence[Step[object]],
) -> Step[Comparison | None]:
    """Replay the program's samples, as `check --run` does. It waits for `after`, where a fault is told best."""

    def candidate(graph: Graph, built: Built) -> Candidate:
        return Candidate(graph, built.files if level == "engine" else None, backend)

    def prepare(values: Values) -> Job[Comparison | None] | Done[Comparison | None]:
        stored = values(program)
        engines = values(program_engines)
        if level == "none" or not isinstance(stored, StoredProgram) or not isinstance(engines, Mapping):
            return Done(None, "there is no program to compare")
        candidates = [candidate(values(graph), values(built)) for graph, built in components.items()]
        candidates += [candidate(graph, engines[graph.spec.name]) for graph in stored.graphs]
        with_axes = with_program(metadata, stored)
        inputs = {
            "program": stored.program.to_json(),
            "components": [candidate.inputs for candidate in candidates],
            "samples": digests_of(stored.data),
            "profile": with_axes.axes,
            "limits": limits,
        }
        return Job(
            functools.partial(_verify, stored, candidates, with_axes, limits),
            lambda entry: data_of(entry, Comparison),
            inputs,
            reads=[*stored.data.values(), *(file for candidate in candidates for file in candidate.files.values())],
            demands=Demands(sum(candidate.graph.size for candidate in candidates), candidates[0].gpu),
        )

    needs = [program, program_engines, *components, *components.values(), *after]
    return Step("verify program", None, prepare, needs, part_of="verify", title="verify the program")


def _build(stored: StoredProgram, profiles: Sequence[Profile], backend: Backend, folder: Path) -> _Written:
    written = _Written()
    for graph, profile in zip(stored.graphs, profiles, strict=True):
        own_folder = folder / "building"
        own_folder.mkdir()
        try:
            backend.assert_supports(graph.spec, graph.files[graph.spec.onnx].path)
            written.facts[graph.spec.name] = build_engine(graph, profile, backend, own_folder)
        except (InputError, StageError) as error:
            if stored.program.is_required:
                raise
            cause = textwrap.shorten(without_folders(error.cause), _LONGEST_REASON).rstrip(".")
            return _Written(refusal=NoProgram(f"the code between the components has no engine: {cause}"))
        finally:
            paths = [path.rename(folder / path.name) for path in sorted(own_folder.iterdir())]
            own_folder.rmdir()
        written.files[graph.spec.name] = [path.name for path in paths]
    return written


def _verify(
    stored: StoredProgram, candidates: Sequence[Candidate], metadata: Metadata, limits: Mapping[str, float], _: Path
) -> Comparison:
    from pipeline.runtime.program import read_tensors
    from pipeline.verify.picture import picture_of
    from pipeline.verify.program import runner_of, verify_program
    from pipeline.verify.raised import verify_stored

    program = stored.program
    specs = [candidate.graph.spec for candidate in candidates]
    tensors = read_tensors(program, spans_of(stored.data))
    runs = in_turn(candidates, metadata)
    runner = runner_of(program, specs, runs, metadata, tensors)
    samples = samples_in(stored.data, program.samples)
    record = verify_program(program, specs, runner.run, samples, metadata.ranges_of(program.inputs), limits)
    if program.raised_samples:
        record |= verify_stored(
            program, runs, metadata, tensors, samples_in(stored.data, program.raised_samples), limits
        )
    picture = picture_of(program, runner.run, samples)
    return Comparison(candidates[0].level, {**record, "picture": picture} if picture else record)
