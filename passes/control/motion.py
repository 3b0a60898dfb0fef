"""Code motion between a body and the graph around it.

A body is walked with two builders, and each of its values lands inside or outside. When a node inside needs a value
from outside, a view or a fill is made again there, so that kernels can fuse it. Anything else is captured.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import replace

from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.passes.control.bodies import Control, rewrite_controls


def _invariant_nodes(body: Graph, varying: Collection[Value], *, with_work: bool) -> set[Node]:
    """Return the nodes that give the same on each trip: the free ones, or all that are worth doing only once."""

    own_symbols = set(body.defined_symbols())

    def is_movable(node: Node) -> bool:
        if own_symbols and not own_symbols.isdisjoint(node.mentioned_symbols()):
            return False
        return node.op.is_free or (with_work and not node.has_effect)

    def search(pinned: Container[Value]) -> set[Node]:
        inside, found = set(varying), set()
        for node in body.nodes:
            if is_movable(node) and inside.isdisjoint(node.inputs) and not any(v in pinned for v in node.outputs):
                found.add(node)
            else:
                inside.update(node.outputs)
        return found

    # What each trip goes on to overwrite is cheaper to make again than to copy.
    invariant, bases = search(()), set[Value]()
    for node in reversed(body.nodes):
        if node not in invariant or not bases.isdisjoint(node.outputs):
            bases.update(base.source()[0] for base in node.bases)
    return search({base for base in bases if not base.traits.is_free})


class _Mover:
    """Builds one body anew. Its `captures` are inputs, by the values outside that they stand for.

    `is_repeated` tells which nodes outside are made again inside.
    """

    def __init__(self, outer: Builder, control: Control, body: Graph, is_repeated: Callable[[Node], bool]) -> None:
        own = body.inputs[: control.first_captured]
        self.outer = outer
        self.body = body
        self.is_repeated = is_repeated
        self.inner = Builder(Graph(own))
        self.outside = dict(zip(body.inputs[len(own) :], control.captured, strict=True))
        self.captures: dict[Value, Value] = {}
        self._brought: dict[Value, Symbol] = {}

    def _bring(self, value: Value) -> Symbol:
        """Return, inside, a value of the graph outside."""
        if value not in self._brought:
            node = value.node
            if node and self.is_repeated(node):
                (self._brought[value],) = self.inner.emit(node.op, list(map(self._bring, node.inputs)), node.attrs)
            else:
                self.captures[value] = Value(value.type, name=value.name)
                self._brought[value] = Symbol(self.inner, self.captures[value])
        return self._brought[value]

    def _inside(self, value: Value) -> Symbol:
        return self._bring(self.outside[value].value) if value in self.outside else self.inner.symbols[value]

    def move(self, *, with_work: bool) -> Graph:
        """Return the new body, whose captures are not yet among its inputs."""
        invariant = _invariant_nodes(self.body, self.inner.old.inputs, with_work=with_work)
        graph, resumed = self.inner.graph, self.outer.graph.location
        for node in self.body.nodes:
            graph.location = self.outer.graph.location = node.location
            if node in invariant:
                results = self.outer.emit(node.op, [self.outside[value] for value in node.inputs], node.attrs)
                self.outside.update(zip(node.outputs, results, strict=True))
            else:
                self.inner.bind(
                    node.outputs, self.inner.emit(node.op, list(map(self._inside, node.inputs)), node.attrs)
                )
        self.outer.graph.location = resumed
        graph.outputs = [self._inside(value).value for value in self.body.outputs]
        graph.writes = {self._inside(old).value: self._inside(new).value for old, new in self.body.writes.items()}
        return graph


def _moved(outer: Builder, control: Control, is_repeated: Callable[[Node], bool], *, with_work: bool) -> Control:
    movers = {name: _Mover(outer, control, body, is_repeated) for name, body in control.bodies.items()}
    bodies = {name: mover.move(with_work=with_work) for name, mover in movers.items()}
    captured = list(dict.fromkeys(value for mover in movers.values() for value in mover.captures))
    for name, mover in movers.items():
        bodies[name].inputs += [mover.captures.get(value) or Value(value.type) for value in captured]
    return replace(control, captured=[Symbol(outer, value) for value in captured], bodies=bodies)


def sink(outer: Builder, control: Control) -> Control:
    """Give each body the views, fills and constants that it captured, so that its rewrites can see them."""
    return _moved(outer, control, lambda node: node.op.is_free, with_work=False)


def hoist(outer: Builder, control: Control) -> Control:
    """Take all constants out of the bodies, and out of a loop all that does not vary. No such op can fail."""
    return _moved(outer, control, lambda node: node.op.is_free and not node.op.is_constant, with_work=control.is_loop)


def sink_decoding(graph: Graph) -> Graph:
    """Give bodies the narrow data in place of the widened weights that they capture, so that products can read it."""

    def rule(outer: Builder, control: Control) -> Sequence[Symbol]:
        return _moved(outer, control, lambda node: node.op.is_free or node.widens, with_work=False).emit(outer)

    return rewrite_controls(graph, rule)
