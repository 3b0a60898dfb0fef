"""Symbolic sizes as Python numbers, the conditions that comparing them gives, and the questions that code asks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from gradkiln.ir.sizes.arithmetic import extreme, floor_divide, is_positive_by_cases
from gradkiln.ir.sizes.interning import remembered
from gradkiln.ir.sizes.polynomials import ONE, ZERO, Bindings, Polynomial, SizeSymbol
from gradkiln.ir.sizes.prover import is_positive

# An `int` or a `SymInt`. The package's docstring says why the type checker is told of the first only.
Dim: TypeAlias = int
_T = TypeVar("_T")


class SizeError(ValueError):
    """Code needs a number or an answer that depends on the value of a symbol."""


class Scope(Protocol):
    """What sizes ask of the trace that is refining their symbols (`scope.py`)."""

    number: int

    def owns(self, polynomial: Polynomial) -> bool:
        """Whether a polynomial is in the symbols of this scope."""

    def current(self, polynomial: Polynomial) -> Polynomial:
        """Return a polynomial in the symbols as they now are."""

    def answer(self, left: Polynomial, relation: str, right: Polynomial) -> bool:
        """Return whether a comparison holds in the traced call, and see to it that it does in every call."""

    def fix(self, polynomial: Polynomial) -> int:
        """Return the value in the traced call, and see to it that it is the same in every call."""

    def expect(self, left: Polynomial, relation: str, right: Polynomial, error: str, message: str) -> bool:
        """Answer a comparison that an op needs to be true."""


class _Active(threading.local):
    scope: Scope | None = None


active = _Active()


class Condition:
    """The comparison of two sizes, of which at least one is symbolic."""

    def __init__(self, left: Polynomial, relation: str, right: Polynomial) -> None:
        self._left, self._relation, self._right = left, relation, right

    @remembered
    def decide(self) -> bool | None:
        """Return the answer if it is provably the same for all values of the symbols."""
        excess = self._left - self._right
        if self._relation in ("==", "!="):
            if excess.terms and not is_positive(excess) and not is_positive(-excess):
                return None
            return bool(excess.terms) == (self._relation == "!=")
        margin = {">": excess, ">=": excess + ONE, "<": -excess, "<=": ONE - excess}[self._relation]
        if is_positive(margin) or is_positive_by_cases(margin):
            return True
        return False if is_positive(ONE - margin) else None

    def __bool__(self) -> bool:
        if self._relation == "==":
            # Tuples and dicts compare their items with `==`, so it must not raise.
            return self._left is self._right
        return self.holds()

    def holds(self, failure: tuple[str, str] | None = None) -> bool:
        """Return the answer. If the bounds do not decide it, the active scope does, or else this raises."""
        answer, scope = self.decide(), active.scope
        if answer is None and scope and (scope.owns(self._left) or scope.owns(self._right)):
            if failure:
                return scope.expect(self._left, self._relation, self._right, *failure)
            return scope.answer(self._left, self._relation, self._right)
        if answer is None:
            symbols = sorted(self._left.symbols | self._right.symbols, key=str)
            ranges = ", ".join(f"{symbol} from {symbol.lowest} to {symbol.highest}" for symbol in symbols)
            raise SizeError(f"cannot tell whether {self._left} {self._relation} {self._right}, with {ranges}")
        return answer


def as_polynomial(size: Dim | SymInt) -> Polynomial:
    """Return the polynomial of a size, symbolic or not."""
    return size.polynomial if isinstance(size, SymInt) else Polynomial.of(size)


@remembered
def as_size(polynomial: Polynomial) -> Dim:
    """Return the size that a polynomial is: an `int`, unless it has symbols."""
    constant = polynomial.constant
    return cast(Dim, SymInt(polynomial)) if constant is None else constant


def _operator(function: Callable[[Polynomial, Polynomial], Any]) -> Callable[[SymInt, Any], Any]:
    """Make a method that applies `function` to two sizes, and leaves any other operand to its own class."""

    def apply(left: Polynomial, right: Polynomial | int) -> Any:
        result = function(left, Polynomial.of(right) if isinstance(right, int) else right)
        return as_size(result) if isinstance(result, Polynomial) else result

    # With no scope to ask or to tell, the result depends on the operands alone.
    apply_unscoped = remembered(apply)

    def method(self: SymInt, other: Any) -> Any:
        # Not `isinstance`, which a user's symbolic scalar passes. That has its own methods for this.
        is_size = type(other) is SymInt
        if not is_size and not issubclass(type(other), int):
            return NotImplemented
        scope = active.scope
        if scope is None:
            return apply_unscoped(self._polynomial, other._polynomial if is_size else other)
        return apply(scope.current(self._polynomial), scope.current(other._polynomial) if is_size else other)

    return method


def _floor_divide(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    if is_positive(divisor):
        return floor_divide(dividend, divisor)
    scope = active.scope
    if scope is None or not (scope.owns(divisor) or scope.owns(dividend)):
        raise SizeError(f"cannot divide {dividend} by {divisor}, which may not be positive")
    if scope.answer(divisor, ">", ZERO):
        return floor_divide(scope.current(dividend), scope.current(divisor))
    if scope.answer(divisor, "<", ZERO):
        return floor_divide(-scope.current(dividend), -scope.current(divisor))
    raise ZeroDivisionError("integer division or modulo by zero")


def _modulo(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    quotient = _floor_divide(dividend, divisor)
    # Dividing may have refined the symbols.
    return _current(dividend) - quotient * _current(divisor)


def _current(polynomial: Polynomial) -> Polynomial:
    scope = active.scope
    return polynomial if scope is None else scope.current(polynomial)


class SymInt:
    """A size that depends on symbols. A result of arithmetic that no longer does is a plain `int`."""

    __slots__ = ("_polynomial",)

    def __init__(self, polynomial: Polynomial) -> None:
        self._polynomial = polynomial

    @property
    def polynomial(self) -> Polynomial:
        """Its value. Within a scope that is in the symbols as they now are, and may have become a constant."""
        scope = active.scope
        return self._polynomial if scope is None else scope.current(self._polynomial)

    __add__ = __radd__ = _operator(lambda a, b: a + b)
    __sub__ = _operator(lambda a, b: a - b)
    __rsub__ = _operator(lambda a, b: b - a)
    __mul__ = __rmul__ = _operator(lambda a, b: a * b)
    __floordiv__ = _operator(_floor_divide)
    __rfloordiv__ = _operator(lambda a, b: _floor_divide(b, a))
    __mod__ = _operator(_modulo)
    __rmod__ = _operator(lambda a, b: _modulo(b, a))
    __eq__ = _operator(lambda a, b: Condition(a, "==", b))
    __ne__ = _operator(lambda a, b: Condition(a, "!=", b))
    __lt__ = _operator(lambda a, b: Condition(a, "<", b))
    __le__ = _operator(lambda a, b: Condition(a, "<=", b))
    __gt__ = _operator(lambda a, b: Condition(a, ">", b))
    __ge__ = _operator(lambda a, b: Condition(a, ">=", b))

    def __neg__(self) -> Dim:
        return as_size(-self.polynomial)

    def __abs__(self) -> Dim:
        return maximum(as_size(self.polynomial), -self)

    def __hash__(self) -> int:
        scope = active.scope
        # What a cache has kept from within a scope has meaning only there. So a size that has become a constant
        # equals that `int`, but does not find it in a set: use `refined` first.
        return hash((self.polynomial, scope.number) if scope and scope.owns(self._polynomial) else self._polynomial)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        scope = active.scope
        if scope is None or not scope.owns(self._polynomial):
            raise SizeError(f"the size {self} varies, but a fixed number is needed")
        return scope.fix(self._polynomial)

    def __repr__(self) -> str:
        return str(self.polynomial)


def size_of(symbol: SizeSymbol) -> Dim:
    """Return the size that is just this symbol."""
    return as_size(Polynomial.of(symbol))


def symbols_of(value: object) -> frozenset[SizeSymbol]:
    """Return the symbols in a size, or in nested tuples such as a shape, a layout or a type. Other values have none."""
    if isinstance(value, tuple):
        return frozenset().union(*map(symbols_of, value))
    return value.polynomial.symbols if isinstance(value, SymInt) else frozenset()


def is_symbolic(value: object) -> bool:
    """Whether a size, or anything in nested tuples, depends on symbols."""
    if isinstance(value, tuple):
        return any(map(is_symbolic, value))
    return isinstance(value, SymInt) and bool(value.polynomial.symbols)


def is_from_data(value: object) -> bool:
    """Whether a size, or anything in nested tuples, depends on a symbol that comes from data."""
    if isinstance(value, tuple):
        return any(map(is_from_data, value))
    return isinstance(value, SymInt) and value.polynomial.is_from_data


def _map_sizes(value: Any, function: Callable[[Polynomial], Dim]) -> Any:
    if isinstance(value, tuple):
        rebuild = getattr(value, "_make", tuple)
        return rebuild([item if type(item) is int else _map_sizes(item, function) for item in value])
    return function(value.polynomial) if isinstance(value, SymInt) else value


def value_at(value: _T, bindings: Bindings) -> _T:
    """Return a size, or nested tuples, with a number in the place of each symbolic size."""
    return cast(_T, _map_sizes(value, lambda polynomial: polynomial.evaluate(bindings)))


def at_hints(value: _T) -> _T:
    """Return a size, or nested tuples, as it was in the traced call."""
    return cast(_T, _map_sizes(value, lambda polynomial: polynomial.hint))


def refined(value: _T) -> _T:
    """Return a size, or nested tuples, as the active scope now reads it, and as it will still read after that."""
    return cast(_T, _map_sizes(value, as_size))


def holds(condition: bool) -> bool:
    """Whether a comparison of sizes holds, `==` included. While tracing, what the bounds do not decide is a fact."""
    return condition.holds() if isinstance(condition, Condition) else condition


def expect(condition: bool, message: str = "", error: str = "RuntimeError") -> bool:
    """Ask as `holds` does, where an op raises unless the answer is yes.

    Of a size from data it is yes if it can be, and a call in which it is not raises that `error`.
    """
    return condition.holds((error, message)) if isinstance(condition, Condition) else condition


def provable(condition: bool) -> bool:
    """Whether a comparison of sizes is known to hold for all values of the symbols."""
    return condition.decide() is True if isinstance(condition, Condition) else condition


def possible(condition: bool) -> bool:
    """Whether a comparison of sizes may hold: that is, it is not known to fail for all values of the symbols."""
    return condition.decide() is not False if isinstance(condition, Condition) else condition


def hint(size: Dim) -> int:
    """Return the number that a size is expected to be. It may guide a choice, but only among those that are right."""
    return size.polynomial.hint if isinstance(size, SymInt) else size


def upper_bound(size: Dim) -> int:
    """Return a number that a size never exceeds."""
    return size.polynomial.interval[1] if isinstance(size, SymInt) else size


def minimum(a: Dim, b: Dim) -> Dim:
    """Return the smaller of two sizes. Unlike `min`, it need not know which that is."""
    if isinstance(a, SymInt) or isinstance(b, SymInt):
        return as_size(extreme("min", as_polynomial(a), as_polynomial(b)))
    return min(a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """Return the larger of two sizes. Unlike `max`, it need not know which that is."""
    if isinstance(a, SymInt) or isinstance(b, SymInt):
        return as_size(extreme("max", as_polynomial(a), as_polynomial(b)))
    return max(a, b)


def long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Return `q` and `r` with `dividend == q * divisor + r`, which for numbers is `divmod`.

    It makes no new atom, and takes a divisor that may be zero. In return `r` may lie outside `range(divisor)`.
    """
    if not isinstance(dividend, SymInt) and not isinstance(divisor, SymInt):
        return divmod(dividend, divisor)
    quotient, remainder = map(as_size, as_polynomial(dividend).divide(as_polynomial(divisor)))
    if possible(remainder < 0) and provable(remainder <= 0):
        return quotient - 1, remainder + divisor
    return quotient, remainder


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the size that, times `divisor`, is provably `dividend`, if one is found."""
    if divisor == 0:
        return None
    quotient, remainder = long_division(dividend, divisor)
    return quotient if remainder == 0 else None
