"""Keeps expensive values in scratch memory from one sweep of a row to a later one.

Softmax, for example, computes `exp(x - max)` in the sweep that sums it, and needs it again in the sweep that stores.
A row of symbolic length may turn out too long for that memory. The value is then computed again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, instruction_cost
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.schedules.vectorising import Vectorisation
from gradkiln.codegen.loops.kernel import arguments
from gradkiln.codegen.loops.tiling import round_up
from gradkiln.ir.sizes import Dim, possible, provable

# The cached rows must stay in the L2 cache.
_MAX_BYTES = 1 << 18
# A value of at most so many instructions is computed again, since caching it takes a store and a load.
_CHEAP = 2


class _Entry(NamedTuple):
    """The memory for one value along a row, and the sweep that fills it. It ends at byte `end` of the scratch."""

    start: Pointer
    sweep: int
    end: Dim


class RowCache:
    """The cached values of a kernel. `roots` has the values that each sweep needs, and `axes` its loops in order."""

    def __init__(
        self, ctx: KernelContext, vectors: Vectorisation, axes: Sequence[int], roots: Sequence[Sequence[int]]
    ) -> None:
        self._ctx = ctx
        self._entries: dict[int, _Entry] = {}
        # A row is laid out in the order of its loops, in whole vectors. If the lanes are different rows, each of its
        # points takes a vector.
        sizes = ctx.kernel.domain.sizes
        self._strides = [0] * len(sizes)
        elements = 1 if vectors.axis in axes else vectors.lanes
        for axis in reversed(axes):
            self._strides[axis] = elements
            elements *= round_up(sizes[axis], vectors.lanes) if axis == vectors.axis else sizes[axis]
        varies_along_row = [not varying.isdisjoint(axes) for varying in ctx.varying_axes]
        self._allocate(roots, elements, varies_along_row)

    def _allocate(self, roots: Sequence[Sequence[int]], elements: Dim, varies_along_row: Sequence[bool]) -> None:
        """Walk down from each sweep's roots, and stop at an expensive value that an earlier sweep has computed."""
        values = self._ctx.kernel.values
        # What it takes to compute each value again at a point. Whatever is invariant along the row is hoisted.
        costs: list[int] = []
        for value in values:
            costs.append(instruction_cost(value) + sum(costs[arg] for arg in arguments(value) if varies_along_row[arg]))
        first_sweep: dict[int, int] = {}
        used_bytes = 0
        for sweep, needed in enumerate(roots):
            stack = list(needed)
            seen = set()
            while stack:
                number = stack.pop()
                if number in seen or number in self._entries or not varies_along_row[number]:
                    continue
                seen.add(number)
                first_sweep.setdefault(number, sweep)
                dtype = values[number].dtype
                end = used_bytes + round_up(elements * dtype.itemsize, CACHE_LINE)
                if first_sweep[number] < sweep and costs[number] > _CHEAP and possible(end <= _MAX_BYTES):
                    start = (self._ctx.scratch + used_bytes).as_type(dtype)
                    self._entries[number] = _Entry(start, first_sweep[number], end)
                    used_bytes = end
                else:
                    stack += arguments(values[number])

    def load_and_save(self, point: Point, sweep: int) -> None:
        """Load the values that earlier sweeps saved for a point, and save those that this sweep is first to compute."""
        slots = {number: entry.start + point.offset(self._strides) for number, entry in self._entries.items()}
        for number, slot in sorted(slots.items()):
            if self._entries[number].sweep < sweep:
                point.known[number] = self._load(point, number, slot)
        for number, slot in slots.items():
            if self._entries[number].sweep == sweep:
                value = point.value(number).splat(point.lanes)
                with self._ctx.fn.when_at_most(self._entries[number].end, _MAX_BYTES):
                    slot.store(value)

    def _load(self, point: Point, number: int, slot: Pointer) -> Vec:
        fn, end = self._ctx.fn, self._entries[number].end
        if provable(end <= _MAX_BYTES):
            return slot.load(point.lanes)
        value = fn.variable(fn.constant(0, slot.dtype, point.lanes))
        with fn.when_at_most(end, _MAX_BYTES):
            value.set(slot.load(point.lanes))
        with fn.when_at_most(_MAX_BYTES + 1, end):
            value.set(point.at({}).value(number))
        return value.get()
