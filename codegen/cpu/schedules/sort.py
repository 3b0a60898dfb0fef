"""The schedule of `Argsort`: a heapsort of each row's indices, in the result's own memory.

    for each row:                                   parallel: a task is one row
        for root in reversed(range(length)):
            sift index `root` down from `root`      builds a max-heap of the indices, ordered by their keys
        for end in reversed(range(1, length)):
            move the heap's top to `end`, and sift the index that was there down from the top

Nothing is vectorised. Ties are broken by index, which makes the sort stable though heapsort is not.
"""

from __future__ import annotations

import math

from gradkiln.codegen.cpu.context import KernelContext, Work, scaled
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.kernel import Argsort
from gradkiln.ir.sizes.estimates import typical

_CYCLES_PER_COMPARISON = 16


class _Heap:
    """A binary heap of one row's indices, in the memory of that row of the result."""

    def __init__(self, row: Point, argsort: Argsort, axis: int) -> None:
        (store,) = row.ctx.kernel.stores
        self._fn = row.ctx.fn
        self._descending = argsort.descending
        self._keys = row.address(argsort.keys)
        self._key_stride = argsort.keys.strides[axis]
        self._slots = row.address(store.access)
        self._slot_stride = store.access.strides[axis]

    def get(self, slot: Vec) -> Vec:
        return (self._slots + slot * self._slot_stride).load()

    def put(self, slot: Vec, index: Vec) -> None:
        (self._slots + slot * self._slot_stride).store(index)

    def _precedes(self, i: Vec, j: Vec) -> Vec:
        a = (self._keys + i * self._key_stride).load()
        b = (self._keys + j * self._key_stride).load()
        return scalar.precedes((a, i), (b, j), self._descending)

    def sift_down(self, index: Vec, root: Vec, size: Vec) -> None:
        """Put `index` into the heap under the empty slot `root`, within the first `size` slots."""
        fn = self._fn
        hole = fn.variable(root)
        # Setting this to 0 leaves the loop.
        limit = fn.variable(size)
        with fn.repeat(lambda: hole.get() * 2 + 1 < limit.get()):
            left = hole.get() * 2 + 1
            right = (left + 1).at_most(size - 1)
            larger_child = self._precedes(self.get(left), self.get(right)).select(right, left)
            sinks = self._precedes(index, self.get(larger_child))
            limit.set(sinks.select(size, 0))
            with fn.when(sinks):
                self.put(hole.get(), self.get(larger_child))
                hole.set(larger_child)
        self.put(hole.get(), index)


def emit_sort(ctx: KernelContext, argsort: Argsort) -> Work:
    """Write the body of a sorting kernel."""
    fn, kernel = ctx.fn, ctx.kernel
    ((axis, length),) = kernel.reduction_axes.items()
    with ctx.task_loop(kernel.parallel_axes) as indices:
        heap = _Heap(Point(ctx, indices=indices), argsort, axis)
        with fn.loop(0, length) as count:
            root = length - 1 - count
            heap.sift_down(root, root, fn.constant(length))
        with fn.loop(1, length) as count:
            top = fn.constant(0)
            end = length - count
            displaced = heap.get(end)
            heap.put(end, heap.get(top))
            heap.sift_down(displaced, top, end)
    return Work(kernel.domain.rows, scaled(kernel.domain.numel, math.log2(typical(length)) * _CYCLES_PER_COMPARISON))
