"""Finding `export_metadata.json`, and checking its version and values before it is trusted."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.contract.documents import parse_json, read_limited
from pipeline.contract.metadata import BATCH, KEYS_OF_SCHEMA_2, METADATA_FILE, key_of_axis, schema_of

logger = logging.getLogger(__name__)

REQUIRED_EXPORT_METADATA_KEYS = (
    "sa_seq_len",
    "vl_seq_len",
    "llm_seq_len",
    "num_patches",
    "num_merged_patches",
    "num_vis_tokens",
    "action_horizon",
    "batch_size",
    "precision",
)


def validate_export_metadata(
    metadata: Mapping[str, object], *, source: str = "export metadata", engine_path: str | os.PathLike[str] = ""
) -> None:
    """Check that metadata has a known version and a sound value for every required key.

    Args:
        metadata: The contents of `export_metadata.json`.
        source: A label that starts the message.
        engine_path: Where it was read, for the message.

    Raises:
        ValueError: It has not.
    """
    subject = f"{source}: {METADATA_FILE}" + (f" for {os.fspath(engine_path)}" if engine_path else "")
    remedy = "Export the model again with `enginesmith build`."
    version = metadata.get("schema_version") if isinstance(metadata, Mapping) else None
    if type(version) is not int or version != schema_of(metadata):
        found = "no schema_version" if version is None else f"schema_version {version!r}"
        raise ValueError(
            f"{subject} has {found}, and this release reads 1, or 2 with {', '.join(KEYS_OF_SCHEMA_2)}, or 3 with "
            "wiring.in_place, program.aspect_ratios, a padded output or rounds_inputs. Export the model again, or "
            "upgrade enginesmith if a later release wrote the file."
        )
    required = _required_keys(metadata)
    if missing := [key for key in required if key not in metadata]:
        raise ValueError(f"{subject} is missing required key(s): {', '.join(missing)}. {remedy}")
    if faults := [*_bad_values(metadata, required), *_bad_ranges(metadata)]:
        raise ValueError(f"{subject} has invalid values: {'; '.join(faults)}. {remedy}")


def load_export_metadata(engine_path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Read the metadata beside some engines, or else that of a sibling `onnx/`, without validating it.

    Args:
        engine_path: The engines' folder, or a file in it.

    Returns:
        The metadata; `None` if it is absent, or with a warning if it is unreadable.
    """
    folder = Path(engine_path)
    if folder.is_file() or (folder.suffix.lower() == ".engine" and not folder.is_dir()):
        folder = folder.parent
    parent = Path(os.path.normpath(folder.absolute())).parent
    for path in (folder / METADATA_FILE, parent / "onnx" / METADATA_FILE):
        if path.exists():
            try:
                return parse_json(read_limited(path))
            except (OSError, ValueError) as error:
                logger.warning("%s is unreadable and is ignored: %s.", path, error)
                return None
    return None


def _required_keys(metadata: Mapping[str, object]) -> list[str]:
    if metadata.get("recipe") in (None, "gr00t"):
        return list(REQUIRED_EXPORT_METADATA_KEYS)
    ranges = metadata.get("axis_ranges")
    axes = [*(ranges if isinstance(ranges, Mapping) else ()), *_input_axes(metadata.get("components"))]
    return list(dict.fromkeys(["recipe", "batch_size", "precision", *axes]))


def _input_axes(components: Any) -> list[str]:
    try:
        shapes = [tensor["shape"] for component in components.values() for tensor in component["inputs"]]
        return [size for shape in shapes for size in shape if isinstance(size, str)]
    except (AttributeError, KeyError, TypeError):
        # `components` is optional here. Those who need it report its faults.
        return []


def _bad_values(metadata: Mapping[str, object], keys: list[str]) -> Iterator[str]:
    for key in keys:
        value = metadata[key]
        least = 0 if key == "num_vis_tokens" else 1
        if key in ("recipe", "precision"):
            if not (isinstance(value, str) and value):
                yield f"{key} is {value!r}, not a name"
        elif type(value) is not int or value < least:
            yield f"{key} is {value!r}, not a whole number of {least} or more"


def _bad_ranges(metadata: Mapping[str, Any]) -> Iterator[str]:
    ranges = metadata.get("axis_ranges", {})
    steps = metadata.get("axis_steps", {})
    if not (isinstance(steps, Mapping) and all(type(step) is int and step > 0 for step in steps.values())):
        yield f"axis_steps is {steps!r}, not a map from axes to whole numbers of 1 or more"
    if not isinstance(ranges, Mapping):
        yield f"axis_ranges is {ranges!r}, not a map from axes to [min, max]"
        return
    batch = metadata.get("dynamic_batch", {})
    after = metadata.get("axis_after", {})
    if "dynamic_batch" in metadata and not (
        BATCH in ranges and isinstance(batch, Mapping) and isinstance(batch.get("independent_rows"), list)
    ):
        yield f"dynamic_batch is {batch!r}, but needs the list independent_rows, and axis_ranges.{BATCH}"
    if not (isinstance(after, Mapping) and all(axis in list(ranges) for pair in after.items() for axis in pair)):
        yield f"axis_after is {after!r}, not a map between axes of axis_ranges"
    for axis, ends in ranges.items():
        key = key_of_axis(metadata.get("recipe"), axis)
        usual = metadata.get(key)
        if not (
            isinstance(ends, list | tuple) and [type(end) for end in ends] == [int, int] and 0 <= ends[0] <= ends[1]
        ):
            yield f"axis_ranges.{axis} is {ends!r}, not [min, max] with 0 <= min <= max"
        elif type(usual) is int and not ends[0] <= usual <= ends[1]:
            yield f"{key} is {usual}, outside axis_ranges.{axis} {list(ends)}"
