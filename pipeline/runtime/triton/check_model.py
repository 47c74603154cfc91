"""The first and the last step of an ensemble, for Triton's Python backend. It needs NumPy alone.

`enginesmith triton` copies this file, and writes `rules.json` beside it. Triton bounds no dynamic size and an engine
refuses no value, so this does both. It also supplies the constants, and the state and noise that a request leaves out.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

RULES_FILE = "rules.json"

Array = NDArray[Any]


@dataclass(frozen=True)
class Rule:
    """What one input must be."""

    #: What an error calls it.
    label: str
    #: Numbers and the names of axes. `None` takes any shape.
    shape: Sequence[int | str] | None = None
    #: The least and the greatest, if it indexes a table.
    indices: Sequence[int] | None = None
    #: If it is a result: why it would hold NaN or, among integers, `failed_integer`.
    failure: str | None = None
    failed_integer: int | None = None
    #: If it counts the rows of padded results: how many those hold.
    max_results: int | None = None
    #: If it may be left out: the distribution to draw it from, or the file of the state's first values.
    noise: str | None = None
    first: str | None = None


@dataclass(frozen=True)
class Axis:
    min: int
    max: int
    step: int
    #: The axis that this one continues. Together they are at most `max`.
    after: str | None
    aspect_ratio: int | None


class Refused(Exception):
    """A request that has no right answer."""


class Check:
    """The rules of one model of the repository, from its folder."""

    def __init__(self, folder: Path) -> None:
        rules = json.loads((folder / RULES_FILE).read_text(encoding="utf-8"))
        self._inputs = {name: Rule(**rule) for name, rule in rules["inputs"].items()}
        self._axes = {name: Axis(**axis) for name, axis in rules["axes"].items()}
        self._outputs: dict[str, str] = rules["outputs"]
        self._constants = {name: np.load(folder / file) for name, file in rules["constants"].items()}
        self._first = {name: np.load(folder / rule.first) for name, rule in self._inputs.items() if rule.first}

    def run(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """The step's outputs for a request's inputs. Raises `Refused`."""
        sizes = self._sizes_of(given)
        for name, value in given.items():
            _check_values(self._inputs[name], value)
        known = {**self._constants, **given}
        for name, rule in self._inputs.items():
            if name not in given:
                known[name] = self._left_out(name, rule, sizes)
        return {output: known[source] for output, source in self._outputs.items()}

    def _sizes_of(self, given: Mapping[str, Array]) -> dict[str, int]:
        """Triton has checked each rank and each fixed size."""
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for name, rule in self._inputs.items():
            if name not in given or rule.shape is None:
                continue
            place = f"{rule.label} has shape {list(given[name].shape)}"
            for axis, size in zip(rule.shape, given[name].shape, strict=True):
                if isinstance(axis, int):
                    continue
                allowed = self._axes[axis]
                if not allowed.min <= size <= allowed.max or (size - allowed.min) % allowed.step:
                    steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
                    raise Refused(f"{place}: {axis} is {size}, outside {allowed.min}..{allowed.max}{steps}.")
                sources.setdefault(axis, rule.label)
                if sizes.setdefault(axis, size) != size:
                    raise Refused(f"{place}: {axis} is {size} here, but {sizes[axis]} in {sources[axis]}.")
        for axis, size in sizes.items():
            allowed = self._axes[axis]
            if allowed.after in sizes and size + sizes[allowed.after] > allowed.max:
                raise Refused(
                    f"{allowed.after} is {sizes[allowed.after]} and {axis} is {size}, but together they may be "
                    f"{allowed.max} at most."
                )
            for other, shorter in sizes.items():
                if allowed.aspect_ratio and self._axes[other].aspect_ratio and size > shorter * allowed.aspect_ratio:
                    raise Refused(
                        f"{axis} is {size} and {other} is {shorter}, but one may be at most "
                        f"{allowed.aspect_ratio} times the other."
                    )
        return sizes

    def _left_out(self, name: str, rule: Rule, sizes: Mapping[str, int]) -> Array:
        shape = [sizes.get(size, 1) if isinstance(size, str) else size for size in rule.shape or ()]
        if rule.noise == "normal":
            return np.random.default_rng().standard_normal(shape, np.float32)
        if rule.noise == "uniform":
            return np.random.default_rng().random(shape, np.float32)
        return np.broadcast_to(self._first[name], shape).copy()


def _check_values(rule: Rule, value: Array) -> None:
    if rule.indices and value.size:
        least, greatest = rule.indices
        for index in (int(value.min()), int(value.max())):
            if not least <= index <= greatest:
                raise Refused(f"{rule.label} holds the index {index}, outside its table's {least}..{greatest}.")
    if rule.max_results is not None and value.max() > rule.max_results:
        raise Refused(f"{rule.label} has {value.max()} results, but was built with max_results: {rule.max_results}.")
    if rule.failure:
        failed = np.isnan(value) if rule.failed_integer is None else value == rule.failed_integer
        if failed.any():
            raise Refused(f"{rule.label} has no result for these inputs: {rule.failure}.")


class TritonPythonModel:
    """Triton finds this class by its name."""

    def initialize(self, args: Mapping[str, str]) -> None:
        self._check = Check(Path(args["model_repository"], args["model_version"]))

    def execute(self, requests: Sequence[Any]) -> list[object]:
        import triton_python_backend_utils as triton  # type: ignore[import-not-found]

        responses = []
        for request in requests:
            try:
                outputs = self._check.run({tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
            except Refused as refusal:
                error = triton.TritonError(str(refusal), triton.TritonError.INVALID_ARG)
                responses.append(triton.InferenceResponse(error=error))
            else:
                responses.append(triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()]))
        return responses
