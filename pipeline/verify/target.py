"""`check --run`: a bundle proves itself on the machine where it is to run, from its stored samples alone."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.backends import arrays
from pipeline.backends.protocol import Backend, LoadOptions
from pipeline.backends.selection import backend_of
from pipeline.contract.bundle import Contents
from pipeline.contract.chain import CHAIN, Chain, chain_of
from pipeline.contract.manifest import BuiltProgram
from pipeline.contract.metadata import Metadata
from pipeline.contract.program import NoProgram, Program
from pipeline.contract.state import STREAM_FILE
from pipeline.errors import InputError, VerificationError, listing
from pipeline.runtime.bundle import load_contents
from pipeline.runtime.component import LoadedComponent, load_chain
from pipeline.runtime.program import read_tensors
from pipeline.runtime.values import RefusedValues
from pipeline.store.samples import Sample, read_samples
from pipeline.store.streams import read_stream
from pipeline.verify.chain import Link, compare_chain
from pipeline.verify.program import verify_program
from pipeline.verify.raised import after_components, verify_stored
from pipeline.verify.replay import Run, gate_of, verify_component, with_true_rows
from pipeline.verify.stream import verify_stream


def prove(contents: Contents, options: LoadOptions) -> tuple[dict[str, dict[str, Any]], dict[str, Any] | NoProgram]:
    """All that a bundle can show of itself on this machine: `replay_bundle`, and then `replay_program`."""
    return replay_bundle(contents, options), replay_program(contents, options)


def replay_bundle(contents: Contents, options: LoadOptions) -> dict[str, dict[str, Any]]:
    """Compare each component with PyTorch, with one engine in memory at a time, and then a chain with its engines.

    Args:
        contents: A bundle.
        options: With `cuda_graphs`, what is compared is a replay.

    Returns:
        The record of each comparison. A chain's name joins its components' with `+`.

    Raises:
        InputError: CUDA graphs were asked of a bundle that does not run on a GPU.
        VerificationError: A result differs, there are no samples, or a CUDA graph cannot be captured.
    """
    assert contents.manifest is not None
    if bare := [name for name, spec in contents.components.items() if not spec.samples]:
        raise VerificationError(
            f"{contents.path} holds no samples to replay for {listing(bare)}: another tool exported the graphs.",
            "Export the model with enginesmith, or leave out --run.",
        )
    target = contents.manifest.target
    if options.cuda_graphs and not target.gpus:
        raise InputError(
            f"{contents.path} runs with {target.backend}, which has no CUDA graphs.", "Leave out --cuda-graphs."
        )
    backend = backend_of(target)
    *passing_ways, lasting = _ways_to_run(backend, options)
    comparisons = {}
    for name in contents.manifest.components:
        for way in passing_ways:
            _replay_component(contents, name, way)
        comparisons[name] = _replay_component(contents, name, lasting)
    chain = chain_of(contents.metadata, contents.components)
    if chain and target.gpus:
        comparisons |= _replay_chain(contents, chain, backend, lasting)
    return comparisons


def replay_program(contents: Contents, options: LoadOptions) -> dict[str, Any] | NoProgram:
    """Compare `Bundle.run` with the untouched model, with every engine in memory.

    Args:
        contents: A bundle.
        options: With `cuda_graphs`, what is compared is a replay of the whole program.

    Returns:
        The record of the comparison, or why the bundle has no program. With state, a session's is under `stream`.

    Raises:
        VerificationError: A result differs, there are no samples, or a CUDA graph cannot be captured.
    """
    manifest = contents.manifest
    program = contents.program
    assert manifest is not None
    if isinstance(program, NoProgram):
        return program
    if program.samples is None:
        raise VerificationError(f"{contents.path} holds no samples of the whole model.", "Export the model again.")
    # A model that is one component has that component's samples, and its limits.
    built = manifest.program if isinstance(manifest.program, BuiltProgram) else next(iter(manifest.components.values()))
    limits = _chosen_limits(built.comparison, contents.metadata)
    samples = read_samples(contents.spans[program.samples])
    ranges = contents.metadata.ranges_of(program.inputs)
    for way in _ways_to_run(backend_of(manifest.target), options):
        with load_contents(contents, way) as bundle:
            run = _as_replay(bundle.run) if way.cuda_graphs else bundle.run
            comparison = verify_program(program, contents.components.values(), run, samples, ranges, limits)
            if program.state:
                stream = read_stream(contents.spans[STREAM_FILE])
                chosen = _chosen_limits(manifest.stream, contents.metadata)
                specs = contents.components.values()
                comparison["stream"] = verify_stream(program, specs, bundle.session(), stream, chosen)
        if program.raised_samples:
            comparison |= _replay_raised(contents, program, way)
    return comparison


def _replay_raised(contents: Contents, program: Program, options: LoadOptions) -> dict[str, object]:
    """The graphs after the components are loaded by themselves, since no component gives these values."""
    assert contents.manifest is not None
    backend = backend_of(contents.manifest.target)
    options = dataclasses.replace(options, cuda_graphs=False, must_capture=False)
    samples = read_samples(contents.spans[str(program.raised_samples)])
    built = contents.manifest.program
    assert isinstance(built, BuiltProgram)
    chosen = _chosen_limits((built.comparison or {}).get("raised"), contents.metadata)
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, spec in after_components(program).graphs.items():
            engine = backend.load(spec, backend.file_name(spec), contents.spans, options)
            stack.callback(engine.close)
            runs[name] = with_true_rows(spec, engine.run)
        return verify_stored(program, runs, contents.metadata, read_tensors(program, contents.spans), samples, chosen)


def _ways_to_run(backend: Backend, options: LoadOptions) -> list[LoadOptions]:
    """One for each kind of kernels. Those that last come last, and only they are held by a CUDA graph."""
    *passing_kinds, lasting_kind = backend.kernel_kinds
    passing = [dataclasses.replace(options, kernels=kind, cuda_graphs=False) for kind in passing_kinds]
    return [*passing, dataclasses.replace(options, kernels=lasting_kind, must_capture=options.cuda_graphs)]


def _replay_component(contents: Contents, name: str, options: LoadOptions) -> dict[str, Any]:
    assert contents.manifest is not None
    spec = contents.components[name]
    with load_contents(contents, options, only=name) as bundle:
        if spec.quantization and contents.manifest.target.backend == "onnxruntime":
            from pipeline.verify.kernels import verify_kernels

            # This processor may have other kernels than the one that built the bundle.
            verify_kernels(spec, contents.spans)
        return verify_component(
            spec,
            _as_replay(bundle[name].run) if options.cuda_graphs else bundle[name].run,
            _samples_of(contents, name),
            contents.metadata.ranges_of(spec.inputs),
            _chosen_limits(contents.manifest.components[name].comparison, contents.metadata),
        )


def _replay_chain(
    contents: Contents, chain: Chain, backend: Backend, options: LoadOptions
) -> dict[str, dict[str, Any]]:
    """The chain's comparison under its name; nothing if the backend calls its engines one by one."""
    assert contents.manifest is not None
    built = contents.manifest.components
    with contextlib.ExitStack() as stack:
        components = {}
        for name in chain.names:
            spec = contents.components[name]
            engine = backend.load(spec, built[name].file, contents.spans, dataclasses.replace(options, chained=True))
            stack.callback(engine.close)
            components[name] = LoadedComponent(spec, contents.metadata, engine)
        joined = load_chain(chain, components, contents.metadata, backend, options).get(CHAIN)
        if joined is None:
            return {}
        links = [
            Link(contents.components[name], components[name].run, _samples_of(contents, name)) for name in chain.names
        ]
        last = links[-1]
        gate = gate_of(last.spec, last.samples, _chosen_limits(built[last.spec.name].comparison, contents.metadata))
        run = _as_replay(joined.run) if options.cuda_graphs else joined.run
        return {chain.spec.name: compare_chain(chain.spec, run, links, gate)}


def _samples_of(contents: Contents, name: str) -> list[Sample]:
    return read_samples(contents.spans[str(contents.components[name].samples)])


def _as_replay(run: Run) -> Run:
    """A CUDA graph is captured once the shapes repeat. That is done on other values, so that a stale result shows."""

    def replayed(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        others = {name: _other_values(value) for name, value in inputs.items()}
        for _ in range(3):
            try:
                run(others)
            except RefusedValues:
                # The model's own assertions do not hold for those. A program then starts its capture again.
                run(inputs)
        return run(inputs)

    return replayed


def _other_values(value: arrays.Array) -> arrays.Array:
    """Integers only change places, so that an index stays within its table."""
    if arrays.is_float(arrays.dtype_name(value)):
        return np.asarray(value / 2, value.dtype)
    return np.roll(value, 1)


def _chosen_limits(comparison: Mapping[str, Any] | None, metadata: Metadata) -> Mapping[str, float]:
    """The build's limits. One that the config set is the same for all outputs; the rest follow from the samples."""
    if not comparison:
        return metadata.verify
    first, *others = comparison["limits"].values()
    return {key: limit for key, limit in first.items() if all(other[key] == limit for other in others)}
