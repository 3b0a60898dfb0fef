"""Serves branches, loops and sizes from data on a back end that runs only straight programs. The host steers.

The graph is cut at each such node. The piece before it gives the node its own copies of the carried values, and room
for its other results, which its bodies then write in place. Only the last piece writes to the caller's inputs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from gradkiln._backend.interface import Backend
from gradkiln.ir.graph import Builder, Graph, Node, Value
from gradkiln.ir.layout import is_reshape
from gradkiln.ir.ops import OPS
from gradkiln.ir.requirements import check_size_from_data
from gradkiln.ir.sizes import Bindings, SizeSymbol, symbols_of, value_at
from gradkiln.ir.specialisation import bindings_of
from gradkiln.runtime import signals
from gradkiln.runtime.storage import Storage


class _Place(NamedTuple):
    """Where a value lies. One that a piece has made has the `storage` that keeps it alive."""

    address: int
    is_on_host: bool = False
    storage: Storage | None = None


_Sizes = dict[SizeSymbol, int]


def _place_of(storage: Storage) -> _Place:
    return _Place(storage.address, False, storage)


def _in_place(body: Graph) -> Graph:
    """Return a body that writes each output to a further input."""
    builder = Builder(body)
    builder.translate()
    graph = builder.finish()
    for value in graph.outputs:
        graph.writes[graph.add_input(value.type)] = value
    graph.outputs = []
    return graph


class _Piece:
    """Straight nodes, as a graph of their own. What costs nothing, such as a view, is repeated wherever it is used."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.graph = Graph()
        self._own: dict[Value, Value] = {}
        # The values of the whole graph that its inputs and its outputs stand for.
        self.takes: list[Value] = []
        self.gives: list[Value] = []
        for node in nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        operands = list(map(self.own, node.inputs))
        self.graph.location = node.location
        self._own.update(zip(node.outputs, self.graph.add(node.op, operands, node.attrs).outputs, strict=True))

    def own(self, value: Value) -> Value:
        """Return what stands for a value of the whole graph."""
        if value not in self._own and value.node and value.node.op.is_free:
            self._add(value.node)
        elif value not in self._own:
            self._own[value] = self.graph.add_input(value.type, value.name)
            self.takes.append(value)
        return self._own[value]

    def give(self, value: Value, contents: Value | None) -> None:
        """Give `value` memory of its own, which holds `contents` if there are any."""
        if contents is None:
            self.graph.outputs += self.graph.add(OPS["empty"], (), {"type": value.type}).outputs
        else:
            self.graph.outputs.append(self.own(contents))
        self.gives.append(value)

    def compile(self, backend: Backend, known: Sequence[SizeSymbol]) -> None:
        """Compile it for only those symbols that it mentions, since each new value of one may compile it again."""
        graph = self.graph
        used = symbols_of(tuple(value.type for value in graph.inputs)).union(*map(Node.mentioned_symbols, graph.nodes))
        used = used.union(*(symbol.depends_on for symbol in used))
        graph.symbols = tuple(symbol for symbol in known if symbol in used)
        self._run = backend.compile(graph)

    def run(self, places: dict[Value, _Place], sizes: Bindings) -> list[Storage]:
        """Run on values at these places, and return the outputs."""
        if not (self.graph.nodes or self.graph.results()):
            return []
        inputs = [places[value] for value in self.takes]
        on_host = [number for number, place in enumerate(inputs) if place.is_on_host]
        return self._run([place.address for place in inputs], [sizes[s] for s in self.graph.symbols], on_host)


class _Steering:
    """A branch, a loop or a definition, which adds to the piece `before` it what it needs of that."""

    def __init__(self, node: Node, before: _Piece, backend: Backend, known: Sequence[SizeSymbol]) -> None:
        self._node, self._backend = node, backend
        carried = node.attrs.get("carried", 0)
        for number, result in enumerate(node.outputs):
            before.give(result, node.inputs[number] if number < carried else None)
        self.operands = list(node.outputs[:carried])
        self._constants: dict[Value, _Place] = {}
        for number, value in enumerate(node.inputs[carried:], carried):
            root, layout = value.source()
            is_whole = is_reshape(layout, root.type.numel)
            is_read_by_host = node.op.defines_size or (node.op is OPS["cond"] and number == len(node.inputs) - 1)
            if is_read_by_host or not is_whole or (root.traits.is_free and not root.traits.is_constant):
                root = Value(value.type)
                before.give(root, value)
            elif root.node and root.node.op.is_constant:
                data = backend.contiguous(backend.from_host(root.node.attrs["value"]))
                self._constants[root] = _place_of(backend.storage(data, root.type.dtype))
            self.operands.append(root)
        self._bodies = {name: Piecewise(_in_place(body), backend, known) for name, body in node.subgraphs.items()}

    def _read(self, place: _Place) -> int:
        assert place.storage is not None
        return int(self._backend.to_host(place.storage.array).item())

    def _trip(self, places: Sequence[_Place], sizes: Bindings) -> None:
        # Here Ctrl-C is answered.
        with signals.allowed():
            pass
        self._bodies["body"].follow(places, dict(sizes))

    def run(self, places: dict[Value, _Place], sizes: _Sizes) -> None:
        """Do what the node does to the values at these places. A definition adds to `sizes`."""
        node = self._node
        carried = node.attrs.get("carried", 0)
        given = [self._constants.get(value) or places[value] for value in self.operands]
        outputs = [places[value] for value in node.outputs[carried:]]
        if symbol := node.defined_symbol:
            sizes[symbol] = self._read(given[0])
            check_size_from_data(symbol, sizes, node.location)
        elif node.op is OPS["cond"]:
            self._bodies["then" if self._read(given.pop()) else "otherwise"].follow([*given, *outputs], dict(sizes))
        elif node.op is OPS["while_loop"]:
            while self._read(given[0]):
                self._trip(given, sizes)
        else:
            self._scan([*given, *outputs], sizes)

    def _scan(self, whole: Sequence[_Place], sizes: Bindings) -> None:
        node = self._node
        body, carried = node.attrs["body"], node.attrs["carried"]
        types = [value.type for value in (*body.inputs, *body.outputs)]
        sliced = *range(carried, carried + node.attrs["sliced"]), *range(len(body.inputs), len(types))
        strides = [value_at(type.nbytes, sizes) if number in sliced else 0 for number, type in enumerate(types)]
        rows = range(value_at(node.attrs["length"], sizes))
        for row in reversed(rows) if node.attrs["reverse"] else rows:
            pairs = zip(whole, strides, strict=True)
            self._trip([_Place(place.address + row * stride, place.is_on_host) for place, stride in pairs], sizes)


class Piecewise:
    """A simplified graph as a `Runner`. A body also knows some symbols of its `owner`."""

    def __init__(self, graph: Graph, backend: Backend, owner: Sequence[SizeSymbol] | None = None) -> None:
        self._graph = Graph(graph.inputs, symbols=graph.symbols, requirements=graph.requirements)
        known = list(graph.symbols if owner is None else owner)
        working = [node for node in graph.nodes if not node.op.is_free]
        last_user = {value.source()[0]: number for number, node in enumerate(working) for value in node.inputs}
        last_user |= {value.source()[0]: len(working) for value in (*graph.results(), *graph.writes)}
        # Each piece, the node that follows it, and the values that are of no use after that.
        self._stages: list[tuple[_Piece, _Steering, list[Value]]] = []
        alive, first = list(graph.inputs), 0
        for number, node in enumerate(working):
            if node.op.steers:
                piece = _Piece(working[first:number])
                steering = _Steering(node, piece, backend, known)
                for value in (value for made in working[first:number] for value in made.outputs):
                    if last_user.get(value, 0) > number or value in steering.operands:
                        piece.give(value, value)
                piece.compile(backend, known)
                alive += piece.gives
                self._stages.append((piece, steering, [v for v in alive if last_user.get(v, 0) <= number]))
                alive, first = [value for value in alive if last_user.get(value, 0) > number], number + 1
                known += filter(None, [node.defined_symbol])
        self._last = last = _Piece(working[first:])
        last.graph.outputs = list(map(last.own, graph.outputs))
        last.graph.writes = {last.own(target): last.own(value) for target, value in graph.writes.items()}
        last.compile(backend, known)

    def follow(self, inputs: Sequence[_Place], sizes: _Sizes) -> list[Storage]:
        """Run on the inputs at these places, and add the sizes that come from data to `sizes`."""
        places = dict(zip(self._graph.inputs, inputs, strict=True))
        for piece, steering, dead in self._stages:
            places.update(zip(piece.gives, map(_place_of, piece.run(places, sizes)), strict=True))
            steering.run(places, sizes)
            for value in dead:
                del places[value]
        return self._last.run(places, sizes)

    def run(
        self, addresses: Sequence[int], sizes: Sequence[int] = (), on_host: Container[int] = ()
    ) -> tuple[list[Storage], Bindings]:
        """Return what a `Runner` does, and the value of each symbol."""
        bindings = dict(bindings_of(self._graph, sizes))
        places = [_Place(address, number in on_host) for number, address in enumerate(addresses)]
        return self.follow(places, bindings), bindings

    def __call__(
        self, addresses: Sequence[int], sizes: Sequence[int] = (), on_host: Container[int] = (), /
    ) -> list[Storage]:
        """Run as a `Runner` does."""
        return self.run(addresses, sizes, on_host)[0]
