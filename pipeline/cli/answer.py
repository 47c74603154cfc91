"""`run`: a bundle's answer to a text, an image or a sound."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from pipeline.cli import terminal
from pipeline.cli.bundles import host_code_option, outcome
from pipeline.errors import InputError
from pipeline.runtime.contents import open_contents, unchanged

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("bundle")
@click.option("--text", help="A prompt, or a text to classify or embed.")
@click.option("--image", type=_FILE, metavar="FILE")
@click.option("--audio", type=_FILE, metavar="FILE")
@click.option("--max-new-tokens", type=click.IntRange(1), metavar="N", help="Default: what fits, up to 128.")
@host_code_option
@terminal.reports
def run(bundle: str, allow_host_code: bool, as_json: bool, **given: Any) -> None:
    """Print a bundle's answer: labels, text or an embedding. It needs no checkpoint."""
    from pipeline.backends.protocol import LoadOptions
    from pipeline.runtime.bundle import load_contents
    from pipeline.runtime.model_files import Question, ask_recipe

    question = Question(**given)
    if question.text is None and not (question.image or question.audio):
        raise InputError("there is nothing to answer.\nPass --text, --image or --audio.")
    with unchanged(bundle):
        contents = open_contents(bundle)
        loaded = load_contents(contents, LoadOptions(allow_host_code=allow_host_code))
    with loaded:
        answer = ask_recipe(contents, "answer", loaded.model(), question)
    terminal.show(as_json, outcome(contents) | answer, lambda: _lines(answer))


def _lines(answer: dict[str, Any]) -> list[str]:
    if "labels" in answer:
        return ["  ".join(map(_cell, each.values())) for each in answer["labels"]] or ["(nothing found)"]
    return [answer["text"]] if "text" in answer else [_cell(next(iter(answer.values())))]


def _cell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_cell, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
