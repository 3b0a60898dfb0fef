"""The schedules of attention and its gradient, through squares of scores that never leave shared memory.

Forward, a block has some queries, and keeps a running softmax over the keys. Backward, some blocks sum the gradient of
their queries, and the others those of their keys and values. Both make the scores again, which spares atomics.
"""

from __future__ import annotations

import math

import numpy as np

from gradkiln.codegen.cuda.emitter import Word, power_of_two
from gradkiln.codegen.cuda.point import Frame, Grid, Point, apply, unravel
from gradkiln.codegen.cuda.schedules.register_tile import Sums
from gradkiln.codegen.loops.kernel import Attention, Matrix

_LARGEST_SIDE, _MOST_THREADS = 32, 128
# What every device gives a block without being asked for more.
_SHARED_BYTES = 48 << 10


class _Sheet:
    """Some rows of a matrix in shared memory. An odd stride puts a column's elements in different banks."""

    def __init__(self, head: _Head, width: int) -> None:
        self._head, self.width, self._stride = head, width, width | 1
        self._memory = head.fn.shared(head.side * self._stride, head.attend.dtype)

    def get(self, row: Word, column: Word) -> Word:
        return self._memory.load(row * self._stride + column)

    def transposed(self, column: Word, row: Word) -> Word:
        return self.get(row, column)

    def put(self, row: Word, column: Word, value: Word) -> None:
        self._memory.store(row * self._stride + column, value)

    def fill(self, matrix: Matrix, first: Word) -> None:
        """Copy rows from a first one on, with zeros beyond the last."""
        head = self._head
        with head.fn.loop(head.fn.thread, head.side * self.width, head.threads) as number:
            row, column = divmod(number, self.width)
            self.put(row, column, (first + row < matrix.shape[0]).select(head.read(matrix, first + row, column), 0))


class _Head:
    def __init__(self, frame: Frame, attend: Attention) -> None:
        self.frame, self.fn, self.attend = frame, frame.fn, attend
        self.q, self.k, self.v = attend.operands[:3]
        self.is_gradient = len(attend.results) == 3
        self.bias = attend.operands[6 if self.is_gradient else 3 :]
        (self.queries, self.depth), (self.keys, self.width) = self.q.shape, self.v.shape
        self.side = min(power_of_two(max(self.queries, self.keys)), _LARGEST_SIDE)
        while self.side * 2 * (self.depth + self.width + self.side + 4) * attend.dtype.itemsize > _SHARED_BYTES:
            self.side //= 2
        self.threads = min(
            _MOST_THREADS, self.side * self.side, power_of_two(self.side * max(self.side, self.width, self.depth) / 8)
        )
        self.query_blocks = -(-self.queries // self.side)
        parts = self.query_blocks + -(-self.keys // self.side) * self.is_gradient
        self.grid = Grid(frame.kernel.domain.numel * parts, self.threads)
        number, self.part = divmod(self.fn.block, parts)
        self._point = Point(frame, unravel(number, frame.axes(serial=False)))
        self.q_sheet, self.k_sheet, self.v_sheet = (_Sheet(self, n) for n in (self.depth, self.depth, self.width))
        self.weights = _Sheet(self, self.side)

    def _offset(self, matrix: Matrix, row: Word, column: Word) -> Word:
        return self._point.offset(matrix.access) + row * matrix.strides[0] + column * matrix.strides[1]

    def read(self, matrix: Matrix, row: Word | int, column: Word) -> Word:
        """Load an element, or beyond an edge the nearest one."""
        inside = self.fn.integer(row).at_most(matrix.shape[0] - 1), column.at_most(matrix.shape[1] - 1)
        return self.frame.params[matrix.access.param].load(self._offset(matrix, *inside))

    def write(self, matrix: Matrix, row: Word, column: Word, value: Word) -> None:
        with self.fn.when((row < matrix.shape[0]) & (column < matrix.shape[1])):
            self.frame.params[matrix.access.param].store(self._offset(matrix, row, column), value)

    def sums(self, columns: int) -> Sums:
        """Return zeros of a side's rows, in the arrangement in which a thread loads least."""
        options = [down for down in (1 << n for n in range(8)) if down <= min(self.side, self.threads)]
        options = [down for down in options if self.threads // down <= columns] or options[-1:]
        down = min(options, key=lambda down: self.side / down + math.ceil(columns * down / self.threads))
        return Sums(self.fn, self.attend.dtype, (self.side, columns), down, self.threads // down)

    def scores(self, first_query: Word, first_key: Word) -> list[tuple[Word, Word, Word, Word]]:
        """Return the thread's share of the scores of the sheets: row, column, whether it is visible, and the score."""
        products, found = self.sums(self.side), []
        products.add(self.depth, self.q_sheet.get, self.k_sheet.transposed)
        for row, column, total in products:
            query, key = first_query + row, first_key + column
            visible = (key < self.keys) & (key <= query) if self.attend.causal else key < self.keys
            score = sum((self.read(bias, query, key) for bias in self.bias), total.get() * self.attend.scale)
            found.append((row, column, visible & (query < self.queries), score))
        return found

    def keys_for(self, first_query: Word) -> Word | int:
        """Return the end of the keys that a side of queries sees."""
        return (first_query + self.side).at_most(self.keys) if self.attend.causal else self.keys

    def forward(self) -> None:
        fn, (y, statistics), dtype, first = self.fn, self.attend.results, self.attend.dtype, self.part * self.side
        tops, totals, shrinks = (fn.shared(self.side, dtype) for _ in range(3))
        with fn.loop(fn.thread, self.side, self.threads) as row:
            tops.store(row, fn.constant(float(np.finfo(dtype.numpy).min), dtype))
            totals.store(row, fn.constant(0, dtype))
        self.q_sheet.fill(self.q, first)
        results = self.sums(self.width)
        with fn.loop(0, self.keys_for(first), self.side) as first_key:
            self.k_sheet.fill(self.k, first_key)
            self.v_sheet.fill(self.v, first_key)
            fn.barrier()
            scores = [(r, c, seen.select(score, -math.inf)) for r, c, seen, score in self.scores(first, first_key)]
            for row, column, score in scores:
                self.weights.put(row, column, score)
            fn.barrier()
            with fn.loop(fn.thread, self.side, self.threads) as row:
                top = fn.variable(old := tops.load(row))
                with fn.loop(0, self.side) as column:
                    top.set(apply("maximum", [top.get(), self.weights.get(row, column)], dtype))
                tops.store(row, top.get())
                shrinks.store(row, (old - top.get()).intrinsic("exp"))
            fn.barrier()
            for row, column, score in scores:
                self.weights.put(row, column, (score - tops.load(row)).intrinsic("exp"))
            for row, _, total in results:
                total.set(total.get() * shrinks.load(row))
            fn.barrier()
            with fn.loop(fn.thread, self.side, self.threads) as row:
                running = fn.variable(totals.load(row) * shrinks.load(row))
                with fn.loop(0, self.side) as column:
                    running.set(running.get() + self.weights.get(row, column))
                totals.store(row, running.get())
            results.add(self.side, self.weights.get, self.v_sheet.get)
            fn.barrier()

        def factor(row: Word) -> Word:
            inverse = fn.constant(1, dtype) / (total := totals.load(row))
            return total.eq(0).select(0, inverse) if self.bias else inverse

        for row, column, total in results:
            self.write(y, first + row, column, total.get() * factor(row))
        with fn.loop(fn.thread, self.side, self.threads) as row:
            self.write(statistics, fn.constant(0), first + row, tops.load(row))
            self.write(statistics, fn.constant(1), first + row, factor(row))

    def backward(self) -> None:
        fn, (g, statistics, overlap), (g_q, g_k, g_v) = self.fn, self.attend.operands[3:6], self.attend.results
        g_sheet, g_scores = _Sheet(self, self.width), _Sheet(self, self.side)
        is_for_queries = self.part < self.query_blocks
        first = is_for_queries.select(self.part, self.part - self.query_blocks) * self.side
        start = is_for_queries.select(0, first) if self.attend.causal else 0
        own, values = self.sums(self.depth), self.sums(self.width)
        with fn.loop(start, is_for_queries.select(fn.integer(self.keys_for(first)), self.queries), self.side) as other:
            first_query, first_key = is_for_queries.select(first, other), is_for_queries.select(other, first)
            is_first = other.eq(start)
            with fn.when(is_first | ~is_for_queries):
                self.q_sheet.fill(self.q, first_query)
                g_sheet.fill(g, first_query)
            with fn.when(is_first | is_for_queries):
                self.k_sheet.fill(self.k, first_key)
                self.v_sheet.fill(self.v, first_key)
            fn.barrier()
            (g_weights := self.sums(self.side)).add(self.width, g_sheet.get, self.v_sheet.transposed)
            for (row, column, seen, score), (_, _, total) in zip(
                self.scores(first_query, first_key), g_weights, strict=True
            ):
                top, factor = (self.read(statistics, line, first_query + row) for line in (0, 1))
                weight = (score - top).intrinsic("exp") * factor
                pull = (total.get() - self.read(overlap, 0, first_query + row)) * weight * self.attend.scale
                self.weights.put(row, column, seen.select(weight, 0))
                g_scores.put(row, column, seen.select(pull, 0))
            fn.barrier()
            with fn.when(is_for_queries):
                own.add(self.side, g_scores.get, self.k_sheet.get)
            with fn.when(~is_for_queries):
                own.add(self.side, g_scores.transposed, self.q_sheet.get)
                values.add(self.side, self.weights.transposed, g_sheet.get)
            fn.barrier()
        for condition, results in ((is_for_queries, [(g_q, own)]), (~is_for_queries, [(g_k, own), (g_v, values)])):
            with fn.when(condition):
                for matrix, sums in results:
                    for row, column, total in sums:
                        self.write(matrix, first + row, column, total.get())


def emit_attention(frame: Frame, attend: Attention) -> Grid:
    """Write the body of a kernel of attention or of its gradient."""
    head = _Head(frame, attend)
    head.backward() if head.is_gradient else head.forward()
    return head.grid
