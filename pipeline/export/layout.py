"""What a trace finds besides its graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipeline.contract.tensors import TensorSpec
from pipeline.export.guards import Probe
from pipeline.export.input_checks import InputChecks
from pipeline.export.weights import Slot


@dataclass(frozen=True)
class Selections:
    """What verification needs to know of a graph whose selected rows are padded."""

    #: For the node of each mask that selects rows, the line of the model's code.
    lines: dict[str, str] = field(default_factory=dict)
    #: The lines that ask whether anything was found. The graph has only their sides for "yes".
    branches: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    outputs: tuple[TensorSpec, ...]
    #: Where each weight lies in the side file.
    slots: list[Slot]
    #: The sizes at which the graph is still to be compared with PyTorch.
    probes: list[Probe]
    #: For each line of the model's code, the names of its nodes. The graph does not hold them.
    lines: dict[str, list[str]]
    checks: InputChecks
    #: For the node of each `torch.cond` on a tensor, how many others it lies within.
    branches: dict[str, int] = field(default_factory=dict)
    selections: Selections = field(default_factory=Selections)
