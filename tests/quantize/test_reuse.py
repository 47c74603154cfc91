"""A quantized build runs no example more often than it must, and finds the costly layers from few passes."""

import collections

import pytest
import torch

from pipeline.quality.evaluation import EvaluatedModel
from pipeline.quantize import calibration, costs, search
from pipeline.quantize.layers import Layer
from tests.export.workbench import Formula
from tests.quantize.models import WIDTH, labelled, manifest, quantized, stack


def with_refused():
    """The model refuses three, and only after its layers have seen them."""
    examples = labelled()
    for example in examples[:3]:
        example["x"] *= 1e6
    return examples


def test_each_example_of_the_calibration_part_runs_once_in_fp32(tmp_path, monkeypatch):
    passes = collections.Counter()
    outputs = EvaluatedModel.outputs

    def counting(model, batches, runs=None):
        passes.update(batch.examples[0]["label"] for batch in batches)
        return outputs(model, batches, runs)

    monkeypatch.setattr(EvaluatedModel, "outputs", counting)
    quantized(tmp_path, stack(1), "int8-weights", data="labelled")
    # Those that choose the formats also run quantized. The held-out ones run divided, untouched and in the bundle.
    # The first of either part runs once more, to see whether the model ranks its outputs.
    assert collections.Counter(passes.values()) == {1: 27, 2: 12, 3: 20, 4: 1}


def test_refused_examples_are_counted_and_leave_no_trace_in_the_scales(tmp_path, monkeypatch):
    def forward(model, x):
        result = model.mix(x=x)
        torch._assert_async(x.abs().max() < 1e3)
        return result

    monkeypatch.setattr(calibration, "_REFERENCE_BYTES", 5 * 8 * WIDTH * 4)
    quantized(tmp_path, Formula(forward, mix=stack(1)), "int8", data=f"{__name__}:with_refused", least=0.9)
    assert sum(manifest(tmp_path)["quality"]["skipped"].values()) == 3


@pytest.mark.parametrize("first_batch", [0.01, 1, 100])
def test_a_large_models_costliest_layers_are_found_from_estimates(first_batch):
    weight = torch.zeros(WIDTH, WIDTH)
    layers = [
        Layer("model", str(index), [], weight, torch.float32, False, "int8-weights", None) for index in range(200)
    ]
    true = {layer: 20.0 if index % 20 == 7 else 1 + index / 1000 for index, layer in enumerate(layers)}
    passes = []

    def cost_of(choice, batches):
        passes.append(batches)
        return sum(true[layer] for layer in choice) * (1 if batches == 8 else first_batch)

    widened = search._widened(dict.fromkeys(layers, "int8-weights"), costs.Costs(layers, 4e9, 100, cost_of))
    assert [true[layer] for layer in layers if widened[layer] is None] == [20] * 5
    assert sum(passes) < 8 * len(layers) / 3
