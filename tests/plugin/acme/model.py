"""A model whose heavy part is a method, so that no list of submodules can name it."""

import json

from safetensors.torch import load_file
from torch import nn


class Refiner(nn.Module):
    def __init__(self, rounds):
        super().__init__()
        self.rounds, self.up, self.down = rounds, nn.Linear(4, 8), nn.Linear(8, 4)

    @classmethod
    def from_folder(cls, folder):
        model = cls(**json.loads((folder / "acme.json").read_text()))
        model.load_state_dict(load_file(folder / "weights.safetensors"))
        return model

    def step(self, signal):
        return self.down(self.up(signal).tanh())

    def refine(self, signal):
        for _ in range(self.rounds):
            signal = signal + self.step(signal) / self.rounds
        return signal


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, signal):
        return self.model.step(signal)
