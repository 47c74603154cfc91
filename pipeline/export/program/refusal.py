"""Why a model has no program, in words that its bundle may hold."""

from __future__ import annotations

import re

from pipeline.config import IMAGE_AXES
from pipeline.contract.program import NoProgram
from pipeline.errors import EnginesmithError, StageError, without_folders

#: What messages call the code that is traced.
BETWEEN = "the code between the components"
_ATTACH = "run the model's own code around the engines, with `bundle.attach(model)`."
_LINE = re.compile(r"^\s+(\S+:\d+)   ", re.MULTILINE)


class Untraceable(StageError):
    """The code between the components cannot become a program. The build goes on without one."""

    def __init__(self, fault: str, remedy: str) -> None:
        super().__init__(f"{BETWEEN} {fault}", remedy)


def as_failure(error: EnginesmithError) -> EnginesmithError:
    """The error for a config that asks for steps around the model, whose build cannot go on without a program."""
    kind = StageError if isinstance(error, Untraceable) else type(error)
    remedy = error.remedy.replace(", or leave that part out with `components`", "")
    if any(axis in error.headline for axis in IMAGE_AXES) and "torch.where" in remedy:
        remedy += " Compute a size from integers with min, max and //, as in `height * 640 // max(height, width)`."
    elif any(axis in error.headline for axis in IMAGE_AXES) and not remedy:
        remedy = f"Fix that, or leave such photos out with axes.{' and axes.'.join(IMAGE_AXES)}."
    return kind(error.cause.replace(BETWEEN, "the code before and after the model"), remedy)


def no_program(error: EnginesmithError) -> NoProgram:
    """The error on one line. It names a file and a line, but holds no folder and none of the user's code."""
    reason = without_folders(error.headline).rstrip(".")
    place = _LINE.search(error.cause)
    if place:
        reason += f" ({place[1]})"
    # The advice of other errors is for a component.
    if isinstance(error, Untraceable):
        return NoProgram(reason, f"{error.remedy} Or {_ATTACH}")
    return NoProgram(reason, f"Rewrite that code, or {_ATTACH}")
