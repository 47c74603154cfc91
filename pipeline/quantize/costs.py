"""What each group of layers costs in quality: how far the outputs move when it alone is quantized."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from pipeline.pace import counted
from pipeline.quantize.layers import Layer

#: Each layer's format; `None` leaves it unquantized.
Choice = Mapping[Layer, str | None]
Group = tuple[Layer, ...]
_Key = tuple[Group, tuple[str | None, ...]]

#: The multiplications for measuring each layer's cost once. A larger model is measured in groups of neighbours.
_WORK = 1e13
#: Those for estimating all costs. A group is measured on more batches only once it is about to be widened.
_ESTIMATING_WORK = 2e12
_LEAST_GROUPS = 32
_MOST_PROBES = 8


class Costs:
    """Each is computed once.

    Args:
        layers: Those that the search may widen, in the model's order.
        work: The multiplications of one batch.
        batches: How many there are.
        cost_of: The error with only these layers quantized, on so many batches.
    """

    def __init__(
        self, layers: Sequence[Layer], work: float, batches: int, cost_of: Callable[[Choice, int], float]
    ) -> None:
        passes = _WORK / max(work, 1)
        self._probes = min(max(int(passes / max(len(layers), 1)), 1), _MOST_PROBES, batches)
        size = math.ceil(len(layers) / max(passes / self._probes, _LEAST_GROUPS)) or 1
        self._groups = [tuple(layers[start : start + size]) for start in range(0, len(layers), size)]
        affordable = int(_ESTIMATING_WORK / max(work * len(self._groups), 1))
        self._few_probes = min(max(affordable, 1), self._probes)
        self._cost_of = cost_of
        self._estimated: dict[_Key, float] = {}
        self._measured = self._estimated if self._few_probes == self._probes else {}

    def known(self, choice: Choice) -> dict[Group, float]:
        """For each group that has a quantized layer: its measured cost, or else an estimate on the same scale."""
        keys = [_key(group, choice) for group in self._groups if any(choice[layer] for layer in group)]
        for key in counted([key for key in keys if key not in self._estimated], "groups of layers measured"):
            self._estimated[key] = self._cost(key, self._few_probes)
        # The first batches may be more or less sensitive than the rest, and then they are so for all layers.
        both = [key for key, cost in self._measured.items() if 0 < cost * self._estimated[key] < math.inf]
        ratios = sorted(self._measured[key] / self._estimated[key] for key in both)
        ratio = ratios[len(ratios) // 2] if ratios else 1.0
        return {key[0]: self._measured.get(key, self._estimated[key] * ratio) for key in keys}

    def refine(self, group: Group, choice: Choice) -> bool:
        """Measure a group of `known` in full. Returns whether its cost was only an estimate until now."""
        key = _key(group, choice)
        if key in self._measured:
            return False
        self._measured[key] = self._cost(key, self._probes)
        return True

    def _cost(self, key: _Key, batches: int) -> float:
        cost = self._cost_of(dict(zip(*key, strict=True)), batches)
        return math.inf if math.isnan(cost) else cost


def _key(group: Group, choice: Choice) -> _Key:
    return group, tuple(choice[layer] for layer in group)
