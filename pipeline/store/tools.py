"""The versions of the tools that a step depends on, found without importing them."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
import re
import sys
import sysconfig
from pathlib import Path


@functools.cache
def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions(*distributions: str) -> dict[str, str]:
    return {name: found for name in distributions if (found := version(name))}


def numbers(version: str) -> tuple[int, ...]:
    """Major, minor and patch. Packages of one release differ in what follows."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


@functools.cache
def own_code() -> str:
    """A digest of enginesmith's source, which changes more often than its version number."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


@functools.cache
def installed_packages() -> list[str]:
    """The name and version of every installed package, from folder names alone."""
    folders = [Path(folder) for folder in sys.path if is_installed(folder + os.sep)]
    return sorted(path.name for folder in folders for path in folder.glob("*.*-info"))


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to enginesmith, rather than to the user."""
    in_packages = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(in_packages) or is_standard(file) or file.startswith(str(Path(__file__).parent.parent) + os.sep)


@functools.cache
def is_standard(file: str) -> bool:
    """Whether a file is part of the standard library, or is no file at all."""
    in_library = file.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" not in file
    return in_library or file.startswith("<")
