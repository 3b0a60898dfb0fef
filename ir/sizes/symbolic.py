"""Symbolic sizes as Python numbers, the conditions that comparing them gives, and the questions that code asks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar, cast

from gradkiln.ir.sizes.polynomials import ONE, Bindings, Extreme, FloorDiv, Polynomial, SizeSymbol
from gradkiln.ir.sizes.prover import is_positive

# An `int` or a `SymInt`. The package's docstring says why the type checker is told of the first only.
Dim: TypeAlias = int
_T = TypeVar("_T")


class SizeError(ValueError):
    """Code needs a number or an answer that depends on the value of a symbol."""


class Condition:
    """The comparison of two sizes, of which at least one is symbolic."""

    def __init__(self, left: Polynomial, relation: str, right: Polynomial) -> None:
        self._left, self._relation, self._right = left, relation, right

    def decide(self) -> bool | None:
        """Return the answer if it is provably the same for all values of the symbols."""
        excess = self._left - self._right
        if self._relation in ("==", "!="):
            if excess.terms and not is_positive(excess) and not is_positive(-excess):
                return None
            return bool(excess.terms) == (self._relation == "!=")
        margin = {">": excess, ">=": excess + ONE, "<": -excess, "<=": ONE - excess}[self._relation]
        if is_positive(margin):
            return True
        return False if is_positive(ONE - margin) else None

    def __bool__(self) -> bool:
        if self._relation == "==":
            # Tuples and dicts compare their items with `==`, so it must not raise.
            return self._left == self._right
        answer = self.decide()
        if answer is None:
            symbols = sorted(self._left.symbols | self._right.symbols, key=str)
            ranges = ", ".join(f"{symbol} from {symbol.lowest} to {symbol.highest}" for symbol in symbols)
            raise SizeError(f"cannot tell whether {self._left} {self._relation} {self._right}, with {ranges}")
        return answer


def _polynomial(size: Dim | SymInt) -> Polynomial:
    return size.polynomial if isinstance(size, SymInt) else Polynomial.of(size)


def _size(polynomial: Polynomial) -> Dim:
    constant = polynomial.constant
    return cast(Dim, SymInt(polynomial)) if constant is None else constant


def _operator(function: Callable[[Polynomial, Polynomial], Any]) -> Callable[[SymInt, object], Any]:
    """Make a method that applies `function` to two sizes, and leaves any other operand to its own class."""

    def method(self: SymInt, other: object) -> Any:
        if not isinstance(other, int | SymInt):
            return NotImplemented
        result = function(self.polynomial, _polynomial(other))
        return _size(result) if isinstance(result, Polynomial) else result

    return method


def _floor_divide(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    """Divide, and leave as little as can be within an atom, so that equal quotients tend to look alike."""
    if not is_positive(divisor):
        raise SizeError(f"cannot divide {dividend} by {divisor}, which may not be positive")
    if dividend.constant is None and dividend.leading_term()[1] < 0:
        whole, rest = (divisor - ONE - dividend).divide(divisor)
        return -(whole + _proper_quotient(rest, divisor))
    whole, rest = dividend.divide(divisor)
    return whole + _proper_quotient(rest, divisor)


def _proper_quotient(rest: Polynomial, divisor: Polynomial) -> Polynomial:
    """Return `rest // divisor` for what long division left."""
    for quotient in (0, -1):
        remainder = rest - Polynomial.of(quotient) * divisor
        if is_positive(remainder + ONE) and is_positive(divisor - remainder):
            return Polynomial.of(quotient)
    # A constant term that the common factor does not divide cannot carry the sum over a multiple of the divisor.
    factors = [coefficient for monomial, coefficient in rest.terms.items() if monomial]
    common = Polynomial.of(math.gcd(*factors, *divisor.terms.values()))
    return Polynomial.of(FloorDiv(rest.divide(common)[0], divisor.divide(common)[0]))


class SymInt:
    """A size that depends on symbols. A result of arithmetic that no longer does is a plain `int`."""

    __slots__ = ("polynomial",)

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial

    __add__ = __radd__ = _operator(lambda a, b: a + b)
    __sub__ = _operator(lambda a, b: a - b)
    __rsub__ = _operator(lambda a, b: b - a)
    __mul__ = __rmul__ = _operator(lambda a, b: a * b)
    __floordiv__ = _operator(_floor_divide)
    __rfloordiv__ = _operator(lambda a, b: _floor_divide(b, a))
    __mod__ = _operator(lambda a, b: a - _floor_divide(a, b) * b)
    __rmod__ = _operator(lambda a, b: b - _floor_divide(b, a) * a)
    __eq__ = _operator(lambda a, b: Condition(a, "==", b))
    __ne__ = _operator(lambda a, b: Condition(a, "!=", b))
    __lt__ = _operator(lambda a, b: Condition(a, "<", b))
    __le__ = _operator(lambda a, b: Condition(a, "<=", b))
    __gt__ = _operator(lambda a, b: Condition(a, ">", b))
    __ge__ = _operator(lambda a, b: Condition(a, ">=", b))

    def __neg__(self) -> Dim:
        return _size(-self.polynomial)

    def __abs__(self) -> Dim:
        return maximum(_size(self.polynomial), -self)

    def __hash__(self) -> int:
        return hash(self.polynomial)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> NoReturn:
        raise SizeError(f"the size {self} varies, but a fixed number is needed")

    def __repr__(self) -> str:
        return str(self.polynomial)


def size_of(symbol: SizeSymbol) -> Dim:
    """Return the size that is just this symbol."""
    return _size(Polynomial.of(symbol))


def symbols_of(value: object) -> frozenset[SizeSymbol]:
    """Return the symbols in a size, or in nested tuples such as a shape, a layout or a type. Other values have none."""
    if isinstance(value, tuple):
        return frozenset().union(*map(symbols_of, value))
    return value.polynomial.symbols if isinstance(value, SymInt) else frozenset()


def is_symbolic(value: object) -> bool:
    """Whether a size, or anything in nested tuples, depends on symbols."""
    return any(map(is_symbolic, value)) if isinstance(value, tuple) else isinstance(value, SymInt)


def value_at(value: _T, bindings: Bindings) -> _T:
    """Return a size, or nested tuples, with a number in the place of each symbolic size."""
    if isinstance(value, tuple):
        rebuild = getattr(value, "_make", tuple)
        return cast(_T, rebuild(value_at(item, bindings) for item in value))
    return cast(_T, value.polynomial.evaluate(bindings)) if isinstance(value, SymInt) else value


def provable(condition: bool) -> bool:
    """Whether a comparison of sizes is known to hold for all values of the symbols."""
    return condition.decide() is True if isinstance(condition, Condition) else condition


def possible(condition: bool) -> bool:
    """Whether a comparison of sizes may hold: that is, it is not known to fail for all values of the symbols."""
    return condition.decide() is not False if isinstance(condition, Condition) else condition


def hint(size: Dim) -> int:
    """Return the number that a size is expected to be. It may guide a choice, but only among those that are right."""
    if not isinstance(size, SymInt):
        return size
    return size.polynomial.evaluate({symbol: symbol.hint for symbol in size.polynomial.symbols})


def upper_bound(size: Dim) -> int:
    """Return a number that a size never exceeds."""
    return size.polynomial.interval[1] if isinstance(size, SymInt) else size


def _extreme(function: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    for smaller, larger in ((a, b), (b, a)):
        if provable(smaller <= larger):
            return smaller if function == "min" else larger
    left, right = sorted((_polynomial(a), _polynomial(b)), key=str)
    return _size(Polynomial.of(Extreme(function, left, right)))


def minimum(a: Dim, b: Dim) -> Dim:
    """Return the smaller of two sizes. Unlike `min`, it need not know which that is."""
    return _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """Return the larger of two sizes. Unlike `max`, it need not know which that is."""
    return _extreme("max", a, b)


def long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Return `q` and `r` with `dividend == q * divisor + r`, which for numbers is `divmod`.

    It makes no new atom, and takes a divisor that may be zero. In return `r` may lie outside `range(divisor)`.
    """
    if not isinstance(dividend, SymInt) and not isinstance(divisor, SymInt):
        return divmod(dividend, divisor)
    quotient, remainder = map(_size, _polynomial(dividend).divide(_polynomial(divisor)))
    if possible(remainder < 0) and provable(remainder <= 0):
        return quotient - 1, remainder + divisor
    return quotient, remainder


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the size that, times `divisor`, is provably `dividend`, if one is found."""
    if divisor == 0:
        return None
    quotient, remainder = long_division(dividend, divisor)
    return quotient if remainder == 0 else None
