"""Making a model's own forward run the engines."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pipeline.backends import arrays
from pipeline.contract.components import ComponentSpec
from pipeline.errors import InputError
from pipeline.wiring import structure
from pipeline.wiring.calls import Call
from pipeline.wiring.routes import find_wiring

Run = Callable[[Mapping[str, torch.Tensor]], Mapping[str, torch.Tensor]]

#: What transformers adds to calls. With these values, they ask for what the graph does anyway.
_NEUTRAL = {"return_dict": True, "use_cache": False, "output_attentions": False, "output_hidden_states": False}


@contextlib.contextmanager
def attached(
    model: Any, metadata: Mapping[str, Any], components: Mapping[str, ComponentSpec], runs: Mapping[str, Run]
) -> Iterator[None]:
    if "wiring" not in metadata:
        raise InputError(
            "this bundle does not record how its model calls it, because another tool exported its graphs.\n"
            "Call its components with `run`, or export the model with enginesmith."
        )
    wiring = find_wiring(metadata["wiring"].get("kind"))
    if hasattr(wiring, "model_of"):
        model = wiring.model_of(model)
    elif not isinstance(model, torch.nn.Module):
        raise InputError(
            f"attach takes a torch.nn.Module, not a {type(model).__name__}.\n"
            "Give the model that the bundle was built from."
        )
    calls = {name: _stand_in(spec, runs[name], model) for name, spec in components.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(wiring.route(model, metadata["wiring"], calls))
        if hasattr(wiring, "checked"):
            stack.enter_context(wiring.checked(model, metadata, list(components)))
        yield


def _stand_in(spec: ComponentSpec, run: Run, model: Any) -> Call:
    assert spec.call is not None
    recorded, result, widened = spec.call["arguments"], spec.call["result"], spec.call["dtypes"]
    dtypes = {tensor.name: tensor.dtype for tensor in spec.inputs}
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    model_dtype = next((each.dtype for each in parameters if each.is_floating_point()), torch.float32)

    def call(arguments: dict[str, Any]) -> Any:
        try:
            tensors, given = structure.flatten_arguments(arguments)
        except structure.Unsupported as error:
            raise InputError(f"{spec.name} cannot take this call: {error}. Call it as it was exported.") from error
        _assert_same_call(spec.name, recorded, given)
        # The engine has its own precision. Its callers keep theirs.
        floats = [tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()]
        outputs = run({name: _as_float(tensor, dtypes[name]) for name, tensor in tensors.items()})
        callers = floats[0] if floats and model_dtype != torch.float32 else model_dtype
        restored = {
            name: tensor.to(callers if widened[name] == "float32" else getattr(torch, widened[name]))
            for name, tensor in outputs.items()
        }
        return structure.rebuild(result, restored, model)

    return call


def _as_float(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return arrays.cast(tensor, dtype) if tensor.is_floating_point() and arrays.is_float(dtype) else tensor


def _assert_same_call(component: str, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """A Python argument is baked into the graph, so another value must not pass unnoticed."""
    for name in {**recorded, **given}:
        then, now = recorded.get(name), given.get(name)
        if structure.canonical(then) == structure.canonical(now):
            continue
        if None in (then, now) and (then or now) in ({"constant": None}, {"constant": _NEUTRAL.get(name)}):
            continue
        raise InputError(
            f"{component}: the argument '{name}' is {structure.describe(now)} in this call, but was "
            f"{structure.describe(then)} when the graph was exported.\n"
            "Call it as it was exported, or build again from a sample that makes this call."
        )
