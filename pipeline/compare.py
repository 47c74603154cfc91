"""How far a result is from PyTorch's in fp32, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A result may err this many times as much as PyTorch itself does in that precision.
OWN_ERROR_MULTIPLE = 3.0
#: Values this large that both sides agree on are fill, such as masked logits. They would hide every other error.
_FILL = 1e4
_BLOCK = 1 << 18
#: Rounding may move a small element this many times as far as it moves any large one. The rest counts at its own size.
_SPREAD = 4.0
#: But at no less than this share of the typical size, since a zero may be the difference of two large values.
_LEAST_SCALE = 1e-4
#: Near ties tip single pixels of a mask. In a small one, any of them would be a large share.
_TIED_PIXELS = 4
#: A class of a mask counts as this share of the photo larger than it is, since a speck may be all near ties.
_SPECK = 0.01


@dataclass(frozen=True)
class Errors:
    #: The norm of the difference over the norm of the reference. For integers, the share that differs.
    relative: float = 0.0
    #: The largest difference in one element, over that element's size plus the tensor's typical size.
    worst: float = 0.0
    #: Reported only: a result that is wrong by a factor of two scores 1.
    cosine: float = 1.0

    def to_json(self) -> dict[str, float | None]:
        return {
            "relative_error": _rounded(self.relative),
            "worst_error": _rounded(self.worst),
            "cosine": round(self.cosine, 7),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Errors:
        relative, worst = (math.inf if data[key] is None else data[key] for key in ("relative_error", "worst_error"))
        return cls(relative, worst, data["cosine"])


@dataclass(frozen=True)
class Limits:
    relative: float
    worst: float

    def breach(self, errors: Errors) -> str | None:
        """The limit that the errors pass, in words."""
        if math.isinf(errors.relative):
            return "it has NaN, an infinity or a shape that PyTorch's fp32 result does not"
        for name, error, limit in (("relative", errors.relative, self.relative), ("worst", errors.worst, self.worst)):
            if not error <= limit:
                return f"its {name} error is {error:.3g}, above the limit of {limit:.3g} (cosine {errors.cosine:.6f})"
        return None

    def to_json(self) -> dict[str, float | None]:
        return {"relative_error": _rounded(self.relative), "worst_error": _rounded(self.worst)}


#: For each precision: the limits that always apply, and the most that PyTorch's own error can widen them to.
#: The upper bounds of tf32, fp16 and bf16 are three to five times the largest errors of real models, which
#: docs/reference/verification.md lists.
_BOUNDS = {
    "fp32": (Limits(1e-4, 2e-3), Limits(1e-3, 2e-2)),
    "tf32": (Limits(1e-3, 5e-3), Limits(3e-2, 0.5)),
    "fp16": (Limits(1e-3, 5e-3), Limits(4e-2, 1.5)),
    "bf16": (Limits(8e-3, 4e-2), Limits(0.25, 5.0)),
    # Where activations are quantized, one last bit draws all later roundings anew.
    "rounded": (Limits(1e-3, 5e-3), Limits(0.75, 100.0)),
}


def bounds_of(precision: str) -> tuple[Limits, Limits]:
    """The limits that always apply, and the most that PyTorch's own error can widen them to."""
    return _BOUNDS[precision]


def limits_for(
    precision: str, own: Errors | None = None, chosen: Mapping[str, float] | None = None, gain: float = 1.0
) -> Limits:
    """The limits of one output.

    Args:
        precision: The one that it is computed in.
        own: PyTorch's error in that precision.
        chosen: The config's `verify`, which outranks all else.
        gain: Its entry in `softmax_gains`. That raises an upper bound, at most to bf16's, and never the lower one.
    """
    floor, ceiling = _BOUNDS[precision]
    own = own or Errors()
    chosen = chosen or {}
    most = ceiling.relative
    if precision in ("tf32", "fp16"):
        most = min(gain * most, _BOUNDS["bf16"][1].relative)
    return Limits(
        chosen.get("relative_error") or min(max(floor.relative, OWN_ERROR_MULTIPLE * own.relative), most),
        chosen.get("worst_error") or min(max(floor.worst, OWN_ERROR_MULTIPLE * own.worst), ceiling.worst),
    )


def softmax_gains(references: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, float]:
    """For each output that holds probabilities, how many times it magnifies a relative error in its logits.

    A logit that is off by 0.01 moves its probability by 1%, however large the logit is. So the gain is their size.
    """
    gains = {}
    for name in references[0]:
        outputs = [reference[name] for reference in references]
        if not all(_holds_probabilities(name, output) for output in outputs):
            continue
        sizes = np.concatenate([_logit_sizes(output) for output in outputs])
        if sizes.size:
            gains[name] = max(1.0, float(sizes.mean(dtype=np.float64)))
    return gains


def _logit_sizes(probabilities: NDArray[Any]) -> NDArray[Any]:
    """A softmax shows only how far each logit lies below its row's best. Among many classes, tiny ones look large."""
    is_positive = probabilities > 0
    if probabilities.size and _sums_to_one(probabilities):
        probabilities = probabilities / probabilities.max(-1, keepdims=True)
    return np.asarray(-np.log(probabilities[is_positive]))


def _sums_to_one(values: NDArray[Any]) -> bool:
    return np.allclose(values.sum(-1), 1, atol=1e-3)


def _holds_probabilities(name: str, values: NDArray[Any]) -> bool:
    if values.dtype.kind != "f" or values.min(initial=0) < 0 or values.max(initial=0) > 1:
        return False
    return name == "scores" or _sums_to_one(values)


def as_rounding(errors: Errors) -> Errors:
    """PyTorch's own error in fp32, from its answer to jittered inputs. A jump, as from a floor, is no rounding."""
    return Errors() if _BOUNDS["fp32"][1].breach(errors) else errors


def worst_of(errors: Iterable[Errors]) -> Errors:
    every = [Errors(), *errors]
    return Errors(max(e.relative for e in every), max(e.worst for e in every), min(e.cosine for e in every))


def noise_floor(references: Iterable[NDArray[Any]]) -> float:
    """The least that counts as a tensor's typical size: a hundredth of the largest in any of its samples.

    Without it, a sample whose right answer is zero but for rounding would be judged by that rounding.
    """
    return 0.01 * max(
        (typical_size(reference.reshape(-1)[:: reference.size // _BLOCK + 1]) for reference in references), default=0.0
    )


def noise_floors(references: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, float]:
    return {name: noise_floor(outputs[name] for outputs in references) for name in references[0]}


def measure(actual: NDArray[Any], expected: NDArray[Any], floor: float = 0.0, *, strict: bool = False) -> Errors:
    """Compare two tensors. NaN on either side, an unmatched infinity or another shape is an infinite error.

    `floor` is the least that counts as their typical size. `strict` is for fp32, where rounding is far too small to
    explain a fault in small elements beside large ones, such as scores beside pixel coordinates.
    """
    if actual.shape != expected.shape:
        return Errors(math.inf, math.inf, 0.0)
    if np.array_equal(actual, expected):
        return Errors()
    if expected.dtype.kind in "biu":
        share = float(np.mean(actual != expected))
        return Errors(share, share, 1.0 - share)
    flat_actual = actual.reshape(-1)
    flat_expected = expected.reshape(-1)
    typical = max(typical_size(flat_expected), floor, 1e-30)
    gap = ours = theirs = dot = worst = rounding = 0.0
    suspects: list[tuple[NDArray[Any], NDArray[Any]]] = []
    # In blocks, which keeps a large tensor's temporaries in the processor's cache.
    for start in range(0, expected.size, _BLOCK):
        left, right = (flat[start : start + _BLOCK].astype(np.float64) for flat in (flat_actual, flat_expected))
        size = np.abs(right)
        if not size.max() < _FILL:
            with np.errstate(invalid="ignore"):
                keep = ~((size >= _FILL) & ((left == right) | _rounds_to(flat_actual[start : start + _BLOCK], right)))
            left = left[keep]
            right = right[keep]
            size = size[keep]
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.abs(left - right)
        if not np.isfinite(difference).all():
            return Errors(math.inf, math.inf, 0.0)
        worst = max(worst, float((difference / (size + typical)).max(initial=0.0)))
        if strict and typical > floor:
            rounding = max(rounding, _SPREAD * float((difference * (size >= typical)).max(initial=0.0)))
            suspects.append((difference[beyond := difference > rounding], size[beyond]))
        gap = gap + _inner(difference, difference)
        dot = dot + _inner(left, right)
        ours = ours + _inner(left, left)
        theirs = theirs + _inner(right, right)
    for difference, size in suspects:
        worst = max(worst, float(((difference - rounding) / (size + _LEAST_SCALE * typical)).max(initial=0.0)))
    if strict and (unmasked := _below_masks(flat_expected)) is not None:
        worst = max(worst, measure(flat_actual[unmasked], flat_expected[unmasked]).worst)
    norm = max(math.sqrt(theirs), floor * math.sqrt(expected.size), 1e-30)
    cosine = dot / math.sqrt(ours * theirs) if ours * theirs > 0 else float(gap == 0)
    return Errors(math.sqrt(gap) / norm, worst, min(cosine, 1.0))


def measure_mask(actual: NDArray[Any], expected: NDArray[Any]) -> Errors:
    """Compare the classes of a photo's pixels: the share that differs, and that which the worst class loses or gains.

    So a small object cannot go missing among many pixels that are right.
    """
    if actual.shape != expected.shape:
        return Errors(math.inf, math.inf, 0.0)
    differs = actual != expected
    share = float(np.count_nonzero(differs) - _TIED_PIXELS) / expected.size
    if share <= 0:
        return Errors()
    classes, sizes = np.unique(expected, return_counts=True)
    size_of = dict(zip(classes.tolist(), sizes.tolist(), strict=True))
    worst = 0.0
    for side in (expected, actual):
        for label, changed in zip(*np.unique(side[differs], return_counts=True), strict=True):
            worst = max(worst, (changed - _TIED_PIXELS) / (size_of.get(label, 0) + _SPECK * expected.size))
    return Errors(share, min(float(worst), 1.0), 1.0 - share)


def _below_masks(values: NDArray[Any]) -> NDArray[np.bool_] | None:
    """The other elements, where some stand far apart as masked logits do. In those, a fault looks like rounding."""
    sizes = np.abs(values)
    largest = float(sizes.max(initial=0.0, where=sizes < 100 * _FILL))
    if largest < 100 or ((below := sizes < largest / 20) != (sizes < largest / 3)).any():
        return None
    return below if sizes.max(initial=0.0, where=below) > 1e-5 * largest else None


def _inner(left: NDArray[Any], right: NDArray[Any]) -> float:
    # Not BLAS: its sums depend on the number of threads, and the manifest must not.
    return float(np.einsum("i,i->", left, right))


def _rounds_to(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    with np.errstate(over="ignore"):
        return np.isfinite(actual) & (expected.astype(actual.dtype) == actual)


def typical_size(values: NDArray[Any]) -> float:
    """The mean size of the values that are not fill; where all are, of the finite ones."""
    sizes = np.abs(values.astype(np.float32, copy=False))
    if not sizes.max(initial=0.0) < _FILL:
        ordinary = sizes[sizes < _FILL]
        sizes = ordinary if ordinary.any() else sizes[np.isfinite(sizes)]
    return float(sizes.mean(dtype=np.float64)) if sizes.size else 0.0


def _rounded(value: float) -> float | None:
    return float(f"{value:.3g}") if math.isfinite(value) else None
