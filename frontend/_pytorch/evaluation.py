"""Runs a graph through the front-end, eagerly or in a trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Formula, Graph, Node, Symbol, Value
from gradkiln._pytorch.operators import OPERATORS


class _Interpreter:
    """One run of a graph."""

    def __init__(self) -> None:
        self.tensors: dict[Value, Any] = {}
        self.symbols: dict[Symbol, Any] = {}

    def bind(self, declared: Any, given: Any) -> None:
        if isinstance(declared, Value):
            self.tensors[declared] = given
            for size, actual in zip(declared.shape, given.shape, strict=True):
                self.bind(size, actual)
        elif isinstance(declared, Symbol):
            self.symbols.setdefault(declared, given)

    def argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self.tensors[argument]
        if isinstance(argument, list):
            return [self.argument(item) for item in argument]
        return value_of(argument, self.symbols) if isinstance(argument, Symbol | Formula) else argument

    def run(self, node: Node) -> None:
        kwargs = {name: self.argument(argument) for name, argument in node.kwargs.items()}
        returned = OPERATORS[node.op].translate(*map(self.argument, node.args), **kwargs)
        results = returned if isinstance(returned, tuple | list) else [returned]
        for declared, result in zip(node.results, results, strict=True):
            if declared is not None:
                assert result.dtype is declared.dtype and result.ndim == declared.ndim, node.op
                self.tensors[declared] = result


def evaluate(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Return the graph's outputs for some tensors and numbers, one for each of its inputs."""
    interpreter = _Interpreter()
    for declared, given in zip(graph.inputs, inputs, strict=True):
        interpreter.bind(declared, given)
    for node in graph.nodes:
        interpreter.run(node)
    return [interpreter.argument(output) for output in graph.outputs]
