"""What FlashAttention's forward and backward schedules share: one head's operands, and its blocks of scores.

A block of scores is held transposed, in scratch memory, with a row for each key and a lane for each query. Softmax
reduces over keys, so it never has to combine the lanes of a vector. As the microkernel's A may have any strides, K
needs no packing: the block is K[keys] @ Q[queries]^T, and only Q is packed, once for all the blocks of keys.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradkiln.codegen.cpu import maths
from gradkiln.codegen.cpu.context import KernelContext
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import Pointer, StridedMatrix
from gradkiln.codegen.cpu.schedules.microkernel import Microkernel, call_microkernel, choose_tile
from gradkiln.codegen.cpu.schedules.packing import Panel, pack
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Attention
from gradkiln.codegen.loops.tiling import block_lengths, ceil_div, round_up
from gradkiln.ir.types import I32

_QUERY_BLOCK_SIZES = (16, 32, 64)
_KEY_BLOCK_SIZE = 128
# Up to this length, halving the blocks skips enough of a causal mask to make up for their smaller tiles.
_SHORT_SEQUENCE = 128


def query_block_size(attention: Attention) -> int:
    """Return how many queries a block of scores has."""
    wanted = attention.queries
    if attention.causal and attention.queries <= _SHORT_SEQUENCE:
        wanted = ceil_div(wanted, 2)
    return next((size for size in _QUERY_BLOCK_SIZES if size >= wanted), _QUERY_BLOCK_SIZES[-1])


class Block(NamedTuple):
    """Some consecutive queries or keys. `length` is known only at run time, and is one of `possible_lengths`."""

    first: Vec
    length: Vec
    possible_lengths: list[int]

    @staticmethod
    def starting_at(first: Vec, size: int, total: int) -> Block:
        """Return the block of `size`, or of what remains of `total`."""
        return Block(first, (total - first).at_most(size), block_lengths(total, size))


class Head:
    """The matrices of the head of that `number`, and the scratch memory for its scores."""

    def __init__(self, ctx: KernelContext, attention: Attention, number: Vec) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.attention = attention
        point = Point(ctx, indices=unravel(number, ctx.kernel.parallel_axes))
        self.operands = [StridedMatrix(point.address(m.access), *m.strides) for m in attention.operands]
        self.results = [StridedMatrix(point.address(m.access), *m.strides) for m in attention.results]
        self.q, self.k, self.v = self.operands[:3]
        self.bias = self.operands[-1] if attention.has_bias else None
        self.query_block_size = query_block_size(attention)
        # Square blocks meet a causal mask only on the diagonal.
        self.key_block_size = self.query_block_size if attention.causal else _KEY_BLOCK_SIZE
        self.register_lanes = ctx.target.lanes(attention.dtype)
        # The queries that softmax takes at a time.
        self.lanes = min(self.query_block_size, self.register_lanes * ctx.target.interleave)
        self._scratch_used = 0
        self.scores = self.allocate(self.key_block_size)
        self._packed_bias = self.allocate(self.key_block_size)

    def allocate(self, rows: int) -> StridedMatrix:
        """Return scratch memory with a column for each query of a block, and the spare rows that packing needs."""
        start = self.ctx.scratch.as_type(self.attention.dtype) + self._scratch_used
        self._scratch_used += round_up(rows, self.register_lanes) * self.query_block_size
        return StridedMatrix(start, self.query_block_size)

    def query_block(self, first: Vec) -> Block:
        """Return the block of queries that starts at `first`."""
        return Block.starting_at(first, self.query_block_size, self.attention.queries)

    def pack_transposed(self, source: StridedMatrix, queries: Block, columns: int) -> StridedMatrix:
        """Return the transpose of the rows `queries` of a matrix of so many columns, in new scratch memory."""
        packed = self.allocate(columns)
        self._pack(source, queries, self.fn.constant(columns), packed, has_tail=columns % self.register_lanes != 0)
        return packed

    def _pack(self, source: StridedMatrix, queries: Block, columns: Vec, into: StridedMatrix, has_tail: bool) -> None:
        panel = Panel(into.start, self.query_block_size, self.register_lanes)
        pack(source.from_row(queries.first).transposed(), panel, columns, queries.length, has_tail=has_tail)

    def matmul(
        self,
        a: StridedMatrix,
        b: StridedMatrix,
        c: StridedMatrix,
        *,
        m: Block,
        n: int,
        k: Vec | int,
        accumulate: Vec | None = None,
    ) -> None:
        """Emit C = A B, or C += A B if the flag `accumulate` is true, as microkernels with no further blocking."""
        fn = self.fn
        tile = choose_tile(self.ctx.target, self.attention.dtype, max(m.possible_lengths), n, a.row_stride)
        heights = sorted({height for length in m.possible_lengths for height in block_lengths(length, tile.mr)})
        with fn.loop(0, n, tile.nr) as column, fn.loop(0, m.length, tile.mr) as row:
            rows = (m.length - row).at_most(tile.mr)
            columns = (n - column).at_most(tile.nr)
            pointers = a.row(row), b.start + column, c.row(row) + column
            # Each shape that a tile at an edge can have gets a microkernel of its own.
            for height in heights:
                for width in block_lengths(n, tile.nr):
                    microkernel = Microkernel(
                        tile._replace(mr=height),
                        columns=width,
                        a_row_stride=a.row_stride,
                        c_row_stride=c.row_stride,
                        a_k_strides=(a.column_stride,),
                        b_k_strides=(b.row_stride,),
                    )
                    with fn.when(rows.eq(height) & columns.eq(width)):
                        call_microkernel(microkernel, *pointers, fn.integer(k), accumulate)

    @contextmanager
    def key_blocks(self, queries: Block) -> Iterator[Block]:
        """Loop over the blocks of keys that the queries can see. Within it, `scores` holds K Q^T for the two blocks."""
        attention = self.attention
        q_transposed = self.pack_transposed(self.q, queries, attention.head_dim)
        end = (queries.first + self.query_block_size).at_most(attention.keys) if attention.causal else attention.keys
        with self.fn.loop(0, end, self.key_block_size) as first:
            keys = Block.starting_at(first, self.key_block_size, attention.keys)
            k = self.k.from_row(first)
            self.matmul(k, q_transposed, self.scores, m=keys, n=self.query_block_size, k=attention.head_dim)
            if self.bias and self.bias.row_stride:
                bias = self.bias.transposed().from_row(first).transposed()
                has_tail = attention.keys % self.register_lanes != 0
                self._pack(bias, queries, keys.length, self._packed_bias, has_tail)
            yield keys

    def score(self, queries: Block, keys: Block, key: Vec, query: Vec) -> Vec:
        """Return the scaled, biased and masked scores of a key, for a vector of queries. Both count within blocks."""
        score = (self.scores.row(key) + query).load(self.lanes) * self.attention.scale
        if self.bias and self.bias.row_stride:
            score += (self._packed_bias.row(key) + query).load(self.lanes)
        elif self.bias:
            # All queries have the same bias, as with a mask for padding.
            score += self.bias.transposed().row(keys.first + key).load()
        if self.attention.causal:
            lanes_before_key = (keys.first + key - queries.first - query).at_least(0).convert("trunc", I32)
            score = (self.fn.vector(range(self.lanes), I32) < lanes_before_key).select(-math.inf, score)
        return score

    def exp(self, x: Vec) -> Vec:
        """Return e to the power of each lane."""
        return maths.apply("exp", [x], self.attention.dtype)

    def query_mask(self, queries: Block, query: Vec) -> Vec | None:
        """Return which lanes of the vector from `query` on lie within the block, unless every block is whole."""
        if self.attention.queries % self.query_block_size == 0:
            return None
        return self.fn.vector(range(self.lanes), I32) < (queries.length - query).convert("trunc", I32)

    def row_vectors(self, row: Pointer, width: int) -> Iterator[tuple[Pointer, Vec | None]]:
        """Yield the address and mask of a row's vectors: once in a loop over the whole ones, and once for the tail."""
        tail = width % self.register_lanes
        if width > tail:
            with self.fn.loop(0, width - tail, self.register_lanes) as column:
                yield row + column, None
        if tail:
            yield row + (width - tail), self.fn.first_lanes(tail, self.register_lanes)
