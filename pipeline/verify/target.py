"""`check --run`: a bundle proves itself on the machine where it is to run, from its stored samples alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.backends.protocol import LoadOptions
from pipeline.contract.bundle import Contents
from pipeline.contract.manifest import BuiltComponent
from pipeline.contract.profiles import axis_ranges
from pipeline.errors import VerificationError, listing
from pipeline.runtime.bundle import load_contents
from pipeline.store.samples import read_samples
from pipeline.verify.replay import Run, verify_component


def replay_bundle(contents: Contents, options: LoadOptions) -> dict[str, dict[str, Any]]:
    """Each component's comparison with PyTorch. One engine is in memory at a time."""
    assert contents.manifest is not None
    if bare := [name for name, spec in contents.components.items() if not spec.samples]:
        raise VerificationError(
            f"{contents.path} holds no samples to replay for {listing(bare)}: another tool exported the graphs.\n"
            "Export the model with enginesmith, or leave out --run."
        )
    comparisons = {}
    for name, built in contents.manifest.components.items():
        spec = contents.components[name]
        with load_contents(contents, options, only=name) as bundle:
            comparisons[name] = verify_component(
                spec,
                _thrice(bundle[name].run) if options.cuda_graphs else bundle[name].run,
                read_samples(contents.spans[str(spec.samples)]),
                axis_ranges(contents.metadata, spec.inputs),
                _chosen_limits(built, contents.metadata),
            )
    return comparisons


def _thrice(run: Run) -> Run:
    """A CUDA graph is captured once the shapes repeat, and replayed after that."""
    return lambda inputs: [run(inputs) for _ in range(3)][-1]


def _chosen_limits(built: BuiltComponent, metadata: Mapping[str, Any]) -> Mapping[str, float]:
    """The build's limits. One that the config set is the same for all outputs; the rest follow from the samples."""
    if not built.comparison:
        return metadata.get("verify", {})
    first, *others = built.comparison["limits"].values()
    return {key: limit for key, limit in first.items() if all(other[key] == limit for other in others)}
