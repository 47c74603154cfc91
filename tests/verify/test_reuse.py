"""A build runs a component no more often than its checks need, and those still catch what they caught."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.compare import Errors
from pipeline.contract.files import Span
from pipeline.errors import VerificationError
from pipeline.export import sample_budget, sampling
from pipeline.store.samples import Sample, read_samples
from pipeline.verify.gate import Measured, make_gate, widened
from pipeline.verify.whole import verify_whole
from tests.export.workbench import Formula, run_module

#: The lengths at which a model with the workbench's axis is sampled.
LENGTHS = [1, 2, 5, 13, 24]


def wrong_at(length, value, factor):
    """A graph's fault at one length: PyTorch does not have it."""
    if not torch.compiler.is_exporting():
        return value
    return value * torch.where(value.new_ones(value.shape[1]).sum() == length, factor, 1.0)


@pytest.fixture
def measured_lengths(monkeypatch):
    """The lengths at which the export's proof asks for PyTorch's own error in fp32."""
    lengths = []
    measure = sampling.with_rounding_error

    def noting(spec, module, floors, sample):
        lengths.append(sample.inputs["x"].shape[1])
        return measure(spec, module, floors, sample)

    monkeypatch.setattr(sampling, "with_rounding_error", noting)
    return lengths


@pytest.mark.parametrize(
    ("own", "asked", "passes"),
    [([0, 2e-4, 0], [1], True), ([0, 0, 2e-4], [1, 0, 2], True), ([5e-5] * 3, [1, 0, 2], False)],
)
def test_a_gate_that_is_widened_call_by_call_judges_as_one_from_all_calls(own, asked, passes):
    def measured(relative):
        return Measured({}, {"y": Errors(relative)})

    def own_errors_in(index):
        indices.append(index)
        return [measured(own[index])]

    indices = []
    calls = [measured(1e-6), measured(4e-4), measured(1e-6)]
    gate = widened(make_gate("fp32", {"y": 0.0}, [], {}), calls, own_errors_in, {})
    from_all = make_gate("fp32", {"y": 0.0}, list(map(measured, own)), {})
    assert indices == asked
    assert (gate.fault(calls) is None) == (from_all.fault(calls) is None) == passes


def test_a_sound_graph_in_bf16_is_proven_without_pytorchs_own_error_in_fp32(tmp_path, measured_lengths):
    run_module(tmp_path, Formula(lambda model, x: model.mix(x)), engine=False, precision="bf16")
    assert measured_lengths == []


@pytest.mark.parametrize("length", [1, 24])
def test_a_fault_at_one_end_that_bf16_would_hide_fails_the_proof(tmp_path, measured_lengths, length):
    model = Formula(lambda model, x: wrong_at(length, model.mix(x), 1.0005))
    with pytest.raises(VerificationError, match=f"length={length}: .*limit of 0.0001"):
        run_module(tmp_path, model, engine=False, precision="bf16")
    assert measured_lengths[0] == length


def test_the_proof_widens_its_limits_at_the_one_call_that_magnifies_rounding(tmp_path, measured_lengths, monkeypatch):
    def sample(batch_size, length):
        return {"x": torch.randn(batch_size, length, 6) * (300 if length == 24 else 1)}

    monkeypatch.setattr(sample_budget, "BUDGET", 2000)
    run_module(tmp_path, Formula(lambda model, x: wrong_at(24, x.sin(), 1.0002)), sample, engine=False)
    assert measured_lengths == [24]


def test_a_call_that_repeats_is_stored_once_and_every_other_is_kept(tmp_path):
    def sample(batch_size, length):
        return {"x": torch.randn(batch_size, length, 6), "y": torch.full((batch_size, 6), float(length == 24))}

    def function(model, x, y):
        return model.mix(x) + model.fixed(y)[:, None]

    model = Formula(function, fixed=nn.Linear(6, 6))
    specs = run_module(tmp_path, model, sample, components=["mix", "fixed"], engine=False).specs
    stored = {name: read_samples(Span.of(tmp_path / spec.samples)) for name, spec in specs.items()}
    assert {sample.inputs["input"].shape[1] for sample in stored["mix"]} >= set(LENGTHS)
    assert collections.Counter(sample.inputs["input"].max() for sample in stored["fixed"]) == {0: 1, 1: 1}


def test_a_fault_in_the_one_call_that_differs_from_those_that_repeat_is_caught(tmp_path):
    def sample(batch_size, length):
        return {"x": torch.randn(batch_size, length, 6), "y": torch.full((batch_size, 6), float(length == 24))}

    class WrongForOnes(nn.Module):
        def forward(self, y):
            return 1 + y * (1 + torch.compiler.is_exporting())

    model = Formula(lambda model, x, y: model.mix(x) + model.fixed(y)[:, None], fixed=WrongForOnes())
    with pytest.raises(VerificationError, match="fixed does not match PyTorch"):
        run_module(tmp_path, model, sample, components=["mix", "fixed"], engine=False)


def test_a_result_is_not_taken_for_another_because_their_inputs_are_the_same():
    inputs = {"x": np.ones(3, np.float32)}
    first, changed, again = (Sample(inputs, {"y": np.full(3, value, np.float32)}) for value in (1, 2, 1))
    assert [sample.outputs["y"][0] for sample in sampling._distinct([first, changed, again])] == [1, 2]


@pytest.mark.parametrize("length", [1, 24])
def test_faint_wrong_wiring_at_one_end_is_not_taken_for_rounding(tmp_path, length):
    """The caller reads what the component changed in place, which no engine would do."""

    class Nudges(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(1.002 if x.shape[1] == length else 1.0))

    model = Formula(lambda model, x: model.first(x) + x, first=Nudges(6, 6))
    with pytest.raises(VerificationError, match=f"the whole model divided into components.* at length={length}:"):
        run_module(tmp_path, model, components=["first"], engine=False, precision="bf16")


@pytest.mark.parametrize("length", [1, 24])
def test_an_engine_that_is_wrong_at_one_end_fails_the_whole_model(tmp_path, length):
    exported = run_module(tmp_path, Formula(lambda model, x: model.mix(x).tanh()), components=["mix"], engine=False)

    def compare(factor):
        def run(inputs):
            output = exported.runs["mix"](inputs)["output"]
            return {"output": output * (factor if output.shape[1] == length else 1)}

        plan = [{"length": size} for size in LENGTHS]
        verify_whole(exported.subject, exported.metadata, exported.specs, {"mix": run}, plan, 0)

    compare(1)
    with pytest.raises(VerificationError, match=f"components attached.* at length={length}:"):
        compare(1.001)
