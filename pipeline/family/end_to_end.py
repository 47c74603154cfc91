"""How a family says that its bundle's program is more than the model's own call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.contract.profiles import AxisRange
    from pipeline.contract.program import Program
    from pipeline.wiring.calls import Call

#: The input of a program that starts at a photo: uint8, RGB, `[batch, height, width, 3]`.
IMAGE = "image"


def takes_photo(program: Program) -> bool:
    """Whether it starts at a photo, by the steps that its config asked for."""
    given = [tensor for tensor in program.inputs if tensor.name not in program.optional_inputs]
    # With `postprocess` alone, a model's own input may have that name, and its channels first.
    kinds = [(tensor.name, tensor.dtype, tensor.shape[3:]) for tensor in given]
    return program.is_required and kinds == [(IMAGE, "uint8", (3,))]


@dataclass(frozen=True)
class EndToEnd:
    """A call that is wider than the model's, such as from a robot's raw observation to its actions."""

    #: `sample(batch_size, **axes)` gives its inputs. The bundle stores them, so they must be made up.
    #: `None` if it takes the model's own inputs, with the model's axes.
    sample: Callable[..., Mapping[str, Any]] | None
    #: `run(inputs, calls)` is traced, under the model's wiring. `calls` has each component's stand-in, by its name.
    run: Callable[[Mapping[str, Any], Mapping[str, Call]], Any]
    #: `reference(inputs)` gives what the program must give, under the same names. It is not traced, and not wired.
    reference: Callable[[Mapping[str, Any]], Any]
    #: The axes that `sample` takes. One with the name of an axis of the model has `None`, and shares that range.
    axes: Mapping[str, AxisRange | None] = field(default_factory=dict)
    #: The inputs that a caller may leave out, each with the distribution to draw it from: `normal` or `uniform`.
    noise: Mapping[str, str] = field(default_factory=dict)
    #: `narrowed(ranges, batch_size)` gives `axes` again, once the model's ranges and its largest batch are known.
    narrowed: Callable[[Mapping[str, AxisRange], int], Mapping[str, AxisRange]] | None = None


@dataclass(frozen=True)
class Preprocessing:
    """The steps from `IMAGE` to a model's keyword inputs."""

    #: `run(image)` is traced.
    run: Callable[[Tensor], Mapping[str, Any]]
    #: `reference(image)` gives what that must give. It is not traced.
    reference: Callable[[Tensor], Mapping[str, Any]]
    #: The ranges of the photo's height and width.
    axes: Mapping[str, AxisRange]
    #: `narrowed(axes, ranges)` leaves out the photos that lead outside the model's ranges, or raises `InputError`.
    narrowed: Callable[[Mapping[str, AxisRange], Mapping[str, AxisRange]], Mapping[str, AxisRange]] | None = None


@dataclass(frozen=True)
class Postprocessing:
    """The steps from what a model returns to a program's outputs."""

    #: `run(output, image)` is traced. `image` is `None` where the program takes the model's own inputs.
    run: Callable[[Any, Tensor | None], Any]
    #: `reference(output, image)` gives what that must give, under the same names. It is not traced.
    reference: Callable[[Any, Tensor | None], Any]
