"""Whether a server may put the requests of several callers into one batch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from pipeline import compare
from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import BATCH
from pipeline.export import precision
from pipeline.export.recording import Recorded
from pipeline.export.reference import replay


def rows_are_independent(spec: ComponentSpec, module: nn.Module, calls: Sequence[Recorded]) -> bool:
    """Whether the first, middle and last row of every call give alone what they gave in it, at the limits of fp32."""
    if any(each.shape[:1] != (BATCH,) or BATCH in each.shape[1:] for each in (*spec.inputs, *spec.outputs)):
        return False
    batches = [(len(call.inputs[spec.inputs[0].name]), call) for call in calls]
    if all(size > 1 for size, _ in batches):
        return False  # The engine takes no single row.
    limits, floors = (
        compare.limits_for("fp32"),
        compare.noise_floors([precision.stored(each.outputs) for each in calls]),
    )
    for size, call in batches:
        for row in {0, size // 2, size - 1} if size > 1 else ():
            inputs, expected = (
                {name: tensor[row : row + 1] for name, tensor in side.items()} for side in (call.inputs, call.outputs)
            )
            alone = precision.stored(replay(module, call.arguments, inputs))
            for name, value in precision.stored(expected).items():
                if limits.breach(compare.measure(alone[name], value, floors[name], strict=True)):
                    return False
    return True
