"""The user's functions, as a config names them: `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.errors import EnginesmithError, InputError, nearest, summary
from pipeline.export.frames import blame
from pipeline.family.source import Source
from pipeline.family.subject import Axis


def resolve(key: str, reference: str) -> Callable[..., Any]:
    """`key` is the config's. `factory` and `sample` lie in its section `model`."""
    place, _, name = (part.strip() for part in reference.rpartition(":"))
    key = f"model.{key}" if key in ("factory", "sample") else key
    try:
        module = module_at(place)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{key} names {place}, which cannot be imported: {summary(error)}{blame(error)}",
            "Fix that, or install what it needs. Code that should not run on import belongs in a function.",
        ) from error
    try:
        function = operator.attrgetter(name)(module)
    except AttributeError as error:
        raise InputError(
            f"{key} names '{name}', which {place} does not define.{nearest(name, vars(module))}"
        ) from error
    if not callable(function):
        raise InputError(f"{key} names '{name}', which is a {type(function).__name__}. Name a function or class.")
    return function


def module_at(place: str) -> ModuleType:
    return _from_file(Path(place)) if place.lower().endswith(".py") else importlib.import_module(place)


def call_factory(reference: str, *args: object, **kwargs: object) -> Any:
    factory = resolve("factory", reference)
    try:
        return factory(*args, **kwargs)
    except (EnginesmithError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"model.factory fails: {summary(error)}{blame(error)}", "Check it, and model.args.") from error


def axes_of_sample(sample: Callable[..., object], source: Source) -> dict[str, Axis]:
    """The config's axes, held against what a user's sample function takes."""
    written = source.config.model_axes
    parameters = list(inspect.signature(sample).parameters.values())[1:]
    variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    named = {parameter.name: parameter for parameter in parameters if parameter.kind not in variadic}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name in written:
        if name not in named and not takes_any:
            raise InputError(f"the config has axes.{name}, but sample takes no '{name}'.{nearest(name, named)}")
    for name, parameter in named.items():
        if name not in written and parameter.default is parameter.empty:
            raise InputError(
                f"sample takes '{name}', but the config has no such axis.", f"Add `axes: {{{name}: 128}}`."
            )
    axes = {}
    for name, axis in written.items():
        if not (axis.opt or axis.max):
            raise InputError(f"axes.{name} has no size.", "Give its usual size as `opt`, or at least its `max`.")
        axes[name] = Axis(axis.opt or ((axis.min or 1) + (axis.max or 1) + 1) // 2)
    return axes


def _from_file(path: Path) -> ModuleType:
    """Import a file as Python would from its folder or its package, so that its own imports work."""
    path = path.resolve()
    top = path.parent
    parts = [path.stem]
    while (top / "__init__.py").exists() and top.name.isidentifier() and top != top.parent:
        top, parts = top.parent, [top.name, *parts]
    sys.path[:0] = [str(folder) for folder in dict.fromkeys((path.parent, top)) if str(folder) not in sys.path[:2]]
    name = ".".join(parts)
    if _origin(parts[0]) not in (None, path, top / parts[0] / "__init__.py") or "." in path.stem:
        name = (
            f"{path.stem.replace('.', '_')}_of_config"  # Another module has its name, as for a file called pipeline.py.
        )
    elif len(parts) > 1:
        return importlib.import_module(name)
    if _origin(name) == path:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(
        name, path, loader=importlib.machinery.SourceFileLoader(name, str(path))
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _origin(name: str) -> Path | None:
    if name not in sys.modules:
        return None
    return Path(getattr(sys.modules[name], "__file__", None) or name).resolve()
