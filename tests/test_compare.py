import math

import ml_dtypes
import numpy as np
import pytest

from pipeline.compare import Errors, limits_for, measure, noise_floor, softmax_gains

REFERENCE = np.random.default_rng(0).normal(size=(600, 1000)).astype(np.float32)


def changed(value, reference=REFERENCE):
    copy = reference.copy()
    copy[-1, -1] = value
    return copy


def test_rounding_passes_in_its_own_precision_only():
    for precision, dtype, finer in (("fp16", np.float16, "fp32"), ("bf16", ml_dtypes.bfloat16, "fp16")):
        errors = measure(REFERENCE.astype(dtype), REFERENCE)
        assert limits_for(precision).breach(errors) is None
        assert limits_for(finer).breach(errors)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_factor_of_two_fails_at_the_widest_limits_though_its_cosine_is_one(precision):
    errors = measure(2 * REFERENCE, REFERENCE)
    assert errors.cosine == pytest.approx(1)
    assert "relative error is 1," in limits_for(precision, Errors(math.inf, math.inf)).breach(errors)


def test_one_wrong_element_among_many_fails():
    errors = measure(changed(REFERENCE[-1, -1] + 0.05), REFERENCE)
    assert errors.relative < 1e-4
    assert "worst error" in limits_for("fp32").breach(errors)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (changed(np.nan), REFERENCE),
        (changed(np.nan), changed(np.nan)),
        (changed(np.inf), REFERENCE),
        (changed(np.inf), changed(-np.inf)),
        (REFERENCE[:1], REFERENCE),
    ],
)
def test_nan_an_unmatched_infinity_and_another_shape_pass_no_limit(actual, expected):
    assert limits_for("bf16", None, {"relative_error": 1e9, "worst_error": 1e9}).breach(measure(actual, expected))


@pytest.mark.parametrize("fill", [-np.inf, -3e38, -1e9])
def test_fill_that_both_sides_share_neither_fails_nor_hides_an_error(fill):
    assert measure(changed(fill), changed(fill)).relative == 0
    assert measure(changed(fill, REFERENCE * 1.01), changed(fill)).relative == pytest.approx(0.01, rel=1e-3)


def test_tiny_values_are_judged_at_their_own_scale():
    assert measure(REFERENCE * 1.01e-12, REFERENCE * 1e-12).relative == pytest.approx(0.01, rel=1e-3)


def test_a_sample_that_is_zero_but_for_rounding_is_judged_at_the_scale_of_the_others():
    zeros = np.zeros_like(REFERENCE)
    assert limits_for("fp32").breach(measure(zeros + 1e-8, zeros, noise_floor([zeros, REFERENCE]))) is None


def test_integers_are_compared_by_the_share_that_differs():
    assert measure(np.array([7, 1000001, 3, 4]), np.array([7, 1000000, 3, 4])).relative == 0.25


def test_pytorchs_own_error_widens_a_narrow_limit_up_to_a_ceiling_and_the_config_outranks_both():
    assert limits_for("fp16", Errors(0.002, 0.01)).relative == pytest.approx(0.006)
    assert limits_for("fp16", Errors(0.5, 9)) == limits_for("fp16", Errors(math.inf, math.inf))
    assert limits_for("fp32", Errors(0.5, 9)).relative == 1e-3
    assert limits_for("fp16", Errors(0.002, 0.01), {"relative_error": 0.4}).relative == 0.4


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def test_probabilities_may_err_as_far_as_logits_within_their_bound_move_them():
    logits = 3 * REFERENCE[:4]
    rounded = logits + 0.06 * REFERENCE[4:8]
    assert measure(rounded, logits).relative < 0.04
    own = measure(softmax(rounded), softmax(logits))
    assert limits_for("fp16", own).breach(own)
    gain = softmax_gains([{"output": softmax(logits)}])["output"]
    limits = limits_for("fp16", own, gain=gain)
    assert limits.relative == pytest.approx(3 * own.relative)
    assert limits.breach(measure(softmax(1.2 * logits), softmax(logits)))


def test_many_classes_do_not_excuse_logits_that_are_beyond_their_bound():
    logits = 0.2 * REFERENCE[:4]
    ruined = logits + 0.15 * REFERENCE[4:8]
    assert measure(ruined, logits).relative > 0.5
    own = measure(softmax(ruined), softmax(logits))
    gain = softmax_gains([{"scores": softmax(logits)}])["scores"]
    assert limits_for("fp16", own, gain=gain).breach(own)


def test_the_gain_of_a_softmax_widens_nothing_that_pytorchs_own_error_does_not():
    for own in (Errors(), Errors(0.002, 0.01)):
        assert limits_for("fp16", own, gain=10) == limits_for("fp16", own)
    assert limits_for("fp16", Errors(0.5, 9), gain=100).relative == 0.25
    for precision in ("fp32", "bf16", "rounded"):
        assert limits_for(precision, Errors(0.5, 9), gain=10) == limits_for(precision, Errors(0.5, 9))


def test_only_probabilities_have_a_gain():
    small = np.full((2, 5), 1e-3, np.float32)
    outputs = {"scores": small, "distance": small, "logits": REFERENCE, "one_hot": np.eye(3, dtype=np.int64)}
    assert softmax_gains([outputs]) == {"scores": pytest.approx(math.log(1000))}
    assert softmax_gains([{"scores": small}, {"scores": REFERENCE}]) == {}
    assert softmax_gains([{"scores": np.zeros((1, 0), np.float32)}]) == {}
