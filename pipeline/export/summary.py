"""What running a model shows of it. This does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange


@dataclass(frozen=True)
class ComponentSummary:
    spec: ComponentSpec
    #: A digest of its layers and attributes, without the values of its weights.
    structure: str
    #: The axes whose sizes follow from other axes.
    derived: list[str]
    #: The shapes of its inputs in each stored sample.
    shapes: list[dict[str, list[int]]]
    parameters: int


@dataclass(frozen=True)
class ModelSummary:
    components: dict[str, ComponentSummary]
    ranges: dict[str, AxisRange]
    #: The axes that `sample` takes.
    sampled_axes: list[str]
    batch_size: int
    precision: str
    #: These two go into the metadata: the entry `wiring`, and the recipe's own keys.
    wiring: dict[str, Any]
    described: dict[str, Any]
    #: The bytes of its parameters and buffers.
    size: int
    weights_digest: str
