"""The working nodes of a graph, linked both ways, with views folded into the links."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gradkiln.ir.graph import Graph, Location, Node, Value
from gradkiln.ir.layout import Layout, dense, is_reshape
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import SizeSymbol, symbols_of
from gradkiln.ir.types import TensorType


class Edge(NamedTuple):
    """What an item reads: positions of another item's `result`, or of an input or another value that takes no work."""

    source: Item | Value
    layout: Layout
    result: int = 0

    @property
    def whole(self) -> Whole:
        """What is read, without the positions."""
        return self.source, self.result

    @property
    def type(self) -> TensorType:
        """The type of the whole source."""
        return self.source.node.types[self.result] if isinstance(self.source, Item) else self.source.type

    @property
    def needs_memory(self) -> bool:
        """Whether reading the source means loading it."""
        return isinstance(self.source, Item) or not self.source.traits.is_generated


@dataclass(eq=False)
class Item:
    """One computation of a node; a recomputed node has several. `position` orders producers before consumers."""

    node: Node
    position: int
    operands: list[Edge]
    uses: list[tuple[Item, int]] = field(default_factory=list)
    is_result: bool = False

    def __post_init__(self) -> None:
        for index, operand in enumerate(self.operands):
            if isinstance(operand.source, Item):
                operand.source.uses.append((self, index))

    def mentioned_symbols(self) -> frozenset[SizeSymbol]:
        """Return the symbols whose values a kernel needs in order to compute the item."""
        found = self.node.mentioned_symbols()
        for operand in self.operands:
            found |= symbols_of((operand.type, operand.layout))
            if isinstance(operand.source, Value) and operand.source.node:
                found |= operand.source.node.mentioned_symbols()
        return found


Whole: TypeAlias = tuple[Item | Value, int]


def to_items(graph: Graph) -> tuple[list[Item], list[Edge]]:
    """Return the items in order, and the graph's results."""
    items: list[Item] = []
    made: dict[Value, Item] = {}

    def add(node: Node, operands: list[Edge]) -> Item:
        items.append(Item(node, len(items), operands))
        return items[-1]

    def link(value: Value) -> Edge:
        root, layout = value.source()
        if root.traits.is_view:
            raise IRError("fuse needs a simplified graph, but this one has a view of a view")
        return Edge(made[root], layout, root.index) if root in made else Edge(root, layout)

    def stored(value: Value, location: Location | None, why: str, *, whole: bool) -> Edge:
        """Link to a value that must lie in memory, perhaps as a `whole` buffer. Copy it if it does not."""
        operand = link(value)
        if operand.needs_memory and (not whole or is_reshape(operand.layout, operand.type.numel)):
            return operand
        return copied(value, location, why)

    def copied(value: Value, location: Location | None, why: str) -> Edge:
        copy = Node(OPS["copy"], (value,), {"why": why}, (value.type,), location)
        copy.outputs = (Value(value.type, copy, name=value.name),)
        return Edge(add(copy, [link(value)]), dense(value.type.shape))

    for node in graph.nodes:
        if node.op.decompose:
            raise IRError(f"fuse needs a simplified graph, but this one has a {node.op.name}")
        if not node.op.is_free:
            why, count = f"{node.op.name} needs this in memory", node.op.addressed
            whole = node.op.addresses_whole_buffers
            operands = [stored(v, node.location, why, whole=whole) for v in node.inputs[:count]]
            for index, value in enumerate(node.inputs if node.op.is_control else ()):
                if value.traits.is_undefined:
                    operands[index] = copied(value, node.location, why)
            item = add(node, operands + [link(value) for value in node.inputs[count:]])
            made.update(dict.fromkeys(node.outputs, item))
    results = [stored(value, value.location, "a result needs this in memory", whole=True) for value in graph.results()]
    for result in results:
        if isinstance(result.source, Item):
            result.source.is_result = True
    return items, results
