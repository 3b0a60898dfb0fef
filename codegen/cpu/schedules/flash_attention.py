"""The schedules of attention and of its gradient, over blocks of scores that stay in the caches.

A block is held transposed, with a row for each key and a lane for each query, so that softmax never crosses lanes.
Keys and values are read where they lie. Blocks that the causal mask hides are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gradkiln.codegen.cpu import maths
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Frame, Point, Work
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.cpu.schedules.microkernel import Form, Tile, choose_tile, multiply
from gradkiln.codegen.cpu.schedules.packing import pack
from gradkiln.codegen.loops.kernel import Attention, Matrix
from gradkiln.ir.types import BOOL, I32

_QUERY_BLOCKS = (16, 32, 64)
_KEY_BLOCK = 128
# Up to this length, narrow blocks skip enough of a causal mask to make up for their smaller tiles.
_SHORT = 128
_CYCLES_PER_SCORE_VECTOR = 16


class _Strided(NamedTuple):
    """A matrix in memory."""

    start: Pointer
    row_stride: int
    column_stride: int = 1

    def row(self, index: Vec) -> _Strided:
        return self._replace(start=self.start + index * self.row_stride)

    def transposed(self) -> _Strided:
        return _Strided(self.start, self.column_stride, self.row_stride)


class _Range(NamedTuple):
    """A block of queries or keys, and the lengths that such blocks can have."""

    first: Vec
    length: Vec
    lengths: Collection[int]


def _lengths(total: int, block: int) -> set[int]:
    return {min(block, total), total % block} - {0}


class _Head:
    """What both schedules do with one head."""

    def __init__(self, frame: Frame, attend: Attention, number: Vec, has_bias: bool) -> None:
        self.frame, self.fn, self.attend, self.dtype = frame, frame.fn, attend, attend.dtype
        point = Point(frame, None, 1, frame.unravel(number, dict(enumerate(frame.kernel.domain.sizes))))

        def place(matrix: Matrix) -> _Strided:
            return _Strided(point.address(matrix.access), *matrix.strides)

        self.operands, self.results = list(map(place, attend.operands)), list(map(place, attend.results))
        (self.queries, self.width), _, (self.keys, self.value_width) = (m.shape for m in attend.operands[:3])
        self.bias = self.operands[-1] if has_bias else None
        self.block = _query_block(attend)
        self.key_block = self.block if attend.causal else _KEY_BLOCK
        self.native = frame.target.vector_bytes // self.dtype.itemsize
        self.lanes = min(self.block, self.native * frame.target.registers // 8)
        self._used = 0
        self.scores, self.biases = self.scratch(self.key_block), self.scratch(self.key_block)

    def scratch(self, rows: int) -> _Strided:
        """Return room for so many rows of a lane for each query, and for the rows that packing overshoots by."""
        start = self.frame.scratch.as_type(self.dtype) + self._used
        self._used += (rows + -rows % self.native) * self.block
        return _Strided(start, self.block)

    def packed(self, source: _Strided, queries: _Range, depth: Vec | int, into: _Strided | None = None) -> _Strided:
        """Transpose the rows of `queries` into scratch memory."""
        into = into or self.scratch(depth if isinstance(depth, int) else self.key_block)
        tile = Tile(self.dtype, 0, self.block // self.native, self.native)
        ragged = (depth if isinstance(depth, int) else self.keys) % self.native > 0
        matrix = source.row(queries.first).start, source.column_stride, source.row_stride
        pack(tile, matrix, into.start, self.fn.integer(depth), queries.length, ragged)
        return into

    def multiply(
        self,
        operands: tuple[_Strided, _Strided],
        result: _Strided,
        rows: _Range,
        columns: int,
        depth: Vec | int,
        resume: Vec | None = None,
    ) -> None:
        (left, right), fn = operands, self.fn
        tile = choose_tile(self.frame.target, self.dtype, max(rows.lengths), columns, left.row_stride)
        heights = {height for count in rows.lengths for height in _lengths(count, tile.rows)}
        steps = (left.column_stride,), (right.row_stride,)
        with fn.loop(0, columns, tile.columns) as column, fn.loop(0, rows.length, tile.rows) as row:
            height, width = (rows.length - row).at_most(tile.rows), (-column + columns).at_most(tile.columns)
            pointers, target = (left.row(row).start, right.start + column), result.row(row).start + column
            for form in (
                Form(tile._replace(rows=h), left.row_stride, steps, (), result.row_stride, w)
                for h in sorted(heights)
                for w in sorted(_lengths(columns, tile.columns))
            ):
                with fn.when(height.eq(form.tile.rows) & width.eq(form.width)):
                    multiply(form, pointers, target, fn.integer(depth), resume)

    def query_range(self, first: Vec) -> _Range:
        return _Range(first, (-first + self.queries).at_most(self.block), _lengths(self.queries, self.block))

    @contextmanager
    def key_blocks(self, queries: _Range, packed: _Strided) -> Iterator[_Range]:
        """Run the enclosed code on each block of keys that the queries see, with its products in `scores`."""
        end = (queries.first + self.block).at_most(self.keys) if self.attend.causal else self.keys
        with self.fn.loop(0, end, self.key_block) as first:
            keys = _Range(first, (-first + self.keys).at_most(self.key_block), _lengths(self.keys, self.key_block))
            self.multiply((self.operands[1].row(first), packed), self.scores, keys, self.block, self.width)
            if self.bias and self.bias.row_stride:
                self.packed(self.bias.transposed().row(first).transposed(), queries, keys.length, self.biases)
            yield keys

    def score(self, queries: _Range, keys: _Range, key: Vec, lane: Vec) -> Vec:
        """Return the scaled, biased and masked scores of one key."""
        score = (self.scores.row(key).start + lane).load(self.lanes) * self.attend.scale
        if self.bias and self.bias.row_stride:
            score += (self.biases.row(key).start + lane).load(self.lanes)
        elif self.bias:
            score += self.bias.transposed().row(keys.first + key).start.load()
        if self.attend.causal:
            lead = (keys.first + key - queries.first - lane).at_least(0).convert("trunc", I32)
            score = (self.fn.vector(range(self.lanes), I32) < lead).select(-math.inf, score)
        return score

    def exp(self, x: Vec) -> Vec:
        return maths.apply("exp", [x], self.dtype)

    def present(self, queries: _Range, lane: Vec) -> Vec | None:
        """Return which lanes hold a query, unless all always do."""
        if self.queries % self.block == 0:
            return None
        return self.fn.vector(range(self.lanes), I32) < (queries.length - lane).convert("trunc", I32)

    def each_vector(self, matrix: _Strided, width: int) -> Iterator[tuple[Pointer, Vec | None]]:
        """Yield the vectors of a matrix's first row, once for the loop over whole ones and once for the rest."""
        tail = width % self.native
        if width > tail:
            with self.fn.loop(0, width - tail, self.native) as column:
                yield matrix.start + column, None
        if tail:
            yield matrix.start + (width - tail), self.fn.vector([i < tail for i in range(self.native)], BOOL)

    def rescale(self, matrix: _Strided, queries: _Range, factors: _Strided) -> None:
        with self.fn.loop(0, queries.length) as query:
            factor = (factors.start + query).load()
            for pointer, mask in self.each_vector(matrix.row(query), self.value_width):
                pointer.store(pointer.load(self.native, mask) * factor, mask)

    def forward(self, queries: _Range) -> None:
        """Attend with a block of queries, correcting the sums so far whenever a larger score turns up."""
        fn, lanes, (q, _, v, *_) = self.fn, self.lanes, self.operands
        y, statistics = self.results[0].row(queries.first), self.results[1]
        tops, totals, factors = (self.scratch(1) for _ in range(3))
        with fn.loop(0, self.block, lanes) as lane:
            (tops.start + lane).store(fn.constant(float(np.finfo(self.dtype.numpy).min), self.dtype, lanes))
            (totals.start + lane).store(fn.constant(0, self.dtype, lanes))
        with self.key_blocks(queries, self.packed(q, queries, self.width)) as keys:
            with fn.loop(0, self.block, lanes) as lane:
                old = (tops.start + lane).load(lanes)
                running = fn.variable(old)
                with fn.loop(0, keys.length) as key:
                    (self.scores.row(key).start + lane).store(score := self.score(queries, keys, key, lane))
                    running.set(running.get().at_least(score))
                (tops.start + lane).store(top := running.get())
                (factors.start + lane).store(factor := self.exp(old - top))
                running.set(old.like(0))
                with fn.loop(0, keys.length) as key:
                    slot = self.scores.row(key).start + lane
                    slot.store(power := self.exp(slot.load(lanes) - top))
                    running.set(running.get() + power)
                (totals.start + lane).store((totals.start + lane).load(lanes).fma(factor, running.get()))
            with fn.when(keys.first > 0):
                self.rescale(y, queries, factors)
            operands = self.scores.transposed(), v.row(keys.first)
            self.multiply(operands, y, queries, self.value_width, keys.length, keys.first > 0)
        with fn.loop(0, self.block, lanes) as lane:
            total, mask = (totals.start + lane).load(lanes), self.present(queries, lane)
            factor = total.eq(0).select(0, total.like(1) / total) if self.bias else total.like(1) / total
            (factors.start + lane).store(factor)
            (statistics.start + (queries.first + lane)).store((tops.start + lane).load(lanes), mask)
            (statistics.start + (queries.first + lane + statistics.row_stride)).store(factor, mask)
        self.rescale(y, queries, factors)

    def backward(self) -> None:
        """Find a head's gradients, with the weights rebuilt block by block."""
        fn, lanes, (q, k, v, g, statistics, overlap, *_) = self.fn, self.lanes, self.operands
        g_q, g_k, g_v = self.results
        with fn.loop(0, self.keys) as key:
            for matrix, width in ((g_k, self.width), (g_v, self.value_width)):
                for pointer, mask in self.each_vector(matrix.row(key), width):
                    pointer.store(fn.constant(0, self.dtype, self.native), mask)
        g_scores, always = self.scratch(self.key_block), fn.constant(True, BOOL)
        with fn.loop(0, self.queries, self.block) as first:
            queries = self.query_range(first)
            packed_g = self.packed(g, queries, self.value_width)
            with self.key_blocks(queries, self.packed(q, queries, self.width)) as keys:
                self.multiply((v.row(keys.first), packed_g), g_scores, keys, self.block, self.value_width)
                with fn.loop(0, self.block, lanes) as lane:
                    rows = statistics.start, statistics.start + statistics.row_stride, overlap.start
                    top, factor, mean = (
                        (row + (first + lane)).load(lanes, self.present(queries, lane)) for row in rows
                    )
                    with fn.loop(0, keys.length) as key:
                        weight = self.exp(self.score(queries, keys, key, lane) - top) * factor
                        (self.scores.row(key).start + lane).store(weight)
                        slot = g_scores.row(key).start + lane
                        slot.store((slot.load(lanes) - mean) * self.attend.scale * weight)
                self.multiply(
                    (self.scores, g.row(first)), g_v.row(keys.first), keys, self.value_width, queries.length, always
                )
                self.multiply((g_scores, q.row(first)), g_k.row(keys.first), keys, self.width, queries.length, always)
                operands = g_scores.transposed(), k.row(keys.first)
                self.multiply(operands, g_q.row(first), queries, self.width, keys.length, keys.first > 0)


def _query_block(attend: Attention) -> int:
    queries = attend.operands[0].shape[0]
    wanted = -(-queries // 2) if attend.causal and queries <= _SHORT else queries
    return next((block for block in _QUERY_BLOCKS if block >= wanted), _QUERY_BLOCKS[-1])


def emit_attention(frame: Frame, attend: Attention) -> Work:
    """Write the body of a kernel of attention. A task is a block of queries or, for the gradient, a head."""
    (queries, width), _, (keys, value_width) = (matrix.shape for matrix in attend.operands[:3])
    is_gradient, heads, block = attend.op == "attend_gradient", frame.kernel.domain.numel, _query_block(attend)
    blocks = 1 if is_gradient else -(-queries // block)
    with frame.fn.loop(frame.first_task, frame.end_task) as task:
        number, place = divmod(task, blocks)
        head = _Head(frame, attend, number, has_bias=len(attend.operands) > (6 if is_gradient else 3))
        if is_gradient:
            head.backward()
        else:
            # Early and late blocks alternate, so that a causal mask leaves each range of tasks equal work.
            half, is_late = divmod(place, 2)
            head.forward(head.query_range(is_late.eq(1).select(-half + (blocks - 1), half) * block))
    per_vector = (width + value_width) / 2 * (2.5 if is_gradient else 1) + _CYCLES_PER_SCORE_VECTOR
    return Work(heads * blocks, heads * queries * keys / head.native * per_vector)
