"""Rewrites of contractions: which are really reductions, which way round they run, and how their weights lie."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.layout import coalesce, inverse_order
from gradkiln.ir.op import Kind
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType
from gradkiln.passes.simplify import staging
from gradkiln.passes.simplify.movement import source_of

# With fewer columns, most lanes of a register tile would idle.
_FEWEST_COLUMNS = 4
# Every target's tiles read panels of these widths where they lie.
_PANEL_WIDTHS = (64, 48, 32)
# Laying out a copy costs about as much as packing twice.
_WORTH_SHARING = 3
# Panels of constants are a second copy of them, so a program keeps only so many bytes. The rest is packed on each call.
_CONSTANT_PANEL_BYTES = 64 << 20
# Packing transposes whole vectors only where this many terms are contiguous.
_CONTIGUOUS_TERMS = 16


def simpler_contraction(a: Symbol, b: Symbol, type: TensorType, depth: int) -> Symbol | None:
    """Return a simpler form, unless there are rows, terms, and columns that belong to `b` and come last."""
    sizes = [(x, y) for x, y in zip(a.shape[:-depth], b.shape[:-depth], strict=True) if x * y > 1]
    rows, columns = math.prod(x for x, y in sizes if y == 1), math.prod(y for x, y in sizes if x == 1)
    if sizes and sizes[-1][1] == 1 and columns > 1:
        return b.contract(a, depth)
    if min(rows, math.prod(a.shape[-depth:])) > 1 and columns >= _FEWEST_COLUMNS and sizes[-1][0] == 1:
        return None
    # Little or nothing is reused, and a reduction reads each operand once.
    return (a * b).sum(range(-depth, 0)).reshape(type.shape)


def transposed_product(node: Node, symbols: Mapping[Value, Symbol], uses: Mapping[Value, int]) -> list[Symbol] | None:
    """Compute a product that is only used transposed, such as a weight's gradient, the other way round."""
    product = node.inputs[0].node if node.op.kind is Kind.VIEW else None
    if not product or product.op is not OPS["matmul"] or uses[node.inputs[0]] > 1:
        return None
    layout = node.attrs["layout"]
    if coalesce(layout).strides[-1:] != node.inputs[0].type.shape[-1:]:
        return None
    a, b = (symbols[value] for value in product.inputs)
    return [(b.transposed() @ a.transposed()).transposed().view(layout)]


class Panels:
    """Lays a right operand out in panels of columns where that beats packing it within each product."""

    def __init__(self, graph: Graph) -> None:
        self._readers = Counter(node.inputs[1] for node in graph.nodes if node.op.kind is Kind.CONTRACTION)
        self._constants: set[Value] = set()
        self._room = _CONSTANT_PANEL_BYTES

    def _is_reused(self, b: Symbol, readers: int) -> bool:
        if source_of(b)[0].value.kind is Kind.CONSTANT and b.value not in self._constants and b.type.nbytes <= self._room:
            self._constants.add(b.value)
            self._room -= b.type.nbytes
        return b.value in self._constants or readers >= _WORTH_SHARING

    def contract(self, node: Node, a: Symbol, b: Symbol) -> Symbol:
        """Emit the contraction `node`."""
        (root, layout), shape, depth = source_of(b), node.types[0].shape, node.attrs["depth"]
        rank = first = len(shape)
        while first and a.shape[first - 1] == 1:
            first -= 1
        columns = math.prod(shape[first:])
        across, along = (coalesce(layout.permuted(axes)) for axes in (range(first, rank), range(rank, rank + depth)))
        transposable = along.strides[-1:] == (1,) and (len(along.shape) == 1 or along.shape[-1] >= _CONTIGUOUS_TERMS)
        is_awkward = len(across.shape) > 1 or not (across.strides == (1,) or transposable)
        widths = (width for width in _PANEL_WIDTHS if columns % width == 0)
        width = next(widths, columns) if len(across.shape) == 1 else columns
        gains = width <= _PANEL_WIDTHS[0] and (width < columns or across.strides != (1,))
        is_window = b.type.numel > root.type.numel
        if is_window or not ((gains and self._is_reused(b, self._readers[node.inputs[1]])) or is_awkward):
            return staging.contract(a, b, depth)
        if width < columns:
            a = a.reshape((*a.shape[:first], 1, 1, *a.shape[rank:]))
            b = b.reshape((*b.shape[:first], columns // width, width, *b.shape[rank:]))
            first, rank = first + 1, first + 2
        order = (*range(first), *range(rank, rank + depth), *range(first, rank))
        panels = b.permute(order).apply("copy", why="a product reads this in panels").permute(inverse_order(order))
        return staging.contract(a, panels, depth).reshape(shape)
