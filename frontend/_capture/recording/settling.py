"""Rewrites a finished graph in the symbols that its trace has ended with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradkiln.ir.graph import Graph, Node, Value
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import convert_scalar


def settle(graph: Graph, settled: Callable[[Any], Any]) -> None:
    """Put what `settled` makes of each type and attribute in its place. The values stay, since tables refer to them."""
    for value in graph.inputs:
        value.type = settled(value.type)
    for node in graph.nodes:
        attrs = {name: settled(value) for name, value in node.attrs.items()}
        for name, subgraph in node.subgraphs.items():
            # A checkpoint's body may serve other traces too.
            attrs[name] = copied(subgraph)
            settle(attrs[name], settled)
        node.attrs, node.types = attrs, settled(node.types)
        if node.op is OPS["full_symbolic"] and not is_symbolic(attrs["value"]):
            node.op, attrs["value"] = OPS["full"], convert_scalar(attrs["value"], node.types[0].dtype)
        for value in node.outputs:
            value.type = node.types[value.index]


def _twin(value: Value, node: Node | None = None) -> Value:
    twin = Value(value.type, node, value.index, value.name)
    twin.is_stored, twin.is_gradient = value.is_stored, value.is_gradient
    return twin


def copied(graph: Graph) -> Graph:
    """Return a graph of new inputs and nodes."""
    return copy_of(graph, {value: _twin(value) for value in graph.inputs})


def copy_of(graph: Graph, twins: dict[Value, Value]) -> Graph:
    """Return a graph of new nodes. `twins` says what stands for each value that `graph` uses and does not make."""
    copy = Graph([twins[value] for value in graph.inputs])
    for old in graph.nodes:
        node = Node(old.op, tuple(twins[value] for value in old.inputs), old.attrs, old.types, old.location)
        node.serial, node.outputs = old.serial, tuple(_twin(value, node) for value in old.outputs)
        twins.update(zip(old.outputs, node.outputs, strict=True))
        copy.nodes.append(node)
    copy.outputs = [twins[value] for value in graph.outputs]
    copy.writes = {twins[target]: twins[value] for target, value in graph.writes.items()}
    return copy
