"""Graphs as text. The same graph always gives the same text, which `parser` reads back."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.ir.graph import Buffer, Graph, Location, Node, Value
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import SizeSymbol, is_symbolic
from gradkiln.ir.types import DType

PLAIN_NAME = r"[A-Za-z0-9_.@]+"
# Longer constants are printed as their bytes, which is exact and a third of the size.
_LONGEST_LIST = 16
Remark = Callable[[Node], str]


def format_attribute(value: Any) -> str:
    """Return the text of a node's attribute."""
    if isinstance(value, Layout):
        return f"<{format_attribute(value.shape)} * {format_attribute(value.strides)} + {value.offset}>"
    if isinstance(value, DType):
        return value.short
    if isinstance(value, np.ndarray):
        if value.size <= _LONGEST_LIST:
            return format_attribute(tuple(value.ravel().tolist()))
        return json.dumps(
            base64.b64encode(value.view(f"u{value.itemsize}").astype(f"<u{value.itemsize}").tobytes()).decode()
        )
    if isinstance(value, tuple):
        return f"[{','.join(map(format_attribute, value))}]"
    return json.dumps(value) if isinstance(value, str | bool) else repr(value)


def _location(location: Location) -> str:
    text = f" at {json.dumps(location.file)}:{location.line}" if location.file else ""
    names = ("in", location.module), ("gradient_of", location.gradient_of)
    return text + "".join(f" {word} {json.dumps(name)}" for word, name in names if name)


def _symbol(symbol: SizeSymbol) -> str:
    bounds = ("at_least", symbol.at_least), ("at_most", symbol.at_most)
    further = "".join(f", {key}=[{','.join(map(str, sizes))}]" for key, sizes in bounds if sizes)
    origin = " from data" if symbol.from_data else ""
    return f"symbol {symbol}(min={symbol.lowest}, max={symbol.highest}, hint={symbol.hint}{further}){origin}"


def _buffer(name: str, buffer: Buffer) -> str:
    # Without the parentheses, the last term of a sum would look like an offset.
    nbytes = f"({buffer.nbytes})" if is_symbolic(buffer.nbytes) else str(buffer.nbytes)
    offset = "" if buffer.offset is None else f" + {buffer.offset}"
    return f"buffer {name}: {buffer.role.value} {nbytes}{offset}"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class Printer:
    """Prints one graph. Afterwards it has the `names` of its values and `buffers`, and the `lines` of its nodes.

    A constant of over `longest` elements is shown as an input.
    """

    def __init__(self, longest: float = math.inf) -> None:
        self.names: dict[Value, str] = {}
        self.buffers: dict[Buffer, str] = {}
        self.lines: dict[Node, str] = {}
        self._longest = longest
        self._taken: set[str] = set()
        self._numbered = 0

    def _define(self, value: Value) -> str:
        if value.name is None or value.name.isdigit():
            name = str(self._numbered)
            self._numbered += 1
        else:
            name, copies = value.name, 0
            while name in self._taken:
                copies += 1
                name = f"{value.name}.{copies}"
            self._taken.add(name)
        self.names[value] = "%" + (name if re.fullmatch(PLAIN_NAME, name) else json.dumps(name))
        text = f"{self.names[value]}: {value.type}"
        if value.buffer is not None:
            text += " in " + self.buffers.setdefault(value.buffer, f"b{len(self.buffers)}")
        return text

    def _node(self, node: Node) -> str:
        results = ", ".join(map(self._define, node.outputs))
        if node.op.is_constant and node.types[0].numel > self._longest:
            return f"input {results}  # a constant, too large to show"
        arguments = [self.names[value] for value in node.inputs]
        # An op without operands takes its `type` from the declared result.
        hidden = {"type", *node.subgraphs}
        arguments += [f"{key}={format_attribute(value)}" for key, value in node.attrs.items() if key not in hidden]
        return f"{results}{' = ' if results else ''}{node.op.name}({', '.join(arguments)})"

    def _node_lines(self, node: Node, locations: bool, remark: Remark | None) -> list[str]:
        """Return a node's line, with the comment above it and a block for each of its subgraphs."""
        comment = remark(node) if remark else ""
        lines = [f"# {comment}"] if comment else []
        self.lines[node] = self._node(node)
        lines.append(self.lines[node] + (_location(node.location) if locations and node.location else ""))
        for name, graph in node.subgraphs.items():
            lines[-1] += f" {name} {{"
            lines += [*_indented(self._statements(graph, locations, remark)), "}"]
        return lines

    def _statements(self, graph: Graph, locations: bool, remark: Remark | None) -> list[str]:
        lines = [f"input {self._define(value)}" for value in graph.inputs]
        waiting: list[str] = []
        kernel = None
        for node in graph.nodes:
            waiting += self._node_lines(node, locations, remark)
            if node.op.is_free:
                continue  # views and constants are shown with the kernel that first needs them
            if node.kernel != kernel:
                if kernel is not None:
                    lines.append("}")
                kernel = node.kernel
                lines.append(f"kernel {kernel} {{")
            lines += waiting if kernel is None else _indented(waiting)
            waiting.clear()
        if kernel is not None:
            lines.append("}")
        lines += waiting
        lines += [f"write {self.names[target]} = {self.names[value]}" for target, value in graph.writes.items()]
        return [*lines, f"return {', '.join(self.names[value] for value in graph.outputs)}".rstrip()]

    def format(self, graph: Graph, *, locations: bool = True, remark: Remark | None = None) -> str:
        """Return the text of `graph`. What `remark` says of a node, if anything, goes in a comment above it."""
        statements = self._statements(graph, locations, remark)
        symbols = list(map(_symbol, graph.all_symbols()))
        symbols += [f"require {a} {relation} {b} else {json.dumps(why)}" for a, relation, b, why in graph.requirements]
        buffers = [_buffer(name, buffer) for buffer, name in self.buffers.items()]
        return "\n".join(["graph {", *_indented([*symbols, *buffers, *statements]), "}", ""])


def format_graph(graph: Graph, *, locations: bool = True) -> str:
    """Return the text of `graph`, with each node's source line unless `locations` is false."""
    return Printer().format(graph, locations=locations)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, for a message: "1 kernel", "2 kernels"."""
    return f"1 {noun}" if count == 1 else f"{count} {plural or noun + 's'}"


def printable(text: str) -> str:
    """Return a user's text with escapes for whatever a terminal or a C string would not show."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
