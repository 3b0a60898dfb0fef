"""Integer polynomials over atoms, in a normal form: equal polynomials have equal terms.

An atom is a symbol, or one of the functions that no polynomial expresses: a floor division, a minimum or a maximum.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from gradkiln.ir.sizes.interning import Interned, remembered

Interval: TypeAlias = tuple[int, int]
# A quotient can have exponentially more terms than its dividend. Long division gives up at so many more.
_MOST_EXTRA_TERMS = 64
# The highest value of a symbol that has no bound of its own. No tensor has more bytes.
UNBOUNDED = 1 << 40


@dataclass(frozen=True, eq=False)
class SizeSymbol(Interned):
    """A size that may be anything from `lowest` to `highest`, both included, and is expected to be near `hint`.

    `at_least` and `at_most` are further bounds, in earlier symbols. `scope` is the number of the `SizeScope` that
    declared it, if one did. One that is `from_data` gets its value from a node, and not from the call, and its hint is
    only a guess.
    """

    name: str
    lowest: int
    highest: int
    hint: int
    at_least: tuple[Polynomial, ...] = ()
    at_most: tuple[Polynomial, ...] = ()
    scope: int = 0
    from_data: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.lowest <= self.hint <= self.highest or self.lowest == self.highest:
            raise ValueError(f"the symbol {self.name} needs 0 <= min <= hint <= max, and min < max")

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def depends_on(self) -> frozenset[SizeSymbol]:
        """The symbols in its bounds, and in theirs."""
        direct = [symbol for bound in (*self.at_least, *self.at_most) for symbol in bound.symbols]
        return frozenset(direct).union(*(symbol.depends_on for symbol in direct))

    def admits(self, bindings: Bindings) -> bool:
        """Whether its value is within all its bounds."""
        lowest = max((self.lowest, *(bound.evaluate(bindings) for bound in self.at_least)))
        highest = min((self.highest, *(bound.evaluate(bindings) for bound in self.at_most)))
        return lowest <= bindings[self] <= highest


@dataclass(frozen=True, eq=False)
class FloorDiv(Interned):
    """`left // right`, where `right` is at least 1.

    That may rest on a fact which no bounds express. At the values that it rules out, `right` counts as 1.
    """

    left: Polynomial
    right: Polynomial

    @remembered
    def __str__(self) -> str:
        texts = str(self.left), str(self.right)
        left, right = (text if text.isidentifier() or text.isdigit() else f"({text})" for text in texts)
        return f"{left}//{right}"


@dataclass(frozen=True, eq=False)
class Extreme(Interned):
    """The minimum or the maximum of two polynomials."""

    function: Literal["min", "max"]
    left: Polynomial
    right: Polynomial

    def __str__(self) -> str:
        return f"{self.function}({self.left},{self.right})"

    def choose(self, left: int, right: int) -> int:
        """Apply the function to two numbers."""
        return min(left, right) if self.function == "min" else max(left, right)


Atom: TypeAlias = SizeSymbol | FloorDiv | Extreme
# A product of atoms, sorted by their text. A power is a repeat, and the empty product is 1.
Monomial: TypeAlias = tuple[Atom, ...]
Bindings: TypeAlias = Mapping[SizeSymbol, int]


class Polynomial(Interned):
    """A sum of monomials, each with a coefficient that is not zero. It never changes. The leading term is first."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        sums: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        self.terms = {monomial: sums[monomial] for monomial in sorted(sums, key=_order, reverse=True) if sums[monomial]}

    def key(self) -> tuple[Hashable, ...]:
        """Return the terms as a set, since symbols of one name have no order."""
        return (frozenset(self.terms.items()),)

    @staticmethod
    @remembered
    def of(value: Atom | int) -> Polynomial:
        """Return the polynomial of one atom or one number."""
        return Polynomial([((), value)] if isinstance(value, int) else [((value,), 1)])

    @remembered
    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *other.terms.items()])

    @remembered
    def __neg__(self) -> Polynomial:
        return Polynomial((monomial, -coefficient) for monomial, coefficient in self.terms.items())

    @remembered
    def __sub__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *[(monomial, -times) for monomial, times in other.terms.items()]])

    @remembered
    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial([(_product(a, b), x * y) for a, x in self.terms.items() for b, y in other.terms.items()])

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = ""
        # Added terms come first, and among them the higher degrees.
        for monomial in sorted(self.terms, key=lambda m: (self.terms[m] < 0, -len(m), _order(m))):
            coefficient = self.terms[monomial]
            is_bare = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and text))
            factors = [f"({atom})" if isinstance(atom, FloorDiv) and not is_bare else str(atom) for atom in monomial]
            if abs(coefficient) != 1 or not monomial:
                factors.insert(0, str(abs(coefficient)))
            text += ("-" if coefficient < 0 else "+") + "*".join(factors)
        return text.removeprefix("+") or "0"

    @functools.cached_property
    def constant(self) -> int | None:
        """The number that this is, if it has no atom."""
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def atoms(self) -> set[Atom]:
        """The atoms in the terms, without those within other atoms."""
        return {atom for monomial in self.terms for atom in monomial}

    @functools.cached_property
    def symbols(self) -> frozenset[SizeSymbol]:
        """The symbols on which the value depends."""
        found: set[SizeSymbol] = set()
        for atom in self.atoms:
            found |= {atom} if isinstance(atom, SizeSymbol) else atom.left.symbols | atom.right.symbols
        return frozenset(found)

    @functools.cached_property
    def is_from_data(self) -> bool:
        """Whether any of its symbols is."""
        return any(symbol.from_data for symbol in self.symbols)

    @functools.cached_property
    def scope(self) -> int:
        """The `scope` of its symbols."""
        return max((symbol.scope for symbol in self.symbols), default=0)

    @functools.cached_property
    def hint(self) -> int:
        """The value when each symbol is its hint."""
        return self.evaluate({symbol: symbol.hint for symbol in self.symbols})

    @functools.cached_property
    def interval(self) -> Interval:
        """Bounds on the value, by interval arithmetic. They are loose where terms cancel."""
        lowest = highest = 0
        for monomial, coefficient in self.terms.items():
            low = high = coefficient
            for least, most in map(interval_of, monomial):
                corners = low * least, low * most, high * least, high * most
                low, high = min(corners), max(corners)
            lowest += low
            highest += high
        return lowest, highest

    def evaluate(self, bindings: Bindings) -> int:
        """Return the value when the symbols have these."""
        total = 0
        for monomial, term in self.terms.items():
            for atom in monomial:
                term *= bindings[atom] if isinstance(atom, SizeSymbol) else _evaluate(atom, bindings)
            total += term
        return total

    def leading_term(self) -> tuple[Monomial, int]:
        """Return a term of the highest degree. That of a product is the product of its factors' leading terms."""
        return next(iter(self.terms.items()))

    @remembered
    def divide(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """Return `q` and `r` with `self == q * divisor + r`, by long division. `r` is zero if a short `q` allows."""
        lead, lead_coefficient = divisor.leading_term()
        quotient, remainder, rest = ZERO, ZERO, self
        while rest.terms:
            monomial, coefficient = rest.leading_term()
            if (others := _cofactor(monomial, lead)) is not None:
                times = coefficient // lead_coefficient
                if monomial and times < 0 and coefficient % lead_coefficient:
                    # Rounding toward zero keeps `n - m` from becoming `-4 * m` and `n + 3 * m`, whose bounds are loose.
                    times += 1
                step = Polynomial([(others, times)])
                quotient += step
                if len(quotient.terms) > len(self.terms) + _MOST_EXTRA_TERMS:
                    return ZERO, self
                rest -= step * divisor
            left_over = Polynomial([(monomial, rest.terms.get(monomial, 0))])
            remainder += left_over
            rest -= left_over
        return quotient, remainder

    def coefficients(self, atom: Atom) -> list[Polynomial]:
        """Return the factor of each power of `atom`, from the power 0 up."""
        degree = max(monomial.count(atom) for monomial in self.terms)
        terms: list[list[tuple[Monomial, int]]] = [[] for _ in range(degree + 1)]
        for monomial, coefficient in self.terms.items():
            terms[monomial.count(atom)].append((tuple(other for other in monomial if other != atom), coefficient))
        return [Polynomial(power) for power in terms]


@remembered
def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """The key of the graded reverse lexicographic order."""
    return len(monomial), [str(atom) for atom in monomial]


@remembered
def _product(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=str))


def _cofactor(monomial: Monomial, factor: Monomial) -> Monomial | None:
    """Return the monomial that, times `factor`, is `monomial`, if there is one."""
    others = list(monomial)
    for atom in factor:
        if atom not in others:
            return None
        others.remove(atom)
    return tuple(others)


@remembered
def interval_of(atom: Atom) -> Interval:
    """Return bounds on the value of an atom."""
    if isinstance(atom, SizeSymbol):
        return atom.lowest, atom.highest
    left, right = atom.left.interval, atom.right.interval
    if isinstance(atom, Extreme):
        return atom.choose(left[0], right[0]), atom.choose(left[1], right[1])
    corners = [dividend // max(divisor, 1) for dividend in left for divisor in right]
    return min(corners), max(corners)


def _evaluate(atom: FloorDiv | Extreme, bindings: Bindings) -> int:
    left, right = atom.left.evaluate(bindings), atom.right.evaluate(bindings)
    return atom.choose(left, right) if isinstance(atom, Extreme) else left // max(right, 1)


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)
