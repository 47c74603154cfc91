"""YAML or JSON text to plain data, with the line of every key and within fixed limits."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

_PLAIN_TAGS = ("map", "seq", "str", "null", "bool", "int", "float", "timestamp", "merge", "value")

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Document:
    data: Any
    lines: dict[KeyPath, int]


class _Loader(yaml.SafeLoader):
    """Counts while it composes, so that a huge or deep text is refused before it is all read."""

    depth = 0
    count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.count += index is not None  # A key is no value.
        _assert_within_limits(self.depth, self.count)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_flow_collection_start(self, token: Any) -> None:
        _assert_within_limits(self.flow_level, 0)
        super().fetch_flow_collection_start(token)


# YAML 1.1 reads 1e-3 as text. YAML 1.2, JSON and people read it as a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), "0")


def parse(text: str) -> Document:
    """`ValueError` says what is wrong, and on which line."""
    try:
        json.loads(text)
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
    except (ValueError, RecursionError):
        pass
    try:
        loader = _Loader(text.replace("\u00a0", " "))
        root = loader.get_single_node()
        reader = _Reader(loader)
        return Document(None if root is None else reader.read(root, ()), reader.lines)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ValueError(f"line {mark.line + 1 if mark else 1} is not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML text: {str(error).splitlines()[0]}.") from error


class _Reader:
    def __init__(self, loader: _Loader) -> None:
        self.loader = loader
        self.lines: dict[KeyPath, int] = {}
        self.count = 0

    def read(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        # An alias is expanded here, so its copies count too.
        self.count += 1
        _assert_within_limits(depth, self.count)
        if node.tag.removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
            raise ValueError(f"line {node.start_mark.line + 1} has the tag {node.tag}; a config holds plain data only.")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        return self._scalar(node)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line, key = key_node.start_mark.line + 1, key_node.value
            if not isinstance(key, str):
                raise ValueError(f"line {line} has a key that is not a name.")
            key = _joined(key)
            if key == "<<":
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(base, yaml.MappingNode):
                        raise ValueError(f"line {line} merges something that is not a mapping.")
                    merged = self.read(base, path, depth + 1) | merged
            elif key in own:
                first = self.lines[(*path, key)]
                raise ValueError(f"line {line} has the duplicate key '{key}', first set on line {first}. Keep one.")
            else:
                self.lines[(*path, key)] = line
                own[key] = self.read(value_node, (*path, key), depth + 1)
        return merged | own

    def _scalar(self, node: yaml.Node) -> Any:
        kind, text = node.tag.rpartition(":")[2], node.value
        if kind == "int" and text.isdigit():
            return int(text)  # 010 is ten, not octal.
        if kind in ("null", "bool", "int", "float") and ":" not in text:
            try:
                return self.loader.construct_object(node)
            except (KeyError, IndexError, ValueError):
                return text
        return _joined(text)


def _joined(text: str) -> str:
    """JSON writes a character beyond 16 bits as two escapes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _assert_within_limits(depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels.")
    if count > MAX_VALUES:
        raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values, counting each use of an alias.")
