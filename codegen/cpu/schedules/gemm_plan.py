"""The decisions of the GEMM schedule: the register tile, the cache blocks, and whether to pack. It emits no code.

`gemm.py` sketches the loop nest that these numbers go into.

No choice here rests on a hint. The tile is one that suits every size, and the blocks are expressions in the sizes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gradkiln.codegen.cpu.dot_products import Factors
from gradkiln.codegen.cpu.schedules.microkernel import (
    MOST_ROWS_APART,
    RegisterTile,
    choose_tile,
    fitting_tiles,
    is_long_k_stride,
)
from gradkiln.codegen.cpu.target import Target
from gradkiln.codegen.loops.kernel import Access, Axes, Gemm
from gradkiln.codegen.loops.tiling import ceil_div, round_up
from gradkiln.ir.sizes import (
    Dim,
    exact_quotient,
    is_symbolic,
    maximum,
    minimum,
    possible,
    provable,
    symbols_of,
    upper_bound,
    value_at,
)
from gradkiln.ir.types import F32, Shape

# A KC x NR panel of B and the MC x NR partial sums of C share the L2 cache, and fit a thread's scratch memory.
MAX_KC = 1024
_MAX_MC = 512
# Up to this M there is one block of rows: each further block would pack every panel again.
_SINGLE_BLOCK_M = 384
# A panel of B that so few tiles read, or whose rows are at most so many bytes apart, is not worth packing.
_FEW_TILES = 2
_COMPACT_ROW_BYTES = 256
# Dot products beat packing for up to so many rows, if each row has so many terms to repay adding up the lanes.
_MOST_ROWS_OF_DOTS, _TERMS_PER_ROW_OF_DOTS = 24, 16
# With 16 registers they take two rows at a time, and are bound by their loads.
_MOST_ROWS_OF_NARROW_DOTS = 8
# The tile for a symbolic M or N is chosen for these, which most tiles divide.
_MANY_ROWS, _MANY_COLUMNS = 840, 1024
# A symbolic axis is not trusted to have more rows than this, if a fixed one can be tiled instead.
_TRUSTED_ROWS = 3
# If neither its rows nor its terms are neighbours, each element of a tile of A comes from another cache line.
_SCATTERED_SLOWDOWN = 1.5


class Dimension(NamedTuple):
    """M or N, which may consist of several axes of the domain, as the pixels of a batch of images do.

    Tiles are cut from the `tiled` axes: neighbours that the operand walks as if they were one, with one `stride`. The
    `outer` axes repeat that tiling.
    """

    outer: Axes
    tiled: Axes
    stride: Dim

    @staticmethod
    def ending_at(last: int, axes: Axes, accesses: Sequence[Access]) -> Dimension:
        """Tile the axis `last`, merged with as many of the `axes` just before it as an operand's `accesses` allow."""
        first = last
        while first - 1 in axes and all(x.strides[first - 1] == x.strides[first] * axes[first] for x in accesses):
            first -= 1
        tiled = {axis: axes[axis] for axis in range(first, last + 1)}
        outer = {axis: size for axis, size in axes.items() if axis not in tiled}
        return Dimension(outer, tiled, accesses[0].strides[last])

    @property
    def length(self) -> Dim:
        """The rows or columns that the tiled axes make."""
        return math.prod(self.tiled.values())

    @property
    def repeats(self) -> Dim:
        """The number of indices of the outer axes."""
        return math.prod(self.outer.values())


class KBlocking(NamedTuple):
    """How K is cut into blocks of at most `MAX_KC` terms.

    A block has one index of each axis of K before `axis`, and up to `lengths` indices of that and the later ones.
    `counts` has the number of blocks along each axis where there may be several, and along `axis`. For a plain matrix
    product K has one axis, and the one length is KC. An empty K has blocks too, which have no terms.
    """

    axis: int
    lengths: Shape
    counts: Axes

    @property
    def kc(self) -> Dim:
        """The terms in a whole block."""
        return math.prod(self.lengths)

    @property
    def blocks(self) -> Dim:
        """The number of blocks."""
        return math.prod(self.counts.values())


class Reading(Enum):
    """How a panel of B is read: from a packed copy, or where it lies, by the microkernel or in dot products."""

    PACKED = auto()
    IN_PLACE = auto()
    DOTS = auto()


class GemmPlan(NamedTuple):
    """The schedule of one GEMM. Each matrix of the batch has `m_tiles` x `n_panels` register tiles."""

    batch: Axes
    m: Dimension
    n: Dimension
    k: KBlocking
    tile: RegisterTile
    # The rows of every tile but the last, which are at most MR.
    height: Dim
    m_tiles: Dim
    n_panels: Dim
    # MC / MR: the tiles in a block of rows.
    tiles_per_block: Dim
    # The ways to read B that some sizes call for. The kernel chooses if there are two, and one of them is then packing.
    readings: frozenset[Reading]
    # The rows beyond those that are too few to repay packing. It is not positive if all are.
    spare_rows: Dim

    @property
    def packs_b(self) -> bool:
        """Whether B is packed at some sizes."""
        return Reading.PACKED in self.readings


def plan_gemm(gemm: Gemm, sizes: Shape, target: Target) -> GemmPlan:
    """Schedule a GEMM whose result spans a domain of these sizes."""
    axes = gemm.classify_axes(sizes)
    n = _choose_n(gemm, axes.n, target)
    m, tile = _choose_m_and_tile(gemm, axes.m, n, target)
    m_tiles = m.repeats * ceil_div(m.length, tile.mr)
    n_panels = n.repeats * ceil_div(n.length, tile.nr)
    # A tile chosen for no particular M shares the rows evenly, so that the last is not too short to be efficient.
    height = _even_length(m.length, tile.mr) if is_symbolic(m.length) else tile.mr
    k = _block_k(gemm.k_sizes, tile)
    readings, spare_rows = _choose_readings(gemm, m, n, tile, m_tiles, target)
    return GemmPlan(axes.batch, m, n, k, tile, height, m_tiles, n_panels, _block_m(m_tiles, tile), readings, spare_rows)


def _choose_n(gemm: Gemm, axes: Axes, target: Target) -> Dimension:
    """Vectors run along the last axis of the domain, so N is tiled there."""
    *earlier, last = axes
    n = Dimension.ending_at(last, axes, gemm.of_columns)
    if has_tail(axes[last], target.lanes(F32)):
        # If axes were merged, one vector of the epilogue would straddle two indices of the axis before.
        return Dimension({axis: axes[axis] for axis in earlier}, {last: axes[last]}, n.stride)
    return n


def has_tail(size: Dim, block: int) -> bool:
    """Whether a size may not be a multiple of `block`."""
    return exact_quotient(size, block) is None


def _least(size: Dim) -> int:
    """Return about the smallest that a size gets while there is work to do."""
    return value_at(size, {symbol: max(symbol.lowest, 1) for symbol in symbols_of(size)})


def _choose_m_and_tile(gemm: Gemm, axes: Axes, n: Dimension, target: Target) -> tuple[Dimension, RegisterTile]:
    """Try tiling M at each of its axes, with the best register tile for that, and take what needs the fewest cycles."""
    single_row = Dimension({}, {}, 0)
    options = [Dimension.ending_at(axis, axes, gemm.of_rows) for axis in reversed(axes)] or [single_row]
    columns = min(upper_bound(n.length), _MANY_COLUMNS) if is_symbolic(n.length) else n.length
    factors = Factors.of(gemm.words)

    def best_tile(m: Dimension) -> RegisterTile:
        if not is_symbolic(m.length):
            return choose_tile(target, gemm.dtype, m.length, columns, m.stride, factors)
        # Each height takes code, and a taller tile would gain little.
        rows = min(upper_bound(m.length), _MANY_ROWS)
        tiles = fitting_tiles(target, gemm.dtype, min(rows, MOST_ROWS_APART), m.stride, factors)
        return min(tiles, key=lambda tile: tile.cycles(rows, columns))

    def cycles_per_row(option: tuple[Dimension, RegisterTile]) -> float:
        m, tile = option
        rows = max(_least(m.length), _TRUSTED_ROWS) if is_symbolic(m.length) else m.length
        is_scattered = possible(m.stride != 1) and is_long_k_stride(gemm.a_k_strides[-1], gemm.dtype)
        return tile.cycles(rows, columns) / rows * (_SCATTERED_SLOWDOWN if is_scattered else 1)

    return min(((m, best_tile(m)) for m in options), key=cycles_per_row)


def _fewest_blocks(size: Dim, most: Dim) -> Dim:
    """Return how many blocks of up to `most` indices cover a size, and 1 if that is empty."""
    return 1 if provable(size <= most) else maximum(size - 1, 0) // most + 1


def _even_length(size: Dim, most: Dim) -> Dim:
    """Return the length, from 1 to `most`, that cuts a size into the fewest blocks of about equal length."""
    return _share(size, _fewest_blocks(size, most))


def _block_k(k_sizes: Shape, tile: RegisterTile) -> KBlocking:
    """Cut the outermost axis of K whose later axes fit a panel, into blocks of about equal length."""
    later = [math.prod(k_sizes[axis + 1 :]) for axis in range(len(k_sizes))]
    first = next(axis for axis, terms in enumerate(later) if possible(terms <= MAX_KC))
    counts = {axis: maximum(k_sizes[axis], 1) for axis in range(first)}
    lengths = []
    # With symbolic sizes, which axis that is shows only at run time. The others then get 1 index, or all.
    for axis in range(first, len(k_sizes)):
        size, most = k_sizes[axis], maximum(MAX_KC // maximum(later[axis], 1), 1)
        length, count = _even_length(size, most), _fewest_blocks(size, most)
        if first == len(k_sizes) - 1:
            # Packing transposes whole vectors along the last axis. `MAX_KC` is whole vectors, so no block goes empty.
            length = round_up(length, tile.lanes)
        lengths.append(length)
        if axis == first or possible(count > 1):
            counts[axis] = count
    return KBlocking(first, tuple(lengths), counts)


def _share(size: Dim, parts: Dim) -> Dim:
    """Return the largest of so many equal parts, and at least 1. The prover need not see that there is a part."""
    return maximum(size - 1, 0) // maximum(parts, 1) + 1


def _block_m(m_tiles: Dim, tile: RegisterTile) -> Dim:
    """Return the tiles in each block of MC rows, which are at least 1."""
    last_tile = maximum(m_tiles - 1, 0)
    # An even number of blocks gives each of two threads the rows that it wrote in the kernel before.
    pairs = (last_tile * tile.mr + tile.mr - 1) // (2 * _MAX_MC)
    further_blocks = minimum(2 * pairs + 1, last_tile // (_SINGLE_BLOCK_M // tile.mr + 1))
    return _share(last_tile + 1, further_blocks + 1)


def _choose_readings(
    gemm: Gemm, m: Dimension, n: Dimension, tile: RegisterTile, m_tiles: Dim, target: Target
) -> tuple[frozenset[Reading], Dim]:
    """Return the ways in which B may be read, and by how much M is too large for the one that does not pack."""
    rows_of_dots = min(
        upper_bound(gemm.k_sizes[-1]) // _TERMS_PER_ROW_OF_DOTS,
        _MOST_ROWS_OF_DOTS if target.registers > 16 else _MOST_ROWS_OF_NARROW_DOTS,
    )
    if n.stride == 1 and (is_symbolic(n.length) or n.length % tile.nr == 0 or n.length < tile.nr):
        # The microkernel can read B in place if its rows are contiguous and the panel has the width that it expects.
        is_compact = provable(abs(gemm.b_k_strides[-1]) * gemm.dtype.itemsize <= _COMPACT_ROW_BYTES)
        direct, spare = Reading.IN_PLACE, 0 if is_compact else m_tiles - _FEW_TILES
        may_pack, may_not_pack = possible(spare > 0) or is_symbolic(n.length), possible(spare <= 0)
    elif gemm.a_k_strides == gemm.b_k_strides == (1,) and not m.outer and rows_of_dots:
        # A symbolic N may have few columns, which call for dot products too.
        direct, spare = Reading.DOTS, m.length - rows_of_dots
        may_pack, may_not_pack = possible(spare > 0), possible(spare <= 0) or is_symbolic(n.length)
    else:
        return frozenset([Reading.PACKED]), 1
    return frozenset([Reading.PACKED] * may_pack + [direct] * may_not_pack), spare
