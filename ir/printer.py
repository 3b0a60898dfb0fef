"""Graphs as text. The same graph always gives the same text, which `parser` reads back."""

from __future__ import annotations

import base64
import json
import re
from typing import Any

import numpy as np

from gradkiln.ir.graph import Buffer, Graph, Node, Value
from gradkiln.ir.layout import Layout
from gradkiln.ir.types import DType

PLAIN_NAME = r"[A-Za-z0-9_.@]+"
# Longer constants are printed as their bytes, which is exact and a third of the size.
_LONGEST_LIST = 16


def _attribute(value: Any) -> str:
    if isinstance(value, Layout):
        return f"<{_attribute(value.shape)} * {_attribute(value.strides)} + {value.offset}>"
    if isinstance(value, DType):
        return value.short
    if isinstance(value, np.ndarray):
        if value.size <= _LONGEST_LIST:
            return _attribute(tuple(value.ravel().tolist()))
        return json.dumps(
            base64.b64encode(value.view(f"u{value.itemsize}").astype(f"<u{value.itemsize}").tobytes()).decode()
        )
    if isinstance(value, tuple):
        return f"[{','.join(map(_attribute, value))}]"
    return json.dumps(value) if isinstance(value, str | bool) else repr(value)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()
        self.numbered = 0
        self.buffers: dict[Buffer, str] = {}

    def define(self, value: Value) -> str:
        if value.name is None or value.name.isdigit():
            name = str(self.numbered)
            self.numbered += 1
        else:
            name, copies = value.name, 0
            while name in self.taken:
                copies += 1
                name = f"{value.name}.{copies}"
            self.taken.add(name)
        self.names[value] = "%" + (name if re.fullmatch(PLAIN_NAME, name) else json.dumps(name))
        text = f"{self.names[value]}: {value.type}"
        if value.buffer is not None:
            text += " in " + self.buffers.setdefault(value.buffer, f"b{len(self.buffers)}")
        return text

    def node(self, node: Node) -> str:
        arguments = [self.names[value] for value in node.inputs]
        # An op without operands takes its `type` from the declared result.
        arguments += [f"{key}={_attribute(value)}" for key, value in node.attrs.items() if key != "type"]
        results = ", ".join(map(self.define, node.outputs))
        text = f"{results}{' = ' if results else ''}{node.op.name}({', '.join(arguments)})"
        return text + (f" at {json.dumps(node.location.file)}:{node.location.line}" if node.location else "")


def format_graph(graph: Graph, *, locations: bool = True) -> str:
    """Return the text of `graph`, with each node's source line unless `locations` is false."""
    printer = _Printer()
    lines = [f"  input {printer.define(value)}" for value in graph.inputs]
    waiting: list[str] = []
    kernel = None
    for node in graph.nodes:
        text = printer.node(node)
        waiting.append(text if locations or not node.location else text.rpartition(' at "')[0])
        if node.op.is_free:
            continue  # views and constants are shown with the kernel that first needs them
        if node.kernel != kernel:
            lines += ["  }"] * (kernel is not None) + [f"  kernel {node.kernel} {{"]
            kernel = node.kernel
        lines += [("  " if kernel is None else "    ") + line for line in waiting]
        waiting.clear()
    lines += ["  }"] * (kernel is not None) + [f"  {line}" for line in waiting]
    lines += [f"  write {printer.names[target]} = {printer.names[value]}" for target, value in graph.writes.items()]
    lines.append(f"  return {', '.join(printer.names[value] for value in graph.outputs)}".rstrip())
    buffers = [
        f"  buffer {name}: {buffer.role.value} {buffer.nbytes}"
        + ("" if buffer.offset is None else f" + {buffer.offset}")
        for buffer, name in printer.buffers.items()
    ]
    return "\n".join(["graph {", *buffers, *lines, "}", ""])
