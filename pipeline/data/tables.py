"""The rows of a file of text, JSON, CSV or Parquet, one at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.config.schema import DataConfig
from pipeline.contract.documents import is_lfs_pointer, read_limited
from pipeline.data import delimited
from pipeline.data.cells import Row, is_blank
from pipeline.errors import InputError

MAX_BYTES = 1 << 30
_TEXT = ("", ".txt", ".text", ".md", ".raw")
_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv")
_PARQUET = (".parquet", ".pq")
SUFFIXES = frozenset((*_TEXT, *_JSON, *_DELIMITED, *_PARQUET))


def rows_of(path: Path, data: DataConfig) -> Iterator[Row]:
    """Each row that is not empty. `InputError` if the file is damaged, ambiguous or past the limit."""
    with reading(path):
        yield from (row for row in _all_rows(path, data) if not all(map(is_blank, row.values())))


def may_mention(path: Path, pattern: re.Pattern[str]) -> bool:
    """False only if no cell matches. Searching the lines is many times faster than reading the rows."""
    if path.suffix.lower() in _PARQUET:
        return True
    with reading(path):
        return any(map(pattern.search, _lines(path)))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raises `InputError` for a file that is too large or no real one, and for what reading it in the block raises."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB.",
                "Give a part: a few hundred rows are used.",
            )
        if is_lfs_pointer(read_limited(path, 64)):
            raise InputError(f"{path} is a Git LFS pointer.", "`git lfs pull` fetches the real file.")
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the file and its permissions.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.") from None


def _all_rows(path: Path, data: DataConfig) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in _DELIMITED:
        return delimited.rows_of(path, functools.partial(_lines, path), data)
    if suffix in _JSON:
        return _json(path)
    if suffix in _PARQUET:
        return parquet_rows(path)
    return ({"text": line.strip()} for line in _lines(path))


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding=json.detect_encoding(read_limited(path, 4))) as file:
        # Files that were joined keep their byte order marks.
        yield from (line.lstrip("\ufeff") for line in file)


def _json(path: Path) -> Iterator[Row]:
    places: dict[str, int] = {}
    for item in _json_items(path):
        if isinstance(item, dict):
            # Like a table's columns, the keys have one order: that in which they first appear.
            keys = sorted(item, key=lambda key: places.setdefault(key, len(places)))
            yield {key: item[key] for key in keys}
        elif isinstance(item, str):
            yield {"text": item}
        else:
            yield {"value": item}


def _json_items(path: Path) -> Iterator[object]:
    """The values of a file with one on each line, or the items of one list."""
    numbered = ((number, line) for number, line in enumerate(_lines(path), 1) if line.strip())
    leading = list(itertools.islice(numbered, 2))
    if not leading:
        return
    if len(leading) == 2 and _is_json(leading[0][1]):
        for number, line in itertools.chain(leading, numbered):
            yield _json_value(path, line.rstrip(), number)
        return
    value = _json_value(path, "".join(_lines(path)), 1)
    if isinstance(value, dict) and path.suffix.lower() == ".json":
        raise InputError(
            f"{path} holds one object, and not a list of records.",
            'Write an object for each row, in a list or on a line each. pandas does with to_json(orient="records").',
        )
    yield from value if isinstance(value, list) else [value]


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _json_value(path: Path, text: str, first_line: int) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}: line {line} is cut short or is not JSON.",
            "The file must hold one list, or a whole value on each line, as `jq -c .` writes.",
        ) from None


def parquet_rows(path: Path, columns: list[str] | None = None) -> Iterator[Row]:
    """With all columns, or with these. A dot in a name may lead into a struct."""
    import pyarrow.parquet

    try:
        # Workers are forked, and threads would not survive that.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            for rows in file.iter_batches(256, columns=columns, use_threads=False):
                yield from rows.to_pylist()
    except (pyarrow.ArrowException, ValueError, OSError):
        raise InputError(f"{path} is damaged, or is not Parquet.", "Copy or write it again.") from None
