"""What FlashAttention's forward and backward schedules share: one head's operands, and its blocks of scores.

A block of scores is held transposed, in scratch memory, with a row for each key and a lane for each query. Softmax
reduces over keys, so it never has to combine the lanes of a vector. As the microkernel's A may have any strides, K
needs no packing: the block is K[keys] @ Q[queries]^T, and only Q is packed, once for all the blocks of keys.

A kernel has code for each width that a block of queries may need, and takes the narrowest that will do.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer, StridedMatrix
from gradkiln.codegen.cpu.schedules.dots import call_dots
from gradkiln.codegen.cpu.schedules.microkernel import Microkernel, RegisterTile, call_microkernel, fitting_tiles
from gradkiln.codegen.cpu.schedules.packing import Panel, pack
from gradkiln.codegen.loops.kernel import Attention, Matrix, moves
from gradkiln.codegen.loops.tiling import block_lengths, ceil_div, round_up
from gradkiln.ir.sizes import Dim, is_symbolic, maximum, minimum, possible, upper_bound
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import BOOL

_QUERY_BLOCK_SIZES = (16, 32, 48, 64)
_KEY_BLOCK_SIZE = 128
# Hidden keys are left out so many at a time. That divides every block, and keeps the heights of tiles few.
_KEY_STEP = 16
# A microkernel with code for every height grows with the square of its rows.
_MOST_VARYING_ROWS = 8
# The scores of so few queries are quicker as dot products, which pack nothing.
FEW_QUERIES = 4


def query_block_size(attention: Attention) -> Dim:
    """Return how many queries a block of scores has: the least size that holds them all, or else the largest."""
    # Halving a short sequence skips enough of a causal mask to make up for the smaller tiles.
    wanted = ceil_div(attention.queries, 2) if attention.causal else attention.queries
    size = _QUERY_BLOCK_SIZES[0]
    for smaller, larger in itertools.pairwise(_QUERY_BLOCK_SIZES):
        size += (larger - smaller) * minimum(maximum(wanted - smaller, 0), 1)
    return size


def _key_block_size(attention: Attention) -> Dim:
    """Return how many keys a block of scores has. Blocks are about even, so that the last is not a few keys."""
    if attention.causal:
        # Square blocks meet a causal mask only on the diagonal.
        return query_block_size(attention)
    if is_symbolic(attention.keys) or attention.keys <= _KEY_BLOCK_SIZE:
        return _KEY_BLOCK_SIZE
    return round_up(ceil_div(attention.keys, ceil_div(attention.keys, _KEY_BLOCK_SIZE)), _QUERY_BLOCK_SIZES[0])


def may_decode(attention: Attention) -> bool:
    """Whether a kernel holds code for few queries. They see many keys only if the two vary apart, with no mask."""
    queries = attention.queries
    varies_apart = is_symbolic(queries) and possible(attention.keys > queries)
    return varies_apart and possible(queries <= FEW_QUERIES) and not attention.causal


class Block(NamedTuple):
    """Some consecutive queries or keys. `length` is known only at run time, and is at most `width`.

    It is one of `possible_lengths`, or anything if there are none.
    """

    first: Vec
    length: Vec
    width: int
    possible_lengths: list[int]

    @staticmethod
    def starting_at(first: Vec, size: Dim, total: Dim) -> Block:
        """Return the block of `size`, or of what remains of `total`."""
        lengths = [] if is_symbolic((total, size)) else block_lengths(total, size)
        return Block(first, (total - first).at_most(size), upper_bound(size), lengths)

    def ending_by(self, end: Vec, step: int) -> Block:
        """Return the block without what lies from `end` on. If that cuts it, a multiple of `step` remains."""
        lengths = sorted({*self.possible_lengths, *range(step, max(self.possible_lengths, default=0), step)})
        return self._replace(length=(end - self.first).at_most(self.length), possible_lengths=lengths)


class Head:
    """The matrices of the head at these `indices`, and the scratch memory for its scores."""

    def __init__(self, ctx: KernelContext, attention: Attention, indices: dict[int, Vec]) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.attention = attention
        self._indices = indices
        point = Point(ctx, indices=indices)
        self.operands = [StridedMatrix(point.address(m.access), *m.strides) for m in attention.operands]
        self.results = [StridedMatrix(point.address(m.access), *m.strides) for m in attention.results]
        self.q, self.k, self.v = self.operands[:3]
        self.bias = self.operands[-1] if attention.has_bias else None
        self.query_block_size = query_block_size(attention)
        self.key_block_size = _key_block_size(attention)
        self.register_lanes = ctx.target.lanes(attention.dtype)
        self._scratch_used = 0
        self.scores = self.allocate(self.key_block_size)
        self._packed_bias = self.allocate(self.key_block_size)
        self._packed_q = self.allocate(attention.head_dim)

    def allocate(self, rows: Dim, width: int = 0) -> StridedMatrix:
        """Return scratch memory, by default with a column for each query of a block. It has spare rows for packing."""
        start = self.ctx.scratch.as_type(self.attention.dtype) + self._scratch_used
        width = width or upper_bound(self.query_block_size)
        self._scratch_used += round_up(upper_bound(rows), self.register_lanes) * width
        return StridedMatrix(start, width)

    def prefetch_ahead(self, queries: Block, keys: Block, key: Vec, query: Vec) -> None:
        """Prefetch a row of the next head, and of the next keys. Rows may lie too far apart for the hardware to."""
        attention, fn, row = self.attention, self.fn, keys.first + key
        axes = [axis for axis, size in self.ctx.kernel.parallel_axes.items() if possible(size > 1)]
        if axes:
            next_head = self._indices | {axes[-1]: self._indices[axes[-1]] + 1}
            rows_in = attention.operands[: 4 if attention.is_backward else 3]
            rows_out = attention.results[: 3 if attention.is_backward else 1]
            # Each vector of queries asks for the rows that bear its own numbers.
            first_query = queries.first + query
            with fn.when((row >= first_query) & (row < first_query + self.lanes(queries))):
                self._prefetch_rows((*rows_in, *rows_out), next_head, row)
        if possible(attention.keys > _KEY_BLOCK_SIZE):
            later = row + self.key_block_size
            with fn.when(query.eq(0) & (later < attention.keys)):
                self._prefetch_rows(attention.operands[1:3], self._indices, later)

    def _prefetch_rows(self, matrices: Sequence[Matrix], head: dict[int, Vec], row: Vec) -> None:
        point, line = Point(self.ctx, indices=head), CACHE_LINE // self.attention.dtype.itemsize
        for width in dict.fromkeys(m.shape[1] for m in matrices):
            starts = [
                point.address(m.access) + row * m.strides[0]
                for m in matrices
                if (m.shape[1], m.strides[1]) == (width, 1)
            ]
            with self.fn.loop(0, width, line) as column:
                for start in starts:
                    (start + column).prefetch()

    def query_block(self, first: Vec) -> Block:
        """Return the block of queries that starts at `first`."""
        return Block.starting_at(first, self.query_block_size, self.attention.queries)

    def narrowed(self, block: Block) -> Iterator[Block]:
        """Yield a block of queries once for each width that it may need, under a test that it does."""
        for narrower, width in itertools.pairwise((0, *_QUERY_BLOCK_SIZES)):
            lengths = [length for length in block.possible_lengths if narrower < length <= width]
            if width <= block.width and (lengths or not block.possible_lengths):
                with self.fn.when((block.length > narrower) & (block.length <= width)):
                    yield block._replace(width=width, possible_lengths=lengths)

    def lanes(self, block: Block) -> int:
        """Return how many of a block softmax takes at a time."""
        return math.gcd(block.width, self.register_lanes * self.ctx.target.interleave)

    def pack_transposed(self, source: StridedMatrix, rows: Block, columns: Dim, into: Pointer) -> StridedMatrix:
        """Return the transpose of some rows of a matrix of so many columns, in the memory `into`."""
        self._pack(source, rows, self.fn.integer(columns), into, possible(columns % self.register_lanes != 0))
        return StridedMatrix(into, rows.width)

    def _pack(self, source: StridedMatrix, rows: Block, columns: Vec, into: Pointer, has_tail: bool) -> None:
        has_one_width = not is_symbolic(self.attention.queries) and self.attention.queries % self.query_block_size == 0
        panel = Panel(into, rows.width, self.register_lanes, one_of_many=not has_one_width)
        pack(source.from_row(rows.first).transposed(), panel, columns, rows.length, has_tail=has_tail)

    def matmul(
        self,
        a: StridedMatrix,
        b: StridedMatrix,
        c: StridedMatrix,
        *,
        m: Block,
        n: Dim,
        k: Vec | Dim,
        accumulate: Vec | None = None,
    ) -> None:
        """Emit C = A B, or C += A B if the flag `accumulate` is true, as microkernels with no further blocking."""
        fn = self.fn
        tile = self._tile(m, n, a.row_stride)
        heights = sorted({height for length in m.possible_lengths for height in block_lengths(length, tile.mr)})
        with fn.loop(0, n, tile.nr) as column, fn.loop(0, m.length, tile.mr) as row:
            rows = (m.length - row).at_most(tile.mr)
            columns = (n - column).at_most(tile.nr)
            pointers = a.row(row), b.start + column, c.row(row) + column
            # Each shape that a tile at an edge can have gets a microkernel of its own.
            for width, has_width in _widths(n, tile.nr, columns):
                microkernel = Microkernel(tile, width, a.row_stride, c.row_stride, (a.column_stride,), (b.row_stride,))
                for height in heights:
                    with fn.when(rows.eq(height) & has_width):
                        call_microkernel(microkernel.with_rows(height), *pointers, fn.integer(k), accumulate)
                if not heights:
                    with fn.when(has_width):
                        call_microkernel(microkernel, *pointers, fn.integer(k), accumulate, rows=rows)

    def _tile(self, m: Block, n: Dim, a_row_stride: Dim) -> RegisterTile:
        rows = max(m.possible_lengths, default=m.width)
        most_rows = rows if m.possible_lengths else min(rows, _MOST_VARYING_ROWS)
        tiles = fitting_tiles(self.ctx.target, self.attention.dtype, most_rows, a_row_stride)
        return min(tiles, key=lambda tile: tile.cycles(rows, typical(n)))

    def dot_products(self, a: StridedMatrix, b: StridedMatrix, c: StridedMatrix, m: Vec, n: Vec) -> None:
        """Emit C = A B^T for rows of Q and of K. Either may be A: a score has the same bits."""
        fn, width = self.fn, self.attention.head_dim
        a, b = StridedMatrix(a.start, a.row_stride), StridedMatrix(b.start, 1, b.row_stride)
        sizes, has_tail = (m, n, fn.integer(width)), possible(width % self.register_lanes != 0)
        call_dots(a, b, c, sizes, fn.constant(False, BOOL), most_rows=FEW_QUERIES, has_tail=has_tail)

    def _multiply_scores(self, queries: Block, keys: Block, q_transposed: StridedMatrix) -> None:
        attention, fn, k = self.attention, self.fn, self.k.from_row(keys.first)
        most_by_dots = -1
        if attention.is_backward and may_decode(attention) and queries.width == _QUERY_BLOCK_SIZES[0]:
            # The statistics fit only scores that are rounded as they were in the forward pass.
            most_by_dots = FEW_QUERIES
            with fn.when_at_most(attention.queries, most_by_dots):
                self.dot_products(k, self.q, self.scores, keys.length, queries.length)
        with fn.when_at_most(most_by_dots + 1, attention.queries):
            self.matmul(k, q_transposed, self.scores, m=keys, n=queries.width, k=attention.head_dim)

    def end_of_visible_keys(self, queries: Block) -> Vec:
        """Leave out the last keys if the bias hides them from all the queries, as with padding or an unused cache."""
        fn, lanes, bias = self.fn, self.register_lanes, self.bias
        count = fn.integer(self.attention.keys)
        if not bias:
            return count
        # The search goes back a vector at a time. The first keys stay, so that the results are written.
        end, is_found = (
            fn.variable(fn.integer(round_up(self.attention.keys, lanes))),
            fn.variable(fn.constant(False, BOOL)),
        )
        with fn.repeat(lambda: ~is_found.get() & (end.get() > _KEY_STEP)):
            key = end.get() - lanes
            exists = fn.first_lanes((count - key).at_most(lanes), lanes)
            is_visible = fn.variable(exists.like(False))
            with fn.loop(0, queries.length if moves(bias.row_stride) else 1) as query:
                start = bias.row(queries.first + query) + key * bias.column_stride
                is_visible.set(is_visible.get() | ~start.load_strided(bias.column_stride, lanes, exists).eq(-math.inf))
            is_found.set((is_visible.get() & exists).any())
            end.set(is_found.get().select(end.get(), key))
        return ((end.get() + (_KEY_STEP - 1)) & -_KEY_STEP).at_most(count)

    @contextmanager
    def key_blocks(self, queries: Block) -> Iterator[Block]:
        """Loop over the blocks of keys that the queries can see. Within it, `scores` holds K Q^T for the two blocks."""
        attention = self.attention
        q_transposed = self.pack_transposed(self.q, queries, attention.head_dim, self._packed_q.start)
        visible = self.end_of_visible_keys(queries)
        end = (queries.first + self.query_block_size).at_most(visible) if attention.causal else visible
        with self.fn.loop(0, end, self.key_block_size) as first:
            keys = Block.starting_at(first, self.key_block_size, attention.keys)
            if self.bias:
                keys = keys.ending_by(visible, _KEY_STEP)
            self._multiply_scores(queries, keys, q_transposed)
            if self.bias and moves(self.bias.row_stride):
                bias = self.bias.transposed().from_row(first).transposed()
                has_tail = possible(attention.keys % self.register_lanes != 0)
                self._pack(bias, queries, keys.length, self._packed_bias.start, has_tail)
            yield keys

    def score(self, queries: Block, keys: Block, key: Vec, query: Vec) -> Vec:
        """Return the scaled, biased and masked scores of a key, for a vector of queries. Both count within blocks."""
        lanes = self.lanes(queries)
        score = (self.scores.row(key) + query).load(lanes) * self.attention.scale
        if self.bias and moves(self.bias.row_stride):
            score += (self._packed_bias.start + key * queries.width + query).load(lanes)
        elif self.bias:
            # All queries have the same bias, as with a mask for padding.
            score += self.bias.transposed().row(keys.first + key).load()
        if self.attention.causal:
            lanes_before_key = (keys.first + key - queries.first - query).at_least(0)
            score = self.fn.first_lanes(lanes_before_key, lanes).select(-math.inf, score)
        return score

    def query_mask(self, queries: Block, query: Vec) -> Vec | None:
        """Return which lanes of the vector from `query` on lie within the block, unless every block is whole."""
        if self.attention.queries % queries.width == 0 or queries.possible_lengths == [queries.width]:
            return None
        return self.fn.first_lanes(queries.length - query, self.lanes(queries))

    def row_vectors(self, width: Dim) -> Iterator[tuple[Vec | Dim, Vec | None]]:
        """Yield the first column and the mask of a row's vectors: once in a loop over whole ones, once for the tail."""
        tail = width % self.register_lanes
        if possible(width > tail):
            with self.fn.loop(0, width - tail, self.register_lanes) as column:
                yield column, None
        if possible(tail > 0):
            yield width - tail, self.fn.first_lanes(tail, self.register_lanes)

    def zero_rows(self, matrix: StridedMatrix, rows: Vec | Dim, width: Dim) -> None:
        """Fill the first rows of a matrix with zeros."""
        zeros = self.fn.constant(0, self.attention.dtype, self.register_lanes)
        with self.fn.loop(0, rows) as row:
            for column, mask in self.row_vectors(width):
                (matrix.row(row) + column).store(zeros, mask)


def _widths(n: Dim, nr: int, columns: Vec) -> list[tuple[Dim, Vec]]:
    """Return the widths of the tiles that cover `n` columns, each with whether a tile of so many `columns` has it."""
    widths = [n % nr, nr] if is_symbolic(n) else block_lengths(n, nr)
    return [(width, columns.eq(width)) for width in widths if possible(width > 0)]
