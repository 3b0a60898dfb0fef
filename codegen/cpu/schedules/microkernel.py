"""The GEMM microkernel, which multiplies into an MR x NR tile of C that stays in registers, and the choice of tile.

    c = MR x NR zeros                            in MR * NR / lanes vector registers
    for k in range(kc):                          one loop for each axis of K
        b = B[k, 0:NR]                           NR / lanes vector loads
        for i in range(MR):                      unrolled
            c[i] = fma(broadcast(A[i, k]), b, c[i])
    C[0:MR, 0:NR] = c                            plus what C held, if asked to accumulate

This is the sequence of rank-1 updates of BLIS (Van Zee and van de Geijn, "BLIS: A Framework for Rapidly Instantiating
BLAS Functionality", 2015). Unlike there, it is generated for each tile and set of strides, and A may have any strides.
GEMM and FlashAttention both call it. In LLVM text its functions are named `multiply`.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Function, Variable, Vec
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.target import Target
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.types import BOOL, I64, DType, Shape

# The model of a core: it starts two FMAs and two loads a cycle, and an FMA takes four cycles.
FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
# Loads mostly hide behind the FMAs. This small charge for each favours the tile that has fewer.
_CYCLES_PER_HIDDEN_LOAD = 1 / 16
_MAX_MR = 16
_MAX_VECTORS = 5
# Rows of A that lie a multiple of this apart compete for one set of the L1 cache, which has only so many ways.
_CACHE_WAY_BYTES = 2048
_CACHE_WAYS = 8
# The hardware does not prefetch a transposed A whose stride along K is this long. We do, so many iterations ahead.
_LONG_K_STRIDE_BYTES = 256
_A_PREFETCH_DISTANCE = 12


class RegisterTile(NamedTuple):
    """The shape of the block of C in registers: `mr` rows, each of so many `vectors` of `lanes` elements."""

    dtype: DType
    mr: int
    vectors: int
    lanes: int

    @property
    def nr(self) -> int:
        """The columns of the tile, and so of a panel of B."""
        return self.vectors * self.lanes

    def cycles(self, m: int, n: int) -> float:
        """Estimate the time for one step along K of an `m` x `n` matrix that is covered with such tiles.

        The last tile of a column has only the rows that remain, but the last of a row costs as much as a whole one.
        """
        whole_tiles, last_rows = divmod(m, self.mr)
        column_of_tiles = whole_tiles * self._update_cycles(self.mr)
        if last_rows:
            column_of_tiles += self._update_cycles(last_rows)
        return column_of_tiles * ceil_div(n, self.nr)

    def _update_cycles(self, rows: int) -> float:
        """A rank-1 update is bound by its FMAs, by its loads, or by waiting for the update before."""
        fmas = rows * self.vectors
        loads = rows + self.vectors
        return max(fmas / FMAS_PER_CYCLE, loads / _LOADS_PER_CYCLE, _FMA_LATENCY) + loads * _CYCLES_PER_HIDDEN_LOAD


def _fits_registers(tile: RegisterTile, target: Target) -> bool:
    accumulators = tile.mr * tile.vectors
    row_of_b = tile.vectors
    broadcast_of_a = 1
    # The targets with 16 registers need a spare one: they have no mask registers, and the oldest has no FMA.
    spare = 1 if target.registers <= 16 else 0
    return accumulators + row_of_b + broadcast_of_a + spare <= target.registers


def choose_tile(target: Target, dtype: DType, m: int, n: int, a_row_stride: int) -> RegisterTile:
    """Return the tile that covers an `m` x `n` result in the fewest cycles, of all that fit the registers.

    For a large float32 result, MR x NR is often 6 x 16 with AVX2, and 6 x 64 with AVX-512.
    """
    rows_conflict = a_row_stride * dtype.itemsize % _CACHE_WAY_BYTES == 0
    max_mr = min(m, _CACHE_WAYS if rows_conflict else _MAX_MR)
    lanes = target.lanes(dtype)
    candidates = [
        RegisterTile(dtype, mr, vectors, lanes) for vectors in range(1, _MAX_VECTORS + 1) for mr in range(1, max_mr + 1)
    ]
    return min((tile for tile in candidates if _fits_registers(tile, target)), key=lambda tile: tile.cycles(m, n))


class Microkernel(NamedTuple):
    """All that is fixed in one generated microkernel. Strides count elements, and rows of B and C are contiguous.

    K may have several axes. The first gets its length at run time, and the others have `inner_k_sizes`. Only the first
    `columns` of the tile's NR are read from B and written to C.
    """

    tile: RegisterTile
    columns: int
    a_row_stride: int
    c_row_stride: int
    a_k_strides: Shape
    b_k_strides: Shape
    inner_k_sizes: Shape = ()

    def with_rows(self, mr: int) -> Microkernel:
        """Return the microkernel for a tile of fewer rows, at the lower edge of C."""
        return self._replace(tile=self.tile._replace(mr=mr))


class Prefetch(NamedTuple):
    """Memory that a microkernel prefetches for later: each step along K asks for some `lines`, and moves by `step`."""

    start: Pointer
    step: Vec | int
    lines: int


def call_microkernel(
    kernel: Microkernel,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    k_length: Vec,
    accumulate: Vec | None = None,
    prefetch: Prefetch | None = None,
) -> None:
    """Emit C = A B for one tile, or C += A B if the flag `accumulate` is true at run time."""
    fn = c.fn
    may_accumulate = accumulate is not None
    prefetch = prefetch or Prefetch(c, step=0, lines=0)
    params = ("ptr", "ptr", "ptr", "ptr", "i64", "i64", "i1")
    name = fn.module.helper("multiply", params, _write_microkernel, kernel, may_accumulate, prefetch.lines)
    fn.call(name, a, b, c, prefetch.start, k_length, fn.integer(prefetch.step), accumulate or fn.constant(False, BOOL))


# The mask, if it needs one, of each vector in a row of the tile, by the vector's first column.
_Masks = dict[int, Vec | None]
# The vector registers of the tile, by row and first column.
_Accumulators = dict[tuple[int, int], Variable]


def _write_microkernel(fn: Function, kernel: Microkernel, may_accumulate: bool, prefetch_lines: int) -> None:
    tile = kernel.tile
    a, b, c, upcoming = (Pointer(fn, f"%a{number}", tile.dtype) for number in range(4))
    k_length = Vec(fn, "%a4", I64)
    prefetch_step = Vec(fn, "%a5", I64)
    accumulate = Vec(fn, "%a6", BOOL)

    masks: _Masks = {}
    for column in range(0, kernel.columns, tile.lanes):
        remaining = kernel.columns - column
        masks[column] = fn.first_lanes(remaining, tile.lanes) if remaining < tile.lanes else None
    zeros = fn.constant(0, tile.dtype, tile.lanes)
    sums = {(row, column): fn.variable(zeros) for row in range(tile.mr) for column in masks}

    k_sizes: tuple[Vec | int, ...] = (k_length, *kernel.inner_k_sizes)
    with contextlib.ExitStack() as k_loops:
        for axis, size in enumerate(k_sizes):
            k = k_loops.enter_context(fn.loop(0, size))
            a += k * kernel.a_k_strides[axis]
            b += k * kernel.b_k_strides[axis]
            if prefetch_lines:
                upcoming += k * (prefetch_step * math.prod(kernel.inner_k_sizes[axis:]))
        for line in range(prefetch_lines):
            (upcoming + line * CACHE_LINE // tile.dtype.itemsize).prefetch()
        _rank_one_update(kernel, a, b, sums, masks)

    def address_in_c(row: int, column: int) -> Pointer:
        return c + (row * kernel.c_row_stride + column)

    if may_accumulate:
        # Adding the earlier sum last, instead of starting from it, keeps each chain of roundings short.
        with fn.when(accumulate):
            for (row, column), total in sums.items():
                total.set(total.get() + address_in_c(row, column).load(tile.lanes, masks[column]))
    for (row, column), total in sums.items():
        address_in_c(row, column).store(total.get(), masks[column])


def _rank_one_update(kernel: Microkernel, a: Pointer, b: Pointer, sums: _Accumulators, masks: _Masks) -> None:
    """Add the outer product of the column of A at `a` and the row of B at `b` to the tile."""
    tile = kernel.tile
    a_k_stride = kernel.a_k_strides[-1]
    if a_k_stride * tile.dtype.itemsize >= _LONG_K_STRIDE_BYTES:
        (a + (_A_PREFETCH_DISTANCE * a_k_stride + tile.mr - 1)).prefetch(near=True)
    b_vectors = {column: (b + column).load(tile.lanes, mask) for column, mask in masks.items()}
    for row in range(tile.mr):
        a_element = (a + row * kernel.a_row_stride).load().splat(tile.lanes)
        for column, b_vector in b_vectors.items():
            total = sums[row, column]
            total.set(a_element.fma(b_vector, total.get()))
