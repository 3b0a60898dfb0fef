"""Computes only those rows of a value that something reads.

A decoder that predicts from its last token, and a classifier that reads the first, slice the result of their last
layer. That slice moves up through products, reductions and elementwise ops, until it meets a value that is read whole:

    (relu(x @ a) @ b)[-1:]  ->  relu(x[-1:] @ a) @ b

Only values of fixed sizes are cut.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.layout import Layout, compose, dense, replaced
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.products import WORD_BYTES
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import Shape
from gradkiln.passes.simplify.rewriter import Rewriter

_PRODUCTS = OPS["contract"], OPS["decoding_contract"]


class _Cut(NamedTuple):
    """The indices along one axis of a result that are computed."""

    axis: int
    start: int
    length: int
    step: int

    def moved(self, layout: Layout, shape: Shape) -> Layout:
        """Return where the elements that a layout reads of a result of this shape lie once that is cut."""
        units = dense(replaced(shape, self.axis, self.length)).strides
        along = _indices(layout, shape, self.axis)
        across = compose(layout, Layout(shape, replaced(units, self.axis, 0)))
        assert along and across
        unit = units[self.axis]
        strides = tuple(x + y // self.step * unit for x, y in zip(across.strides, along.strides, strict=True))
        return Layout(layout.shape, strides, across.offset + (along.offset - self.start) // self.step * unit)


def _indices(layout: Layout, shape: Shape, axis: int) -> Layout | None:
    """Return the index along one axis of each element that a layout reads, if strides can express that."""
    if is_symbolic(layout) or layout.is_empty:
        return None
    return compose(layout, Layout(shape, replaced((0,) * len(shape), axis, 1)))


def _axes(node: Node) -> list[int]:
    """Return the axes of a result along which each index needs only that index of the operands."""
    is_product = node.op in _PRODUCTS
    if not (is_product or node.op.is_elementwise or node.op.is_reduction) or not node.types[0].shape:
        return []
    *sizes, last = shape = node.types[0].shape
    # A product that reads the result in words still finds whole ones.
    if is_symbolic(shape) or last * node.types[0].dtype.itemsize % WORD_BYTES:
        return []
    # A product's weight stays whole, since it may be laid out once for several.
    return [a for a, size in enumerate(sizes) if size > 1 and (not is_product or node.inputs[1].type.shape[a] == 1)]


def _covering(layouts: Sequence[Layout], shape: Shape, axis: int) -> _Cut | None:
    """Return the cut along an axis that keeps all that some layouts read, if that is at most half."""
    cut = None
    for layout in layouts:
        if not (along := _indices(layout, shape, axis)):
            return None
        start, end = along.span()
        steps = [stride for size, stride in zip(along.shape, along.strides, strict=True) if size > 1]
        if cut:
            steps += [start - cut.start, cut.step * (cut.length > 1)]
            start, end = min(start, cut.start), max(end, cut.start + (cut.length - 1) * cut.step + 1)
        step = math.gcd(*steps) or 1
        cut = _Cut(axis, start, (end - 1 - start) // step + 1, step)
        if 2 * cut.length > shape[axis]:
            return None
    return cut


def _read(operand: Value, cut: _Cut | None) -> tuple[Value, Layout]:
    """Return the source of an operand, and what a node with this cut reads of it."""
    root, layout = operand.source()
    return root, layout.sliced(*cut) if cut and layout.shape[cut.axis] != 1 else layout


def _cuts(graph: Graph) -> dict[Node | None, _Cut]:
    """Find the narrowest cut of each node, readers first."""
    whole = {value.source()[0] for value in graph.results()}
    reads: dict[Value, list[Layout]] = defaultdict(list)
    cuts: dict[Node | None, _Cut] = {}
    for node in reversed(graph.nodes):
        if node.op.is_free:
            continue
        if (axes := _axes(node)) and node.outputs[0] not in whole:
            shape = node.types[0].shape
            if found := [cut for axis in axes if (cut := _covering(reads[node.outputs[0]], shape, axis))]:
                cuts[node] = min(found, key=lambda cut: cut.length / shape[cut.axis])
        for operand in node.inputs:
            root, layout = _read(operand, cuts.get(node))
            reads[root].append(layout)
            if node not in cuts and root is operand:
                whole.add(root)
    return cuts


def without_unread_rows(graph: Graph) -> Graph:
    """Return a graph in which each value that is read only in part is computed only there."""
    cuts = _cuts(graph)
    if not cuts:
        return graph
    rewriter = Rewriter(graph)
    parts: dict[Value, Symbol] = {}

    def operand_for(node: Node, operand: Value) -> Symbol:
        root, layout = _read(operand, cuts.get(node))
        if root in parts:
            return parts[root].view(cuts[root.node].moved(layout, root.type.shape))
        return rewriter.symbols[root].view(layout)

    def rule(node: Node, operands: list[Symbol]) -> Sequence[Symbol] | None:
        if node.op.is_free or not (node in cuts or any(value.source()[0] in parts for value in node.inputs)):
            return None
        results = rewriter.emit(node.op, [operand_for(node, value) for value in node.inputs], node.attrs)
        if node not in cuts:
            return results
        (parts[node.outputs[0]],) = results
        # Only views take this, and they are then dead.
        return [results[0].create("empty", node.types[0])]

    rewriter.translate(rule)
    return rewriter.finish()
