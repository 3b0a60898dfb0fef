"""The schedules of kernels with no reduction axes: elementwise ops, gathers and checks."""

from __future__ import annotations

from gradkiln.codegen.cuda.context import Grid, KernelContext
from gradkiln.codegen.cuda.emitter import Reg
from gradkiln.codegen.cuda.point import Point
from gradkiln.codegen.cuda.schedules.threads import (
    BLOCK_THREADS,
    LARGE_BLOCK_THREADS,
    RowThreads,
    elementwise_points_per_thread,
    in_coalescing_order,
    threads_for,
)
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Check
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.types import I64

# The words of the table that report a failed check.
_FAILED_STEP, _FAILED_VALUE = 0, 1


def emit_elementwise(ctx: KernelContext) -> Grid:
    """Write the body of an elementwise kernel. Points are numbered so that neighbouring threads' accesses coalesce.

    for each range of points:                   parallel: blocks
        for each of the 1 or 4 parts of it:
            for each point of the part:         parallel: threads
                evaluate and store
    """
    fn, kernel = ctx.fn, ctx.kernel
    points = kernel.domain.numel
    axes = in_coalescing_order(kernel, kernel.parallel_axes)
    threads = min(points, BLOCK_THREADS)
    points_per_block = threads * elementwise_points_per_thread(points)
    with fn.loop(0, points_per_block, threads) as part:
        number = fn.block * points_per_block + fn.thread + part
        with fn.when(number < points):
            Point(ctx, unravel(number, axes)).store(kernel.stores)
    return Grid(ceil_div(points, points_per_block), threads)


def emit_check(ctx: KernelContext, check: Check) -> Grid:
    """Write the body of a kernel with a check. It is a single block, so that it can find the first failure.

    for each point:                             threads take turns
        evaluate and store, and keep the thread's first failure in registers
    take the minimum of those over the block    in shared memory
    the thread that has it reports its value, unless an earlier step has failed
    """
    fn, kernel = ctx.fn, ctx.kernel
    points = kernel.domain.numel
    threads = min(threads_for(points), LARGE_BLOCK_THREADS)
    # `points` stands for no failure.
    first_failure = fn.variable(fn.constant(points))
    value = fn.variable(fn.constant(0, I64))
    with fn.loop(fn.thread, points, threads) as number:
        point = Point(ctx, unravel(number, dict(enumerate(kernel.domain.sizes))))
        is_first = ~point.value(check.ok) & first_failure.get().eq(points)
        value.set(is_first.select(point.value(check.value), value.get()))
        first_failure.set(is_first.select(number, first_failure.get()))
        point.store(kernel.stores)
    block = RowThreads(fn, 1, threads, lanes_are_adjacent=True)
    (earliest,) = block.all_reduce([("minimum", first_failure.get())])
    with fn.when((earliest < points) & earliest.eq(first_failure.get())), fn.when(ctx.table.load(_FAILED_STEP).eq(0)):
        ctx.table.store(_FAILED_STEP, Reg(fn, "step", I64))
        ctx.table.store(_FAILED_VALUE, value.get())
    return Grid(1, threads)
