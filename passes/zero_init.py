"""Resolves `absent` gradients, and makes zeros only where something reads them.

Backward leaves a partial gradient as a write into an absent value. Partial gradients that are added together are
gathered into one chain of writes: on top of a whole gradient if there is one, on uninitialised memory if they
cover it, and otherwise on a `zero_init`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.ir.layout import Layout, are_disjoint
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType

_ABSENT, _ADD = OPS["absent"], OPS["add"]


class _Write(NamedTuple):
    """An update, or an accumulating scatter, with its operands apart from the base."""

    node: Node
    operands: Sequence[Symbol]


def _adds_to_zeros(node: Node) -> bool:
    """Whether a node, given a base of zeros, gives what adding its value to that would."""
    return bool(node.attrs.get("accumulate")) if node.op.writes_at_indices else node.op.overwrites_base


def _add_onto(total: Symbol, write: _Write) -> Symbol:
    if write.node.op.writes_at_indices:
        return total.apply(write.node.op.name, *write.operands, **write.node.attrs)
    region = write.node.attrs["layout"]
    return total.apply("update", total.view(region) + write.operands[0], layout=region)


def _assemble(builder: Builder, type: TensorType, writes: Sequence[_Write]) -> Symbol:
    regions: list[tuple[Layout, Symbol]] = []
    overlapping = []
    for write in writes:
        region = write.node.attrs["layout"]
        if not write.node.op.writes_at_indices and all(are_disjoint(region, other) for other, _ in regions):
            regions.append((region, write.operands[0]))
        else:
            overlapping.append(write)
    covered = sum(region.numel for region, _ in regions) == type.numel
    (total,) = builder.emit(OPS["empty" if covered else "zero_init"], (), {"type": type})
    for region, value in regions:
        total = total.apply("update", value, layout=region)
    for write in overlapping:
        total = _add_onto(total, write)
    return total


def zero_init(graph: Graph) -> Graph:
    """Return `graph` without `absent` nodes."""
    builder = Builder(graph)
    partial: dict[Value, list[_Write]] = {}

    def whole(value: Value) -> Symbol:
        if value not in builder.symbols:
            builder.bind([value], [_assemble(builder, value.type, partial[value])])
        return builder.symbols[value]

    for node in graph.nodes:
        builder.graph.location = node.location
        known = [partial[value] for value in node.inputs if value in partial]
        if node.op is _ABSENT:
            partial[node.outputs[0]] = []
        elif _adds_to_zeros(node) and partial.get(node.inputs[0]) == []:
            partial[node.outputs[0]] = [_Write(node, [whole(value) for value in node.inputs[1:]])]
        elif node.op is _ADD and len(known) == 2:
            partial[node.outputs[0]] = known[0] + known[1]
        elif node.op is _ADD and known:
            total = next(whole(value) for value in node.inputs if value not in partial)
            for write in known[0]:
                total = _add_onto(total, write)
            builder.bind(node.outputs, [total])
        else:
            builder.bind(node.outputs, builder.emit(node.op, [whole(value) for value in node.inputs], node.attrs))
    for value in graph.results():
        whole(value)
    return builder.finish()
