"""What the values of a graph's symbols must satisfy before it may run."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from gradkiln.ir.sizes import Bindings, Dim, SizeSymbol, size_of, value_at
from gradkiln.ir.sizes.symbolic import as_size

RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}


class Requirement(NamedTuple):
    """A comparison by one of `RELATIONS`, and what to say if it fails. A `{}` there stands for the value of `left`."""

    left: Dim
    relation: str
    right: Dim
    message: str

    def is_met(self, bindings: Bindings) -> bool:
        """Whether the comparison holds when the symbols have these values."""
        return RELATIONS[self.relation](value_at(self.left, bindings), value_at(self.right, bindings))


def bounds_of(symbol: SizeSymbol) -> list[Requirement]:
    """Return the requirements that a symbol is within the bounds that are numbers."""
    size, message = size_of(symbol), f"expected {symbol} to be from {symbol.lowest} to {symbol.highest}, but it is {{}}"
    return [Requirement(size, ">=", symbol.lowest, message), Requirement(size, "<=", symbol.highest, message)]


def bounds_from_data(symbol: SizeSymbol, location: object) -> list[Requirement]:
    """Return all that the data must satisfy which defines a symbol. The `location`, if any, is for the message."""
    where = f" at {location}" if location else ""
    message = f"the size that comes from data{where} is {{}}, which is out of range"
    return [bound._replace(message=message) for bound in (*bounds_of(symbol), *dependent_bounds_of(symbol))]


def check_size_from_data(symbol: SizeSymbol, bindings: Bindings, location: object) -> None:
    """Raise `RuntimeError` unless a symbol that has just been defined is within its bounds."""
    for bound in bounds_from_data(symbol, location):
        if not bound.is_met(bindings):
            raise RuntimeError(bound.message.replace("{}", str(bindings[symbol])))


def dependent_bounds_of(symbol: SizeSymbol) -> list[Requirement]:
    """Return the requirements that a symbol is within its bounds in other symbols."""
    size, bounds = size_of(symbol), []
    for relation, words, others in ((">=", "at least", symbol.at_least), ("<=", "at most", symbol.at_most)):
        bounds += [Requirement(size, relation, as_size(b), f"expected {symbol} to be {words} {b}") for b in others]
    return bounds
