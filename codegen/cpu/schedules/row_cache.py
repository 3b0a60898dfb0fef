"""Keeps expensive values in scratch memory from one sweep of a row to a later one.

Softmax, for example, computes `exp(x - max)` in the sweep that sums it, and needs it again in the sweep that stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, instruction_cost
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.schedules.vectorising import Vectorisation
from gradkiln.codegen.loops.kernel import arguments
from gradkiln.codegen.loops.tiling import round_up

# The cached rows must stay in the L2 cache.
_MAX_BYTES = 1 << 18
# A value of at most so many instructions is computed again, since caching it takes a store and a load.
_CHEAP = 2


class _Entry(NamedTuple):
    """The memory for one value along a row, and the sweep that fills it."""

    start: Pointer
    sweep: int


class RowCache:
    """The cached values of a kernel. `roots` has the values that each sweep needs, and `axes` its loops in order."""

    def __init__(
        self, ctx: KernelContext, vectors: Vectorisation, axes: Sequence[int], roots: Sequence[Sequence[int]]
    ) -> None:
        self._ctx = ctx
        self._lanes = vectors.lanes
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

    def _allocate(self, roots: Sequence[Sequence[int]], elements: int, varies_along_row: Sequence[bool]) -> None:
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
                nbytes = round_up(elements * dtype.itemsize, CACHE_LINE)
                if first_sweep[number] < sweep and costs[number] > _CHEAP and used_bytes + nbytes <= _MAX_BYTES:
                    start = (self._ctx.scratch + used_bytes).as_type(dtype)
                    self._entries[number] = _Entry(start, first_sweep[number])
                    used_bytes += nbytes
                else:
                    stack += arguments(values[number])

    def load_and_save(self, point: Point, sweep: int) -> None:
        """Load the values that earlier sweeps saved for a point, and save those that this sweep is first to compute."""
        slots = {number: entry.start + point.offset(self._strides) for number, entry in self._entries.items()}
        for number, slot in slots.items():
            if self._entries[number].sweep < sweep:
                point.known[number] = slot.load(self._lanes)
        for number, slot in slots.items():
            if self._entries[number].sweep == sweep:
                slot.store(point.value(number).splat(self._lanes))
