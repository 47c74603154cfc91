"""Labels, masks and indices may differ where scores nearly tie, and nowhere else."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.contract.files import Span
from pipeline.errors import VerificationError
from pipeline.export import sample_budget
from pipeline.export.ranking.alternatives import with_alternatives
from pipeline.export.ranking.nudging import note_unknown_step
from pipeline.runtime.contents import open_contents
from pipeline.store.samples import read_samples, write_samples
from pipeline.verify.program import as_component
from pipeline.verify.replay import verify_component
from tests.export.ranking import detectors
from tests.export.ranking.bench import Bench
from tests.export.workbench import run_module

STEPS = {
    "argmax": lambda scores: scores.argmax(-1),
    "the least of probabilities": lambda scores: scores.softmax(-1).min(-1, keepdim=True).indices,
    "threshold": lambda scores: (scores.sigmoid() > 0.6).long(),
    "two tensors": lambda scores: (scores[..., 0] >= scores[..., 1]).long(),
    "a label or none": lambda scores: torch.where(scores.amax(-1) > 0.5, scores.argmax(-1), -1),
    "rounding": lambda scores: scores.round().long(),
    "cast": lambda scores: scores.long(),
    "buckets": lambda scores: torch.bucketize(scores, torch.tensor([-0.5, 0.25]).to(scores)),
}


class Stepped(detectors.Head):
    def __init__(self, step=STEPS["argmax"]):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(self.score(x))


def bench_of(step, lengths=(20, 6000)):
    return Bench.of(functools.partial(Stepped, step), lengths, with_alternatives)


def with_one_wrong(result, sample):
    """At the first element that is in no near tie."""
    wrong = result["output"].copy()
    wrong.flat[np.argmax(sample.alternatives["output"] == sample.outputs["output"])] += 1
    return {"output": wrong}


@pytest.mark.parametrize("step", STEPS)
def test_near_ties_pass_and_one_wrong_value_among_thousands_fails(step):
    bench = bench_of(STEPS[step])
    results = bench.results()
    large = bench.samples[-1]
    assert (results[-1]["output"] != large.outputs["output"]).any()
    assert not any(bench.faults(results))
    assert (large.alternatives["output"] != large.outputs["output"]).mean() < 0.05
    for fault in bench.faults(list(map(with_one_wrong, results, bench.samples))):
        assert "no near tie explains" in fault


def test_a_near_tie_among_few_labels_may_go_to_the_second_class_and_to_no_other():
    bench = bench_of(STEPS["argmax"], (100,))
    (sample,) = bench.samples
    expected = sample.outputs["output"]
    other = sample.alternatives["output"]
    assert (other != expected).any()
    assert bench.faults([{"output": other}]) == [None]
    assert all(bench.faults([{"output": np.where(other != expected, 9, expected)}]))


def decoded_length(scores):
    ids = scores.argmax(-1)
    return ((ids[:, 1:] != ids[:, :-1]) & (ids[:, 1:] != 0)).sum(1).int()


@pytest.mark.parametrize("step", [decoded_length, lambda scores: (scores > 0.1).sum()])
def test_a_total_may_be_off_by_its_near_ties_and_no_further(step, tmp_path):
    bench = bench_of(step, (20, 20_000))
    path = tmp_path / "samples.safetensors"
    write_samples(path, bench.samples)
    bench = dataclasses.replace(bench, samples=read_samples(Span.of(path)))
    results = bench.results()
    total = bench.samples[-1].outputs["output"]
    leeway = bench.samples[-1].alternatives["output"] - total
    assert (results[-1]["output"] != total).any()
    assert not any(bench.faults(results))
    assert (leeway < 0.03 * total).all()
    for wrong in (total + leeway + 1, total - leeway - 1):
        assert "no near tie explains" in bench.faults([results[0], {"output": np.asarray(wrong)}])[-1]


def test_integers_that_follow_from_no_floats_must_all_be_equal():
    bench = bench_of(lambda scores: torch.arange(scores.shape[1]) % 7)
    results = bench.results()
    assert not any(bench.faults(results))
    assert all(bench.faults(list(map(with_one_wrong, results, bench.samples))))


def outside_pytorch(scores):
    note_unknown_step()
    return torch.from_numpy(scores.numpy().argmax(-1))


@pytest.mark.parametrize(
    "step",
    [outside_pytorch, lambda scores: scores == scores.amax(-1, keepdim=True), lambda scores: (scores // 2).long()],
)
def test_after_a_step_that_cannot_be_tipped_the_share_that_differs_decides(step):
    assert not any(sample.alternatives for sample in bench_of(step, (20,)).samples)


def test_samples_that_are_thinned_and_stored_keep_their_near_ties(tmp_path, monkeypatch):
    bench = bench_of(STEPS["threshold"])
    monkeypatch.setattr(sample_budget, "BUDGET", 400_000)
    path = tmp_path / "samples.safetensors"
    write_samples(path, sample_budget.with_small_outputs(bench.samples))
    assert path.stat().st_size < 410_000
    stored = dataclasses.replace(bench, samples=read_samples(Span.of(path)))
    assert stored.samples[-1].subsets
    results = bench.results()
    assert not any(stored.faults(results))
    for result in results:
        result["output"][0, 0] = 1 - result["output"][0, 0]
    assert all(stored.faults(results))


class Divided(nn.Module):
    """The argmax lies after the component, and so in a graph of the program."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(16, 6)

    def forward(self, x):
        return self.body(x).argmax(-1)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Stepped, {"precision": "fp16"}),
        pytest.param(Stepped, {}, marks=pytest.mark.slow),
        pytest.param(Divided, {"precision": "fp16", "components": ["body"]}, marks=pytest.mark.slow),
    ],
)
def test_a_build_stores_what_fails_an_engine_with_one_wrong_label(tmp_path, kind, settings):
    torch.manual_seed(0)
    axes = {"length": {"min": 6000, "opt": 6000, "max": 6000}}
    run_module(tmp_path, kind(), detectors.cells, axes, engine=False, **settings)
    contents = open_contents(tmp_path / "out/onnx")
    spec = as_component(contents.program, contents.components.values())
    sample = read_samples(contents.spans[contents.program.samples])[0]
    with pytest.raises(VerificationError, match="1 of its values"):
        verify_component(spec, lambda _: with_one_wrong(sample.outputs, sample), [sample], {}, {})
