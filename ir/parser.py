"""Reads the text that `printer` writes. `#` starts a comment.

After `symbol n(min=1, max=64, hint=8)`, a size may be an expression in `n`, with Python's `+`, `-`, `*`, `//`, `min`
and `max`. A call gives the symbols' values in the order of their declarations.
Further bounds may depend on earlier symbols, as in `symbol m(min=0, max=64, hint=8, at_least=[n], at_most=[2*n,70-n])`.
`require n != 3 else "why"` makes a call fail with that message unless the comparison holds.
A declaration that ends in `from data` is of a symbol that no call gives, but the node `define_size(%count, symbol=n)`.
"""

from __future__ import annotations

import base64
import json
from typing import Any, NamedTuple

import numpy as np

from gradkiln.ir.graph import Buffer, Graph, Location, Role, Value
from gradkiln.ir.layout import Layout
from gradkiln.ir.line_reader import LineReader
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import (
    SizeSymbol,
    is_symbolic,
    symbols_of,
    value_at,
)
from gradkiln.ir.types import Array, DType, TensorType
from gradkiln.ir.verifier import verify

# How deep subgraphs may lie within each other.
_MAX_NESTING = 100
# What each attribute holds. A pair is a list of the second.
_ATTRIBUTES: dict[str, Any] = {
    **dict.fromkeys(("axis", "bits", "depth", "group", "groups", "limit", "ranks", "root", "zero"), int),
    **dict.fromkeys(("carried", "sliced", "length", "symbol"), int),
    **dict.fromkeys(("axes", "sizes", "size", "stride", "padding", "dilation"), (tuple, int)),
    **dict.fromkeys(("accumulate", "causal", "descending", "reverse"), bool),
    **dict.fromkeys(("combine", "error", "message", "why"), str),
    **dict.fromkeys(("eps", "freedom", "scale"), float),
    **{"dtype": DType, "layout": Layout, "layouts": (tuple, Layout), "factor": (tuple, float)},
    "shapes": (tuple, tuple),
}
_MAY_BE_SYMBOLIC = ("freedom", "group", "layout", "layouts", "length", "limit", "shapes", "size", "sizes", "symbol")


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

    def use(self, line: LineReader) -> Value:
        token = line.take("%.+", "a value")
        if token not in self.values:
            raise IRError(f"{token} is not defined")
        return self.values[token]

    def declaration(self, line: LineReader) -> tuple[str, TensorType, Buffer | None]:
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

    def node(self, line: LineReader) -> None:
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

    def open_or_add(self, line: LineReader, application: _Application) -> None:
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
            self.inner[0].buffers = self.buffers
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

    def statement(self, line: LineReader) -> None:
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
        line = LineReader(source, symbols)
        try:
            if line.tokens:
                parser.statement(line)
            if line.tokens:
                raise IRError(f"expected the end of the line, found {line.peek()[:40]!r}")
        except (IRError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise IRError(f"line {number}: {error}") from None
    if not parser.closed:
        raise IRError("the text ends before the graph does")
    defined = parser.graph.all_symbols()
    parser.graph.symbols = tuple(symbol for symbol in symbols.values() if symbol not in defined)
    verify(parser.graph)
    return parser.graph
