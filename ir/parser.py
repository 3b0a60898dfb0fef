"""Reads the text that `printer` writes. `#` starts a comment.

After `symbol n(min=1, max=64, hint=8)`, a size may be an expression in `n`, with Python's `+`, `-`, `*`, `//`, `min`
and `max`. A call gives the symbols' values in the order of their declarations.
`require n != 3 else "why"` makes a call fail with that message unless the comparison holds.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradkiln.ir.graph import Buffer, Graph, Location, Role, Value
from gradkiln.ir.layout import Layout
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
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
    symbols_of,
    value_at,
)
from gradkiln.ir.types import DTYPES, MAX_BYTES, MAX_RANK, TOO_LARGE, Array, DType, TensorType
from gradkiln.ir.verifier import verify

_T = TypeVar("_T")
_STRING = r'"(?:[^"\\]|\\.)*"'
_NUMBER = r"-?(?:inf\b|nan\b|\d+(?:\.\d*)?(?:e[-+]?\d+)?)"
_TOKEN = re.compile(rf"#.*|%(?:{PLAIN_NAME}|{_STRING})|{_STRING}|{_NUMBER}|\w+|//|[<>=!]=|\S")
_WORDS = {"true": True, "false": False, **DTYPES}
# How deep subgraphs may lie within each other.
_MAX_NESTING = 100
# A product of sums is multiplied out, and may grow to this many characters.
_LONGEST_SIZE = 2000
_EXTREMES = {"min": minimum, "max": maximum}
# What each attribute holds. A pair is a list of the second.
_ATTRIBUTES: dict[str, Any] = {
    **dict.fromkeys(("axis", "depth", "groups", "ranks", "root"), int),
    **dict.fromkeys(("axes", "sizes", "size", "stride", "padding", "dilation"), (tuple, int)),
    **dict.fromkeys(("accumulate", "causal", "descending"), bool),
    **dict.fromkeys(("combine", "error", "message", "why"), str),
    **dict.fromkeys(("eps", "freedom", "scale"), float),
    **{"dtype": DType, "layout": Layout, "layouts": (tuple, Layout)},
}
_MAY_BE_SYMBOLIC = ("freedom", "layout", "layouts", "size", "sizes")


def _checked(key: str, value: Any) -> Any:
    """Return an attribute if it is of the kind that its name says. A `value` is left to its op."""
    if key == "value":
        return value
    if key not in _ATTRIBUTES:
        raise IRError(f"there is no attribute {key!r}")
    if is_symbolic(value):
        if key not in _MAY_BE_SYMBOLIC:
            raise IRError(f"{key} cannot depend on a symbol")
        _checked(key, value_at(value, {symbol: symbol.hint for symbol in symbols_of(value)}))
        return value
    kind = _ATTRIBUTES[key]
    value = float(value) if kind is float and type(value) is int else value
    outer, inner = kind if isinstance(kind, tuple) else (kind, None)
    if not (type(value) is outer or (outer is DType and isinstance(value, DType))) or (
        inner and any(type(item) is not inner for item in value)
    ):
        raise IRError(f"expected {key} to be {'a list of ' if inner else ''}{(inner or outer).__name__}")
    return value


class _Line:
    """The tokens of one line, and the symbols that the text has declared so far."""

    def __init__(self, text: str, symbols: dict[str, SizeSymbol]) -> None:
        self.symbols = symbols
        self.tokens: list[str] = [token for token in reversed(_TOKEN.findall(text)) if not token.startswith("#")]

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def accept(self, token: str) -> bool:
        return self.peek() == token and bool(self.tokens.pop())

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            self.take(re.escape(token), repr(token))

    def take(self, pattern: str, what: str) -> str:
        if not re.fullmatch(pattern, self.peek()):
            raise IRError(f"expected {what}, found {repr(self.peek()[:40]) if self.tokens else 'the end of the line'}")
        return self.tokens.pop()

    def separated(self, item: Callable[[], _T], end: str) -> list[_T]:
        items = [item()] if self.peek() != end else []
        while self.accept(","):
            items.append(item())
        if end:
            self.expect(end)
        return items

    def count(self) -> int:
        return int(self.take(r"\d+", "a size"))

    def size(self) -> Dim:
        size = self.sum("a size")
        if possible(size < 0):
            raise IRError(f"expected a size, found '{size}'" + (", which may be negative" if is_symbolic(size) else ""))
        return size

    def sum(self, what: str = "an integer") -> Dim:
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
        name = self.take(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a symbol")
        if name in (*self.symbols, *_WORDS, *_EXTREMES, "inf", "nan"):
            raise IRError(f"the name {name} is taken")
        numbers = []
        for separator, key in (("(", "min"), (",", "max"), (",", "hint")):
            self.expect(separator, key, "=")
            numbers.append(self.count())
        self.expect(")")
        self.symbols[name] = SizeSymbol(name, numbers[0], numbers[1], numbers[2])

    def requirement(self) -> Requirement:
        left, relation, right = self.sum(), self.take("|".join(RELATIONS), "a comparison"), self.sum()
        self.expect("else")
        return Requirement(left, relation, right, json.loads(self.take(_STRING, "a message")))

    def bracketed(self, item: Callable[[], _T]) -> tuple[_T, ...]:
        self.expect("[")
        return tuple(self.separated(item, "]"))

    def type(self) -> TensorType:
        dtype = DTYPES[self.take("|".join(DTYPES), f"an element type ({', '.join(DTYPES)})")]
        if not (type := TensorType(dtype, self.bracketed(self.size))).is_possible:
            raise IRError(f"{TOO_LARGE} and {MAX_RANK} axes")
        return type

    def location(self) -> Location | None:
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
        if self.peek() in _WORDS:
            return _WORDS[self.tokens.pop()]
        if re.fullmatch(_STRING, self.peek()):
            return json.loads(self.tokens.pop())
        if re.fullmatch(_NUMBER, self.peek()) and not self.peek().lstrip("-").isdigit():
            return float(self.tokens.pop())
        return self.sum("an attribute value")

    def attribute(self) -> Any:
        return self.bracketed(self.element) if self.peek() == "[" else self.element()

    def element(self) -> Any:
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


def _constant(data: str | tuple[Any, ...], type: TensorType) -> Array:
    if isinstance(data, str):
        stored = np.frombuffer(base64.b64decode(data, validate=True), f"<u{type.dtype.itemsize}")
        return stored.astype(f"u{type.dtype.itemsize}").view(type.dtype.numpy).reshape(type.shape)
    return np.array(data, type.dtype.numpy).reshape(type.shape)


class _Application(NamedTuple):
    """What a node's line says. The node is added once its subgraphs, which follow that line, are among `attrs`."""

    op: str
    declared: list[tuple[str, TensorType, Buffer | None]]
    operands: list[Value]
    attrs: dict[str, Any]
    location: Location | None


class _Parser:
    """Reads one graph. While a subgraph is open, the `inner` parser takes the lines."""

    def __init__(self, nesting: int = 0) -> None:
        self.nesting = nesting
        self.inner: tuple[_Parser, _Application] | None = None
        self.graph = Graph()
        self.values: dict[str, Value] = {}
        self.buffers: dict[str, Buffer] = {}
        self.kernel: int | None = None
        self.depth = 1 if nesting else 0
        self.closed = False

    def use(self, line: _Line) -> Value:
        token = line.take("%.+", "a value")
        if token not in self.values:
            raise IRError(f"{token} is not defined")
        return self.values[token]

    def declaration(self, line: _Line) -> tuple[str, TensorType, Buffer | None]:
        token = line.take("%.+", "a value")
        line.expect(":")
        type = line.type()
        if not line.accept("in"):
            return token, type, None
        name = line.take(r"\w+", "a buffer")
        if name not in self.buffers:
            raise IRError(f"buffer {name} is not declared")
        return token, type, self.buffers[name]

    def define(self, value: Value, token: str, buffer: Buffer | None) -> None:
        if token in self.values:
            raise IRError(f"{token} is defined twice")
        name = json.loads(token[1:]) if token[1] == '"' else token[1:]
        value.name, value.buffer = None if name.isdigit() else name, buffer
        self.values[token] = value

    def node(self, line: _Line) -> None:
        declared = line.separated(lambda: self.declaration(line), "=") if line.peek().startswith("%") else []
        name = line.take(r"\w+", "an op")
        if name not in OPS:
            raise IRError(f"there is no op {name!r}")
        operands: list[Value] = []
        attrs: dict[str, Any] = {}

        def argument() -> None:
            if line.peek().startswith("%"):
                operands.append(self.use(line))
            else:
                key = line.take(r"\w+", "an operand or an attribute")
                line.expect("=")
                attrs[key] = _checked(key, line.attribute())

        line.expect("(")
        line.separated(argument, ")")
        self.open_or_add(line, _Application(name, declared, operands, attrs, line.location()))

    def open_or_add(self, line: _Line, application: _Application) -> None:
        """Open the subgraph that the rest of the line names, or else add the node."""
        if line.tokens[:1] == ["{"] and len(line.tokens) == 2:
            name = line.take(r"\w+", "the name of a subgraph")
            line.expect("{")
            if self.nesting == _MAX_NESTING:
                raise IRError(f"subgraphs may lie at most {_MAX_NESTING} deep")
            if name in application.attrs:
                raise IRError(f"{name} is given twice")
            if name in (*_ATTRIBUTES, "type", "value"):
                raise IRError(f"{name} cannot be a subgraph")
            self.inner = _Parser(self.nesting + 1), application
            application.attrs[name] = self.inner[0].graph
        else:
            self.add(*application)

    def add(
        self,
        name: str,
        declared: list[tuple[str, TensorType, Buffer | None]],
        operands: list[Value],
        attrs: dict[str, Any],
        location: Location | None,
    ) -> None:
        owns_graphs = any(isinstance(value, Graph) for value in attrs.values())
        if declared and not operands and not owns_graphs:
            attrs = {"type": declared[0][1], **attrs}
            if name == "constant":
                attrs["value"] = _constant(attrs.get("value", ()), attrs["type"])
        self.graph.location = location
        node = self.graph.add(OPS[name], operands, attrs)
        node.kernel = None if node.op.is_free else self.kernel
        if node.types != tuple(type for _, type, _ in declared):
            raise IRError(f"{name} gives {', '.join(map(str, node.types)) or 'no result'}, not what the line declares")
        for value, (token, _, buffer) in zip(node.outputs, declared, strict=True):
            self.define(value, token, buffer)

    def statement(self, line: _Line) -> None:
        if self.closed:
            raise IRError("text follows the end of the graph")
        if self.inner:
            parser, application = self.inner
            parser.statement(line)
            if parser.closed:
                self.inner = None
                self.open_or_add(line, application)
        elif not self.depth:
            line.expect("graph", "{")
            self.depth = 1
        elif line.accept("}"):
            self.depth -= 1
            self.kernel, self.closed = None, not self.depth
        elif line.accept("buffer"):
            name = line.take(r"\w+", "a buffer")
            line.expect(":")
            role = Role(line.take("|".join(role.value for role in Role), "the role of a buffer"))
            nbytes = line.factor("a size") if line.peek() == "(" else line.count()
            self.buffers[name] = Buffer(role, nbytes, line.count() if line.accept("+") else None)
        elif not self.nesting and line.accept("symbol"):
            line.declare_symbol()
        elif not self.nesting and line.accept("require"):
            self.graph.requirements += (line.requirement(),)
        elif line.accept("input"):
            token, type, buffer = self.declaration(line)
            self.define(self.graph.add_input(type), token, buffer)
        elif self.depth == 1 and line.accept("kernel"):
            self.kernel, self.depth = line.count(), 2
            line.expect("{")
        elif line.accept("write"):
            target = self.use(line)
            line.expect("=")
            self.graph.writes[target] = self.use(line)
        elif line.accept("return"):
            self.graph.outputs = line.separated(lambda: self.use(line), "")
        else:
            self.node(line)


def parse_graph(text: str) -> Graph:
    """Return the verified graph that `text` describes, or raise `IRError` with the line at fault."""
    parser = _Parser()
    symbols: dict[str, SizeSymbol] = {}
    for number, source in enumerate(text.split("\n"), 1):
        line = _Line(source, symbols)
        try:
            if line.tokens:
                parser.statement(line)
            if line.tokens:
                raise IRError(f"expected the end of the line, found {line.peek()[:40]!r}")
        except (IRError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise IRError(f"line {number}: {error}") from None
    if not parser.closed:
        raise IRError("the text ends before the graph does")
    parser.graph.symbols = tuple(symbols.values())
    verify(parser.graph)
    return parser.graph
