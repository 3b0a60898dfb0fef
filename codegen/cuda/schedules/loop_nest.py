"""The schedules of elementwise, reducing, scanning, scattering and checking kernels.

None uses atomics, so the order of every sum is fixed, and results are the same from run to run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from gradkiln.codegen.cuda.emitter import Memory, Variable, Word, power_of_two
from gradkiln.codegen.cuda.point import Frame, Grid, Point, apply, unravel
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.kernel import Check, Reduction, generations, is_swept
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import F32, F64, I64, DType

THREADS, WARP = 256, 32
# So many threads keep a large device busy. Beyond that, each takes several points.
_BUSY = 1 << 17
_POINTS_A_THREAD = 4
# A float32 accumulator takes this many terms; longer sums drift, and use float64.
_SHORT_SUM = 256
# So many folds go through shared memory together.
_FOLDS_AT_ONCE = 4


def _elementwise(frame: Frame) -> Grid:
    fn, count, axes = frame.fn, frame.kernel.domain.numel, frame.coalescing(frame.axes(serial=False))
    threads = min(count, THREADS)
    share = threads * (_POINTS_A_THREAD if count > _BUSY * _POINTS_A_THREAD else 1)
    with fn.loop(0, share, threads) as part, fn.when((number := fn.block * share + fn.thread + part) < count):
        Point(frame, unravel(number, axes)).store(frame.kernel.stores)
    return Grid(-(-count // share), threads)


def _checking(frame: Frame, check: Check) -> Grid:
    """One block finds the first point that fails, and reports it unless an earlier step has failed."""
    fn, count, axes = frame.fn, frame.kernel.domain.numel, dict(enumerate(frame.kernel.domain.sizes))
    threads = min(power_of_two(count / _POINTS_A_THREAD), 2 * THREADS)
    first, value = fn.variable(fn.constant(count)), fn.variable(fn.constant(0, I64))
    with fn.loop(fn.thread, count, threads) as number:
        point = Point(frame, unravel(number, axes))
        is_first = ~point.value(check.ok) & first.get().eq(count)
        value.set(is_first.select(point.value(check.value), value.get()))
        first.set(is_first.select(number, first.get()))
        point.store(frame.kernel.stores)
    (least,) = _Lanes(frame, 1, threads, by_row=True).combined([("minimum", first.get())])
    with fn.when((least < count) & least.eq(first.get())), fn.when(frame.table.load(0).eq(0)):
        frame.table.store(0, Word(fn, "step", I64))
        frame.table.store(1, value.get())
    return Grid(1, threads)


class _Lanes:
    """A block of so many `rows`, each with so many `lanes`. If `by_row`, a row's lanes are neighbouring threads."""

    def __init__(self, frame: Frame, rows: int, lanes: int, by_row: bool) -> None:
        self.fn, self.rows, self.lanes = frame.fn, rows, lanes
        self.unit = 1 if by_row else rows
        slow, fast = divmod(self.fn.thread, lanes if by_row else rows)
        self.row, self.lane = (slow, fast) if by_row else (fast, slow)
        self._shared: dict[tuple[DType, int], Memory] = {}

    def published(self, value: Word, slot: int = 0) -> Memory:
        """Return shared memory that will hold each thread's value after the next barrier."""
        if (value.dtype, slot) not in self._shared:
            self._shared[value.dtype, slot] = self.fn.shared(self.rows * self.lanes, value.dtype)
        self._shared[value.dtype, slot].store(self.fn.thread, value)
        return self._shared[value.dtype, slot]

    def combined(self, parts: Sequence[tuple[str, Word]]) -> list[Word]:
        """Join the lanes' values by elementwise ops, in a tree, and give every lane the results."""
        fn, results = self.fn, list[Word]()
        if self.lanes == 1:
            return [value for _, value in parts]
        for start in range(0, len(parts), _FOLDS_AT_ONCE):
            group = [
                (op, self.published(x, slot)) for slot, (op, x) in enumerate(parts[start : start + _FOLDS_AT_ONCE])
            ]
            fn.barrier()
            half = fn.variable(fn.constant(self.lanes // 2))
            with fn.repeat(lambda half=half: half.get() > 0):  # type: ignore[misc]
                with fn.when(self.lane < (distance := half.get())):
                    for op, memory in group:
                        pair = [memory.load(fn.thread), memory.load(fn.thread + distance * self.unit)]
                        memory.store(fn.thread, apply(op, pair, memory.dtype))
                fn.barrier()
                half.set(distance >> 1)
            results += [memory.load(fn.thread - self.lane * self.unit) for _, memory in group]
            fn.barrier()
        return results


class _Rows:
    """A kernel with serial axes. The threads of a block share a few rows."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.fn, self.kernel = frame, frame.fn, frame.kernel
        self.serial, parallel = frame.axes(serial=True), frame.coalescing(frame.axes(serial=False))
        self.length, self.count = math.prod(self.serial.values()), math.prod(parallel.values())
        self.swept = [store for store in self.kernel.stores if is_swept(self.kernel, store)]
        self.scans = {n: v for n, v in enumerate(self.kernel.values) if isinstance(v, Reduction) and v.is_scan}
        self.scatters = any(store.access.lookup for store in self.swept)
        self.block = self._block(parallel)
        number = self.fn.block * self.block.rows + self.block.row
        # Threads beyond the last row repeat it, since all must reach the barriers, and store nothing.
        self.exists = number < self.count
        self.row = Point(frame, unravel(number.at_most(self.count - 1), parallel))

    def _block(self, parallel: Mapping[int, int]) -> _Lanes:
        spreads = [min(map(self.frame.spread, axes), default=math.inf) for axes in (self.serial, parallel)]
        by_row = spreads[0] <= spreads[1] and not self.scatters
        lanes = power_of_two(self.length / _POINTS_A_THREAD) if self.length > 2 * _POINTS_A_THREAD else 1
        if self.scans or not by_row:
            lanes = min(lanes, power_of_two(_BUSY / self.count))
        if any(OPS[scan.op].is_ordered(scan.dtype) for scan in self.scans.values()):
            lanes = 1
        if self.scatters:
            # Each lane goes through every index, so lanes help only while they take turns at one kind of store.
            lanes = min(lanes, WARP) if len(self.kernel.stores) == 1 else 1
        rows = 1 if by_row else min(power_of_two(self.count), WARP)
        lanes = min(lanes, THREADS if by_row else 2 * THREADS // rows)
        return _Lanes(self.frame, min(max(rows, THREADS // lanes), power_of_two(self.count)), lanes, by_row)

    def _accumulator(self, fold: Reduction) -> Variable:
        is_long_sum = OPS[fold.op].combine == "add" and self.length > _SHORT_SUM * self.block.lanes
        dtype = F64 if fold.dtype is F32 and (fold.is_scan or is_long_sum) else fold.dtype
        identity = OPS[fold.op].identity
        assert identity is not None
        return self.fn.variable(self.fn.constant(identity(dtype), dtype))

    @staticmethod
    def _add(fold: Reduction, total: Variable, term: Word) -> None:
        dtype = total.like.dtype
        total.set(apply(OPS[fold.op].combine, [total.get(), scalar.cast(term, dtype)], dtype))

    def _reduce(self, numbers: Sequence[int]) -> None:
        folds = [fold for number in numbers if isinstance(fold := self.kernel.values[number], Reduction)]
        totals, axes = list(map(self._accumulator, folds)), self.frame.coalescing(self.serial)
        with self.fn.loop(self.block.lane, self.length, self.block.lanes) as step:
            point = self.row.at(unravel(step, axes))
            for fold, total in zip(folds, totals, strict=True):
                self._add(fold, total, point.value(fold.arg))
        results = self.block.combined(
            [(OPS[f.op].combine, total.get()) for f, total in zip(folds, totals, strict=True)]
        )
        self.row.known |= {n: scalar.cast(x, fold.dtype) for n, fold, x in zip(numbers, folds, results, strict=True)}

    def _scan(self) -> None:
        """Each lane has a stretch of the row, and starts from the sums of the stretches before it."""
        fn, block, ((number, scan),) = self.fn, self.block, self.scans.items()
        stretch = -(-self.length // block.lanes)
        bounds = block.lane * stretch, (block.lane * stretch + stretch).at_most(self.length)
        total = self._accumulator(scan)
        if block.lanes > 1:
            own = self._accumulator(scan)
            with fn.loop(*bounds) as step:
                self._add(scan, own, self.row.at(unravel(step, self.serial)).value(scan.arg))
            sums = block.published(own.get())
            fn.barrier()
            with fn.loop(0, block.lane) as lane:
                self._add(scan, total, sums.load(fn.thread + (lane - block.lane) * block.unit))
        with fn.when(self.exists), fn.loop(*bounds) as step:
            point = self.row.at(unravel(step, self.serial))
            self._add(scan, total, point.value(scan.arg))
            point.known[number] = scalar.cast(total.get(), scan.dtype)
            point.store(self.swept)

    def _scatter(self) -> None:
        """The lanes divide the destinations, so that writes to one element keep their order."""
        access = next(store.access for store in self.swept if store.access.lookup)
        with self.fn.when(self.exists), self.fn.loop(0, self.length) as step:
            point = self.row.at(unravel(step, self.serial))
            with self.fn.when((point.looked_up(access) & (self.block.lanes - 1)).eq(self.block.lane)):
                point.store(self.swept)

    def emit(self) -> Grid:
        fn, block = self.fn, self.block
        for numbers in generations(self.kernel):
            self._reduce(numbers)
        if self.scans:
            self._scan()
        elif self.scatters:
            self._scatter()
        elif self.swept:
            with fn.when(self.exists), fn.loop(block.lane, self.length, block.lanes) as step:
                self.row.at(unravel(step, self.frame.coalescing(self.serial))).store(self.swept)
        if stores := list(itertools.filterfalse(self.swept.__contains__, self.kernel.stores)):
            if self.swept and block.lanes > 1:
                # A row's value may replace one that other lanes are still reading.
                fn.barrier()
            with fn.when(self.exists & block.lane.eq(0)):
                self.row.at({}).store(stores)
        return Grid(-(-self.count // block.rows), block.rows * block.lanes)


def emit_nest(frame: Frame) -> Grid:
    """Write the body of a kernel that has no product, attention or order."""
    if frame.kernel.check:
        return _checking(frame, frame.kernel.check)
    return _Rows(frame).emit() if any(frame.kernel.domain.reduced) else _elementwise(frame)
