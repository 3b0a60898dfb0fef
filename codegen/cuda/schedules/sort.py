"""The schedule of `Argsort`: a block sorts each row's indices by a bitonic network, in the result's own memory.

Every comparison puts the lesser first, so a row of any length sorts as if it went on with larger keys.
"""

from __future__ import annotations

from gradkiln.codegen.cuda.emitter import Word, power_of_two
from gradkiln.codegen.cuda.point import Frame, Grid, Point, unravel
from gradkiln.codegen.cuda.schedules.loop_nest import THREADS
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.kernel import Argsort
from gradkiln.ir.types import I64

_PAIRS_A_THREAD = 4


def emit_sort(frame: Frame, order: Argsort) -> Grid:
    """Write the body of a sorting kernel."""
    fn, (store,), ((axis, length),) = frame.fn, frame.kernel.stores, frame.axes(serial=True).items()
    size = power_of_two(length)
    threads = min(power_of_two(size / 2 / _PAIRS_A_THREAD), 2 * THREADS)
    row, places = Point(frame, unravel(fn.block, frame.axes(serial=False))), frame.params[store.access.param]

    def slot(place: Word) -> Word:
        return row.at({axis: place}).offset(store.access)

    def key(index: Word) -> Word:
        return frame.params[order.keys.param].load(row.at({axis: scalar.cast(index, fn.index)}).offset(order.keys))

    with fn.loop(fn.thread, length, threads) as place:
        places.store(slot(place), scalar.cast(place, I64))
    run = fn.variable(fn.constant(1))
    with fn.repeat(lambda: run.get() < size):
        gap = fn.variable(half := run.get())
        with fn.repeat(lambda: gap.get() > 0):
            distance = gap.get()
            fn.barrier()
            with fn.loop(fn.thread, size // 2, threads) as pair:
                low = pair + (pair & -distance)
                # The first step of a merge pairs each place with its mirror image.
                high = low ^ distance.eq(half).select(half * 2 - 1, distance)
                with fn.when(high < length):
                    i, j = places.load(slot(low)), places.load(slot(high))
                    with fn.when(scalar.precedes((key(j), j), (key(i), i), order.descending)):
                        places.store(slot(low), j)
                        places.store(slot(high), i)
            gap.set(distance >> 1)
        run.set(half * 2)
    return Grid(frame.kernel.domain.rows, threads)
