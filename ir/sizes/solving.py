"""Finds what a condition says about the symbols in it. Nothing here has state: `scope.py` acts on the answers.

A symbol's hint is its value in the traced call, where the condition holds. `symbols` are those of the polynomial, the
oldest first. An answer may say more than the condition does, as long as it holds at the hints.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradkiln.ir.sizes.arithmetic import floor_divide, substitute
from gradkiln.ir.sizes.interning import remembered
from gradkiln.ir.sizes.polynomials import ONE, UNBOUNDED, ZERO, FloorDiv, Polynomial, SizeSymbol
from gradkiln.ir.sizes.prover import is_positive

# A bound beyond this only shows that some other symbol has none.
FAR = UNBOUNDED >> 10
OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def _with(polynomial: Polynomial, meanings: Mapping[SizeSymbol, Polynomial]) -> Polynomial:
    return substitute(polynomial, lambda symbol: meanings.get(symbol) or Polynomial.of(symbol))


def _within(symbol: SizeSymbol, lowest: int, highest: int) -> Polynomial:
    """Return the symbol with other bounds, or the one number that they leave."""
    return Polynomial.of(lowest if lowest == highest else replace(symbol, lowest=lowest, highest=highest, hint=lowest))


def without_common_factors(polynomial: Polynomial) -> Polynomial:
    """Divide by all that is common to the terms and positive at the hints. That keeps the sign."""
    shared = Counter(next(iter(polynomial.terms)))
    for monomial in polynomial.terms:
        shared &= Counter(monomial)
    factors = [factor for atom in shared.elements() if is_positive((factor := Polynomial.of(atom)) + ONE)]
    common = Polynomial.of(math.gcd(*polynomial.terms.values()))
    return polynomial.divide(math.prod((factor for factor in factors if factor.hint > 0), start=common))[0]


def linear_in(polynomial: Polynomial, symbol: SizeSymbol) -> tuple[int, Polynomial] | None:
    """Return `factor` and `rest` with `polynomial == factor * symbol + rest`, if `rest` is free of the symbol."""
    factor = polynomial.terms.get((symbol,), 0)
    rest = polynomial - Polynomial.of(factor) * Polynomial.of(symbol)
    return (factor, rest) if factor and symbol not in rest.symbols else None


# Equations: the polynomial is zero.


def solved_symbol(polynomial: Polynomial, symbols: Sequence[SizeSymbol]) -> tuple[SizeSymbol, Polynomial] | None:
    """Solve for the newest symbol that can be. A sum is preferred to a difference, which would need a bound."""
    solutions = []
    for symbol in reversed(symbols):
        if (linear := linear_in(polynomial, symbol)) and abs(linear[0]) == 1:
            solutions.append((symbol, linear[1] * Polynomial.of(-linear[0])))
    return max(solutions, key=lambda solution: is_positive(solution[1] + ONE), default=None)


def matching_symbols(polynomial: Polynomial, symbols: Sequence[SizeSymbol]) -> tuple[SizeSymbol, SizeSymbol] | None:
    """Return a newer and an older symbol that, if they are one, divide out, as in `a * b == c * d`."""
    for newer, older in itertools.combinations(reversed(symbols), 2):
        if newer.hint == older.hint:
            tied = _with(polynomial, {newer: Polynomial.of(older)})
            if not tied.terms or older not in without_common_factors(tied).symbols:
                return newer, older
    return None


def period_of(polynomial: Polynomial, symbol: SizeSymbol) -> int:
    """Return after how many values of the symbol the remainders of all divisions by numbers repeat."""
    divisions = [atom for atom in polynomial.atoms if isinstance(atom, FloorDiv) and symbol in atom.left.symbols]
    return math.lcm(*((atom.right.constant or 1) * period_of(atom.left, symbol) for atom in divisions))


def in_steps(symbol: SizeSymbol, period: int) -> Polynomial:
    """Return `period * k + r`, which are the symbol's values that have the same remainder as its hint."""
    quotient, remainder = divmod(symbol.hint, period)
    lowest, highest = -((remainder - symbol.lowest) // period), (symbol.highest - remainder) // period
    if lowest == highest:
        return Polynomial.of(symbol.hint)
    steps = SizeSymbol(f"{symbol.name}_by_{period}", lowest, highest, quotient, scope=symbol.scope)
    return Polynomial.of(period) * Polynomial.of(steps) + Polynomial.of(remainder)


def needed_periods(polynomial: Polynomial, symbols: Sequence[SizeSymbol]) -> dict[SizeSymbol, int]:
    """Return the periods in whose steps some symbols satisfy the equation, as in `2 * (n // 2) == n`, if there are any.

    A division of a product, such as `batch * rows * columns // 784`, is better served by fixing some of its factors.
    """
    divisions = [atom for atom in polynomial.atoms if isinstance(atom, FloorDiv)]
    if any(len(atom.left.symbols) > 1 for atom in divisions):
        return {}
    periods = {symbol: period for symbol in symbols if (period := period_of(polynomial, symbol)) > 1}
    stepped = {symbol: in_steps(symbol, period) for symbol, period in periods.items()}
    return periods if _with(polynomial, stepped) == ZERO else {}


def symbols_to_fix(polynomial: Polynomial, symbols: Sequence[SizeSymbol]) -> list[SizeSymbol]:
    """Return symbols at whose hints the equation holds for all values of the others. The oldest are spared first."""
    fixed = {symbol: Polynomial.of(symbol.hint) for symbol in symbols}
    for symbol in symbols:
        others = {other: value for other, value in fixed.items() if other != symbol}
        if _with(polynomial, others) == ZERO:
            fixed = others
    return list(fixed)


# Inequalities: the polynomial is not negative.


@remembered
def implied_range(polynomial: Polynomial, symbol: SizeSymbol) -> tuple[int, int]:
    """Return the symbol's bounds, less the values at either end for which the inequality provably fails."""

    def may_hold(lowest: int, highest: int) -> bool:
        return not is_positive(-_with(polynomial, {symbol: _within(symbol, lowest, highest)}))

    lowest, highest = symbol.lowest, symbol.highest
    if not may_hold(lowest, lowest):
        values = range(lowest, symbol.hint)
        lowest += bisect.bisect_left(values, True, key=lambda value: may_hold(symbol.lowest, value))
    far = min(highest, FAR)
    if far > symbol.hint and not may_hold(far, highest):
        # Most bounds are near the hint, so the search starts there.
        near = 2 * symbol.hint + 1
        while near < far and may_hold(near, highest):
            near *= 8
        far = min(near, far)
        values = range(far, symbol.hint, -1)
        highest = far - bisect.bisect_left(values, True, key=lambda value: may_hold(value, symbol.highest))
    return lowest, highest


def dependent_bound(polynomial: Polynomial, symbol: SizeSymbol) -> tuple[bool, Polynomial] | None:
    """Return whether the inequality bounds the symbol from below, and by what, if it is linear in it."""
    linear = linear_in(polynomial, symbol)
    if linear is None:
        return None
    factor, rest = linear
    quotient = floor_divide(rest, Polynomial.of(abs(factor)))
    return (True, -quotient) if factor > 0 else (False, quotient)
