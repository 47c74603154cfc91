"""The terms in which `diff` and a recipe's `compare_meaning` speak of two releases."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.contract.bundle import Contents
from pipeline.contract.files import Span
from pipeline.contract.metadata import Metadata
from pipeline.errors import listing

_MOST_LETTERS = 160
_MOST_LABELS = 6


class Finding(NamedTuple):
    """One difference between two releases."""

    kind: str
    #: What changed, in its callers' terms.
    detail: str
    #: Whether a caller of the old release would break with the new one.
    breaking: bool


@dataclass(frozen=True)
class CarriedFiles:
    """The data files that a bundle carries for its model, read where they lie."""

    metadata: Metadata
    spans: Mapping[str, Span]

    @classmethod
    def of(cls, contents: Contents) -> CarriedFiles:
        names = contents.metadata.model_files
        return cls(contents.metadata, {name: contents.spans[name] for name in names})

    def __contains__(self, name: str) -> bool:
        return name in self.spans

    def read(self, name: str) -> bytes:
        span = self.spans[name]
        return span.head(span.size)

    def json(self, name: str) -> Any:
        """A file's JSON, or an empty dict if the bundle does not carry it."""
        return json.loads(self.read(name)) if name in self else {}

    def under(self, prefix: str) -> CarriedFiles:
        """The files whose names start with a prefix, without it."""
        spans = {name.removeprefix(prefix): span for name, span in self.spans.items() if name.startswith(prefix)}
        return CarriedFiles(self.metadata, spans)


def differ(kind: str, what: str, old: object, new: object, breaking: bool = False) -> Iterator[Finding]:
    """A finding that gives both values, if they differ."""
    if old != new:
        yield Finding(kind, f"{what}: {shown(old)} -> {shown(new)}", breaking)


def compare_settings(
    kind: str, owner: str, old: Mapping[str, object], new: Mapping[str, object], defaults: Mapping[str, object]
) -> Iterator[Finding]:
    """Compare settings that callers depend on.

    A library spells out its defaults when it saves a file again, and drops the settings that it has retired. So a
    setting that only one release states is a break only where it departs from a default that is known.

    Args:
        kind: That of the findings.
        owner: Whose settings they are, such as "the tokenizer".
        old, new: The settings that each release states.
        defaults: What applies where a setting is not stated.
    """
    for key in sorted(old.keys() | new.keys()):
        before = old.get(key, defaults.get(key))
        after = new.get(key, defaults.get(key))
        if _same(before, after):
            continue
        if key in defaults or (key in old and key in new):
            yield from differ(kind, f"{owner}'s {key}", before, after, True)
        else:
            unstated = "not stated"
            yield from differ(kind, f"{owner}'s {key}", old.get(key, unstated), new.get(key, unstated))


def compare_labels(old: Sequence[str], new: Sequence[str]) -> Iterator[Finding]:
    """Compare the names of a model's classes, in the order of their numbers."""
    shared = min(len(old), len(new))
    changed = [index for index in range(shared) if old[index] != new[index]]
    removed = [label for label in old if label not in new]
    added = [label for label in new if label not in old]
    if changed:
        named = (f"class {index} {quoted(old[index])} -> {quoted(new[index])}" for index in changed)
        verb = "trade places" if sorted(old) == sorted(new) else "changed"
        yield Finding("labels", f"labels {verb}: {listing(named, _MOST_LABELS)}", True)
    if len(new) < len(old):
        yield Finding("labels", f"labels were removed: {listing(map(quoted, removed), _MOST_LABELS)}", True)
    if len(new) > len(old):
        yield Finding("labels", f"labels were added: {listing(map(quoted, added), _MOST_LABELS)}", True)


def _same(old: object, new: object) -> bool:
    """Equal, but for the digits that a number loses in fp32."""
    if isinstance(old, int | float) and isinstance(new, int | float):
        return math.isclose(old, new, rel_tol=1e-6)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return old == new


def shown(value: object) -> str:
    """A value on one line. A digest and a long text are cut short."""
    if value is None:
        return "none"
    text = value if isinstance(value, str) and value.isprintable() and value else quoted(value)
    if re.fullmatch("[0-9a-f]{64}", text):
        return text[:12]
    return text if len(text) <= _MOST_LETTERS else f"{text[:_MOST_LETTERS]}..."


def quoted(value: object) -> str:
    """A label, a token or any other JSON value, with nothing in it that a terminal would act on."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
