"""The strict reading of a stored bundle or `onnx/` folder, behind `build`, `check` and `load_bundle`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.contract import deployment
from pipeline.contract.components import ComponentSpec
from pipeline.contract.documents import parse_json
from pipeline.contract.files import SIGNATURE_FILES, FileRecord, Hasher, Span, damage, folder_spans, is_os_junk
from pipeline.contract.manifest import MANIFEST_FILE, BuiltComponent, BuiltProgram, Manifest, own_digest
from pipeline.contract.metadata import METADATA_FILE, Metadata
from pipeline.contract.program import NoProgram, Program, program_of
from pipeline.contract.validation import load_export_metadata, validate_export_metadata
from pipeline.errors import BundleError

_REMEDY = "Copy the bundle again from where it was built, or run the same `enginesmith build` again."


@dataclass(frozen=True)
class Contents:
    """A bundle that has passed its checks. An `onnx/` folder has no manifest."""

    path: Path
    spans: Mapping[str, Span]
    metadata: Metadata
    components: Mapping[str, ComponentSpec]
    manifest: Manifest | None
    #: The SHA-256 that each file had when it was checked, the manifest too. Signatures are not among them.
    digests: Mapping[str, str]

    def in_folder(self, folder: Path) -> Contents:
        """The same bundle, once its files lie in this folder."""
        return dataclasses.replace(self, path=folder, spans=folder_spans(folder))

    @property
    def program(self) -> Program | NoProgram:
        """What `Bundle.run` runs, or why it cannot."""
        return runnable_program(self.metadata, self.components, self.manifest)


def runnable_program(
    metadata: Metadata, components: Mapping[str, ComponentSpec], manifest: Manifest | None
) -> Program | NoProgram:
    """The metadata's program, unless the bundle with this manifest lacks its engines."""
    program = program_of(metadata, components)
    if manifest is None or isinstance(program, NoProgram):
        return program
    if isinstance(manifest.program, NoProgram):
        return manifest.program
    if not set(program.data_files) <= manifest.files.keys():
        return NoProgram(
            "an earlier release built it, and left out the program that its onnx/ folder has",
            "Build that folder again with this release.",
        )
    return program


def is_export(spans: Mapping[str, Span]) -> bool:
    """Whether these are the files of an `onnx/` folder rather than those of a bundle."""
    return MANIFEST_FILE not in spans and any(name.lower().endswith(".onnx") for name in spans)


def check_export(folder: Path, hasher: Hasher = Span.sha256) -> Contents:
    """Check an `onnx/` folder's metadata, and every file that the metadata lists."""
    spans = folder_spans(folder)
    metadata, metadata_digest = _read_metadata(folder, spans)
    with _blaming(folder, METADATA_FILE):
        for component in metadata.components.values():
            metadata.profile_of(component.inputs)
            needed = {component.onnx, component.samples or component.onnx, *metadata.model_files}
            if unlisted := needed - set(metadata.files):
                raise ValueError(f"it holds no digest for {', '.join(sorted(unlisted))}")
        program = program_of(metadata, metadata.components)
        if isinstance(program, Program):
            for name in (*program.data_files, *(graph.onnx for graph in program.graphs.values())):
                if name not in metadata.files:
                    raise ValueError(f"it holds no digest for {name}")
    _refuse(folder, damage(metadata.files, spans, hasher), "Copy the folder again, or export the model again.")
    digests = _digests(metadata.files) | {METADATA_FILE: metadata_digest}
    return Contents(folder, spans, metadata, metadata.components, None, digests)


def check_folder(folder: Path, hasher: Hasher = Span.sha256) -> Contents:
    """Check a bundle that is a folder, also through the public validators that a deployment calls on it."""
    contents = check_spans(folder, folder_spans(folder), hasher)
    assert contents.manifest is not None
    faults = [
        f"{path.name} is a link to a file outside the bundle"
        if path.name in contents.spans
        else f"{path.name} is not listed in the manifest"
        for path in sorted(folder.iterdir())
        if not is_os_junk(path.name) and (path.is_symlink() or not path.is_file())
    ]
    _refuse(folder, faults)
    with _blaming(folder, METADATA_FILE):
        deployment.assert_engine_bundle_present(folder, contents.manifest.files, source="check")
        deployment.resolve_batch_size(folder, contents.metadata.batch_size, source="check")
        validate_export_metadata(load_export_metadata(folder) or {}, source="check")
        if contents.metadata.is_gr00t:
            deployment.assert_engine_matches_policy(None, folder, source="check")
    return contents


def check_spans(
    path: Path, spans: Mapping[str, Span], hasher: Hasher = Span.sha256, left_out: Collection[str] = ()
) -> Contents:
    """Check every file against the manifest, but those that were `left_out`, and the manifest against the metadata."""
    if MANIFEST_FILE not in spans:
        raise BundleError(f"{path} is not a whole bundle: {MANIFEST_FILE} is missing.", _REMEDY)
    with _blaming(path, MANIFEST_FILE):
        listing = spans[MANIFEST_FILE].head()
        document = parse_json(listing)
        manifest = Manifest.from_json(document)
    known = {*manifest.files, MANIFEST_FILE, *SIGNATURE_FILES}
    strays = [name for name in spans if name not in known and not is_os_junk(name)]
    records = {name: record for name, record in manifest.files.items() if name not in left_out}
    _refuse(path, damage(records, spans, hasher) + [f"{name} is not listed in the manifest" for name in strays])
    metadata, metadata_digest = _read_metadata(path, spans)
    with _blaming(path, METADATA_FILE):
        faults = list(_disagreements(manifest, metadata))
    if not faults and document.get("digest") != own_digest(document):
        faults.append(f"{MANIFEST_FILE} is altered: it does not match its own digest")
    _refuse(path, faults)
    foreign = {
        name: ComponentSpec(name, built.file, built.file, built.precision, built.inputs, built.outputs)
        for name, built in manifest.components.items()
    }
    # Of the two that were parsed, it is the digest of the very bytes that were.
    parsed = {MANIFEST_FILE: hashlib.sha256(listing).hexdigest(), METADATA_FILE: metadata_digest}
    return Contents(path, spans, metadata, metadata.components or foreign, manifest, _digests(manifest.files) | parsed)


def _digests(records: Mapping[str, FileRecord]) -> dict[str, str]:
    return {name: record.sha256 for name, record in records.items()}


def _read_metadata(path: Path, spans: Mapping[str, Span]) -> tuple[Metadata, str]:
    """The metadata, and the digest of its file."""
    if METADATA_FILE not in spans:
        raise BundleError(f"{path} has no {METADATA_FILE}.", "Export the model again with `enginesmith build`.")
    with _blaming(path, METADATA_FILE):
        data = spans[METADATA_FILE].head()
        document = parse_json(data)
    try:
        validate_export_metadata(document, source=str(path))
        with _blaming(path, METADATA_FILE):
            metadata = Metadata.from_json(document)
        if metadata.is_gr00t:
            deployment.assert_horizon_matches(metadata, None, source=METADATA_FILE, place=str(path))
    except ValueError as error:
        raise BundleError(str(error)) from error
    return metadata, hashlib.sha256(data).hexdigest()


def _disagreements(manifest: Manifest, metadata: Metadata) -> Iterator[str]:
    if not manifest.components:
        yield f"{MANIFEST_FILE} lists no component"
    yield from _differ("the model's digest", manifest.model_digest, metadata.model_digest)
    yield from _differ("the reference", manifest.reference, metadata.reference)
    for file in metadata.model_files:
        if file not in metadata.files:
            raise ValueError(f"its list of files lacks the key {file!r}")
        yield from _differ(f"the record of {file}", manifest.files.get(file), metadata.files[file])
    if metadata.components:
        yield from _differ("the components", sorted(manifest.components), sorted(metadata.components))
    for name, built in manifest.components.items():
        yield from _faults_of_engine(name, built, metadata.components.get(name), manifest, metadata)
    program = program_of(metadata, metadata.components)
    if isinstance(manifest.program, BuiltProgram):
        if isinstance(program, NoProgram):
            raise ValueError(f"it has no program, but {MANIFEST_FILE} lists one")
        yield from _differ("the program's graphs", sorted(manifest.program.graphs), sorted(program.graphs))
        for name, built in manifest.program.graphs.items():
            yield from _faults_of_engine(name, built, program.graphs.get(name), manifest, metadata)
        for file in program.data_files:
            yield from _differ(f"the record of {file}", manifest.files.get(file), metadata.files.get(file, "none"))


def _faults_of_engine(
    name: str, built: BuiltComponent, spec: ComponentSpec | None, manifest: Manifest, metadata: Metadata
) -> Iterator[str]:
    yield from _differ(f"the profile of {name}", built.profile, metadata.profile_of(built.inputs))
    needed = [built.file]
    if spec:
        for side in ("inputs", "outputs"):
            tensors = (list(map(str, getattr(component, side))) for component in (built, spec))
            yield from _differ(f"the {side} of {name}", *tensors)
        yield from _differ(f"the precision of {name}", built.precision, spec.precision)
        needed += [spec.samples] if spec.samples else []
    yield from (f"{name} needs {file}, which is not listed" for file in needed if file not in manifest.files)


def _differ(what: str, in_manifest: object, in_metadata: object) -> Iterator[str]:
    if in_manifest != in_metadata:
        yield f"{what}: {MANIFEST_FILE} has {in_manifest}, but {METADATA_FILE} gives {in_metadata}"


@contextlib.contextmanager
def _blaming(path: Path, file: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise BundleError(f"{file} in {path} cannot be used: {str(error).rstrip('.')}.", _REMEDY) from error


def _refuse(path: Path, faults: list[str], remedy: str = _REMEDY) -> None:
    if faults:
        raise BundleError("\n".join([f"{path} is damaged:", *(f"  {fault}" for fault in faults)]), remedy)
