"""`run`: a bundle's answer to a text, an image or a sound."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from pipeline.cli import terminal
from pipeline.cli.bundles import outcome
from pipeline.cli.options import host_code_option, public_key_option, threads_option
from pipeline.errors import InputError
from pipeline.family.protocol import Answer
from pipeline.runtime.contents import open_contents, unchanged

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("bundle")
@click.option("--text", "texts", multiple=True, help="A prompt, or a text to classify or embed. Twice for a pair.")
@click.option(
    "--image", "images", multiple=True, type=_FILE, metavar="FILE", help="Several for a model that generates."
)
@click.option("--audio", "sounds", multiple=True, type=_FILE, metavar="FILE")
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1),
    metavar="N",
    help="Default: what fits, up to the checkpoint's own limit or else 128.",
)
@click.option("--language", help="For Whisper, the language that is spoken: fr, or French. Default: it is detected.")
@click.option("--timestamps", is_flag=True, help="Print when each segment or word of --audio starts and ends.")
@click.option("--picture", type=_FILE, metavar="FILE", help="Write --image with its boxes, mask or labels drawn on it.")
@threads_option
@public_key_option
@host_code_option
@terminal.reports
def run(
    bundle: str,
    texts: Sequence[str],
    images: Sequence[Path],
    sounds: Sequence[Path],
    max_new_tokens: int | None,
    language: str | None,
    timestamps: bool,
    picture: Path | None,
    threads: int | None,
    public_key: Sequence[str] | None,
    allow_host_code: bool,
    as_json: bool,
) -> None:
    """Print a bundle's answer: labels, boxes, text or an embedding. It needs no checkpoint."""
    from pipeline.backends.protocol import LoadOptions
    from pipeline.load import load_with_family

    if not (texts or images or sounds):
        raise InputError("there is nothing to answer.", "Pass --text, --image or --audio.")
    if len(texts) > 2 or len(sounds) > 1:
        raise InputError(
            "run answers one question, of at most two texts and one sound.",
            "Run it once for each, or call bundle.answer from Python.",
        )
    with unchanged(bundle):
        contents = open_contents(bundle, public_key)
        loaded = load_with_family(contents, LoadOptions(allow_host_code=allow_host_code, threads=threads))
    with loaded:
        answer = loaded.answer(
            *texts,
            image=images,
            audio=sounds[0] if sounds else None,
            max_new_tokens=max_new_tokens,
            language=language,
            timestamps=timestamps,
            picture=picture,
        )
    answer.pop("mask", None)  # It has a number for each pixel.
    lines = _timed_lines if timestamps else _lines
    terminal.show(as_json, outcome(contents) | answer, lambda: lines(answer), verbatim="text" in answer)


def _timed_lines(answer: Answer) -> list[str]:
    segments = answer.get("segments")
    if not segments:
        return _lines(answer)
    return [f"[{segment['start']:.2f} -> {segment['end']:.2f}] {segment['text']}" for segment in segments]


def _lines(answer: Answer) -> list[str]:
    if "labels" in answer:
        return [_label_line(row) for row in answer["labels"]] or ["(nothing found)"]
    if "text" in answer:
        return [answer["text"]]
    return [_cell(next(iter(answer.values())))]


def _label_line(row: Mapping[str, object]) -> str:
    if "share" in row:
        return f"{row['label']}  {row['share']:.1%} of the pixels"
    return "  ".join(map(_cell, row.values()))


def _cell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_cell, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
