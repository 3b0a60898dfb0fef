"""The schedule of a sum over windows that overlap, such as a depthwise convolution.

A loop nest would load each element once for every window that holds it, and each weight once for every result. Here
a block of neighbouring windows shares those loads, which is known as unroll-and-jam:

    for each block of windows, and chunk of the vector axis:   parallel
        for each vector of the chunk:
            for each index of the other reduction axes:
                for each window of the block, and each tap:    unrolled: equal addresses are loaded once
                    accumulate, in one register a window
        for each window of the block:
            evaluate the rest of the kernel on the chunk       from scratch memory

A long sum, such as the gradient of a depthwise filter, has its other reduction axes outside the chunk instead. It adds
the sums along the taps to `float64` totals in scratch memory.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, Work, instruction_cost, scaled
from gradkiln.codegen.cpu.emitter import Variable, Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.cpu.schedules.vectorising import Vectorisation, vectorise
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.accumulator import MAX_FLOAT32_TERMS, initial_value
from gradkiln.codegen.loops.kernel import Access, Apply, Kernel, Load, Reduction, arguments, moves
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.sizes import Dim, is_symbolic
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import F32, F64

# A block has so many windows at most: enough to hide the latency of their sums, and few enough for 16 registers.
_MOST_WINDOWS = 8
# These bound the unrolled code: the taps that are taken at once, and the instructions of a term.
_MOST_TAPS, _TERM_INSTRUCTIONS = 9, 8
# A kernel of fewer points does not repay that code.
_LARGE_POINTS = 1 << 14
# The indices of the vector axis in a task. It is a multiple of every vector.
_CHUNK = 256


class Stencil(NamedTuple):
    """A block has `windows` indices of the parallel axis `across`, and `unrolled` of the reduction axis `taps`.

    `reduction` and `loads` are positions among the kernel's values. The first load is the one that windows share.
    """

    vectors: Vectorisation
    reduction: int
    loads: tuple[int, ...]
    across: int
    taps: int
    windows: int
    unrolled: int


def _needed_for(kernel: Kernel, number: int) -> list[int]:
    """Return a value and all that it is computed from."""
    needed = {number}
    for other in reversed(range(number + 1)):
        if other in needed:
            needed.update(arguments(kernel.values[other]))
    return sorted(needed)


def _only_sum(kernel: Kernel) -> tuple[int, Reduction] | None:
    """Return the only reduction, if it is a sum of floats and the rest of the kernel follows it."""
    found = [(number, value) for number, value in enumerate(kernel.values) if isinstance(value, Reduction)]
    is_plain = not (kernel.scans or kernel.check or kernel.point_stores or any(a.indirect for a in kernel.accesses))
    if len(found) != 1 or not is_plain or is_symbolic(tuple(kernel.reduction_axes.values())):
        return None
    reduction = found[0][1]
    adds_floats = reduction.op == "sum" and reduction.dtype is kernel.values[reduction.arg].dtype in (F32, F64)
    return found[0] if adds_floats else None


def _offset(access: Access, stencil: Stencil, window: int, tap: int) -> Dim:
    return window * access.strides[stencil.across] + tap * access.strides[stencil.taps]


def _access(kernel: Kernel, number: int) -> Access:
    load = kernel.values[number]
    assert isinstance(load, Load)
    return load.access


def _even_share(size: int, most: int) -> int:
    return ceil_div(size, ceil_div(size, most))


def find_stencil(ctx: KernelContext) -> Stencil | None:
    """Return the blocks that save the most loads, if the kernel sums windows that overlap."""
    kernel = ctx.kernel
    if typical(kernel.domain.numel) < _LARGE_POINTS or not (found := _only_sum(kernel)):
        return None
    (number, reduction), vectors, sizes = found, vectorise(ctx), kernel.domain.sizes
    term = _needed_for(kernel, reduction.arg)
    is_cheap = sum(instruction_cost(kernel.values[value]) for value in term) <= _TERM_INSTRUCTIONS
    # A loop nest that unrolls the whole window is as quick, since it needs no scratch memory.
    if vectors.axis not in kernel.parallel_axes or vectors.unrolls_rows or not is_cheap:
        return None
    loads = [value for value in term if isinstance(kernel.values[value], Load)]
    options: dict[Stencil, float] = {}
    for across, taps, shared in itertools.product(kernel.parallel_axes, kernel.reduction_axes, loads):
        access = _access(kernel, shared)
        slides = moves(access.strides[across]) and moves(access.strides[taps])
        if across == vectors.axis or not slides or is_symbolic(sizes[across]) or sizes[taps] > MAX_FLOAT32_TERMS:
            continue
        block = _even_share(sizes[across], _MOST_WINDOWS), _even_share(sizes[taps], _MOST_TAPS)
        stencil = Stencil(vectors, number, (shared, *(n for n in loads if n != shared)), across, taps, *block)
        distinct = {_offset(access, stencil, *pair) for pair in itertools.product(*map(range, block))}
        if len(distinct) < math.prod(block):
            options[stencil] = len(distinct) / math.prod(block)
    # Of equals, the later axes lie closer together.
    return min(reversed(options), key=options.__getitem__, default=None)


def emit_stencil(ctx: KernelContext, stencil: Stencil) -> Work:
    """Write the body of a kernel for which `find_stencil` found these blocks."""
    return _StencilEmitter(ctx, stencil).emit()


class _StencilEmitter:
    def __init__(self, ctx: KernelContext, stencil: Stencil) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.kernel = ctx.kernel
        self.stencil = stencil
        reduction = ctx.kernel.values[stencil.reduction]
        assert isinstance(reduction, Reduction) and stencil.vectors.axis is not None
        self.reduction = reduction
        self.axis = stencil.vectors.axis
        self.zero, self.total_dtype = initial_value(reduction, ctx.kernel.row_length)

    def emit(self) -> Work:
        fn, stencil, sizes = self.fn, self.stencil, self.kernel.domain.sizes
        across, windows, vectors = stencil.across, stencil.windows, stencil.vectors
        counts = {across: ceil_div(sizes[across], windows), self.axis: ceil_div(sizes[self.axis], _CHUNK)}
        task_axes = self.kernel.parallel_axes | counts
        with self.ctx.task_loop(task_axes) as indices:
            start, first = indices.pop(self.axis) * _CHUNK, indices.pop(across) * windows
            stop = (start + _CHUNK).at_most(sizes[self.axis])
            # The last block moves back to be whole, and finishes only the windows that are its own.
            origin = first.at_most(sizes[across] - windows)
            results = self.ctx.scratch.as_type(self.total_dtype) + (-start)
            block = Point(self.ctx, self.axis, vectors.tail_lanes).at(indices | {across: origin})
            if self.total_dtype is self.reduction.dtype:
                block.vector_loop(start, stop, lambda point: self.short_sums(point, results))
            else:
                block.vector_loop(start, stop, lambda point: self.clear(point, results))
                with self.other_loops(block) as line:
                    line.vector_loop(start, stop, lambda point: self.add_to_long_sums(point, results))
            with fn.loop(first - origin, windows) as window:
                row = Point(self.ctx, self.axis, vectors.lanes).at(indices | {across: origin + window})
                row.hoist(store.value for store in self.kernel.stores)
                own = results + window * _CHUNK
                row.vector_loop(start, stop, lambda point: self.finish(point, own), vectors.tail_lanes)
        per_vector = 2 + self.ctx.cycles_per_vector() / self.kernel.row_length
        return Work(math.prod(task_axes.values()), scaled(self.kernel.domain.numel, per_vector / vectors.tail_lanes))

    @contextlib.contextmanager
    def other_loops(self, point: Point) -> Iterator[Point]:
        """Run the enclosed code for each index of the reduction axes other than that of the taps."""
        others = {axis: size for axis, size in self.kernel.reduction_axes.items() if axis != self.stencil.taps}
        with contextlib.ExitStack() as loops:
            yield point.at({axis: loops.enter_context(self.fn.loop(0, size)) for axis, size in others.items()})

    def places(self, point: Point, results: Pointer) -> list[Pointer]:
        """Return where each window has a vector of its totals."""
        return [results + point.indices[self.axis] + window * _CHUNK for window in range(self.stencil.windows)]

    def new_sums(self, point: Point) -> list[Variable]:
        zeros = self.fn.constant(self.zero, self.reduction.dtype, point.lanes)
        return [self.fn.variable(zeros) for _ in range(self.stencil.windows)]

    def short_sums(self, point: Point, results: Pointer) -> None:
        sums = self.new_sums(point)
        with self.other_loops(point) as line:
            self.add_line(line, sums)
        for place, own in zip(self.places(point, results), sums, strict=True):
            place.store(own.get())

    def clear(self, point: Point, results: Pointer) -> None:
        for place in self.places(point, results):
            place.store(self.fn.constant(self.zero, self.total_dtype, point.lanes))

    def add_to_long_sums(self, line: Point, results: Pointer) -> None:
        sums = self.new_sums(line)
        self.add_line(line, sums)
        for place, own in zip(self.places(line, results), sums, strict=True):
            place.store(place.load(line.lanes) + scalar.cast(own.get(), self.total_dtype))

    def add_line(self, line: Point, sums: list[Variable]) -> None:
        """Add each window's terms at all the taps to its sum."""
        axis, unrolled = self.stencil.taps, self.stencil.unrolled
        size = self.kernel.domain.sizes[axis]
        rest = size % unrolled
        with self.fn.loop(0, size - rest, unrolled) as first:
            self.add_unrolled(line.at({axis: first}), unrolled, sums)
        if rest:
            self.add_unrolled(line.at({axis: self.fn.constant(size - rest)}), rest, sums)

    def add_unrolled(self, corner: Point, taps: int, sums: list[Variable]) -> None:
        """Add each window's terms at so many `taps` from the corner to its sum."""
        stencil, totals = self.stencil, [own.get() for own in sums]
        accesses = {number: _access(self.kernel, number) for number in stencil.loads}
        starts = {number: corner.address(access) for number, access in accesses.items()}
        loaded: dict[tuple[int, Dim], Vec] = {}

        def element(number: int, window: int, tap: int) -> Vec:
            offset, stride = _offset(accesses[number], stencil, window, tap), accesses[number].strides[self.axis]
            if (number, offset) not in loaded:
                address = starts[number] + offset
                is_vector = moves(stride) and corner.lanes > 1
                vector = address.load_strided(stride, corner.lanes, corner.mask) if is_vector else address.load()
                loaded[number, offset] = vector
            return loaded[number, offset]

        # In the order of the shared elements, each of which then leaves its register at once.
        shared = accesses[stencil.loads[0]]
        pairs = itertools.product(range(stencil.windows), range(taps))
        for window, tap in sorted(pairs, key=lambda pair: typical(_offset(shared, stencil, *pair))):
            steps = {stencil.across: window, stencil.taps: tap}
            point = corner.at({axis: corner.indices[axis] + step for axis, step in steps.items()})
            point.known |= {number: element(number, window, tap) for number in stencil.loads}
            totals[window] = self.with_term(totals[window], point)
        for own, total in zip(sums, totals, strict=True):
            own.set(total)

    def with_term(self, total: Vec, point: Point) -> Vec:
        term = self.kernel.values[self.reduction.arg]
        if isinstance(term, Apply) and term.op == "mul":
            left, right = map(point.value, term.args)
            return left.fma(right, total)
        return total + point.value(self.reduction.arg)

    def finish(self, point: Point, results: Pointer) -> None:
        # Scratch memory needs no mask.
        total = (results + point.indices[self.axis]).load(point.lanes)
        point.known[self.stencil.reduction] = scalar.cast(total, self.reduction.dtype)
        point.store(self.kernel.stores)
