"""Faults that a plain tolerance lets through."""

import pytest
import torch
from torch import nn

from pipeline.errors import VerificationError
from tests.export.workbench import Formula, rows, run_module


def off_when_traced(value, factor):
    return value * (factor if torch.compiler.is_exporting() else 1.0)


def beside_a_mask(factor):
    return lambda model, x: off_when_traced(model.mix(x), factor) + (x > 0) * -9000.0


def beside_pixels(factor):
    return lambda model, x: torch.cat(
        [4000 * x.sigmoid(), off_when_traced(model.mix(x)[..., :1].sigmoid(), factor)], -1
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("place", [beside_a_mask, beside_pixels])
def test_a_fault_in_small_values_is_not_hidden_by_large_ones(tmp_path, place, precision):
    run_module(tmp_path / "sound", Formula(place(1.0)), engine=False, precision=precision)
    with pytest.raises(VerificationError, match="worst error"):
        run_module(tmp_path / "wrong", Formula(place(1.02)), engine=False, precision=precision)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_fault_below_a_narrow_precisions_rounding_is_found_in_fp32(tmp_path, precision):
    class Nearly(nn.Module):
        def forward(self, x):
            return off_when_traced(x, 1.0005)

    model = Formula(lambda model, x: model.mix(model.first(x)), first=Nearly())
    with pytest.raises(VerificationError, match=r"(?s)limit of 0.0001.*diverges is first"):
        run_module(tmp_path, model, engine=False, precision=precision)


class Nudges(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(1.002))


class Remembers(nn.Linear):
    def forward(self, x):
        self.seen = x.mean()
        return super().forward(x)


@pytest.mark.parametrize(
    ("function", "first"),
    [
        (lambda model, x: model.first(x) + x, Nudges),
        (lambda model, x: model.first(x) + model.mix(x), Nudges),
        (lambda model, x: model.mix(model.first(x)) + model.first.seen / 50, Remembers),
    ],
    ids=["for its caller", "for the next component", "in an attribute"],
)
def test_a_components_side_effect_fails_at_export_however_wide_the_precision_is(tmp_path, function, first):
    components = ["first", "mix"] if "mix" in function.__code__.co_names else ["first"]
    with pytest.raises(VerificationError, match=r"(?s)divided into components.*in place"):
        run_module(tmp_path, Formula(function, first=first(6, 6)), components=components, precision="bf16")


def test_bf16_is_advised_only_for_an_overflow(tmp_path):
    with pytest.raises(VerificationError, match=r"Set precision.model to bf16 or fp32"):
        run_module(tmp_path / "large", Formula(lambda model, x: model.mix(x) * 1e3 * 1e3), precision="fp16")
    with pytest.raises(VerificationError, match=r"Set precision.model to fp32"):
        run_module(tmp_path / "fine", Formula(lambda model, x: (model.mix(x) * 300).sin()), precision="fp16")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_an_input_that_the_model_keeps_in_fp32_is_not_narrowed(tmp_path, precision):
    def timed(batch_size, length):
        return {**rows(batch_size, length), "time": 1000 * torch.rand(batch_size)}

    def embed(model, x, time):
        return model.mix(x + (time.float()[:, None, None] * 0.5 ** torch.arange(6.0)).sin().to(x.dtype))

    exported = run_module(tmp_path, Formula(embed), timed, precision=precision)
    narrow = {"fp16": "float16", "bf16": "bfloat16"}[precision]
    assert {each.name: each.dtype for each in exported.specs["model"].inputs} == {"x": narrow, "time": "float32"}
