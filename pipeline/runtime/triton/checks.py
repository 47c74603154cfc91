"""The two models at the ends of an ensemble, which refuse what `Bundle.run` refuses."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.backends.arrays import Array
from pipeline.contract.profiles import AxisRange
from pipeline.contract.tensors import TensorSpec
from pipeline.runtime.triton import check_model
from pipeline.runtime.triton.check_model import RULES_FILE, Axis, Rule
from pipeline.runtime.triton.config import Model

_SETTINGS = ('backend: "python"', "instance_group { kind: KIND_CPU }")


@dataclass(frozen=True)
class Checked:
    """An input of such a model."""

    tensor: TensorSpec
    rule: Rule
    #: For state, the values that it starts from.
    first: Array | None = None


def checking_model(
    name: str,
    inputs: Sequence[Checked],
    outputs: Mapping[TensorSpec, str],
    ranges: Mapping[str, AxisRange],
    constants: Mapping[str, Array],
) -> Model:
    """A model for Triton's Python backend that checks its inputs, and hands them on under other names.

    Args:
        name: The model's.
        inputs: What it takes.
        outputs: What it gives, each with the name of the input or the constant that it is.
        ranges: Those of the axes in the rules' shapes.
        constants: By name.
    """
    files: dict[str, bytes | str] = {"model.py": Path(check_model.__file__).read_bytes()}

    def stored(value: Array) -> str:
        data = io.BytesIO()
        np.save(data, np.atleast_1d(value), allow_pickle=False)
        file = f"{len(files)}.npy"
        files[file] = data.getvalue()
        return file

    rules = {}
    for checked in inputs:
        rule = checked.rule if checked.first is None else replace(checked.rule, first=stored(checked.first))
        rules[checked.tensor.name] = rule
    document = {
        "inputs": {tensor: asdict(rule) for tensor, rule in rules.items()},
        "axes": {
            axis: asdict(Axis(sizes.min, sizes.max, sizes.step, sizes.after, sizes.aspect_ratio))
            for axis, sizes in ranges.items()
        },
        "constants": {constant: stored(value) for constant, value in constants.items()},
        "outputs": {tensor.name: source for tensor, source in outputs.items()},
    }
    files[RULES_FILE] = json.dumps(document, indent=2).encode()
    optional = [tensor for tensor, rule in rules.items() if rule.noise or rule.first]
    return Model(
        name, _SETTINGS, [checked.tensor for checked in inputs], list(outputs), files, optional_inputs=optional
    )
