"""One pass over the calibration part: what the bundle takes, what each layer reads, and the search's reference."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.contract.formats import Choices
from pipeline.data.batches import Batch, Data
from pipeline.measures.comparison import Outputs
from pipeline.quality.evaluation import EvaluatedModel, without_unfit
from pipeline.quantize.layers import Layer, observed_layers

_LEAST_CHOOSING = 4
#: For the outputs that are kept. Those of further batches are computed anew each time.
_REFERENCE_BYTES = 1 << 30


@dataclass(frozen=True)
class Calibrated:
    layers: Sequence[Layer]
    #: GPTQ fits the batches that it saw, so others choose the formats.
    fitted: Sequence[Batch]
    choosing: Sequence[Batch]
    #: For the first of `choosing`, each example's outputs in fp32.
    references: Sequence[Sequence[Outputs]]
    #: By cause, how many examples the bundle does not take.
    unfit: Mapping[str, int]


def calibrate(model: EvaluatedModel, graphs: Mapping[str, Path], data: Data, choices: Choices) -> Calibrated:
    """Run the model on the calibration part, and watch the layers of the components that have `graphs`.

    Raises:
        InputError: Too many examples are skipped.
    """
    found = _one_pass(model, graphs, data.calibration, choices)
    if not found.unfit:
        return found
    taken = {id(batch) for batch in (*found.choosing, *found.fitted)}
    batches = [batch for batch in data.calibration if id(batch) in taken]
    fit = without_unfit(dataclasses.replace(data, held_out=()), batches, [], found.unfit)
    # A batch that failed midway has left its values in the statistics.
    return dataclasses.replace(_one_pass(model, graphs, fit.calibration, choices), unfit=found.unfit)


def _one_pass(
    model: EvaluatedModel, graphs: Mapping[str, Path], batches: Sequence[Batch], choices: Choices
) -> Calibrated:
    # A spread needs several examples.
    count = max(len(batches) // 3, min(len(batches) // 2, _LEAST_CHOOSING))
    unfit: collections.Counter[str] = collections.Counter()
    layers, fitted = observed_layers(model, graphs, model.taken(batches[count:], unfit), choices)
    choosing = []
    references = []
    size = 0
    for batch, outputs in model.taken(batches[: max(count, 1)], unfit):
        choosing.append(batch)
        size += sum(array.nbytes for example in outputs for array in example.values())
        if size <= _REFERENCE_BYTES:
            # Copies, since a row is a view of all its batch's outputs, and a model may reuse a buffer.
            references.append([_copied(example) for example in outputs])
    return Calibrated(layers, fitted, choosing, references, dict(unfit))


def _copied(outputs: Outputs) -> Outputs:
    return {name: array.copy() for name, array in outputs.items()}
