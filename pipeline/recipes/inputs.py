"""The files behind `model.inputs`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.errors import InputError
from pipeline.store.cache import ROOT_NAME
from pipeline.store.output import Output

MAX_FILES = 20_000
_UNREAD = frozenset({"__pycache__", ".git", ROOT_NAME})
#: What a build writes into its output folder, which may lie among the inputs.
_OUTPUTS = frozenset({".enginesmith", "onnx", "engines", "displaced", "pipeline.log", "report.json", "report.html"})


def input_files(listed: Iterable[str]) -> list[Path]:
    """Each listed file, and all below each listed folder."""
    paths = list(map(Path, listed))
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(
            f"model.inputs lists {missing[0]}, which does not exist.\nPaths count from the config's folder."
        )
    files = list(itertools.islice((file for path in paths for file in _below(path, ())), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(
            f"model.inputs holds more than the limit of {MAX_FILES:,} files.\nList only what the model reads."
        )
    return files


def _below(path: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in parents:
        skipped = _UNREAD | _OUTPUTS if Output(path).private.is_dir() else _UNREAD
        for child in sorted(path.iterdir()):
            if child.name not in skipped:
                yield from _below(child, (*parents, path.resolve()))
