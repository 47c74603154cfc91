"""Proving the graph of a component that finds nothing in its samples, and has its threshold within itself.

It then gives only padding, whatever it computes. The fp32 graph takes its weights from the model, so both are made to
find something by raising the bias of one of the last layers. An engine cannot be, since it holds its weights.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from pipeline.backends.graphs import read_graph
from pipeline.contract.components import ComponentSpec
from pipeline.contract.files import Span
from pipeline.errors import VerificationError
from pipeline.export import precision
from pipeline.export.ranking.components import ranked, with_tied_labels
from pipeline.export.ranking.nudging import Nudging
from pipeline.export.ranking.reruns import Run, attempt
from pipeline.export.sampling import with_rounding_error
from pipeline.export.weights import Slot
from pipeline.measures.blank import new_values
from pipeline.store.samples import Arrays, Sample
from pipeline.verify.proof import run_with_model_weights
from pipeline.verify.replay import fault_in, gate_of

logger = logging.getLogger(__name__)

#: A raised bias lies between 0 and one of these.
_HEIGHTS = (1, 16)
#: So many of the layers that run last are tried.
_LAYERS = 8


def verify_with_raised_bias(
    spec: ComponentSpec,
    graph: Path,
    module: nn.Module,
    slots: Sequence[Slot],
    sample: Sample,
    blank: Collection[str],
    chosen: Mapping[str, float],
) -> None:
    """Compare a component's fp32 graph with PyTorch where it finds something.

    Args:
        spec: The component, in fp32.
        graph: Its file, which holds no weights.
        module: Is left as it was.
        slots: The graph's weights.
        sample: One with whole outputs.
        blank: The outputs that show nothing in any sample.
        chosen: The limits that the config set.

    Raises:
        VerificationError: They differ.
    """

    def run() -> Arrays:
        return precision.stored(precision.recompute(module, spec, sample.inputs))

    biases = _last_biases(module, run, {slot.name for slot in slots})
    if biases is None:
        return
    is_compared = False
    for height, bias in itertools.product(_HEIGHTS, biases):
        with _raised(bias, height):
            outputs = attempt(run)
            if new_values(outputs, sample.outputs, blank):
                _compare(spec, graph, module, slots, Sample(sample.inputs, outputs), chosen)
                is_compared = True
                break
    logger.warning(
        "%s gives the same answer for all its samples, such as that it finds nothing. %s compared only on that answer. "
        "Have `sample` give inputs in which it finds something, or move its threshold into `postprocess`.",
        spec.name,
        "Its graph was also compared with a raised bias, but its engine was" if is_compared else "It was",
    )


def _last_biases(module: nn.Module, run: Run, names: Collection[str]) -> list[Tensor] | None:
    """Those of these names, from the layer that runs last. `None` if the model has no threshold and no argmax."""
    order: list[Tensor] = []

    def note(bias: Tensor, *_: object) -> None:
        order.append(bias)

    steps = Nudging(1, "fp32")
    with contextlib.ExitStack() as hooks:
        for name, parameter in module.named_parameters():
            path, _, attribute = name.rpartition(".")
            if attribute == "bias" and name in names:
                layer = module.get_submodule(path)
                hooks.enter_context(layer.register_forward_hook(functools.partial(note, parameter)))
        attempt(run, steps)
    if not (steps.has_best or steps.has_monotone):
        return None
    return list(dict.fromkeys(reversed(order)))[:_LAYERS]


@contextlib.contextmanager
def _raised(bias: Tensor, height: float) -> Iterator[None]:
    original = bias.data
    bias.data = height * torch.rand(bias.shape, generator=torch.Generator().manual_seed(0)).to(bias)
    try:
        yield
    finally:
        bias.data = original


def _compare(
    spec: ComponentSpec,
    graph: Path,
    module: nn.Module,
    slots: Sequence[Slot],
    sample: Sample,
    chosen: Mapping[str, float],
) -> None:
    (sample,) = ranked(spec, module, with_tied_labels(spec, module, [sample]))
    sample = with_rounding_error(spec, module, gate_of(spec, [sample], chosen).floors, sample)
    run = run_with_model_weights(spec, read_graph(spec.onnx, Span.of(graph)), module, slots)
    fault = fault_in(spec, run, sample, gate_of(spec, [sample], chosen))
    if fault:
        raise VerificationError(
            f"{spec.name} does not match PyTorch where a bias is raised so that it finds something, in {fault}.",
            "Rewrite the part that differs, or leave it out with `components`.",
        )
