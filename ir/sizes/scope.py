"""The symbols of one trace, and the facts that it learns about them.

While a scope is active, a question that the bounds do not decide is answered from the hints, which are the traced
call's sizes. The answer becomes a `Fact` that later calls must share. It also refines the symbols: one is replaced by
others or by a number, or gets tighter bounds. Every size that already exists is read in the refined symbols, so what
was decided is provable from then on, and the finished graph needs no fact in order to be right.

Questions about sizes from data go to `from_data.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from gradkiln.ir.sizes import solving
from gradkiln.ir.sizes.arithmetic import floor_divide, substitute
from gradkiln.ir.sizes.from_data import DataSymbols, Failure
from gradkiln.ir.sizes.polynomials import ONE, UNBOUNDED, ZERO, Extreme, Polynomial, SizeSymbol
from gradkiln.ir.sizes.prover import is_positive
from gradkiln.ir.sizes.symbolic import Condition, Dim, SizeError, active, as_polynomial, as_size

_numbers = itertools.count(1)
# Each fact costs time for every relation. So many come of sorting by size, and few other calls would share them all.
_MOST_RELATIONS = 64


class Fact(NamedTuple):
    """A comparison that held in the traced call, and `where` it was asked. Only the names of its symbols matter."""

    left: Polynomial
    relation: str
    right: Polynomial
    where: Any

    @property
    def names(self) -> set[str]:
        """The names of the symbols in it."""
        return {symbol.name for symbol in self.left.symbols | self.right.symbols}

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


class SizeScope:
    """A context manager, and the `Scope` of `symbolic.py`. `locate` tells where a question is being asked.

    A call fits the trace if its values for the `declared` symbols, and the `derived` ones that follow from those in
    order, satisfy all the `facts`.
    """

    def __init__(self, locate: Callable[[], Any] = lambda: None) -> None:
        self.number = next(_numbers)
        self.declared: list[SizeSymbol] = []
        self.derived: dict[str, Polynomial] = {}
        self.facts: list[Fact] = []
        # Whether any size can be symbolic, which includes adopted ones that have been fixed.
        self.has_symbols = False
        self._locate = locate
        self._outer: list[Any] = []
        # The symbols that are still free, by name and the oldest first: with numbers for bounds, and with all bounds.
        self._ranges: dict[str, SizeSymbol] = {}
        self._free: dict[str, SizeSymbol] = {}
        # What the others stand for, by scope and name.
        self._solved: dict[tuple[int, str], Polynomial] = {}
        self._scopes = {self.number}
        # Polynomials that are not negative, which no numbers for bounds can say, and all that has been answered.
        self._relations: list[Polynomial] = []
        self._answered: set[tuple[Polynomial, str]] = set()
        self._current: dict[Polynomial, Polynomial] = {}
        self.data = DataSymbols(self, self._solve_from_data, self._current.clear)
        self.data.locate = locate
        # While code decides something: what to write instead, if that rests on a size from data.
        self.advice = ""

    def __enter__(self) -> None:
        self._outer.append(active.scope)
        active.scope = self

    def __exit__(self, *exception: object) -> None:
        active.scope = self._outer.pop()

    def close(self) -> None:
        """Let go of `locate`, and with it of the trace. The scope can still be read, and adopted."""
        self._locate = lambda: None
        self.data.close()

    def declare(self, name: str, value: int, lowest: int = 0, highest: int = UNBOUNDED) -> Dim:
        """Return a new size, which is `value` in the traced call."""
        symbol = SizeSymbol(name, lowest, highest, value, scope=self.number)
        self.declared.append(symbol)
        self.has_symbols = True
        self._ranges[name] = self._free[name] = symbol
        return as_size(Polynomial.of(symbol))

    def declare_from_data(self, label: str, guess: int, at_most: Polynomial) -> Dim:
        """Return a new size from 0 to `at_most`, which a node is to define. `label` says what it is."""
        self.has_symbols = True
        return as_size(self.data.declare(label, guess, at_most))

    def adopt(self, other: SizeScope, sizes: Sequence[Dim]) -> None:
        """Read the sizes that a finished scope has left as sizes of this one.

        Its `symbols`, and then those that it has defined from data, stand for these `sizes`.
        """
        self.has_symbols |= other.has_symbols
        self._scopes |= other._scopes
        self._solved |= other._solved
        self.data.adopt(other.data)
        defined = other.data.free()
        for symbol, size in zip((*other.symbols, *defined), sizes, strict=True):
            self._solved[other.number, symbol.name] = as_polynomial(size)
        self._current.clear()
        for symbol in (*other._ranges.values(), *defined):
            self._keep_bounds(symbol, Polynomial.of(symbol))
        for relation in other._relations:
            self.answer(relation, ">=", ZERO)
        for symbol in defined:
            for side, bounds in ((">=", symbol.at_least), ("<=", symbol.at_most)):
                for bound in bounds:
                    self.answer(Polynomial.of(symbol), side, bound)

    # Reading sizes.

    def owns(self, polynomial: Polynomial) -> bool:
        """Whether a polynomial is in the symbols of this scope."""
        return polynomial.scope in self._scopes

    def current(self, polynomial: Polynomial) -> Polynomial:
        """Return a polynomial in the symbols as they now are."""
        known = self._current.get(polynomial)
        if known is None:
            known = substitute(polynomial, self._meaning) if self.owns(polynomial) else polynomial
            self._current[polynomial] = known
        return known

    def _meaning(self, symbol: SizeSymbol) -> Polynomial:
        solved = self._solved.get((symbol.scope, symbol.name))
        if solved is not None:
            return self.current(solved)
        return self.data.meaning(symbol) if symbol.from_data else Polynomial.of(self._free[symbol.name])

    @property
    def symbols(self) -> tuple[SizeSymbol, ...]:
        """The symbols that are still free, the oldest first."""
        return tuple(self._free.values())

    # Learning.

    def answer(self, left: Polynomial, relation: str, right: Polynomial) -> bool:
        """Return whether a comparison holds in the traced call, and see to it that it does in every call."""
        left, right = self.current(left), self.current(right)
        known = Condition(left, relation, right).decide()
        if known is not None:
            return known
        if left.is_from_data or right.is_from_data:
            if not (left - right).is_from_data:
                return self.answer(left - right, relation, ZERO)
            if self.advice:
                meanings = self.data.describe(left, right)
                self.data.refuse(
                    f"whether {left} {relation} {right} is not known while compiling, since {meanings}; {self.advice}"
                )
            return self.data.assume(left, relation, right)
        if len(self._relations) > _MOST_RELATIONS:
            raise SizeError(f"the code depends on more than {_MOST_RELATIONS} comparisons between sizes that vary")
        is_true = bool(Condition(Polynomial.of(left.hint), relation, Polynomial.of(right.hint)).decide())
        relation = relation if is_true else solving.OPPOSITES[relation]
        excess = left - right
        if relation == "==":
            self._learn_zero(excess)
        elif (excess, relation) not in self._answered:
            self._answered.add((excess, relation))
            self._note(left, relation, right)
            if relation == "!=":
                self._learn_sign(excess)
            else:
                margin = excess if relation in (">", ">=") else -excess
                self._learn_not_negative(margin if relation in (">=", "<=") else margin - ONE)
        return is_true

    def expect(self, left: Polynomial, relation: str, right: Polynomial, error: str, message: str) -> bool:
        """Answer a comparison that an op needs to be true."""
        return self.data.require(left, relation, right, Failure(error, message))

    def fix(self, polynomial: Polynomial) -> int:
        """Return the value in the traced call, and see to it that it is the same in every call."""
        polynomial = self.current(polynomial)
        if polynomial.is_from_data:
            advice = self.advice or "keep the shape with where() or masked_fill(), or do this outside the function"
            meanings = self.data.describe(polynomial)
            self.data.refuse(f"this needs the size {polynomial} as a fixed number, but {meanings}; {advice}")
        self.answer(polynomial, "==", Polynomial.of(polynomial.hint))
        return polynomial.hint

    def _solve_from_data(self, symbol: SizeSymbol, meaning: Polynomial) -> None:
        self._solved[symbol.scope, symbol.name] = meaning
        self._current.clear()

    def _note(self, left: Polynomial, relation: str, right: Polynomial) -> None:
        self.facts.append(Fact(left, relation, right, self._locate()))

    def _by_age(self, polynomial: Polynomial) -> list[SizeSymbol]:
        names = {symbol.name for symbol in polynomial.symbols}
        return [symbol for name, symbol in self._free.items() if name in names]

    def _learn_sign(self, nonzero: Polynomial) -> None:
        for signed in (nonzero, -nonzero):
            if is_positive(signed + ONE):
                self._learn_not_negative(signed - ONE)
                return

    def _learn_not_negative(self, margin: Polynomial) -> None:
        self._relations.append(margin)
        self._rebuild()

    def _learn_zero(self, excess: Polynomial) -> None:
        """Note facts about single symbols until the equation is provable."""
        while (excess := self.current(excess)).terms:
            reduced = solving.without_common_factors(excess)
            symbols = self._by_age(reduced)
            if solution := solving.solved_symbol(reduced, symbols):
                self._solve(*solution)
            elif any(self._choose_side(atom) for atom in sorted(reduced.atoms, key=str) if isinstance(atom, Extreme)):
                continue
            elif pair := solving.matching_symbols(reduced, symbols):
                self._solve(pair[0], Polynomial.of(pair[1]))
            elif periods := solving.needed_periods(reduced, symbols):
                self._step(*next(iter(periods.items())))
            elif len(symbols) == 1 and self._bound_by_equation(reduced, symbols[0]):
                continue
            else:
                # The oldest is most likely the batch, and may yet get by with a period once the others are fixed.
                needed = solving.symbols_to_fix(reduced, symbols)
                symbol = needed[-1] if needed and symbols[0] not in needed else symbols[-1]
                self._solve(symbol, Polynomial.of(symbol.hint))

    def _choose_side(self, atom: Extreme) -> bool:
        """Decide which operand a minimum or a maximum is, and return whether that has done away with it."""
        self.answer(atom.left, "<=" if atom.left.hint <= atom.right.hint else ">=", atom.right)
        return not any(isinstance(left, Extreme) for left in self.current(Polynomial.of(atom)).atoms)

    def _bound_by_equation(self, excess: Polynomial, symbol: SizeSymbol) -> bool:
        """Narrow a symbol to the values at which an equation such as `n // 32 == 7` holds. Return whether it did."""
        for margin in (excess, -excess):
            if solving.implied_range(margin, symbol) != (symbol.lowest, symbol.highest):
                self.answer(margin, ">=", ZERO)
                return self._free.get(symbol.name) != symbol
        return False

    def _solve(self, symbol: SizeSymbol, meaning: Polynomial) -> None:
        self._note(Polynomial.of(symbol), "==", meaning)
        self._replace(symbol, meaning)
        self._keep_bounds(symbol, meaning)

    def _step(self, symbol: SizeSymbol, period: int) -> None:
        """Let a symbol take only every so many values, by putting their count in its place."""
        whole, divisor = Polynomial.of(symbol), Polynomial.of(period)
        meaning, quotient = solving.in_steps(symbol, period), floor_divide(whole, divisor)
        if meaning.constant is not None:
            self._solve(symbol, meaning)
            return
        (steps,) = meaning.symbols
        self._note(whole, "==", divisor * quotient + Polynomial.of(symbol.hint % period))
        self.derived[steps.name] = quotient
        ranges = [(steps if name == symbol.name else other) for name, other in self._ranges.items()]
        self._ranges = {other.name: other for other in ranges} | {symbol.name: symbol}
        self._replace(symbol, meaning)

    def _keep_bounds(self, symbol: SizeSymbol, meaning: Polynomial) -> None:
        """Have what replaces a symbol lie within that symbol's bounds."""
        self.answer(meaning, ">=", Polynomial.of(symbol.lowest))
        if symbol.highest < solving.FAR:
            self.answer(meaning, "<=", Polynomial.of(symbol.highest))

    def _replace(self, symbol: SizeSymbol, meaning: Polynomial) -> None:
        del self._ranges[symbol.name]
        self._solved[self.number, symbol.name] = meaning
        self._rebuild()

    def _rebuild(self) -> None:
        """Turn the relations into bounds: numbers where those say it all, and else bounds on the newest symbol."""
        while self._narrow_ranges():
            pass
        ages = {name: age for age, name in enumerate(self._ranges)}
        for relation in sorted(self._relations, key=lambda one: max(ages[symbol.name] for symbol in one.symbols)):
            relation = self.current(relation)
            if not is_positive(relation + ONE):
                self._bound(self._by_age(relation)[-1], relation)

    def _narrow_ranges(self) -> bool:
        """Start again from the ranges, and let the first relation that can narrow them. Return whether one did."""
        self._free = dict(self._ranges)
        self._current.clear()
        self._relations = [
            relation for relation in map(self.current, self._relations) if not is_positive(relation + ONE)
        ]
        for relation in self._relations:
            for symbol in self._by_age(relation):
                lowest, highest = solving.implied_range(relation, symbol)
                if lowest == highest:
                    del self._ranges[symbol.name]
                    self._solved[self.number, symbol.name] = Polynomial.of(lowest)
                    return True
                if (lowest, highest) != (symbol.lowest, symbol.highest):
                    self._ranges[symbol.name] = replace(symbol, lowest=lowest, highest=highest)
                    return True
        return False

    def _bound(self, symbol: SizeSymbol, relation: Polynomial) -> None:
        if found := solving.dependent_bound(relation, symbol):
            is_lower, bound = found
            more = {"at_least": (*symbol.at_least, bound)} if is_lower else {"at_most": (*symbol.at_most, bound)}
            self._free[symbol.name] = replace(symbol, **more)  # type: ignore[arg-type]
            self._current.clear()


@contextmanager
def deciding(advice: str) -> Iterator[None]:
    """Within this context either answer to a question is valid, so one about a size from data is refused."""
    scope = active.scope
    if not isinstance(scope, SizeScope):
        yield
        return
    outer, scope.advice = scope.advice, advice
    try:
        yield
    finally:
        scope.advice = outer
