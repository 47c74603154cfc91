"""The part of `export` that traces the code between the components, and proves the program that comes of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import log
from pipeline.contract.metadata import Metadata, schema_of
from pipeline.contract.program import HAS_KV_CACHE, NoProgram, Program
from pipeline.errors import EnginesmithError, StageError, summary
from pipeline.stages.capture import Captured, warm_up
from pipeline.stages.graph import Graph, StoredProgram, digests_of, stored_program
from pipeline.steps import Done, Job, Step, Values, data_of, files_of
from pipeline.store.cache import Entry

if TYPE_CHECKING:
    from pipeline.family.subject import Subject

#: `None` for a model that is one component, whose program needs no record.
Exported = StoredProgram | NoProgram | None

_SAMPLES_FILE = "program.whole.samples.safetensors"
_RAISED_FILE = "program.raised.samples.safetensors"


@dataclass(frozen=True)
class _Found:
    #: As the metadata holds it.
    program: dict[str, object] | None = None
    refusal: NoProgram | None = None


def program_step(captured: Captured, graphs: Sequence[Step[Graph]], metadata: Metadata) -> Step[Exported]:
    """Code that cannot be traced is no failure, unless the config asks for steps. The value then says why not."""
    model = captured.model
    found = captured.summary

    def result(entry: Entry) -> Exported:
        data = data_of(entry, _Found)
        if data.program is None:
            return data.refusal
        return stored_program(Program.from_json(data.program), files_of(entry))

    def prepare(values: Values) -> Job[Exported] | Done[Exported]:
        if found.no_program or metadata.has_kv_cache:
            return Done(found.no_program or HAS_KV_CACHE, "it has no program")
        if found.is_undivided and not found.is_end_to_end:
            return Done(None, "the model is one component")
        components = [values(graph) for graph in graphs]
        # A quantized or transformed graph changes what the stored samples expect.
        rewritten = components if metadata.is_transformed else []
        inputs = {
            **model.inputs,
            "weights": found.weights_digest,
            "tensors": [graph.spec.to_json() for graph in components],
            "axis ranges": [found.ranges, found.sampled_axes, found.batch_size],
            "samples": digests_of(captured.samples),
            "rewritten graphs": [
                [graph.digest, digests_of(graph.samples), bool(graph.reference)] for graph in rewritten
            ],
            "limits": metadata.verify,
            "max_results": model.source.config.max_results,
        }
        return Job(
            functools.partial(_export, captured, components, metadata),
            result,
            inputs,
            reads=model.reads,
            demands=captured.demands(warm_up),
            stale=model.stale,
            in_dry_run=model.source.has_code and not model.assumed_unchanged,
        )

    return Step("program", None, prepare, graphs, part_of="export", title="trace the program")


def _export(captured: Captured, components: Sequence[Graph], metadata: Metadata, folder: Path) -> _Found:
    from pipeline.export.program.refusal import BETWEEN, as_failure, no_program

    try:
        return _traced_and_proven(captured, components, metadata, folder)
    except (MemoryError, OSError):
        raise  # These say nothing of the model, and must not be cached.
    except Exception as error:  # Any code may lie between the components, and the engines serve without it.
        log.detail.log(logging.DEBUG, "the model has no program", exc_info=error)
        for path in folder.iterdir():
            path.unlink()
        fault: EnginesmithError = StageError(f"{BETWEEN} cannot be traced: {summary(error)}")
        if isinstance(error, EnginesmithError):
            fault = error
        if captured.model.source.config.has_steps:
            raise as_failure(fault) from error
        return _Found(refusal=no_program(fault))


def _traced_and_proven(captured: Captured, components: Sequence[Graph], metadata: Metadata, folder: Path) -> _Found:
    from pipeline.export.program.assembly import trace_program
    from pipeline.export.program.whole_call import whole_call
    from pipeline.verify.program_proof import ProgramProof
    from pipeline.verify.program_runs import ProgramRuns
    from pipeline.verify.program_samples import prove_on_raised, write_proven_samples

    found = captured.summary
    subject = captured.model.load()
    specs = {graph.spec.name: graph.spec for graph in components}
    whole = whole_call(subject, found, captured.model.source.config.seed)
    traced = trace_program(whole, specs, found.ranges, folder, captured.model.source.config.max_results)
    runs = ProgramRuns(whole, traced, specs.values(), metadata.updated(program=traced.program.to_json()), folder)
    proof = ProgramProof(runs)
    proof.prove()
    rewritten = functools.partial(as_rewritten, subject, components, metadata.transforms)
    samples = write_proven_samples(
        proof,
        folder / _SAMPLES_FILE,
        is_private=found.has_private_sample and whole.subject.sample is subject.sample,
        rewritten=rewritten if metadata.is_transformed else None,
    )
    has_raised = prove_on_raised(proof, samples, folder / _RAISED_FILE)
    is_required = captured.model.source.config.has_steps
    labels = tuple(subject.labels) if is_required else ()
    program = dataclasses.replace(
        traced.program,
        samples=_SAMPLES_FILE,
        raised_samples=_RAISED_FILE if has_raised else None,
        is_required=is_required,
        labels=labels,
    )
    return _Found(program.to_json())


@contextlib.contextmanager
def as_rewritten(subject: Subject, graphs: Sequence[Graph], transforms: Sequence[str]) -> Iterator[None]:
    """Have each component compute in PyTorch what its quantized or transformed graph should."""
    from pipeline.export.transforms import as_transformed, named

    with contextlib.ExitStack() as stack:
        for graph in graphs:
            module = subject.parts[graph.spec.name].module
            if graph.reference:
                stack.enter_context(graph.reference(module))
            stack.enter_context(as_transformed(named(transforms), module, graph.spec))
        yield


def with_program(metadata: Metadata, exported: Exported) -> Metadata:
    """The metadata with its key `program`, and so with the ranges of that one's axes."""
    if exported is None:
        return metadata
    program = exported.program if isinstance(exported, StoredProgram) else exported
    whole = metadata.updated(program=program.to_json())
    return whole.updated(schema_version=schema_of(whole))
