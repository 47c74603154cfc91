"""What a model's code reads while it loads and runs: source files, other files and environment variables.

A worker records it; a later run asks, without importing torch, whether any of it has changed.
"""

from __future__ import annotations

import hashlib
import importlib.machinery
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.contract.documents import digest_of
from pipeline.store.digests import Digests, stamp_of
from pipeline.store.tools import is_installed, is_standard

#: Packages whose versions are in every key, or that only this pipeline imports.
_TOOLS = frozenset(
    (
        "pipeline",
        "torch",
        "torchgen",
        "functorch",
        "numpy",
        "sympy",
        "mpmath",
        "onnx",
        "onnx_ir",
        "onnxscript",
        "google",
        "ml_dtypes",
    )
)
_ABSENT, _MOVED = "absent", "changed since it was read"
_stat = os.stat

#: By module name: the path of the user's file, and the digest of the very bytes that ran.
_sources: dict[str, tuple[str, str]] = {}
#: Paths that the user's code opened or looked for, and variables that it read. The value says if that was in a call.
_paths: dict[str, bool] = {}
_variables: dict[str, bool] = {}
#: What each of those paths was when it was first met; `None` if it was not there.
_first_stamps: dict[str, str | None] = {}
_written: set[str] = set()
_sought: set[str] = set()
_modules_before: set[str] = set()
_phase = types.SimpleNamespace(loaded=False)


@dataclass(frozen=True)
class Footprint:
    #: Digests for keys: of all the code that ran, and of what that code read in the model's calls.
    code: str
    read_in_calls: str
    #: By module name, the digest of each of the user's own files.
    user_sources: dict[str, str]
    #: What `change` looks at. Files that the code was given, others that it met or sought, variables, and libraries.
    inputs: dict[str, str]
    files: dict[str, str]
    variables: dict[str, str]
    stamps: dict[str, str]


class _Finder(importlib.machinery.PathFinder):
    """Notes where a module was looked for among the user's folders. A file that appears there would be found first."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> Any:
        spec = super().find_spec(fullname, path, target)
        if spec is None or not is_installed(str(spec.origin)):
            name = fullname.rpartition(".")[2]
            for folder in users_folders(sys.path if path is None else path):
                _sought.update((f"{folder}/{name}.py", f"{folder}/{name}/__init__.py"))
        return spec


def users_folders(path: Iterable[str]) -> list[str]:
    """The entries of an import path that may hold the user's own code."""
    return [folder for folder in map(os.path.abspath, path) if not is_installed(folder + os.sep)]


def start(*, users_code: bool) -> None:
    """Begin to record, for the rest of this process's life."""
    _modules_before.update(sys.modules)
    if users_code:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder)
    cached_code = importlib.machinery.SourceFileLoader.get_code

    def fresh_code(loader: Any, name: str) -> types.CodeType | None:
        """Python trusts a `.pyc` while size and mtime stand, and so can run code that is stale."""
        path = os.path.abspath(loader.path)  # noqa: PTH100 (a link is watched by its own name)
        if is_installed(path):
            return cached_code(loader, name)
        source = loader.get_data(path)
        while name in _sources and _sources[name][0] != path:
            name += "'"  # Files that are loaded by path may share a name.
        _sources[name] = path, hashlib.sha256(source).hexdigest()
        return loader.source_to_code(source, path)

    importlib.machinery.SourceFileLoader.get_code = fresh_code  # type: ignore[method-assign,assignment]
    sys.addaudithook(_on_event)
    read_variable = type(os.environ).__getitem__

    def watched_variable(environ: Any, name: Any) -> Any:
        if isinstance(name, str) and _asked_by_user(directly=True):
            _variables[name] = _phase.loaded
        return read_variable(environ, name)

    def watched_stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return _stat(path, **options)
        except FileNotFoundError:
            _note_path(path, directly=True)
            raise

    type(os.environ).__getitem__ = watched_variable  # type: ignore[method-assign]
    os.stat = watched_stat


def loaded() -> None:
    """What is read from now on is read by a call of the model, and may be baked into a graph."""
    _phase.loaded = True


def user_sources() -> dict[str, str]:
    return {name: digest for name, (_, digest) in _sources.items()}


def collect(digests: Digests, listed: frozenset[Path]) -> Footprint:
    """What has been read so far. The `listed` files are in the keys already."""
    variables, sources, known = dict(_variables), dict(_sources), {path for path, _ in _sources.values()}
    paths = {
        path: late
        for path, late in _paths.items()
        if Path(path) not in listed and path not in known and not path.endswith(".pyc")
    }
    others = {name: file for name, file in _files_of_modules() if name not in sources}
    files = {path: _state(path, digests) for path in paths}
    # These were there before the code ran and are not its own work, so a change is somebody else's.
    given = [path for path in paths if _first_stamps[path] and path not in _written and Path(path).is_file()]
    inputs = {path: files[path] if _stamp(path) == _first_stamps[path] else _MOVED for path in given}
    values = {name: digest_of(os.environ.get(name)) for name in variables}
    code = user_sources() | {name: digests.of(Path(file)).sha256 for name, file in others.items()}
    executed = sorted(files[path] for path in given if path.endswith(".py"))
    read_in_calls = [files[path] for path in paths if paths[path]] + [
        values[name] for name in variables if variables[name]
    ]
    return Footprint(
        code=digest_of([code, executed]),
        read_in_calls=digest_of(sorted(read_in_calls)),
        user_sources=user_sources(),
        inputs=dict(sources.values()) | inputs,
        files={path: _ABSENT for path in sorted(_sought) if not _stamp(path)}
        | {path: state for path, state in files.items() if path not in inputs},
        variables=values,
        stamps={file: stamp_of(Path(file).stat()) for file in others.values()},
    )


def change(footprint: Footprint, digests: Digests) -> str | None:
    """The first thing that has changed since `collect`, in words."""
    if changed := changed_file(footprint.inputs | footprint.files, digests):
        return changed
    for name, value in footprint.variables.items():
        if digest_of(os.environ.get(name)) != value:
            return f"the environment variable {name} changed"
    for file, stamp in footprint.stamps.items():
        if _stamp(file) != stamp:
            return f"{Path(file).name} changed"
    return None


def changed_file(states: Mapping[str, str], digests: Digests) -> str | None:
    return next((f"{Path(path).name} changed" for path in states if _state(path, digests) != states[path]), None)


def _files_of_modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        new = name not in _modules_before and name.partition(".")[0] not in _TOOLS
        if new and isinstance(file, str) and not is_standard(file) and Path(file).is_file():
            yield name, file


def _state(path: str, digests: Digests) -> str:
    try:
        if Path(path).is_dir():
            return digest_of(sorted(child.name for child in Path(path).iterdir()))
        return digests.of(Path(path)).sha256 if Path(path).is_file() else _ABSENT
    except OSError:
        return _ABSENT


def _stamp(path: str) -> str | None:
    try:
        return stamp_of(_stat(path))
    except (OSError, ValueError):
        return None


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _note_path(arguments[0], directly=False)
    elif event in ("open", "os.rename") and not isinstance(path := arguments[event == "os.rename"], int):
        _written.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
    elif event in ("os.listdir", "os.scandir"):
        _note_path(arguments[0] or ".", directly=True)


def _note_path(path: Any, *, directly: bool) -> None:
    if isinstance(path, str | bytes | os.PathLike) and _asked_by_user(directly=directly):
        absolute = os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (resolving would call stat again)
        if not (is_installed(absolute) or absolute.startswith(("/proc/", "/sys/", "/dev/"))):
            _paths[absolute] = _phase.loaded
            if absolute not in _first_stamps:
                _first_stamps[absolute] = _stamp(absolute)


def _asked_by_user(*, directly: bool) -> bool:
    """Whether the user's code is behind this call: `directly`, or also through a library such as NumPy."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_installed(file):
            return True
        importing = "importlib._bootstrap" in file
        if importing or (directly and file != __file__ and not is_standard(file)):
            return False
        frame = frame.f_back
    return False
