"""The GEMM schedule: C = A B with a fused epilogue, for matrix products and convolutions alike.

| Step | Where |
| --- | --- |
| A matmul or a convolution becomes a `contract` node over strided views | `ir/ops/`, `passes/simplify/` |
| The elementwise ops that read its result join its kernel, as the epilogue | `passes/fuse/` |
| The node becomes a `Gemm` value, whose axes are batch, M, N and K | `loops/lowering.py`, `loops/kernel.py` |
| A cost model picks the MR x NR register tile | `choose_tile` in `microkernel.py` |
| MC and KC are chosen, and whether to pack B | `gemm_plan.py` |
| The loops below are emitted | here |
| The FMAs are emitted | `microkernel.py` |

    for each matrix of the batch:                          parallel
      for each block of MC rows:                           parallel
        for each panel of NR columns:                      parallel
          for each block of KC terms:
            pack B[KC, NR] into scratch, if need be        stays in the L2 cache
            for each tile of MR rows in the block:         parallel
              sums[tile] += A[MR, KC] @ B[KC, NR]          the microkernel: in registers, vectorised along N
              if this is the last block of K:
                evaluate the epilogue on sums[tile]        from the L1 cache, vectorised along N

A task is one register tile of C, for all of K. Tasks are numbered in the order of the parallel loops, so a thread's
range consists of a few runs of tiles that share a panel, and the thread packs that panel once for each run. K is never
divided among threads here: where that pays, `passes/simplify/split_k.py` has already rewritten the graph.

Take `x[600, 768] @ w[768, 3072]` in float32 with AVX2. The tile is 6 x 16, which takes 12 of the 16 registers. K is one
block, KC = 768. M is 100 tiles, in blocks of 50. N is 192 panels, which are packed, since rows of `w` lie far apart.

The blocking follows Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008), in BLIS's
words, with three differences. A is read in place, never packed. B is packed one panel at a time. The loop over K lies
within the loop over N, so partial sums stay in scratch memory, and only the epilogue's results are written out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, Work
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer, StridedMatrix
from gradkiln.codegen.cpu.schedules.gemm_plan import MAX_KC, Dimension, plan_gemm
from gradkiln.codegen.cpu.schedules.microkernel import Prefetch, call_microkernel
from gradkiln.codegen.cpu.schedules.packing import Panel, pack
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Gemm
from gradkiln.codegen.loops.tiling import block_lengths, ceil_div

# A matrix of fewer bytes is probably in the L2 cache already, and is not prefetched.
_LARGE_BYTES = 1 << 17
# With a shorter K, a tile ends before the epilogue's prefetches do, and would only wait for them.
_K_THAT_HIDES_PREFETCHES = 64


def emit_gemm(ctx: KernelContext, gemm: Gemm) -> Work:
    """Write the body of a kernel whose anchor is `gemm`."""
    emitter = _GemmEmitter(ctx, gemm)
    emitter.task_loop()
    return emitter.work()


class _KBlock(NamedTuple):
    """How far a block of K lies into A and into B, and its length along the axis that is cut."""

    a_offset: Vec
    b_offset: Vec
    length: Vec


class _Tile(NamedTuple):
    """Where a register tile lies in C. `point` has the indices of every axis that is not tiled."""

    point: Point
    first_row: Vec
    rows: Vec
    first_column: Vec
    end_column: Vec


class _GemmEmitter:
    def __init__(self, ctx: KernelContext, gemm: Gemm) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.gemm = gemm
        self.plan = plan_gemm(gemm, ctx.kernel.domain.sizes, ctx.target)
        self.vector_axis = len(ctx.kernel.domain.sizes) - 1
        self.line_elements = CACHE_LINE // gemm.dtype.itemsize
        self.is_c_large = ctx.kernel.domain.numel * gemm.dtype.itemsize >= _LARGE_BYTES
        # Scratch memory holds the packed panel, with rows to spare since packing writes whole vectors, then the sums.
        tile = self.plan.tile
        self.packed_b = Panel(ctx.scratch.as_type(gemm.dtype), tile.nr, tile.lanes)
        self.sums = self.packed_b.start + (MAX_KC + 2 * tile.lanes) * tile.nr

    def work(self) -> Work:
        plan = self.plan
        matrices = math.prod(plan.batch.values())
        one_tiling = plan.tile.cycles(plan.m.length, plan.n.length) * math.prod(self.gemm.k_sizes)
        multiplying = matrices * plan.m.repeats * plan.n.repeats * one_tiling
        epilogue = self.ctx.kernel.domain.numel / plan.tile.lanes * self.ctx.cycles_per_vector()
        return Work(matrices * plan.m_tiles * plan.n_panels, int(multiplying + epilogue))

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

    def macrokernel(self, matrix: Point, panel: Vec, first_tile: Vec, count: Vec) -> None:
        """Emit the two inner loops, which compute `count` consecutive tiles of one panel."""
        fn, plan = self.fn, self.plan
        mr, nr = plan.tile.mr, plan.tile.nr
        panel_point, first_column = self.locate(matrix, plan.n, panel, nr)
        end_column = (first_column + nr).at_most(plan.n.length)
        with fn.loop(0, plan.k.blocks) as k_number:
            k_block = self.k_block(k_number)
            b = self.address_in_b(matrix, panel, k_number)
            prefetch_for = self.next_panel_prefetches(matrix, panel, k_number)
            if plan.packs_b:
                self.pack_b(b, k_block.length, end_column - first_column)
                b = self.packed_b.start
            with fn.loop(0, count) as index:
                point, first_row = self.locate(panel_point, plan.m, first_tile + index, mr)
                rows = (plan.m.length - first_row).at_most(mr)
                tile = _Tile(point, first_row, rows, first_column, end_column)
                a = point.address(self.gemm.a) + (first_row * plan.m.stride + k_block.a_offset)
                # With one block of K, each tile is finished at once, and all can use the same memory.
                sums = self.sums + index * (mr * nr) if plan.k.blocks > 1 else self.sums
                is_last_k = k_number.eq(plan.k.blocks - 1)
                self.prefetch_for_epilogue(tile, is_last_k)
                prefetch = prefetch_for(index) if prefetch_for else None
                # A last tile of fewer rows has a microkernel of its own.
                for height in block_lengths(plan.m.length, mr):
                    with fn.when(rows.eq(height)):
                        accumulate = k_number > 0 if plan.k.blocks > 1 else None
                        microkernel = plan.microkernel.with_rows(height)
                        call_microkernel(microkernel, a, b, sums, k_block.length, accumulate, prefetch)
                with fn.when(is_last_k):
                    self.epilogue(tile, sums)

    def locate(self, point: Point, dimension: Dimension, number: Vec, size: int) -> tuple[Point, Vec]:
        """Find tile or panel `number` of this `size`. Return its outer indices, and its first row or column."""
        along_tiled = -1  # stands for the tiled axes together
        indices = unravel(number, {**dimension.outer, along_tiled: ceil_div(dimension.length, size)})
        first = indices.pop(along_tiled) * size
        return point.at(indices), first

    def k_block(self, number: Vec) -> _KBlock:
        gemm, k = self.gemm, self.plan.k
        indices = unravel(number, k.counts)
        indices[k.axis] *= k.length
        zero = self.fn.constant(0)
        a_offset = sum((index * gemm.a_k_strides[axis] for axis, index in indices.items()), zero)
        b_offset = sum((index * gemm.b_k_strides[axis] for axis, index in indices.items()), zero)
        length = (gemm.k_sizes[k.axis] - indices[k.axis]).at_most(k.length)
        return _KBlock(a_offset, b_offset, length)

    def address_in_b(self, matrix: Point, panel: Vec, k_number: Vec) -> Pointer:
        """Return where a panel's block of K starts in B itself."""
        n = self.plan.n
        point, first_column = self.locate(matrix, n, panel, self.plan.tile.nr)
        return point.address(self.gemm.b) + (first_column * n.stride + self.k_block(k_number).b_offset)

    def pack_b(self, b: Pointer, k_length: Vec, columns: Vec) -> None:
        """Pack one block of K of one panel, which starts at `b`."""
        k, panel = self.plan.k, self.packed_b
        k_strides = self.gemm.b_k_strides[k.axis :]
        has_tail = self.gemm.k_sizes[-1] % panel.lanes != 0
        if not k.inner:
            source = StridedMatrix(b, k_strides[-1], self.plan.n.stride)
            pack(source, panel, k_length, columns, has_tail=has_tail, prefetches=k.blocks > 1)
            return
        # K has several axes. Pack along the last, once for each index of the others.
        *outer_sizes, last_size = k.length, *k.inner
        with self.fn.loop(0, k_length * math.prod(outer_sizes[1:])) as number:
            for axis, index in unravel(number, dict(enumerate(outer_sizes))).items():
                b += index * k_strides[axis]
            source = StridedMatrix(b, k_strides[-1], self.plan.n.stride)
            part = panel._replace(start=panel.start + number * (last_size * panel.width))
            pack(source, part, self.fn.constant(last_size), columns, has_tail=has_tail)

    def next_panel_prefetches(self, matrix: Point, panel: Vec, k_number: Vec) -> Callable[[Vec], Prefetch] | None:
        """Divide the prefetching of the next KC x NR block of B among the tiles that use this one.

        Return a function from a tile's index in the run to its share, or None if B is small or too scattered.
        """
        plan, k_strides = self.plan, self.gemm.b_k_strides
        nr, kc = plan.tile.nr, plan.k.kc
        if plan.n_panels * plan.k.blocks * kc * nr * self.gemm.dtype.itemsize < _LARGE_BYTES:
            return None
        carry, next_k_number = divmod(k_number + 1, plan.k.blocks)
        start = self.address_in_b(matrix, panel + carry, next_k_number)
        # What each tile asks for in each step along K, in elements and in cache lines.
        share = ceil_div(nr, plan.tiles_per_block)
        lines = ceil_div(share, self.line_elements)

        def part_of_range(index: Vec) -> Prefetch:
            return Prefetch(start + index * (share * kc), share, lines)

        def strip_of_columns(index: Vec) -> Prefetch:
            first = index * (lines * self.line_elements)
            strip = start + first.at_most(nr - 1)
            # Tiles that have no share stand still: rows that are far apart evict each other, and would miss again.
            step = (first < nr).select(k_strides[-1], first.like(0))
            return Prefetch(strip, step, lines)

        has_adjacent_columns = plan.k.blocks == 1 and k_strides == (1,) and plan.n.stride == kc
        has_adjacent_rows = plan.n.stride == 1 and k_strides[-1] == nr
        if has_adjacent_columns or has_adjacent_rows:
            return part_of_range
        if plan.n.stride == 1 and not plan.k.inner:
            return strip_of_columns
        return None

    def prefetch_for_epilogue(self, tile: _Tile, is_last_k: Vec) -> None:
        """Prefetch what a tile's epilogue will load and store, so that it arrives during the last microkernel."""
        if not self.is_c_large or math.prod(self.gemm.k_sizes) < _K_THAT_HIDES_PREFETCHES:
            return
        fn, m, n = self.fn, self.plan.m, self.plan.n
        accesses = [
            access
            for access in dict.fromkeys(self.ctx.kernel.accesses)
            if access.strides[-1] == 1 and any(access.strides[axis] for axis in m.tiled)
        ]
        with (
            fn.when(is_last_k),
            fn.loop(0, tile.rows) as row,
            fn.loop(tile.first_column, tile.end_column, self.line_elements) as column,
        ):
            point = tile.point.at(unravel(tile.first_row + row, m.tiled) | unravel(column, n.tiled))
            for access in accesses:
                point.address(access).prefetch()

    def epilogue(self, tile: _Tile, sums: Pointer) -> None:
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
        """Interleave several vectors, to overlap their chains of arithmetic, if C is large and every tile is whole."""
        tile, n = self.plan.tile, self.plan.n
        if not self.is_c_large or n.length % tile.nr or len(n.tiled) > 1:
            return tile.lanes
        vectors = max(count for count in range(1, self.ctx.target.interleave + 1) if tile.vectors % count == 0)
        return vectors * tile.lanes
