"""A detector that finds nothing in its samples is still compared on boxes, labels and scores."""

import logging

import numpy as np
import pytest
import torch

from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.protocol import LoadOptions
from pipeline.errors import EnginesmithError, VerificationError
from pipeline.measures.blank import blank_outputs
from pipeline.runtime.contents import open_bundle
from pipeline.store.samples import read_samples
from pipeline.verify.target import replay_program
from tests.export.ranking import detectors
from tests.export.workbench import run_module

CELLS = {"length": {"min": 200, "opt": 200, "max": 200}}


class Shy(detectors.Head):
    """No score comes near its threshold."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.score.bias.data -= 12

    def forward(self, x):
        return self.score(x), self.box(x)


def best_rows(logits, boxes):
    scores, labels = logits.sigmoid().max(-1)
    scores, kept = scores.topk(20, 1)
    passes = scores > 0.8
    boxes = boxes.gather(1, kept[..., None].expand(-1, -1, 4)).sigmoid()
    return {"boxes": boxes * passes[..., None], "scores": scores * passes, "labels": labels.gather(1, kept) * passes}


def selected_rows(logits, boxes):
    scores, labels = logits[0].softmax(-1).max(-1)
    passes = scores > 0.95
    return {"boxes": boxes[0][passes], "scores": scores[passes], "labels": labels[passes]}


def background_or_class(logits, boxes):
    return torch.cat([torch.zeros_like(logits[..., :1]), logits], -1).argmax(-1)


def with_fault(found, name):
    """In the graph alone. It leaves padding as it is."""
    if torch.compiler.is_exporting():
        found[name] = found[name].flip(-1) if name == "boxes" else found[name] // 2
    return found


def with_wrong_boxes(logits, boxes):
    return with_fault(best_rows(logits, boxes), "boxes")


def with_wrong_classes(logits, boxes):
    return with_fault({"labels": background_or_class(logits, boxes)}, "labels")


class Within(Shy):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        return self.steps(*super().forward(x))


def build(folder, model, postprocess=None, **settings):
    steps = {"postprocess": f"{postprocess.__module__}:{postprocess.__name__}"} if postprocess else {}
    run_module(folder, model, detectors.cells, CELLS, **{"engine": False} | steps | settings)
    return open_bundle(folder / "out/engines")


def raised_outputs(contents):
    (sample,) = read_samples(contents.spans[contents.program.raised_samples])
    return sample.outputs


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    return build(tmp_path_factory.mktemp("shy"), Shy(), best_rows, precision="fp16")


def test_the_steps_after_the_model_are_compared_on_finds_at_the_limits_of_fp32(contents):
    assert not any(sample.outputs["scores"].any() for sample in read_samples(contents.spans[contents.program.samples]))
    assert np.count_nonzero(raised_outputs(contents)["scores"]) > 8
    for comparison in (contents.manifest.program.comparison, replay_program(contents, LoadOptions())):
        assert comparison["raised"]["limits"]["boxes"]["relative_error"] == 1e-4


@pytest.mark.parametrize("name", ["boxes", "scores", "labels"])
def test_check_fails_an_engine_that_is_wrong_only_where_it_finds_something(contents, monkeypatch, name):
    load = OnnxRuntimeBackend.load

    def faulty_load(self, spec, *rest):
        engine = load(self, spec, *rest)
        run = engine.run
        made = {value: output for output, value in contents.program.calls[-1].outputs.items()}
        if spec.name == contents.program.calls[-1].component:
            engine.run = lambda inputs: run(inputs) | {made[name]: run(inputs)[made[name]] * 2}
        return engine

    monkeypatch.setattr(OnnxRuntimeBackend, "load", faulty_load)
    with pytest.raises(VerificationError, match=f"raised so that it finds something, in '{name}'"):
        replay_program(contents, LoadOptions())


@pytest.mark.parametrize("steps", [with_wrong_boxes, pytest.param(with_wrong_classes, marks=pytest.mark.slow)])
def test_a_build_fails_where_those_steps_are_traced_wrong(tmp_path, steps):
    with pytest.raises(EnginesmithError, match="raised so that it finds something") as raised:
        build(tmp_path, Shy(), steps)
    assert raised.value.exit_code == 3


@pytest.mark.slow
def test_no_more_rows_are_raised_than_max_results_holds(tmp_path):
    contents = build(tmp_path, Shy(), selected_rows, max_results=10, batch_size=1)
    assert 0 < len(raised_outputs(contents)["scores"]) <= 10


@pytest.mark.slow
def test_a_segmenter_that_sees_only_background_is_compared_on_other_classes(tmp_path):
    assert len(np.unique(raised_outputs(build(tmp_path, Shy(), background_or_class))["output"])) == 7


def test_a_threshold_within_a_component_is_passed_with_a_raised_bias(tmp_path, caplog):
    with pytest.raises(VerificationError, match="a bias is raised so that it finds something, in 'boxes'"):
        build(tmp_path / "wrong", Within(with_wrong_boxes))
    with caplog.at_level(logging.WARNING):
        contents = build(tmp_path / "sound", Within(best_rows))
    assert "also compared with a raised bias" in caplog.text
    assert contents.manifest.verification == "engine"


def test_only_an_answer_that_shows_nothing_is_blank():
    labels = np.zeros(3, int)
    assert blank_outputs([{"scores": np.zeros(3), "labels": labels}, {"scores": np.zeros(0), "labels": labels}])
    assert blank_outputs([{"mask": labels + 2}]) == ["mask"]
    assert not blank_outputs([{"scores": np.array([0.9, 0, 0]), "labels": labels, "scale": np.full(1, 0.5)}])
