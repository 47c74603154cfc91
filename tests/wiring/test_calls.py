"""Forwards that keywords alone cannot call, wrapped models, and arguments that are `None`."""

import pytest
import torch
from torch import nn

from pipeline import InputError
from tests.export.workbench import rows, run_module


class Positional(nn.Linear):
    def forward(self, x, gain=2.0, /, shift=0.0):
        return super().forward(x) * gain + shift


class Variadic(nn.Module):
    def forward(self, *terms):
        return terms[0] - 2 * terms[1]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.positional, self.variadic = Positional(6, 6), Variadic()

    def forward(self, x, /, *rest):
        return self.variadic(self.positional(x, 3.0, shift=1.0), *rest)


@pytest.mark.parametrize(
    ("form", "components"),
    [
        (lambda x, y: {"x": x, "rest": (y,)}, []),
        (lambda x, y: {"y": y, "x": x}, ["positional", "variadic"]),
        (lambda x, y: (x, y), []),
    ],
    ids=["by the parameter's name", "by other names", "by position"],
)
def test_a_forward_that_takes_no_keywords_builds_and_attaches(tmp_path, form, components):
    def sample(batch_size, length):
        return form(*torch.randn(2, batch_size, length, 6))

    model, (x, y) = Outer(), torch.randn(2, 2, 7, 6)
    expected, calls = model(x, y), []
    exported = run_module(tmp_path, model, sample, components=components, engine=False)
    with model.positional.register_forward_hook(lambda *_: calls.append(1)), exported.attach():
        torch.testing.assert_close(model(x, y), expected)
    assert not calls


class Wrappers(nn.Module):
    def __init__(self):
        super().__init__()
        self.compiled, self.parallel = torch.compile(nn.Linear(6, 6)), nn.DataParallel(nn.Sequential(nn.Linear(6, 6)))
        self.in_place, self.method = nn.Linear(6, 6), nn.Linear(6, 6)
        self.in_place.compile()
        self.method.forward = torch.compile(self.method.forward)

    def __deepcopy__(self, memo):
        """The workbench copies where a real build forks, and a copy would be compiled afresh."""
        memo.update({id(each): each for each in self.modules()})
        return self

    def forward(self, x):
        return self.method(self.in_place(self.parallel(self.compiled(x)))) * self.parallel.module[0].in_features


@pytest.mark.parametrize("components", [[], ["compiled", "parallel.0", "in_place", "method"]])
def test_wrappers_at_any_depth_are_seen_through_and_compile_nothing(tmp_path, components):
    with torch.compiler.set_stance("fail_on_recompile"):
        model = nn.DataParallel(torch.compile(Wrappers()))
        run_module(tmp_path, model, components=components, engine=False).assert_matches(length=3)


class Optional(nn.Module):
    def forward(self, x, cap=0.5, bias=None, floor=-0.5, use_cache=True, **more):
        return x.clamp(floor, cap) * (more.get("gain", 2) or 1) * (3 if use_cache else 1)


def test_none_is_a_value_like_any_other_unless_it_is_the_default(tmp_path):
    model, x = Optional(), torch.randn(2, 5, 6)
    expected = model(x, floor=None)
    exported = run_module(tmp_path, model, lambda *a, **k: rows(*a, **k) | {"floor": None}, engine=False)
    with exported.attach():
        torch.testing.assert_close(model(x, floor=None, bias=None), expected)
        with pytest.raises(InputError, match="'floor' is not passed in this call, but was None"):
            model(x)
        for name, value in (("cap", None), ("gain", None), ("use_cache", False)):
            with pytest.raises(InputError, match=f"'{name}' is {value} in this call, but was not passed"):
                model(x, floor=None, **{name: value})
