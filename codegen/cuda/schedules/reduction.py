"""The schedule of kernels with reduction axes: reductions, scans and scatters.

A *row* is the points that are reduced together. A block has a few rows, and the threads that share one are its *lanes*.

    for each row:                                       parallel: blocks, and groups of threads in them
        for each group of independent reductions:       unrolled: softmax has two, the maximum and then the sum
            for each point of the row:                  lanes take turns, each with accumulators in its registers
                accumulate
            combine the lanes' accumulators             a tree in shared memory
        for each point of the row:                      lanes take turns; see `scan` and `scatter` for those
            store
        lane 0 stores what has one value a row

Each loop over a row computes its values again from global memory. There are no atomics, so the order of every sum is
fixed, and results are the same from run to run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from gradkiln.codegen.cuda.context import Grid, KernelContext
from gradkiln.codegen.cuda.emitter import Function, Reg
from gradkiln.codegen.cuda.point import Point, apply
from gradkiln.codegen.cuda.schedules.threads import (
    BLOCK_THREADS,
    LARGE_BLOCK_THREADS,
    POINTS_PER_THREAD,
    WARP,
    RowThreads,
    in_coalescing_order,
    stride_cost,
    threads_for,
    threads_to_fill_device,
)
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.accumulator import combining_op, initial_value
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Axes, IndirectIndex, Kernel, Reduction
from gradkiln.codegen.loops.tiling import ceil_div, next_power_of_two
from gradkiln.ir.ops import OPS

# A row of at most so many points is left to one thread.
_SHORT_ROW = 2 * POINTS_PER_THREAD


def emit_reduction(ctx: KernelContext) -> Grid:
    """Write the body of a kernel that has reduction axes and no anchor."""
    return _ReductionEmitter(ctx).emit()


def _scatter_index(kernel: Kernel) -> IndirectIndex | None:
    return next((store.access.indirect for store in kernel.point_stores if store.access.indirect), None)


def _arrange_threads(fn: Function, kernel: Kernel) -> RowThreads:
    """Choose the rows of a block and the lanes of a row, and which of the two neighbouring threads differ in."""
    row_count = kernel.domain.rows
    scatters = _scatter_index(kernel) is not None

    def best_cost(axes: Axes) -> float:
        return min((stride_cost(kernel, axis) for axis in axes), default=math.inf)

    lanes_are_adjacent = best_cost(kernel.reduction_axes) <= best_cost(kernel.parallel_axes) and not scatters

    lanes = 1 if kernel.row_length <= _SHORT_ROW else threads_for(kernel.row_length)
    if kernel.scans or not lanes_are_adjacent:
        # Here lanes do not help accesses coalesce, so they are only for keeping the device busy.
        lanes = min(lanes, threads_to_fill_device(row_count))
    if any(OPS[scan.op].is_ordered(scan.dtype) for scan in kernel.scans.values()):
        lanes = 1
    if scatters:
        # Each lane goes through every index, so lanes help only while they take turns at one kind of store.
        lanes = min(lanes, WARP) if len(kernel.stores) == 1 else 1

    all_rows = next_power_of_two(row_count)
    if lanes_are_adjacent:
        fewest_rows = 1
        lanes = min(lanes, BLOCK_THREADS)
    else:
        # A warp's accesses coalesce if each of its threads has another row.
        fewest_rows = min(all_rows, WARP)
        lanes = min(lanes, LARGE_BLOCK_THREADS // fewest_rows)
    rows = min(max(fewest_rows, BLOCK_THREADS // lanes), all_rows)
    return RowThreads(fn, rows, lanes, lanes_are_adjacent=lanes_are_adjacent)


class _Accumulator:
    """One thread's running result of a reduction or a scan of so many `terms`."""

    def __init__(self, fn: Function, reduction: Reduction, terms: int) -> None:
        self.op = combining_op(reduction)
        identity, self._dtype = initial_value(reduction, terms)
        self.total = fn.variable(fn.constant(identity, self._dtype))

    def add(self, term: Reg) -> None:
        self.total.set(apply(self.op, [self.total.get(), scalar.cast(term, self._dtype)], self._dtype))


class _ReductionEmitter:
    def __init__(self, ctx: KernelContext) -> None:
        self.fn = ctx.fn
        self.kernel = kernel = ctx.kernel
        self.threads = _arrange_threads(ctx.fn, kernel)
        self.points_per_lane = ceil_div(kernel.row_length, self.threads.lanes)
        self.coalescing_axes = in_coalescing_order(kernel, kernel.reduction_axes)
        number = ctx.fn.block * self.threads.rows + self.threads.row
        # Threads beyond the last row repeat it, since all must reach the barriers, and store nothing.
        self.row_exists = number < kernel.domain.rows
        parallel_axes = in_coalescing_order(kernel, kernel.parallel_axes)
        self.row = Point(ctx, unravel(number.at_most(kernel.domain.rows - 1), parallel_axes))

    def emit(self) -> Grid:
        fn, kernel, threads = self.fn, self.kernel, self.threads
        for reductions in kernel.reductions_by_sweep():
            self.reduce(reductions)
        if kernel.scans:
            self.scan()
        elif indirect := _scatter_index(kernel):
            self.scatter(indirect)
        elif kernel.point_stores:
            with fn.when(self.row_exists), fn.loop(threads.lane, kernel.row_length, threads.lanes) as step:
                self.row.at(unravel(step, self.coalescing_axes)).store(kernel.point_stores)
        if kernel.row_stores:
            if kernel.point_stores and threads.lanes > 1:
                # A row's value may replace one that other lanes are still reading.
                fn.barrier()
            with fn.when(self.row_exists & threads.lane.eq(0)):
                self.row.store(kernel.row_stores)
        return Grid(ceil_div(kernel.domain.rows, threads.rows), threads.rows * threads.lanes)

    def accumulator(self, reduction: Reduction) -> _Accumulator:
        return _Accumulator(self.fn, reduction, self.points_per_lane)

    def point_in_order(self, step: Reg) -> Point:
        """Return a point of the row by its place in the order that scans and scatters must keep."""
        return self.row.at(unravel(step, self.kernel.reduction_axes))

    def reduce(self, reductions: Mapping[int, Reduction]) -> None:
        """Compute some reductions, and make them known to every lane of the row."""
        accumulators = {number: self.accumulator(reduction) for number, reduction in reductions.items()}
        with self.fn.loop(self.threads.lane, self.kernel.row_length, self.threads.lanes) as step:
            point = self.row.at(unravel(step, self.coalescing_axes))
            for number, reduction in reductions.items():
                accumulators[number].add(point.value(reduction.arg))
        results = self.threads.all_reduce([(each.op, each.total.get()) for each in accumulators.values()])
        for (number, reduction), result in zip(reductions.items(), results, strict=True):
            self.row.known[number] = scalar.cast(result, reduction.dtype)

    def scan(self) -> None:
        """Reduce, then scan: each lane totals a segment of the row, and then scans it from the totals before it."""
        fn, threads = self.fn, self.threads
        ((number, scan),) = self.kernel.scans.items()
        start = threads.lane * self.points_per_lane
        end = (start + self.points_per_lane).at_most(self.kernel.row_length)
        prefix = self.accumulator(scan)
        if threads.lanes > 1:
            segment = self.accumulator(scan)
            with fn.loop(start, end) as step:
                segment.add(self.point_in_order(step).value(scan.arg))
            totals = threads.share(segment.total.get())
            fn.barrier()
            with fn.loop(0, threads.lane) as earlier:
                prefix.add(totals.load(fn.thread + (earlier - threads.lane) * threads.lane_stride))
        with fn.when(self.row_exists), fn.loop(start, end) as step:
            point = self.point_in_order(step)
            prefix.add(point.value(scan.arg))
            point.known[number] = scalar.cast(prefix.total.get(), scan.dtype)
            point.store(self.kernel.point_stores)

    def scatter(self, indirect: IndirectIndex) -> None:
        """Every lane reads every index, and stores those that it owns, so writes to one element keep their order."""
        with self.fn.when(self.row_exists), self.fn.loop(0, self.kernel.row_length) as step:
            point = self.point_in_order(step)
            owner = point.clamped(indirect) & (self.threads.lanes - 1)
            with self.fn.when(owner.eq(self.threads.lane)):
                point.store(self.kernel.point_stores)
