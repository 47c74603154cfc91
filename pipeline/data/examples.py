"""Drawing examples from the data, in a random order that the seed decides."""

from __future__ import annotations

import hashlib
import heapq
import inspect
import itertools
import random
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from pipeline.config.schema import DataConfig
from pipeline.data import coco, files, tables
from pipeline.data.cells import UNNAMED, Row, is_blank, plain
from pipeline.data.table_columns import described
from pipeline.errors import InputError, nearest, summary
from pipeline.export.reference import seed_everything
from pipeline.loading import user_functions

Split = Callable[[object], Iterable[object]]

#: How many rows of a table are held for each that is wanted, since some will be skipped.
_SPARE = 4
#: A row is frequent if its copies are more than this share of the file.
_FREQUENT = 0.01
#: How many are taken from a function for each that is wanted. It may have no end.
_GENERATED = 8


def from_files(data: DataConfig, seed: int, most: int) -> Iterable[object]:
    kind, path = files.kind_of(Path(data.path))
    if kind == "episodes":
        from pipeline.data.episodes import frames_of

        return frames_of(path, seed, 2 * most)
    if kind == "table":
        counted = _drawn(tables.rows_of(path, data), seed, most)
        rows = described([files.with_paths(row, path, data) for row, _ in counted], data)
        for row, (_, copies) in zip(rows, counted, strict=True):
            row.copies = copies
        return rows
    if kind == "coco":
        rows = coco.rows_of(path)
        return described(random.Random(seed).sample(rows, len(rows))[: _SPARE * most], data)
    found = files.media_in(path)
    drawn = random.Random(seed).sample(found, len(found))[: _SPARE * most]
    return described([_row_of_file(file, path) for file in drawn], data)


def _row_of_file(file: Path, folder: Path) -> Row:
    row: Row = {"image" if file.suffix.lower() in files.IMAGES else "audio": file}
    if file.parent != folder:
        row["label"] = file.parent.name
    return row


def from_function(data: DataConfig, split: Split, batch_size: int, seed: int, most: int) -> list[object]:
    """What the function gives. `split` turns each item, which may be a batch, into examples."""
    reference = data.path
    place, _, name = (part.strip() for part in reference.rpartition(":"))
    files.files_of(reference)
    order = random.Random(seed)
    try:
        function = _function(place, name)
        seed_everything(seed, "data")
        takes = inspect.signature(function).parameters
        given = function(batch_size=batch_size) if "batch_size" in takes else function()
        if isinstance(given, str) or not (isinstance(given, Iterable) or _is_indexed(given)):
            raise InputError(
                f"{reference} returned a {type(given).__name__}.", "Return a list of examples, or yield them."
            )
        if hasattr(given, "iterrows"):
            given = given.to_dict("records")
        if isinstance(given, Mapping) or hasattr(given, "ndim"):
            given = [given]
        items = (given[at] for at in order.sample(range(len(given)), len(given))) if _is_indexed(given) else given
        rows = itertools.islice((row for item in items for row in split(item)), _GENERATED * most)
        drawn = heapq.nsmallest(2 * most, rows, key=lambda _: order.random())
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's code)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _real(place)]
        cause = summary(error) if isinstance(error, ImportError | NameError | SyntaxError) else type(error).__name__
        raise InputError(
            f"{reference} fails{f' in line {lines[-1]}' if lines else ''}: {cause}.",
            "Call it yourself to see more. Its message is left out here if it might quote the data.",
        ) from None
    return described(drawn, data)


def _function(place: str, name: str) -> Callable[..., Any]:
    module = user_functions.module_at(place)
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"data names '{name}', but {place} defines no such function.{nearest(name, vars(module))}")
    return function


def _real(place: str) -> str:
    return str(Path(place).resolve())


def _is_indexed(given: object) -> bool:
    """Torch's iterable datasets inherit a `__getitem__` that only raises."""
    return hasattr(given, "__len__") and hasattr(given, "__getitem__") and not isinstance(given, IterableDataset)


def _drawn(rows: Iterable[Row], seed: int, most: int) -> list[tuple[Row, int]]:
    """The distinct rows whose digests are least, and for how many rows of the draw each stands.

    That is an even draw in one pass, whatever the order of the file. A frequent row is always among the first `most`,
    with its share of the file, so that chance does not decide whether it counts.
    """
    count = _SPARE * most
    kept: dict[bytes, tuple[Row, int]] = {}
    total = 0

    def frequent() -> list[bytes]:
        return sorted(key for key, (_, copies) in kept.items() if copies > max(1, _FREQUENT * total))

    for row in rows:
        total += 1
        cells = [(name, cell) for name, cell in row.items() if not is_blank(cell) and not name.startswith(UNNAMED)]
        values = sorted((plain(name), str(cell).strip()) for name, cell in cells)
        digest = hashlib.sha256(repr((seed, values)).encode()).digest()
        first, copies = kept.get(digest, (row, 0))
        kept[digest] = first, copies + 1
        if len(kept) > 2 * count + 1 / _FREQUENT:
            kept = {key: kept[key] for key in (*sorted(kept)[:count], *frequent())}
    if len(kept) <= most:
        return [kept[key] for key in sorted(kept)]
    heavy = [kept.pop(key) for key in frequent()]
    light = [kept[key] for key in sorted(kept)[:count]]
    share = sum(copies for _, copies in light[:most]) / max(total - sum(copies for _, copies in heavy), 1)
    return [(row, max(round(copies * share), 1)) for row, copies in heavy] + light
