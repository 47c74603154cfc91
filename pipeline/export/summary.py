"""What running a model shows of it. This does not import torch."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.contract.components import ComponentSpec
from pipeline.contract.profiles import AxisRange
from pipeline.contract.program import NoProgram
from pipeline.contract.state import StreamState


def whole_samples_file(component: str) -> str:
    """Kept in the cache where a bundle's samples are thinned, or carry the errors of a narrow precision."""
    return f"{component}.whole.safetensors"


@dataclass(frozen=True)
class ComponentSummary:
    spec: ComponentSpec
    #: A digest of its layers and attributes, without the values of its weights.
    structure: str
    #: The axes whose sizes follow from other axes.
    derived: list[str]
    #: The shapes of its inputs in each stored sample.
    shapes: list[dict[str, list[int]]]
    #: Whether the batch is dynamic, and no row of it was seen to affect another.
    has_independent_rows: bool
    parameters: int
    #: The outputs that show nothing in any sample, as those of a detector that finds nothing.
    blank_outputs: list[str]


@dataclass(frozen=True)
class ModelSummary:
    components: dict[str, ComponentSummary]
    ranges: dict[str, AxisRange]
    #: The axes that `sample` takes.
    sampled_axes: list[str]
    batch_size: int
    has_dynamic_batch: bool
    precision: str
    #: These two go into the metadata: the entry `wiring`, and the recipe's own keys.
    wiring: dict[str, object]
    described: dict[str, object]
    #: The names of the data files that the bundle carries.
    files: list[str]
    #: The bytes of its parameters and buffers.
    size: int
    weights_digest: str
    #: The modules that compute in fp32 within a narrow component.
    wide: list[str]
    #: The `quality.keep` that those follow from.
    pins: dict[str, str]
    #: Whether the stored samples are made up, so that only the model itself can be compared on the real values.
    has_private_sample: bool
    #: Whether its family describes a call that is wider than the model's.
    is_end_to_end: bool
    #: Why its family says that it can have no program.
    no_program: NoProgram | None
    #: If the config declares state.
    state: StreamState | None = None

    @property
    def is_undivided(self) -> bool:
        """Whether its one component is the model itself."""
        return self.wiring.get("paths") == {"model": ""}
