"""How points are dealt out to threads, and how the threads that share a row combine their results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradkiln.codegen.cuda.emitter import Function, Memory, Reg
from gradkiln.codegen.cuda.point import apply
from gradkiln.codegen.loops.kernel import Axes, Kernel
from gradkiln.codegen.loops.tiling import next_power_of_two
from gradkiln.ir.types import DType

WARP = 32
# The threads of a usual block, and of one that has much to share.
BLOCK_THREADS = 256
LARGE_BLOCK_THREADS = 512
# Where there are threads enough, each takes so many points.
POINTS_PER_THREAD = 4
# So many threads keep a large device busy.
_DEVICE_THREADS = 1 << 17
# So many reductions go through shared memory together.
_REDUCTIONS_AT_ONCE = 4


def threads_for(points: int) -> int:
    """Return the power of two of threads that gives each its usual number of points."""
    return next_power_of_two(points / POINTS_PER_THREAD)


def threads_to_fill_device(rows: int) -> int:
    """Return how many threads each of so many rows needs, to keep the device busy."""
    return next_power_of_two(_DEVICE_THREADS / rows)


def elementwise_points_per_thread(points: int) -> int:
    """Return how many of so many points a thread takes: several only if the device stays busy."""
    return POINTS_PER_THREAD if points > _DEVICE_THREADS * POINTS_PER_THREAD else 1


def stride_cost(kernel: Kernel, axis: int) -> float:
    """Estimate how badly accesses coalesce if neighbouring threads differ along an axis.

    This is the mean logarithm of the strides that are not 0. A store counts twice.
    """
    strides = [load.access.strides[axis] for load in kernel.loads]
    for store in kernel.stores:
        strides += [store.access.strides[axis], store.access.strides[axis]]
    logarithms = [math.log2(1 + abs(stride)) for stride in strides if stride]
    return sum(logarithms) / len(logarithms) if logarithms else 0.0


def in_coalescing_order(kernel: Kernel, axes: Axes) -> Axes:
    """Order axes so that neighbouring threads, which differ along the last, touch neighbouring memory."""
    return {axis: axes[axis] for axis in sorted(axes, key=lambda axis: -stride_cost(kernel, axis))}


class RowThreads:
    """The threads of a block, as so many `rows` of so many `lanes`. This thread is `lane` of `row`.

    If `lanes_are_adjacent`, neighbouring threads share a row. Otherwise they have the same lane of neighbouring rows.
    """

    def __init__(self, fn: Function, rows: int, lanes: int, *, lanes_are_adjacent: bool) -> None:
        self.fn = fn
        self.rows = rows
        self.lanes = lanes
        # How far apart the threads of a row are.
        self.lane_stride = 1 if lanes_are_adjacent else rows
        if lanes_are_adjacent:
            self.row, self.lane = divmod(fn.thread, lanes)
        else:
            self.lane, self.row = divmod(fn.thread, rows)
        self._shared: dict[tuple[DType, int], Memory] = {}

    def share(self, value: Reg, slot: int = 0) -> Memory:
        """Store each thread's value to shared memory, by thread. Others can read it after the next barrier."""
        key = value.dtype, slot
        if key not in self._shared:
            self._shared[key] = self.fn.shared(self.rows * self.lanes, value.dtype)
        self._shared[key].store(self.fn.thread, value)
        return self._shared[key]

    def all_reduce(self, parts: Sequence[tuple[str, Reg]]) -> list[Reg]:
        """Combine each value over the lanes of a row, by its elementwise op, and give every lane the results."""
        if self.lanes == 1:
            return [value for _, value in parts]
        results = []
        for start in range(0, len(parts), _REDUCTIONS_AT_ONCE):
            results += self._tree_reduce(parts[start : start + _REDUCTIONS_AT_ONCE])
        return results

    def _tree_reduce(self, parts: Sequence[tuple[str, Reg]]) -> list[Reg]:
        """In each round, the lower half of the remaining lanes takes in the upper half. Lane 0 ends with the result."""
        fn = self.fn
        shared = [(op, self.share(value, slot)) for slot, (op, value) in enumerate(parts)]
        fn.barrier()
        half = fn.variable(fn.constant(self.lanes // 2))
        with fn.repeat(lambda: half.get() > 0):
            distance = half.get()
            with fn.when(self.lane < distance):
                for op, memory in shared:
                    own = memory.load(fn.thread)
                    other = memory.load(fn.thread + distance * self.lane_stride)
                    memory.store(fn.thread, apply(op, [own, other], memory.dtype))
            fn.barrier()
            half.set(distance >> 1)
        results = [memory.load(fn.thread - self.lane * self.lane_stride) for _, memory in shared]
        # The memory may be used again.
        fn.barrier()
        return results
