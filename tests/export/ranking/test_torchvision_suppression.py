"""A threshold and then torchvision's suppression, in fp16."""

import dataclasses

import numpy as np
import pytest
import torch

from pipeline.contract.files import Span
from pipeline.store.samples import read_samples, write_samples
from tests.export.ranking import detectors, faults
from tests.export.ranking.bench import Bench, in_fp16
from tests.export.workbench import run_module
from tests.verify import test_raised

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


def test_of_boxes_that_tie_on_one_object_any_may_stay_but_one_must(tmp_path):
    bench = Bench.of(detectors.Twins, lengths=(300,) * 4)
    write_samples(tmp_path / "samples", bench.samples)
    bench = dataclasses.replace(bench, samples=read_samples(Span.of(tmp_path / "samples")))
    assert not any(bench.faults(bench.results()))
    assert not any(bench.faults([in_fp16(bench.model, x) for x in bench.inputs]))
    # Where a row at the threshold may be missing, the length of the list does not show a loss.
    lists = [(sample, sample.rankings[0].lists[0]) for sample in bench.samples]
    sample, candidates = max(lists, key=lambda pair: pair[1].length - pair[1].shortest)
    assert candidates.shortest < candidates.length
    assert candidates.required.mean() < 0.1

    def fault_without(row):
        outputs = {name: np.delete(value, row, 0) for name, value in sample.outputs.items()}
        return bench.gate.fault([bench.gate.measure_against({}, outputs, sample)])

    assert not fault_without(-1)
    assert all(map(fault_without, np.flatnonzero(sample.outputs["scores"] > 0.505)))


def suppressed(logits, boxes):
    from torchvision.ops import batched_nms

    scores, labels = logits[0].sigmoid().max(-1)
    corners = boxes[0, :, :2].sigmoid() * 100
    boxes = torch.cat([corners, corners + 50], -1)
    passes = scores > 0.6
    kept = batched_nms(boxes[passes], scores[passes], labels[passes], 0.5)
    return {"boxes": boxes[passes][kept], "scores": scores[passes][kept], "labels": labels[passes][kept]}


def test_a_suppression_after_a_model_that_finds_nothing_gets_boxes_to_suppress(tmp_path):
    contents = test_raised.build(tmp_path, test_raised.Shy(), suppressed, batch_size=1, max_results=100, engine=True)
    (sample,) = read_samples(contents.spans[contents.program.raised_samples])
    (logits,) = (value for value in sample.inputs.values() if value.shape[-1] == 6)
    assert 8 < len(sample.outputs["scores"]) < (logits.max(-1) > 0.5).sum()
    assert contents.manifest.program.comparison["raised"]["relative_error"] < 1e-4


def test_a_threshold_and_suppression_build_in_fp16(tmp_path):
    torch.manual_seed(0)
    axes = {"length": {"min": 100, "opt": 400, "max": 1000}}
    exported = run_module(
        tmp_path, detectors.Suppressing(), detectors.cells, axes, precision="fp16", batch_size=1, max_results=600
    )
    assert exported.comparisons["model"]["as_sets"]["outputs"] == ["boxes", "labels", "scores"]
