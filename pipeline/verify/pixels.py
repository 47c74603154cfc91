"""Comparing a program's preprocessing apart from the rest of it.

Where a pixel is rounded to uint8, the last bit of a sum can move it by a whole level, and a model magnifies that beyond
the limits of fp32. So the few pixels that are one level off are allowed here, and the reference then goes on from the
program's values for them. All that follows is compared at the usual limits.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.backends import arrays
from pipeline.contract.tensors import format_sizes
from pipeline.errors import VerificationError
from pipeline.export import reference
from pipeline.export.axes import in_proportion
from pipeline.export.program.whole_call import WholeCall
from pipeline.family.end_to_end import IMAGE
from pipeline.family.installed import routed
from pipeline.wiring import structure
from pipeline.wiring.calls import invoke

logger = logging.getLogger(__name__)

Tensors = Mapping[str, Tensor]
#: Runs the program on a photo, with a function in place of each component.
Run = Callable[[Tensor, Callable[[Mapping[str, Any]], Any]], object]

#: Another filter, or other rounding, moves a fifth of all pixels or more.
_MOST_SHARE = 0.02
#: Of a level: more than float32 explains, and less than rounding does.
_NOISE = 0.05
_SIZES = 16


class _Reached(BaseException):
    """Ends a call at its first component, with that one's inputs."""


class PixelProof:
    """Compares what a program and its reference hand to their first component.

    Args:
        whole: A call that starts at a photo.
        run: Runs its program.
    """

    def __init__(self, whole: WholeCall, run: Run) -> None:
        self._whole = whole
        self._run = run

    def prove(self) -> None:
        """Compare with a library's own steps, on photos and on noise, at sizes from all over the range.

        Raises:
            VerificationError: They differ by more than rounding.
        """
        random = np.random.default_rng(self._whole.seed)
        plan = [*self._whole.plan[:1], *(self._random_sizes(random) for _ in range(_SIZES))]
        moved = 0
        total = 0
        for index, sizes in enumerate(plan):
            image = self._whole.draw(sizes, index)[IMAGE]
            if index % 2:
                image = torch.randint_like(image, 256)
            ours = self.of_program(image)
            for name, theirs in self._of_reference(image).items():
                rounded = self._rounded_apart(name, ours[name], theirs)
                if rounded is None:
                    raise VerificationError(
                        f"the program's {name} differs from the image processor's at {format_sizes(sizes)}, by more "
                        "than a level in a few pixels.",
                        "Write its steps in torch, and name that function under `preprocess`.",
                    )
                moved += int(rounded.sum())
                total += theirs.numel()
        logger.debug("the program's preprocessing is one level off in %d of %d values", moved, total)

    @contextlib.contextmanager
    def rounding_alike(self, image: Tensor) -> Iterator[None]:
        """Within the block, the reference takes the program's value for each pixel that the two round apart."""
        ours = self.of_program(image)
        theirs = self._of_reference(image)
        changed = {}
        for name in ours.keys() & theirs.keys():
            rounded = self._rounded_apart(name, ours[name], theirs[name])
            if rounded is not None and rounded.any():
                changed[name] = torch.where(rounded, ours[name].to(theirs[name].dtype), theirs[name])
        subject = self._whole.subject

        def call(name: str, arguments: dict[str, Any]) -> Any:
            tensors, templates = structure.flatten_arguments(arguments)
            tensors |= changed
            changed.clear()
            rebuilt = {key: structure.rebuild(template, tensors, subject.model) for key, template in templates.items()}
            return invoke(subject.parts[name].module, rebuilt)

        calls = {name: functools.partial(call, name) for name in subject.parts}
        with routed(subject, calls) if changed else contextlib.nullcontext():
            yield

    def _random_sizes(self, random: np.random.Generator) -> dict[str, int]:
        """Most are small, and so quick to compare."""
        sizes = {}
        for name, axis in self._whole.ranges.items():
            place = int(math.exp(random.uniform(math.log(axis.min), math.log(axis.max)))) - axis.min
            sizes[name] = axis.sizes[max(place, 0) // axis.step]
        return in_proportion(self._whole.ranges, sizes)

    def _rounded_apart(self, name: str, ours: Tensor, theirs: Tensor) -> Tensor | None:
        """Which elements are a level apart; `None` if too many are, or if the two differ in another way."""
        if ours.shape != theirs.shape:
            return None
        least, most = self._levels.get(name, (0.0, 0.0))
        apart = (ours.float() - theirs.float()).abs()
        rounded = apart > _NOISE * least
        is_one_level = (apart[rounded] >= (1 - _NOISE) * least) & (apart[rounded] <= (1 + _NOISE) * most)
        return rounded if is_one_level.all() and rounded.sum() <= _MOST_SHARE * rounded.numel() else None

    @functools.cached_property
    def _levels(self) -> dict[str, tuple[float, float]]:
        """For each input that shows the photo: the least and the most by which one level moves an element."""
        image = self._whole.draw(self._whole.plan[0], 0)[IMAGE]
        black = self._of_reference(torch.zeros_like(image))
        white = self._of_reference(torch.full_like(image, 255))
        levels = {}
        for name in black:
            steps = (white[name].float() - black[name].float()).abs() / 255
            steps = steps[steps.isfinite() & (steps > 0)]
            if steps.numel():
                levels[name] = float(steps.min()), float(steps.max())
        return levels

    def of_program(self, image: Tensor) -> Tensors:
        """What the program hands to its first component."""

        def stop(inputs: Mapping[str, Any]) -> None:
            raise _Reached({name: arrays.to_tensor(value) for name, value in inputs.items()})

        return _first_inputs(lambda: self._run(image, stop))

    def _of_reference(self, image: Tensor) -> Tensors:
        def stop(arguments: dict[str, Any]) -> None:
            raise _Reached(structure.flatten_arguments(arguments)[0])

        subject = self._whole.subject
        with routed(subject, dict.fromkeys(subject.parts, stop)):
            return _first_inputs(lambda: reference.call_model(subject, {IMAGE: image}))


def _first_inputs(call: Callable[[], object]) -> Tensors:
    try:
        call()
    except _Reached as reached:
        return reached.args[0]
    return {}
