"""The sizes of a trace that come from data: their definitions, and the checks that go in front of those."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

from gradkiln._capture.recording.body import Body
from gradkiln._capture.recording.settling import copied
from gradkiln._core.frames import user_location
from gradkiln._core.modes import modes
from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value, attribute_key
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Dim, SizeScope, SizeSymbol, refined, size_of, symbols_of
from gradkiln.ir.sizes.arithmetic import substitute
from gradkiln.ir.sizes.from_data import Check, Origin
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import as_polynomial, as_size
from gradkiln.ir.types import I64, TensorType

_COUNT = TensorType(I64, ())
# So many ops deep, two values are seen to be computed alike, as in `x[y > 0] + z[y > 0]`.
_DEPTH = 12


def _bodies() -> Iterator[Body | None]:
    """Yield the branches and loops that are being traced, from the innermost, and then None for the call itself."""
    body = modes.trace.root.body if modes.trace else None
    while isinstance(body, Body):
        yield body
        body = body.outer
    yield None


class _ValueNumbering:
    """Gives two values one number only if they have the same elements."""

    def __init__(self) -> None:
        self._by_form: dict[Hashable, int] = {}
        self._known: dict[tuple[Value, int], int] = {}
        # A branch finds an older tensor as it was. A loop may yet write to it.
        branches = (body for body in _bodies() if body and body.is_branch)
        self._origins = {entry: origin for body in branches for entry, origin in body.origins.items()}

    def number(self, value: Value, depth: int = _DEPTH) -> int:
        while value in self._origins:
            value = self._origins[value]
        if (value, depth) not in self._known:
            form: Hashable = value
            node = value.node
            if node and depth and not (node.has_effect or node.subgraphs or node.op.is_undefined):
                operands = (self.number(operand, depth - 1) for operand in node.inputs)
                form = node.op, value.index, *operands, *map(attribute_key, node.attrs.values())
            self._known[value, depth] = self._by_form.setdefault(form, len(self._by_form))
        return self._known[value, depth]


class DataSizes:
    """Defines the symbols of a `scope` that come from data. Equal data gives the same symbol."""

    def __init__(self, scope: SizeScope) -> None:
        self._scope = scope
        scope.data.body = lambda: next(_bodies())
        # The sizes that each body has defined, with their counts.
        self._defined: dict[object, list[tuple[Value, Dim]]] = {}
        # Those that broadcasting has made, by their bodies and the sizes that have met in them; and the reverse.
        self._joined: dict[tuple[object, frozenset[Polynomial]], Dim] = {}
        self._parts: dict[Polynomial, frozenset[Polynomial]] = {}

    def size_from(self, count: Value, label: str, guess: int, at_most: Dim) -> Dim:
        """Return the size that an `i64[]` holds, which must be from 0 to `at_most`."""
        assert modes.trace is not None
        # Numbers are not kept, since facts change which sizes are equal.
        numbering = _ValueNumbering()
        for earlier, size in (pair for body in _bodies() for pair in self._defined.get(body, ())):
            if numbering.number(earlier) == numbering.number(count):
                return refined(size)
        where = user_location()
        size = self._scope.declare_from_data(f"{label} at {where}" if where else label, guess, as_polynomial(at_most))
        for symbol in symbols_of(size):
            # No op sees the raw symbol, so it stays a symbol until `insert_checks`.
            modes.trace.emit(OPS["define_size"], [count], {"symbol": size_of(self._scope.data.origin_of(symbol).raw)})
        self._defined.setdefault(next(_bodies()), []).append((count, size))
        return size

    def joined(self, a: Dim, b: Dim, make: Callable[[], Dim]) -> Dim:
        """Return the size to which two broadcast. `make` gives it, unless the same sizes have met before."""
        sizes = [as_polynomial(size) for size in (a, b)]
        parts = frozenset[Polynomial]().union(*(self._parts.get(size, [size]) for size in sizes))
        for body in _bodies():
            if (body, parts) in self._joined:
                return refined(self._joined[body, parts])
        size = self._joined[next(_bodies()), parts] = make()
        self._parts[as_polynomial(size)] = parts
        return size

    def insert_checks(self, graph: Graph) -> None:
        """Have each definition in a finished graph check what ops have required, and define what is left to."""
        if not self._scope.data.origins:
            return
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            for name, subgraph in node.subgraphs.items():
                # Another node may own it too.
                node.attrs = {**node.attrs, name: copied(subgraph)}
                self.insert_checks(node.attrs[name])
            symbol = node.defined_symbol
            origin = self._scope.data.origin_of(symbol) if symbol else None
            is_raw = symbol and origin and symbol.name == origin.raw.name
            graph.nodes += self._checked(node, origin) if origin and is_raw else [node]

    def _checked(self, definition: Node, origin: Origin) -> list[Node]:
        builder = Builder(Graph())
        graph, count = builder.graph, Symbol(builder, definition.inputs[0])

        def in_raw(polynomial: Polynomial) -> Dim:
            def meaning(symbol: SizeSymbol) -> Polynomial:
                return origin.in_raw.get(symbol.name) or Polynomial.of(symbol)

            return refined(as_size(substitute(polynomial, meaning)))

        def define(value: Symbol, symbol: SizeSymbol | None) -> None:
            graph.location = definition.location
            if symbol and symbols_of(size := refined(size_of(symbol))):
                value.emit("define_size", [value], {"symbol": size})

        if origin.checks:
            define(count, origin.raw)
            for check in origin.checks:
                graph.location = check.where
                self._emit_check(count.full(in_raw(check.left - check.right), _COUNT), count, check, origin)
            if origin.symbol:
                count = count.full(in_raw(Polynomial.of(origin.symbol)), _COUNT)
        define(count, origin.symbol)
        return graph.nodes

    def _emit_check(self, excess: Symbol, count: Symbol, check: Check, origin: Origin) -> None:
        tests = {"==": excess.eq, "<": excess.__lt__, "<=": excess.__le__, ">": excess.__gt__, ">=": excess.__ge__}
        is_met = ~excess.eq(0) if check.relation == "!=" else tests[check.relation](0)
        need = check.failure.message or "a size from data does not suit this op"
        meanings = self._scope.data.describe(check.left, check.right)
        problem = f"{need}: it needs {check.left} {check.relation} {check.right}, where {meanings}".replace("{", "{ ")
        message = f"{problem}, but {origin.label.rpartition(' at ')[0] or origin.label} is {{}}"
        is_met.emit("check", [is_met, count], {"error": check.failure.error, "message": message})
