"""A size that a letterbox scales with floats is Python's own, at every size of the photo."""

import math

import numpy as np
import pytest
import torch

from pipeline.errors import StageError
from pipeline.export import guards, size_arithmetic
from pipeline.export.resizing.scaling import scaled
from tests.export.workbench import Formula, run_module, two_sequences

AXES = {name: {"min": 2, "opt": usual, "max": 60} for name, usual in (("length", 9), ("other", 14))}


IN_FLOATS = {"down": np.floor, "up": np.ceil, "to_even": np.rint, "half_up": lambda numbers: np.floor(numbers + 0.5)}


@pytest.mark.parametrize("unit", [1, 14])
@pytest.mark.parametrize("rounding", IN_FLOATS)
def test_integers_round_as_float64_does(rounding, unit):
    divisor, factor = np.meshgrid(np.arange(1, 400), np.arange(1, 400))
    for dividend in (1, 640, 1333, 32767):
        found = scaled(np.full_like(divisor, dividend), divisor, factor, rounding, unit)
        np.testing.assert_array_equal(found, IN_FLOATS[rounding](dividend / divisor * factor / unit))


def of_lengths(numbers):
    def sizes(_, **inputs):
        first, second = inputs.values()
        return [first * number + second.mean() for number in numbers(first.shape[1], second.shape[1])]

    return Formula(sizes)


def letterbox(height, width):
    scale = min(40 / height, 30 / width)
    return (
        round(height * scale),
        int(min(scale, 1) * width + 0.5),
        math.ceil(height * (49 / max(height, width))),
        math.ceil(scale * width / 8),
    )


def test_a_scale_of_two_sizes_needs_no_table(tmp_path, monkeypatch):
    monkeypatch.setattr(size_arithmetic, "_MOST_ENTRIES", 100)
    exported = run_module(tmp_path, of_lengths(letterbox), two_sequences, AXES, engine=False)
    for length, other in ((11, 44), (49, 58), (25, 3), (2, 60), (60, 3), (48, 9)):
        exported.assert_matches(length=length, other=other)


def test_a_float_of_one_integer_of_two_sizes_is_exact_for_each_of_its_values(tmp_path, monkeypatch):
    def crops(height, width):
        # In fp32, 50 * 0.58 is 29. Python's is less.
        return math.floor(min(height, width) * 0.58), math.floor((height + width) ** 0.5 * 70)

    monkeypatch.setattr(size_arithmetic, "_MOST_ENTRIES", 200)
    monkeypatch.setattr(guards, "_MOST_POINTS", 100)
    exported = run_module(tmp_path, of_lengths(crops), two_sequences, AXES, engine=False)
    for length, other in ((50, 57), (60, 50), (2, 2), (60, 60), (21, 28)):
        exported.assert_matches(length=length, other=other)


def test_other_floats_of_two_sizes_are_refused_where_not_all_are_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(size_arithmetic, "_MOST_ENTRIES", 100)
    model = of_lengths(lambda height, width: [math.floor(torch.sym_float(height) * 0.5 + width * 0.25)])
    with pytest.raises(StageError, match=r"several sizes(?s:.*)Compute that with integers"):
        run_module(tmp_path, model, two_sequences, AXES, engine=False)
