"""Split-K: cuts the reduction axis of a long sum with few results into pieces, so that threads can share it.

partial[piece, result] = sum(terms[result, piece, k] for k in range(length // pieces))
total[result] = sum(partial[piece, result] for piece in range(pieces))

The pieces are of one length, so a symbolic axis is cut only by a provable factor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Graph, Node, Symbol
from gradkiln.ir.layout import broadcast_shapes, compose, dense
from gradkiln.ir.ops.reductions import reduced_type
from gradkiln.ir.sizes import exact_quotient, hint, is_symbolic, possible
from gradkiln.passes.simplify.movement import source_of

# A reduction over this many elements is cut if it has too few rows to share.
_LONG_REDUCTION = 1 << 15
_ENOUGH_ROWS = 8
_ROW_BLOCK = 64
# Wide columns of this many elements are summed a few rows at a time, so that memory is read in long runs.
_BEYOND_THE_CACHE, _STREAMS = 1 << 19, 16
# With fewer rows, the kernels for a remainder cost more than that saves.
_WORTH_PEELING = 128
# A contraction is cut if it has this many terms, and at most twice as many results in a few panels.
_LONG_CONTRACTION = 1 << 12
_MOST_PARTIAL_PRODUCTS = 16


def _has_wide_columns(domain: Domain) -> bool:
    """Whether a reduction runs down the columns of one wide matrix that no cache holds."""
    is_by_column = domain.reduced == (True, False)
    return is_by_column and hint(domain.numel) >= _BEYOND_THE_CACHE and hint(domain.sizes[1]) > _ROW_BLOCK


def _piece_counts(domain: Domain) -> Sequence[int]:
    """Return into how many pieces the first axis might be cut, the best first."""
    domain = domain._replace(sizes=tuple(map(hint, domain.sizes)))
    if domain.numel < _LONG_REDUCTION or not domain.reduced[0]:
        return ()
    outer, by_column = domain.sizes[0], not domain.reduced[-1]
    if _has_wide_columns(domain):
        return range(max(outer // _STREAMS, 2), outer // _ENOUGH_ROWS + 1)
    if domain.rows // (_ROW_BLOCK if by_column else 1) >= _ENOUGH_ROWS:
        return ()
    return range(min(_ROW_BLOCK, outer // _ENOUGH_ROWS), 1, -1)


def reduce(x: Symbol, op: str, axes: Sequence[int]) -> Symbol:
    """Apply a reduction, with split-K where that pays."""
    domain, (root, layout) = Domain.of(x.shape, axes), source_of(x)
    for pieces in _piece_counts(domain):
        length = exact_quotient(domain.sizes[0], pieces)
        if length is not None and (split := compose(dense((pieces, length, *domain.sizes[1:])), layout)):
            reduction_axes = [axis + 1 for axis, reduced in enumerate(domain.reduced) if reduced]
            total = root.view(split).reduce(op, reduction_axes).reduce(op, [0])
            return total.reshape(reduced_type(x.type, tuple(axes)).shape)
    return x.reduce(op, axes)


def ragged_rows(graph: Graph) -> dict[Node, int]:
    """Return the reductions down wide columns that `reduce` could not cut evenly, and how many rows are left over."""
    remainders = {}
    for node in graph.nodes:
        if not node.op.is_reduction:
            continue
        shape, axes = node.inputs[0].type.shape, node.attrs["axes"]
        domain = Domain.of(shape, axes)
        if not _has_wide_columns(domain) or is_symbolic(domain.sizes[0]):
            continue
        rows = domain.sizes[0]
        is_one_axis = any(shape[axis] == rows for axis in axes)
        if is_one_axis and rows >= _WORTH_PEELING and rows % _STREAMS:
            remainders[node] = rows % _STREAMS
    return remainders


def contract(a: Symbol, b: Symbol, depth: int) -> Symbol:
    """Apply a contraction, with split-K where that pays."""
    shape, terms = broadcast_shapes(a.shape[:-depth], b.shape[:-depth]), a.shape[-depth:]
    outer, *rest = [size for size in terms if possible(size != 1)] or [1]
    pieces = max(count for count in range(1, _MOST_PARTIAL_PRODUCTS + 1) if exact_quotient(outer, count) is not None)
    is_small = hint(math.prod(shape)) <= 2 * _LONG_CONTRACTION and hint(shape[-1]) <= 4 * _ROW_BLOCK
    if hint(math.prod(terms)) < _LONG_CONTRACTION or not is_small or pieces == 1:
        return a.contract(b, depth)
    rank = len(shape)
    order = (rank, *range(rank), *range(rank + 1, rank + 2 + len(rest)))
    a, b = (x.reshape((*x.shape[:rank], pieces, outer // pieces, *rest)).permute(order) for x in (a, b))
    return a.contract(b, 1 + len(rest)).sum([0]).reshape(shape)
