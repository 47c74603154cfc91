"""A graph is a pure function. This refuses a component that is not one."""

from __future__ import annotations

import random
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from pipeline import torch_private
from pipeline.errors import StageError, listing
from pipeline.export.reference import replay
from pipeline.export.scratch import are_scratch
from pipeline.family.recording import Recorded, Tensors
from pipeline.wiring.calls import patched

if TYPE_CHECKING:
    import onnx_ir as ir

#: The tracer does not see Python's and NumPy's draws. This many replays meet a branch of one chance in twenty.
_REPLAYS = 150
#: How many calls ahead a counter is set, to see whether the result reads it.
_LEAPS = (10, 101, 1_000, 10_007, 1_000_000, 1_000_000_007)
_DRAWS = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")


def assert_pure(name: str, module: nn.Module, calls: Sequence[Recorded]) -> None:
    """Replay recorded calls. They must give their results again, and leave the module's tensors as they were."""
    state = _state(module)
    generators = _generators(module)
    repeats = _repeats(module, calls[1])
    after = _state(module)
    changed = [key for key, value in after.items() if not _equal(value, state.get(key))]
    drawn = [kind for kind, value in _generators(module).items() if value != generators.get(kind)]
    tensors = [key for key in changed if key in dict(module.named_buffers()) | dict(module.named_parameters())]
    if tensors and are_scratch(module, tensors, calls):
        changed = [key for key in changed if key not in tensors]
        tensors = []
    smallest = min(calls, key=lambda call: sum(tensor.numel() for tensor in call.inputs.values()))
    if repeats and set(drawn) - {"torch"}:
        repeats = all(_repeats(module, smallest) for _ in range(_REPLAYS))
    if not (repeats or changed or drawn):
        changed = _hidden_changes(module, calls[1])
    if not repeats and not tensors and (drawn or not changed):
        raise _random(
            name, "it gives another result each time, so it draws random numbers or reads something that changes"
        )
    if tensors or not repeats:
        raise _stateful(name, tensors or changed)
    counters = [key for key in changed if type(after[key]) in (int, float) and type(state.get(key)) in (int, float)]
    if counters:
        # A value that only follows the last input stands still when that input comes again.
        _repeats(module, calls[1])
        steps = {key: value - after[key] for key, value in _state(module).items() if key in counters}
        if read := [key for key, step in steps.items() if step and _is_read(module, key, step, calls[1])]:
            raise _stateful(name, read)


def assert_no_draws(name: str, model: ir.Model) -> None:
    """Noise too faint or too rare for a replay to show is still in the graph."""
    for node in model.graph.all_nodes():
        if node.op_type.startswith(_DRAWS):
            raise _random(name, f"it draws random numbers ({node.name}), so no comparison could vouch for it")


def _random(name: str, fault: str) -> StageError:
    return StageError(
        f"{name} cannot be exported: {fault}.", "Pass the noise in as an input, or draw it outside the component."
    )


def _stateful(name: str, keys: Sequence[str]) -> StageError:
    return StageError(
        f"{name} cannot be exported: each call changes its state ({listing(keys)}), and a graph keeps none.",
        "State that is declared under `state` may lie in buffers, or be passed in and returned.",
    )


def _is_read(module: nn.Module, key: str, step: float, call: Recorded) -> bool:
    path, _, attribute = key.rpartition(".")
    owner = module.get_submodule(path)
    now = vars(owner).get(attribute)
    for leap in _LEAPS if isinstance(now, int | float) else ():
        with patched(owner, attribute, now + leap * step):  # type: ignore[operator]
            if not _repeats(module, call):
                return True
    return False


def _hidden_changes(module: nn.Module, call: Recorded) -> list[str]:
    """Names for state that is no plain attribute: in a container, a class or a global, or behind a weight's `data`."""

    def numbers(path: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
        if isinstance(value, torch.Tensor | np.ndarray):
            yield path, repr(value.sum().item())
        elif isinstance(value, int | float):
            yield path, repr(value)
        elif depth and not callable(value) and not isinstance(value, types.ModuleType):
            held = dict(enumerate(value)) if isinstance(value, list | deque) else getattr(value, "__dict__", value)
            for key, item in held.items() if isinstance(held, dict) else ():
                yield from numbers(f"{path}.{key}", item, depth - 1)

    def look() -> dict[str, str]:
        places = [*module.named_parameters(), *_attributes(module)]
        for kind in {type(child) for child in module.modules()}:
            places += (getattr(kind.forward, "__globals__", {}) | dict(vars(kind))).items()
        shown = ((path, value) for path, value in places if "_parameters" not in path and not path.startswith("__"))
        return dict(number for path, value in shown for number in numbers(path, value, 2))

    before = look()
    _repeats(module, call)
    return sorted(key for key, value in look().items() if value != before.get(key))


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, child in module.named_modules():
        for key, value in (vars(child) | torch_private.buffers_of(child)).items():
            yield f"{path}.{key}".lstrip("."), value


def _state(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {
        name: torch_private.count_of_writes(parameter) for name, parameter in module.named_parameters()
    }
    for key, value in _attributes(module):
        if isinstance(value, torch.Tensor | bool | int | float):
            state[key] = value.clone() if isinstance(value, torch.Tensor) else value
        elif isinstance(value, list):
            state[key] = len(value)
    return state


def _equal(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    return type(first) is type(second) and first == second


def _repeats(module: nn.Module, call: Recorded) -> bool:
    """Equal, but for the last bits, in which a kernel may differ with the alignment of its buffers."""

    def close(first: torch.Tensor, second: torch.Tensor) -> bool:
        if torch.equal(first, second):
            return True
        if first.shape != second.shape or not first.is_floating_point():
            return False
        typical = float(second.nan_to_num(0, 0, 0).abs().median())
        return torch.allclose(first, second, rtol=1e-5, atol=1e-5 * typical)

    now: Tensors = replay(module, call.arguments, call.inputs)
    return now.keys() == call.outputs.keys() and all(close(now[key], call.outputs[key]) for key in now)


def _generators(module: nn.Module) -> dict[str, object]:
    """The state of the global generators, and of those that the module holds."""
    states: dict[str, object] = {"torch": torch.get_rng_state().numpy().tobytes()}
    for key, value in (("python", random), ("numpy", np.random), *_attributes(module)):
        if value is random or type(value) is random.Random:
            states[key] = value.getstate()
        elif value is np.random or isinstance(value, np.random.RandomState):
            states[key] = repr(value.get_state())
        elif isinstance(value, np.random.Generator):
            states[key] = repr(value.bit_generator.state)
    return states
