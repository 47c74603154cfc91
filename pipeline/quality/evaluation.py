"""Running the whole model on batches of the user's data: untouched, and with stand-ins for its components."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.contract.components import ComponentSpec
from pipeline.contract.metadata import Metadata
from pipeline.data.batches import Batch, Data, assert_few_skipped, digest
from pipeline.data.photos import photos_of
from pipeline.errors import EnginesmithError, InputError
from pipeline.export import precision, reference
from pipeline.export.ranking.decisions import Watch
from pipeline.export.ranking.layouts import layouts_of
from pipeline.family.installed import find_wiring
from pipeline.family.subject import Subject
from pipeline.measures.comparison import Outputs
from pipeline.measures.masks import mask_name
from pipeline.measures.objects import by_photo, holds_detections
from pipeline.measures.ranked import RankedOutputs
from pipeline.pace import counted
from pipeline.runtime.attach import Run, attached
from pipeline.runtime.component import LoadedComponent
from pipeline.wiring import structure
from pipeline.wiring.encoders import unfused

logger = logging.getLogger(__name__)

#: So many batches are searched for a list with rows enough to show that it is ranked.
_SEARCHED_BATCHES = 8
_OUT_OF_RANGE = "their batch has a size outside the ranges under `axes`, or a value that the bundle refuses"


@dataclass(frozen=True)
class EvaluatedModel:
    """A model as its bundle divides it."""

    subject: Subject
    metadata: Metadata
    specs: Mapping[str, ComponentSpec]
    seed: int
    #: The names of what the steps after the model give, once that is known to be neither boxes nor a mask.
    _other_answers: set[str] = field(default_factory=set, init=False)

    @functools.cached_property
    def in_pytorch(self) -> dict[str, Run]:
        """Each component in fp32. Like an engine, it refuses shapes outside its profile."""
        return {
            name: LoadedComponent(spec, self.metadata, _Eager(self.subject.parts[name].module, spec)).run
            for name, spec in self._in_fp32.items()
        }

    @functools.cached_property
    def _in_fp32(self) -> dict[str, ComponentSpec]:
        return {name: spec.in_fp32() for name, spec in self.specs.items()}

    def outputs(self, batches: Sequence[Batch], runs: Mapping[str, Run] | None = None) -> Iterator[Outputs]:
        """Each example's, from the untouched model or with `runs` attached. Each batch has its own fixed noise."""
        for batch in counted(batches, "batches run" if runs else "batches run in the untouched model"):
            reference.seed_everything(self.seed, "noise", digest(batch.inputs))
            inputs = self.on_device(batch)
            if runs is None:
                result = reference.call_model(self.subject, inputs)
            else:
                specs = self._in_fp32 if runs is self.in_pytorch else self.specs
                with attached(self.subject.model, find_wiring(self.subject.wiring), self.metadata, specs, runs):
                    result = reference.call_model(self.subject, inputs)
            state = self.metadata.wiring.state
            tensors, _ = structure.flatten_result(result)
            answers = {name: tensor for name, tensor in tensors.items() if not name.startswith(state)}
            yield from self._postprocessed(result, batch) or _rows(precision.stored(answers), batch)

    def ranked_outputs(self, batches: Sequence[Batch]) -> list[RankedOutputs]:
        """An example's outputs that a ranking or a threshold puts in order, unless they are detections."""
        with unfused(self.subject.model), Watch() as watch:
            first, *_ = self.outputs(batches[:1])
        if not watch.has_ranking or holds_detections(first):
            return []
        examples = (
            (batch, row, outputs)
            for batch in batches[:_SEARCHED_BATCHES]
            for row, outputs in enumerate(self.outputs([batch]))
        )
        batch, row, fullest = max(examples, key=lambda example: sum(map(np.count_nonzero, example[2].values())))
        ranks = {name: value.ndim for name, value in fullest.items()}
        found = layouts_of(fullest, lambda: list(self.outputs([batch]))[row])
        return [RankedOutputs(layouts, ranks) for layouts in found]

    def _postprocessed(self, result: Any, batch: Batch) -> Sequence[Outputs] | None:
        """Each example's boxes or mask, if the steps after the model give those. Others are judged before them."""
        steps = self.subject.postprocessing
        if steps is None or self._other_answers:
            return None
        device = reference.device_of(self.subject.model)
        photos = photos_of(batch.examples).to(device) if self.subject.preprocessing else None
        with torch.no_grad():
            outputs = precision.stored(structure.flatten_result(steps.reference(result, photos))[0])
        mask = mask_name(outputs)
        if not (mask or by_photo(outputs, len(batch.examples))):
            self._other_answers.update(outputs)
            return None
        return list(_rows({"labels": outputs[mask]} if mask and len(outputs) == 1 else outputs, batch))

    def on_device(self, batch: Batch) -> dict[str, Any]:
        device = reference.device_of(self.subject.model)
        return reference.map_tensors(dict(batch.inputs), lambda tensor: tensor.to(device))

    def fitting(self, data: Data) -> Data:
        """The data without the batches that the engines would refuse, whose examples then count as skipped.

        Raises:
            InputError: So many are skipped, here and as they were read, that the rest do not speak for the data.
        """
        unfit: collections.Counter[str] = collections.Counter()
        calibration = [batch for batch, _ in self.taken(data.calibration, unfit)]
        held_out = [batch for batch, _ in self.taken(data.held_out, unfit)]
        return without_unfit(data, calibration, held_out, unfit)

    def taken(self, batches: Sequence[Batch], unfit: collections.Counter[str]) -> Iterator[tuple[Batch, list[Outputs]]]:
        """Yield each batch that the engines would take, with its examples' outputs from the components in fp32.

        It counts the others' examples in `unfit`. A cause goes into the manifest, so it quotes no error's message.
        """
        for batch in counted(batches, "batches run in fp32"):
            try:
                outputs = list(self.outputs([batch], self.in_pytorch))
            except InputError as error:
                if _OUT_OF_RANGE not in unfit:
                    logger.warning("the bundle refuses a batch of the data: %s", error.headline)
                unfit[_OUT_OF_RANGE] += len(batch.examples)
            except (EnginesmithError, MemoryError):
                raise
            except Exception as error:  # noqa: BLE001 (the user's model)
                unfit[f"the model raises {type(error).__name__} on their batch"] += len(batch.examples)
            else:
                yield batch, outputs


def without_unfit(
    data: Data, calibration: Sequence[Batch], held_out: Sequence[Batch], unfit: Mapping[str, int]
) -> Data:
    """Return the data with only these batches. `unfit` counts the others' examples, by cause.

    Raises:
        InputError: So many are skipped that the rest do not speak for the data.
    """
    skipped = collections.Counter(data.skipped) + collections.Counter(unfit)
    assert_few_skipped("the data", skipped, data.drawn)
    if 2 * len(held_out) < len(data.held_out) or 2 * len(calibration) < len(data.calibration):
        raise InputError(
            f"the bundle takes only {len(calibration)} of {len(data.calibration)} batches for calibration, and "
            f"{len(held_out)} of {len(data.held_out)} that are held out: {next(iter(unfit))}.",
            "Widen the ranges under `axes`, or give data of the shapes that the bundle is to take.",
        )
    return dataclasses.replace(data, calibration=calibration, held_out=held_out, skipped=dict(skipped))


@dataclass(frozen=True)
class _Eager:
    module: nn.Module
    spec: ComponentSpec

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        outputs: dict[str, Any] = precision.emulate(self.module, self.spec, inputs)
        # Like an engine, it gives the count of each output whose size depends on values.
        for output in self.spec.outputs:
            if output.padding:
                count = outputs[output.name].shape[output.padding.dimension]
                outputs[output.padding.count] = np.array([count], np.int64)
        return outputs

    def close(self) -> None:
        pass


def _rows(outputs: Outputs, batch: Batch) -> Iterator[Outputs]:
    """Without the batch's dimension, and without the positions that only pad an example."""
    count = len(batch.examples)
    detections = by_photo(outputs, count)
    if detections:
        yield from detections
        return
    mask = batch.inputs.get("decoder_attention_mask" if "decoder_input_ids" in batch.inputs else "attention_mask")
    for row in range(count):
        own = {name: values[row, ...] if values.shape[:1] == (count,) else values for name, values in outputs.items()}
        if getattr(mask, "ndim", 0) == 2 and len(mask) == count:  # type: ignore[arg-type]
            real = np.asarray(mask[row]) != 0  # type: ignore[index]
            own |= {name: values[real] for name, values in own.items() if values.ndim == 2 and len(values) == len(real)}
        yield own
