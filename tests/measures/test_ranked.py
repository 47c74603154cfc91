"""Ranked outputs of any name are judged as lists: rounding may swap their rows, and may not lose or change one."""

import copy
import functools

import numpy as np
import pytest
import torch

from pipeline.export.ranking.layouts import layouts_of
from pipeline.measures.comparison import Comparison, deciding
from pipeline.measures.ranked import RankedOutputs
from tests.export.ranking import detectors, faults
from tests.export.ranking.bench import in_fp32
from tests.export.workbench import run_module
from tests.quantize.models import manifest


def of_example(model, x):
    outputs = in_fp32(model, x)
    return outputs if isinstance(model, detectors.Thresholded) else {name: value[0] for name, value in outputs.items()}


def worst_figure(kind, change=lambda outputs: None, *, as_lists=True):
    """With about the noise of INT8 in the inputs."""
    torch.manual_seed(0)
    model = kind().eval()
    inputs = torch.randn(30, 1, 400, 16)
    first = of_example(model, inputs[0])
    found = layouts_of(first, functools.partial(of_example, model, inputs[0])) if as_lists else []
    ranks = {name: value.ndim for name, value in first.items()}
    comparison = Comparison(ranked=[RankedOutputs(layouts, ranks) for layouts in found])
    for x in inputs:
        actual = copy.deepcopy(of_example(model, x + 0.01 * torch.randn_like(x)))
        change(actual)
        comparison.add(of_example(model, x), actual)
    return deciding(comparison.figures())


@pytest.mark.parametrize(
    "kind", [detectors.BestBoxes, detectors.Transposed, detectors.Labelled, detectors.Indices, detectors.Thresholded]
)
def test_swaps_and_crossings_of_a_threshold_cost_little(kind):
    assert worst_figure(kind).margin > 0
    assert worst_figure(kind, as_lists=False).margin < 0


@pytest.mark.parametrize("fault", [fault for fault in faults.FAULTS if fault is not faults.shifted_box])
def test_a_fault_in_one_of_the_best_rows_fails(fault):
    def change(outputs):
        fault(outputs["where"], outputs["sure"], outputs["what"])

    assert worst_figure(detectors.Labelled, change).margin < 0


@pytest.mark.parametrize("shift", [0.02, 1, np.nan])
def test_shifted_boxes_fail(shift):
    def change(outputs):
        outputs["output"][:, 0] += shift

    assert worst_figure(detectors.BestBoxes, change).margin < 0


def test_an_int8_model_with_such_outputs_meets_the_default_budget(tmp_path):
    torch.manual_seed(0)
    axes = {"length": {"min": 400, "opt": 400, "max": 400}}
    data = "tests.export.ranking.detectors:examples"
    run_module(tmp_path, detectors.BestBoxes(), detectors.cells, axes, engine=False, quantize="int8", data=data)
    figures = manifest(tmp_path)["quality"]["figures"]
    assert any(figure["measure"] == "agreement of the rows and their order" for figure in figures)
    assert all(figure["value"] < 1 for figure in figures if figure["measure"].startswith("agreement"))
