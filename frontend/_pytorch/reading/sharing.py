"""Which tensors may share memory, and of which it can be seen how they lie in it.

gradkiln's ops need not give their results PyTorch's strides. That shows only in memory that is written, addressed by
`as_strided`, or returned. So a tensor with new memory of such a kind is laid out as PyTorch's is, after which `view`,
`reshape`, `contiguous` and `to` share it just where PyTorch's do. In other memory a view and a copy are alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Arrangement, Graph, Node, Symbol, Value, values_in
from gradkiln._pytorch.reading.plain import Lacking
from gradkiln.ir.layout import Layout, is_contiguous

_STRIDED = frozenset({"view", "reshape", "contiguous"})


class Sharing:
    """The groups of a graph's tensors that may share memory. `hints` are the symbols' values when it was traced."""

    def __init__(self, hints: Mapping[Symbol, Any]) -> None:
        self._hints = hints
        self._parents: dict[Value, Value] = {}
        # For each tensor that is sure to be a view, the one that is not.
        self._bases: dict[Value, Value] = {}
        self._written: list[Value] = []
        self._addressed: list[Value] = []
        self._copied: list[Value] = []

    def _group(self, value: Value) -> Value:
        """Return the tensor that stands for a group, by union-find."""
        root = value
        while root in self._parents:
            root = self._parents[root]
        while value is not root:
            self._parents[value], value = root, self._parents[value]
        return root

    def base(self, value: Value) -> Value:
        """Return the tensor of which one is sure to be a view, or else itself."""
        return self._bases.get(value, value)

    def link(self, result: Value, source: Value, *, is_view: bool) -> None:
        """Note that a result may lie in another tensor's memory, or that it does."""
        if (ours := self._group(result)) is not (theirs := self._group(source)):
            self._parents[ours] = theirs
        if is_view:
            self._bases[result] = self.base(source)

    def note_copies(self, values: Iterable[Value]) -> None:
        """Note that in PyTorch some tensors share memory with complex or reinterpreted ones, which are copies."""
        self._copied += values

    def _check_is_no_copy(self, values: Iterable[Value]) -> None:
        if self._copied and not set(map(self._group, values)).isdisjoint(map(self._group, self._copied)):
            raise Lacking("its tensor shares memory with a complex or reinterpreted one")

    def note_writes(self, values: Sequence[Value]) -> None:
        """Note that some tensors are written."""
        self._check_is_no_copy(values)
        self._written += values

    def is_written(self, value: Value) -> bool:
        """Whether a tensor may share memory with one that is written."""
        return self._group(value) in map(self._group, self._written)

    def note_addressing(self, source: Value, view: Value) -> None:
        """Note that a view names places in memory, which must be among those that the tensor's base spans."""
        self._check_is_no_copy([source])
        (first, last), (start, end) = self._layout(self.base(source)).span(), self._layout(view).span()
        if start < end and not first <= start < end <= last:
            raise Lacking("it reads memory beyond the tensor that it is given")
        self._addressed.append(source)

    def _layout(self, value: Value) -> Layout:
        shape, strides = (tuple(value_of(x, self._hints) for x in xs) for xs in (value.shape, value.strides))
        return Layout(shape, strides, value_of(value.offset, self._hints))

    def _order(self, value: Value) -> tuple[int, ...] | None:
        """Return a value's axes from the longest stride to the shortest, or None if it has gaps or overlaps."""
        layout = self._layout(value)
        if is_contiguous(layout):
            return tuple(range(value.ndim))
        order = sorted(range(value.ndim), key=lambda axis: -layout.strides[axis])
        return tuple(order) if is_contiguous(layout.permuted(order)) else None

    def graph(
        self, inputs: Sequence[Any], nodes: Sequence[Node], outputs: Sequence[Any], names: Sequence[str]
    ) -> Graph:
        """Return the graph, which says how to lay out the tensors whose memory can be seen."""
        written, addressed, returned = (
            set(map(self._group, xs)) for xs in (self._written, self._addressed, values_in(outputs))
        )
        seen = written | addressed | returned
        # An input stays as the caller has it, unless the graph has its strides written in.
        new = [value for value in values_in(inputs) if self._group(value) in addressed]
        new += [x for node in nodes for x in values_in(node.results) if x not in self._bases and self._group(x) in seen]
        arrangements = {}
        for value in new:
            order, group = self._order(value), self._group(value)
            if order is None and group not in addressed:
                # Gaps cannot be seen, but elements that share memory could not be written.
                order = tuple(range(value.ndim))
            arrangements[value] = Arrangement(order, group in written)
        nodes = [self._relaxed(node, written | addressed, seen) if node.op in _STRIDED else node for node in nodes]
        return Graph(tuple(inputs), tuple(nodes), tuple(outputs), tuple(names), arrangements)

    def _relaxed(self, node: Node, strict: set[Value], seen: set[Value]) -> Node:
        """Return the node in a form that cannot fail and makes no fact, if nothing could tell."""
        group = self._group(node.args[0])
        if group in (strict if node.op == "view" else seen):
            return node
        op, args = ("gradkiln.same", node.args[:1]) if node.op == "contiguous" else ("_unsafe_view", node.args)
        return dataclasses.replace(node, op=op, args=args, kwargs={}, origin=node.origin or node.op)
