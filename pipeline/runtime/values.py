"""Refusing the values that PyTorch would refuse, and a result that is NaN. An engine does neither."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from pipeline.backends import arrays
from pipeline.backends.arrays import Array, Tensor
from pipeline.contract.components import FAILED_INTEGER, ComponentSpec
from pipeline.errors import InputError, listing


class RefusedValues(InputError):
    """Inputs whose names, dtypes and shapes fit, and whose values have no right result."""


def cast_floats(value: Array, dtype: str, place: str) -> Array:
    """Floats in another dtype. A number that would become infinite is refused, but in a mask it becomes the least."""
    cast = arrays.cast(value, dtype)
    limits = ml_dtypes.finfo(cast.dtype)
    if float(limits.max) >= float(ml_dtypes.finfo(value.dtype).max) or not np.isinf(cast).any():
        return cast
    is_lost = np.isinf(cast) & np.isfinite(value)
    lost = value[is_lost].astype(np.float64)
    lost = lost[lost > arrays.LEAST_IN_MASKS]
    if lost.size:
        is_zero = value == 0
        is_mask = lost[0] <= arrays.GREATEST_IN_MASKS and is_zero.any() and (is_zero | (value == lost[0])).all()
        if not is_mask:
            raise RefusedValues(
                f"{place} holds {lost[np.abs(lost).argmax()]:.5g}, which would overflow the engine's {dtype}, whose "
                f"greatest is {float(limits.max):.5g}.",
                "Scale the input, or build in a precision of wider range.",
            )
    cast[is_lost] = limits.min
    return cast


def check_indices(component: str, ranges: Mapping[str, tuple[int, int]], inputs: Mapping[str, Tensor]) -> None:
    """Refuse an index outside its table. ONNX would count a negative one from the end, and TensorRT reads zeros."""
    for name, (least, greatest) in ranges.items():
        indices = inputs[name]
        if 0 in indices.shape:
            continue
        for index in (int(indices.min()), int(indices.max())):
            if not least <= index <= greatest:
                raise RefusedValues(
                    f"{component}: '{name}' holds the index {index}, outside its table's {least}..{greatest}.",
                    "Give indices of this model, such as those of its own tokenizer.",
                )


def check_streamed(name: str, value: Array) -> None:
    """Refuse NaN on its way into a model with state. It may not show later: ONNX Runtime's LSTM clips it away."""
    if arrays.is_float(arrays.dtype_name(value)) and _has_nan(value):
        raise _nan_in_state(f"the input '{name}'")


def _nan_in_state(place: str) -> RefusedValues:
    return RefusedValues(f"{place} holds NaN, which would stay in the model's state.", "Give numbers in its place.")


def watched_outputs(spec: ComponentSpec, state: Sequence[str]) -> list[str]:
    """The outputs that show NaN or a failed assertion. A cache is large, and its NaN reaches the other outputs."""
    floats = [tensor.name for tensor in spec.outputs if arrays.is_float(tensor.dtype)]
    if floats:
        return [floats[0], *(name for name in floats[1:] if not name.startswith(tuple(state)))]
    integers = [tensor.name for tensor in spec.outputs if tensor.dtype in ("int32", "int64")]
    return integers[:1] if spec.assertions else []


def check_outputs(
    spec: ComponentSpec,
    watched: Sequence[str],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    *,
    makes_state: bool = False,
) -> None:
    """Refuse a result that is NaN. It passes only where an input was NaN, and nothing is asserted or kept as state."""
    for failed in watched:
        if has_failed(outputs[failed]):
            break
    else:
        return
    if spec.assertions:
        raise RefusedValues(
            f"{spec.name} has no result for these values: '{failed}' is NaN, or one of the model's checks fails "
            f"({listing(spec.assertions)}).",
            "Give values that the model takes in PyTorch.",
        )
    with_nan = [name for name, value in inputs.items() if arrays.is_float(arrays.dtype_name(value)) and _has_nan(value)]
    if with_nan and makes_state:
        raise _nan_in_state(f"{spec.name}: the input '{with_nan[0]}'")
    if with_nan:
        return
    wider = ", or build with --precision bf16 or fp32, which overflow far later" if spec.precision == "fp16" else ""
    raise RefusedValues(
        f"{spec.name} gives NaN in '{failed}' in {spec.precision}, though no input holds NaN.",
        f"Give values on the scale that the model was trained on{wider}.",
    )


def with_checks_of(chain: ComponentSpec, links: Sequence[ComponentSpec]) -> ComponentSpec:
    """A chain's spec, with the checks of all its components."""
    names = {tensor.name for tensor in chain.inputs}
    ranges: dict[str, tuple[int, int]] = {}
    for link in links:
        for name, (least, greatest) in (link.index_ranges or {}).items():
            if name in names:
                known = ranges.get(name, (least, greatest))
                ranges[name] = max(known[0], least), min(known[1], greatest)
    assertions = tuple(assertion for link in links for assertion in link.assertions or ())
    return dataclasses.replace(chain, index_ranges=ranges or None, assertions=assertions or None)


def has_failed(value: Tensor) -> bool:
    """Whether an output holds NaN, or what stands for that among integers."""
    return _has_nan(value) if arrays.is_float(arrays.dtype_name(value)) else bool((value == FAILED_INTEGER).any())


def _has_nan(value: Tensor) -> bool:
    if arrays.is_tensor(value):
        return bool(value.isnan().any())
    array = np.asarray(value)
    if array.itemsize < 4:
        return bool(np.isnan(array).any())
    # NaN wins a minimum, which takes one pass and no memory.
    return math.isnan(np.minimum.reduce(array, axis=None, initial=0))
