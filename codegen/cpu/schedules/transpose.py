"""The schedule of an elementwise kernel that reads along one axis and writes along another: a blocked transpose.

The *store axis* is the one along which the results are contiguous, and the *load axis* the one along which some
operands are. A plain loop nest would gather those operands element by element. Instead:

    for each index of the other axes:                                 parallel
      for each 64 x 64 block of the load axis and the store axis:     parallel: a task is one block
        for each such operand:
          transpose its block into scratch memory                     in registers, by `packing.py`
        for each index of the load axis in the block:
          for each vector along the store axis in the block:          vectorised
            evaluate the kernel and store, with those operands from scratch memory, which is in the cache
            prefetch a part of the next block
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, Work, scaled
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import SHORT_STRIDE, StridedMatrix
from gradkiln.codegen.cpu.schedules.packing import Panel, pack
from gradkiln.codegen.loops.kernel import Access, Axes, Kernel, Load, moves
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.sizes import Dim, is_symbolic, possible, provable
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import BOOL, F64

_BLOCK = 64
# The scratch memory of one operand, whatever its type.
_BLOCK_BYTES = _BLOCK * _BLOCK * F64.itemsize
# Blocks cost more code than gathers, and waste their lanes on a short axis.
_MIN_POINTS = 1 << 12
_MIN_AXIS = 8
_TRANSPOSE_CYCLES_PER_VECTOR = 12


class Transpose(NamedTuple):
    """The two axes, and by position the loads that are contiguous along the load axis."""

    store_axis: int
    load_axis: int
    loads: dict[int, Load]


def find_transpose(kernel: Kernel) -> Transpose | None:
    """Return what to transpose, if this schedule suits a kernel."""
    is_small = provable(kernel.domain.numel < _MIN_POINTS)
    if is_small or kernel.reduction_axes or kernel.check or kernel.stores[0].access.indirect:
        return None
    long_axes = [axis for axis, size in enumerate(kernel.domain.sizes) if typical(size) >= _MIN_AXIS]
    store_axis = next((axis for axis in long_axes if all(s.access.strides[axis] == 1 for s in kernel.stores)), None)
    if store_axis is None:
        return None
    gathered = {
        number: value
        for number, value in enumerate(kernel.values)
        if isinstance(value, Load) and _can_pack(value) and _is_long(value.access.strides[store_axis])
    }
    for load_axis in long_axes:
        loads = {number: load for number, load in gathered.items() if load.access.strides[load_axis] == 1}
        if loads:
            return Transpose(store_axis, load_axis, loads)
    return None


def _is_long(stride: Dim) -> bool:
    return is_symbolic(stride) or abs(stride) > SHORT_STRIDE


def _can_pack(load: Load) -> bool:
    return not load.access.indirect and load.dtype is not BOOL


def emit_transpose(ctx: KernelContext, transpose: Transpose) -> Work:
    """Write the body of a kernel for which `find_transpose` gave `transpose`."""
    return _TransposeEmitter(ctx, transpose).emit()


class _TransposeEmitter:
    def __init__(self, ctx: KernelContext, transpose: Transpose) -> None:
        self.ctx = ctx
        self.store_axis, self.load_axis, self.loads = transpose
        self.sizes = ctx.kernel.domain.sizes
        self.lanes = min(ctx.target.lanes(load.dtype) for load in self.loads.values())
        # A panel is one vector wide, so that a narrow block packs no more than it has.
        self.panels = {
            number: Panel((ctx.scratch + slot * _BLOCK_BYTES).as_type(load.dtype), self.lanes, self.lanes)
            for slot, (number, load) in enumerate(self.loads.items())
        }
        # The number of tasks along each axis. Consecutive tasks step along the shorter of the two blocked axes.
        blocked = sorted((self.store_axis, self.load_axis), key=lambda axis: -typical(self.sizes[axis]))
        self.task_axes: Axes = {axis: size for axis, size in enumerate(self.sizes) if axis not in blocked}
        self.task_axes |= {axis: ceil_div(self.sizes[axis], _BLOCK) for axis in blocked}
        self.next_block_axis = blocked[-1]
        self.stored_values = [store.value for store in ctx.kernel.stores]

    def emit(self) -> Work:
        ctx = self.ctx
        outside = Point(ctx, self.store_axis, self.lanes)
        outside.hoist(self.stored_values)
        with ctx.task_loop(self.task_axes) as indices:
            first_column = indices.pop(self.store_axis) * _BLOCK
            first_row = indices.pop(self.load_axis) * _BLOCK
            self.block(outside.at(indices), first_row, first_column)
        cycles = scaled(ctx.kernel.domain.numel, (_TRANSPOSE_CYCLES_PER_VECTOR + ctx.cycles_per_vector()) / self.lanes)
        return Work(math.prod(self.task_axes.values()), cycles)

    def block(self, outer: Point, first_row: Vec, first_column: Vec) -> None:
        """Compute one block. Its rows are indices of the load axis, and its columns of the store axis."""
        store_axis, load_axis = self.store_axis, self.load_axis
        end_column = (first_column + _BLOCK).at_most(self.sizes[store_axis])
        columns = end_column - first_column
        rows = (self.sizes[load_axis] - first_row).at_most(_BLOCK)
        corner = outer.at({store_axis: first_column, load_axis: first_row})
        has_tail = possible(self.sizes[load_axis] % self.lanes != 0)
        for number, load in self.loads.items():
            source = StridedMatrix(corner.address(load.access), 1, load.access.strides[store_axis])
            with self.ctx.fn.loop(0, columns, self.lanes) as column:
                panel = self.panels[number]._replace(start=self.panels[number].start + column * _BLOCK)
                part = source.transposed().from_row(column).transposed()
                pack(part, panel, rows, (columns - column).at_most(self.lanes), has_tail=has_tail)

        with self.ctx.fn.loop(0, rows) as row:

            def evaluate(point: Point) -> None:
                column = point.indices[store_axis]
                offset = (column - first_column) * _BLOCK + row * self.lanes
                for number, panel in self.panels.items():
                    point.known[number] = (panel.start + offset).load(self.lanes)
                point.store(self.ctx.kernel.stores)
                # The transposed operands lie the other way, so their cache lines are covered by the mirror image.
                mirrored = point.at({store_axis: first_column + row, load_axis: first_row + (column - first_column)})
                self.prefetch_next_block(point, self.untransposed_accesses())
                self.prefetch_next_block(mirrored, [load.access for load in self.loads.values()])

            row_point = outer.at({load_axis: first_row + row})
            row_point.hoist(self.stored_values)
            row_point.vector_loop(first_column, end_column, evaluate)

    def untransposed_accesses(self) -> list[Access]:
        distinct = dict.fromkeys(self.ctx.kernel.accesses)
        return [a for a in distinct if a.strides[self.store_axis] == 1 and moves(a.strides[self.load_axis])]

    def prefetch_next_block(self, point: Point, accesses: list[Access]) -> None:
        """A block's rows are too short for the hardware's prefetcher."""
        for access in accesses:
            (point.address(access) + _BLOCK * access.strides[self.next_block_axis]).prefetch()
