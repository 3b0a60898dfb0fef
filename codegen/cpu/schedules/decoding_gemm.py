"""The schedule of a GEMM whose B is narrow: 16-bit floats, or codes with scales for groups of terms.

B is moved as a matrix of 32-bit words, whatever they hold. The tiles, the tasks and the epilogue are those of
`gemm.py`, and this is the macrokernel:

    for each block of KC terms, which are whole groups:
        pack the words of B[KC, NR], unless they lie in panels        a frozen weight does
        put the block's scales and zero points into a table           as 32-bit numbers, in scratch memory
        if there are few rows:
            sums += A @ B, decoding in registers                      bound by reading B from memory
        else:
            decode the block into scratch memory                      to float32, or to bytes if A is int8
            for each tile: sums[tile] += A[MR, KC] @ B[KC, NR]        while the next block is prefetched
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, Work
from gradkiln.codegen.cpu.decoder import Format, widened
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer, StridedMatrix
from gradkiln.codegen.cpu.schedules.decoding_kernels import Block, Rows, Words, decode_panel, multiply_block
from gradkiln.codegen.cpu.schedules.gemm_plan import MAX_KC, Dimension, KBlocking, plan_gemm
from gradkiln.codegen.cpu.schedules.gemm_tiles import Tile, TileLoops
from gradkiln.codegen.cpu.schedules.microkernel import Microkernel, Prefetch, call_microkernel
from gradkiln.codegen.cpu.schedules.packing import Panel, pack
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Decoding, Gemm, Table
from gradkiln.codegen.loops.scalar import cast
from gradkiln.codegen.loops.tiling import block_lengths, ceil_div
from gradkiln.ir.ops.products import WORD_BYTES
from gradkiln.ir.sizes import Dim, is_symbolic, maximum, possible, upper_bound
from gradkiln.ir.types import F32, I32

# Up to so many rows decode in registers.
_FEW_ROWS = 4


def emit_decoding_gemm(ctx: KernelContext, gemm: Gemm, decoding: Decoding) -> Work:
    """Write the body of a kernel whose anchor is `gemm`, which has this `decoding`."""
    return _DecodingEmitter(ctx, gemm, decoding).emit()


def _block_groups(gemm: Gemm, terms_per_word: int) -> KBlocking:
    """Cut each run of groups into the fewest blocks, of about equal length."""
    *outer, groups, words = gemm.k_sizes
    count = ceil_div(groups, MAX_KC // (words * terms_per_word))
    length = ceil_div(groups, count)
    return KBlocking(len(outer), (length, words), dict(enumerate([*outer, ceil_div(groups, length)])))


def _stride(table: Table, dimension: Dimension) -> Dim:
    return table.access.strides[max(dimension.tiled)] if dimension.tiled else 0


class _Place(NamedTuple):
    """A block of a panel. `point` has the panel's outer indices, and `k` those of the block's first group."""

    point: Point
    first_column: Vec
    columns: Vec
    k: dict[int, Vec]
    groups: Vec


class _DecodingEmitter(TileLoops):
    def __init__(self, ctx: KernelContext, gemm: Gemm, decoding: Decoding) -> None:
        format = Format(ctx.kernel.params[gemm.b.param], decoding.bits)
        plan = plan_gemm(gemm, ctx.kernel.domain.sizes, ctx.target)._replace(k=_block_groups(gemm, format.terms))
        super().__init__(ctx, gemm, plan)
        self.decoding, tile = decoding, plan.tile
        unit = WORD_BYTES // format.dtype.itemsize
        self.column_stride, self.word_stride = plan.n.stride // unit, gemm.b_k_strides[-1] // unit
        self.is_in_place = self.column_stride == 1 and plan.n.length % tile.nr == 0
        stride = self.word_stride if self.is_in_place else tile.nr
        zero = None if decoding.zeros else decoding.zero
        self.words = Words(format, tile, gemm.k_sizes[-1], stride, zero, for_integers=bool(decoding.a_tables))
        a_strides = ((_stride(table, plan.m), table.k_strides[-1]) for table in decoding.a_tables)
        self.rows = Rows(plan.m.stride, *a_strides)
        # Scratch memory holds the decoded panel, the packed words with rows to spare, the table, and then the sums.
        self.decoded = ctx.scratch.as_type(F32)
        self.packed = (self.decoded + plan.k.kc * self.words.steps * tile.nr).as_type(I32)
        self.table = (self.packed + (0 if self.is_in_place else plan.k.kc + tile.lanes) * tile.nr).as_type(F32)
        self.sums = self.table + (plan.k.lengths[0] * self.words.table_stride if decoding.scales else 0)

    def place(self, matrix: Point, panel: Vec, k_number: Vec) -> _Place:
        plan, nr = self.plan, self.plan.tile.nr
        point, first_column = self.locate(matrix, plan.n, panel, nr, nr)
        k = unravel(k_number, plan.k.counts)
        k[plan.k.axis] *= plan.k.lengths[0]
        groups = (self.gemm.k_sizes[plan.k.axis] - k[plan.k.axis]).at_most(plan.k.lengths[0])
        # The panel after the last, which is only prefetched, has no columns.
        return _Place(point, first_column, (plan.n.length - first_column).at_most(nr).at_least(0), k, groups)

    @staticmethod
    def address(table: Table, point: Point, dimension: Dimension, first: Vec, place: _Place) -> Pointer:
        """Return where a block of K starts in an operand, for the `first` row or column of a tile."""
        along_k = sum(index * table.k_strides[axis] for axis, index in place.k.items())
        return point.address(table.access) + (first * _stride(table, dimension) + along_k)

    def of_panel(self, table: Table, place: _Place) -> Pointer:
        return self.address(table, place.point, self.plan.n, place.first_column, place)

    def words_at(self, place: _Place) -> Pointer:
        return self.of_panel(Table(self.gemm.b, self.gemm.b_k_strides), place).as_type(I32)

    def macrokernel(self, matrix: Point, panel: Vec, first_tile: Vec, count: Vec) -> None:
        fn, plan = self.fn, self.plan
        few, all_rows = min(_FEW_ROWS, plan.tile.mr), plan.m.length * plan.m.repeats
        with fn.loop(0, plan.k.blocks) as k_number:
            place = self.place(matrix, panel, k_number)
            carry, next_k_number = divmod(k_number + 1, plan.k.blocks)
            following = self.place(matrix, panel + carry, next_k_number)
            block = self.read(place, following)
            is_many = fn.integer(all_rows) > few
            if possible(all_rows > few):
                with fn.when(is_many):
                    decode_panel(block, self.decoded)
            with fn.loop(0, count) as index:
                point, first_row = self.locate(place.point, plan.m, first_tile + index, plan.tile.mr, plan.height)
                rows = (plan.m.length - first_row).at_most(plan.height)
                of_a = Table(self.gemm.a, self.gemm.a_k_strides), *self.decoding.a_tables
                a = [self.address(table, point, plan.m, first_row, place) for table in of_a]
                # With one block of K, each tile is finished at once, and all can use the same memory.
                sums = self.sums + index * (plan.tile.mr * plan.tile.nr if plan.k.blocks > 1 else 0)
                if possible(all_rows <= few):
                    with fn.when(~is_many):
                        streamed = block._replace(
                            words=self.words._replace(are_streamed=self.is_in_place and self.word_stride != 0)
                        )
                        multiply_block(streamed, a, self.rows, sums, rows, self.heights(few), k_number > 0)
                if possible(all_rows > few):
                    with fn.when(is_many):
                        prefetch = self.prefetch(following, index, count)
                        self.multiply_decoded(block, a, sums, rows, k_number > 0, prefetch)
                with fn.when(k_number.eq(plan.k.blocks - 1)):
                    end_column = place.first_column + place.columns
                    self.epilogue(Tile(point, first_row, rows, place.first_column, end_column), sums)

    def heights(self, most: int) -> list[int]:
        """Return the rows that a tile may have, if those are at most so many."""
        length = self.plan.m.length
        if is_symbolic(length):
            return list(range(1, min(most, upper_bound(length)) + 1))
        return [height for height in block_lengths(length, self.plan.tile.mr) if height <= most]

    def read(self, place: _Place, following: _Place) -> Block:
        """Bring a block's words into a panel, if they lie in none, and fill its table."""
        decoding, tile, start = self.decoding, self.plan.tile, self.words_at(place)
        if not self.is_in_place:
            source = StridedMatrix(start, self.word_stride, self.column_stride)
            panel, rows = Panel(self.packed, tile.nr, tile.lanes), place.groups * self.words.per_group
            pack(source, panel, rows, place.columns, has_tail=True, prefetches=True)
            start = self.packed
        if decoding.scales:
            with self.fn.loop(0, place.groups) as group:
                row = self.table + group * self.words.table_stride
                for column, scales in self.table_row(decoding.scales, place, following, group):
                    (row + column).store(widened(scales))
                for column, zeros in self.table_row(decoding.zeros, place, following, group) if decoding.zeros else ():
                    (row + (tile.nr + column)).store(cast(zeros, I32) + decoding.zero)
        return Block(self.words, start, self.table, place.groups)

    def table_row(self, table: Table, place: _Place, following: _Place, group: Vec) -> Iterator[tuple[int, Vec]]:
        """Yield the vectors of a group's scales or zero points, by their first column. Prefetch the next block's."""
        tile, stride = self.plan.tile, _stride(table, self.plan.n)
        start, upcoming = (self.of_panel(table, block) + group * table.k_strides[-1] for block in (place, following))
        for column in range(0, tile.nr, tile.lanes):
            mask = self.fn.first_lanes(place.columns - column, tile.lanes) if self.plan.n.length % tile.nr else None
            if stride == 0:
                yield column, start.load().splat(tile.lanes)
            else:
                (upcoming + column * stride).prefetch()
                yield column, (start + column * stride).load_strided(stride, tile.lanes, mask)

    def prefetch(self, place: _Place, index: Vec, count: Vec) -> Prefetch | None:
        """Leave a tile's share of a block for the microkernel to prefetch, if it can, and otherwise prefetch it now.

        Asked for at once, the lines fill the core's queue of misses, and the arithmetic waits behind them.
        """
        plan, words = self.plan, self.words
        if words.for_integers or not self.is_in_place or self.word_stride != plan.tile.nr:
            self.prefetch_share(place, index, count)
            return None
        step = (plan.tile.nr - 1) // (words.steps * maximum(plan.tiles_per_block, 1)) + 1
        start = self.words_at(place) + index * (step * words.steps * plan.k.kc)
        return Prefetch(start, step, (step - 1) // (CACHE_LINE // WORD_BYTES) + 1)

    def prefetch_share(self, place: _Place, index: Vec, count: Vec) -> None:
        """Prefetch the share of a block that falls to one of `count` tiles. The block is runs of adjacent words."""
        fn, rows, start = self.fn, place.groups * self.words.per_group, self.words_at(place)
        runs, stride, length = (rows, self.word_stride, place.columns)
        if self.column_stride != 1:
            runs, stride, length = place.columns, self.column_stride, rows
        share = divmod(runs + count - 1, count)[0]
        end = (index * share + share).at_most(runs)
        with fn.loop(index * share, end) as run, fn.loop(0, length, CACHE_LINE // WORD_BYTES) as word:
            (start + (run * stride + word)).prefetch()

    def multiply_decoded(
        self, block: Block, a: list[Pointer], sums: Pointer, rows: Vec, accumulate: Vec, prefetch: Prefetch | None
    ) -> None:
        """Emit the product of a tile with the decoded panel."""
        tile, heights = self.plan.tile, self.heights(self.plan.tile.mr)
        if self.words.for_integers:
            decoded = block._replace(words=self.words.decoded(), start=self.decoded.as_type(I32))
            multiply_block(decoded, a, self.rows, sums, rows, heights, accumulate)
            return
        kernel = Microkernel(tile, tile.nr, self.plan.m.stride, tile.nr, a_k_strides=(1,), b_k_strides=(tile.nr,))
        operands = a[0], self.decoded, sums, block.groups * math.prod((self.words.per_group, self.words.steps))
        for height in heights:
            with self.fn.when(rows.eq(height)):
                call_microkernel(kernel.with_rows(height), *operands, accumulate, prefetch)
