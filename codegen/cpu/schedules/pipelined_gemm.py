"""The macrokernel of a shallow product of bytes, which runs each tile's epilogue within the next tile's microkernel.

Such a tile takes hardly longer to multiply than to scale and requantise. The epilogue is a long chain of float
arithmetic that leaves the multipliers idle, and is too long for a core to overlap with them by itself.

    for each tile of the run, and once more:
        prefetch what the tile's epilogue will load and store
        for each step along K:                                    the microkernel, inline
            finish a vector or a few of the tile before, if any are left
            sums += A[MR, k] B[k, NR]
        finish those that are still left

The results have the same bits as those of `gemm.py`.
"""

from __future__ import annotations

import math

from gradkiln.codegen.cpu.context import KernelContext
from gradkiln.codegen.cpu.dot_products import has_instruction
from gradkiln.codegen.cpu.emitter import Variable, Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.schedules.gemm import GemmEmitter
from gradkiln.codegen.cpu.schedules.gemm_panel import PanelProduct
from gradkiln.codegen.cpu.schedules.gemm_plan import GemmPlan, Reading
from gradkiln.codegen.cpu.schedules.gemm_tiles import Tile
from gradkiln.codegen.loops.kernel import Gemm
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import I32

# After more steps along K, the epilogue is too small a part to repay a microkernel that no other kernel shares.
_MOST_STEPS = 320
# An epilogue of more instructions needs more registers than the tile leaves.
_MOST_INSTRUCTIONS = 56


def gains_by_pipelining(ctx: KernelContext, gemm: Gemm, plan: GemmPlan) -> bool:
    """Whether a GEMM is such a product, of whole panels, on a target with registers to spare."""
    tile = plan.tile
    if not (gemm.dtype is I32 and tile.factors and ctx.target.has_avx512 and has_instruction(ctx.target, tile.factors)):
        return False
    if is_symbolic((ctx.kernel.domain.sizes, gemm.k_sizes)) or Reading.DOTS in plan.readings:
        return False
    is_shallow = math.prod(gemm.k_sizes) <= _MOST_STEPS
    return is_shallow and plan.m_tiles > 1 and plan.n.length % tile.nr == 0 and ctx.instructions() <= _MOST_INSTRUCTIONS


class PipelinedEmitter(GemmEmitter):
    """Emits the loops above. Tiles take turns with two places for their sums."""

    def macrokernel(self, matrix: Point, panel: Vec, first_tile: Vec, count: Vec) -> None:
        """Emit the loop that computes `count` consecutive tiles of one panel."""
        fn, plan, zero = self.fn, self.plan, self.fn.constant(0)
        mr, nr = plan.tile.mr, plan.tile.nr
        panel_point, first_column = self.locate(matrix, plan.n, panel, nr, nr)
        prefetch_for = self.next_panel_prefetches(matrix, panel, zero)
        b = self.address_in_b(matrix, panel, zero)
        product = PanelProduct(self.ctx, self.gemm, plan, b, self.k_block(zero), fn.constant(nr))

        def tile_at(index: Vec) -> tuple[Tile, Pointer]:
            point, first_row = self.locate(panel_point, plan.m, first_tile + index, mr, mr)
            tile = Tile(point, first_row, (plan.m.length - first_row).at_most(mr), first_column, first_column + nr)
            return tile, self.sums + (index & 1) * (mr * nr)

        with fn.loop(0, count + 1) as index:
            before, sums_before = tile_at((index - 1).at_least(0))
            done, end = fn.variable(zero), (index > 0).select(before.rows * nr, 0)

            def interlude() -> None:
                with fn.when(done.get() < end):
                    self.finish_some(before, sums_before, done)

            with fn.when(index < count):
                tile, sums = tile_at(index)
                self.prefetch_rows(tile)
                a = tile.point.address(self.gemm.a) + tile.first_row * plan.m.stride
                product.multiply_around(interlude, a, tile.rows, sums, prefetch_for(index) if prefetch_for else None)
            with fn.repeat(lambda: done.get() < end):
                self.finish_some(before, sums_before, done)

    def epilogue_lanes(self) -> int:
        """Take as few vectors at a time as finish a tile within the steps of the next. More would spill registers."""
        tile, along_last_axis = self.plan.tile, self.plan.n.tiled[self.vector_axis]
        widths = range(tile.lanes, tile.nr + 1, tile.lanes)
        widths_that_fit = [width for width in widths if tile.nr % width == along_last_axis % width == 0]
        is_enough = (width for width in widths_that_fit if width * self.plan.k.kc >= tile.mr * tile.nr)
        return next(is_enough, widths_that_fit[-1])

    def finish_some(self, tile: Tile, sums: Pointer, done: Variable) -> None:
        """Emit the epilogue for the next elements of a tile, of which so many are `done`."""
        kernel, lanes = self.ctx.kernel, self.epilogue_lanes()
        row, column = divmod(done.get(), self.plan.tile.nr)
        point = self.element(tile, row, tile.first_column + column)
        point.lanes = lanes
        point.known[kernel.values.index(self.gemm)] = (sums + done.get()).load(lanes)
        point.store(kernel.stores)
        done.set(done.get() + lanes)

    def prefetch_rows(self, tile: Tile) -> None:
        """Prefetch what a tile's epilogue will load and store. A miss there would hold up the multiplications too."""
        with self.fn.loop(0, tile.rows) as row:
            for access in self.accesses_by_rows():
                for column in range(0, self.plan.tile.nr, CACHE_LINE // self.ctx.kernel.params[access.param].itemsize):
                    self.element(tile, row, tile.first_column + column).address(access).prefetch(near=True)
