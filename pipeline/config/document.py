"""YAML or JSON text to plain data, within fixed limits. ruamel.yaml's tree of nodes knows the line of every key."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag
from ruamel.yaml.tokens import ScalarToken

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

KeyPath = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("map", "seq", "str", "null", "bool", "int", "float", "timestamp", "merge", "value")
#: What a word without quotes means: as in YAML 1.1, with yes and off, but 1e-3 is a number, and y, n and 1:30 are text.
_IMPLICIT = {
    "null": r"~|null|Null|NULL|",
    "bool": r"yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"0\d+|[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*)",
    "float": r"([-+]?[0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+][0-9]+)?|[-+]?([0-9]+(\.\d*)?|\.\d+)[eE][-+]?\d+"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}


@dataclass(frozen=True)
class Document:
    data: object
    root: Node | None = None

    def lines(self, path: KeyPath) -> list[int]:
        """The line of each key on a path, as far as the text has them."""
        for key, value in _entries(self.root) if path else ():
            if _join_surrogates(key.value) == path[0]:
                return [_line(key), *Document(None, value).lines(path[1:])]
        return []


class _Resolver(VersionedResolver):
    processing_version = (1, 1)

    def resolve(self, kind: type[Node], value: str, implicit: tuple[bool, bool]) -> Tag:
        if kind is ScalarNode and implicit[0]:
            return Tag(suffix=_TAG + next((tag for tag, form in _IMPLICIT.items() if re.fullmatch(form, value)), "str"))
        return super().resolve(kind, value, (False, False))


class _Composer(Composer):
    """Counts as it goes, so that a huge or deep text is refused before it is all read."""

    count = 0

    def compose_node(self, parent: Node | None, index: object) -> Node:
        self.count += index is not None  # A key is no value.
        _assert_within_limits(self.depth + 1, self.count)
        return super().compose_node(parent, index)


class _Scanner(Scanner):
    def scan_plain(self) -> ScalarToken:
        """ruamel.yaml 0.19 takes the colon in `{seq_len:[1, 8, 64]}` and `{min:}` for a part of the word."""
        token = super().scan_plain()
        if self.flow_level and self.reader.peek(-1) == ":" and self.reader.peek() in ",[]{}":
            token.value = token.value[:-1].rstrip()
            self.reader.pointer -= 1
        return token

    def scan_line_break(self) -> str:
        """It also counts columns on past the line breaks of Unicode."""
        if found := super().scan_line_break():
            self.reader.column = 0
        return found


class _Yaml(YAML):
    """Takes no notice of a `%YAML` line."""

    version = None  # type: ignore[override]


def parse(text: str) -> Document:
    """`ValueError` says what is wrong, and on which line."""
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
    yaml = _Yaml(typ="safe", pure=True)
    yaml.Resolver, yaml.Scanner, yaml.Composer = _Resolver, _Scanner, _Composer
    try:
        root = yaml.compose(text.replace("\u00a0", " "))
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ValueError(f"line {mark.line + 1 if mark else 1} is not valid YAML: {error.problem}.{hint}") from error
    except YAMLError as error:
        raise ValueError(f"it is not YAML text: {str(error).splitlines()[0]}.") from error
    return Document(root and _data(root, 0, itertools.count(1)), root)


def _data(node: Node, depth: int, count: Iterator[int]) -> object:
    """An alias is expanded here, so its copies count too."""
    _assert_within_limits(depth, next(count))
    kind = str(node.tag).removeprefix(_TAG)
    if kind not in _PLAIN_TAGS:
        raise ValueError(f"line {_line(node)} has the tag {node.tag}; a config holds plain data only.")
    if isinstance(node, SequenceNode):
        return [_data(item, depth + 1, count) for item in node.value]
    if isinstance(node, ScalarNode):
        return _scalar(kind, node.value)
    own: dict[str, object] = {}
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise ValueError(f"line {_line(key)} has a key that is not a name.")
        if (name := _join_surrogates(key.value)) in own:
            first = next(_line(each) for each, _ in node.value if _join_surrogates(each.value) == name)
            raise ValueError(f"line {_line(key)} has the duplicate key '{name}', first set on line {first}. Keep one.")
        if name != "<<":
            own[name] = _data(value, depth + 1, count)
    bases = [cast(dict[str, object], _data(base, depth + 1, count)) for base in _bases(node)]
    return dict(ChainMap(own, *bases))


def _bases(mapping: Node) -> Iterator[MappingNode]:
    """The mappings that `<<` merges into this one. The first outranks the rest."""
    for key, value in mapping.value:
        for base in (value.value if isinstance(value, SequenceNode) else [value]) if key.value == "<<" else ():
            if not isinstance(base, MappingNode):
                raise ValueError(f"line {_line(key)} merges something that is not a mapping.")
            yield base


def _entries(node: Node | None) -> Iterator[tuple[Node, Node]]:
    if isinstance(node, MappingNode):
        yield from itertools.chain(node.value, *map(_entries, _bases(node)))


def _assert_within_limits(depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels.")
    if count > MAX_VALUES:
        raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values, counting each use of an alias.")


def _scalar(kind: str, text: str) -> object:
    word = text.lower().replace("_", "")
    with contextlib.suppress(ValueError):
        if kind == "int":  # 010 is ten. With a sign or an underscore it is octal, as in YAML 1.1.
            return int(text) if text.isdigit() else int(word, 8 if re.fullmatch(r"[-+]?0\d+", word) else 0)
        if kind == "float":
            return float(word.replace(".inf", "inf").replace(".nan", "nan"))
        if kind == "bool" and re.fullmatch(_IMPLICIT[kind], text.lower()):
            return word in ("yes", "true", "on")
    return None if kind == "null" else _join_surrogates(text)


def _join_surrogates(text: str) -> str:
    """JSON writes a character beyond 16 bits as two escapes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _line(node: Node) -> int:
    return node.start_mark.line + 1
