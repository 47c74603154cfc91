"""Checks that a deployment makes before it runs engines. They are lenient where old bundles lack metadata."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.contract.metadata import BATCH, METADATA_FILE
from pipeline.contract.validation import load_export_metadata

logger = logging.getLogger(__name__)

#: Metadata that a deployment holds its policy and its cameras against.
BINDING_KEYS = ("batch_size", "action_horizon", "vit_grid_thw", "embodiment_tag", "export_mode", "wiring")


def assert_engine_matches_policy(
    policy: object, engine_path: str | os.PathLike[str], *, source: str = "engine setup"
) -> dict[str, Any] | None:
    """Hold the engines' action horizon against the policy's.

    Args:
        policy: A GR00T policy, whose `model.action_head` has the horizon.
        engine_path: The engines' folder, or a file in it.
        source: A label that starts each message.

    Returns:
        The engines' metadata; `None`, with a warning, if they have none.

    Raises:
        ValueError: The horizons differ, or the metadata contradicts itself.
    """
    metadata = load_export_metadata(engine_path)
    if metadata is None:
        logger.warning(
            "%s: found no %s for %s, so the engines cannot be held against the policy. Build them again to add it.",
            source,
            METADATA_FILE,
            engine_path,
        )
        return None
    head = getattr(getattr(policy, "model", None), "action_head", None)
    assert_horizon_matches(metadata, horizon_of(head), source=source, place=os.fspath(engine_path))
    return metadata


def horizon_of(action_head: object) -> int | None:
    horizon = getattr(getattr(action_head, "config", None), "action_horizon", None)
    return getattr(action_head, "action_horizon", None) if horizon is None else horizon


def assert_horizon_matches(metadata: Mapping[str, Any], policy_horizon: int | None, *, source: str, place: str) -> None:
    """`assert_engine_matches_policy`, for metadata that is already at hand."""
    horizon = metadata.get("action_horizon")
    tokens = metadata.get("sa_seq_len")
    if horizon is None:
        return
    if tokens is not None and not (isinstance(horizon, int | float) and tokens == 1 + horizon):
        raise ValueError(
            f"{source}: the metadata of {place} is corrupt: sa_seq_len={tokens!r} must be 1 + "
            f"action_horizon={horizon!r}. Export the policy again."
        )
    if policy_horizon is not None and policy_horizon != horizon:
        raise ValueError(
            f"{source}: the engines in {place} (action_horizon={horizon}) and the policy "
            f"(action_horizon={policy_horizon}) disagree on chunk size. Build the engines from this checkpoint."
        )


def assert_engine_bundle_present(
    engine_path: str | os.PathLike[str],
    required_files: Iterable[str],
    *,
    mode: str = "n17_full_pipeline",
    source: str = "engine setup",
) -> None:
    """Check that a folder holds the engines that a deployment needs.

    Args:
        engine_path: The engines' folder.
        required_files: The names to look for in it.
        mode: The deployment's mode. The message names the `--export-mode` that builds it.
        source: A label that starts the message.

    Raises:
        FileNotFoundError: The folder or a file is missing.
    """
    folder = Path(engine_path)
    export_mode = mode if mode in ("action_head", "dit_only") else "full_pipeline"
    remedy = (
        "Build them with:\n  python scripts/build_trt_pipeline.py --model-path CHECKPOINT "
        f"--output-dir OUTPUT --export-mode {export_mode}"
    )
    if not folder.is_dir():
        raise FileNotFoundError(f"{source}: mode {mode} needs engines, and the folder {folder} was not found. {remedy}")
    if missing := sorted({os.fspath(name) for name in required_files if not (folder / name).is_file()}):
        raise FileNotFoundError(
            f"{source}: mode {mode} needs files that {folder} lacks: {', '.join(missing)}. {remedy}"
        )


def resolve_batch_size(
    engine_path: str | os.PathLike[str], requested: int | None = None, *, source: str = "engine setup"
) -> int:
    """Choose the batch size to run with. The batch is static.

    Args:
        engine_path: The engines' folder, or a file in it.
        requested: The size that the caller wants, if any.
        source: A label that starts the message.

    Returns:
        The built size. Where no metadata gives that, `requested` or else 1.

    Raises:
        ValueError: Another size than the built one is requested.
    """
    return resolve_batch(
        load_export_metadata(engine_path) or {}, requested, source=source, place=os.fspath(engine_path)
    )


def resolve_batch(metadata: Mapping[str, Any], requested: int | None, *, source: str, place: str) -> int:
    """`resolve_batch_size`, for metadata that is already at hand."""
    built = metadata.get("batch_size")
    if requested is None:
        return 1 if built is None else int(built)
    if "dynamic_batch" in metadata:
        least, most = metadata["axis_ranges"][BATCH]
        if not least <= requested <= most:
            raise ValueError(
                f"{source}: batch_size={requested} was requested, but {place} was built for batches of {least} to "
                f"{most}. Run with one of those, or build again with a wider --batch-size."
            )
    elif built is not None and requested != int(built):
        raise ValueError(
            f"{source}: batch_size={requested} was requested, but {place} was built statically for "
            f"batch_size={built}. Run with {built}, or build again with --batch-size {requested}."
        )
    return requested


def assert_grid_thw_matches(baked_grid: object, runtime_grid_thw: object, *, source: str = "ViT TRT forward") -> None:
    """Check that the images have a size that the vision engine was built for.

    Args:
        baked_grid: The metadata's `vit_grid_thw`, as `[t, h, w]` rows. With `None`, all passes.
        runtime_grid_thw: The images' rows, as a list, an array or a tensor.
        source: A label that starts the message.

    Raises:
        ValueError: A row is not among the baked ones.
    """
    if baked_grid is None:
        return
    baked = _rows(baked_grid)
    seen = _rows(runtime_grid_thw)
    if not seen <= baked:
        raise ValueError(
            f"{source}: image_grid_thw has the rows {sorted(map(list, seen))}, but the engine was built for "
            f"{sorted(map(list, baked))}. Feed it images of the size it was built for, or build again for these."
        )


def assert_exec_horizon_within_model(*, exec_horizon: int, model_action_horizon: int, source: str = "policy") -> None:
    """Check that a chunk holds as many actions as are to be executed.

    Args:
        exec_horizon: How many actions of each chunk are executed.
        model_action_horizon: How many a chunk holds.
        source: A label that starts the message.

    Raises:
        ValueError: Unless `1 <= exec_horizon <= model_action_horizon`.
    """
    if not 1 <= exec_horizon <= model_action_horizon:
        raise ValueError(
            f"{source}: --execution-horizon={exec_horizon} does not fit the model's "
            f"action_horizon={model_action_horizon}. Choose a value from 1 to {model_action_horizon}."
        )


def _rows(grid: Any) -> set[tuple[int, ...]]:
    for method in ("detach", "cpu", "tolist"):
        if hasattr(grid, method):
            grid = getattr(grid, method)()
    rows = list(grid)
    if rows and not isinstance(rows[0], Iterable):
        rows = [rows]
    return {tuple(int(size) for size in row) for row in rows}
