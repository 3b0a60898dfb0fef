"""The decisions of the GEMM schedule: the register tile, the cache blocks, and whether to pack. It emits no code.

`gemm.py` sketches the loop nest that these numbers go into.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.codegen.cpu.schedules.microkernel import Microkernel, RegisterTile, choose_tile
from gradkiln.codegen.cpu.target import Target
from gradkiln.codegen.loops.kernel import Axes, Gemm
from gradkiln.codegen.loops.tiling import ceil_div, round_up
from gradkiln.ir.layout import dense
from gradkiln.ir.types import F32, Shape

# A KC x NR panel of B and the MC x NR partial sums of C share the L2 cache, and fit a thread's scratch memory.
MAX_KC = 1024
_MAX_MC = 512
# Up to this M there is one block of rows: each further block would pack every panel again.
_SINGLE_BLOCK_M = 256
# A panel of B that so few tiles read, or whose rows are at most so many bytes apart, is not worth packing.
_FEW_TILES = 2
_COMPACT_ROW_BYTES = 256


class Dimension(NamedTuple):
    """M or N, which may consist of several axes of the domain, as the pixels of a batch of images do.

    Tiles are cut from the `tiled` axes: neighbours that the operand walks as if they were one, with one `stride`. The
    `outer` axes repeat that tiling.
    """

    outer: Axes
    tiled: Axes
    stride: int

    @staticmethod
    def ending_at(last: int, axes: Axes, strides: Sequence[int]) -> Dimension:
        """Tile the axis `last`, merged with as many of the `axes` just before it as an operand's `strides` allow."""
        first = last
        while first - 1 in axes and strides[first - 1] == strides[first] * axes[first]:
            first -= 1
        tiled = {axis: axes[axis] for axis in range(first, last + 1)}
        outer = {axis: size for axis, size in axes.items() if axis not in tiled}
        return Dimension(outer, tiled, strides[last])

    @property
    def length(self) -> int:
        """The rows or columns that the tiled axes make."""
        return math.prod(self.tiled.values())

    @property
    def repeats(self) -> int:
        """The number of indices of the outer axes."""
        return math.prod(self.outer.values())


class KBlocking(NamedTuple):
    """How K is cut into blocks of KC terms.

    A block has one index of each axis of K before `axis`, up to `length` indices of that, and all of the later axes,
    whose sizes are `inner`. `counts` has the number of blocks along `axis` and the axes before it. For a plain matrix
    product K has one axis, `inner` is empty, and `length` is KC.
    """

    axis: int
    length: int
    inner: Shape
    counts: Axes

    @property
    def kc(self) -> int:
        """The terms in a whole block."""
        return self.length * math.prod(self.inner)

    @property
    def blocks(self) -> int:
        """The number of blocks."""
        return math.prod(self.counts.values())


class GemmPlan(NamedTuple):
    """The schedule of one GEMM. Each matrix of the batch has `m_tiles` x `n_panels` register tiles."""

    batch: Axes
    m: Dimension
    n: Dimension
    k: KBlocking
    tile: RegisterTile
    m_tiles: int
    n_panels: int
    # MC / MR: the tiles in a block of rows.
    tiles_per_block: int
    packs_b: bool
    microkernel: Microkernel


def plan_gemm(gemm: Gemm, sizes: Shape, target: Target) -> GemmPlan:
    """Schedule a GEMM whose result spans a domain of these sizes."""
    axes = gemm.classify_axes(sizes)
    n = _choose_n(gemm, axes.n, target)
    m, tile = _choose_m_and_tile(gemm, axes.m, n, target)
    k = _block_k(gemm.k_sizes, tile)
    m_tiles = m.repeats * ceil_div(m.length, tile.mr)
    n_panels = n.repeats * ceil_div(n.length, tile.nr)
    tiles_per_block = ceil_div(m_tiles, _row_blocks(m_tiles, tile))
    packs_b = _should_pack_b(gemm, n, tile, m_tiles)
    microkernel = Microkernel(
        tile,
        columns=tile.nr if packs_b else min(tile.nr, n.length),
        a_row_stride=m.stride,
        c_row_stride=tile.nr,
        a_k_strides=gemm.a_k_strides[k.axis :],
        b_k_strides=dense((k.length, *k.inner, tile.nr)).strides[:-1] if packs_b else gemm.b_k_strides[k.axis :],
        inner_k_sizes=k.inner,
    )
    return GemmPlan(axes.batch, m, n, k, tile, m_tiles, n_panels, tiles_per_block, packs_b, microkernel)


def _choose_n(gemm: Gemm, axes: Axes, target: Target) -> Dimension:
    """Vectors run along the last axis of the domain, so N is tiled there."""
    *earlier, last = axes
    n = Dimension.ending_at(last, axes, gemm.b.strides)
    if axes[last] % target.lanes(F32):
        # If axes were merged, one vector of the epilogue would straddle two indices of the axis before.
        return Dimension({axis: axes[axis] for axis in earlier}, {last: axes[last]}, n.stride)
    return n


def _choose_m_and_tile(gemm: Gemm, axes: Axes, n: Dimension, target: Target) -> tuple[Dimension, RegisterTile]:
    """Try tiling M at each of its axes, with the best register tile for that, and take what needs the fewest cycles."""
    single_row = Dimension({}, {}, 0)
    options = [Dimension.ending_at(axis, axes, gemm.a.strides) for axis in reversed(axes)] or [single_row]
    tiled = [(m, choose_tile(target, gemm.dtype, m.length, n.length, m.stride)) for m in options]

    def cycles(option: tuple[Dimension, RegisterTile]) -> float:
        m, tile = option
        return tile.cycles(m.length, n.length) * m.repeats

    return min(tiled, key=cycles)


def _block_k(k_sizes: Shape, tile: RegisterTile) -> KBlocking:
    """Cut the outermost axis of K whose later axes fit a panel, into blocks of about equal length."""
    axis = next(axis for axis in range(len(k_sizes)) if math.prod(k_sizes[axis + 1 :]) <= MAX_KC)
    inner = k_sizes[axis + 1 :]
    fewest_blocks = ceil_div(k_sizes[axis], MAX_KC // math.prod(inner))
    length = ceil_div(k_sizes[axis], fewest_blocks)
    if not inner:
        # Packing transposes whole vectors along the last axis.
        length = round_up(length, tile.lanes)
    counts = (*k_sizes[:axis], ceil_div(k_sizes[axis], length))
    return KBlocking(axis, length, inner, dict(enumerate(counts)))


def _row_blocks(m_tiles: int, tile: RegisterTile) -> int:
    """Return into how many blocks of MC rows M is cut."""
    rows = m_tiles * tile.mr
    if rows <= _SINGLE_BLOCK_M + tile.mr:
        return 1
    # An even number of blocks gives each of two threads the rows that it wrote in the kernel before.
    return round_up(ceil_div(rows, _MAX_MC), 2)


def _should_pack_b(gemm: Gemm, n: Dimension, tile: RegisterTile, m_tiles: int) -> bool:
    """The microkernel can read B in place if its rows are contiguous and all its panels are equally wide."""
    has_equal_panels = n.length % tile.nr == 0 or n.length < tile.nr
    if n.stride != 1 or not has_equal_panels:
        return True
    is_compact = abs(gemm.b_k_strides[-1]) * gemm.dtype.itemsize <= _COMPACT_ROW_BYTES
    return m_tiles > _FEW_TILES and not is_compact
