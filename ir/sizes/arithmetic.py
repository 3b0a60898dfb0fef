"""The operations on polynomials that make atoms, and so ask the prover whether one is needed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from gradkiln.ir.sizes.polynomials import ONE, ZERO, Atom, Extreme, FloorDiv, Polynomial, SizeSymbol, interval_of
from gradkiln.ir.sizes.prover import is_positive

_MOST_CASES = 32


@functools.lru_cache(maxsize=1 << 12)
def floor_divide(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    """Divide by what is positive, and leave as little as can be within an atom, so that equal quotients look alike."""
    whole, rest = dividend.divide(divisor)
    if rest.constant is None and rest.leading_term()[1] < 0:
        whole, rest = (divisor - ONE - dividend).divide(divisor)
        return -(whole + _proper_quotient(rest, divisor))
    return whole + _proper_quotient(rest, divisor)


def _proper_quotient(rest: Polynomial, divisor: Polynomial) -> Polynomial:
    """Return `rest // divisor` for what long division left."""
    for quotient in (0, -1):
        remainder = rest - Polynomial.of(quotient) * divisor
        if is_positive(remainder + ONE) and is_positive(divisor - remainder):
            return Polynomial.of(quotient)
    # `(a // b + c) // d` is `(a + b c) // (b d)`, so a stack of strided layers makes one atom.
    for atom in sorted(rest.atoms, key=str):
        if isinstance(atom, FloorDiv) and atom.right.constant and (rest - Polynomial.of(atom)).constant is not None:
            return floor_divide(atom.left + (rest - Polynomial.of(atom)) * atom.right, atom.right * divisor)
    # A constant term that the common factor does not divide cannot carry the sum over a multiple of the divisor.
    factors = [coefficient for monomial, coefficient in rest.terms.items() if monomial]
    common = Polynomial.of(math.gcd(*factors, *divisor.terms.values()))
    if common != ONE:
        return floor_divide(rest.divide(common)[0], divisor.divide(common)[0])
    atom = FloorDiv(rest, divisor)
    lowest, highest = interval_of(atom)
    return Polynomial.of(lowest if lowest == highest else atom)


@functools.lru_cache(maxsize=1 << 12)
def extreme(function: Literal["min", "max"], a: Polynomial, b: Polynomial) -> Polynomial:
    """Return the minimum or the maximum."""
    for smaller, larger in ((a, b), (b, a)):
        if is_positive(larger - smaller + ONE):
            return smaller if function == "min" else larger
    left, right = sorted((a, b), key=str)
    return Polynomial.of(Extreme(function, left, right))


@functools.lru_cache(maxsize=1 << 12)
def is_positive_by_cases(polynomial: Polynomial) -> bool:
    """Prove a claim about one size from data for each part of its range, where roundings and extremes hinder that.

    It is slow, but such a size has no trace at fixed sizes to fall back on.
    """
    found = [symbol for symbol in polynomial.symbols if symbol.from_data]
    if len(found) != 1 or all(isinstance(atom, SizeSymbol) for atom in polynomial.atoms):
        return False
    (symbol,) = found
    hints = {other: other.hint for other in polynomial.symbols}
    if any(polynomial.evaluate(hints | {symbol: value}) <= 0 for value in (symbol.lowest, symbol.hint, symbol.highest)):
        return False
    waiting = [(symbol.lowest, symbol.highest)]
    for low, high in itertools.islice(waiting, _MOST_CASES):
        part = low if low == high else replace(symbol, lowest=low, highest=high, hint=low)
        if not is_positive(with_symbol(polynomial, symbol, Polynomial.of(part))):
            if low == high:
                return False
            # The trouble is nearly always at small sizes.
            middle = min((low + high) // 2, 2 * low + 3)
            waiting += (low, middle), (middle + 1, high)
    return len(waiting) <= _MOST_CASES


def with_symbol(polynomial: Polynomial, symbol: SizeSymbol, meaning: Polynomial) -> Polynomial:
    """Put its `meaning` in the place of one symbol."""
    return substitute(polynomial, lambda other: meaning if other is symbol else Polynomial.of(other))


def substitute(polynomial: Polynomial, meaning: Callable[[SizeSymbol], Polynomial]) -> Polynomial:
    """Put its `meaning` in the place of each symbol."""

    def of_atom(atom: Atom) -> Polynomial:
        if isinstance(atom, SizeSymbol):
            return meaning(atom)
        left, right = substitute(atom.left, meaning), substitute(atom.right, meaning)
        if (left, right) == (atom.left, atom.right):
            return Polynomial.of(atom)
        if isinstance(atom, Extreme):
            return extreme(atom.function, left, right)
        return left if right.interval[1] < 1 else floor_divide(left, right)

    meanings = {atom: of_atom(atom) for atom in polynomial.atoms}
    if all(meant is Polynomial.of(atom) for atom, meant in meanings.items()):
        return polynomial
    total = ZERO
    for monomial, coefficient in polynomial.terms.items():
        total += math.prod((meanings[atom] for atom in monomial), start=Polynomial.of(coefficient))
    return total
