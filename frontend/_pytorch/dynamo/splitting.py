"""Cuts a graph at its stages: into an FX graph for each part, and the graph around them that PyTorch runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.nodes import fake, maker_of
from gradkiln._pytorch.dynamo.staging import Stages
from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Symbol
from gradkiln._pytorch.reading.plain import Converter


class Piece(NamedTuple):
    """The FX graph of a part. Its inputs are the values of its `symbols`, and then tensors.

    `inputs` and `outputs` are the whole graph's nodes for those tensors, and `origins` has its node for each one here.
    """

    module: fx.GraphModule
    symbols: list[Any]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    origins: dict[fx.Node, fx.Node]


def _formula(number: Any, symbols: list[Any]) -> Callable[..., Any]:
    """Return the function that gives a symbolic number for the values of its symbols."""
    formula, names = Converter().plain(number), [Symbol(symbol.name) for symbol in symbols]

    def size(*values: Any) -> Any:
        return value_of(formula, dict(zip(names, values, strict=True)))

    return size


def _by_name(symbols: Iterable[Any]) -> list[Any]:
    return sorted(symbols, key=lambda symbol: symbol.name)


class Splitter:
    """Cuts one graph, in which PyTorch is to run the calls that are `lacking`. `pieces` are by their stages."""

    def __init__(self, module: fx.GraphModule, lacking: Container[fx.Node]) -> None:
        self._module = module
        self._stages = stages = Stages(module.graph, lacking)
        self._used_outside = stages.used_outside()
        with_parts = {stage for node, stage in stages.of.items() if stages.is_compiled(node)}
        self.pieces = {stage: self._piece(stage) for stage in sorted(with_parts)}

    def _copy(self, node: fx.Node, graph: fx.Graph, get: Callable[[fx.Node], fx.Node], symbol: Any) -> fx.Node:
        """Put a node in another graph, in which `get` finds its operands and `symbol` the value of a symbol."""
        if not self._stages.is_formula(node):
            return graph.node_copy(node, get)
        symbols = _by_name(nodes.symbols_in(node))
        copy = graph.call_function(_formula(fake(node), symbols), tuple(map(symbol, symbols)))
        copy.meta["val"] = fake(node)
        return copy

    def _piece(self, stage: int) -> Piece:
        stages = self._stages
        members = [node for node, n in stages.of.items() if n == stage and stages.is_compiled(node)]
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        symbols: dict[Any, fx.Node] = {}
        inputs: list[fx.Node] = []
        # Inputs are found as the nodes are copied, and go before these marks.
        numbers_end, tensors_end = graph.placeholder("numbers_end"), graph.placeholder("tensors_end")

        def add_input(name: str, result: Any, before: fx.Node) -> fx.Node:
            with graph.inserting_before(before):
                node = graph.placeholder(name)
            node.target, node.meta["val"] = node.name, result
            return node

        def symbol(name: Any) -> fx.Node:
            if name not in symbols:
                source, method, args = stages.sources[name]
                number = getattr(fake(source), method)(*args) if method else fake(source)
                symbols[name] = add_input(name.name, number, numbers_end)
            return symbols[name]

        def get(node: fx.Node) -> fx.Node:
            if node not in copies:
                names = _by_name(nodes.symbols_in(node) & stages.sources.keys())
                numbers = tuple(map(symbol, names))
                if node not in stages.of or (stages.of[node] == stage and stages.is_compiled(node)):
                    copies[node] = self._copy(node, graph, get, symbol)
                elif nodes.is_number(node):
                    copies[node] = graph.call_function(_formula(fake(node), names), numbers)
                    copies[node].meta["val"] = fake(node)
                else:
                    copies[node] = add_input(node.name, fake(node), tensors_end)
                    inputs.append(node)
            return copies[node]

        for node in members:
            get(node)
        outputs = [node for node in members if node in self._used_outside and not nodes.is_write(maker_of(node))]
        graph.output([copies[node] for node in outputs])
        graph.erase_node(numbers_end)
        graph.erase_node(tensors_end)
        origins = {copy: node for node, copy in copies.items()}
        return Piece(_LazyGraphModule(self._module, graph), list(symbols), inputs, outputs, origins)

    def joined(self, parts: dict[int, Callable[..., Any]]) -> fx.GraphModule:
        """Return the whole graph, with calls of `parts` in the place of their ops.

        A part takes a tuple of its symbols' values and a tuple of its tensors.
        """
        stages, graph, copies = self._stages, fx.Graph(), dict[fx.Node, fx.Node]()

        def symbol(name: Any) -> fx.Node:
            source, method, args = stages.sources[name]
            return graph.call_method(method, (get(source), *args)) if method else get(source)

        def get(node: fx.Node) -> fx.Node:
            if node not in copies:
                # All that a part has not returned by now is a write, whose result is its target.
                copies[node] = get(node.args[0]) if stages.is_compiled(node) else self._copy(node, graph, get, symbol)
            return copies[node]

        for stage in sorted(set(stages.of.values())):
            if piece := self.pieces.get(stage):
                arguments = tuple(map(symbol, piece.symbols)), tuple(map(get, piece.inputs))
                call = graph.call_function(parts[stage], arguments)
                for index, node in enumerate(piece.outputs):
                    copies[node] = graph.call_function(operator.getitem, (call, index))
            for node, n in stages.of.items():
                if n == stage and node in stages.in_pytorch:
                    get(node)
        graph.output(fx.map_arg(stages.results, get))
        return fx.GraphModule(self._module, graph)
