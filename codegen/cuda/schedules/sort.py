"""The schedule of `Argsort`: a bitonic sort of each row's indices, in the result's own memory.

    for each row:                                         parallel: blocks
        indices = 0, 1, 2, ...
        for run in 1, 2, 4, ...:                          merges pairs of sorted runs of that length
            for distance in run, run / 2, ..., 1:
                barrier
                for each pair of places:                  parallel: threads
                    swap their indices if the keys are out of order

This is the network of Batcher, "Sorting Networks and Their Applications" (1968), in the form where every comparison
puts the lesser first. So a row of any length sorts as if it went on, to a power of two, with larger keys. Ties are
broken by index, which makes the sort stable.
"""

from __future__ import annotations

from gradkiln.codegen.cuda.context import Grid, KernelContext
from gradkiln.codegen.cuda.emitter import Reg
from gradkiln.codegen.cuda.point import Point
from gradkiln.codegen.cuda.schedules.threads import LARGE_BLOCK_THREADS, threads_for
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Argsort
from gradkiln.codegen.loops.tiling import next_power_of_two
from gradkiln.ir.types import I64


def emit_sort(ctx: KernelContext, argsort: Argsort) -> Grid:
    """Write the body of a sorting kernel."""
    fn, kernel = ctx.fn, ctx.kernel
    (store,) = kernel.stores
    ((axis, length),) = kernel.reduction_axes.items()
    padded_length = next_power_of_two(length)
    pairs = padded_length // 2
    threads = min(threads_for(pairs), LARGE_BLOCK_THREADS)
    row = Point(ctx, unravel(fn.block, kernel.parallel_axes))
    indices = ctx.params[store.access.param]

    def slot(place: Reg) -> Reg:
        return row.at({axis: place}).offset(store.access)

    def key(index: Reg) -> Reg:
        point = row.at({axis: scalar.cast(index, fn.index)})
        return ctx.params[argsort.keys.param].load(point.offset(argsort.keys))

    def compare_and_swap(low: Reg, high: Reg) -> None:
        i = indices.load(slot(low))
        j = indices.load(slot(high))
        with fn.when(scalar.precedes((key(j), j), (key(i), i), argsort.descending)):
            indices.store(slot(low), j)
            indices.store(slot(high), i)

    with fn.loop(fn.thread, length, threads) as place:
        indices.store(slot(place), scalar.cast(place, I64))
    next_run = fn.variable(fn.constant(1))
    with fn.repeat(lambda: next_run.get() < padded_length):
        run = next_run.get()
        next_distance = fn.variable(run)
        with fn.repeat(lambda: next_distance.get() > 0):
            distance = next_distance.get()
            fn.barrier()
            with fn.loop(fn.thread, pairs, threads) as pair:
                # The pair's number, with a 0 put in at the bit of `distance`.
                low = pair + (pair & -distance)
                # The first step of a merge pairs each place with its mirror image.
                high = low ^ distance.eq(run).select(run * 2 - 1, distance)
                with fn.when(high < length):
                    compare_and_swap(low, high)
            next_distance.set(distance >> 1)
        next_run.set(run * 2)
    return Grid(kernel.domain.rows, threads)
