"""Which of Python's operations on integers keep a size a size."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradkiln.ir.sizes import Dim, SizeSymbol, hint, maximum, minimum
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import as_polynomial

COMPARISONS = frozenset({operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne})
LARGEST_I64 = 2**63 - 1
# The prover's time grows quickly with each of these, and a loop can make any of them grow without bound.
_MOST_FACTORS = 8
_MOST_TERMS = 256
_MOST_NONLINEAR_TERMS = 24
_MOST_NESTING = 6


def _power(base: Dim, exponent: Dim) -> Dim | None:
    if type(exponent) is not int or not 0 <= exponent <= _MOST_FACTORS:
        return None
    power: Dim = 1
    for _ in range(exponent):
        power *= base
        if not _is_manageable(power):
            return None
    return power


def _shifting(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda size, bits: function(size, 1 << bits) if type(bits) is int and 0 <= bits < 63 else None


def _masked(a: Dim, b: Dim) -> Dim | None:
    """Return `a & b`, if one of them keeps just the lowest bits, or just the others."""
    size, mask = (b, a) if type(a) is int else (a, b)
    if type(mask) is not int:
        return None
    if mask >= 0:
        return size % (mask + 1) if (mask + 1).bit_count() == 1 else None
    return size // -mask * -mask if mask.bit_count() == 1 else None


_SAME = (operator.pos, operator.index, int, round, math.floor, math.ceil, math.trunc)
_DIRECT = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
# By the function and its number of operands.
_ON_SIZES: dict[tuple[Callable[..., Any], int], Callable[..., Dim | None]] = {
    **{(function, 1): lambda size: size for function in _SAME},
    **{(function, 2): function for function in _DIRECT},
    (operator.neg, 1): operator.neg,
    # Unlike `max(size, -size)`, this is provably not negative.
    (operator.abs, 1): lambda size: maximum(size, 0) + maximum(-size, 0),
    (operator.invert, 1): lambda size: -size - 1,
    (operator.lshift, 2): _shifting(operator.mul),
    (operator.rshift, 2): _shifting(operator.floordiv),
    (operator.and_, 2): _masked,
    (pow, 2): _power,
    (min, 2): minimum,
    (max, 2): maximum,
}


def _parts(polynomial: Polynomial, depth: int = 0) -> Iterator[tuple[Polynomial, int]]:
    """Yield a polynomial and all those within its atoms, each with how deep it lies."""
    yield polynomial, depth
    for atom in polynomial.atoms:
        if not isinstance(atom, SizeSymbol):
            yield from _parts(atom.left, depth + 1)
            yield from _parts(atom.right, depth + 1)


def _is_manageable(size: Dim) -> bool:
    terms = nonlinear = 0
    for part, depth in _parts(as_polynomial(size)):
        terms += len(part.terms)
        nonlinear += sum(len(monomial) > 1 for monomial in part.terms)
        if depth > _MOST_NESTING or terms > _MOST_TERMS or nonlinear > _MOST_NONLINEAR_TERMS:
            return False
        if any(len(monomial) > _MOST_FACTORS or abs(factor) > LARGEST_I64 for monomial, factor in part.terms.items()):
            return False
    return abs(hint(size)) <= LARGEST_I64


def may_overflow(size: Dim) -> bool:
    """Whether the bounds let a size, or a part of it, exceed 64 bits."""
    return any(max(map(abs, part.interval)) > LARGEST_I64 for part, _ in _parts(as_polynomial(size)))


def on_sizes(function: Callable[..., Any], sizes: Sequence[Dim]) -> Dim | None:
    """Return the result of a function as a size, if it is one that the prover can manage."""
    operation = _ON_SIZES.get((function, len(sizes)))
    size = operation(*sizes) if operation else None
    return size if size is not None and _is_manageable(size) else None
