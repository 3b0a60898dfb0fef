"""Puts the body of each `call` in its place."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.ir.ops import OPS

_CALL = OPS["call"]


def inline(graph: Graph) -> Graph:
    """Return `graph` without `call` nodes. Values keep their names, and the marks that the search for NaNs reads."""
    if not any(node.op is _CALL for node in graph.nodes):
        return graph
    builder = Builder(graph)

    def bind(old: Sequence[Value], new: Sequence[Symbol]) -> None:
        builder.bind(old, new)
        for value, symbol in zip(old, new, strict=True):
            symbol.value.is_stored |= value.is_stored
            symbol.value.is_gradient |= value.is_gradient

    def copy(nodes: Sequence[Node]) -> None:
        for node in nodes:
            operands = [builder.symbols[value] for value in node.inputs]
            if node.op is _CALL:
                body = node.attrs["body"]
                bind(body.inputs, operands)
                copy(body.nodes)
                bind(node.outputs, [builder.symbols[value] for value in body.outputs])
            else:
                builder.graph.location = node.location
                bind(node.outputs, builder.emit(node.op, operands, node.attrs))

    bind(graph.inputs, [builder.symbols[value] for value in graph.inputs])
    copy(graph.nodes)
    return builder.finish()
