"""Chooses which axis runs fastest in each stretch of elementwise ops, reductions and updates.

Values that pass from op to op without a view form a class with common axes. Classes that views join vote on each
other's fastest axis, by the elements that cross. So the channels-last result of one convolution stays channels-last
through normalisation and pooling to the next, and the backward pass follows suit.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.layout import Layout, compose, dense, inverse_order, memory_order
from gradkiln.ir.sizes import possible
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import Shape
from gradkiln.passes.simplify import split_k
from gradkiln.passes.simplify.movement import source_of

# An operand whose elements are each read this often has no vote. If it lies badly, it is cheaper to copy.
_REPEATED = 16
# Smaller classes are not worth a kernel that rearranges them.
_LARGE = 1 << 12


def _long_axes(shape: Shape) -> list[int]:
    """Return the axes that may have more than one index."""
    return [axis for axis, size in enumerate(shape) if possible(size > 1)]


@dataclass(eq=False)
class _Class:
    """`links` hold a neighbour, the axis here for each of its axes that has one, and the weight of its vote."""

    shape: Shape
    is_fixed: bool = False
    fastest: int | None = None
    links: list[tuple[_Class, dict[int, int], int]] = field(default_factory=list)
    parent: _Class | None = None

    def root(self) -> _Class:
        found = self
        while found.parent:
            found.parent = found.parent.parent or found.parent
            found = found.parent
        return found

    @property
    def natural(self) -> int:
        return max(_long_axes(self.shape), default=0)

    def vote(self) -> None:
        votes = Counter[int]()
        for other, axes, weight in self.links:
            other = other.root()
            if (theirs := other.natural if other.is_fixed else other.fastest) in axes and other is not self:
                votes[axes[theirs]] += weight
        if votes and not self.is_fixed and typical(math.prod(self.shape)) >= _LARGE:
            self.fastest = max(votes, key=lambda axis: (votes[axis], axis))

    def order(self) -> list[int]:
        axes = range(len(self.shape))
        return list(axes) if self.fastest in (None, self.natural) else sorted(axes, key=lambda a: a == self.fastest)


def _moved_region(node: Node, order: Sequence[int]) -> Layout | None:
    shape = node.types[0].shape
    return compose(node.attrs["layout"], dense(tuple(shape[axis] for axis in order)).permuted(inverse_order(order)))


class Layouts:
    """The choices for one graph."""

    def __init__(self, graph: Graph) -> None:
        self._stored: dict[Value, _Class] = {}
        self._iterated: dict[Node, _Class] = {}
        self._pending: list[tuple[_Class, Value, Layout]] = []
        for node in graph.nodes:
            if node.op.is_permutable:
                self._add(node)
        passed = (value for node in graph.nodes if node.op.is_control for value in node.inputs)
        for value in (*graph.outputs, *passed):
            self._pending.append((_Class(value.type.shape, is_fixed=True), *value.source()))
        for value in graph.writes.values():
            # In another order, the write could not be made in place.
            root, layout = value.source()
            self._class_of(root).is_fixed |= memory_order(layout) == list(range(len(layout.shape)))
        for reader, root, layout in self._pending:
            self._link(reader.root(), root, layout)
        classes = list(dict.fromkeys(c.root() for c in (*self._iterated.values(), *self._stored.values())))
        for each in (*classes, *reversed(classes), *classes):
            each.vote()
        for node in self._iterated:
            if node.op.overwrites_base and (base := self._class_of(node.outputs[0])).fastest is not None:
                base.fastest = base.fastest if _moved_region(node, base.order()) else None

    def _class_of(self, value: Value) -> _Class:
        if value not in self._stored:
            self._stored[value] = _Class(value.type.shape, is_fixed=True)
        return self._stored[value].root()

    def _read(self, reader: _Class, values: Iterable[Value]) -> None:
        for value in values:
            root, layout = value.source()
            if not root.traits.has_layout:
                continue
            # The result of a reduction has the class of its operand, whose shape differs.
            if value is root and root.traits.is_permutable and not root.traits.is_reduction:
                own, other = reader.root(), self._class_of(root)
                if own is not other:
                    own.parent = other
                    other.is_fixed |= own.is_fixed
            else:
                self._pending.append((reader, root, layout))

    def _add(self, node: Node) -> None:
        (result,) = node.outputs
        self._iterated[node] = self._stored[result] = _Class(node.inputs[-1].type.shape)
        self._read(self._iterated[node], node.inputs[node.op.addressed :])
        if node.op.overwrites_base:
            base, region = node.inputs[0], node.attrs["layout"]
            # An update that reorders is there for its layout, and one of the caller's memory must stay in place.
            # A fill, such as a border's, has no order to keep.
            is_placed = memory_order(region) != list(range(len(region.shape))) and not node.inputs[1].traits.is_fill
            is_foreign = base.traits.has_layout and not base.traits.is_permutable
            self._stored[result] = _Class(result.type.shape, is_placed or is_foreign)
            self._read(self._stored[result], [base])
            self._pending.append((self._iterated[node], result, region))

    def _link(self, reader: _Class, root: Value, layout: Layout) -> None:
        weight, stored = typical(layout.without_repeats().numel), self._class_of(root)
        if weight * _REPEATED <= typical(layout.numel) or not root.traits.has_layout:
            return
        strides = dense(root.type.shape).strides
        units = {strides[axis]: axis for axis in _long_axes(root.type.shape)}
        moving = sorted(_long_axes(layout.shape), key=lambda axis: typical(layout.shape[axis]))
        pairs = [(axis, units[abs(layout.strides[axis])]) for axis in moving if abs(layout.strides[axis]) in units]
        reader.links.append((stored, {theirs: ours for ours, theirs in pairs}, weight))
        stored.links.append((reader, dict(pairs), weight))

    def emit(self, node: Node, operands: Sequence[Symbol]) -> list[Symbol] | None:
        """Emit `node` with its axes in the chosen order, if it has one."""
        if node not in self._iterated:
            return None
        order = self._iterated[node].root().order()
        if node.op.overwrites_base:
            stored = self._class_of(node.outputs[0]).order()
            region = _moved_region(node, stored)
            assert region is not None
            result = (
                operands[0].permute(stored).apply("update", operands[1].permute(order), layout=region.permuted(order))
            )
            return [result.permute(inverse_order(stored))]
        is_moved = order != sorted(order)
        first, *rest = (_compact(x.permute(order) if is_moved else x) for x in operands)
        if node.op.is_reduction:
            result = split_k.reduce(first, node.op.name, sorted(map(order.index, node.attrs["axes"])))
        else:
            result = first.apply(node.op.name, *rest, **node.attrs)
        return [result.permute(inverse_order(order)) if is_moved else result]


def _compact(x: Symbol) -> Symbol:
    """Copy a small operand that is read many times with a stride, such as the filters of a depthwise convolution."""
    if not x.value.traits.is_view or typical(x.type.numel) < _LARGE:
        return x
    root, layout = source_of(x)
    distinct = layout.without_repeats()
    stride = layout.strides[_long_axes(layout.shape)[-1]]
    is_read_often = typical(distinct.numel) * _REPEATED <= typical(layout.numel)
    if stride in (0, 1) or not is_read_often or not root.value.traits.has_layout:
        return x
    return root.view(distinct).apply("copy", why="it is read many times along another axis").broadcast(x.shape)
