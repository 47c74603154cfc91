"""What near ties allow in ranked outputs, and all that they do not."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from pipeline.contract.files import Span
from pipeline.export import sample_budget
from pipeline.export.ranking.decisions import Watch
from pipeline.export.ranking.reruns import Reruns
from pipeline.export.ranking.search import with_rankings
from pipeline.measures.pairing import by_likeness
from pipeline.store.rankings import RowLayout
from pipeline.store.samples import Sample, read_samples, write_samples
from tests.export.ranking import detectors, faults
from tests.export.ranking.bench import Bench, in_fp16, in_fp32

bench_of = functools.cache(Bench.of)


class Experts(detectors.Head):
    """It ranks, but its output has no rows that the ranking moves."""

    def forward(self, x):
        weights, experts = self.score(x).topk(2)
        return (weights * x.gather(2, experts)).sum(2)


class Wide(detectors.Head):
    def forward(self, x):
        kept = self.score(x)[..., :1].topk(50, 1).indices
        return x.gather(1, kept.expand(-1, -1, 16)).repeat(1, 1, 40)


class Many(detectors.Head):
    def forward(self, x):
        scores, cells = self.score(x)[..., 0].topk(min(x.shape[1], 600))
        return torch.cat([scores[..., None], self.box(x).gather(1, cells[..., None].expand(-1, -1, 4))], -1), cells % 7


class SortedApart(detectors.Head):
    def forward(self, x):
        scores = self.score(x[0, :100])[:, 0]
        return [rows[scores.argsort()] for rows in (self.box(x[0, :100]), scores, torch.arange(100) % 3)]


class Unsorted(detectors.Head):
    def forward(self, x):
        return tuple(self.score(x)[..., 0].topk(50, sorted=False))


@pytest.mark.parametrize(
    "kind",
    [
        detectors.BestBoxes,
        detectors.Labelled,
        detectors.Indices,
        detectors.Transposed,
        detectors.TwoLists,
        detectors.Thresholded,
        detectors.Queries,
        Unsorted,
    ],
)
def test_a_sound_result_passes_as_a_set_at_the_limits_of_rounding(kind):
    bench = bench_of(kind)
    results = bench.results()
    assert not any(bench.faults(results))
    assert max(limits.worst for limits in bench.gate.limits.values()) < 0.02
    by_position = [
        bench.gate.measure({}, result, sample.outputs) for result, sample in zip(results, bench.samples, strict=True)
    ]
    assert bench.gate.fault(by_position)


@pytest.mark.parametrize("fault", faults.FAULTS)
@pytest.mark.parametrize(
    ("kind", "names"),
    [(detectors.Labelled, ("where", "sure", "what")), (detectors.Queries, ("boxes", "scores", "labels"))],
)
def test_a_planted_fault_fails_in_every_sample(kind, names, fault):
    bench = bench_of(kind)
    results = bench.results()
    for result in results:
        fault(*(result[name][0] for name in names))
    assert all(bench.faults(results))


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_planted_fault_fails_in_one_output_of_five_columns(fault):
    bench = bench_of(detectors.BestBoxes)
    results = bench.results()
    for result in results:
        rows = result["output"][1]
        fault(rows[:, :3], rows[:, 4], rows[:, 3])
    assert all(bench.faults(results))


def test_neighbours_may_swap_only_where_their_scores_nearly_tie():
    bench = bench_of(detectors.BestBoxes)
    sample = bench.samples[1]
    scores = torch.from_numpy(sample.outputs["output"][0, :, 4]).logit()
    allowed = []
    for row in range(49):
        swapped = sample.outputs["output"].copy()
        swapped[0, [row, row + 1]] = swapped[0, [row + 1, row]]
        allowed.append(not bench.gate.fault([bench.gate.measure_against({}, {"output": swapped}, sample)]))
    gaps = (scores[:-1] - scores[1:]).numpy()
    # fp16 has steps of 0.001 at these logits.
    assert np.array(allowed)[gaps < 0.002].all() and (gaps < 0.002).any()
    assert not np.array(allowed)[gaps > 0.01].any() and (gaps > 0.01).any()


def test_the_last_row_may_not_give_way_to_one_that_is_far_behind():
    bench = bench_of(detectors.Indices)
    results = [{"output": sample.outputs["output"].copy()} for sample in bench.samples]
    for result, x in zip(results, bench.inputs, strict=True):
        result["output"][:, -1] = bench.model.score(x)[..., 0].argsort(1, descending=True)[:, 70].numpy()
    assert all(bench.faults(results))


def test_only_a_row_at_the_threshold_may_be_missing():
    bench = bench_of(detectors.Thresholded)
    sample = bench.samples[-1]

    def fault_without(row):
        outputs = {name: np.delete(value, row, 0) for name, value in sample.outputs.items()}
        return bench.gate.fault([bench.gate.measure_against({}, outputs, sample)])

    by_score = sample.outputs["scores"].argsort()
    assert not fault_without(by_score[0])
    assert fault_without(by_score[np.searchsorted(sample.outputs["scores"][by_score], 0.505)])


def test_one_wrong_label_among_thousands_of_rows_fails():
    bench = bench_of(Many)
    results = bench.results()
    assert not any(bench.faults(results))
    for result in results:
        result["output_1"][0, 0] += 1
    assert all(bench.faults(results)[1:])


def test_a_count_must_be_that_of_the_rows_given():
    bench = bench_of(detectors.Labelled)
    results = bench.results()
    assert any(ranking.counts == ["found"] for sample in bench.samples for ranking in sample.rankings)
    for result in results:
        result["found"][0] -= 1
    assert all(bench.faults(results))


def test_outputs_share_rows_only_if_they_move_together():
    assert [set(ranking.layouts) for ranking in bench_of(detectors.TwoLists).samples[-1].rankings] == [
        {"output_0", "output_1"},
        {"output_2", "output_3"},
    ]
    assert [len(ranking.layouts) for ranking in bench_of(SortedApart).samples[-1].rankings] == [3]
    assert "first_cells" not in bench_of(detectors.Labelled).samples[-1].rankings[0].layouts
    assert bench_of(detectors.Transposed).samples[-1].rankings[0].layouts == {"output": RowLayout(lead=1, axis=2)}


def test_a_ranking_that_moves_no_rows_costs_one_run_and_allows_nothing():
    model = Experts()
    x = torch.randn(2, 30, 16)
    runs = []

    def run():
        runs.append(None)
        return in_fp32(model, x)

    samples = [Sample({}, in_fp32(model, x))] * 3
    assert with_rankings(samples, [Reruns(run, run)] * 3, "fp16") is samples
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("compute", "has_ranking"),
    [
        (lambda x: torch.where(x > 0, x, x.amax()).argmax(1)[:2], False),
        (lambda x: x[x[:, 0] > 0], True),
        (lambda x: torch.where(x > 0), True),
        (lambda x: x.argsort(), True),
    ],
)
def test_only_a_model_that_ranks_or_selects_is_searched(compute, has_ranking):
    with Watch() as watch:
        compute(torch.randn(4, 4))
    assert watch.has_ranking == has_ranking


def test_on_other_examples_diff_pairs_rows_only_as_far_as_stored_ties_reach():
    bench = bench_of(detectors.Labelled)
    rankings = [ranking for sample in bench.samples for ranking in sample.rankings]
    x = torch.randn(2, 2000, 16, generator=torch.Generator().manual_seed(1))
    old = in_fp32(bench.model, x)
    new = in_fp16(bench.model, x)

    def rows_that_differ(outputs):
        return int((np.abs(outputs["where"] - old["where"]).max(-1) > 0.01).sum())

    assert rows_that_differ(new) > 8
    assert rows_that_differ(by_likeness(old, new, rankings)) <= 4
    backwards = {name: np.flip(value, 1) if name in rankings[0].layouts else value for name, value in old.items()}
    assert rows_that_differ(by_likeness(old, backwards, rankings)) > 50


def test_samples_that_are_thinned_and_stored_are_matched_as_before(tmp_path, monkeypatch):
    bench = bench_of(Wide)
    monkeypatch.setattr(sample_budget, "BUDGET", 200_000)
    path = tmp_path / "samples.safetensors"
    write_samples(path, sample_budget.with_small_outputs(bench.samples))
    assert path.stat().st_size < 220_000
    stored = dataclasses.replace(bench, samples=read_samples(Span.of(path)))
    assert stored.samples[-1].rankings[0].layouts["output"].stride > 1
    results = bench.results()
    assert not any(stored.faults(results))
    for result in results:
        result["output"][0, 7, 1] = np.nan
    assert all(stored.faults(results))


def test_the_masks_of_photos_are_not_searched_for_rows():
    def run():
        pytest.fail("a run under the search keeps each class's score for each pixel")

    samples = [Sample({"image": np.zeros((1, 4, 6, 3), np.uint8)}, {"labels": np.ones((1, 4, 6), np.int32)})]
    assert with_rankings(samples, [Reruns(run, run)], "fp16") is samples
