"""Kernels of the loop IR for each kind of schedule, with what NumPy says that they must leave in memory.

A case reads one element type and writes another along an axis of a given length. Every byte of a result's buffer that
the kernel has no business with is a guard: those before it, after it, between its rows and between its elements.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradkiln.codegen.cpu.schedules import vectorising
from gradkiln.codegen.loops import kernel as loops
from gradkiln.ir.domain import Domain
from gradkiln.ir.types import BOOL, DTYPES, F32, F64, I64, dtype_of

# No result has this byte in every place, and neither has the upper half of a wider result.
POISON = 0xA5
GUARD_BYTES = 64
# Elements between the rows of a result, which a later row would otherwise mend.
GAP = 9
ROWS = 2


class Buffer(NamedTuple):
    """The elements before and after a kernel, whose parameter points at element `start`."""

    before: np.ndarray
    after: np.ndarray
    start: int


def _placed(values, strides, guard):
    """Return poisoned memory with the values at these strides, and the place of the first."""
    reach = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)]
    start = guard - sum(min(step, 0) for step in reach)
    count = sum(map(abs, reach)) + 1 + 2 * guard
    memory = np.full(count * values.itemsize, POISON, np.uint8).view(values.dtype)
    byte_strides = [stride * values.itemsize for stride in strides]
    np.ndarray(values.shape, values.dtype, memory.view(np.uint8), start * values.itemsize, byte_strides)[...] = values
    return memory, start


def _as(values, dtype):
    return values.astype(np.float64).astype(np.int64).astype(dtype.numpy)


class Case:
    """A kernel under construction. Sums of products may differ from NumPy's by `tolerance`."""

    def __init__(self, sizes, reduction_axes=()):
        self.domain = Domain(tuple(sizes), tuple(axis in reduction_axes for axis in range(len(sizes))))
        self.values = []
        self.stores = []
        self.buffers = []
        self.check = None
        self.tolerance = 0
        self.rng = np.random.default_rng(sizes)

    @property
    def kernel(self):
        params = tuple(dtype_of(buffer.before.dtype) for buffer in self.buffers)
        return loops.Kernel(self.domain, params, tuple(self.values), tuple(self.stores), self.check)

    def numbers(self, dtype, *shape, below=100):
        """Return small whole numbers, which every type holds exactly."""
        return self.rng.integers(0, 2 if dtype is BOOL else below, shape).astype(dtype.numpy)

    def add(self, value):
        self.values.append(value)
        return len(self.values) - 1

    def operand(self, values, strides):
        """Add a parameter that ends with its last element, so that reading further faults."""
        memory, start = _placed(values, strides, 0)
        self.buffers.append(Buffer(memory, memory, start))
        return len(self.buffers) - 1

    def result(self, values, strides, before=None):
        guard = GUARD_BYTES // values.itemsize
        after, start = _placed(values, strides, guard)
        blank = np.full(after.nbytes, POISON, np.uint8).view(after.dtype)
        self.buffers.append(Buffer(blank if before is None else _placed(before, strides, guard)[0], after, start))
        return len(self.buffers) - 1

    def load(self, values, strides):
        return self.add(loops.Load(dtype_of(values.dtype), loops.Access(self.operand(values, strides), strides)))

    def cast(self, value, dtype):
        """Convert as the IR does, where a narrow float comes from float32 and goes to it."""
        source = self.values[value].dtype
        if F32 not in (source, dtype) and (source.is_narrow or dtype.is_narrow):
            value, source = self.cast(value, F32), F32
        return value if source is dtype else self.add(loops.Apply(dtype, "cast", (value,)))

    def store(self, value, dtype, expected, strides):
        access = loops.Access(self.result(_as(expected, dtype), strides), strides)
        self.stores.append(loops.Store(access, self.cast(value, dtype)))
        return self


def _widened(dtype):
    return F32 if dtype.is_narrow else dtype


def elementwise(source, target, n, rows=ROWS):
    case = Case((rows, n))
    x = case.numbers(source, rows, n)
    return case.store(case.load(x, (n, 1)), target, x, (n + GAP, 1))


def large(source, target, n):
    """A kernel of so many points gets wider vectors."""
    return elementwise(source, target, n, rows=vectorising._LARGE_POINTS // n + 1)


def arithmetic(source, target, n):
    """Narrow integers are multiplied in wider lanes, so LLVM makes truncations of its own."""
    case, dtype = Case((n,)), _widened(source)
    x, y = case.numbers(source, n, below=11), case.numbers(source, n, below=11)
    operands = tuple(case.cast(case.load(values, (1,)), dtype) for values in (x, y))
    return case.store(case.add(loops.Apply(dtype, "and" if dtype is BOOL else "mul", operands)), target, x * y, (1,))


def broadcast(source, target, n):
    case = Case((n,))
    x = case.numbers(source, 1)
    return case.store(case.load(x, (0,)), target, x.repeat(n), (1,))


def strided(stride, source, target, n):
    case = Case((n,))
    x = case.numbers(source, n)
    return case.store(case.load(x, (stride,)), target, x, (stride,))


def gather(source, target, n):
    case = Case((n,))
    table, index = case.numbers(source, 5), case.numbers(I64, n, below=5)
    access = loops.Access(case.operand(table, (1,)), (0,), loops.IndirectIndex(case.load(index, (1,)), 1, 5))
    return case.store(case.add(loops.Load(source, access)), target, table[index], (1,))


def scatter(by_lane, source, target, n):
    """Adds to whole rows, or else to a row of each lane's own. Narrow floats cannot be added, and are replaced."""
    case = Case((ROWS, n), reduction_axes=[0])
    x, before = case.numbers(source, ROWS, n, below=40), case.numbers(target, 3, n, below=40)
    index, after = case.numbers(I64, ROWS, n if by_lane else 1, below=3), before.copy()
    for row in range(ROWS):
        place = index[row], np.arange(n)
        after[place] = _as(x[row], target) if target.is_narrow else after[place] + _as(x[row], target)
    indirect = loops.IndirectIndex(case.load(index, (n, 1) if by_lane else (1, 0)), n + GAP, 3)
    access = loops.Access(case.result(after, (n + GAP, 1), before), (0, 1), indirect)
    case.stores.append(loops.Store(access, case.cast(case.load(x, (n, 1)), target), not target.is_narrow))
    return case


def _reduced(case, op, x):
    dtype = _widened(dtype_of(x.dtype))
    return case.add(loops.Reduction(dtype, op, case.cast(case.load(x, (x.shape[1], 1)), dtype), is_scan=False))


def column_reduction(source, target, n):
    case = Case((ROWS, n), reduction_axes=[0])
    x = case.numbers(source, ROWS, n)
    return case.store(_reduced(case, "max", x), target, x.max(0, keepdims=True), (0, 1))


def row_reduction(source, target, n):
    """Stores each row's least element all along it. A lane beyond the end would make that 0."""
    case = Case((ROWS, n), reduction_axes=[1])
    x = np.maximum(case.numbers(source, ROWS, n), source.numpy.type(1))
    least = _reduced(case, "min", x)
    along = case.add(loops.Apply(_widened(source), "minimum", (case.values[least].arg, least)))
    return case.store(along, target, x.min(1, keepdims=True).repeat(n, 1), (n + GAP, 1))


def scan(source, target, n):
    case = Case((ROWS, n), reduction_axes=[0])
    x = case.numbers(source, ROWS, n, below=50)
    term = case.cast(case.load(x, (n, 1)), I64 if source is BOOL else _widened(source))
    total = case.add(loops.Reduction(case.values[term].dtype, "cumsum", term, is_scan=True))
    return case.store(total, target, x.astype(np.float64).cumsum(0), (n + GAP, 1))


def transpose(source, target, n):
    """Both axes end in a tail. Only a kernel of many points, and with no short axis, works in blocks."""
    n += 64
    rows = 64 + n * 7 % 16
    case = Case((rows, n))
    x = case.numbers(source, rows, n)
    return case.store(case.load(x, (1, rows)), target, x, (n + GAP, 1))


def gemm(is_transposed, source, target, n):
    """A type that no GEMM has is read by the epilogue instead."""
    case = Case((ROWS, n))
    depth = 3
    dtype = F32 if source.is_narrow or source is BOOL else source
    a, b = case.numbers(dtype, ROWS, depth, below=6), case.numbers(dtype, depth, n, below=6)
    step, stride = (1, depth) if is_transposed else (n, 1)
    left = loops.Access(case.operand(a, (depth, 1)), (depth, 0))
    right = loops.Access(case.operand(b, (step, stride)), (0, stride))
    value = case.add(loops.Gemm(dtype, left, right, (depth,), (1,), (step,)))
    expected = a @ b
    if dtype is not source:
        x = case.numbers(source, ROWS, n, below=40)
        value = case.add(loops.Apply(F32, "add", (value, case.cast(case.load(x, (n, 1)), F32))))
        expected = expected + x.astype(np.float32)
    return case.store(value, target, expected, (n + GAP, 1))


def attention(is_gradient, dtype, _, n):
    """There are `n` queries and keys, and heads are `n` wide."""
    case = Case((1,))
    case.tolerance = 1e-4 if dtype is F32 else 1e-12
    scale = n**-0.5
    q, k, v, g = case.rng.uniform(-1, 1, (4, n, n)).astype(dtype.numpy).astype(np.float64)
    scores = q @ k.T * scale
    powers = np.exp(scores - scores.max(1, keepdims=True))
    weights, statistics = powers / powers.sum(1, keepdims=True), np.stack([scores.max(1), 1 / powers.sum(1)])
    operands, results = [q, k, v], [weights @ v, statistics]
    if is_gradient:
        delta = (g * (weights @ v)).sum(1, keepdims=True)
        g_scores = (g @ v.T - delta) * weights * scale
        operands, results = [q, k, v, g, statistics, delta.T], [g_scores @ k, g_scores.T @ q, weights.T @ g]

    def matrix(add, values, strides):
        return loops.Matrix(loops.Access(add(values.astype(dtype.numpy), strides), (0,)), values.shape, strides)

    operands = tuple(matrix(case.operand, values, (n, 1)) for values in operands)
    results = tuple(matrix(case.result, values, (n + GAP, 1)) for values in results)
    case.add(loops.Attention(dtype, "attend_gradient" if is_gradient else "attend", operands, results, scale, False))
    return case


def sort(source, target, n):
    case = Case((ROWS, n), reduction_axes=[1])
    x = case.numbers(source, ROWS, n)
    order = case.add(loops.Argsort(target, loops.Access(case.operand(x, (n, 1)), (n, 1)), descending=False))
    return case.store(order, target, x.argsort(1, kind="stable"), (n + GAP, 1))


def check(source, target, n):
    """Passes unless it heeds a lane beyond the end, which loads as 0."""
    case = Case((n,))
    x = case.load(np.ones(n, source.numpy), (1,))
    case.check = loops.Check(case.cast(x, BOOL), case.cast(x, target))
    return case


def _short(lanes):
    """A loop narrows its vector to a short axis, and takes up to two registers for a longer one."""
    return range(2, 3 * lanes + 1)


def _long(lanes):
    """Only along an axis of eight vectors does a loop keep its widest vector whatever the tail."""
    return range(8 * lanes + 1, 9 * lanes + 1)


def _tails(lanes):
    return range(2, lanes + 2)


class Schedule(NamedTuple):
    """Makes a case of two types and a length. `lengths` gives every tail, for so many float32 lanes in a register."""

    make: Callable
    lengths: Callable = _short
    pairs: tuple = tuple(itertools.product(DTYPES.values(), repeat=2))


def _attention(is_gradient):
    return Schedule(functools.partial(attention, is_gradient), lambda _: range(1, 67), ((F32, F32), (F64, F64)))


SCHEDULES = {
    "elementwise": Schedule(elementwise, lambda lanes: [*_short(lanes), *_long(2 * lanes)]),
    "large": Schedule(large, lambda lanes: _long(4 * lanes)),
    "arithmetic": Schedule(arithmetic),
    "broadcast": Schedule(broadcast),
    **{f"stride{stride}": Schedule(functools.partial(strided, stride)) for stride in (2, 3, 4, 5, -1)},
    "gather": Schedule(gather),
    "scatter_rows": Schedule(functools.partial(scatter, False)),
    "scatter_lanes": Schedule(functools.partial(scatter, True)),
    "column_reduction": Schedule(column_reduction, lambda lanes: [*_short(lanes), *_long(4 * lanes)]),
    "row_reduction": Schedule(row_reduction, lambda lanes: [*_short(lanes), *_long(4 * lanes)]),
    "scan": Schedule(scan),
    "transpose": Schedule(transpose, _tails),
    "gemm": Schedule(functools.partial(gemm, False), lambda lanes: range(2, 2 * lanes + 1)),
    "transposed_gemm": Schedule(functools.partial(gemm, True), _tails),
    "attention": _attention(False),
    "attention_gradient": _attention(True),
    "sort": Schedule(sort, _tails, tuple((dtype, I64) for dtype in DTYPES.values() if not dtype.is_narrow)),
    "check": Schedule(check, _short, tuple((dtype, I64) for dtype in DTYPES.values())),
}
