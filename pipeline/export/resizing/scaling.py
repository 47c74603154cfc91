"""A size times a quotient, rounded as Python rounds it in float64, and computed in integers alone."""

from __future__ import annotations

from typing import Literal

from pipeline.export.resizing.nodes import Sizes, where

Rounding = Literal["down", "up", "to_even", "half_up"]

#: The bits of a float64 after its leading one.
_MANTISSA = 52
#: A quotient is multiplied by this, so that one below 1 has a leading bit too.
_SHIFT = 1 << 16


def scaled(dividend: Sizes, divisor: Sizes, factor: Sizes, rounding: Rounding = "down", unit: int = 1) -> Sizes:
    """`int(dividend / divisor * factor / unit)`, or its `math.ceil`, its `round`, or `int(... + 0.5)`.

    The operands are positive, the quotient lies between 2**-16 and 2**16, and the product below 2**30.
    """
    # A product that lies beside a whole number of halves still does so once it is divided by the unit.
    quarters = _quarters(dividend, divisor, factor)
    half = 2 * unit
    whole = 4 * unit
    if rounding == "to_even":
        # With `quarters // whole % 2` in place of this choice, TensorRT-RTX 1.7 takes a padded size to be negative.
        return where(quarters % (2 * whole) < whole, quarters + (half - 1), quarters + half) // whole
    if rounding == "half_up":
        # The one sum that is itself rounded is that of a half and the float just below it, which gives 1.
        return where(quarters < half, 2 * dividend * factor // (divisor * unit), (quarters + half) // whole)
    return (quarters + (whole - 1)) // whole if rounding == "up" else quarters // whole


def _quarters(dividend: Sizes, divisor: Sizes, factor: Sizes) -> Sizes:
    """Four times the product. An odd number stands for anything between its two neighbours.

    Where the true product is a whole number of halves, Python's may lie beside it: the quotient is rounded to 53 bits,
    and the factor makes that error more than half of the product's own last bit. That is why DETR's longer edge is
    sometimes 1332, and not 1333.
    """
    quarters = 2 * (2 * dividend * factor // divisor)
    leading = _leading_bit(dividend * _SHIFT // divisor)
    # Cut to 53 bits, the quotient would lack `rest / divisor` of its last one.
    rest = dividend * _SHIFT % divisor * ((1 << _MANTISSA) // leading % divisor) % divisor
    is_rounded_down = 2 * rest < divisor
    error = where(is_rounded_down, rest, divisor - rest)
    beside = where(is_rounded_down, quarters - 1, quarters + 1)
    is_beside = 8 * error * factor * leading > _leading_bit(beside) * divisor * _SHIFT
    return where(2 * dividend * factor % divisor > 0, quarters + 1, where(is_beside, beside, quarters))


def _leading_bit(number: Sizes) -> Sizes:
    """The greatest power of two that is at most a number below 2**32, or else 1."""
    power = number * 0 + 1
    for bits in (16, 8, 4, 2, 1):
        higher = power * (1 << bits)
        power = where(number < higher, power, higher)
    return power
