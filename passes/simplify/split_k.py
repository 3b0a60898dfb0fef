"""Split-K: cuts the reduction axis of a long sum with few results into pieces, so that threads can share it.

partial[piece, result] = sum(terms[result, piece, k] for k in range(length // pieces))
total[result] = sum(partial[piece, result] for piece in range(pieces))

The pieces are of one length. So a symbolic axis is cut by a provable factor, which may be symbolic itself, as the
batch is of `batch * length`. If it has none, a remainder is peeled off first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Graph, Node, Symbol
from gradkiln.ir.layout import broadcast_shapes, compose, dense
from gradkiln.ir.ops.reductions import reduced_type
from gradkiln.ir.sizes import Dim, exact_quotient, is_symbolic, possible, size_of
from gradkiln.ir.sizes.estimates import typical
from gradkiln.passes.simplify.movement import source_of

# A reduction over this many elements is cut if it has too few rows to share.
_LONG_REDUCTION = 1 << 15
_ENOUGH_ROWS = 8
_ROW_BLOCK = 64
# Wide columns of this many elements are summed a few rows at a time, so that memory is read in long runs.
_BEYOND_THE_CACHE, _STREAMS = 1 << 19, 16
# With fewer rows, the kernels for a remainder cost more than that saves.
_WORTH_PEELING = 128
# The same for a symbolic axis that is cut only to be shared.
_WORTH_SHARING = 1 << 10
# A contraction is cut if it has this many terms, and at most twice as many results in a few panels.
_LONG_CONTRACTION = 1 << 12
_MOST_PARTIAL_PRODUCTS = 16


def _has_wide_columns(domain: Domain) -> bool:
    """Whether a reduction runs down the columns of one wide matrix that no cache holds."""
    is_by_column = domain.reduced == (True, False)
    return is_by_column and typical(domain.numel) >= _BEYOND_THE_CACHE and typical(domain.sizes[1]) > _ROW_BLOCK


def _piece_counts(domain: Domain) -> Sequence[int]:
    """Return into how many pieces the first axis might be cut, the best first."""
    domain = domain._replace(sizes=tuple(map(typical, domain.sizes)))
    if domain.numel < _LONG_REDUCTION or not domain.reduced[0]:
        return ()
    outer, by_column = domain.sizes[0], not domain.reduced[-1]
    if _has_wide_columns(domain):
        return range(max(outer // _STREAMS, 2), outer // _ENOUGH_ROWS + 1)
    if domain.rows // (_ROW_BLOCK if by_column else 1) >= _ENOUGH_ROWS:
        return ()
    return range(min(_ROW_BLOCK, outer // _ENOUGH_ROWS), 1, -1)


def _by_sample(x: Symbol, size: Dim) -> Iterator[Dim]:
    """Yield a few pieces for each index of the symbolic axis with which the first `size` terms of `x` begin.

    Unlike a fixed number of pieces, these fit the loops of whatever computes the terms, which can then fuse.
    """
    first, *later = (length for length in x.shape if possible(length != 1))
    # If the axes are merged already, the earlier symbol is likely the outer.
    for samples in map(size_of, x.builder.graph.symbols) if first == size else [first]:
        terms = exact_quotient(size, samples) if is_symbolic(samples) else None
        if terms is not None and typical(terms) >= _ENOUGH_ROWS:
            within = terms if first == size else later[0]
            counts = range(min(_ENOUGH_ROWS, typical(terms) // _ROW_BLOCK), 1, -1)
            yield samples * next((count for count in counts if exact_quotient(within, count) is not None), 1)


def _pieces(x: Symbol, domain: Domain) -> Iterator[Dim]:
    """Yield into how many pieces the first axis might be cut, the best first."""
    counts = _piece_counts(domain)
    if counts and is_symbolic(domain.sizes[0]):
        if _has_wide_columns(domain):
            quotients = (exact_quotient(domain.sizes[0], rows) for rows in range(_STREAMS, _ENOUGH_ROWS - 1, -1))
            yield from (pieces for pieces in quotients if pieces is not None)
            counts = ()
        yield from _by_sample(x, domain.sizes[0])
    yield from counts


def reduce(x: Symbol, op: str, axes: Sequence[int]) -> Symbol:
    """Apply a reduction, with split-K where that pays."""
    domain, (root, layout) = Domain.of(x.shape, axes), source_of(x)
    for pieces in _pieces(x, domain):
        length = exact_quotient(domain.sizes[0], pieces)
        if length is not None and (split := compose(dense((pieces, length, *domain.sizes[1:])), layout)):
            reduction_axes = [axis + 1 for axis, reduced in enumerate(domain.reduced) if reduced]
            total = root.view(split).reduce(op, reduction_axes).reduce(op, [0])
            return total.reshape(reduced_type(x.type, tuple(axes)).shape)
    return x.reduce(op, axes)


def ragged_rows(graph: Graph) -> dict[Node, Dim]:
    """Return the reductions that `reduce` could not cut evenly but should, and how many rows are left over."""
    remainders = {}
    for node in graph.nodes:
        if not node.op.is_reduction:
            continue
        shape, axes = node.inputs[0].type.shape, node.attrs["axes"]
        domain = Domain.of(shape, axes)
        if not _piece_counts(domain):
            continue
        rows = domain.sizes[0]
        if _has_wide_columns(domain):
            is_worth_it = typical(rows) >= _WORTH_PEELING
        else:
            is_worth_it = is_symbolic(rows) and typical(rows) >= _WORTH_SHARING
        if is_worth_it and any(shape[axis] == rows for axis in axes) and exact_quotient(rows, _STREAMS) is None:
            remainders[node] = rows % _STREAMS
    return remainders


def contract(a: Symbol, b: Symbol, depth: int) -> Symbol:
    """Apply a contraction, with split-K where that pays."""
    shape, terms = broadcast_shapes(a.shape[:-depth], b.shape[:-depth]), a.shape[-depth:]
    is_small = typical(math.prod(shape)) <= 2 * _LONG_CONTRACTION and typical(shape[-1]) <= 4 * _ROW_BLOCK
    if typical(math.prod(terms)) < _LONG_CONTRACTION or not is_small:
        return a.contract(b, depth)
    rank = len(shape)
    outer, *rest = (size for size in terms if possible(size != 1))
    order = (rank, *range(rank), *range(rank + 1, rank + 2 + len(rest)))
    whole = [x.reshape((*x.shape[:rank], outer, *rest)) for x in (a, b)]

    def in_pieces(pieces: Dim, length: Dim) -> Symbol:
        cut = (x.narrow(rank, 0, pieces * length).reshape((*x.shape[:rank], pieces, length, *rest)) for x in whole)
        left, right = (x.permute(order) for x in cut)
        return left.contract(right, 1 + len(rest)).sum([0]).reshape(shape)

    most = _MOST_PARTIAL_PRODUCTS
    pieces = max(count for count in range(1, most + 1) if exact_quotient(outer, count) is not None)
    if pieces > 1:
        return in_pieces(pieces, outer // pieces)
    if not is_symbolic(outer):
        return a.contract(b, depth)
    if typical(math.prod(rest)) * most >= _LONG_CONTRACTION:
        return in_pieces(outer, 1)
    left, right = (x.narrow(rank, outer - outer % most, outer % most) for x in whole)
    return in_pieces(most, outer // most) + left.contract(right, 1 + len(rest))
