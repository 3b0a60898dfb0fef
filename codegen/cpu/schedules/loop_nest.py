"""The schedule of kernels with no anchor: elementwise ops, reductions, scans, gathers, scatters and checks.

A *row* is the points that are reduced together, and a *sweep* is one loop over a row.

    for each row:                                   parallel
        for each group of independent reductions:   unrolled: softmax has two, the maximum and then the sum
            for each point of the row:              a sweep, with the accumulators in registers
                accumulate
        for each point of the row:                  a last sweep, if anything is stored along the row
            advance the scans, and store
        store what has one value a row, and check

An elementwise kernel has no reduction axes, so each point is a row, and only the last line remains.

`vectorising.py` picks one axis to vectorise. If it is a reduction axis, each lane accumulates a part of the row, the
lanes are combined after the sweep, and a task is one row. If it is a parallel axis, each lane has a row of its own, and
a task is a chunk of that axis. Either way the order of a sum is fixed here, whatever the number of threads.

Along a symbolic axis, the tail is a loop of its own with a mask that is made at run time.

A later sweep computes its values again from the operands, except for the expensive ones that `row_cache.py` keeps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from gradkiln.codegen.cpu import maths
from gradkiln.codegen.cpu.context import KernelContext, Work, scaled
from gradkiln.codegen.cpu.emitter import Function, Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import CACHE_LINE
from gradkiln.codegen.cpu.schedules.row_cache import RowCache
from gradkiln.codegen.cpu.schedules.vectorising import vectorise
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.accumulator import MAX_FLOAT32_TERMS, combining_op, initial_value
from gradkiln.codegen.loops.kernel import Check, Kernel, Load, Reduction, Store, arguments
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.layout import Layout, may_repeat
from gradkiln.ir.sizes import Dim, is_symbolic, possible, provable
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import I64

# The points in a task that has a chunk of rows: enough to hide the task's index arithmetic.
_TASK_POINTS = 2048
# The memory traffic of one vector of one parameter.
_CYCLES_PER_PARAM = 2
# An operand of this many bytes does not fit the L2 cache, and is prefetched so far ahead.
_STREAMING_BYTES = 1 << 20
_PREFETCH_BYTES = 4096


def emit_loop_nest(ctx: KernelContext) -> Work:
    """Write the body of a kernel that has no anchor."""
    return _LoopNestEmitter(ctx).emit()


class _Accumulator:
    """The running result of a reduction or a scan, in a vector. If `lanes_share_row`, each lane has a part of it.

    There is one for each of the `widths` of a vector, since a symbolic tail has narrower ones.
    """

    def __init__(
        self, fn: Function, reduction: Reduction, terms: Dim, widths: Collection[int], lanes_share_row: bool
    ) -> None:
        self._fn = fn
        self._reduction = reduction
        self._lanes_share_row = lanes_share_row
        self._initial, self._dtype = initial_value(reduction, terms)
        self._totals = {width: fn.variable(self._identity(width)) for width in widths}

    def _identity(self, lanes: int) -> Vec:
        return self._fn.constant(self._initial, self._dtype, lanes)

    def _combine(self, a: Vec, b: Vec) -> Vec:
        return maths.apply(combining_op(self._reduction), [a, b], self._dtype)

    def add(self, point: Point) -> None:
        term = scalar.cast(point.value(self._reduction.arg), self._dtype)
        if point.mask and self._lanes_share_row:
            term = point.mask.select(term, self._identity(point.lanes))
        total = self._totals[point.lanes]
        total.set(self._combine(total.get(), term))

    def result(self) -> Vec:
        total = self._totals[max(self._totals)].get()
        # A horizontal reduction, by halves.
        while self._lanes_share_row and total.lanes > 1:
            total = self._combine(*total.halves())
            if total.lanes in self._totals:
                total = self._combine(total, self._totals[total.lanes].get())
        return scalar.cast(total, self._reduction.dtype)


def _values_read_by(stores: Sequence[Store]) -> list[int]:
    values = []
    for store in stores:
        values.append(store.value)
        if store.access.indirect:
            values.append(store.access.indirect.index)
    return values


def _independent_of_reductions(kernel: Kernel) -> list[int]:
    """Return the values that are known before any sweep."""
    is_independent: list[bool] = []
    for value in kernel.values:
        is_independent.append(not isinstance(value, Reduction) and all(is_independent[arg] for arg in arguments(value)))
    return [number for number in range(len(kernel.values)) if is_independent[number]]


class _LoopNestEmitter:
    def __init__(self, ctx: KernelContext) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.kernel = kernel = ctx.kernel
        self.sizes = kernel.domain.sizes
        self.vectors = vectorise(ctx)
        self.lanes_share_row = self.vectors.axis in kernel.reduction_axes
        # The loops of a sweep, outermost first. The vectorised one is innermost.
        self.sweep_axes = sorted(kernel.reduction_axes, key=lambda axis: axis == self.vectors.axis)
        self.reductions_by_sweep = kernel.reductions_by_sweep()
        # The values that each sweep needs at each point.
        self.sweep_roots = [[reduction.arg for reduction in group.values()] for group in self.reductions_by_sweep]
        self.sweep_roots.append(_values_read_by(kernel.point_stores))
        self.cache = RowCache(ctx, self.vectors, self.sweep_axes, self.sweep_roots)
        # The loads that may be worth prefetching, by the bytes that they read.
        self.streams: dict[Dim, list[Load]] = {}
        for load in kernel.loads:
            if possible((nbytes := self.streamed_bytes(load)) >= _STREAMING_BYTES):
                self.streams.setdefault(nbytes, []).append(load)

    def emit(self) -> Work:
        axis = self.vectors.axis
        hoistable = _independent_of_reductions(self.kernel)
        outside = Point(self.ctx, axis, self.vectors.lanes)
        outside.hoist(hoistable)
        if axis is None or self.lanes_share_row:
            tasks = self.task_for_each_row(outside)
        else:
            tasks = self.task_for_each_chunk(outside, axis, hoistable)
        # A check reports its first failure, so it claims to be too short to share among threads.
        return Work(tasks, 0 if self.kernel.check else self.cycles())

    def cycles(self) -> Dim:
        per_vector = self.ctx.cycles_per_vector() + _CYCLES_PER_PARAM * len(self.kernel.params)
        return scaled(self.kernel.domain.numel, per_vector / min(self.vectors.lanes, self.vectors.register_lanes))

    def task_for_each_row(self, outside: Point) -> Dim:
        """Emit the loop over tasks that are single rows, and return their number."""
        with self.ctx.task_loop(self.kernel.parallel_axes) as indices:
            self.row(outside.at(indices))
        return self.kernel.domain.rows

    def task_for_each_chunk(self, outside: Point, axis: int, hoistable: Sequence[int]) -> Dim:
        """Emit the loop over tasks that are chunks of the parallel, vectorised `axis`, and return their number."""
        lanes, size = self.vectors.lanes, self.sizes[axis]
        chunk = max(_TASK_POINTS // typical(self.kernel.row_length) // lanes, 1) * lanes
        # Threads take the slowest index apart, and would all write each cache line if that moved within one.
        order = sorted(self.kernel.parallel_axes, key=self.stays_in_a_line)
        others = {other: self.sizes[other] for other in order if other != axis}
        chunks = {axis: ceil_div(size, chunk)}
        # The fastest index of the tasks is the cheapest to advance, so it is not spent on an axis of one chunk.
        # A check must go in order, to find the first failure.
        task_axes = chunks | others if typical(size) <= chunk and not self.kernel.check else others | chunks
        with self.ctx.task_loop(task_axes) as indices:
            start = indices.pop(axis) * chunk
            point = outside.at(indices)
            point.hoist(hoistable)
            if provable(size <= chunk):
                point.vector_loop(0, size, self.row, self.vectors.tail_lanes)
            else:
                point.vector_loop(start, (start + chunk).at_most(size), self.row, self.vectors.tail_lanes)
        return math.prod(task_axes.values())

    def stays_in_a_line(self, axis: int) -> bool:
        """Whether all that some store writes along an axis fits a cache line, as a pixel's few channels do."""
        kernel = self.kernel
        steps = (store.access.strides[axis] * kernel.params[store.access.param].itemsize for store in kernel.stores)
        return any(provable(step > 0) and provable(step * self.sizes[axis] <= CACHE_LINE) for step in steps)

    def row(self, row: Point) -> None:
        """Emit all the work of one row, or of one vector of rows."""
        for sweep, reductions in enumerate(self.reductions_by_sweep):
            self.reducing_sweep(row, sweep, reductions)
        if not self.sweep_axes:
            self.prefetch(row)
        if self.kernel.point_stores:
            self.storing_sweep(row)
        row.store(self.kernel.row_stores)
        if self.kernel.check:
            self.check(row, self.kernel.check)

    def accumulators(self, row: Point, reductions: Mapping[int, Reduction], terms: Dim) -> dict[int, _Accumulator]:
        widths = [row.lanes]
        if self.lanes_share_row and is_symbolic(self.sizes[self.sweep_axes[-1]] % row.lanes):
            widths.append(self.vectors.tail_lanes)
        return {
            number: _Accumulator(self.fn, reduction, terms, widths, self.lanes_share_row)
            for number, reduction in reductions.items()
        }

    def terms_in_a_lane(self) -> Dim:
        """Return about how many terms one lane of an accumulator takes in a sweep."""
        if not self.lanes_share_row:
            return self.kernel.row_length
        *outer, size = (self.sizes[axis] for axis in self.sweep_axes)
        lanes = self.vectors.lanes
        if not is_symbolic(size):
            return self.kernel.row_length // lanes
        # The vectors were not narrowed to this axis, which may turn out to fill only a few lanes.
        return math.prod(outer) * (size // lanes + ceil_div(size % lanes, self.vectors.tail_lanes))

    def reducing_sweep(self, row: Point, sweep: int, reductions: Mapping[int, Reduction]) -> None:
        """Compute some reductions, and make them known to the rest of the row."""
        terms, few = self.terms_in_a_lane(), MAX_FLOAT32_TERMS
        if provable(terms > few) or all(initial_value(r, terms) == initial_value(r, few) for r in reductions.values()):
            row.known |= self.reduced(row, sweep, reductions, terms)
            return
        # Only a long sum takes the time to be wider, so there is a sweep for either length.
        lanes = 1 if self.lanes_share_row else row.lanes
        results = {n: self.fn.variable(self.fn.constant(0, r.dtype, lanes)) for n, r in reductions.items()}
        for most_terms, bounds in ((few, (terms, few)), (terms, (few + 1, terms))):
            with self.fn.when_at_most(*bounds):
                for number, result in self.reduced(row.at({}), sweep, reductions, most_terms).items():
                    results[number].set(result)
        row.known |= {number: result.get() for number, result in results.items()}

    def reduced(self, row: Point, sweep: int, reductions: Mapping[int, Reduction], terms: Dim) -> dict[int, Vec]:
        """Emit a sweep in which each accumulator takes at most so many `terms`, and return the results."""
        accumulators = self.accumulators(row, reductions, terms)

        def accumulate(point: Point) -> None:
            for accumulator in accumulators.values():
                accumulator.add(point)

        self.sweep(row, sweep, accumulate)
        return {number: accumulator.result() for number, accumulator in accumulators.items()}

    def storing_sweep(self, row: Point) -> None:
        scans = self.accumulators(row, self.kernel.scans, self.kernel.row_length)

        def store(point: Point) -> None:
            for number, scan in scans.items():
                scan.add(point)
                point.known[number] = scan.result()
            point.store(self.kernel.point_stores)

        self.sweep(row, len(self.reductions_by_sweep), store)

    def sweep(self, row: Point, sweep: int, body: Callable[[Point], None]) -> None:
        """Emit the loops over a row, around `body`. `sweep` counts the sweeps before this one."""

        def visit(point: Point) -> None:
            self.cache.load_and_save(point, sweep)
            if sweep == 0:
                self.prefetch(point)
            body(point)

        def open_loops(point: Point, axes: Sequence[int]) -> None:
            if not axes:
                visit(point)
                return
            point.hoist(self.sweep_roots[sweep])
            axis, *inner = axes
            if axis == self.vectors.axis:
                point.vector_loop(0, self.sizes[axis], visit, self.vectors.tail_lanes)
            elif self.vectors.unrolls_rows:
                for constant in range(self.sizes[axis]):
                    open_loops(point.at({axis: self.fn.constant(constant)}), inner)
            else:
                with self.fn.loop(0, self.sizes[axis]) as index:
                    open_loops(point.at({axis: index}), inner)

        open_loops(row, self.sweep_axes)

    def streamed_bytes(self, load: Load) -> Dim:
        """Return the bytes of an operand that a load reads once, in contiguous vectors. For any other, return 0."""
        axis = self.vectors.axis
        if axis is None or load.access.indirect or not provable(load.access.strides[axis] == 1):
            return 0
        visited = Layout(self.sizes, load.access.strides).without_repeats()
        typical_layout = Layout(tuple(map(typical, visited.shape)), tuple(map(typical, visited.strides)))
        return 0 if may_repeat(typical_layout) else visited.numel * load.dtype.itemsize

    def prefetch_distance(self, load: Load) -> Dim:
        """Return how many elements ahead the innermost loop will find a streamed operand."""
        lanes = self.vectors.lanes
        elements = _PREFETCH_BYTES // load.dtype.itemsize
        if not self.sweep_axes or self.lanes_share_row:
            return elements
        # The innermost loop goes down columns. If they are short, fetch the columns of the next vector but one.
        innermost = self.sweep_axes[-1]
        iterations = elements // lanes
        if typical(self.sizes[innermost]) > 2 * iterations:
            return iterations * load.access.strides[innermost]
        return 2 * lanes

    def prefetch(self, point: Point) -> None:
        for nbytes, loads in self.streams.items():
            with self.fn.when_at_most(_STREAMING_BYTES, nbytes):
                for load in loads:
                    ahead = point.address(load.access) + self.prefetch_distance(load)
                    for lane in range(0, point.lanes, CACHE_LINE // load.dtype.itemsize):
                        (ahead + lane).prefetch(near=True)

    def check(self, point: Point, check: Check) -> None:
        """At the first lane that fails, leave its value at the start of scratch memory, and return 1."""
        fn = self.fn
        fails = ~point.value(check.ok)
        if point.mask:
            fails &= point.mask
        value = point.value(check.value)
        with fn.when(fails.any()), fn.loop(0, fails.lanes) as lane, fn.when(fails.lane(lane)):
            self.ctx.scratch.as_type(I64).store(value.lane(lane))
            fn.leave(1)
