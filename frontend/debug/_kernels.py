"""What a kernel of a planned graph does, and how much work that is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.ir.access import flops, iteration_shape
from gradkiln.ir.graph import Graph, Location, Node, Value
from gradkiln.ir.sizes import Bindings, value_at
from gradkiln.ir.specialisation import add_specialised


def stored(nodes: Sequence[Node]) -> list[Value]:
    """Return the values that a kernel puts in memory."""
    return [value for node in nodes for value in node.outputs if value.buffer]


def _traffic(nodes: Sequence[Node]) -> int:
    """Return the bytes that a kernel must move, if it reads or writes each element only once."""
    reads: dict[Value, int] = {}
    written = 0
    for node in nodes:
        moved = node.inputs[-1].type.numel
        for place, (root, layout) in enumerate(map(Value.source, node.inputs)):
            is_outer = root.buffer and not (root.node and root.node.kernel == node.kernel)
            if is_outer and not (place == 0 and node.op.overwrites_base):
                count = moved if node.op.reads_at_indices and place == 0 else layout.without_repeats().numel
                reads[root] = max(reads.get(root, 0), min(count, root.type.numel) * root.type.dtype.itemsize)
        for value in stored([node]):
            written += (moved if node.op.overwrites_base else value.type.numel) * value.type.dtype.itemsize
    return sum(reads.values()) + written


def _specialised(nodes: Sequence[Node], bindings: Bindings) -> list[Node]:
    """Return a kernel with numbers for its sizes. Those of the rest of its graph need not be known yet."""
    graph, twins = Graph(), dict[Value, Value]()

    def twin(value: Value) -> Value:
        if value not in twins and value.node and value.node.op.is_free:
            add(value.node)
        elif value not in twins:
            twins[value] = Value(value_at(value.type, bindings))
        twins[value].buffer = value.buffer
        return twins[value]

    def add(node: Node) -> Node:
        new = add_specialised(graph, node, list(map(twin, node.inputs)), bindings)
        new.kernel = node.kernel
        for old, value in zip(node.outputs, new.outputs, strict=True):
            twins[old], value.buffer = value, old.buffer
        return new

    return list(map(add, nodes))


class Summary(NamedTuple):
    """What one run of a kernel does. Its `locations` are sorted by work, the most first."""

    ops: str
    flops: int
    nbytes: int
    locations: tuple[Location, ...]

    @staticmethod
    def of(nodes: Sequence[Node], bindings: Bindings) -> Summary:
        """Describe the nodes of one kernel at some sizes."""
        nodes = _specialised(nodes, bindings) if bindings else nodes
        ranked = sorted(nodes, key=flops, reverse=True)
        names = list(dict.fromkeys(node.op.name for node in (ranked[0], *nodes)))
        if len(names) > 4:
            names = [*names[:4], "..."]
        ops = f"{' '.join(names)} {list(iteration_shape(ranked[0]))}"
        locations = tuple(dict.fromkeys(node.location for node in ranked if node.location))
        return Summary(ops, sum(map(flops, nodes)), _traffic(nodes), locations)
