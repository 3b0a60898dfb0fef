"""Proves that a polynomial is positive wherever its symbols are within their bounds. A yes is certain; a no is not.

Atoms are eliminated one at a time, the outermost first. Between two bounds on an atom, a polynomial is a weighted mean
of its Bernstein coefficients, which no longer hold that atom. So it is positive if they all are. For an atom that
occurs only to the first power, they are just the values at the two bounds.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import TypeAlias

from gradkiln.ir.sizes.interning import remembered
from gradkiln.ir.sizes.polynomials import ONE, ZERO, Atom, Extreme, FloorDiv, Polynomial, SizeSymbol, interval_of

# The search is exponential in the number of atoms, so it says no once it has looked at so many terms.
_BUDGET = 20_000
# The most terms for which each choice among the sides of a minimum is tried.
_MOST_SIDES = 3
# The depth of a maximum, as of the lengths in a list, beyond which only the quick ways to a proof are tried.
_DEEP = 2

# A positive `scale`, and pairs of polynomials between which `scale * atom` lies.
_Ranges: TypeAlias = tuple[Polynomial, list[tuple[Polynomial, Polynomial]]]


@functools.lru_cache(maxsize=1 << 14)
def is_positive(polynomial: Polynomial) -> bool:
    """Whether the value is provably at least 1."""
    return _Search().is_positive(polynomial) or _has_no_negative_coefficient(polynomial)


def _has_no_negative_coefficient(polynomial: Polynomial) -> bool:
    """Prove it for each power of the symbol that is a factor of the most terms, as an inner size is in an offset.

    Each claim is then about integers again. That `n // 3 <= n - 1` rests on this, and is lost once it is multiplied.
    """
    factors = Counter(atom for monomial in polynomial.terms for atom in monomial if isinstance(atom, SizeSymbol))
    symbol = max(factors, key=lambda symbol: (factors[symbol], symbol.name), default=None)
    if symbol is None or factors[symbol] < 2 or _has_counterexample(polynomial):
        return False
    rest, *powers = polynomial.coefficients(symbol)
    return is_positive(rest) and all(is_positive(coefficient + ONE) for coefficient in powers)


class _Search:
    """The search for one proof. It shares no lemma with another, so that its answer does not depend on their order."""

    def __init__(self) -> None:
        self._lemmas: dict[Polynomial, bool] = {}
        self._terms_left = _BUDGET

    def is_positive(self, polynomial: Polynomial) -> bool:
        self._terms_left -= len(polynomial.terms)
        if polynomial not in self._lemmas:
            self._lemmas[polynomial] = self._prove(polynomial)
        return self._lemmas[polynomial]

    def _prove(self, polynomial: Polynomial) -> bool:
        if polynomial.interval[0] > 0:
            return True
        if self._terms_left < 0 or _has_counterexample(polynomial):
            return False
        atom = max(polynomial.atoms, key=lambda atom: (_depth(atom), _period(atom), str(atom)))
        coefficients = polynomial.coefficients(atom)
        if not isinstance(atom, FloorDiv) and len(coefficients) == 2:
            rest, slope = coefficients
            if slope.constant or (_is_deep(atom) and math.prod(slope.interval) >= 0):
                return self._prove_linear(atom, rest, slope)
        return any(
            all(map(self.is_positive, _bernstein(coefficients, low, high, scale)))
            for scale, ranges in (*_ranges_by_siblings(atom, polynomial), _ranges(atom))
            for low, high in ranges
        ) or any(map(self.is_positive, _side_for_each_term(atom, coefficients)))

    def _prove_linear(self, atom: SizeSymbol | Extreme, rest: Polynomial, slope: Polynomial) -> bool:
        """Prove `rest + slope * atom` for a `slope` that keeps its sign.

        Only one end counts. The other may be no value at all, as 0 is not where `p <= n - t` and `t > n`.
        """

        def holds_at(end: Polynomial) -> bool:
            return self.is_positive(rest + slope * end)

        rises = slope.interval[0] >= 0
        last = Polynomial.of(interval_of(atom)[0 if rises else 1])
        if isinstance(atom, SizeSymbol):
            return any(map(holds_at, (*(atom.at_least if rises else atom.at_most), last)))
        if _is_deep(atom) and _are_independent(rest, Polynomial.of(atom)) and _has_tight_interval(atom):
            return holds_at(last)
        enough = any if rises == (atom.function == "max") else all
        return enough(map(holds_at, (atom.left, atom.right))) or holds_at(last)


def _side_for_each_term(atom: Atom, coefficients: list[Polynomial]) -> Iterator[Polynomial]:
    """Yield lower bounds on a polynomial from which a few terms take a minimum, each with a side of its own for that.

    A diagonal of `min(rows, columns)` elements stays within the rows by one, and within the columns by the other.
    """
    if not (isinstance(atom, Extreme) and atom.function == "min" and len(coefficients) == 2):
        return
    rest, slope = coefficients
    terms = [Polynomial([term]) for term in slope.terms.items()]
    if 1 < len(terms) <= _MOST_SIDES and all(term.interval[1] <= 0 for term in terms):
        for sides in itertools.product((atom.left, atom.right), repeat=len(terms)):
            yield sum(map(operator.mul, terms, sides), rest)


def _is_deep(atom: Atom) -> bool:
    return isinstance(atom, Extreme) and _depth(atom) > _DEEP


@remembered
def _has_tight_interval(atom: Extreme | FloorDiv) -> bool:
    """Whether no terms within it can cancel, as those of `n - min(n, 1)` do."""
    sides = atom.left, atom.right
    inner = [part for side in sides for part in side.atoms if not isinstance(part, SizeSymbol)]
    return all(sum(map(len, side.terms)) <= 1 for side in sides) and all(map(_has_tight_interval, inner))


def _are_independent(a: Polynomial, b: Polynomial) -> bool:
    return a.symbols.isdisjoint(b.symbols) and not any(s.at_least or s.at_most for s in a.symbols | b.symbols)


def _has_counterexample(polynomial: Polynomial) -> bool:
    """Try the two far corners and the hints, which spares the search for a proof of most false claims."""
    return not polynomial.symbols or min(map(polynomial.evaluate, _samples(polynomial.symbols)), default=1) <= 0


@remembered
def _samples(symbols: frozenset[SizeSymbol]) -> list[dict[SizeSymbol, int]]:
    """Return the least values of all the symbols, their hints and their greatest, where those are possible together."""
    symbols = symbols.union(*(symbol.depends_on for symbol in symbols))
    points = [{symbol: getattr(symbol, end) for symbol in symbols} for end in ("lowest", "hint", "highest")]
    return [point for point in points if all(symbol.admits(point) for symbol in symbols)]


@remembered
def _depth(atom: Atom) -> int:
    parts = [*atom.at_least, *atom.at_most] if isinstance(atom, SizeSymbol) else [atom.left, atom.right]
    return max((1 + _depth(inner) for part in parts for inner in part.atoms), default=0)


@remembered
def _period(atom: Atom) -> Fraction:
    """Return how much the leading term of a dividend must grow for its quotient by a number to grow by 1, or else 0."""
    if not isinstance(atom, FloorDiv) or not atom.right.constant:
        return Fraction(0)
    return Fraction(atom.right.constant, atom.left.leading_term()[1])


def _ranges_by_siblings(atom: Atom, polynomial: Polynomial) -> Iterator[_Ranges]:
    """Bound a quotient by others that are nearly a multiple of it, such as `(n + 3) // 4` by `(n + 1) // 2`.

    Their roundings are related, and that a strided layer reads within the layer before rests on it.
    """
    if not isinstance(atom, FloorDiv) or not (divisor := atom.right.constant):
        return
    for other in sorted(polynomial.atoms - {atom}, key=lambda other: (-_period(other), str(other))):
        if not isinstance(other, FloorDiv) or not (step := other.right.constant):
            continue
        scale, rest = divmod(_period(atom), _period(other))
        excess = (Polynomial.of(scale * step) * atom.left - atom.right * other.left).constant
        if scale > 0 and not rest and excess is not None:
            # Before rounding, `scale * atom` is `other` plus `shift`. Each then loses less than 1.
            shift = Fraction(excess, divisor * step)
            low, high = math.ceil(shift - scale + Fraction(scale, divisor)), math.floor(shift + 1 - Fraction(1, step))
            base = Polynomial.of(other)
            yield Polynomial.of(scale), [(base + Polynomial.of(low), base + Polynomial.of(high))]


def _ranges(atom: Atom) -> _Ranges:
    """Return the bounds that an atom has by itself, in simpler atoms."""
    scale = atom.right if isinstance(atom, FloorDiv) else ONE
    low, high = (scale * Polynomial.of(bound) for bound in interval_of(atom))
    if isinstance(atom, FloorDiv):
        highs, least = [atom.left, high], atom.left.interval[0]
        if scale.constant and least % scale.constant:
            # It rises by at most 1 at a time from its least value. So `n // 3 < n` where `n` is positive.
            highs.append(low + scale * (atom.left - Polynomial.of(least)))
        return scale, list(itertools.product([atom.left - scale + ONE, low], highs))
    if isinstance(atom, Extreme):
        sides = atom.left, atom.right
        return scale, [sides, *((side, high if atom.function == "max" else low) for side in sides), (low, high)]
    return scale, list(itertools.product([*atom.at_least, low], [*atom.at_most, high]))


def _bernstein(coefficients: list[Polynomial], a: Polynomial, b: Polynomial, scale: Polynomial) -> list[Polynomial]:
    """Return positive multiples of the Bernstein coefficients, for `x` between `a / scale` and `b / scale`.

    They are the coefficients in `t` after putting `x = (a + b t) / (scale (1 + t))` and clearing the denominator.
    """
    result, denominator = [coefficients[-1]], [ONE]
    for coefficient in reversed(coefficients[:-1]):
        denominator = _times_linear(denominator, scale, scale)
        result = [r + coefficient * d for r, d in zip(_times_linear(result, a, b), denominator, strict=True)]
    return result


def _times_linear(coefficients: list[Polynomial], a: Polynomial, b: Polynomial) -> list[Polynomial]:
    """Multiply a polynomial in `t` by `a + b t`."""
    return [same * a + lower * b for same, lower in zip([*coefficients, ZERO], [ZERO, *coefficients], strict=True)]
