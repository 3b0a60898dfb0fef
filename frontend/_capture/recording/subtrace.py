"""A trace within a trace, which records the subgraph that a node will own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from gradkiln._core.modes import Tracer
from gradkiln.ir.graph import Graph, Node, Value
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS


class Subtrace:
    """Implements `Tracer`. While it is open, its nodes use the values of the traces around it freely."""

    def __init__(self, parent: Tracer) -> None:
        self.parent = parent
        self.root = parent.root
        self.graph = Graph()

    def emit(self, op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Sequence[Value]:
        """Record an op."""
        return self.root.emit_into(self.graph, op, operands, attrs)

    def refuse(self, problem: str) -> NoReturn:
        """Raise `CompileError` at the user's line."""
        self.root.refuse(problem)

    def close(self) -> tuple[list[Value], list[Value]]:
        """Make the graph self-contained, by closure conversion. Return the outer values for its inputs and outputs.

        Each value from outside becomes an input. Tensors and history may still hold any value that was made inside,
        so each becomes an output, and the graph gets a twin in its place.
        """
        graph, twins = self.graph, dict[Value, Value]()
        captured, made = list[Value](), list[Value]()
        for node in graph.nodes:
            for value in node.inputs:
                if value not in twins:
                    twins[value] = graph.add_input(value.type)
                    captured.append(value)
            for value in node.outputs:
                twins[value] = Value(value.type, node, value.index)
                made.append(value)
            node.inputs = tuple(twins[value] for value in node.inputs)
            node.outputs = tuple(twins[value] for value in node.outputs)
        graph.outputs = [twins[value] for value in made]
        return captured, made

    def close_as_call(self, why: str) -> Node:
        """Add a `call` of the graph to the parent. The values that were made inside are its results from now on."""
        captured, made = self.close()
        self.parent.graph.location = self.root.locator.locate()
        node = self.parent.graph.add(OPS["call"], captured, {"why": why, "body": self.graph})
        _set_results(node, made)
        return node


def _set_results(node: Node, results: Sequence[Value]) -> None:
    node.outputs, node.types = tuple(results), tuple(value.type for value in results)
    for index, value in enumerate(results):
        value.node, value.index = node, index


def drop_unused_results(graph: Graph) -> None:
    """Take from each `call` the results that nothing uses, which is known only when the whole trace has ended."""
    for node in graph.nodes:
        for body in node.subgraphs.values() if node.op is not OPS["call"] else ():
            drop_unused_results(body)
    calls = [node for node in graph.nodes if node.op is OPS["call"]]
    if not calls:
        return
    used = {*graph.results(), *(value for node in graph.nodes for value in node.inputs)}
    for node in calls:
        body, kept = node.attrs["body"], [value for value in node.outputs if value in used]
        for value in node.outputs:
            body.outputs[value.index].is_stored |= value.is_stored
            body.outputs[value.index].is_gradient |= value.is_gradient
        outputs = [body.outputs[value.index] for value in kept]
        # A new graph, since one that is computed again may serve several traces.
        node.attrs = {**node.attrs, "body": Graph(body.inputs, body.nodes, outputs)}
        _set_results(node, kept)
        drop_unused_results(node.attrs["body"])
