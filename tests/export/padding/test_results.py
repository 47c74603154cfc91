"""Outputs whose size depends on values, through a whole build."""

import numpy as np
import pytest
import torch

from pipeline import load_bundle
from pipeline.config import load_config
from pipeline.contract.tensors import Padding, TensorSpec
from pipeline.errors import InputError, StageError, VerificationError
from pipeline.export.padding import calls
from pipeline.family import registry
from pipeline.runtime.contents import open_bundle
from pipeline.runtime.triton.repository import write_repository
from tests.export.program import models
from tests.export.workbench import Formula, run_module
from tests.runtime.triton.servers import InProcess, Refused, load_schema


def batch(batch_size):
    return {"x": torch.randn(batch_size, 10, 6)}


def above(model, x, threshold=1.0):
    scores = model.mix(x)[..., 0] + x[..., 0]
    keep = scores > threshold
    return {"rows": x[keep], "scores": scores[keep], "total": scores.sum()}


def built(folder, function, **settings):
    torch.manual_seed(0)
    return run_module(folder, Formula(function), batch, {}, **{"engine": False, "max_results": 16, **settings})


@pytest.fixture(scope="module")
def thresholded(tmp_path_factory):
    return built(tmp_path_factory.mktemp("thresholded"), above)


def test_the_key_reaches_the_workers(tmp_path):
    model = {"factory": f"{__name__}:Selecting", "sample": f"{__name__}:batch"}
    source = registry.locate(*load_config({"model": model, "max_results": 7}, cwd=tmp_path))
    assert source.config.max_results == 7


def test_the_metadata_names_the_padded_outputs_and_their_count(thresholded):
    assert thresholded.metadata["schema_version"] == 3
    assert thresholded.specs["model"].outputs == (
        TensorSpec("rows", "float32", (16, 6), Padding(0, "count")),
        TensorSpec("scores", "float32", (16,), Padding(0, "count")),
        TensorSpec("total", "float32", ()),
        TensorSpec("count", "int64", (1,)),
    )


def test_callers_get_the_true_rows_or_none_and_never_a_cut(thresholded):
    x = torch.zeros(2, 10, 6)
    with load_bundle(thresholded.folder / "out/engines") as bundle:
        assert [tensor.name for tensor in bundle.outputs] == ["rows", "scores", "total"]
        for run in (bundle.run, bundle["model"].run):
            for count in (0, 3, 16):
                x[..., 0] = torch.where(torch.arange(20).view(2, 10) < count, 50, -50)
                expected = thresholded.subject.model(x=x)
                actual = run({"x": x.numpy()})
                assert actual.keys() == expected.keys()
                assert actual["rows"].shape == (count, 6)
                np.testing.assert_allclose(actual["scores"], expected["scores"].detach(), rtol=1e-5)
            with pytest.raises(InputError, match=r"(?s)has 20 results.*max_results: 16.*`max_results: 20`"):
                run({"x": np.abs(x.numpy())})
    thresholded.assert_matches()


def test_tritons_ensemble_gives_padded_rows_with_their_count_and_refuses_more(thresholded, tmp_path):
    write_repository(open_bundle(thresholded.folder / "out/engines"), tmp_path, "peaks-")
    server = InProcess(tmp_path, load_schema())
    x = np.zeros((2, 10, 6), np.float32)
    x[..., 0] = np.where(np.arange(20).reshape(2, 10) < 3, 50, -50)
    outputs = server.infer("peaks-ensemble", {"x": x})
    assert outputs["count"].tolist() == [3]
    assert outputs["rows"][:, 0].tolist() == [50] * 3 + [0] * 13
    with pytest.raises(Refused, match="has 20 results, but was built with max_results: 16"):
        server.infer("peaks-ensemble", {"x": np.abs(x)})


@pytest.mark.slow
def test_a_sample_with_too_many_results_is_refused(tmp_path):
    with pytest.raises(InputError, match="has 20 results for one of its samples, but max_results is 16"):
        built(tmp_path, lambda model, x: above(model, x, -100.0))


def test_samples_that_select_nothing_do_not_hide_a_fault(tmp_path, monkeypatch):
    def ranked(model, x):
        return above(model, x, 100.0)["scores"].flip(0)

    monkeypatch.setitem(calls.RULES, "flip", lambda call: call.operand().tensor)
    with pytest.raises(VerificationError, match="where each selection is made to give rows"):
        built(tmp_path, ranked)


def centred(fallback):
    def function(_, x):
        rows = x[x[..., 0] > -0.3]
        if len(rows) == 0:
            return x.new_zeros(0, 6)
        rows = rows[rows[:, 1] > 0]
        if not rows.numel():
            return x.new_zeros(fallback, 6)
        return rows - rows.max()

    return function


@pytest.mark.slow
def test_a_branch_for_no_results_builds_for_rtx(tmp_path):
    exported = built(tmp_path, centred(0), engine=True)
    assert exported.runs["model"].run({"x": np.full((2, 10, 6), -1, np.float32)})["output"].shape == (0, 6)


def test_a_branch_that_gives_something_else_for_no_results_is_refused(tmp_path):
    with pytest.raises(StageError, match=r"(?s)Where it finds nothing.*if not rows.numel\(\)"):
        built(tmp_path, centred(1))


def test_what_fails_on_no_rows_outside_a_branch_is_not_made_up(tmp_path):
    def function(_, x):
        first = x[x[..., 0] > 0]
        second = x[x[..., 1] > 0]
        return first / second.max() if len(first) else first

    with pytest.raises(VerificationError, match="no result in PyTorch"):
        built(tmp_path, function, max_results=20)


def by_column(*, stops):
    def function(_, x):
        found = [x.new_zeros(0, 6)]
        for column in range(2):
            rows = x[x[..., column] > -0.5]
            if len(rows) == 0 and stops:
                break
            if len(rows) == 0:
                continue
            found.append(rows)
        return torch.cat(found)

    return function


def test_a_loop_that_stops_at_the_first_empty_selection_is_refused(tmp_path):
    with pytest.raises(StageError, match=r"(?s)Where it finds nothing.*and stops"):
        built(tmp_path, by_column(stops=True), max_results=200)


@pytest.mark.slow
def test_a_loop_that_skips_empty_selections_builds(tmp_path):
    built(tmp_path, by_column(stops=False), max_results=200).assert_matches()


def test_without_the_key_the_refusal_gives_its_line(tmp_path):
    with pytest.raises(StageError, match="Add the line `max_results: 300`"):
        built(tmp_path, centred(0), max_results=None)


class Selecting(torch.nn.Module):
    def forward(self, x):
        return x[x[..., 0] > 0.5]


@pytest.mark.slow
def test_a_program_goes_on_from_a_components_padded_rows(tmp_path):
    def function(model, x):
        rows = model.step(model.mix(x))
        torch._check(rows.shape[0] != 19)
        return {"sums": rows.sum(1), "best": rows[rows[:, 1] > 0]}

    settings = {"layers": {"step": Selecting()}, "max_results": 19}
    exported = models.build(tmp_path, function, batch, {}, **settings)
    program = models.program_in(exported)
    assert [tensor.padding for tensor in program.outputs] == [Padding(0, "count"), Padding(0, "count_1"), None, None]
    model = exported.subject.model
    towards = model.mix.weight[0].detach() * 100
    with load_bundle(tmp_path / "out/engines") as bundle, torch.no_grad():

        def inputs(count):
            return torch.randn(2, 10, 6) + towards * torch.where(torch.arange(20).view(2, 10, 1) < count, 1, -1)

        for x in map(inputs, (0, 6)):
            actual = bundle.run({"x": x.numpy()})
            for name, tensor in model(x=x).items():
                np.testing.assert_allclose(actual[name], tensor, rtol=1e-4, atol=1e-4, strict=True)
        with pytest.raises(InputError, match="checks fails"):
            bundle.run({"x": inputs(19).numpy()})
        with pytest.raises(InputError, match="step has 20 results"):
            bundle.run({"x": inputs(20).numpy()})


@pytest.mark.slow
def test_a_program_that_branches_on_a_components_rows_is_compared_without_any(tmp_path):
    def function(model, x):
        rows = model.step(model.mix(x))
        return rows * 2 if len(rows) else x.new_ones(1, 6)

    exported = models.build(tmp_path, function, batch, {}, layers={"step": Selecting()}, max_results=20)
    assert "Where it finds nothing" in models.program_in(exported).reason
