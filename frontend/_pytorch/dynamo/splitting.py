"""Cuts a graph into parts that gradkiln compiles, and the graph around them that PyTorch runs.

Part `n` is the ops of stage `n`, and PyTorch's ops of that stage run after it. Each op gets the earliest stage that its
operands and the order of effects allow, which makes the fewest parts. Views, constants and arithmetic on sizes *float*:
they have no stage, and are repeated wherever they are used. So a view among the outputs is PyTorch's own view.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.nodes import base_of, fake, is_tensor, maker_of
from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Symbol
from gradkiln._pytorch.reading.plain import SYMBOLIC, Converter

aten = torch.ops.aten
_BEFORE_ALL = -1


class Piece(NamedTuple):
    """The FX graph of a part. Its inputs are the values of its `symbols`, and then tensors.

    `inputs` and `outputs` are the whole graph's nodes for those tensors, and `origins` has its node for each one here.
    """

    module: fx.GraphModule
    symbols: list[Any]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    origins: dict[fx.Node, fx.Node]


def _is_query(node: fx.Node) -> bool:
    """Whether the node asks about a tensor's sizes or strides."""
    is_builtin = nodes.is_op(node) and node.target.namespace in ("aten", "prim")
    return is_builtin and nodes.is_number(node) and not nodes.has_tag(node, torch.Tag.data_dependent_output)


def _bare_symbol(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol else None


def _formula(number: Any, symbols: list[Any]) -> Callable[..., Any]:
    formula, names = Converter().plain(number), [Symbol(symbol.name) for symbol in symbols]

    def size(*values: Any) -> Any:
        return value_of(formula, dict(zip(names, values, strict=True)))

    return size


def _returned(node: fx.Node) -> fx.Node | None:
    """A write returns its target, and some ops have None among their results."""
    if node.target is operator.getitem and isinstance(results := fake(node.args[0]), list | tuple):
        return None if results[node.args[1]] is None else node
    return node.args[0] if nodes.is_write(node) else node


def _by_name(symbols: Iterable[Any]) -> list[Any]:
    return sorted(symbols, key=lambda symbol: symbol.name)


class Splitter:
    """Plans one graph, in which PyTorch is to run the calls that are `lacking`."""

    def __init__(self, module: fx.GraphModule, lacking: Container[fx.Node]) -> None:
        self._module = module
        self._nodes = [node for node in module.graph.nodes if node.op != "output"]
        (output,) = module.graph.find_nodes(op="output")
        self._results = list(fx.map_arg(output.args[0], _returned))
        # The nodes that PyTorch runs, with the inputs. Those that float are not in `_stages`.
        self._theirs: set[fx.Node] = set()
        self._stages: dict[fx.Node, int] = {}
        # For each symbol, a node of PyTorch's, and any query that gets the symbol's value from its result.
        self._sources: dict[Any, tuple[fx.Node, tuple[Any, ...]]] = {}
        # The bases of the views that PyTorch makes.
        self._viewed: set[fx.Node] = set()
        self._floating: dict[fx.Node, set[fx.Node]] = {}
        self.writes = list(filter(nodes.is_write, self._nodes))
        self._schedule(lacking)
        self._keep_sole_views()
        self._crossing = {need for node in self._stages for need in self._needs(node) if self._is_apart(need, node)}
        self._crossing.update(need for x in self._results if isinstance(x, fx.Node) for need in self._anchors(x))
        stages = sorted({stage for node, stage in self._stages.items() if node not in self._theirs})
        self.pieces = {stage: self._piece(stage) for stage in stages}

    # Stages.

    def _note_symbols(self, node: fx.Node) -> None:
        result = fake(node)
        found: list[tuple[Any, tuple[Any, ...]]] = [(result, ())]
        if is_tensor(node) and result.layout is torch.strided and result._has_symbolic_sizes_strides:
            found += [(size, ("size", axis)) for axis, size in enumerate(result.shape)]
            found += [(stride, ("stride", axis)) for axis, stride in enumerate(result.stride())]
            found.append((result.storage_offset(), ("storage_offset",)))
        for number, query in found:
            if (symbol := _bare_symbol(number)) is not None:
                self._sources.setdefault(symbol, (node, query))

    def _is_formula(self, node: fx.Node) -> bool:
        """Whether the node asks for a size that symbols give, so that it does not need its tensor."""
        return _is_query(node) and node.args[0] not in self._theirs and nodes.symbols_in(node) <= self._sources.keys()

    def _anchors(self, node: fx.Node) -> Iterable[fx.Node]:
        """Return a node that has a stage, or those on which one that floats depends."""
        if node in self._stages:
            return (node,)
        if self._is_formula(node):
            return [self._sources[symbol][0] for symbol in nodes.symbols_in(node)]
        if node not in self._floating:
            self._floating[node] = self._needs(node)
        return self._floating[node]

    def _needs(self, node: fx.Node) -> set[fx.Node]:
        return {anchor for operand in node.all_input_nodes for anchor in self._anchors(operand)}

    def _is_apart(self, need: fx.Node, node: fx.Node) -> bool:
        return node in self._theirs or self._stages[need] != self._stages[node]

    def _floats(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] not in self._stages
        is_arithmetic = _is_query(node) or (nodes.is_number(node) and not nodes.is_op(node))
        return node.op == "get_attr" or is_arithmetic or nodes.is_view(node)

    def _is_theirs(self, node: fx.Node, lacking: Container[fx.Node]) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._theirs
        if node.target is aten.as_strided.default:
            # It may reach any of the storage, of which a part sees only its input's own span.
            return node in lacking or base_of(node) in self._theirs
        return node in lacking or (nodes.is_op(node) and fake(node) is None and not any(map(is_tensor, node.args)))

    def _may_write(self, target: Any) -> bool:
        """Whether a part may write in place, which it does to all of a span in which no other input may lie."""
        is_input = is_tensor(target) and target.op == "placeholder"
        return is_input and nodes.is_dense(fake(target)) and target not in self._viewed

    def _schedule(self, lacking: Container[fx.Node]) -> None:
        inputs = self._module.graph.find_nodes(op="placeholder")
        self._theirs.update(inputs)
        self._stages.update(dict.fromkeys(inputs, _BEFORE_ALL))
        for node in sorted(inputs, key=is_tensor):
            self._note_symbols(node)
        # The earliest stage of a part after the last write, and after all nodes so far; that of PyTorch's next effect.
        after_write, after_all, next_effect = 0, 0, _BEFORE_ALL
        last_part, has_written = 0, False
        for node in self._nodes[len(inputs) :]:
            is_theirs = self._is_theirs(node, lacking)
            if not is_theirs and self._floats(node):
                continue
            needs = self._needs(node)
            if not is_theirs and len(self._theirs) > len(inputs):
                symbols = nodes.symbols_in(node)
                is_theirs = not symbols <= self._sources.keys()
                needs.update(self._sources[symbol][0] for symbol in symbols & self._sources.keys())
            stage = max([after_write, *(self._stages[need] + (need in self._theirs) for need in needs)])
            if nodes.is_write(node):
                stage = max(stage, after_all)
                # A write is not worth a part of its own.
                is_theirs = is_theirs or stage > last_part or not self._may_write(node.args[0])
            if is_theirs:
                stage = max([after_write - 1, *(self._stages[need] for need in needs)])
                if nodes.is_write(node) or has_written:
                    stage = max(self._stages.values(), default=stage)
                if node.is_impure() or nodes.is_random(node):
                    stage = next_effect = max(stage, next_effect)
                self._theirs.add(node)
            if node.target is operator.getitem:
                stage = self._stages[node.args[0]]
            self._stages[node] = stage
            after_all = max(after_all, stage + is_theirs)
            if is_theirs:
                self._note_symbols(node)
                self._viewed.add(base_of(node))
            else:
                last_part = max(last_part, stage)
            if nodes.is_write(node):
                after_write, has_written = after_all, True

    def _keep_sole_views(self) -> None:
        """Have a part make an output that is a view, if that is dense and nothing else could show its base."""
        outputs = list(dict.fromkeys(filter(is_tensor, self._results)))
        shown = Counter(map(base_of, outputs))
        for node in outputs:
            base, result = base_of(node), fake(node)
            if node in self._stages or base not in self._stages or base in self._theirs or shown[base] > 1:
                continue
            is_ready = all(
                self._stages[need] + (need in self._theirs) <= self._stages[base] for need in self._needs(node)
            )
            is_whole = nodes.is_dense(result) and statically_known_true(result.storage_offset() == 0)
            if is_ready and is_whole and not nodes.is_write(base):
                self._stages[node] = self._stages[base]
        self._floating.clear()

    # Graphs.

    def _copy(self, node: fx.Node, graph: fx.Graph, get: Callable[[fx.Node], fx.Node], symbol: Any) -> fx.Node:
        """Put a node in another graph, in which `get` finds its operands and `symbol` the value of a symbol."""
        if not self._is_formula(node):
            return graph.node_copy(node, get)
        symbols = _by_name(nodes.symbols_in(node))
        copy = graph.call_function(_formula(fake(node), symbols), tuple(map(symbol, symbols)))
        copy.meta["val"] = fake(node)
        return copy

    def _piece(self, stage: int) -> Piece:
        members = [node for node, n in self._stages.items() if n == stage and node not in self._theirs]
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        symbols: dict[Any, fx.Node] = {}
        inputs: list[fx.Node] = []
        numbers_end, tensors_end = graph.placeholder("numbers_end"), graph.placeholder("tensors_end")

        def add_input(name: str, result: Any, before: fx.Node) -> fx.Node:
            with graph.inserting_before(before):
                node = graph.placeholder(name)
            node.target, node.meta["val"] = node.name, result
            return node

        def symbol(name: Any) -> fx.Node:
            if name not in symbols:
                source, query = self._sources[name]
                number = getattr(fake(source), query[0])(*query[1:]) if query else fake(source)
                symbols[name] = add_input(name.name, number, numbers_end)
            return symbols[name]

        def get(node: fx.Node) -> fx.Node:
            if node not in copies:
                names = _by_name(nodes.symbols_in(node) & self._sources.keys())
                numbers = tuple(map(symbol, names))
                if node not in self._stages or (self._stages[node] == stage and node not in self._theirs):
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
        outputs = [node for node in members if node in self._crossing and not nodes.is_write(maker_of(node))]
        graph.output([copies[node] for node in outputs])
        graph.erase_node(numbers_end)
        graph.erase_node(tensors_end)
        origins = {copy: node for node, copy in copies.items()}
        return Piece(_LazyGraphModule(self._module, graph), list(symbols), inputs, outputs, origins)

    def joined(self, parts: dict[int, Callable[..., Any]]) -> fx.GraphModule:
        """Return the whole graph, with calls of `parts` in the place of their ops. Each takes two tuples."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

        def symbol(name: Any) -> fx.Node:
            source, query = self._sources[name]
            return graph.call_method(query[0], (get(source), *query[1:])) if query else get(source)

        def get(node: fx.Node) -> fx.Node:
            if node not in copies:
                is_our_write = node in self._stages and node not in self._theirs
                copies[node] = get(node.args[0]) if is_our_write else self._copy(node, graph, get, symbol)
            return copies[node]

        for stage in sorted(set(self._stages.values())):
            if piece := self.pieces.get(stage):
                arguments = tuple(map(symbol, piece.symbols)), tuple(map(get, piece.inputs))
                call = graph.call_function(parts[stage], arguments)
                for index, node in enumerate(piece.outputs):
                    copies[node] = graph.call_function(operator.getitem, (call, index))
            for node in self._stages:
                if node in self._theirs and self._stages[node] == stage:
                    get(node)
        graph.output(fx.map_arg(self._results, get))
        return fx.GraphModule(self._module, graph)
