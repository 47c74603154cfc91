"""A threshold and then torchvision's suppression, in fp16."""

import pytest
import torch

from tests.export.ranking import detectors, faults
from tests.export.ranking.bench import Bench, in_fp16
from tests.export.workbench import run_module

pytestmark = pytest.mark.torchvision


@pytest.fixture(scope="module")
def bench():
    return Bench.of(detectors.Suppressing, lengths=(300, 1500, 3000))


def test_suppression_may_flip_where_an_overlap_or_two_scores_nearly_tie(bench):
    results = bench.results()
    assert not any(bench.faults(results))
    assert max(limits.worst for limits in bench.gate.limits.values()) < 0.02
    in_half = [in_fp16(bench.model, x) for x in bench.inputs]
    assert any(tally.new for call in (*bench.measured(results), *bench.measured(in_half)) for tally in call.tallies)


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_planted_fault_fails_in_every_sample(bench, fault):
    results = bench.results()
    for result in results:
        fault(result["boxes"], result["scores"], result["labels"])
    assert all(bench.faults(results))


def test_a_threshold_and_suppression_build_in_fp16(tmp_path):
    torch.manual_seed(0)
    axes = {"length": {"min": 100, "opt": 400, "max": 1000}}
    exported = run_module(
        tmp_path, detectors.Suppressing(), detectors.cells, axes, precision="fp16", batch_size=1, max_results=600
    )
    assert exported.comparisons["model"]["as_sets"]["outputs"] == ["boxes", "labels", "scores"]
