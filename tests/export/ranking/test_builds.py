"""Detectors through the real steps: sound ones build, and an engine with a planted fault does not pass."""

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.backends.protocol import LoadOptions
from pipeline.errors import VerificationError
from pipeline.runtime.contents import open_contents
from pipeline.runtime.diff_run import on_samples
from pipeline.store.samples import read_samples
from pipeline.verify.replay import verify_component
from tests.export.ranking import detectors, faults
from tests.export.ranking.rt_detr import small_rt_detr
from tests.export.workbench import Formula, run_module
from tests.support import enginesmith, imported_by

CELLS = {"length": {"min": 400, "opt": 1000, "max": 3000}}


def build(folder, model, **settings):
    return run_module(folder, model, detectors.cells, CELLS, **settings)


def seeded(kind):
    torch.manual_seed(0)
    return kind()


class Divided(nn.Module):
    """The ranking lies after the component, and so in a graph of the program."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(16, 16)
        self.head = detectors.Labelled()

    def forward(self, x):
        return self.head(self.body(x) * 2)


class Faulty(detectors.BestBoxes):
    """Its graph in fp16 has a fault that neither PyTorch nor the graph in fp32 has."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        rows = super().forward(x)
        if not (torch.compiler.is_exporting() and x.dtype == torch.float16):
            return rows
        # Where each element comes from, and what is added to it.
        sources = np.arange(1.0, 251).reshape(50, 5)
        changed = sources.copy()
        self.fault(changed[:, :3], changed[:, 4], changed[:, 3])
        is_moved = np.isin(changed, sources) & (self.fault is not faults.wrong_label)
        moved = rows.flatten(1)[:, torch.tensor(np.where(is_moved, changed, sources) - 1).long()]
        return moved + torch.tensor(0.05 * (~is_moved & (changed != sources))).half()


@pytest.fixture(scope="module")
def in_half(tmp_path_factory):
    return build(tmp_path_factory.mktemp("half"), seeded(detectors.Labelled), precision="fp16")


def test_a_detector_builds_in_fp16_and_the_manifest_says_how_it_was_matched(in_half):
    for comparison in in_half.comparisons.values():
        assert {"where", "sure", "what"} <= set(comparison["as_sets"]["outputs"]) <= {"where", "sure", "what", "found"}
        assert comparison["as_sets"]["optional_rows"] < comparison["as_sets"]["rows"] / 10
    assert in_half.comparisons["model"]["as_sets"]["moved_rows"] > 0


def test_swaps_in_pytorchs_own_run_do_not_widen_the_limits(in_half):
    for comparison in in_half.comparisons.values():
        assert comparison["limits"]["what"] == {"relative_error": 0.001, "worst_error": 0.005}
        assert comparison["limits"]["where"]["worst_error"] < 0.02


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_an_engine_with_a_planted_fault_fails_on_the_stored_samples(in_half, fault):
    contents = open_contents(in_half.folder / "out/onnx")
    spec = contents.components["model"]

    def run(inputs):
        outputs = {name: value.copy() for name, value in in_half.runs["model"].run(inputs).items()}
        fault(outputs["where"][0], outputs["sure"][0], outputs["what"][0])
        return outputs

    samples = read_samples(contents.spans[spec.samples])
    with pytest.raises(VerificationError, match="near ties in the ranking") as raised:
        verify_component(spec, run, samples, contents.metadata.ranges_of(spec.inputs), {})
    assert raised.value.exit_code == 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_build_with_a_planted_fault_ends_with_status_3(tmp_path, fault):
    torch.manual_seed(0)
    with pytest.raises(VerificationError, match="model does not match PyTorch in 'output'") as raised:
        build(tmp_path, Faulty(fault), precision="fp16", engine=False)
    assert raised.value.exit_code == 3


def test_a_swap_that_changes_more_than_the_order_is_refused_with_the_rankings_line(tmp_path):
    def by_rank(model, x):
        kept = model.score(x).topk(50, 1).indices
        return x.gather(1, kept.expand(-1, -1, 16)) * model.ranks.weight

    torch.manual_seed(0)
    model = Formula(by_rank, score=nn.Linear(16, 1), ranks=nn.Embedding(50, 16))
    with pytest.raises(VerificationError, match=r"near ties in the topk at test_builds\.py"):
        build(tmp_path, model, precision="fp16", engine=False)


def test_values_that_underflow_fp16_are_named_as_the_cause(tmp_path):
    model = Formula(lambda model, x: model.faint(x), faint=nn.Linear(16, 4, bias=False))
    model.faint.weight.data *= 1e-8
    with pytest.raises(
        VerificationError, match=r"diverges is faint \(Linear\)\. Its values, of about \de-09, underflow"
    ):
        build(tmp_path, model, precision="fp16", engine=False)


def test_diff_does_not_count_swaps_between_fp32_and_fp16(in_half, tmp_path):
    exact = build(tmp_path, seeded(detectors.Labelled), engine=False)
    outcome = on_samples(
        open_contents(exact.folder / "out/onnx"), open_contents(in_half.folder / "out/onnx"), LoadOptions()
    )
    errors = {moved.output: moved.errors for moved in outcome.outputs}
    assert errors["what"].relative == errors["found"].relative == 0
    assert 0 < errors["where"].relative < 0.002


def test_a_ranking_between_components_is_checked_again_with_no_torch(tmp_path):
    build(tmp_path, seeded(Divided), precision="fp16", components=["body"], engine=False)
    result = enginesmith("check", tmp_path / "out", "--run", "--json").assert_ok()
    assert result.json["whole_model"]["as_sets"]["moved_rows"] > 0
    assert "torch" not in imported_by("check", tmp_path / "out", "--run")


@pytest.mark.slow
def test_a_quantized_detector_builds(tmp_path):
    exported = build(
        tmp_path,
        seeded(detectors.Queries),
        quantize="int8",
        quality={"min": 0.0},
        data="tests.export.ranking.detectors:examples",
    )
    assert exported.comparisons["model"]["as_sets"]["rows"] > 0


@pytest.mark.slow
def test_equal_scores_may_be_taken_in_any_order_in_fp32(tmp_path):
    def coarse(model, x):
        return x.gather(1, model.score(x).round().topk(20, 1).indices.expand(-1, -1, 16))

    torch.manual_seed(0)
    model = Formula(coarse, score=nn.Linear(16, 1))
    exported = run_module(tmp_path, model, detectors.cells, {"length": {"min": 30, "opt": 60, "max": 100}})
    assert exported.comparisons["model"]["as_sets"]["moved_rows"] > 0


@pytest.mark.slow
def test_a_small_rt_detr_builds_in_fp16(tmp_path):
    small_rt_detr().save_pretrained(tmp_path / "checkpoint")
    options = ("--precision", "fp16", "--backend", "tensorrt-rtx", "--cache-dir", tmp_path / "cache")
    enginesmith("build", "--model", tmp_path / "checkpoint", "-o", tmp_path / "out", *options).assert_ok()
    manifest = open_contents(tmp_path / "out").manifest
    assert {"logits", "pred_boxes"} <= set(manifest.components["model"].comparison["as_sets"]["outputs"])
