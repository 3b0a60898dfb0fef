"""The schedule of elementwise, reducing, scanning, scattering and checking kernels.

One axis is vectorised. Tasks divide the parallel axes, and each row is swept once for every generation of folds,
and once more to store. The order of a sum is fixed here, so results do not depend on the number of threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from gradkiln.codegen.cpu import maths
from gradkiln.codegen.cpu.emitter import Variable, Vec
from gradkiln.codegen.cpu.point import Frame, Point, Work
from gradkiln.codegen.cpu.pointer import CACHE_LINE, SHORT_STRIDE, Pointer
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.kernel import Apply, Check, Kernel, Load, Reduction, Store, arguments, generations, is_swept
from gradkiln.ir.layout import Layout, may_repeat
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import F32, F64, I64, DType

# Points in a task of an elementwise kernel: enough to hide the task's index arithmetic.
_TASK_POINTS = 2048
# Values kept between sweeps must stay in the second-level cache.
_STASH_BYTES = 1 << 18
# A float32 accumulator takes this many terms; longer sums drift, and use float64.
_SHORT_SUM = 256
_CYCLES_PER_STREAM = 2
# A kernel of this many points is worth more code: wider vectors, and windows such as 3 by 3 written out.
_LARGE, _LONG_BODY, _WINDOW = 1 << 16, 160, 9
_BEYOND_THE_CACHE, _BYTES_AHEAD = 1 << 20, 4096


def _is_ordered(kernel: Kernel) -> bool:
    scans = any(isinstance(value, Reduction) and value.is_scan for value in kernel.values)
    return scans or any(store.access.lookup for store in kernel.stores)


def _vector_axis(kernel: Kernel, lanes: int) -> int | None:
    """Choose the axis along which the fewest accesses need a gather or a scatter, and the fewest lanes idle."""
    sizes, serial = kernel.domain
    accesses = [value.access for value in kernel.values if isinstance(value, Load)]
    accesses += [store.access for store in kernel.stores]

    def cycles(axis: int) -> float:
        strides = [access.strides[axis] for access in accesses if access.strides[axis] not in (0, 1)]
        strided = sum(3 * stride if 0 < stride <= SHORT_STRIDE else 2 * lanes for stride in strides)
        return (len(kernel.values) + strided) / min(sizes[axis], lanes)

    allowed = [axis for axis in range(len(sizes)) if not (serial[axis] and _is_ordered(kernel))]
    return min(reversed(allowed), key=cycles, default=None)


class _Nest:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.fn, self.kernel = frame, frame.fn, frame.kernel
        self.sizes, serial = self.kernel.domain
        self.serial = [axis for axis in range(len(serial)) if serial[axis]]
        floats = [max(value.dtype.itemsize, 4) for value in self.kernel.values if value.dtype.is_floating_point]
        self.native = frame.target.vector_bytes // min(floats, default=4)
        self.axis = _vector_axis(self.kernel, self.native)
        self.lanes = self.choose_lanes()
        self.row_stores = [store for store in self.kernel.stores if not is_swept(self.kernel, store)]
        self.swept_stores = [store for store in self.kernel.stores if is_swept(self.kernel, store)]
        self.generations = generations(self.kernel)
        self.row_length = self.kernel.domain.numel // self.kernel.domain.rows
        is_short = self.row_length <= _WINDOW and self.row_length * frame.instructions() <= 2 * _LONG_BODY
        self.is_unrolled = is_short and self.kernel.domain.numel >= _LARGE
        self.stash: dict[int, Pointer] = {}
        self.stashed_in: dict[int, int] = {}
        # The serial axes outermost first, and a layout of scratch memory for one row.
        self.serial.sort(key=lambda axis: axis == self.axis)
        self.stash_strides = [0] * len(self.sizes)
        self.stash_length = 1 if self.axis in self.serial else self.lanes
        for axis in reversed(self.serial):
            self.stash_strides[axis] = self.stash_length
            self.stash_length *= self.sizes[axis] + (-self.sizes[axis] % self.lanes if axis == self.axis else 0)
        self.plan_stash()

    def choose_lanes(self) -> int:
        """Take several registers' worth where latency would bound the loop: for folds, and for short bodies."""
        if self.axis is None:
            return 1
        instructions = self.frame.instructions()
        registers = 4 if self.serial and instructions <= 16 else 2 if instructions <= 64 else 1
        if self.kernel.domain.numel >= _LARGE and instructions <= _LONG_BODY:
            # Long chains of arithmetic overlap only if they are interleaved.
            registers = max(registers, self.frame.target.registers // 8)
        size = self.sizes[self.axis]
        while registers > 1 and -size % (registers * self.native) >= max(self.native, size // 8):
            registers //= 2
        return min(registers * self.native, 1 << (size - 1).bit_length())

    def roots(self, sweep: int) -> list[int]:
        """Return the values that a sweep must have at each point."""
        if sweep < len(self.generations):
            return [arg for fold in self.generations[sweep] for arg in arguments(self.kernel.values[fold])]
        return self.stored_values(self.swept_stores)

    @staticmethod
    def stored_values(stores: Iterable[Store]) -> list[int]:
        return [v for s in stores for v in (s.value, *([s.access.lookup.index] if s.access.lookup else []))]

    def plan_stash(self) -> None:
        """Keep in scratch memory what one sweep computes, a later one needs, and takes more than a load or two."""
        values, first_sweep, used = self.kernel.values, dict[int, int](), 0
        costs: list[int] = []
        changes = [not axes.isdisjoint(self.serial) for axes in self.frame.varying]
        for value in values:
            own = OPS[value.op].cost if isinstance(value, Apply) else 1
            costs.append(own + sum(costs[arg] for arg in arguments(value) if changes[arg]))
        for sweep in range(len(self.generations) + 1):
            stack, seen = self.roots(sweep), set()
            while stack:
                number = stack.pop()
                if number in seen or number in self.stash or not changes[number]:
                    continue
                seen.add(number)
                size = -(-self.stash_length * values[number].dtype.itemsize // 64) * 64
                if first_sweep.setdefault(number, sweep) < sweep and costs[number] > 2 and used + size <= _STASH_BYTES:
                    self.stash[number] = (self.frame.scratch + used).as_type(values[number].dtype)
                    self.stashed_in[number] = first_sweep[number]
                    used += size
                else:
                    stack += arguments(values[number])

    def prefetch(self, point: Point) -> None:
        """Ask for what large operands will give further on in the innermost loop."""
        for load in (value for value in self.kernel.values if isinstance(value, Load) and not value.access.lookup):
            strides, itemsize = load.access.strides, load.dtype.itemsize
            visited = Layout(self.sizes, strides).without_repeats()
            is_stream = visited.numel * itemsize >= _BEYOND_THE_CACHE and not may_repeat(visited)
            if self.axis is not None and strides[self.axis] == 1 and is_stream:
                ahead = _BYTES_AHEAD // itemsize
                if self.serial and self.axis not in self.serial:
                    step, count = strides[self.serial[-1]], ahead // self.lanes
                    ahead = step * count if self.sizes[self.serial[-1]] > 2 * count else 2 * self.lanes
                for line in range(0, self.lanes, max(CACHE_LINE // itemsize, 1)):
                    (point.address(load.access) + (ahead + line)).prefetch(near=True)

    def sweep(self, row: Point, sweep: int, body: Callable[[Point], None]) -> None:
        """Run `body` at each point of a row."""

        def visit(point: Point) -> None:
            slots = {number: slot + point.offset(self.stash_strides) for number, slot in self.stash.items()}
            point.known.update({n: slot.load(self.lanes) for n, slot in slots.items() if self.stashed_in[n] < sweep})
            for number, slot in slots.items():
                if self.stashed_in[number] == sweep:
                    slot.store(point.value(number).splat(self.lanes))
            if sweep == 0:
                self.prefetch(point)
            body(point)

        def descend(point: Point, axes: Sequence[int]) -> None:
            point.hoist(self.roots(sweep))
            if not axes:
                visit(point)
            elif axes[0] == self.axis:
                point.along_lanes(0, self.sizes[axes[0]], visit)
            else:
                size = self.sizes[axes[0]]
                for start, stop in itertools.pairwise(range(size + 1)) if self.is_unrolled else [(0, size)]:
                    with self.fn.loop(start, stop) as index:
                        inner = point.at({axes[0]: index})
                        descend(inner, axes[1:]) if axes[1:] else visit(inner)

        descend(row, self.serial)

    def accumulator(self, fold: Reduction) -> Variable:
        terms = self.row_length // (self.lanes if self.axis in self.serial else 1)
        precise = fold.dtype is F32 and (fold.is_scan or (OPS[fold.op].combine == "add" and terms > _SHORT_SUM))
        return self.fn.variable(self.identity(fold, F64 if precise else fold.dtype))

    def identity(self, fold: Reduction, dtype: DType) -> Vec:
        identity = OPS[fold.op].identity
        assert identity is not None
        return self.fn.constant(identity(dtype), dtype, self.lanes)

    def accumulate(self, point: Point, fold: Reduction, total: Variable) -> None:
        dtype = total.like.dtype
        term = scalar.cast(point.value(fold.arg), dtype)
        if point.mask and self.axis in self.serial:
            term = point.mask.select(term, self.identity(fold, dtype))
        total.set(maths.apply(OPS[fold.op].combine, [total.get(), term], dtype))

    def folds(self, numbers: Iterable[int]) -> dict[int, tuple[Reduction, Variable]]:
        values = self.kernel.values
        return {n: (fold, self.accumulator(fold)) for n in numbers if isinstance(fold := values[n], Reduction)}

    def reduce(self, row: Point, sweep: int) -> None:
        folds = self.folds(self.generations[sweep])

        def body(point: Point) -> None:
            for fold, total in folds.values():
                self.accumulate(point, fold, total)

        self.sweep(row, sweep, body)
        for number, (fold, total) in folds.items():
            result = total.get()
            while self.axis in self.serial and result.lanes > 1:
                half = result.lanes // 2
                halves = [result.shuffle(result, range(start, start + half)) for start in (0, half)]
                result = maths.apply(OPS[fold.op].combine, halves, result.dtype)
            row.known[number] = scalar.cast(result, fold.dtype)

    def row(self, row: Point) -> None:
        for sweep in range(len(self.generations)):
            self.reduce(row, sweep)
        if not self.serial:
            self.prefetch(row)
        if self.swept_stores:
            scans = self.folds(n for n in range(len(self.kernel.values)) if not self.generations)

            def body(point: Point) -> None:
                for number, (scan, total) in scans.items():
                    self.accumulate(point, scan, total)
                    point.known[number] = scalar.cast(total.get(), scan.dtype)
                point.store(self.swept_stores)

            self.sweep(row, len(self.generations), body)
        row.store(self.row_stores)
        if self.kernel.check:
            self.check(row, self.kernel.check)

    def check(self, point: Point, check: Check) -> None:
        bad = ~point.value(check.ok)
        bad, value = bad & point.mask if point.mask else bad, point.value(check.value)
        with self.fn.when(bad.any()), self.fn.loop(0, bad.lanes) as lane, self.fn.when(bad.lane(lane)):
            self.frame.scratch.as_type(I64).store(value.lane(lane))
            self.fn.leave(1)

    def emit(self) -> Work:
        frame, axis = self.frame, self.axis
        sizes = {a: size for a, size in enumerate(self.sizes) if a not in self.serial and a != axis}
        chunk = max(_TASK_POINTS // self.row_length // self.lanes, 1) * self.lanes
        if axis is not None and axis not in self.serial:
            sizes[axis] = -(-self.sizes[axis] // chunk)
        # What no fold feeds, and no loop changes, is computed once.
        free: list[bool] = []
        for value in self.kernel.values:
            free.append(not isinstance(value, Reduction) and all(free[arg] for arg in arguments(value)))
        outside = Point(frame, axis, self.lanes)
        outside.hoist(number for number, is_free in enumerate(free) if is_free)
        with self.fn.loop(frame.first_task, frame.end_task) as task:
            indices = frame.unravel(task, sizes)
            if axis is not None and axis in indices:
                start = indices.pop(axis) * chunk
                point = outside.at(indices)
                point.hoist(number for number, is_free in enumerate(free) if is_free)
                if sizes[axis] == 1:
                    point.along_lanes(0, self.sizes[axis], self.row)
                else:
                    point.along_lanes(start, (start + chunk).at_most(self.sizes[axis]), self.row)
            else:
                self.row(outside.at(indices))
        per_vector = frame.instructions() / 2 + _CYCLES_PER_STREAM * len(self.kernel.params)
        cycles = self.kernel.domain.numel / min(self.lanes, self.native) * per_vector
        # A check reports its first failure, and so stays on one thread.
        return Work(math.prod(sizes.values()), 0 if self.kernel.check else cycles)


def emit_nest(frame: Frame) -> Work:
    """Write the body of a kernel that has no product and no order."""
    return _Nest(frame).emit()
