"""What every GEMM schedule does with the register tiles of C: share them among threads, and run their epilogue."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, Work, scaled
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.cpu.schedules.gemm_plan import Dimension, GemmPlan, has_tail
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Gemm
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.sizes import Dim, is_symbolic, provable

# A matrix of fewer bytes is probably in the L2 cache already, and is not prefetched.
LARGE_BYTES = 1 << 17


class Tile(NamedTuple):
    """Where a register tile lies in C. `point` has the indices of every axis that is not tiled."""

    point: Point
    first_row: Vec
    rows: Vec
    first_column: Vec
    end_column: Vec


class TileLoops(ABC):
    """Emits the loops around a macrokernel, and the epilogue within it."""

    def __init__(self, ctx: KernelContext, gemm: Gemm, plan: GemmPlan) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.gemm = gemm
        self.plan = plan
        self.vector_axis = len(ctx.kernel.domain.sizes) - 1
        self.c_bytes = ctx.kernel.domain.numel * gemm.dtype.itemsize

    @abstractmethod
    def macrokernel(self, matrix: Point, panel: Vec, first_tile: Vec, count: Vec) -> None:
        """Emit the inner loops, which compute `count` consecutive tiles of one panel."""

    def emit(self) -> Work:
        """Write the body of the kernel."""
        self.task_loop()
        return self.work()

    def work(self) -> Work:
        """Count the tasks, and estimate their time."""
        plan, tile = self.plan, self.plan.tile
        # A symbolic size counts whole tiles. With few rows, that is about what reading B from memory takes.
        rows, down = (tile.mr, ceil_div(plan.m.length, tile.mr)) if is_symbolic(plan.m.length) else (plan.m.length, 1)
        columns_of_tiles = math.prod(plan.batch.values()) * plan.n_panels
        steps = columns_of_tiles * plan.m.repeats * down * math.prod(self.gemm.k_sizes)
        multiplying = scaled(steps, tile.cycles(rows, tile.nr))
        epilogue = scaled(self.ctx.kernel.domain.numel, self.ctx.cycles_per_vector() / tile.lanes)
        return Work(columns_of_tiles * plan.m_tiles, multiplying + epilogue)

    def task_loop(self) -> None:
        """Emit the three outer loops as one, which cuts the thread's tasks into runs of tiles that share a panel."""
        ctx, plan = self.ctx, self.plan
        outside = Point(ctx, self.vector_axis, plan.tile.lanes)
        outside.hoist(store.value for store in ctx.kernel.stores)
        task = self.fn.variable(ctx.first_task)
        with self.fn.repeat(lambda: task.get() < ctx.end_task):
            matrix, task_in_matrix = divmod(task.get(), plan.m_tiles * plan.n_panels)
            block, task_in_block = divmod(task_in_matrix, plan.tiles_per_block * plan.n_panels)
            # The last block of rows has only the tiles that remain.
            tiles_in_block = (-block * plan.tiles_per_block + plan.m_tiles).at_most(plan.tiles_per_block)
            panel, tile_in_block = divmod(task_in_block, tiles_in_block)
            count = (tiles_in_block - tile_in_block).at_most(ctx.end_task - task.get())
            matrix_point = outside.at(unravel(matrix, plan.batch))
            self.macrokernel(matrix_point, panel, block * plan.tiles_per_block + tile_in_block, count)
            task.set(task.get() + count)

    def locate(self, point: Point, dimension: Dimension, number: Vec, most: int, size: Dim) -> tuple[Point, Vec]:
        """Find tile or panel `number`, of as many as it takes with `most` rows or columns each. They have `size`.

        Return its outer indices, and its first row or column.
        """
        along_tiled = -1  # stands for the tiled axes together
        indices = unravel(number, {**dimension.outer, along_tiled: ceil_div(dimension.length, most)})
        first = indices.pop(along_tiled) * size
        return point.at(indices), first

    def epilogue(self, tile: Tile, sums: Pointer) -> None:
        """Evaluate the rest of the kernel on a finished tile, whose MR x NR elements are at `sums`."""
        fn, plan, kernel = self.fn, self.plan, self.ctx.kernel
        lanes = self.epilogue_lanes()
        with fn.loop(0, tile.rows) as row:
            row_point = tile.point.at(unravel(tile.first_row + row, plan.m.tiled))
            # Where column 0 of C would be, if the tile reached that far.
            row_of_sums = sums + (row * plan.tile.nr - tile.first_column)
            row_point.hoist(store.value for store in kernel.stores)
            row_point.lanes = lanes

            def finish(point: Point, column: Vec) -> None:
                point.known[kernel.values.index(self.gemm)] = (row_of_sums + column).load(lanes)
                point.store(kernel.stores)

            if len(plan.n.tiled) == 1:
                row_point.vector_loop(
                    tile.first_column, tile.end_column, lambda point: finish(point, point.indices[self.vector_axis])
                )
            else:
                with fn.loop(tile.first_column, tile.end_column, lanes) as column:
                    finish(row_point.at(unravel(column, plan.n.tiled)), column)

    def epilogue_lanes(self) -> int:
        """Interleave several vectors, to overlap their chains of arithmetic, if C may be large and tiles are whole."""
        tile, n = self.plan.tile, self.plan.n
        if provable(self.c_bytes < LARGE_BYTES) or has_tail(n.length, tile.nr) or len(n.tiled) > 1:
            return tile.lanes
        vectors = max(count for count in range(1, self.ctx.target.interleave + 1) if tile.vectors % count == 0)
        return vectors * tile.lanes
