"""The GEMM schedule: C = A B with a fused epilogue, for matrix products and convolutions alike.

| Step | Where |
| --- | --- |
| A matmul or a convolution becomes a `contract` node over strided views | `ir/ops/`, `passes/simplify/` |
| The elementwise ops that read its result join its kernel, as the epilogue | `passes/fuse/` |
| The node becomes a `Gemm` value, whose axes are batch, M, N and K | `loops/lowering.py`, `loops/kernel.py` |
| A cost model picks the MR x NR register tile | `choose_tile` in `microkernel.py` |
| MC and KC are chosen, and whether to pack B | `gemm_plan.py` |
| The loops below are emitted | `gemm_tiles.py` for the outer three and the epilogue, and here |
| The FMAs are emitted | `microkernel.py`, or `dots.py` for few rows |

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

Any size may be symbolic. The blocks then follow the sizes of each call, and the kernel makes these choices as it runs:

| If | It |
| --- | --- |
| M is symbolic | has a microkernel for every height, and skips packing when there are few rows |
| N is symbolic | packs the last panel, and takes a tile of half the width if that covers it |
| K is 0 | runs the epilogue on zeros |
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gradkiln.codegen.cpu.context import KernelContext, Work
from gradkiln.codegen.cpu.emitter import Variable, Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.schedules.gemm_panel import KBlock, PanelProduct, packed_elements
from gradkiln.codegen.cpu.schedules.gemm_plan import MAX_KC, GemmPlan, Reading, plan_gemm
from gradkiln.codegen.cpu.schedules.gemm_tiles import LARGE_BYTES, Tile, TileLoops
from gradkiln.codegen.cpu.schedules.microkernel import Prefetch, Wishes
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Access, Gemm, moves
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.sizes import Dim, maximum, minimum, possible, provable
from gradkiln.ir.types import I64

# With a shorter K, a tile ends before the epilogue's prefetches do, and would only wait for them.
_K_THAT_HIDES_PREFETCHES = 64
# A core keeps track of about so many lines that it waits for.
_MOST_PREFETCHES_AT_ONCE = 48


def emit_gemm(ctx: KernelContext, gemm: Gemm) -> Work:
    """Write the body of a kernel whose anchor is `gemm`."""
    return GemmEmitter(ctx, gemm, plan_gemm(gemm, ctx.kernel.domain.sizes, ctx.target)).emit()


class GemmEmitter(TileLoops):
    """Emits the loops that the module's docstring sketches."""

    def __init__(self, ctx: KernelContext, gemm: Gemm, plan: GemmPlan) -> None:
        super().__init__(ctx, gemm, plan)
        self.line_elements = CACHE_LINE // gemm.dtype.itemsize
        # Scratch memory holds the packed panel, a wish for each step along K, and then the sums.
        self.wishes = (ctx.scratch.as_type(gemm.dtype) + packed_elements(self.plan.tile)).as_type(I64)
        self.sums = (self.wishes + MAX_KC).as_type(gemm.dtype)

    def macrokernel(self, matrix: Point, panel: Vec, first_tile: Vec, count: Vec) -> None:
        """Emit the two inner loops, which compute `count` consecutive tiles of one panel."""
        fn, plan = self.fn, self.plan
        mr, nr = plan.tile.mr, plan.tile.nr
        panel_point, first_column = self.locate(matrix, plan.n, panel, nr, nr)
        end_column = (first_column + nr).at_most(plan.n.length)
        with fn.loop(0, plan.k.blocks) as k_number:
            k_block = self.k_block(k_number)
            prefetch_for = self.next_panel_prefetches(matrix, panel, k_number)
            b = self.address_in_b(matrix, panel, k_number)
            product = PanelProduct(self.ctx, self.gemm, plan, b, k_block, end_column - first_column)
            # With one block of K, each tile is finished at once, and all can use the same memory.
            sums_per_tile: Vec | Dim = minimum(plan.k.blocks - 1, 1) * (mr * nr)
            if Reading.DOTS in plan.readings:
                # These take the whole run at once, so that B streams from memory without a pause.
                start = first_tile * plan.height
                a = panel_point.address(self.gemm.a) + (start * plan.m.stride + k_block.a_offset)
                product.dot_products(a, (plan.m.length - start).at_most(count * plan.height), self.sums, k_number > 0)
                sums_per_tile = product.if_packed(sums_per_tile, plan.height * nr)
            with fn.loop(0, count) as index:
                point, first_row = self.locate(panel_point, plan.m, first_tile + index, mr, plan.height)
                rows = (plan.m.length - first_row).at_most(plan.height)
                tile = Tile(point, first_row, rows, first_column, end_column)
                a = point.address(self.gemm.a) + (first_row * plan.m.stride + k_block.a_offset)
                sums = self.sums + index * sums_per_tile
                is_last_k = k_number.eq(plan.k.blocks - 1)
                wishes = self.prefetch_for_epilogue(tile, is_last_k)
                product.multiply(a, rows, sums, k_number > 0, prefetch_for(index) if prefetch_for else None, wishes)
                with fn.when(is_last_k):
                    self.epilogue(tile, sums)

    def k_block(self, number: Vec) -> KBlock:
        """Return the block of K that has this number."""
        gemm, k = self.gemm, self.plan.k
        indices = unravel(number, k.counts)
        lengths: list[Vec | Dim] = list(gemm.k_sizes[k.axis :])
        for axis, length in enumerate(k.lengths, k.axis):
            if axis in indices:
                indices[axis] *= length
                lengths[axis - k.axis] = (gemm.k_sizes[axis] - indices[axis]).at_most(length)
        zero = self.fn.constant(0)
        a_offset = sum((index * gemm.a_k_strides[axis] for axis, index in indices.items()), zero)
        b_offset = sum((index * gemm.b_k_strides[axis] for axis, index in indices.items()), zero)
        first_length, outer_terms = self.fn.integer(lengths[0]), math.prod(gemm.k_sizes[: k.axis])
        if possible(outer_terms == 0):
            first_length = (self.fn.integer(outer_terms) > 0).select(first_length, 0)
        return KBlock(a_offset, b_offset, first_length, tuple(lengths[1:]))

    def address_in_b(self, matrix: Point, panel: Vec, k_number: Vec) -> Pointer:
        """Return where a panel's block of K starts in B itself."""
        n, nr = self.plan.n, self.plan.tile.nr
        point, first_column = self.locate(matrix, n, panel, nr, nr)
        return point.address(self.gemm.b) + (first_column * n.stride + self.k_block(k_number).b_offset)

    def next_panel_prefetches(self, matrix: Point, panel: Vec, k_number: Vec) -> Callable[[Vec], Prefetch] | None:
        """Divide the prefetching of the next KC x NR block of B among the tiles that use this one.

        Return a function from a tile's index in the run to its share, or None if B is small or too scattered.
        """
        plan, k_strides = self.plan, self.gemm.b_k_strides
        nr, kc = plan.tile.nr, plan.k.kc
        b_bytes = plan.n_panels * math.prod(self.gemm.k_sizes) * nr * self.gemm.dtype.itemsize
        if provable(b_bytes < LARGE_BYTES) or plan.readings == {Reading.DOTS}:
            return None
        carry, next_k_number = divmod(k_number + 1, plan.k.blocks)
        start = self.address_in_b(matrix, panel + carry, next_k_number)
        # What each tile asks for in each step along K, in elements and in cache lines.
        share = (nr - 1) // maximum(plan.tiles_per_block, 1) + 1
        lines = (share - 1) // self.line_elements + 1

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
        if plan.n.stride == 1 and len(plan.k.lengths) == 1:
            return strip_of_columns
        return None

    def accesses_by_rows(self) -> list[Access]:
        """Return the epilogue's accesses that touch a new run of memory for each row of a tile."""
        return [
            access
            for access in dict.fromkeys(self.ctx.kernel.accesses)
            if access.strides[-1] == 1 and any(moves(access.strides[axis]) for axis in self.plan.m.tiled)
        ]

    def element(self, tile: Tile, row: Vec, column: Vec) -> Point:
        """Return the point of a row within a tile, and of a column of C."""
        return tile.point.at(unravel(tile.first_row + row, self.plan.m.tiled) | unravel(column, self.plan.n.tiled))

    def prefetch_for_epilogue(self, tile: Tile, is_last_k: Vec) -> Wishes | None:
        """Prefetch what a tile's epilogue will load and store, so that it arrives during the last microkernel.

        If that is much, as for an optimizer, return a list of it for the microkernel to work through.
        """
        fn = self.fn
        margin = minimum(self.c_bytes - LARGE_BYTES, math.prod(self.gemm.k_sizes) - _K_THAT_HIDES_PREFETCHES)
        if provable(margin < 0):
            return None
        is_due = is_last_k if provable(margin >= 0) else is_last_k & (fn.integer(margin) >= 0)
        accesses = self.accesses_by_rows()
        lines = len(accesses) * self.plan.tile.mr * ceil_div(self.plan.tile.nr, self.line_elements)
        # After a long K the wait is too small a part to repay a test in every step.
        is_worth_a_list = lines > _MOST_PREFETCHES_AT_ONCE and possible(math.prod(self.gemm.k_sizes) <= MAX_KC)
        listed = fn.variable(fn.constant(0)) if is_worth_a_list else None
        # The user's tensors may start within a cache line, and a row of the tile then reaches into one more.
        end = tile.end_column + self.line_elements if listed else tile.end_column
        with (
            fn.when(is_due),
            fn.loop(0, tile.rows) as row,
            fn.loop(tile.first_column, end, self.line_elements) as column,
        ):
            within = column.at_most(tile.end_column - 1) if listed else column
            point = self.element(tile, row, within)
            for access in accesses:
                self.ask_for(point.address(access), listed)
        return Wishes(self.wishes, listed.get()) if listed else None

    def ask_for(self, line: Pointer, listed: Variable | None) -> None:
        """Add a line to the `listed` wishes if the microkernel will have a step for it, and otherwise prefetch it."""
        if not listed:
            line.prefetch()
            return
        count = listed.get()
        with self.fn.when(count < self.plan.k.kc):
            (self.wishes + count).store(line.address())
            listed.set(count + 1)
        with self.fn.when(count >= self.plan.k.kc):
            line.prefetch()
