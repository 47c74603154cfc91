"""Mixed precision: widening the costliest layers until the budget is met. It sees the calibration part only."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pipeline.config.schema import QualityConfig
from pipeline.contract.formats import FORMATS, Choices
from pipeline.data.batches import Data
from pipeline.errors import InputError, VerificationError
from pipeline.export.mixed_precision import pinned
from pipeline.measures.comparison import Outputs
from pipeline.measures.figures import Figure
from pipeline.pace import counted
from pipeline.quality.evaluation import EvaluatedModel
from pipeline.quality.scoring import Evaluator, Score
from pipeline.quantize import rounding
from pipeline.quantize.calibration import Calibrated, calibrate
from pipeline.quantize.costs import Choice, Costs, Group
from pipeline.quantize.layers import Layer
from pipeline.quantize.simulation import Simulation

logger = logging.getLogger(__name__)

#: So much of what can take the format must keep it. Any budget could be met by quantizing nothing.
LEAST_SHARE = 0.25
#: Each round widens layers until so much of the measured cost is gone.
_ROUND = 0.2


def quantize(
    model: EvaluatedModel,
    graphs: Mapping[str, Path],
    data: Data,
    settings: QualityConfig,
    files: Mapping[str, Path],
    choices: Choices,
    folder: Path,
) -> tuple[dict[str, object], Mapping[str, int]]:
    """Write each component's quantized layers to its file. `folder` is for scratch files.

    Returns:
        The record of the search; and by cause, how many examples of the calibration part the bundle does not take.

    Raises:
        InputError: No layer can take the format, or too many examples are skipped.
        VerificationError: The budget is out of reach.
    """
    calibrated = calibrate(model, graphs, data, choices)
    evaluator = Evaluator(model.subject, settings, folder, model.ranked_outputs(calibrated.choosing), is_search=True)
    layers = calibrated.layers
    pins = {layer: pin for layer in layers if (pin := pinned(settings.keep, layer.component, layer.names))}
    start = {layer: layer.nearest(layer.asked) for layer in layers}
    start |= {layer: _pinned_format(layer, pin) for layer, pin in pins.items()}
    if not _share(start):
        formats = " or ".join(sorted({str(model.specs[name].quantization) for name in graphs}))
        raise InputError(
            f"no layer of the model can be quantized to {formats}{', apart from quality.keep' * bool(pins)}.",
            "That needs linear layers in PyTorch, or for 8 bits convolutions. For 4 bits, 16 must divide their inputs, "
            "and 64 for int4 with the backend tensorrt.",
        )
    for layer, format in counted(start.items(), "layers rounded"):
        if format:
            layer.quantized(format)
    work = sum(layer.seen.rows * layer.weight.numel() for layer in layers) / len(calibrated.fitted)
    with _simulated(model, layers) as simulations:
        trials = _Trials(model, evaluator, simulations, calibrated)
        costs = Costs([layer for layer in layers if layer not in pins], work, len(calibrated.choosing), trials.cost)
        choice, curve = _search(trials, costs, start)
    for name, path in files.items():
        rounding.save(path, _of_component(choice, name))
    kept = {layer.names[-1]: choice[layer] or "none" for layer in layers if choice[layer] != layer.nearest(layer.asked)}
    return {"share": round(_share(choice), 4), "kept": kept, "search": curve}, calibrated.unfit


def _search(trials: _Trials, costs: Costs, start: Choice) -> tuple[Choice, list[dict[str, float]]]:
    tried: list[tuple[Choice, Figure]] = []
    choice: Choice | None = start
    while choice:
        score = trials.score(choice)
        tried.append((choice, score.deciding))
        logger.info(
            "with %.0f%% of the weights in the format asked for, the %s is %.4f",
            100 * _share(choice),
            score.deciding.subject,
            score.deciding.value,
        )
        # The margin is for the luck of this part's examples, and of the held-out ones.
        if all(figure.margin >= 2 * figure.standard_error for figure in score.figures):
            break
        choice = _widened(choice, costs)
    if choice is None:
        choice, best = max(tried, key=lambda trial: trial[1].margin)
        if best.margin < 0:
            raise VerificationError(
                f"the quality budget of {best.budget:g} is out of reach: the {best.subject} is at best "
                f"{best.value:.4f} on the calibration data, with {_share(choice):.0%} of the weights in the format "
                f"asked for, of which {LEAST_SHARE:.0%} must stay.",
                "Lower --min-quality, or choose a more precise format.",
            )
    curve = []
    for formats, figure in tried:
        size = sum(layer.size(format) for layer, format in formats.items())
        point = {"bytes": round(size), "quality": round(max(figure.value, -1e9), 5)}
        if formats is choice:
            point["chosen"] = True
        curve.append(point)
    return choice, curve


def _widened(choice: Choice, costs: Costs) -> Choice | None:
    """With the groups that cost the most for their size one format wider. `None` if none can be."""
    while True:
        groups = _costliest(choice, costs.known(choice))
        # Measuring one may change the order of the rest.
        if not any(costs.refine(group, choice) for group in groups):
            break
    wider = {layer: format for group in groups for layer, format in _wider(group, choice).items()}
    return {**choice, **wider} if wider else None


def _costliest(choice: Choice, costs: Mapping[Group, float]) -> list[Group]:
    def merit(group: Group) -> float:
        # From int8 to int8-weights, nothing grows, but the product loses its fast kernel.
        growth = sum(layer.size(format) - layer.size(choice[layer]) for layer, format in _wider(group, choice).items())
        return costs[group] / max(growth, sum(layer.weight.numel() for layer in group) / 2)

    groups = []
    result = dict(choice)
    for group in sorted(costs, key=merit, reverse=True):
        candidate = {**result, **_wider(group, choice)}
        if _share(candidate) >= LEAST_SHARE:
            result = candidate
            groups.append(group)
            if sum(costs[taken] for taken in groups) >= _ROUND * sum(costs.values()):
                break
    return groups


def _wider(group: Group, choice: Choice) -> Choice:
    wider: dict[Layer, str | None] = {}
    for layer in group:
        format = choice[layer]
        wider[layer] = format and layer.nearest(FORMATS[format].wider)
    return wider


class _Trials:
    """Runs the model in some formats, on the batches that choose them."""

    def __init__(
        self, model: EvaluatedModel, evaluator: Evaluator, simulations: Mapping[str, Simulation], calibrated: Calibrated
    ) -> None:
        self._model = model
        self._evaluator = evaluator
        self._simulations = simulations
        self._batches = calibrated.choosing
        self._references = list(calibrated.references)

    def score(self, choice: Choice) -> Score:
        count = len(self._batches)
        return self._evaluator.score(self._batches, self._expected(count), self._outputs(choice, count))

    def cost(self, choice: Choice, count: int) -> float:
        """On the first `count` batches. Their references serve so often that they are kept whatever their size."""
        for index in range(len(self._references), count):
            self._references.append(list(self._run({}, index)))
        return self._evaluator.cost(self._expected(count), self._outputs(choice, count))

    def _expected(self, count: int) -> Iterator[Outputs]:
        for index in range(count):
            yield from self._references[index] if index < len(self._references) else self._run({}, index)

    def _outputs(self, choice: Choice, count: int) -> Iterator[Outputs]:
        for index in counted(range(count), "batches run with these formats"):
            yield from self._run(choice, index)

    def _run(self, choice: Choice, index: int) -> Iterator[Outputs]:
        """A trial and its reference run in step, so each sets its own formats before each batch."""
        for name, simulation in self._simulations.items():
            simulation.layers = _of_component(choice, name)
        return self._model.outputs([self._batches[index]], self._model.in_pytorch)


@contextlib.contextmanager
def _simulated(model: EvaluatedModel, layers: Sequence[Layer]) -> Iterator[dict[str, Simulation]]:
    """With no layer quantized as yet."""
    simulations = {
        name: Simulation(part.module, [layer.key for layer in layers if layer.component == name], {})
        for name, part in model.subject.parts.items()
    }
    with contextlib.ExitStack() as stack:
        for simulation in simulations.values():
            stack.enter_context(simulation.watching())
        yield simulations


def _of_component(choice: Choice, name: str) -> dict[str, rounding.Quantized]:
    return {
        layer.key: layer.quantized(format) for layer, format in choice.items() if format and layer.component == name
    }


def _pinned_format(layer: Layer, pin: str) -> str | None:
    if pin in FORMATS and pin not in (layer.asked, FORMATS[layer.asked].wider):
        raise InputError(
            f"quality.keep gives {layer.names[-1]} the format {pin}, but its component is in {layer.asked}.",
            f"Give it {' or '.join(filter(None, (FORMATS[layer.asked].wider, 'none')))}.",
        )
    return layer.nearest(pin if pin in FORMATS else None)


def _share(choice: Choice) -> float:
    """Of the weights that can take their component's format, the share that has it."""
    able = [layer for layer in choice if layer.nearest(layer.asked) == layer.asked]
    having = sum(layer.weight.numel() for layer in able if choice[layer] == layer.asked)
    return having / max(sum(layer.weight.numel() for layer in able), 1)
