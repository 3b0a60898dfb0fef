"""The GEMM schedule: C = A B with a fused epilogue, for matrix products and convolutions alike.

A `contract` node becomes a `Gemm` value of the loop IR. `_choose_tiling` picks the sizes below, and the FMAs are in
`thread_tile.py`.

    for each matrix of the batch, and each BM x BN tile of C:     parallel: blocks, of up to 16 x 16 threads
        load the first A[BM, BK] and B[BK, BN] into registers     each thread takes a part
        for each block of BK terms:
            store the registers to shared memory; barrier
            load the next A[BM, BK] and B[BK, BN] into registers  which overlaps with the next line
            c += A[BM, BK] @ B[BK, BN]; barrier                   each thread has up to 8 x 8 of C in registers
        for each element of the thread's c:
            evaluate the epilogue and store

This is the hierarchy of block tile and thread tile, with software pipelining, that CUTLASS documents. M, N and K may
each be several axes, and every load computes its own address from them. So a convolution is an implicit GEMM, whose
patches are never copied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradkiln.codegen.cuda.context import Grid, KernelContext
from gradkiln.codegen.cuda.emitter import Function, Memory, Reg
from gradkiln.codegen.cuda.point import Point
from gradkiln.codegen.cuda.schedules.gemm_operands import GlobalMatrix, operands_of
from gradkiln.codegen.cuda.schedules.thread_tile import ThreadTile
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Gemm
from gradkiln.codegen.loops.tiling import ceil_div, next_power_of_two

# BM x BN, the largest first. The large tiles fit a thread's registers only with one 32-bit accumulator an element.
_LARGE_TILES = ((128, 128), (128, 64))
_SMALL_TILES = ((64, 64), (32, 64), (32, 32))
_MAX_THREADS_PER_SIDE = 16
# About as many blocks as a large device has multiprocessors.
_ENOUGH_BLOCKS = 128
# Rounding errors grow with the terms of one accumulator. With a longer K than this, each is emptied into a second one
# after every quarter of that many.
_LONG_K = 4096
# Padding that keeps the rows in shared memory aligned, and lets threads write a column to different banks.
_PADDING = 4


class _Tiling(NamedTuple):
    """A block computes `bm` x `bn` of C, `bk` terms at a time, with a grid of threads."""

    bm: int
    bn: int
    bk: int
    threads_down: int
    threads_across: int

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across


def _choose_tiling(matrices: int, m: int, n: int, k: int, tiles: Sequence[tuple[int, int]]) -> _Tiling:
    """Take the largest of `tiles` that still gives every multiprocessor a block, or else the smallest."""
    for height, width in tiles:
        bm = min(height, next_power_of_two(m))
        bn = min(width, next_power_of_two(n))
        if matrices * ceil_div(m, bm) * ceil_div(n, bn) >= _ENOUGH_BLOCKS:
            break
    # Each thread gets at least 2 x 2, if there is that much.
    threads_down = min(max(bm // 2, 1), _MAX_THREADS_PER_SIDE)
    threads_across = min(max(bn // 2, 1), _MAX_THREADS_PER_SIDE)
    # A thread's part of the next block of K waits in registers, so tall tiles and few threads take shorter blocks.
    bk = min(next_power_of_two(k), 8 if bm > 64 else 16, max(threads_down * threads_across, 4))
    return _Tiling(bm, bn, bk, threads_down, threads_across)


def _elements_of_thread(fn: Function, threads: int, outer: int, inner: int) -> Iterator[tuple[Reg, Reg]]:
    """Yield a thread's part of an `outer` x `inner` matrix, with neighbouring threads along `inner`.

    All three numbers are powers of two. Spare threads repeat the elements of others.
    """
    elements = outer * inner
    thread = fn.thread % elements if threads > elements else fn.thread
    row, column = divmod(thread, inner)
    for start in range(0, elements, threads):
        yield row + start // inner, column + start % inner


class _SharedTile:
    """A block's `size` rows of A, or columns of B, from `first` on. They pass through shared memory by blocks of K."""

    def __init__(self, matrix: Point, source: GlobalMatrix, first: Reg, size: int, tiling: _Tiling) -> None:
        self._fn = fn = matrix.ctx.fn
        self._source = source
        self._k = math.prod(source.k_axes.values())
        self._has_tail = self._k % tiling.bk != 0
        # Shared memory has a row for each k.
        self._row_stride = size + _PADDING
        self._shared = fn.shared(tiling.bk * self._row_stride, source.dtype)

        # The row or column, and the k, of each element that this thread moves. To coalesce, neighbouring threads
        # follow the shorter stride.
        if source.has_closer_terms:
            self._elements = list(_elements_of_thread(fn, tiling.threads, size, tiling.bk))
        else:
            self._elements = [(index, k) for k, index in _elements_of_thread(fn, tiling.threads, tiling.bk, size)]
        # Beyond the edge a tile repeats the last row or column, whose results are never stored.
        last = math.prod(source.axes.values()) - 1
        self._readers = [
            source.reader(matrix.at(unravel((first + index).at_most(last), source.axes))) for index, _ in self._elements
        ]
        self._registers = [fn.variable(fn.constant(0, source.dtype)) for _ in self._elements]

    def load_registers(self, first_k: Reg) -> None:
        """Load the thread's part of the block of K that starts at `first_k`, with zeros beyond the end of K."""
        for (_, k_in_block), read, register in zip(self._elements, self._readers, self._registers, strict=True):
            k = first_k + k_in_block
            indices = unravel(k.at_most(self._k - 1) if self._has_tail else k, self._source.k_axes)
            element = read(indices)
            register.set((k < self._k).select(element, 0) if self._has_tail else element)

    def store_shared(self) -> None:
        """Move what was loaded to shared memory."""
        for (index, k), register in zip(self._elements, self._registers, strict=True):
            self._shared.store(k * self._row_stride + index, register.get())

    def read(self, k: Reg, index: Reg) -> Reg:
        """Read shared memory, at a row of A or a column of B."""
        return self._shared.load(k * self._row_stride + index)


def emit_gemm(ctx: KernelContext, gemm: Gemm) -> Grid:
    """Write the body of a kernel whose anchor is `gemm`."""
    return _GemmEmitter(ctx, gemm).emit()


class _GemmEmitter:
    def __init__(self, ctx: KernelContext, gemm: Gemm) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.gemm = gemm
        self.axes = gemm.classify_axes(ctx.kernel.domain.sizes)
        self.matrices = math.prod(self.axes.batch.values())
        self.m = math.prod(self.axes.m.values())
        self.n = math.prod(self.axes.n.values())
        self.a, self.b = operands_of(gemm, self.axes)
        self.k = math.prod(self.a.k_axes.values())
        self.has_second_accumulators = self.k > _LONG_K and gemm.dtype.is_floating_point
        is_short_of_registers = self.has_second_accumulators or gemm.dtype.itemsize > 4
        tiles = _SMALL_TILES if is_short_of_registers else _LARGE_TILES + _SMALL_TILES
        self.tiling = _choose_tiling(self.matrices, self.m, self.n, self.k, tiles)

    def emit(self) -> Grid:
        gemm, tiling = self.gemm, self.tiling
        m_tiles = ceil_div(self.m, tiling.bm)
        n_tiles = ceil_div(self.n, tiling.bn)
        rest, n_tile = divmod(self.fn.block, n_tiles)
        matrix_number, m_tile = divmod(rest, m_tiles)
        matrix = Point(self.ctx, unravel(matrix_number, self.axes.batch))
        first_row = m_tile * tiling.bm
        first_column = n_tile * tiling.bn

        a = _SharedTile(matrix, self.a, first_row, tiling.bm, tiling)
        b = _SharedTile(matrix, self.b, first_column, tiling.bn, tiling)
        c = ThreadTile(self.fn, gemm.dtype, (tiling.bm, tiling.bn), (tiling.threads_down, tiling.threads_across))
        sums = self.main_loop(a, b, c)
        self.epilogue(matrix, first_row, first_column, c, sums)
        return Grid(self.matrices * m_tiles * n_tiles, tiling.threads)

    def main_loop(self, a: _SharedTile, b: _SharedTile, c: ThreadTile) -> Memory:
        """Emit the loop over K. Return the thread's elements of C, row by row, in memory that a loop can index."""
        fn, bk, dtype = self.fn, self.tiling.bk, self.gemm.dtype
        totals = [total for _, _, total in c]
        second_totals = [fn.variable(fn.constant(0, dtype)) for _ in totals] if self.has_second_accumulators else []
        a.load_registers(fn.constant(0))
        b.load_registers(fn.constant(0))
        with fn.loop(0, self.k, bk) as first_k:
            a.store_shared()
            b.store_shared()
            fn.barrier()
            next_k = first_k + bk
            with fn.when(next_k < self.k):
                if self.k > bk:
                    a.load_registers(next_k)
                    b.load_registers(next_k)
            c.add_product(lambda row, k: a.read(k, row), b.read, bk)
            fn.barrier()
            with fn.when((next_k % (_LONG_K // 4)).eq(0)):
                for second, total in zip(second_totals, totals, strict=False):
                    second.set(second.get() + total.get())
                    total.set(0)
        sums = fn.local(len(totals), dtype)
        for slot, total in enumerate(totals):
            sums.store(slot, total.get() + second_totals[slot].get() if second_totals else total.get())
        return sums

    def epilogue(self, matrix: Point, first_row: Reg, first_column: Reg, c: ThreadTile, sums: Memory) -> None:
        """Evaluate the rest of the kernel on the thread's elements, in loops, which keep one copy of its code."""
        fn, kernel = self.fn, self.ctx.kernel
        with fn.loop(0, c.rows.size) as i:
            row = first_row + c.rows.nth(i)
            with fn.when(row < self.m):
                row_point = matrix.at(unravel(row, self.axes.m))
                with fn.loop(0, c.columns.size) as j:
                    column = first_column + c.columns.nth(j)
                    with fn.when(column < self.n):
                        point = row_point.at(unravel(column, self.axes.n))
                        point.known[kernel.values.index(self.gemm)] = sums.load(i * c.columns.size + j)
                        point.store(kernel.stores)
