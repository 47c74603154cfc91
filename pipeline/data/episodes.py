"""Reading the frames of a LeRobot dataset, v2 or v3, from its parquet and video files."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import logging
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from numpy.typing import NDArray

from pipeline.checkpoints.model_folder import assert_no_pointer, read_json
from pipeline.data import cameras, files
from pipeline.errors import InputError, summary
from pipeline.runtime.images import read_image

logger = logging.getLogger(__name__)


def frames_of(root: Path, seed: int, count: int) -> Iterator[dict[str, object]]:
    """Up to `count` frames from anywhere in the dataset, in a random order.

    Each has its table's columns, each camera in uint8 as `[3, height, width]`, its `task`, and its `dataset`'s folder.
    A camera of depth is not read, and has a `DepthCamera`.
    """
    info = read_json(root / "meta/info.json")
    order = random.Random(seed)
    with reading(root / "meta/info.json"):
        tables = files.matching(root, info["data_path"])
        kinds = {key: feature["dtype"] for key, feature in info["features"].items()}
        depth = cameras.depth_cameras(info)
    in_colour = [key for key, kind in kinds.items() if kind in ("video", "image") and key not in depth]
    filmed = [key for key in in_colour if kinds[key] == "video"]
    tasks = read_tasks(next(root.glob("meta/tasks.parquet"), root / "meta/tasks.jsonl"))
    places = _places(root)
    episodes = {path: _episodes_in(path) for path in tables}
    with reading(root / "meta"):
        numbers = {number for column in episodes.values() for number in np.unique(column).tolist()}
        videos = {number: {key: _video(root, info, places, number, key) for key in filmed} for number in numbers}
    # A dataset is often downloaded in part.
    whole = [number for number, clips in videos.items() if all(path.is_file() for path, _ in clips.values())]
    usable = {path: np.flatnonzero(np.isin(column, whole)) for path, column in episodes.items()}
    if not (total := sum(map(len, usable.values()))):
        raise InputError(
            f"the dataset {root} has no episode with its table and its videos.", "Copy or download it again."
        )
    if len(whole) < len(videos):
        logger.warning("only %d of the %d episodes in %s have their videos, and count", len(whole), len(videos), root)
    drawn = np.sort(order.sample(range(total), min(count, total)))
    rows = []
    for (path, indexes), start in zip(
        usable.items(), itertools.accumulate(map(len, usable.values()), initial=0), strict=False
    ):
        if len(taken := indexes[drawn[(start <= drawn) & (drawn < start + len(indexes))] - start]):
            with reading(path):
                rows += [(path, row) for row in read_table(path).take(taken).to_pylist()]
    for path, row in order.sample(rows, len(rows)):
        with reading(path):
            episode, task = (int(np.ravel(row[key])[0]) for key in ("episode_index", "task_index"))
            images = {key: read_camera(root, row, key, videos[episode].get(key)) for key in in_colour}
            frame = {**row, **images, **depth, "episode_index": episode, "task": tasks[task], "dataset": root}
        yield frame


def read_camera(root: Path, row: Mapping[str, Any], key: str, video: tuple[Path, float] | None) -> torch.Tensor:
    """A row's image in uint8, as `[3, height, width]`. `video` is its file, and where the episode starts in that.

    Raises:
        InputError: The image is missing or damaged, or is no picture in colour or grey.
    """
    depth = cameras.depth_cameras(read_json(root / "meta/info.json"))
    if key in depth:
        raise depth[key].refusal()
    if video:
        path, start = video
        assert_no_pointer(path)
        with reading(path):
            pixels = cameras.frame_at(path, start + np.ravel(row["timestamp"])[0])
    else:
        stored = io.BytesIO(row[key]["bytes"]) if row[key]["bytes"] else root / row[key]["path"]
        pixels = np.array(read_image(stored, f"an image of {key} in {root}"))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def read_tasks(path: Path) -> dict[int, str]:
    with reading(path):
        if path.suffix != ".parquet":
            data = path.read_bytes()
            lines = data.decode(json.detect_encoding(data)).split("\n")
            return {row["task_index"]: row["task"] for row in map(json.loads, filter(str.strip, lines))}
        columns = read_table(path).to_pydict()
        indexes = columns.pop("task_index")
        # The text is pandas' index, which may have been stored without a name.
        return dict(zip(indexes, columns.get("task") or next(iter(columns.values())), strict=True))


def read_table(path: Path, columns: list[str] | None = None) -> pyarrow.Table:
    assert_no_pointer(path)
    # Workers are forked from this process, and threads would not survive that.
    return pyarrow.parquet.ParquetFile(path, pre_buffer=False).read(columns, use_threads=False)


def read_episodes(path: Path) -> dict[int, dict[str, Any]]:
    """The rows of a v3 table that say where in the videos each episode lies."""
    with reading(path):
        table = read_table(path)
        rows = table.select([name for name in table.column_names if not name.startswith("stats/")]).to_pylist()
        return {row["episode_index"]: row for row in rows}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what a damaged file raises into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (
        pyarrow.ArrowException,
        av.FFmpegError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        StopIteration,
    ) as error:
        raise InputError(
            f"{path} is damaged, or does not fit the dataset's description ({summary(error)}).",
            "Copy or download the dataset again.",
        ) from error


def _places(root: Path) -> dict[int, dict[str, Any]]:
    tables = (path for path in sorted(root.glob("meta/episodes/*/*.parquet")) if not path.name.startswith("."))
    return {number: row for path in tables for number, row in read_episodes(path).items()}


def _episodes_in(path: Path) -> NDArray[np.int64]:
    """The episode of each row."""
    with reading(path):
        return np.ravel(read_table(path, ["episode_index"])["episode_index"].to_pylist())


def _video(
    root: Path, info: Mapping[str, Any], places: Mapping[int, Any], episode: int, key: str
) -> tuple[Path, float]:
    if not places:
        chunk = episode // info.get("chunks_size", 1000)
        return root / info["video_path"].format(video_key=key, episode_index=episode, episode_chunk=chunk), 0.0
    place = {part: places[episode][f"videos/{key}/{part}"] for part in ("chunk_index", "file_index", "from_timestamp")}
    return root / info["video_path"].format(video_key=key, **place), place["from_timestamp"]
