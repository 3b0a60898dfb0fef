"""Reads the parts of one line of IR text: tokens, sizes, types and attributes. `parser` makes a graph of them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from gradkiln.ir.graph import Location
from gradkiln.ir.layout import Layout
from gradkiln.ir.op import IRError
from gradkiln.ir.printer import PLAIN_NAME
from gradkiln.ir.requirements import RELATIONS, Requirement
from gradkiln.ir.sizes import (
    Dim,
    SizeSymbol,
    hint,
    is_symbolic,
    maximum,
    minimum,
    possible,
    size_of,
)
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import as_polynomial
from gradkiln.ir.types import DTYPES, MAX_BYTES, MAX_RANK, TOO_LARGE, TensorType

_T = TypeVar("_T")
_STRING = r'"(?:[^"\\]|\\.)*"'
_NUMBER = r"-?(?:inf\b|nan\b|\d+(?:\.\d*)?(?:e[-+]?\d+)?)"
_TOKEN = re.compile(rf"#.*|%(?:{PLAIN_NAME}|{_STRING})|{_STRING}|{_NUMBER}|\w+|//|[<>=!]=|\S")
_WORDS = {"true": True, "false": False, **DTYPES}
# A product of sums is multiplied out, and may grow to this many characters.
_LONGEST_SIZE = 2000
_EXTREMES = {"min": minimum, "max": maximum}


class LineReader:
    """The tokens of one line, and the symbols that the text has declared so far."""

    def __init__(self, text: str, symbols: dict[str, SizeSymbol]) -> None:
        self.symbols = symbols
        self.tokens: list[str] = [token for token in reversed(_TOKEN.findall(text)) if not token.startswith("#")]

    def peek(self) -> str:
        """Return the next token, or nothing at the end of the line."""
        return self.tokens[-1] if self.tokens else ""

    def accept(self, token: str) -> bool:
        """Take the next token if it is this one, and return whether it was."""
        return self.peek() == token and bool(self.tokens.pop())

    def expect(self, *tokens: str) -> None:
        """Take these tokens."""
        for token in tokens:
            self.take(re.escape(token), repr(token))

    def take(self, pattern: str, what: str) -> str:
        """Take a token that matches a pattern. `what` names it in the error."""
        if not re.fullmatch(pattern, self.peek()):
            raise IRError(f"expected {what}, found {repr(self.peek()[:40]) if self.tokens else 'the end of the line'}")
        return self.tokens.pop()

    def separated(self, item: Callable[[], _T], end: str) -> list[_T]:
        """Read items with commas between them, and then `end`, if that is a token."""
        items = [item()] if self.peek() != end else []
        while self.accept(","):
            items.append(item())
        if end:
            self.expect(end)
        return items

    def count(self) -> int:
        """Read a number without a sign."""
        return int(self.take(r"\d+", "a size"))

    def size(self) -> Dim:
        """Read an expression that cannot be negative."""
        size = self.sum("a size")
        if possible(size < 0):
            raise IRError(f"expected a size, found '{size}'" + (", which may be negative" if is_symbolic(size) else ""))
        return size

    def sum(self, what: str = "an integer") -> Dim:
        """Read an expression in integers and symbols."""
        total = self.product(what)
        while self.peek().startswith(("+", "-")):
            sign = self.tokens.pop()
            if len(sign) > 1:
                # The minus of `n-1` was read as part of the number.
                self.tokens.append(sign[1:])
            term = self.product(what)
            total = total + term if sign == "+" else total - term
        return total

    def product(self, what: str) -> Dim:
        """Read one term of a sum."""
        total = self.factor(what)
        while self.peek() in ("*", "//"):
            operator, factor = self.tokens.pop(), self.factor(what)
            if operator == "//" and possible(factor < 1):
                raise IRError(f"expected a positive divisor, found '{factor}'")
            total = total * factor if operator == "*" else total // factor
            if len(str(total)) > _LONGEST_SIZE:
                raise IRError("a size has too many terms")
        return total

    def factor(self, what: str) -> Dim:
        """Read one factor of a product."""
        if self.peek() in self.symbols:
            return size_of(self.symbols[self.tokens.pop()])
        if self.accept("-"):
            return -self.factor(what)
        if self.accept("("):
            inner = self.sum(what)
            self.expect(")")
            return inner
        if self.peek() in _EXTREMES:
            extreme = _EXTREMES[self.tokens.pop()]
            self.expect("(")
            first = self.sum(what)
            self.expect(",")
            second = self.sum(what)
            self.expect(")")
            return extreme(first, second)
        return int(self.take(r"-?\d+", what))

    def declare_symbol(self) -> None:
        """Read what follows the word `symbol`, and note the symbol."""
        name = self.take(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a symbol")
        if name in (*self.symbols, *_WORDS, *_EXTREMES, "inf", "nan"):
            raise IRError(f"the name {name} is taken")
        numbers = []
        for separator, key in (("(", "min"), (",", "max"), (",", "hint")):
            self.expect(separator, key, "=")
            numbers.append(self.count())
        bounds: dict[str, tuple[Polynomial, ...]] = {"at_least": (), "at_most": ()}
        while self.accept(","):
            key = self.take("|".join(bounds), " or ".join(bounds))
            self.expect("=")
            bounds[key] += tuple(map(as_polynomial, self.bracketed(self.sum)))
        self.expect(")")
        if from_data := self.accept("from"):
            self.expect("data")
        lowest, highest, guess = numbers
        symbol = SizeSymbol(name, lowest, highest, guess, bounds["at_least"], bounds["at_most"], from_data=from_data)
        self.symbols[name] = symbol
        if not from_data and not symbol.admits({each: each.hint for each in self.symbols.values()}):
            raise IRError(f"the hint of {name} is not within its bounds at the other hints")

    def requirement(self) -> Requirement:
        """Read what follows the word `require`."""
        left, relation, right = self.sum(), self.take("|".join(RELATIONS), "a comparison"), self.sum()
        self.expect("else")
        return Requirement(left, relation, right, json.loads(self.take(_STRING, "a message")))

    def bracketed(self, item: Callable[[], _T]) -> tuple[_T, ...]:
        """Read a list in square brackets."""
        self.expect("[")
        return tuple(self.separated(item, "]"))

    def type(self) -> TensorType:
        """Read a tensor type."""
        dtype = DTYPES[self.take("|".join(DTYPES), f"an element type ({', '.join(DTYPES)})")]
        if not (type := TensorType(dtype, self.bracketed(self.size))).is_possible:
            raise IRError(f"{TOO_LARGE} and {MAX_RANK} axes")
        return type

    def location(self) -> Location | None:
        """Read where a node comes from, if the line says so."""
        file, number = "", 0
        if self.accept("at"):
            file = json.loads(self.take(_STRING, "a file name"))
            self.expect(":")
            number = self.count()
        names = [
            json.loads(self.take(_STRING, "a name")) if self.accept(word) else "" for word in ("in", "gradient_of")
        ]
        return Location(file, number, *names) if file or any(names) else None

    def scalar(self) -> Any:
        """Read a truth value, an element type, a string, a number or a size."""
        if self.peek() in _WORDS:
            return _WORDS[self.tokens.pop()]
        if re.fullmatch(_STRING, self.peek()):
            return json.loads(self.tokens.pop())
        if re.fullmatch(_NUMBER, self.peek()) and not self.peek().lstrip("-").isdigit():
            return float(self.tokens.pop())
        return self.sum("an attribute value")

    def attribute(self) -> Any:
        """Read an element, or a list of them."""
        return self.bracketed(self.element) if self.peek() == "[" else self.element()

    def element(self) -> Any:
        """Read a scalar, a shape or a layout."""
        if self.peek() == "[":
            return self.bracketed(self.size)
        if not self.accept("<"):
            return self.scalar()
        shape = self.bracketed(self.size)
        self.expect("*")
        strides = self.bracketed(self.sum)
        self.expect("+")
        if len(shape) != len(strides) or any(abs(hint(stride)) > MAX_BYTES for stride in strides):
            raise IRError("a layout needs a stride of a possible length for each size")
        layout = Layout(shape, strides, self.sum())
        self.expect(">")
        return layout
