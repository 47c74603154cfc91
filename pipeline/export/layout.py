"""What a trace finds besides its graph."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.contract.tensors import TensorSpec
from pipeline.export.guards import Probe
from pipeline.export.weights import Slot


@dataclass(frozen=True)
class Layout:
    outputs: tuple[TensorSpec, ...]
    #: Where each weight lies in the side file.
    slots: list[Slot]
    #: The sizes at which the graph is still to be compared with PyTorch.
    probes: list[Probe]
    #: For each line of the model's code, the names of its nodes. The graph does not hold them.
    lines: dict[str, list[str]]
