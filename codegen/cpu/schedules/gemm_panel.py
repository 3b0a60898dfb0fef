"""The step of the GEMM schedule that multiplies tiles of A by one block of one panel of B, however that is read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.pointer import Pointer, StridedMatrix
from gradkiln.codegen.cpu.schedules.dots import call_dots
from gradkiln.codegen.cpu.schedules.gemm_plan import MAX_KC, GemmPlan, Reading, has_tail
from gradkiln.codegen.cpu.schedules.microkernel import (
    Microkernel,
    Operand,
    Prefetch,
    RegisterTile,
    Wishes,
    call_microkernel,
    inline_microkernel,
    is_long_k_stride,
)
from gradkiln.codegen.cpu.schedules.packing import Panel, pack
from gradkiln.codegen.loops.kernel import Gemm
from gradkiln.codegen.loops.tiling import block_lengths
from gradkiln.ir.layout import dense
from gradkiln.ir.sizes import is_symbolic, possible, provable, upper_bound

# A panel of so few columns would leave most lanes of the microkernel idle.
_FEW_COLUMNS = 4
# Dot products take a B of so many bytes to come from memory. With so many terms, storing sums one by one costs little.
_STREAMED_BYTES, _STREAMED_TERMS = 1 << 18, 256


def packed_elements(tile: RegisterTile) -> int:
    """Return how much scratch memory a packed panel takes, with rows to spare since packing writes whole vectors."""
    return (MAX_KC + 2 * tile.lanes) * tile.nr


class KBlock(NamedTuple):
    """How far a block of K lies into A and into B, and its length along its first axis and along the later ones."""

    a_offset: Vec
    b_offset: Vec
    length: Vec
    inner: tuple[Operand, ...]


class PanelProduct:
    """Emits the packing, if any, of so many `columns` of the block of B at `b`.

    Then `dot_products` serves a run of tiles if B is read that way, and `multiply` each tile if it is not.
    """

    def __init__(self, ctx: KernelContext, gemm: Gemm, plan: GemmPlan, b: Pointer, k: KBlock, columns: Vec) -> None:
        self._fn = ctx.fn
        self._gemm = gemm
        self._plan = plan
        self._b = b
        self._k = k
        self._columns = columns
        self._packed = Panel(ctx.scratch.as_type(gemm.dtype), plan.tile.nr, plan.tile.lanes)
        self._packed_strides = dense((*plan.k.lengths, plan.tile.nr)).strides[:-1]
        # A flag only if the plan leaves the choice to the kernel.
        self._packs = self._should_pack() if len(plan.readings) > 1 else None
        if plan.packs_b:
            with self._when_packing(True):
                self._pack()

    def _should_pack(self) -> Vec:
        plan = self._plan
        has_many_rows = self._fn.integer(plan.spare_rows) > 0
        if not is_symbolic(plan.n.length):
            return has_many_rows
        if Reading.DOTS in plan.readings:
            return has_many_rows & (self._columns > _FEW_COLUMNS)
        return has_many_rows | (self._columns < plan.tile.nr)

    def _when_packing(self, packs: bool) -> AbstractContextManager[None]:
        if self._packs is None:
            return contextlib.nullcontext()
        return self._fn.when(self._packs if packs else ~self._packs)

    def _pack(self) -> None:
        fn, plan, b, panel = self._fn, self._plan, self._b, self._packed
        *outer_lengths, last_length = self._k.length, *self._k.inner
        *outer_strides, last_stride = self._gemm.b_k_strides[plan.k.axis :]
        tail = has_tail(self._gemm.k_sizes[-1], panel.lanes) or has_tail(plan.k.lengths[-1], panel.lanes)
        prefetches = not outer_lengths and possible(plan.k.blocks > 1)
        # If K has several axes, pack along the last, once for each index of the others.
        with contextlib.ExitStack() as loops:
            for length, stride, packed_stride in zip(outer_lengths, outer_strides, self._packed_strides, strict=False):
                index = loops.enter_context(fn.loop(0, length))
                b += index * stride
                panel = panel._replace(start=panel.start + index * packed_stride)
            source = StridedMatrix(b, last_stride, plan.n.stride)
            pack(source, panel, fn.integer(last_length), self._columns, has_tail=tail, prefetches=prefetches)

    def if_packed(self, packed: Operand, otherwise: Operand) -> Operand:
        """Choose a number by whether the block was packed."""
        if self._packs is None:
            return packed if self._plan.packs_b else otherwise
        return self._packs.select(self._fn.integer(packed), otherwise)

    def dot_products(self, a: Pointer, rows: Vec, sums: Pointer, accumulate: Vec) -> None:
        """Emit the product for so many `rows` at `a`, unless B was packed. The rows of `sums` are NR apart."""
        plan = self._plan
        b_bytes = plan.n.repeats * plan.n.length * self._gemm.k_sizes[-1] * self._gemm.dtype.itemsize
        with self._when_packing(False):
            call_dots(
                StridedMatrix(a, plan.m.stride),
                StridedMatrix(self._b, 1, plan.n.stride),
                StridedMatrix(sums, plan.tile.nr),
                (rows, self._columns, self._k.length),
                accumulate,
                factors=plan.tile.factors,
                is_streamed=provable(plan.k.kc >= _STREAMED_TERMS) and provable(b_bytes >= _STREAMED_BYTES),
                most_rows=upper_bound(plan.m.length),
                has_tail=has_tail(self._gemm.k_sizes[-1], plan.tile.lanes),
            )

    def multiply(
        self, a: Pointer, rows: Vec, sums: Pointer, accumulate: Vec, prefetch: Prefetch | None, wishes: Wishes | None
    ) -> None:
        """Emit the product for the tile of so many `rows` at `a`, unless dot products gave it."""
        if Reading.DOTS not in self._plan.readings:
            self._rank_one_updates(a, rows, sums, accumulate, prefetch, wishes)
        elif self._plan.packs_b:
            with self._when_packing(True):
                self._rank_one_updates(a, rows, sums, accumulate, prefetch, wishes)

    def _panel(self) -> tuple[Pointer, tuple[Operand, ...]]:
        """Return where the microkernel finds the block of B, and the strides along K there."""
        in_place = self._b, self._gemm.b_k_strides[self._plan.k.axis :]
        if Reading.IN_PLACE not in self._plan.readings:
            return self._packed.start, self._packed_strides
        if self._packs is None:
            return in_place
        fn = self._fn
        start = Pointer(fn, fn.assign(f"select {self._packs}, {self._packed.start}, {self._b}"), self._b.dtype)
        return start, tuple(map(self.if_packed, self._packed_strides, in_place[1]))

    def _microkernel(self) -> tuple[Microkernel, Pointer]:
        """Return the microkernel for a whole tile, and where it finds the block of B."""
        plan, tile = self._plan, self._plan.tile
        b, b_k_strides = self._panel()
        is_narrow = Reading.IN_PLACE in plan.readings and not is_symbolic(plan.n.length) and plan.n.length < tile.nr
        kernel = Microkernel(
            tile,
            columns=plan.n.length if is_narrow else tile.nr,
            a_row_stride=plan.m.stride,
            c_row_stride=tile.nr,
            a_k_strides=self._gemm.a_k_strides[plan.k.axis :],
            b_k_strides=b_k_strides,
            inner_k_sizes=self._k.inner,
        )
        return kernel, b

    def multiply_around(
        self, interlude: Callable[[], None], a: Pointer, rows: Vec, sums: Pointer, prefetch: Prefetch | None
    ) -> None:
        """Emit the product for a tile, with all of K. If it has MR rows, each step along K runs the `interlude` too."""
        (kernel, b), mr = self._microkernel(), self._plan.tile.mr
        for height in block_lengths(self._plan.m.length, mr):
            with self._fn.when(rows.eq(height)):
                if height == mr:
                    inline_microkernel(kernel, a, b, sums, self._k.length, None, prefetch, interlude)
                else:
                    call_microkernel(kernel.with_rows(height), a, b, sums, self._k.length, None, prefetch)

    def _rank_one_updates(
        self, a: Pointer, rows: Vec, c: Pointer, accumulate: Vec, prefetch: Prefetch | None, wishes: Wishes | None
    ) -> None:
        fn, plan, tile = self._fn, self._plan, self._plan.tile
        kernel, b = self._microkernel()

        def call(kernel: Microkernel, prefetch: Prefetch | None) -> None:
            operands = a, b, c, self._k.length
            if is_symbolic(plan.m.length):
                call_microkernel(self._shared(kernel), *operands, accumulate, prefetch, rows, wishes)
                return
            flag = accumulate if possible(plan.k.blocks > 1) else None
            # A last tile of fewer rows has a microkernel of its own.
            for height in block_lengths(plan.m.length, tile.mr):
                with fn.when(rows.eq(height)):
                    call_microkernel(kernel.with_rows(height), *operands, flag, prefetch, wishes=wishes)

        if not is_symbolic(plan.n.length) or tile.vectors == 1:
            call(kernel, prefetch)
            return
        half = tile._replace(vectors=tile.vectors // 2)
        with fn.when(self._columns > half.nr):
            call(kernel, prefetch)
        with fn.when(self._columns <= half.nr):
            call(kernel._replace(tile=half, columns=half.nr), None)

    def _shared(self, kernel: Microkernel) -> Microkernel:
        """Make parameters of the numbers that gain nothing by being fixed, so that GEMMs share their many heights."""
        parameter = self._fn.integer
        *a_outer, a_last = kernel.a_k_strides
        *b_outer, b_last = kernel.b_k_strides
        return kernel._replace(
            a_row_stride=1 if kernel.a_row_stride == 1 else parameter(kernel.a_row_stride),
            a_k_strides=(
                *map(parameter, a_outer),
                parameter(a_last) if is_long_k_stride(a_last, kernel.tile.dtype) else a_last,
            ),
            b_k_strides=(*map(parameter, b_outer), b_last if b_last == kernel.tile.nr else parameter(b_last)),
            inner_k_sizes=tuple(map(parameter, kernel.inner_k_sizes)),
        )
