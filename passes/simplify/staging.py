"""Cuts long sums that have few results into two stages, so that threads can share the first."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Symbol
from gradkiln.ir.layout import broadcast_shapes, compose, dense
from gradkiln.ir.ops.reductions import reduced_type
from gradkiln.passes.simplify.movement import source_of

# A reduction over this many elements is cut if it has too few rows to share.
_LONG_REDUCTION = 1 << 15
_ENOUGH_ROWS = 8
_ROW_BLOCK = 64
# A contraction is cut if it has this many terms, and at most twice as many results.
_LONG_CONTRACTION = 1 << 12
_MOST_PARTIAL_PRODUCTS = 16


def reduce(x: Symbol, op: str, axes: Sequence[int]) -> Symbol:
    """Apply a reduction."""
    domain = Domain.of(x.shape, axes)
    if domain.numel >= _LONG_REDUCTION and domain.serial[0]:
        rows, (outer, *rest) = domain.rows if domain.serial[-1] else domain.rows // _ROW_BLOCK, domain.sizes
        counts = range(min(_ROW_BLOCK, outer // _ENOUGH_ROWS), 1, -1) if rows < _ENOUGH_ROWS else ()
        root, layout = source_of(x)
        for pieces in (count for count in counts if outer % count == 0):
            if staged := compose(dense((pieces, outer // pieces, *rest)), layout):
                serial = [axis + 1 for axis, is_serial in enumerate(domain.serial) if is_serial]
                total = root.view(staged).reduce(op, serial).reduce(op, [0])
                return total.reshape(reduced_type(x.type, tuple(axes)).shape)
    return x.reduce(op, axes)


def contract(a: Symbol, b: Symbol, depth: int) -> Symbol:
    """Apply a contraction."""
    shape, terms = broadcast_shapes(a.shape[:-depth], b.shape[:-depth]), a.shape[-depth:]
    outer, *rest = [size for size in terms if size > 1] or [1]
    pieces = max(count for count in range(1, _MOST_PARTIAL_PRODUCTS + 1) if outer % count == 0)
    if math.prod(terms) < _LONG_CONTRACTION or math.prod(shape) > 2 * _LONG_CONTRACTION or pieces == 1:
        return a.contract(b, depth)
    rank = len(shape)
    order = (rank, *range(rank), *range(rank + 1, rank + 2 + len(rest)))
    a, b = (x.reshape((*x.shape[:rank], pieces, outer // pieces, *rest)).permute(order) for x in (a, b))
    return a.contract(b, 1 + len(rest)).sum([0]).reshape(shape)
