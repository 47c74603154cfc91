"""A model's samples with their near ties, and results to match with them, without a build."""

import copy
import functools
from dataclasses import dataclass

import torch

from pipeline import compare
from pipeline.export import precision
from pipeline.export.ranking.reruns import Reruns
from pipeline.export.ranking.search import with_rankings
from pipeline.store.samples import Sample
from pipeline.verify.gate import Measured, make_gate
from pipeline.wiring.structure import flatten_result

ARGUMENTS = {"x": {"tensor": "x"}}


def in_fp32(model, x):
    with torch.no_grad():
        return precision.stored(flatten_result(model(x))[0])


def in_fp16(model, x):
    return precision.stored(precision.replay_narrow(copy.deepcopy(model).half(), "fp16", ARGUMENTS, {"x": x.half()}))


@dataclass
class Bench:
    model: torch.nn.Module
    inputs: list
    samples: list

    @classmethod
    def of(cls, kind, lengths=(300, 2000, 2000, 4000), search=with_rankings):
        torch.manual_seed(0)
        model = kind().eval()
        inputs = [torch.randn(2, length, 16) for length in lengths]
        reruns = [Reruns(functools.partial(in_fp32, model, x), functools.partial(in_fp16, model, x)) for x in inputs]
        return cls(model, inputs, search([Sample({}, in_fp32(model, x)) for x in inputs], reruns, "fp16"))

    @functools.cached_property
    def gate(self):
        """With the limits that PyTorch's own run in fp16 sets."""
        floors = compare.noise_floors([sample.outputs for sample in self.samples])
        least = make_gate("fp16", floors, [], {})
        own = [
            least.measure_against({}, in_fp16(self.model, x), sample)
            for x, sample in zip(self.inputs, self.samples, strict=True)
        ]
        return make_gate("fp16", floors, own, {})

    def results(self):
        """As an engine gives them, which rounds in a way of its own: here, only the weights and the inputs."""
        rounded = copy.deepcopy(self.model).half().float()
        return [in_fp32(rounded, x.half().float()) for x in self.inputs]

    def measured(self, results) -> list[Measured]:
        return [self.gate.measure_against({}, *pair) for pair in zip(results, self.samples, strict=True)]

    def faults(self, results):
        """For each sample by itself."""
        return [self.gate.fault([call]) for call in self.measured(results)]
