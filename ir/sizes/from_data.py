"""The symbols of one trace whose values come from data, and the checks that its ops need of them.

No call has given such a symbol a value, so nothing can be learnt of it. But an op may *require* something, as `cat`
does of the sizes that meet. That becomes a `Check`, which runs before anything that mentions the symbol. So it refines
the symbol as a fact would, in the nodes that exist too: the symbol gets tighter bounds, or is replaced by older ones.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from gradkiln.ir.sizes import solving
from gradkiln.ir.sizes.arithmetic import floor_divide, substitute, with_symbol
from gradkiln.ir.sizes.polynomials import ONE, UNBOUNDED, ZERO, Extreme, Polynomial, SizeSymbol
from gradkiln.ir.sizes.prover import is_positive
from gradkiln.ir.sizes.symbolic import Condition, Scope, SizeError

# The most remainders that are tried for a symbol that must be a multiple of something.
_LONGEST_PERIOD = 1 << 10


class Failure(NamedTuple):
    """What a call raises if a requirement is not met: the name of a class, and a message that may be empty."""

    error: str = "RuntimeError"
    message: str = ""


class Check(NamedTuple):
    """`left relation right` must hold, as an op `where` has asked."""

    left: Polynomial
    relation: str
    right: Polynomial
    failure: Failure
    where: Any


@dataclass(eq=False)
class Origin:
    """One size that the data gives. It is `raw` before its `checks`, and `step * symbol + rest` after them.

    `label` says what it is, and `body` is the branch or the loop that defines it, if any.
    """

    number: int
    label: str
    body: object
    raw: SizeSymbol
    # The symbol that is free, or None once others say what it is.
    symbol: SizeSymbol | None
    checks: list[Check] = field(default_factory=list)
    # What each name that its symbol has had stands for, in terms of `raw`.
    in_raw: dict[str, Polynomial] = field(default_factory=dict)


def _raise(problem: str) -> NoReturn:
    raise SizeError(problem)


class DataSymbols:
    """`solve` tells the `scope` what a symbol stands for, and `forget` that the bounds of one have changed."""

    def __init__(
        self, scope: Scope, solve: Callable[[SizeSymbol, Polynomial], None], forget: Callable[[], None]
    ) -> None:
        self._scope, self._solve, self._forget = scope, solve, forget
        self.origins: list[Origin] = []
        # By every name that their symbols have had.
        self._by_name: dict[str, Origin] = {}
        self._required: set[tuple[Polynomial, str]] = set()
        self.close()

    def close(self) -> None:
        """Let go of the trace, which has replaced these three. `body` gives the innermost branch or loop."""
        for origin in self.origins:
            origin.body = origin.body and object()
        self.locate: Callable[[], Any] = lambda: None
        self.body: Callable[[], object] = lambda: None
        self.refuse: Callable[[str], NoReturn] = _raise

    def declare(self, label: str, guess: int, at_most: Polynomial) -> Polynomial:
        """Return a new size from 0 to `at_most`."""
        number = len(self.origins)
        symbol = SizeSymbol(f"u{number}", 0, UNBOUNDED, guess, (), (at_most,), self._scope.number, True)
        origin = Origin(number, label, self.body(), replace(symbol, name=f"{symbol}_raw"), symbol)
        origin.in_raw[symbol.name] = Polynomial.of(origin.raw)
        self.origins.append(origin)
        self._by_name[symbol.name] = self._by_name[origin.raw.name] = origin
        return self.meaning(symbol)

    def adopt(self, other: DataSymbols) -> None:
        """Take over the symbols of a finished trace, before any is declared."""
        self.origins, self._by_name = list(other.origins), dict(other._by_name)

    def origin_of(self, symbol: SizeSymbol) -> Origin:
        """Return where a symbol comes from."""
        return self._by_name[symbol.name]

    def free(self, body: object = None) -> list[SizeSymbol]:
        """Return the symbols that a body defines, or else the trace outside all bodies, the oldest first."""
        own = [origin.symbol for origin in self.origins if origin.symbol and origin.body is body]
        meanings = (self._scope.current(Polynomial.of(symbol)) for symbol in own if symbol.scope == self._scope.number)
        return [symbol for meaning in meanings for symbol in meaning.symbols]

    def meaning(self, symbol: SizeSymbol) -> Polynomial:
        """Return a symbol that is free, with its bounds as they now are, and a hint within them."""
        origin = self.origin_of(symbol)
        latest = origin.raw if symbol.name == origin.raw.name else origin.symbol
        assert latest is not None
        lows, highs = ([self._scope.current(bound) for bound in side] for side in (latest.at_least, latest.at_most))
        lowest = max([latest.lowest, *(bound.interval[0] for bound in lows)])
        highest = min([latest.highest, *(bound.interval[1] for bound in highs)])
        if lowest >= highest:
            return Polynomial.of(lowest)
        guess = max([min([latest.hint, *(bound.hint for bound in highs)]), *(bound.hint for bound in lows)])
        at_least, at_most = (tuple(dict.fromkeys(bound for bound in side if bound.symbols)) for side in (lows, highs))
        guess = min(max(guess, lowest), highest)
        return Polynomial.of(SizeSymbol(latest.name, lowest, highest, guess, at_least, at_most, latest.scope, True))

    def describe(self, *sizes: Polynomial) -> str:
        """Say what the symbols from data in some sizes are."""
        symbols = {symbol.name: symbol for size in sizes for symbol in size.symbols if symbol.from_data}
        origins = {name: self.origin_of(symbols[name]) for name in sorted(symbols)}
        parts = (str(o.in_raw[name]).replace(o.raw.name, f"{o.label}") for name, o in origins.items())
        return " and ".join(f"{name} is {part}" for name, part in zip(origins, parts, strict=True))

    # Requiring.

    def assume(self, left: Polynomial, relation: str, right: Polynomial) -> bool:
        """Answer an op that has not said which answer it needs, and have each call check it.

        Ops raise for sizes that differ or are too small, and have special cases for 0 and 1.
        """
        excess = left - right
        signs = {factor > 0 for atoms, factor in excess.terms.items() if Polynomial([(atoms, 1)]).is_from_data}
        given = substitute(excess, lambda symbol: ZERO if symbol.from_data else Polynomial.of(symbol))
        if relation in ("==", "!="):
            is_special = len(signs) == 1 and any(side.constant in (-1, 0, 1) for side in (left, right))
            is_true = is_special == (relation == "!=")
        elif len(signs) == 1 and abs(given.hint) < 1 << 16:
            is_true = signs.pop() == (relation in (">", ">="))
        else:
            is_true = bool(Condition(Polynomial.of(excess.hint), relation, ZERO).decide())
        for answer in (is_true, not is_true):
            if self.require(left, relation if answer else solving.OPPOSITES[relation], right, Failure()):
                return answer
        self.refuse(f"no data can satisfy what this needs of {excess}, where {self.describe(excess)}")

    def require(self, left: Polynomial, relation: str, right: Polynomial, failure: Failure) -> bool:
        """See to it that a comparison holds in each call that does not raise. Return False if it never can."""
        left, right = self._scope.current(left), self._scope.current(right)
        excess = left - right
        if not excess.is_from_data or Condition(left, relation, right).decide() is not None:
            return self._scope.answer(left, relation, right)
        if (excess, relation) in self._required:
            return True
        symbol = max((s for s in excess.symbols if s.from_data), key=lambda s: self.origin_of(s).number)
        origin = self.origin_of(symbol)
        if origin.body is not self.body():
            # The check would have to run where the size is defined, and so even if this body does not.
            self.refuse(
                f"this needs {left} {relation} {right}, where {self.describe(excess)}, but only the branch or the loop "
                "that makes a size from data can require something of it; select there, with a mask computed there"
            )
        if relation == "==":
            is_possible = self._require_zero(excess, symbol, failure)
        elif relation == "!=":
            signed = next((side for side in (excess, -excess) if is_positive(side + ONE)), None)
            is_possible = signed is None or self._require_not_negative(signed - ONE, symbol, failure)
        else:
            margin = excess if relation in (">", ">=") else -excess
            is_possible = self._require_not_negative(margin if "=" in relation else margin - ONE, symbol, failure)
        if is_possible:
            origin.checks.append(Check(left, relation, right, failure, self.locate()))
            self._required.add((self._scope.current(excess), relation))
        return is_possible

    def _require_not_negative(self, margin: Polynomial, symbol: SizeSymbol, failure: Failure) -> bool:
        if found := solving.dependent_bound(margin, symbol):
            return self._bound(symbol, *found, failure)
        # The search for the range starts from a value that is within it.
        for value in (symbol.hint, symbol.lowest, min(symbol.highest, solving.FAR)):
            if with_symbol(margin, symbol, Polynomial.of(value)).hint >= 0:
                plain = replace(symbol, hint=value, at_least=(), at_most=())
                lowest, highest = solving.implied_range(with_symbol(margin, symbol, Polynomial.of(plain)), plain)
                ends = (True, Polynomial.of(lowest)), (False, Polynomial.of(highest))
                return all(self._bound(symbol, *end, failure) for end in ends)
        return True

    def _bound(self, symbol: SizeSymbol, is_lower: bool, bound: Polynomial, failure: Failure) -> bool:
        """Give a symbol another bound, which must leave it a value."""
        if not self._admits(symbol, bound, failure, lower=not is_lower, upper=is_lower):
            return False
        origin, side = self.origin_of(symbol), "at_least" if is_lower else "at_most"
        assert origin.symbol is not None
        origin.symbol = replace(origin.symbol, **{side: (*getattr(origin.symbol, side), bound)})  # type: ignore[arg-type]
        self._forget()
        return True

    def _admits(
        self, symbol: SizeSymbol, size: Polynomial, failure: Failure, *, lower: bool = True, upper: bool = True
    ) -> bool:
        """Require that a size in older symbols is within a symbol's lower bounds, its upper ones, or both."""
        lows = (Polynomial.of(symbol.lowest), *symbol.at_least) if lower else ()
        highs = (*symbol.at_most, *(Polynomial.of(end) for end in [symbol.highest] if end < solving.FAR))
        pairs = [*((low, size) for low in lows), *((size, high) for high in highs if upper)]
        return all(self.require(smaller, "<=", larger, failure) for smaller, larger in pairs)

    def _require_zero(self, excess: Polynomial, symbol: SizeSymbol, failure: Failure) -> bool:
        """Replace the symbol, or narrow it, until the equation is provable."""
        if linear := solving.linear_in(excess, symbol):
            factor, rest = linear
            meaning = floor_divide(-rest if factor > 0 else rest, Polynomial.of(abs(factor)))
            is_whole = self.require(with_symbol(excess, symbol, meaning), "==", ZERO, failure)
            if not (is_whole and self._admits(symbol, meaning, failure)):
                return False
            self.origin_of(symbol).symbol = None
            self._solve(symbol, meaning)
            return True
        factors = solving.without_common_factors(excess)
        if factors is not excess:
            return self.require(factors, "==", ZERO, failure)
        for atom in sorted(excess.atoms, key=str):
            if isinstance(atom, Extreme) and symbol in Polynomial.of(atom).symbols:
                return self._choose_side(excess, atom, failure) and self.require(excess, "==", ZERO, failure)
        if given := sorted((other for other in excess.symbols if not other.from_data), key=str):
            # It costs a trace for each of their values, but asks no more of the data than the op does.
            for other in solving.symbols_to_fix(excess, given):
                self._scope.fix(Polynomial.of(other))
            return self.require(excess, "==", ZERO, failure)
        if self._take_steps(excess, symbol, failure):
            return True
        if all(self.require(side, ">=", ZERO, failure) for side in (excess, -excess)):
            if self._scope.current(excess) is ZERO:
                return True
            self.refuse(
                f"cannot express that {excess} is 0, where {self.describe(excess)}; compute one size from the other"
            )
        return False

    def _choose_side(self, excess: Polynomial, atom: Extreme, failure: Failure) -> bool:
        """Require which operand a minimum or a maximum is: one that settles the equation, or else the larger."""
        rest, *slopes = excess.coefficients(atom)
        sides = (atom.left, atom.right), (atom.right, atom.left)
        chosen, other = max(sides, key=lambda pair: (rest + slopes[0] * pair[0] is ZERO, pair[0].is_from_data))
        if not self.require(chosen, "<=" if atom.function == "min" else ">=", other, failure):
            return False
        if any(isinstance(left, Extreme) for left in self._scope.current(Polynomial.of(atom)).atoms - chosen.atoms):
            self.refuse(f"cannot express that {excess} is 0, where {self.describe(excess)}")
        return True

    def _take_steps(self, excess: Polynomial, symbol: SizeSymbol, failure: Failure) -> bool:
        """Let the symbol take only every so many values, if that satisfies an equation such as `n % 3 == 0`."""
        period, origin = solving.period_of(excess, symbol), self.origin_of(symbol)
        steps = SizeSymbol(f"{symbol}_by_{period}", 0, UNBOUNDED, symbol.hint // period, (), (), symbol.scope, True)
        divisor = Polynomial.of(period)
        for remainder in map(Polynomial.of, range(period) if 1 < period <= _LONGEST_PERIOD else ()):
            meaning = divisor * Polynomial.of(steps) + remainder
            if with_symbol(excess, symbol, meaning) is ZERO:
                lows, highs = (
                    (Polynomial.of(symbol.lowest), *symbol.at_least),
                    (Polynomial.of(symbol.highest), *symbol.at_most),
                )
                at_least = tuple(-floor_divide(remainder - low, divisor) for low in lows)
                at_most = tuple(floor_divide(high - remainder, divisor) for high in highs)
                whole = Polynomial.of(symbol)
                rest = whole - divisor * floor_divide(whole, divisor)
                origin.checks.append(Check(rest, "==", remainder, failure, self.locate()))
                origin.symbol = replace(steps, at_least=at_least, at_most=at_most)
                origin.in_raw[steps.name] = floor_divide(origin.in_raw[symbol.name], divisor)
                self._by_name[steps.name] = origin
                self._solve(symbol, meaning)
                return True
        return False
