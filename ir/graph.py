"""SSA graphs."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, dense, is_reshape
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.requirements import Requirement, bounds_of, dependent_bounds_of
from gradkiln.ir.sizes import Bindings, Dim, SizeSymbol, hint, symbols_of
from gradkiln.ir.traits import Traits
from gradkiln.ir.types import TensorType

# Numbers the nodes in the order in which they are made.
next_serial = itertools.count().__next__
_NO_TRAITS = Traits()
# A node that is put in front of a graph comes before all of those.
_previous_serial = itertools.count(-1, -1).__next__
_FORWARD_AT = " from "


class Location(NamedTuple):
    """A line of the user's source, and the path of the module that was running. Either may be empty.

    For an op of the backward pass they are those of the forward op, whose name is `gradient_of`.
    """

    file: str
    line: int
    module: str = ""
    gradient_of: str = ""

    def in_users_backward(self, line: Location) -> Location:
        """Return the location of a `line` in a hook or a custom Function that runs for this op's gradient.

        `gradient_of` then also says where the forward op is, since IR text has no other place for that.
        """
        return self._replace(file=line.file, line=line.line, gradient_of=f"{self.gradient_of}{_FORWARD_AT}{self}")

    @property
    def is_users_backward(self) -> bool:
        """Whether `in_users_backward` made this location."""
        return _FORWARD_AT in self.gradient_of

    def __str__(self) -> str:
        text = f"{self.file}:{self.line}" if self.file else self.module or "an unknown line"
        # A file's name need not be UTF-8, but messages and artifacts must be.
        return text.encode(errors="backslashreplace").decode()


class Role(enum.Enum):
    """Who provides a buffer."""

    INPUT = "input"  # the caller; written in place if the graph writes the input
    CONSTANT = "constant"  # the program
    RESULT = "result"  # each call anew; it escapes to the caller
    TEMPORARY = "temporary"  # the arena of the running call


@dataclass(eq=False)
class Buffer:
    """Memory that the values of one alias set occupy, one after another. `offset` is that at the hints."""

    role: Role
    nbytes: Dim
    offset: int | None = None


class Value:
    """A graph input, or result `index` of `node`."""

    __slots__ = ("buffer", "index", "is_gradient", "is_stored", "name", "node", "type")

    def __init__(self, type: TensorType, node: Node | None = None, index: int = 0, name: str | None = None) -> None:
        self.type = type
        self.node = node
        self.index = index
        self.name = name
        self.buffer: Buffer | None = None
        # For the search for NaNs: whether a tensor held it in the trace, and whether backward hands it to the user.
        self.is_stored = False
        self.is_gradient = False

    @property
    def traits(self) -> Traits:
        """The traits of the op that makes this value. An input has none of them."""
        return self.node.op if self.node else _NO_TRAITS

    @property
    def location(self) -> Location | None:
        """The line that made this value, if that is known."""
        return self.node.location if self.node else None

    @property
    def base(self) -> Value | None:
        """The operand of which this value is a changed version, and whose memory it should take."""
        bases = self.node.bases if self.node else ()
        return bases[self.index] if self.index < len(bases) else None

    def source(self) -> tuple[Value, Layout]:
        """Return the value that this one is a view of, or else itself, and the positions that it shows."""
        if self.node and self.node.op.is_view:
            return self.node.inputs[0], self.node.attrs["layout"]
        return self, dense(self.type.shape)


class Node:
    """One application of an op. `outputs` is filled when a graph takes the node.

    A node in no graph does not refer to its results, so that eager history is freed without the cycle collector.
    Serial numbers are a topological order, which `verify` checks. An attribute that is a `Graph` is a subgraph.
    """

    __slots__ = ("attrs", "inputs", "kernel", "location", "op", "outputs", "serial", "types")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Value, ...],
        attrs: Mapping[str, Any],
        types: tuple[TensorType, ...],
        location: Location | None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.types = types
        self.location = location
        self.serial = next_serial()
        self.outputs: tuple[Value, ...] = ()
        self.kernel: int | None = None

    @property
    def subgraphs(self) -> dict[str, Graph]:
        """The graphs that the node owns, by the names of their attributes."""
        return {name: value for name, value in self.attrs.items() if type(value) is Graph}

    @property
    def defined_symbol(self) -> SizeSymbol | None:
        """The symbol to which the node gives a value, if any."""
        return next(iter(symbols_of(self.attrs["symbol"])), None) if self.op.defines_size else None

    def mentioned_symbols(self) -> frozenset[SizeSymbol]:
        """Return the symbols whose values the node needs, or any node within it, less those that it defines."""
        if symbol := self.defined_symbol:
            return symbol.depends_on
        found = symbols_of((*self.types, *self.attrs.values(), *(value.type for value in self.inputs)))
        for graph in self.subgraphs.values():
            found |= frozenset().union(*map(Node.mentioned_symbols, graph.nodes)).difference(graph.defined_symbols())
        return found

    @property
    def bases(self) -> tuple[Value, ...]:
        """The first operands, of which the first results are changed versions."""
        return self.inputs[: self.attrs["carried"] if self.op.is_control else int(self.op.overwrites_base)]

    @property
    def widens(self) -> bool:
        """Whether the node only decodes narrow data, which its reader may do in registers."""
        return self.op is OPS["dequantize"] or (self.op is OPS["cast"] and self.inputs[0].type.dtype.is_narrow)

    @property
    def has_effect(self) -> bool:
        """Whether the node, or any within it, does more than give results."""
        return self.op.is_effect or any(node.has_effect for graph in self.subgraphs.values() for node in graph.nodes)

    @property
    def may_stop(self) -> bool:
        """Whether a call may end in this node, because a check fails or an endless loop is interrupted."""
        within = (node.may_stop for graph in self.subgraphs.values() for node in graph.nodes)
        return self.op.may_fail or self.op.may_hang or any(within)


def attribute_key(value: Any) -> Hashable:
    """Return what is equal for two attributes only if they mean the same."""
    # Equality would confuse 0.0 with -0.0, and never match NaN.
    if isinstance(value, float):
        return repr(value)
    return id(value) if isinstance(value, np.ndarray) else value


def described(op: str, location: Location | None) -> str:
    """Name an op and where it comes from, for a message."""
    if location is None:
        return op
    rule = f" in the gradient of {location.gradient_of}" if location.gradient_of else ""
    module = f" ({location.module})" if location.file and location.module else ""
    return f"{op}{rule} at {location}{module}"


@dataclass(eq=False)
class Graph:
    """A pure function. `writes` gives the final value of each input that the caller sees changed.

    A written value and an output need the element count of their destination, not its shape.
    """

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    writes: dict[Value, Value] = field(default_factory=dict)
    # What the sizes may depend on, in the order in which a call gives their values. A subgraph uses its owner's.
    # The graph's own nodes may define more.
    symbols: tuple[SizeSymbol, ...] = ()
    # What a call's values of the symbols must satisfy, beyond their bounds.
    requirements: tuple[Requirement, ...] = ()
    # Where the nodes added next come from.
    location: Location | None = None

    def add_input(self, type: TensorType, name: str | None = None) -> Value:
        """Append an input."""
        self.inputs.append(Value(type, name=name))
        return self.inputs[-1]

    def add(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Node:
        """Append a node, after checking its types."""
        types = op.result_types([value.type for value in inputs], attrs)
        node = Node(op, tuple(inputs), attrs, types, self.location)
        node.outputs = tuple(Value(type, node, index) for index, type in enumerate(types))
        self.nodes.append(node)
        return node

    def define(self, value: Value, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
        """Turn an input into the result of a new first node, whose operands are other inputs."""
        self.inputs.remove(value)
        value.node = Node(op, tuple(inputs), attrs, (value.type,), None)
        value.node.serial, value.node.outputs = _previous_serial(), (value,)
        self.nodes.insert(0, value.node)

    def hints(self) -> Bindings:
        """Return the value that each symbol is expected to have."""
        return {symbol: symbol.hint for symbol in self.all_symbols()}

    def defined_symbols(self) -> list[SizeSymbol]:
        """Return the symbols that the graph's own nodes define, in order. Those of its subgraphs are not among them."""
        return [symbol for node in self.nodes if node.op.defines_size and (symbol := node.defined_symbol)]

    def all_symbols(self) -> list[SizeSymbol]:
        """Return the symbols that a call gives, and then those that any node defines, in subgraphs too."""
        return [*self.symbols, *dict.fromkeys(symbol for node in self.walk() if (symbol := node.defined_symbol))]

    def segments(self) -> dict[Buffer, int]:
        """Return the segment of the arena in which each temporary lies.

        It is 0 if the call's own symbols say how large the temporary is, and k if that takes the first k definitions.
        """
        numbers = {symbol: number for number, symbol in enumerate(self.defined_symbols(), 1)}
        buffers = (value.buffer for node in self.nodes for value in node.outputs)
        return {
            buffer: max((numbers.get(symbol, 0) for symbol in symbols_of(buffer.nbytes)), default=0) if numbers else 0
            for buffer in buffers
            if buffer and buffer.role is Role.TEMPORARY
        }

    def all_requirements(self) -> list[Requirement]:
        """Return all that a call's sizes must satisfy, in the order of checking.

        Bounds in other symbols come last, since `requirements` may say the same with a better message.
        """
        first = [bound for symbol in self.symbols for bound in bounds_of(symbol)]
        return [*first, *self.requirements, *(bound for s in self.symbols for bound in dependent_bounds_of(s))]

    def walk(self) -> Iterator[Node]:
        """Yield every node, each followed by those of its subgraphs."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs.values():
                yield from graph.walk()

    @property
    def has_flow(self) -> bool:
        """Whether it has a branch, a loop or a size from data, at any depth."""
        return any(node.op.steers for node in self.walk())

    def results(self) -> list[Value]:
        """Return every value that the caller receives."""
        return [*self.outputs, *self.writes.values()]

    def kernels(self) -> list[list[Node]]:
        """Return the nodes of each kernel of a fused graph, in running order."""
        working = (node for node in self.nodes if not node.op.is_free)
        return [list(nodes) for _, nodes in itertools.groupby(working, lambda node: node.kernel)]

    def arena_bytes(self) -> int:
        """Return the room that the temporaries of a planned graph take at the hints."""
        ends: dict[int, int] = {}
        for buffer, segment in self.segments().items():
            if buffer.offset is not None:
                ends[segment] = max(ends.get(segment, 0), buffer.offset + hint(buffer.nbytes))
        return sum(ends.values())

    def without_dead_code(self) -> Graph:
        """Return a graph of the same nodes, less those that no result or effect depends on.

        A definition is dead too, if no other node mentions its symbol.
        """
        used, nodes = set(self.results()), []
        unmentioned = set(self.defined_symbols())
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.outputs) or (node.has_effect and node.defined_symbol not in unmentioned):
                if unmentioned:
                    unmentioned -= node.mentioned_symbols()
                used.update(node.inputs)
                nodes.append(node)
        return Graph(self.inputs, nodes[::-1], self.outputs, self.writes, self.symbols, self.requirements)


class Symbol(Expr):
    """A value in a graph under construction. `builder` adds the nodes, or finds something better."""

    __slots__ = ("builder", "type", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value
        self.type = value.type

    @property
    def is_graph_input(self) -> bool:
        """Whether the value is an input of the graph, or a reshaped one."""
        root, layout = self.value.source()
        return root.node is None and is_reshape(layout, root.type.numel)

    @property
    def is_constant(self) -> bool:
        """Whether the value is a constant, or a view of one."""
        return self.value.source()[0].traits.is_constant

    def emit(self, op: str, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> tuple[Symbol, ...]:
        """Apply an op through the builder."""
        return self.builder.emit(OPS[op], operands, attrs)


class Builder:
    """Builds a new graph with the inputs of an old one. Passes use it, and never change the graph they are given."""

    def __init__(self, old: Graph) -> None:
        self.old = old
        self.graph = Graph(symbols=old.symbols, requirements=old.requirements)
        self.symbols = {value: Symbol(self, self.graph.add_input(value.type, value.name)) for value in old.inputs}

    def emit(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> tuple[Symbol, ...]:
        """Append a node."""
        node = self.graph.add(op, [operand.value for operand in operands], attrs)
        return tuple(Symbol(self, value) for value in node.outputs)

    def replace_input(self, old: Value, new: Symbol) -> None:
        """Let `new` stand for an input, which the new graph then lacks."""
        self.graph.inputs.remove(self.symbols[old].value)
        self.symbols[old] = new

    def bind(self, old: Iterable[Value], new: Iterable[Symbol]) -> None:
        """Let `new` stand for `old` from here on."""
        for value, symbol in zip(old, new, strict=True):
            self.symbols[value] = symbol
            symbol.value.name = symbol.value.name or (value.name if symbol.value.node else None)

    def translate(self, rule: Callable[[Node, list[Symbol]], Sequence[Symbol] | None] | None = None) -> None:
        """Copy every node, or put in its place what `rule` returns."""
        for node in self.old.nodes:
            self.graph.location = node.location
            operands = [self.symbols[value] for value in node.inputs]
            results = rule(node, operands) if rule else None
            self.bind(node.outputs, self.emit(node.op, operands, node.attrs) if results is None else results)

    def keep_plan(self) -> None:
        """Give the new nodes and values the kernels and buffers of the old, which they match one for one."""
        for old, new in zip(self.old.nodes, self.graph.nodes, strict=True):
            new.kernel = old.kernel
        for value, symbol in self.symbols.items():
            symbol.value.buffer = value.buffer
            symbol.value.is_stored, symbol.value.is_gradient = value.is_stored, value.is_gradient

    def finish(self) -> Graph:
        """Carry the outputs and writes over, and return the new graph."""
        self.graph.outputs = [self.symbols[value].value for value in self.old.outputs]
        self.graph.writes = {self.symbols[a].value: self.symbols[b].value for a, b in self.old.writes.items()}
        return self.graph
