"""`build` and `status`."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from pipeline import log
from pipeline.cli import tables, terminal
from pipeline.cli.options import cache_dir_option
from pipeline.errors import EnginesmithError


class BuildCommand(click.Command):
    """A build that is refused for its flags also leaves an earlier bundle behind, which `pack` must not ship."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(ctx, list(args))
        except click.UsageError:
            known = [param for param in self.params if param.name in ("output_dir", "steps", "dry_run")]
            lenient = click.Command(self.name, self.context_settings, params=known)
            _announce(lenient.make_context(self.name, args, resilient_parsing=True, ignore_unknown_options=True))
            raise
        _announce(ctx)
        return rest


def _announce(context: click.Context) -> None:
    from pipeline.runner import currency

    if not context.params.get("dry_run"):
        currency.announce(context.params["output_dir"], context.params["steps"])


@click.command(cls=BuildCommand)
@click.argument("config", required=False)
@click.option("--model", metavar="PATH|HUB_ID", help="A model's folder, hub id or .onnx file, which needs no config.")
@click.option("-o", "--output-dir", default="out", show_default=True, metavar="DIR", help="Gets onnx/ and engines/.")
@click.option("--backend", metavar="NAME", help="auto (default), or a name such as tensorrt-rtx or onnxruntime.")
@click.option("--precision", metavar="NAME", help="fp32, tf32, fp16 or bf16. Default: the recipe's.")
@click.option("--batch-size", metavar="N|MIN,OPT,MAX", help="One batch size, or a range such as 1,8,32. Default: 1.")
@click.option("--kv-cache", is_flag=True, help="For a model that generates: keep keys and values between tokens.")
@click.option("--end-to-end", is_flag=True, help="Take a photo and give the answer, with the checkpoint's own steps.")
@click.option("--data", metavar="PATH", help="Your own examples: a file, a folder or FILE.py:FUNCTION.")
@click.option("--quantize", metavar="FORMAT", help="int8, int8-weights, fp8, int4 or nvfp4. It needs --data.")
@click.option("--min-quality", metavar="X", help="The least quality on --data, where 1 is the fp32 model.")
@click.option("--device", metavar="NAME", help="Where PyTorch computes the reference: auto (default), cpu or cuda.")
@click.option(
    "--steps", default="export,build,verify", show_default=True, metavar="LIST", help="Add benchmark, or say all."
)
@click.option("--force", multiple=True, metavar="STAGE", help="Run a stage, or all, even if it is cached.")
@click.option("--require", metavar="LEVEL", help="Fail unless verification reaches graph or engine.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set a config key: axes.seq_len.max=512.")
@click.option("--trust-remote-code", is_flag=True, help="Let a hub model run its own Python code.")
@click.option("--dataset-path", metavar="DIR", help="GR00T: a LeRobot dataset to take observations from.")
@click.option("--embodiment-tag", metavar="TAG", help="GR00T: needed if the checkpoint has several.")
@click.option("--export-mode", metavar="MODE", help="GR00T: full_pipeline (default), action_head or dit_only.")
@click.option("--execution-profile", metavar="NAME", help="GR00T: baseline (default), or optimized for three engines.")
@cache_dir_option
@click.option("--jobs", type=int, metavar="N", help="Steps at once. Default: as cores and free memory allow.")
@click.option("--executor", default="local", metavar="NAME", help="local (default), or ray for a running cluster.")
@click.option("--junit", metavar="FILE", help="Write JUnit XML, with one case for each step.")
@click.option("--allow-default-hints", is_flag=True, help="Build an old GR00T onnx/ folder that has no metadata.")
@click.option("--dry-run", is_flag=True, help="Say what would run and why; change nothing.")
@terminal.reports
def build(settings: tuple[str, ...], trust_remote_code: bool, as_json: bool, **arguments: Any) -> None:
    """Export, build, verify and publish a bundle. Run it again to resume."""
    from pipeline.config.load import parse_settings

    overrides = parse_settings(settings) | ({"model.trust_remote_code": True} if trust_remote_code else {})
    overrides |= {"device": device} if (device := arguments.pop("device")) else {}
    for key in ("dataset_path", "embodiment_tag", "export_mode", "execution_profile"):
        if (value := arguments.pop(key)) is not None:
            overrides[f"gr00t.{key}"] = value
    run_build(as_json, overrides=overrides, **arguments)


def run_build(as_json: bool, **arguments: Any) -> None:
    from pipeline.runner import api

    try:
        # Ray prints its notices on stdout, which is for the result alone.
        with terminal.live_lines() as display, contextlib.redirect_stdout(sys.stderr):
            report = api.build(**arguments, _display=display)
    except EnginesmithError as error:
        if error.report and not as_json and (lines := tables.summary(error.report)):
            terminal.show(as_json, None, lambda: lines)
        raise
    if arguments.get("dry_run"):
        data = report.to_json()
        terminal.show(as_json, data, lambda: ["A run would do this:", *tables.step_table(data["steps"])])
    else:
        terminal.show(as_json, report.to_json(), lambda: tables.summary(report))


@click.command()
@click.argument("folder", metavar="DIR", default="out", type=click.Path(path_type=Path))
@click.option("--cache-dir", metavar="DIR", help="Default: the one that the last run used.")
@terminal.reports
def status(folder: Path, cache_dir: str | None, as_json: bool) -> None:
    """What is done, what failed, and what the next run would do."""
    from pipeline.runner.status import status as find_status

    found = find_status(folder, cache_dir)
    terminal.show(as_json, found, lambda: _status_lines(found))


def _lines_of(error: str) -> list[str]:
    return log.escaped_lines(error).splitlines()


def _status_lines(found: dict[str, Any]) -> list[str]:
    bundle = found["bundle"]
    following = found["next"]
    lines = [f"Last run: {found['state']}", *tables.step_table(found["steps"])]
    if found["variants"]:
        for name, variant in found["variants"].items():
            lines += ["", f"== {name} ==", *_status_lines(variant)]
        return lines
    lines += _lines_of(f"error: {found['error']}") if found["error"] else []
    if bundle is None:
        lines += ["", "Bundle: none is published."]
    elif bundle["error"]:
        lines += ["", *_lines_of(f"Bundle: {bundle['error']}")]
    else:
        lines += [
            "",
            f"Bundle: {bundle['path']} is whole ({bundle['backend']}, verification {bundle['verification']}).",
        ]
        lines += ["  It was built from an earlier export than the one in onnx/."] * bundle["behind_onnx"]
    if following and following["error"]:
        lines += ["", *_lines_of(f"The next run would stop: {following['error']}")]
    elif following and not following["steps"]:
        lines += ["", *following["notes"]]
    elif following:
        idle = not any(step["reason"].startswith("would run") for step in following["steps"])
        lines += (
            ["", "The next run has nothing to do."]
            if idle
            else ["", "Next run:", *tables.step_table(following["steps"])]
        )
        lines += [f"  {note}" for note in following["notes"] if note.startswith("The next run")]
    return lines
