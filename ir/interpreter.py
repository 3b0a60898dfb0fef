"""The meaning of a graph at any stage, by NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.graph import Graph, Node, Value
from gradkiln.ir.op import IRError, Op
from gradkiln.ir.ops.calls import Body
from gradkiln.ir.requirements import check_size_from_data
from gradkiln.ir.sizes import Bindings, value_at
from gradkiln.ir.specialisation import add_specialised, bind_symbols, bindings_of, specialise_if_known
from gradkiln.ir.types import Array

Evaluator = Callable[[Node, Sequence[Array]], Sequence[Array]]


@np.errstate(all="ignore")
def evaluate(op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> tuple[Array, ...]:
    """Apply one op. Results may share memory with the operands, but never are the same array."""
    results = op.evaluate(*operands, **attrs)
    return tuple(map(np.asarray, results)) if isinstance(results, tuple) else (np.asarray(results),)


def evaluate_node(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    """Apply a node's op."""
    return evaluate(node.op, operands, node.attrs)


class Interpreter:
    """Runs graphs at the sizes in `bindings`, to which each definition adds.

    `apply` sees the nodes within subgraphs and not their owners, always with numbers for sizes.
    """

    def __init__(self, bindings: Bindings, apply: Evaluator = evaluate_node) -> None:
        self.bindings = dict(bindings)
        self.apply = apply

    def run_body(self, owner: Node, name: str, *inputs: Array) -> Sequence[Array]:
        """Run one of a node's subgraphs once."""
        return self.run(owner.attrs[name], inputs)

    def evaluate(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        """Apply a node."""
        bindings = self.bindings
        if subgraphs := node.subgraphs:
            attrs = {name: value_at(value, bindings) for name, value in node.attrs.items()}
            for name, graph in subgraphs.items():
                attrs[name] = Body(functools.partial(self.run_body, node, name), [v.type.dtype for v in graph.outputs])
            return evaluate(node.op, operands, attrs)
        if symbol := node.defined_symbol:
            bindings[symbol] = int(operands[0])
            check_size_from_data(symbol, bindings, node.location)
        if bindings:
            node = add_specialised(Graph(), node, [Value(value_at(v.type, bindings)) for v in node.inputs], bindings)
        return self.apply(node, operands)

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """Change the written inputs in place, and return the outputs."""
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        for value, array in arrays.items():
            if array.shape != value_at(value.type.shape, self.bindings) or array.dtype != value.type.dtype.numpy:
                raise IRError(f"expected an input of type {value.type}, but got {array.dtype}{list(array.shape)}")
        last_user = {value: node for node in graph.nodes for value in node.inputs}
        kept = {*graph.results(), *graph.inputs}
        for node in graph.nodes:
            results = self.evaluate(node, [arrays[value] for value in node.inputs])
            arrays.update(zip(node.outputs, results, strict=True))
            for value in set(node.inputs) - kept:
                if last_user[value] is node:
                    del arrays[value]
        outputs = [arrays[value].copy() for value in graph.outputs]
        for target, final in [(arrays[target], arrays[value].copy()) for target, value in graph.writes.items()]:
            target[...] = final.reshape(target.shape)
        return outputs


def interpret(
    graph: Graph, inputs: Sequence[Array], sizes: Sequence[int] | None = None, *, apply: Evaluator = evaluate_node
) -> list[Array]:
    """Run `graph`: change the written inputs in place, and return the outputs. A failed check changes nothing.

    `sizes` are the values of the graph's symbols. Without them, the shapes of the inputs must give each its value.
    """
    if len(inputs) != len(graph.inputs):
        raise IRError(f"the graph takes {len(graph.inputs)} inputs, but got {len(inputs)}")
    bindings: Bindings = {}
    if graph.symbols:
        shapes = [array.shape for array in inputs]
        bindings = bind_symbols(graph, shapes) if sizes is None else bindings_of(graph, sizes)
    graph, bindings = specialise_if_known(graph, bindings)
    return Interpreter(bindings, apply).run(graph, inputs)
