"""What kind of data a path holds, and every file that reading it depends on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from pipeline.checkpoints.model_folder import read_json
from pipeline.config.schema import DataConfig
from pipeline.data import coco, tables
from pipeline.data.cells import Row, plain
from pipeline.data.errors import naming_the_setting
from pipeline.errors import InputError
from pipeline.store.folders import files_below

MAX_FILES = 100_000
IMAGES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic"}
)
SOUNDS = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff"})
_MEDIA = IMAGES | SOUNDS
_MEDIA_ENDINGS = tuple(_MEDIA)
_MEDIA_SUFFIX = re.compile("|".join(map(re.escape, sorted(_MEDIA))), re.IGNORECASE)
_METADATA_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
#: What file managers and archivers leave behind, besides hidden files.
_LITTER = ("__MACOSX", "@eaDir")
_FUNCTION = re.compile(r"(?P<file>.+\.py)\s*:\s*[\w.]+|[\w.]+:[\w.]+", re.IGNORECASE)
_KINDS = (
    "Give lines of text (.txt), a table (.jsonl, .json, .csv, .tsv, .parquet), a folder of images or sounds, "
    "a COCO file, a LeRobot dataset, or FILE.py:FUNCTION."
)


def is_code(data: str) -> bool:
    """Whether it is `FILE.py:FUNCTION` or `MODULE:FUNCTION`. What such a function reads cannot be known."""
    return bool(_FUNCTION.fullmatch(data))


def files_of(source: DataConfig | str) -> list[Path]:
    """Every file that reading the data depends on. Of a function, that is only its own file.

    Raises:
        InputError: The data is missing, of an unknown kind, or past a limit.
    """
    data = DataConfig.model_validate(source)
    if code := _FUNCTION.fullmatch(data.path):
        return [_existing(Path(code["file"]))] if code["file"] else []
    kind, path = kind_of(Path(data.path))
    if kind == "episodes":
        return _limited(path, _dataset_files(path))
    if kind == "media":
        return media_in(path)
    if kind == "coco":
        return [path, *_limited(path, (file for row in coco.rows_of(path) for file in _paths_in(row)))]
    if data.image is None and data.audio is None and not tables.may_mention(path, _MEDIA_SUFFIX):
        return [path]
    with naming_the_setting(data):
        rows = (with_paths(row, path, data) for row in tables.rows_of(path, data))
        return [path, *_limited(path, (file for row in rows for file in _paths_in(row)))]


def kind_of(path: Path) -> tuple[Literal["table", "coco", "media", "episodes"], Path]:
    """The kind, and the path to read. A folder whose files a `metadata` table or a COCO file describes is that file."""
    if _existing(path).is_file():
        if path.suffix.lower() not in tables.SUFFIXES:
            raise InputError(f"the data {path} is of no known kind.", _KINDS)
        return ("coco" if coco.is_coco(path) else "table"), path
    if not path.is_dir():
        raise InputError(f"the data {path} is a pipe or a device, which cannot be read twice.", "Save it as a file.")
    if (path / "meta/info.json").is_file():
        return "episodes", path
    described = [file for file in sorted(path.iterdir()) if file.name.lower() in _METADATA_TABLES]
    annotated = [] if described else coco.files_in(path)
    described += annotated
    if len(described) > 1:
        raise InputError(
            f"the folder {path} has both {described[0].name} and {described[1].name}.", "Give one of them as the data."
        )
    if annotated:
        return "coco", annotated[0]
    return ("table", described[0]) if described else ("media", path)


def media_in(folder: Path) -> list[Path]:
    if not (files := _limited(folder, (path for path in _below(folder) if path.suffix.lower() in _MEDIA))):
        raise InputError(f"the folder {folder} holds no image and no sound.", _KINDS)
    return files


def with_paths(row: Row, table: Path, data: DataConfig) -> Row:
    """A table's row, with a `Path` for each image or sound that it names and that exists.

    Names count from the table's folder, in any column and at any depth. Only a `Path` of a row is ever opened, so
    `files_of` knows every file that is read.
    """
    stated = [column for column in (data.image, data.audio) if column is not None]
    names = [plain(column) for column in stated if isinstance(column, str)]
    resolved = {}
    for number, (name, value) in enumerate(row.items(), 1):
        is_stated = bool(stated) and (number in stated or plain(name) in names)
        resolved[name] = _resolved(value, table.parent, any_suffix=is_stated)
    return resolved


def matching(root: Path, template: str) -> list[Path]:
    """The files that fit a path of a LeRobot dataset's description, such as `data/episode_{episode_index}.parquet`."""
    pattern = re.sub(r"\{[^}]*\}", "*", template)
    return [file for file in sorted(root.glob(pattern)) if not file.name.startswith(".") and _is_file(file)]


def _resolved(value: object, folder: Path, *, any_suffix: bool) -> object:
    if isinstance(value, dict):
        return {key: _resolved(item, folder, any_suffix=any_suffix) for key, item in value.items()}
    if isinstance(value, list) and not _holds_numbers(value):
        return [_resolved(item, folder, any_suffix=any_suffix) for item in value]
    if isinstance(value, str) and (any_suffix or value.strip().lower().endswith(_MEDIA_ENDINGS)):
        path = folder / value.strip().replace("\\", "/")
        if _is_file(path):
            return path
    return value


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict):
        yield from _paths_in(list(value.values()))
    elif isinstance(value, list) and not _holds_numbers(value):
        for item in value:
            yield from _paths_in(item)


def _holds_numbers(values: list[object]) -> bool:
    """A quick test, since a tensor's values are many."""
    return set(map(type, values)) <= {int, float}


def _dataset_files(root: Path) -> Iterator[Path]:
    """The usual folders of a LeRobot dataset, and whatever its description and its rows name outside them."""
    for folder in ("meta", "data", "videos", "images"):
        yield from _below(root / folder)
    info = read_json(root / "meta/info.json")
    try:
        if info.get("video_path"):
            yield from matching(root, info["video_path"])
        cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "image"]
        for table in matching(root, info["data_path"]):
            yield table
            yield from _images_named_in(table, cameras, root)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, NotImplementedError):
        raise InputError(
            f"{root / 'meta/info.json'} does not describe the dataset's files.", "Copy or download the dataset again."
        ) from None


def _images_named_in(table: Path, cameras: list[str], root: Path) -> Iterator[Path]:
    if not cameras:
        return
    for row in tables.parquet_rows(table, [f"{camera}.path" for camera in cameras]):
        for image in row.values():
            if isinstance(image, Mapping) and image["path"] and _is_file(root / image["path"]):
                yield root / image["path"]


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (never raises, so no error quotes the name)


def _existing(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"the data {path} does not exist.", "Check the path. In a config, it counts from its folder.")
    return path


def _limited(data: Path, files: Iterable[Path]) -> list[Path]:
    """Each file once."""
    found: dict[Path, None] = {}
    for file in files:
        found[file] = None
        if len(found) > MAX_FILES:
            raise InputError(
                f"the data {data} has more than the limit of {MAX_FILES:,} files.",
                "Give a part: a few hundred are used.",
            )
    return list(found)


def _below(top: Path) -> Iterator[Path]:
    try:
        yield from files_below(top, lambda path: path.name.startswith(".") or path.name in _LITTER)
    except OSError as error:
        raise InputError(f"a folder in {top} cannot be read: {error.strerror}.", "Repair it, or take it out.") from None
