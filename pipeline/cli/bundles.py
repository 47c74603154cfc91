"""Commands that read a bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import click

from pipeline.cli import tables, terminal
from pipeline.cli.options import host_code_option, public_key_option, threads_option, variant_option
from pipeline.contract.bundle import Contents
from pipeline.contract.manifest import BuiltComponent
from pipeline.contract.memory import format_bytes
from pipeline.contract.metadata import Metadata
from pipeline.contract.program import NoProgram, Program
from pipeline.errors import InputError
from pipeline.registry import reference
from pipeline.registry.names import name_of
from pipeline.runtime.contents import open_bundle, open_contents, unchanged
from pipeline.signing.trust import trusted_keys


def outcome(contents: Contents) -> dict[str, object]:
    """What `--json` says of any bundle that has passed its checks."""
    manifest = contents.manifest
    return {
        "ok": True,
        "bundle": str(contents.path),
        "backend": manifest.target.backend if manifest else "onnxruntime",
        "verification": manifest.verification if manifest else "none",
        "error": None,
    }


@click.command()
@click.argument("bundle")
@click.option("--run", is_flag=True, help="Also run the engines and the whole model here, and compare with PyTorch.")
@click.option(
    "--cuda-graphs", is_flag=True, help="With --run: replay each engine, and the whole model, as a CUDA graph."
)
@public_key_option
@host_code_option
@terminal.reports
def check(
    bundle: str, run: bool, cuda_graphs: bool, public_key: Sequence[str] | None, allow_host_code: bool, as_json: bool
) -> None:
    """Check that a bundle, a folder or a pack, is whole: every digest, and the metadata against the manifest."""
    with unchanged(bundle):
        contents = open_bundle(bundle, public_key)
        manifest = contents.manifest
        assert manifest is not None
        keys = trusted_keys(public_key)
        lines = [f"{contents.path} is whole: {len(manifest.files)} files match the manifest ({manifest.target})."]
        if keys:
            lines.append("Its signature holds.")
        found = outcome(contents) | {"signature_checked": bool(keys)}
        if not run:
            lines += tables.verification_lines(manifest)
        else:
            from pipeline.backends.protocol import LoadOptions
            from pipeline.verify.target import prove

            options = LoadOptions(cuda_graphs=cuda_graphs, allow_host_code=allow_host_code)
            components, whole = prove(contents, options)
            lines += _replay_lines(components, whole)
            found |= {"verification": "engine", "components": components, "whole_model": whole}
            if isinstance(whole, NoProgram):
                found |= {"whole_model": None, "no_program": whole.to_json()}
    terminal.show(as_json, found, lambda: lines)


def _replay_lines(components: Mapping[str, Mapping[str, Any]], whole: Mapping[str, Any] | NoProgram) -> list[str]:
    compared = dict(components)
    if isinstance(whole, NoProgram):
        of_whole = f"The whole model was not run: {whole.reason.rstrip('.')}."
    else:
        compared["(whole model)"] = whole
        of_whole = "So did the whole model."
        if "stream" in whole:
            of_whole = f"So did the whole model, and a session over {whole['stream']['calls']} calls."
    rows = [("component", "samples", "relative error", "worst error")]
    for name, record in compared.items():
        errors = f"{record['relative_error']:.1e}", f"{record['worst_error']:.1e}"
        rows.append((name, str(len(record["samples"])), *errors))
    of_engines = "Each engine was executed on this machine, and matched the stored results."
    return [*tables.table(rows, "  "), of_engines, of_whole]


@click.command()
@click.argument("bundle")
@click.option("--iterations", type=click.IntRange(1), default=100, show_default=True, help="Timed runs.")
@click.option("--warmup", type=click.IntRange(0), default=10, show_default=True, help="Runs before those.")
@click.option("--cuda-graphs", is_flag=True, help="Replay each engine, and the whole model, as a CUDA graph.")
@threads_option
@public_key_option
@host_code_option
@terminal.reports
def bench(
    bundle: str,
    iterations: int,
    warmup: int,
    cuda_graphs: bool,
    threads: int | None,
    public_key: Sequence[str] | None,
    allow_host_code: bool,
    as_json: bool,
) -> None:
    """Measure the median and p99 latency of each component and of the whole model, at the usual sizes."""
    from pipeline.backends.protocol import LoadOptions
    from pipeline.runtime import latency
    from pipeline.stages.benchmark import latency_lines

    options = LoadOptions(cuda_graphs=cuda_graphs, allow_host_code=allow_host_code, threads=threads)
    with unchanged(bundle):
        contents = open_contents(bundle, public_key)
        latencies = latency.bench(contents, options, iterations, warmup)
    terminal.show(as_json, outcome(contents) | latencies, lambda: latency_lines(latencies))


@click.command()
@click.argument("bundle")
@variant_option
@public_key_option
@terminal.reports
def inspect(bundle: str, variant: str | None, public_key: Sequence[str] | None, as_json: bool) -> None:
    """Show a bundle's components, tensors, profiles and provenance. It may be oci://HOST/NAME:TAG."""
    if not reference.is_reference(bundle):
        if variant:
            raise InputError("--variant chooses within a release in a registry.", "Name the variant's own folder.")
        contents = open_bundle(bundle, public_key)
        terminal.show(as_json, _facts(contents), lambda: [f"Bundle: {contents.path}", *_description(contents)])
        return
    from pipeline.registry.remote import fetched

    with fetched(reference.parse(bundle), trusted_keys(public_key), variant) as remote:
        place = remote.release.reference
        names = [variant.name for variant in remote.release.variants]
        own = {"bundle": str(place), "release_digest": place.digest, "variant": remote.variant.name, "variants": names}
        lines = [f"Release: {place}", *(f"  {name}" for name in names), "", f"Bundle: {remote.variant.name}"]
        terminal.show(as_json, _facts(remote.contents) | own, lambda: lines + _description(remote.contents))


def _facts(contents: Contents) -> dict[str, object]:
    assert contents.manifest is not None
    metadata = contents.metadata.to_json()
    variant = name_of(contents.metadata, contents.manifest)
    return {
        "ok": True,
        "bundle": str(contents.path),
        "variant": variant,
        **contents.manifest.to_json(),
        "metadata": metadata,
    }


def _description(contents: Contents) -> list[str]:
    manifest = contents.manifest
    metadata = contents.metadata
    assert manifest is not None
    provenance: dict[str, object] = {
        "backend": manifest.target,
        "recipe": metadata.recipe,
        "model": " ".join(map(str, metadata.model_source.values())),
        "model digest": manifest.model_digest,
        "batch size": ",".join(map(str, metadata.batch_sizes)),
        "tools": ", ".join(f"{name} {version}" for name, version in metadata.tools.items()),
    }
    lines = tables.table([(key, str(value)) for key, value in provenance.items() if value], "  ")
    for name, built in manifest.components.items():
        size = format_bytes(manifest.size_of(name))
        error = f", relative error {built.comparison['relative_error']:.1e}" if built.comparison else ""
        rows = _tensor_rows(built, metadata)
        rows += [("layers", str(built.layers))] if built.layers else []
        lines += ["", f"{name}: {built.file}, {built.precision}, {size}{error}", *tables.table(rows, "  ")]
    program = contents.program
    if isinstance(program, Program) and "program" in metadata:
        lines += ["", "The whole model, for bundle.run:", *tables.table(_tensor_rows(program, metadata), "  ")]
    return [
        *lines,
        *tables.dimension_lines(manifest),
        *tables.quality_lines(manifest, metadata),
        "",
        *tables.verification_lines(manifest),
        *tables.program_lines(program, manifest),
        *tables.memory_lines(manifest),
    ]


def _tensor_rows(called: BuiltComponent | Program, metadata: Metadata) -> list[tuple[str, str]]:
    rows = [("in", str(tensor)) for tensor in called.inputs] + [("out", str(tensor)) for tensor in called.outputs]
    for name, axis in metadata.ranges_of(called.inputs).items():
        after = f" with {axis.after}" if axis.after else ""
        ratio = f", at most {axis.aspect_ratio} times the other edge" if axis.aspect_ratio else ""
        rows.append(("axis", f"{name}: min {axis.min}, opt {axis.opt}, max {axis.max}{after}{ratio}"))
    return rows
