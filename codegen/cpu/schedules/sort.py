"""The schedule of `Argsort`: a heap sort of each row's indices, in the result's own memory."""

from __future__ import annotations

import math

from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Frame, Point, Work
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.kernel import Argsort

_CYCLES_PER_COMPARISON = 16


def emit_sort(frame: Frame, order: Argsort) -> Work:
    """Write the body of a sorting kernel."""
    fn, (sizes, serial) = frame.fn, frame.kernel.domain
    (store,) = frame.kernel.stores
    axis = serial.index(True)
    length = sizes[axis]
    rows = {a: size for a, size in enumerate(sizes) if a != axis}
    with fn.loop(frame.first_task, frame.end_task) as task:
        row = Point(frame, None, 1, frame.unravel(task, rows))
        keys = row.address(order.keys)
        heap = row.address(store.access)

        def get(place: Vec) -> Vec:
            return (heap + place * store.access.strides[axis]).load()

        def put(place: Vec, index: Vec) -> None:
            (heap + place * store.access.strides[axis]).store(index)

        def precedes(i: Vec, j: Vec) -> Vec:
            a, b = ((keys + index * order.keys.strides[axis]).load() for index in (i, j))
            return scalar.precedes((a, i), (b, j), order.descending)

        def sift(index: Vec, top: Vec, size: Vec) -> None:
            hole, limit = fn.variable(top), fn.variable(size)
            with fn.repeat(lambda: hole.get() * 2 + 1 < limit.get()):
                left = hole.get() * 2 + 1
                right = (left + 1).at_most(size - 1)
                child = precedes(get(left), get(right)).select(right, left)
                sinks = precedes(index, get(child))
                limit.set(sinks.select(size, 0))
                with fn.when(sinks):
                    put(hole.get(), get(child))
                    hole.set(child)
            put(hole.get(), index)

        with fn.loop(0, length) as count:
            top = -count + (length - 1)
            sift(top, top, fn.constant(length))
        with fn.loop(1, length) as count:
            last, first = -count + length, fn.constant(0)
            displaced = get(last)
            put(last, get(first))
            sift(displaced, first, last)
    return Work(math.prod(rows.values()), frame.kernel.domain.numel * math.log2(length) * _CYCLES_PER_COMPARISON)
