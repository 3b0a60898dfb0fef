"""Floats that are computed from symbolic sizes, as in the `floor(float(n) * 0.5)` that exporters write.

Such a detour stays symbolic only where floating-point arithmetic gives exactly what integer arithmetic would.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gradkiln.ir.sizes import Dim, is_symbolic, refined
from gradkiln.ir.sizes.symbolic import as_polynomial
from gradkiln.ir.types import DType

# Whether a comparison of sizes may be relied on: `provable`, or `holds`, which makes it a fact if need be.
Ask = Callable[[bool], bool]

# A factor such as 0.7 is taken to mean a fraction whose denominator is at most this.
_PLAINEST = 1000


class Quotient(NamedTuple):
    """The float that is nearest to a quotient of sizes. The denominator is positive."""

    numerator: Dim
    denominator: Dim = 1


def _content(size: Dim) -> int:
    """Return the greatest number that divides all the terms of a size."""
    return math.gcd(*as_polynomial(size).terms.values())


def quotient(numerator: Dim, denominator: Dim) -> Quotient:
    """Return a quotient with its common numerical factor cancelled."""
    common = math.gcd(_content(numerator), _content(denominator))
    return Quotient(numerator // common, denominator // common)


def _capacity(dtype: DType) -> int:
    """Return the number up to which a float type holds every integer."""
    return 2 << int(np.finfo(dtype.numpy).nmant)


def is_exact(x: Quotient, dtype: DType, ask: Ask) -> bool:
    """Whether a float of this type is the quotient itself, with nothing rounded away."""
    numerator, denominator = refined(x)
    if is_symbolic(denominator) or denominator.bit_count() != 1 or denominator > 2**64:
        return False
    limit = _capacity(dtype)
    return ask(numerator <= limit) and ask(numerator >= -limit)


def floor(x: Quotient, dtype: DType, ask: Ask) -> Dim | None:
    """Return the floor of a float, or None if its rounding might show in that."""
    numerator, denominator = refined(x)
    limit = _capacity(dtype)
    if not is_symbolic(denominator) and denominator > _PLAINEST and (content := _content(numerator)):
        # Where 0.7 of a size is whole, the product must not be rounded to the float below.
        factor = Fraction(content, denominator)
        meant = factor.limit_denominator(_PLAINEST)
        if meant and -Fraction(1, 2 * limit) <= factor / meant - 1 <= Fraction(1, limit) and ask(numerator >= 0):
            numerator, denominator, limit = numerator // content * meant.numerator, meant.denominator, limit // 2
    # Below the limit, a quotient that is not whole is too far from a whole number to be rounded to one.
    return numerator // denominator if ask(numerator < limit) and ask(numerator > -limit) else None


def ceil(x: Quotient, dtype: DType, ask: Ask) -> Dim | None:
    """Return the ceiling of a float, or None if its rounding might show in that."""
    numerator, denominator = refined(x)
    limit = _capacity(dtype)
    return -(-numerator // denominator) if ask(numerator < limit) and ask(numerator > -limit) else None
