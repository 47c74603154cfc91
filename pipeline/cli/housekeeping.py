"""`init`, `doctor` and `cache`."""

from __future__ import annotations

import datetime
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pipeline.cli import tables, terminal
from pipeline.cli.options import cache_dir_option
from pipeline.contract.memory import format_bytes
from pipeline.errors import InputError
from pipeline.store.folders import make_folder

if TYPE_CHECKING:
    from pipeline.store.cache import ModelUsage, Usage

_STARTER = {"enginesmith.yaml": "enginesmith.yaml", "model.py": "model.py.txt"}


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path, file_okay=False))
@terminal.reports
def init(folder: Path, as_json: bool) -> None:
    """Write a config and a small model to start from."""
    paths = [folder.expanduser() / name for name in _STARTER]
    if existing := [str(path) for path in paths if path.exists()]:
        raise InputError(
            f"init would overwrite {' and '.join(existing)}.", "Give it another folder: enginesmith init DIR"
        )
    make_folder(paths[0].parent)
    for path in paths:
        path.write_bytes((Path(__file__).with_name("starter") / _STARTER[path.name]).read_bytes())
    lines = [
        f"Wrote {paths[0]} and {paths[1]}. Build them with:",
        f"  enginesmith build {shlex.quote(str(paths[0]))} -o out",
    ]
    terminal.show(as_json, {"ok": True, "files": list(map(str, paths))}, lambda: lines)


@click.command()
@click.option(
    "--prove", is_flag=True, help="Also build, run and time three models with each backend. It takes minutes."
)
@cache_dir_option
@terminal.reports
def doctor(prove: bool, cache_dir: str | None, as_json: bool) -> None:
    """Show what is installed, and what this machine can build and run."""
    from pipeline.cli.doctor import examine
    from pipeline.cli.prove import rows_for_report, try_backends

    found = examine(cache_dir)
    rows = [tuple(check.values()) for check in found["checks"]]
    status = int(not found["ok"])
    if prove:
        trials = try_backends()
        status = next((trial.exit_code for trial in trials if trial.exit_code), status)
        rows = rows_for_report(found["checks"], trials)
        found |= {"ok": not status, "proof": [trial.to_json() for trial in trials]}
    terminal.show(as_json, found, lambda: tables.table(rows))
    if status:
        raise click.exceptions.Exit(status)


@click.group()
def cache() -> None:
    """Look at the cache of finished steps, or make it smaller."""


@cache.command()
@cache_dir_option
@terminal.reports
def info(cache_dir: str | None, as_json: bool) -> None:
    """Show where the cache is, how much it holds, and for which models."""
    from pipeline.store.cache import Cache

    store = Cache(cache_dir)
    usage = store.usage_by_model()
    data = {"ok": True, "path": str(store.folder), "entries": usage.entries, "bytes": usage.size}
    headline = f"{store.folder}: {usage.entries} entries, {format_bytes(usage.size)}"
    terminal.show(as_json, data | {"models": _models_json(usage)}, lambda: [headline, *_model_lines(usage)])


@cache.command()
@click.option(
    "--older-than", type=click.FloatRange(0), default=0, metavar="DAYS", help="Keep what was used since then."
)
@click.option("--max-size", type=click.FloatRange(0), default=0, metavar="GIB", help="Stop once the rest fits in this.")
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
@cache_dir_option
@terminal.reports
def prune(older_than: float, max_size: float, dry_run: bool, cache_dir: str | None, as_json: bool) -> None:
    """Remove entries, least recently used first; without options, all. What a running build uses stays."""
    from pipeline.store.cache import Cache

    removed = Cache(cache_dir).prune(unused_for=older_than * 86400, max_size=int(max_size * 2**30), dry_run=dry_run)
    data = {"ok": True, "dry_run": dry_run, "removed_entries": removed.entries, "removed_bytes": removed.size}
    headline = f"{'Would remove' if dry_run else 'Removed'} {removed.entries} entries, {format_bytes(removed.size)}."
    terminal.show(as_json, data | {"models": _models_json(removed)}, lambda: [headline, *_model_lines(removed)])


def _models_json(usage: Usage) -> list[dict[str, object]]:
    return [
        {"model": held.model, "entries": held.entries, "bytes": held.size, "last_used": _day(held)}
        for held in usage.models
    ]


def _model_lines(usage: Usage) -> list[str]:
    rows = [
        (format_bytes(held.size), str(held.entries), _day(held) or "-", held.model or "(no model named)")
        for held in usage.models
    ]
    return tables.table([("size", "entries", "last used", "model"), *rows], "  ") if rows else []


def _day(held: ModelUsage) -> str | None:
    return datetime.date.fromtimestamp(held.last_use).isoformat() if held.last_use else None
