"""The model's random draws. Each becomes standard noise, which a program takes as an input, and arithmetic on that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline.export.arithmetic import name_of
from pipeline.export.program.refusal import Untraceable

#: Given a distribution and a tensor of zeros, standard noise like that tensor.
Draw = Callable[[str, Tensor], Tensor]

_STANDARD: dict[object, tuple[str, Callable[..., Tensor]]] = {
    torch.randn: ("normal", torch.zeros),
    torch.randn_like: ("normal", torch.zeros_like),
    torch.rand: ("uniform", torch.zeros),
    torch.rand_like: ("uniform", torch.zeros_like),
}
_OTHER_DRAWS = frozenset(
    {"randint", "randint_like", "randperm", "multinomial", "bernoulli", "poisson", "random", "exponential"}
)
OTHER_DRAWS_REMEDY = "Make those numbers of torch.randn or torch.rand, or pass them in as an input."


class StandardNoise(TorchFunctionMode):
    """Sends each draw from torch's global generator to `draw`."""

    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self._draw = draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        if func in _STANDARD:
            distribution, zeros = _STANDARD[func]
            return self._draw(distribution, zeros(*args, **options))
        if func is torch.normal:
            return self._normal(*args, **options)
        if func is Tensor.normal_:
            return self._fill_normal(*args, **options)
        if func is Tensor.uniform_:
            return self._fill_uniform(*args, **options)
        if name_of(func).rstrip("_") in _OTHER_DRAWS:
            raise Untraceable(f"draws with {name_of(func)}, which a program cannot.", OTHER_DRAWS_REMEDY)
        return func(*args, **kwargs)

    def _normal(self, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
        zeros = torch.zeros_like(mean + std) if size is None else torch.zeros(size, **options)
        return _scaled(self._draw("normal", zeros), std, mean)

    def _fill_normal(self, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return tensor.copy_(_scaled(self._draw("normal", torch.zeros_like(tensor)), std, mean))

    def _fill_uniform(self, tensor: Tensor, least: float = 0.0, greatest: float = 1.0, **named: float) -> Tensor:
        least = named.get("from", least)
        greatest = named.get("to", greatest)
        return tensor.copy_(_scaled(self._draw("uniform", torch.zeros_like(tensor)), greatest - least, least))


def _scaled(noise: Tensor, scale: Tensor | float, shift: Tensor | float) -> Tensor:
    """Standard noise stays the tensor that it is, so that it needs no graph on its way into a component."""
    is_standard = isinstance(scale, int | float) and isinstance(shift, int | float) and (scale, shift) == (1, 0)
    return noise if is_standard else noise * scale + shift


def recording(draws: list[Tensor]) -> StandardNoise:
    """A mode in which the model draws as usual, and a copy of each draw is added to `draws`."""

    def draw(distribution: str, zeros: Tensor) -> Tensor:
        noise = torch.randn_like(zeros) if distribution == "normal" else torch.rand_like(zeros)
        draws.append(noise.clone())
        return noise

    return StandardNoise(draw)
