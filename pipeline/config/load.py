"""A config from a file or a mapping, with flags laid over it."""

from __future__ import annotations

import contextlib
import os
import re
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pipeline.config import document
from pipeline.config.document import Document, KeyPath
from pipeline.config.schema import Config, DataConfig
from pipeline.config.sections import section_class, section_names
from pipeline.contract.documents import decode, read_limited
from pipeline.errors import InputError, nearest

_CODE_KEYS = (("model", "factory"), ("model", "sample"), ("quality", "metric"))
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, object] | None,
    overrides: Mapping[str, object] | None = None,
    cwd: Path | None = None,
) -> tuple[Config, Path]:
    """The config, with every path absolute, and the folder that its modules are imported from.

    `overrides` maps dotted keys to values. Paths in a file count from its folder; the others from the working one.
    """
    root = cwd = cwd or Path.cwd()
    name = "the config"
    parsed = Document(source or {})
    if isinstance(source, str | os.PathLike):
        path = _absolute(cwd, os.fspath(source))
        root = path.parent
        name = os.fspath(source)
        parsed = _read(path)
    data = _plain(parsed.data)
    _resolve_paths(data, root)
    overridden = []
    for dotted, value in (overrides or {}).items():
        overridden.append(tuple(dotted.split(".")))
        if dotted == "data" and isinstance(_plain(value), str):
            overridden[-1] = ("data", "path")  # Another file is read as the config says.
        _assign(data, overridden[-1], _plain(value))
        # A flag outranks the file, so it narrows a matrix to its own value.
        if isinstance(data.get("matrix"), dict) and data["matrix"].get(dotted) and not isinstance(value, Mapping):
            data["matrix"][dotted] = [value]
    _resolve_paths(data, cwd)
    try:
        return Config.model_validate(data), root
    except ValidationError as error:
        faults = (_explain(fault, name, parsed, overridden) for fault in error.errors()[:10])
        raise InputError("\n".join(faults)) from error


def parse_settings(settings: Iterable[str]) -> dict[str, object]:
    """Overrides from `KEY=VALUE` texts, each value being YAML."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"--set {setting} is not KEY=VALUE. For example: --set axes.seq_len.max=512")
        try:
            overrides[key.strip()] = document.parse(text).data
        except ValueError as error:
            raise InputError(f"--set {setting} has a value that cannot be read: {error}") from error
    return overrides


def load_data_config(path: str, settings: Iterable[str]) -> DataConfig:
    """The section `data` of a command that has no config, from `--data PATH` and each `--set data.KEY=VALUE`."""
    overrides = parse_settings(settings)
    for key in overrides:
        if not key.startswith("data."):
            raise InputError(f"--set {key} is no key of data.", "Here --set only says how --data is read.")
    config, _ = load_config(None, {"data": path, **overrides})
    assert config.data is not None
    return config.data


def _resolve_function(text: str, root: Path) -> str:
    place, _, function = text.rpartition(":")
    return f"{_absolute(root, place)}:{function}" if place.lower().endswith(".py") else text


def _resolve_data(text: str, root: Path) -> str:
    """The value of `data` with its path absolute: a file, a folder, `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    path, (place, _, function) = _absolute(root, text.strip()), (part.strip() for part in text.rpartition(":"))
    if place.lower().endswith(".py"):
        return f"{_absolute(root, place)}:{function}"
    is_module = all(name.isidentifier() for name in (*place.split("."), function)) and not os.path.lexists(path)
    return f"{place}:{function}" if is_module else str(path)


def _read(path: Path) -> Document:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a config file. To build a model's folder, pass it with --model.")
    try:
        parsed = document.parse(decode(read_limited(path, document.MAX_BYTES), document.MAX_BYTES))
    except FileNotFoundError as error:
        raise InputError(
            f"the config file {path} does not exist. Check the path, or write a config with `enginesmith init`."
        ) from error
    except OSError as error:
        raise InputError(f"the config file {path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(parsed.data, dict):
        found = "is empty" if parsed.data is None else "does not hold keys and values"
        raise InputError(f"{path} {found}. `enginesmith init` writes an example.")
    return parsed


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _assign(data: dict[str, Any], keys: tuple[str, ...], value: object) -> None:
    for depth, key in enumerate(keys[:-1]):
        if not isinstance(data.get(key), dict):
            # Spell out a short form, such as `precision: fp16`, before a key is added to it.
            short = {("precision",): "default", ("quantize",): "default", ("model",): "path", ("axes", key): "opt"}.get(
                keys[: depth + 1]
            )
            old = data.get(key)
            if short == "opt" and isinstance(old, list):
                data[key] = dict(zip(("min", "opt", "max"), old, strict=False))
            else:
                data[key] = {short: old} if short and old is not None else {}
        data = data[key]
    data[keys[-1]] = value


def _resolve_paths(data: dict[str, Any], root: Path) -> None:
    if isinstance(data.get("model"), str):
        data["model"] = {"path": data["model"]}
    file_keys = [("model", "weights")]
    hub_keys = [("model", "path")]
    for name in _plugin_keys():
        if name in data:
            file_keys += [(name, key) for key in section_class(name).PATHS]
            hub_keys += [(name, key) for key in section_class(name).PATHS_OR_HUB_IDS]
    for section, key in (*file_keys, *hub_keys, *_CODE_KEYS):
        text = data[section].get(key) if isinstance(data.get(section), dict) else None
        if not (isinstance(text, str) and text.strip()):
            continue
        text = text.strip()
        if (section, key) in _CODE_KEYS:
            text = _resolve_function(text, root)
        elif (section, key) in file_keys or not _is_hub_id(root, text):
            text = str(_absolute(root, text))
        data[section][key] = text
    for key in ("preprocess", "postprocess"):
        if isinstance(data.get(key), str):
            data[key] = _resolve_function(data[key].strip(), root)
    if isinstance(data.get("data"), str):
        data["data"] = {"path": data["data"]}
    text = data["data"].get("path") if isinstance(data.get("data"), dict) else None
    if isinstance(text, str) and text.strip():
        data["data"]["path"] = _resolve_data(text, root)
    listed = data["model"].get("inputs") if isinstance(data.get("model"), dict) else None
    listed = listed.split(",") if isinstance(listed, str) else listed
    if isinstance(listed, list):
        data["model"]["inputs"] = [
            str(_absolute(root, str(path).strip())) for path in listed if str(path or "").strip()
        ]


def _is_hub_id(root: Path, text: str) -> bool:
    """Whether it is a hub id, perhaps with a subfolder, and means nothing on disk. A stray folder `demo` does not."""
    owner, *rest = text.split("/")
    if len(rest) > 1:
        is_file = text.lower().endswith(".onnx")
        return not is_file and all(map(_HUB_ID.fullmatch, (owner, *rest))) and not _absolute(root, owner).exists()
    path = _absolute(root, text)
    return bool(_HUB_ID.fullmatch(text)) and not (path / "config.json" if text == "demo" else path).exists()


def _absolute(root: Path, text: str) -> Path:
    """A relative path may have been written on Windows, so a backslash in it divides folders."""
    path = os.path.expanduser(text)  # noqa: PTH111 (never raises)
    return Path(path) if Path(path).is_absolute() else root / path.replace("\\", "/")


def _explain(fault: Mapping[str, Any], name: str, parsed: Document, overridden: list[tuple[str, ...]]) -> str:
    path = fault["loc"]
    found = parsed.lines(fault["loc"])
    if path[:1] == ("batch_size",) or (path in (("precision", "default"), ("quantize", "default")) and len(found) < 2):
        path = path[:1]
    from_flag = any(path[: len(keys)] == keys[: len(path)] for keys in overridden)
    place = "the command line" if from_flag else f"{name}, line {found[-1]}" if found else name
    dotted = ".".join(map(str, path))
    if fault["type"] == "extra_forbidden":
        known = _keys_at(path[:-1])
        hint = nearest(str(path[-1]), known) or _elsewhere(str(path[-1]))
        return f"{place}: unknown key '{dotted}'.{hint} The keys here are {', '.join(known)}."
    if fault["type"] == "missing":
        return f"{place}: {dotted} is missing."
    rule = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if fault["type"] in ("model_type", "dict_type"):
        rule = "should hold keys and values"
    return f"{place}: {dotted} is {str(fault['input'])[:120]!r}, but {rule}."


def _plugin_keys() -> list[str]:
    """No package replaces a key of the core."""
    return [name for name in section_names() if name not in Config.model_fields]


def _keys_at(path: KeyPath) -> list[str]:
    if not path:
        return [*Config.model_fields, *_plugin_keys()]
    section: type[BaseModel] = Config
    if path[0] in _plugin_keys():
        section = section_class(str(path[0]))
        path = path[1:]
    for key in map(str, path):
        if key in section.model_fields:
            section = _section_in(section.model_fields[key].annotation) or section
    return list(section.model_fields)


def _section_in(annotation: object) -> type[BaseModel] | None:
    for candidate in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(candidate) is None and isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _elsewhere(key: str) -> str:
    """Where a key belongs that is spelt right but indented wrong."""
    if key in _keys_at(()):
        return " It belongs at the top level."
    for name, field in Config.model_fields.items():
        if (section := _section_in(field.annotation)) and key in section.model_fields:
            return f" It belongs under '{name}'."
    for name in _plugin_keys():
        with contextlib.suppress(InputError):  # A broken package gives no hint.
            if key in section_class(name).model_fields:
                return f" It belongs under '{name}'."
    return ""
