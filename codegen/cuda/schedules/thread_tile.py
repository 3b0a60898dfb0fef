"""The inner loop of GEMM and FlashAttention: a block multiplies matrices in shared memory, into its threads' registers.

    for k in range(K):
        b = B[k, the thread's columns]          loads from shared memory
        for i in the thread's rows:             unrolled
            a = A[i, k]
            for j in the thread's columns:      unrolled
                c[i, j] = fma(a, b[j], c[i, j])

The part of C that one thread holds is what CUTLASS calls a thread tile. Tensor cores are not used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gradkiln.codegen.cuda.emitter import Function, Reg, Variable
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.types import DType

# Reads a matrix, given a row and a column.
Reader = Callable[[Reg, Reg], Reg]
# One load from shared memory can take so many neighbours.
_VECTOR = 4


class ThreadShare(NamedTuple):
    """The `size` rows, or columns, that a thread has. It is at `place` among the `threads` that divide them."""

    size: int
    place: Reg
    threads: int

    def nth(self, number: Reg) -> Reg:
        """Return one of them. Threads take turns, if possible with a vector's worth at a time."""
        run = _VECTOR if self.size % _VECTOR == 0 else 1
        # The arithmetic on a constant is done here, and not in the kernel.
        index: Any = number if number.known is None else number.known
        turn, within_run = divmod(index, run)
        first = self.place * run
        offset: Reg | int = turn * (self.threads * run) + within_run
        return first + offset


class ThreadTile:
    """A thread's accumulators for a matrix C of `shape`, which a grid of `threads` divides. They start at 0.

    The threads must divide the rows evenly. A column beyond the last repeats it.
    """

    def __init__(self, fn: Function, dtype: DType, shape: tuple[int, int], threads: tuple[int, int]) -> None:
        self._fn = fn
        height, width = shape
        threads_down, threads_across = threads
        thread_row, thread_column = divmod(fn.thread, threads_across)
        self.rows = ThreadShare(height // threads_down, thread_row, threads_down)
        self.columns = ThreadShare(ceil_div(width, threads_across), thread_column, threads_across)
        self._row_indices = [self.rows.nth(fn.constant(i)) for i in range(self.rows.size)]
        self._column_indices = [self.columns.nth(fn.constant(j)) for j in range(self.columns.size)]
        self._columns_read = self._column_indices
        if width % threads_across:
            self._columns_read = [column.at_most(width - 1) for column in self._column_indices]
        zero = fn.constant(0, dtype)
        self._totals = [[fn.variable(zero) for _ in self._column_indices] for _ in self._row_indices]

    def add_product(self, a: Reader, b: Reader, k_length: int) -> None:
        """Emit C += A B."""
        with self._fn.loop(0, k_length) as k:
            b_elements = [b(k, column) for column in self._columns_read]
            for row, totals in zip(self._row_indices, self._totals, strict=True):
                a_element = a(row, k)
                for b_element, total in zip(b_elements, totals, strict=True):
                    total.add_product(a_element, b_element)

    def __iter__(self) -> Iterator[tuple[Reg, Reg, Variable]]:
        """Yield each accumulator after its row and column in C, row by row."""
        for row, totals in zip(self._row_indices, self._totals, strict=True):
            for column, total in zip(self._column_indices, totals, strict=True):
                yield row, column, total
