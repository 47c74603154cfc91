"""Finding the line of the model's own code in a traceback."""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from pipeline.store.tools import is_installed, is_standard


def blame(error: BaseException) -> str:
    """The line of the model's code at which an exception arose, on a line of its own."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_framework(frame.filename)]
    frames = [frame for frame in frames if not is_installed(frame.filename)] or frames
    return f"\n  {format_frame(frames[-1])}" if frames else ""


@functools.cache
def line_in(stack_trace: str | None) -> str:
    """The line of the model's code in the stack trace of a traced node, on a line of its own."""
    places = re.findall(r'File "(.+)", line (\d+)', stack_trace or "")
    frames = [traceback.FrameSummary(file, int(line), "") for file, line in places if not is_framework(file)]
    frames = [frame for frame in frames if not is_installed(frame.filename)] or frames
    return f"\n  {format_frame(frames[-1])}" if frames else ""


def innermost_line(stack_trace: str | None) -> str:
    """As `current_line`, from the stack trace of a traced node."""
    places = re.findall(r'File "(.+)", line (\d+)', stack_trace or "")
    return _innermost([traceback.FrameSummary(file, int(line), "") for file, line in places])


def is_users_line(stack_trace: str | None) -> bool:
    """Whether `innermost_line` is in the user's own code, and not in an installed library."""
    files = [file for file in re.findall(r'File "(.+)", line \d+', stack_trace or "") if not is_framework(file)]
    return bool(files) and not is_installed(files[-1])


def current_line() -> str:
    """The line of the model that is running, which may be a library's."""
    return _innermost(traceback.extract_stack())


def current_instruction() -> int:
    """Tells apart the calls that are written on `current_line`."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if not is_framework(frame.f_code.co_filename))
    return next((frame.f_lasti for frame in frames), 0)


def _innermost(frames: Sequence[traceback.FrameSummary]) -> str:
    return next((format_frame(frame) for frame in reversed(frames) if not is_framework(frame.filename)), "")


@functools.cache
def is_framework(file: str) -> bool:
    """Whether a file is Python's, torch's or ours, and so no part of a model."""
    ours = (Path(torch.__file__).parent, Path(__file__).parent.parent)
    return is_standard(file) or any(Path(file).is_relative_to(folder) for folder in ours)


def format_frame(frame: traceback.FrameSummary) -> str:
    line = traceback.FrameSummary(frame.filename, frame.lineno, frame.name).line
    return f"{Path(frame.filename).name}:{frame.lineno}   {line}"
