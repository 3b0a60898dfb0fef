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

The elements of A and B may be words of narrow factors, whose multiply-add is in `dot_products.py`.

A stride or a length that is not a number is a parameter of the function, so callers that differ only there share one.
Where the number of rows is not known either, the function has the loops above once for each height up to MR.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from gradkiln.codegen.cpu.dot_products import Factors, Halves, flip, has_instruction, multiply_add, needs_flip, passes
from gradkiln.codegen.cpu.emitter import Function, Variable, Vec
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.target import Target
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.sizes import Dim, is_symbolic, upper_bound
from gradkiln.ir.types import BOOL, I64, DType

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
# If the distance between the rows of A is a parameter, each row takes a general register, of which there are few.
MOST_ROWS_APART = 8

# A stride or a length: a number, or else a parameter of the microkernel.
Operand: TypeAlias = Vec | Dim


class RegisterTile(NamedTuple):
    """The shape of the block of C in registers: `mr` rows, each of so many `vectors` of `lanes` elements.

    If there are `factors`, each element of A and B is a word of those.
    """

    dtype: DType
    mr: int
    vectors: int
    lanes: int
    factors: Factors | None = None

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
    if tile.factors and not has_instruction(target, tile.factors):
        # Widening takes a mask, and integers are multiplied into a register of their own.
        spare = 1 if tile.dtype.is_floating_point and target.vector_bytes > 16 else 2
    elif tile.factors and needs_flip(target, tile.factors):
        accumulators, spare = accumulators + tile.vectors, 1
    if tile.factors and target.is_aarch64:
        # There LLVM loads the whole column of A before it multiplies.
        broadcast_of_a = tile.mr
    return accumulators + row_of_b + broadcast_of_a + spare <= target.registers


def fitting_tiles(
    target: Target, dtype: DType, m: int, a_row_stride: Dim, factors: Factors | None = None
) -> list[RegisterTile]:
    """Return the tiles of at most `m` rows that fit the registers, and whose rows of A fit the L1 cache together."""
    if is_symbolic(a_row_stride):
        max_mr = min(_CACHE_WAYS, MOST_ROWS_APART)
    else:
        max_mr = _MAX_MR if a_row_stride * dtype.itemsize % _CACHE_WAY_BYTES else _CACHE_WAYS
    heights, lanes = range(1, min(m, max_mr) + 1), target.lanes(dtype)
    widths = range(1, _MAX_VECTORS + 1)
    tiles = (RegisterTile(dtype, mr, vectors, lanes, factors) for vectors in widths for mr in heights)
    return [tile for tile in tiles if _fits_registers(tile, target)]


def choose_tile(
    target: Target, dtype: DType, m: int, n: int, a_row_stride: Dim, factors: Factors | None = None
) -> RegisterTile:
    """Return the tile that covers an `m` x `n` result in the fewest cycles, of all that fit the registers.

    For a large float32 result, MR x NR is often 6 x 16 with AVX2, and 6 x 64 with AVX-512.
    """
    return min(fitting_tiles(target, dtype, m, a_row_stride, factors), key=lambda tile: tile.cycles(m, n))


class Microkernel(NamedTuple):
    """The shape of a microkernel and of its operands. Strides count elements, and rows of B and C are contiguous.

    K may have several axes. The first gets its length with each call, and the others have `inner_k_sizes`. Only the
    first `columns` of the tile's NR are read from B and written to C.
    """

    tile: RegisterTile
    columns: Operand
    a_row_stride: Operand
    c_row_stride: Operand
    a_k_strides: tuple[Operand, ...]
    b_k_strides: tuple[Operand, ...]
    inner_k_sizes: tuple[Operand, ...] = ()

    def with_rows(self, mr: int) -> Microkernel:
        """Return the microkernel for a tile of fewer rows, at the lower edge of C."""
        return self._replace(tile=self.tile._replace(mr=mr))


def _with_parameters(kernel: Microkernel, replace: Callable[[Any], Any]) -> Microkernel:
    """Replace each stride and length that is not a number, in the order of the function's parameters."""

    def replaced(operand: Any) -> Any:
        if isinstance(operand, tuple):
            return tuple(map(replaced, operand))
        return operand if isinstance(operand, int) else replace(operand)

    return Microkernel(kernel.tile, *map(replaced, kernel[1:]))


class Prefetch(NamedTuple):
    """Memory that a microkernel prefetches for later: each step along K asks for some `lines`, and moves by `step`."""

    start: Pointer
    step: Operand
    lines: Dim


class Wishes(NamedTuple):
    """A list of so many addresses in memory. A microkernel prefetches one in each step along K, while they last.

    Asked for all at once, they would fill the core's queue of misses, and the arithmetic would wait behind them.
    """

    addresses: Pointer
    length: Vec


class _Variant(NamedTuple):
    """What a microkernel's function must be ready for. It prefetches one line a step at least, if `lines_vary`."""

    may_accumulate: bool
    has_every_height: bool
    most_lines: int
    lines_vary: bool
    has_wishes: bool


_PARAMS = ("ptr", "ptr", "ptr", "ptr", "i64", "i64", "i1")


def call_microkernel(
    kernel: Microkernel,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    k_length: Vec,
    accumulate: Vec | None = None,
    prefetch: Prefetch | None = None,
    rows: Vec | None = None,
    wishes: Wishes | None = None,
) -> None:
    """Emit C = A B for one tile, or C += A B if the flag `accumulate` is true at run time.

    With `rows`, which is from 1 to MR, the tile has only so many.
    """
    fn = c.fn
    prefetch = prefetch or Prefetch(c, step=0, lines=0)
    most_lines = upper_bound(prefetch.lines)
    variant = _Variant(accumulate is not None, rows is not None, most_lines, is_symbolic(prefetch.lines), bool(wishes))
    extra = [] if rows is None else [rows]
    if variant.lines_vary:
        extra.append(fn.integer(prefetch.lines))
    if wishes:
        extra += [wishes.addresses.address(), (wishes.addresses + wishes.length).address()]
    fixed = _with_parameters(kernel, lambda operand: extra.append(fn.integer(operand)))
    helper = fn.module.helper("multiply", (*_PARAMS, *["i64"] * len(extra)), _write_microkernel, fixed, variant)
    accumulate = accumulate or fn.constant(False, BOOL)
    fn.call(helper, a, b, c, prefetch.start, k_length, fn.integer(prefetch.step), accumulate, *extra)


# The mask, if it needs one, of each vector in a row of the tile, by the vector's first column.
_Masks = dict[int, Vec | None]
# The vector registers of the tile, by row and first column.
_Accumulators = dict[tuple[int, int], Variable]


def _write_microkernel(fn: Function, fixed: Microkernel, variant: _Variant) -> None:
    extra = (Vec(fn, f"%a{number}", I64) for number in itertools.count(len(_PARAMS)))
    rows = next(extra) if variant.has_every_height else None
    needs_every_line = next(extra) > 1 if variant.lines_vary else None
    grant = functools.partial(_grant_wish, fn.variable(next(extra)), next(extra)) if variant.has_wishes else None
    kernel = _with_parameters(fixed, lambda _: next(extra))
    a, b, c, upcoming = (Pointer(fn, f"%a{number}", kernel.tile.dtype) for number in range(4))
    accumulate = Vec(fn, "%a6", BOOL) if variant.may_accumulate else None
    prefetch = Prefetch(upcoming, Vec(fn, "%a5", I64), variant.most_lines)
    operands = a, b, c, Vec(fn, "%a4", I64), accumulate, prefetch, grant, needs_every_line
    if rows is None:
        inline_microkernel(kernel, *operands)
        return
    for height in range(kernel.tile.mr, 0, -1):
        with fn.when(rows.eq(height)):
            inline_microkernel(kernel.with_rows(height), *operands)
            fn.leave()


def inline_microkernel(
    kernel: Microkernel,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    k_length: Vec,
    accumulate: Vec | None,
    prefetch: Prefetch | None,
    interlude: Callable[[], None] | None,
    needs_every_line: Vec | None = None,
) -> None:
    """Emit the microkernel in place. `interlude` emits other work, which each step along K does too."""
    fn, tile = c.fn, kernel.tile
    masks: _Masks = {}
    for column in range(0, kernel.columns if isinstance(kernel.columns, int) else tile.nr, tile.lanes):
        remaining = kernel.columns - column
        is_whole = isinstance(remaining, int) and remaining >= tile.lanes
        masks[column] = None if is_whole else fn.first_lanes(remaining, tile.lanes)
    zeros = fn.constant(0, tile.dtype, tile.lanes)
    sums = {(row, column): fn.variable(zeros) for row in range(tile.mr) for column in masks}
    # What flipping A adds to each row is the sum that it gives a row of zeros.
    flips = tile.factors is not None and needs_flip(fn.module.target, tile.factors)
    excess = {column: fn.variable(zeros) for column in masks if flips}

    prefetch = prefetch or Prefetch(c, step=0, lines=0)
    prefetch_steps = [prefetch.step]
    for size in reversed(kernel.inner_k_sizes):
        prefetch_steps.insert(0, prefetch_steps[0] * size)
    for number, halves in enumerate(passes(fn.module.target, tile.factors)):
        column_of_a, row_of_b, upcoming = a, b, prefetch.start
        lines = 0 if number else upper_bound(prefetch.lines)
        with contextlib.ExitStack() as k_loops:
            for axis, size in enumerate((k_length, *kernel.inner_k_sizes)):
                k = k_loops.enter_context(fn.loop(0, size))
                column_of_a += k * kernel.a_k_strides[axis]
                row_of_b += k * kernel.b_k_strides[axis]
                if lines:
                    upcoming += k * prefetch_steps[axis]
            if lines:
                _prefetch_lines(upcoming, lines, needs_every_line)
            if interlude:
                interlude()
            _rank_one_update(kernel, column_of_a, row_of_b, sums, excess, masks, halves)
    if flips:
        for (_, column), total in sums.items():
            total.set(total.get() - excess[column].get())

    def address_in_c(row: int, column: int) -> Pointer:
        return c + (kernel.c_row_stride * row + column)

    if accumulate is not None:
        # Adding the earlier sum last, instead of starting from it, keeps each chain of roundings short.
        with fn.when(accumulate):
            for (row, column), total in sums.items():
                total.set(total.get() + address_in_c(row, column).load(tile.lanes, masks[column]))
    for (row, column), total in sums.items():
        address_in_c(row, column).store(total.get(), masks[column])


def _prefetch_lines(start: Pointer, most: int, needs_every_line: Vec | None) -> None:
    start.prefetch()
    with contextlib.nullcontext() if needs_every_line is None else start.fn.when(needs_every_line):
        for line in range(1, most):
            (start + line * CACHE_LINE // start.dtype.itemsize).prefetch()


def _grant_wish(place: Variable, end: Vec) -> None:
    """Prefetch the address that is listed at `place`, and move on, unless the list has ended."""
    with end.fn.when(place.get() < end):
        Pointer.at(Pointer.at(place.get(), I64).load(), I64).prefetch()
        place.set(place.get() + I64.itemsize)


def is_long_k_stride(stride: Operand, dtype: DType) -> bool:
    """Whether a microkernel prefetches an A whose terms lie so far apart. It must, for all it knows of a parameter."""
    return not isinstance(stride, int) or stride * dtype.itemsize >= _LONG_K_STRIDE_BYTES


def _rank_one_update(
    kernel: Microkernel,
    a: Pointer,
    b: Pointer,
    sums: _Accumulators,
    excess: dict[int, Variable],
    masks: _Masks,
    halves: Halves,
) -> None:
    """Add the outer product of the column of A at `a` and the row of B at `b` to the tile."""
    tile = kernel.tile
    a_k_stride = kernel.a_k_strides[-1]
    if is_long_k_stride(a_k_stride, tile.dtype):
        (a + (a_k_stride * _A_PREFETCH_DISTANCE + (tile.mr - 1))).prefetch(near=True)
    b_vectors = {column: (b + column).load(tile.lanes, mask) for column, mask in masks.items()}
    factors = tile.factors.flipped() if tile.factors and excess else tile.factors

    def add(a_element: Vec, totals: dict[int, Variable]) -> None:
        a_element = flip(a_element) if excess else a_element
        for column, total in totals.items():
            total.set(multiply_add(total.get(), a_element, b_vectors[column], factors, halves))

    for row in range(tile.mr):
        add((a + kernel.a_row_stride * row).load().splat(tile.lanes), {column: sums[row, column] for column in masks})
    if excess:
        add(a.fn.constant(0, tile.dtype, tile.lanes), excess)
