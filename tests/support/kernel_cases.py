"""Kernels of the loop IR for each kind of schedule, with what NumPy says that they must leave in memory.

A case reads one element type and writes another along an axis of a given length. Every byte of a result's buffer that
the kernel has no business with is a guard: those before it, after it, between its rows and between its elements.

The length is either a number or a symbol. The cases of a symbol share one kernel, whatever its value.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradkiln.codegen.cpu.schedules import row_cache, separable, stencil, vectorising
from gradkiln.codegen.loops import kernel as loops
from gradkiln.ir.domain import Domain
from gradkiln.ir.sizes import SizeSymbol, is_symbolic, maximum, minimum, size_of, value_at
from gradkiln.ir.types import BOOL, DTYPES, F32, F64, I32, I64, dtype_of

# No result has this byte in every place, and neither has the upper half of a wider result.
POISON = 0xA5
GUARD_BYTES = 64
# Elements between the rows of a result, which a later row would otherwise mend.
GAP = 9
ROWS = 2
SYMBOL = SizeSymbol("n", 0, 2**40, 2)
MANY_ROWS = SizeSymbol("rows", 0, 2**40, vectorising._LARGE_POINTS)


class Length(NamedTuple):
    """A `number` of elements, and the `size` that the kernel is given for it."""

    number: int
    size: int

    @staticmethod
    def fixed(number):
        return Length(number, number)

    @staticmethod
    def symbolic(number):
        return Length(number, size_of(SYMBOL))


class Buffer(NamedTuple):
    """The elements before and after a kernel, whose parameter points at element `start`."""

    before: np.ndarray
    after: np.ndarray
    start: int


def _placed(values, strides, guard):
    """Return poisoned memory with the values at these strides, and the place of the first."""
    if not values.size:
        return np.full(2 * guard * values.itemsize, POISON, np.uint8).view(values.dtype), guard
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

    def __init__(self, length, sizes, reduction_axes=()):
        self.bindings = {SYMBOL: length.number, MANY_ROWS: ROWS}
        self.domain = Domain(tuple(sizes), tuple(axis in reduction_axes for axis in range(len(sizes))))
        self.values = []
        self.stores = []
        self.buffers = []
        self.check = None
        self.tolerance = 0
        self.rng = np.random.default_rng(self.fixed(sizes))

    @property
    def kernel(self):
        params = tuple(dtype_of(buffer.before.dtype) for buffer in self.buffers)
        return loops.Kernel(self.domain, params, tuple(self.values), tuple(self.stores), self.check)

    def fixed(self, sizes):
        """Return the values of sizes in this case."""
        return value_at(sizes, self.bindings)

    def numbers(self, dtype, *shape, below=100):
        """Return small whole numbers, which every type holds exactly."""
        return self.rng.integers(0, 2 if dtype is BOOL else below, self.fixed(shape)).astype(dtype.numpy)

    def add(self, value):
        self.values.append(value)
        return len(self.values) - 1

    def operand(self, values, strides):
        """Add a parameter that ends with its last element, so that reading further faults."""
        memory, start = _placed(values, self.fixed(strides), 0)
        self.buffers.append(Buffer(memory, memory, start))
        return len(self.buffers) - 1

    def result(self, values, strides, before=None):
        guard, strides = GUARD_BYTES // values.itemsize, self.fixed(strides)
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


def elementwise(source, target, length, rows=ROWS):
    case, n = Case(length, (rows, length.size)), length.size
    x = case.numbers(source, rows, n)
    return case.store(case.load(x, (n, 1)), target, x, (n + GAP, 1))


def large(source, target, length):
    """A kernel of so many points gets wider vectors."""
    rows = size_of(MANY_ROWS) if is_symbolic(length.size) else vectorising._LARGE_POINTS // length.size + 1
    return elementwise(source, target, length, rows)


def boxes(source, target, length):
    """The tasks have three indices, of which the second has a range that varies."""
    n, few = length.size, _places(length)
    case = Case(length, (3, few, n))
    x = case.numbers(source, 3, few, n)
    return case.store(case.load(x, (n, 3 * n, 1)), target, x, (few * (n + GAP), n + GAP, 1))


def arithmetic(source, target, length):
    """Narrow integers are multiplied in wider lanes, so LLVM makes truncations of its own."""
    case, dtype, n = Case(length, (length.size,)), _widened(source), length.size
    x, y = case.numbers(source, n, below=11), case.numbers(source, n, below=11)
    operands = tuple(case.cast(case.load(values, (1,)), dtype) for values in (x, y))
    return case.store(case.add(loops.Apply(dtype, "and" if dtype is BOOL else "mul", operands)), target, x * y, (1,))


def broadcast(source, target, length):
    """Without a point there is no element to repeat."""
    case = Case(length, (length.size,))
    x = case.numbers(source, minimum(length.size, 1))
    return case.store(case.load(x, (0,)), target, x.repeat(length.number), (1,))


def strided(stride, source, target, length):
    case = Case(length, (length.size,))
    x = case.numbers(source, length.size)
    return case.store(case.load(x, (stride,)), target, x, (stride,))


def alike_strided(stride, source, target, length):
    """Three loads and three stores have equal masks, which LLVM makes one."""
    case, n = Case(length, (ROWS, length.size)), length.size
    for _ in range(3):
        x, strides = case.numbers(source, ROWS, n), (stride * n + GAP, stride)
        case.store(case.load(x, strides), target, x, strides)
    return case


def stride_of_length(source, target, length):
    return strided(length.size % 7 + 1, source, target, length)


def _places(length):
    """Return the size of a short second axis. Only a symbolic one reaches a kernel empty."""
    return length.size % 6 if is_symbolic(length.size) else 5


def gather(source, target, length):
    """Indices are clamped, and an empty table gives zeros."""
    case, places = Case(length, (length.size,)), _places(length)
    table, index = case.numbers(source, places), case.numbers(I64, length.size, below=7) - 1
    access = loops.Access(case.operand(table, (1,)), (0,), loops.IndirectIndex(case.load(index, (1,)), 1, places))
    expected = table.take(index, mode="clip") if table.size else np.zeros_like(index)
    return case.store(case.add(loops.Load(source, access)), target, expected, (1,))


def scatter(by_lane, source, target, length, combine="add"):
    """Joins values to whole rows, or else to a row of each lane's own. Narrow floats, only stored, are replaced."""
    n, places = length.size, _places(length)
    combine = "" if target.is_narrow else "or" if target is BOOL else combine
    join = {"": lambda _, new: new, "or": np.logical_or, "add": np.add, "maximum": np.maximum, "mul": np.multiply}
    case = Case(length, (ROWS, n), reduction_axes=[0])
    x, before = case.numbers(source, ROWS, n, below=40), case.numbers(target, places, n, below=40)
    index, after = case.numbers(I64, ROWS, n if by_lane else 1, below=3), before.copy()
    for row in range(ROWS if after.size else 0):
        place = index[row].clip(0, len(after) - 1), np.arange(length.number)
        after[place] = join[combine](after[place], _as(x[row], target))
    indirect = loops.IndirectIndex(case.load(index, (n, 1) if by_lane else (1, 0)), n + GAP, places)
    access = loops.Access(case.result(after, (n + GAP, 1), before), (0, 1), indirect)
    case.stores.append(loops.Store(access, case.cast(case.load(x, (n, 1)), target), combine))
    return case


def _reduced(case, op, x):
    dtype = _widened(dtype_of(x.dtype))
    terms = case.cast(case.load(x, (case.domain.sizes[1], 1)), dtype)
    return case.add(loops.Reduction(dtype, op, terms, is_scan=False))


def column_reduction(source, target, length):
    case = Case(length, (ROWS, length.size), reduction_axes=[0])
    x = case.numbers(source, ROWS, length.size)
    return case.store(_reduced(case, "max", x), target, x.max(0, keepdims=True), (0, 1))


def row_reduction(source, target, length):
    """Stores each row's least element all along it. A lane beyond the end would make that 0."""
    case, n = Case(length, (ROWS, length.size), reduction_axes=[1]), length.size
    x = np.maximum(case.numbers(source, ROWS, n), source.numpy.type(1))
    least = _reduced(case, "min", x)
    along = case.add(loops.Apply(_widened(source), "minimum", (case.values[least].arg, least)))
    expected = x.astype(np.float64).min(1, keepdims=True, initial=100).repeat(length.number, 1)
    return case.store(along, target, expected, (n + GAP, 1))


def sums(by_column, source, target, length):
    """Sums `length` terms, which may be none, into each of some results."""
    shape = (length.size, 37) if by_column else (ROWS, length.size)
    axis = 0 if by_column else 1
    case = Case(length, shape, reduction_axes=[axis])
    x = case.numbers(source, *shape, below=2)
    total = x.astype(np.float64).sum(axis, keepdims=True)
    return case.store(_reduced(case, "sum", x), target, total, (0, 1) if by_column else (1, 0))


def softmax(dtype, _, length):
    """The exponentials go from one sweep to the next through scratch memory, if they fit."""
    case, n = Case(length, (1 + 1, length.size), reduction_axes=[1]), length.size
    case.tolerance = 1e-5 if dtype is F32 else 1e-12
    x = case.numbers(dtype, 2, n, below=5)
    power = case.add(loops.Apply(dtype, "exp", (case.load(x, (n, 1)),)))
    total = case.add(loops.Reduction(dtype, "sum", power, is_scan=False))
    count = case.cast(case.add(loops.Iota(I64, (0, 0), n)), dtype)
    mean = case.add(loops.Apply(dtype, "div", (total, count)))
    powers = np.exp(x.astype(np.float64))
    expected = (powers * length.number / powers.sum(1, keepdims=True)).astype(dtype.numpy)
    access = loops.Access(case.result(expected, (n + GAP, 1)), (n + GAP, 1))
    case.stores.append(loops.Store(access, case.add(loops.Apply(dtype, "div", (power, mean)))))
    return case


def scan(along_length, source, target, length):
    axis, n = int(along_length), length.size
    case = Case(length, (ROWS, n), reduction_axes=[axis])
    x = case.numbers(source, ROWS, n, below=2 if along_length else 50)
    term = case.cast(case.load(x, (n, 1)), I64 if source is BOOL else _widened(source))
    total = case.add(loops.Reduction(case.values[term].dtype, "cumsum", term, is_scan=True))
    return case.store(total, target, x.astype(np.float64).cumsum(axis), (n + GAP, 1))


def transpose(source, target, length):
    """Both axes end in a tail. Only a kernel that may have many points, and no short axis, works in blocks."""
    n = 5 * length.size if is_symbolic(length.size) else length.size + 64
    rows = 7 * length.size if is_symbolic(length.size) else 64 + n * 7 % 16
    case = Case(length, (rows, n))
    x = case.numbers(source, rows, n)
    return case.store(case.load(x, (1, rows)), target, x, (n + GAP, 1))


def gemm(is_transposed, source, target, length, depth=3):
    """A type that no GEMM has is read by the epilogue instead."""
    case, n = Case(length, (ROWS, length.size)), length.size
    dtype = F32 if source.is_narrow or source is BOOL else source
    # Every type must hold the sums.
    below = 6 if depth <= 3 else 2
    a, b = case.numbers(dtype, ROWS, depth, below=below), case.numbers(dtype, depth, n, below=below)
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


def separable_gemm(dtype, target, length, stride=1):
    """The factor has a row of zeros, and every kind of weight."""
    case, n = Case(length, (ROWS, 3, 3, length.size)), length.size
    factor = ((2.0, 1.0, 0.0, -1.0), (0.0, 0.0, 0.0, 0.0), (-1.0, 0.0, 3.0, 0.0))
    x = case.numbers(dtype, ROWS, 4, 4, n, below=4)
    a = loops.Access(case.operand(np.kron(factor, factor).astype(dtype.numpy), (16, 1)), (0, 48, 16, 0))
    step = stride * n
    b = loops.Access(case.operand(x, (16 * step, 4 * step, step, stride)), (16 * step, 0, 0, stride))
    value = case.add(loops.Gemm(dtype, a, b, (4, 4), (4, 1), (4 * step, step), factor))
    assert separable.is_separable(case.values[value], case.domain.sizes)
    expected, row = np.einsum("ip,jq,rpqn->rijn", factor, factor, x), n + GAP
    return case.store(value, target, expected, (9 * row, 3 * row, row, 1))


def windows(dtype, target, length, lines=2, taps=5):
    """A depthwise convolution, whose last block of windows is not whole."""
    n, across = length.size, 11
    rows = size_of(MANY_ROWS) if is_symbolic(n) else stencil._LARGE_POINTS // (across * lines * taps * n) + 2
    case = Case(length, (rows, across, lines, taps, n), reduction_axes=[2, 3])
    x = case.numbers(dtype, rows + lines - 1, across + taps - 1, n, below=4)
    w = case.numbers(dtype, lines, taps, n, below=4)
    line, row = (across + taps - 1) * n, n + GAP
    accesses = (
        loops.Access(case.operand(x, (line, n, 1)), (line, n, line, n, 1)),
        loops.Access(case.operand(w, (taps * n, n, 1)), (0, 0, taps * n, n, 1)),
    )
    product = case.add(loops.Apply(dtype, "mul", tuple(case.add(loops.Load(dtype, access)) for access in accesses)))
    total = case.add(loops.Reduction(dtype, "sum", product, is_scan=False))
    expected = np.einsum("ranij,ijn->ran", np.lib.stride_tricks.sliding_window_view(x, (lines, taps), (0, 1)), w)
    return case.store(total, target, expected[:, :, None, None], (across * row, row, 0, 0, 1))


def planar_windows(stride, dtype, target, length):
    """A depthwise convolution whose vectors run along a row of the image, and whose blocks run down a column."""
    n, down, taps = length.size, 11, 4
    rows = size_of(MANY_ROWS) if is_symbolic(n) else stencil._LARGE_POINTS // (down * taps * taps * n) + 2
    case = Case(length, (rows, down, taps, taps, n), reduction_axes=[2, 3])
    height, width = stride * (down - 1) + taps, stride * (n - 1) + taps
    x, w = case.numbers(dtype, rows, height, width, below=4), case.numbers(dtype, rows, taps, taps, below=4)
    image, row = height * width, n + GAP
    accesses = (
        loops.Access(case.operand(x, (image, width, 1)), (image, stride * width, width, 1, stride)),
        loops.Access(case.operand(w, (taps * taps, taps, 1)), (taps * taps, 0, taps, 1, 0)),
    )
    product = case.add(loops.Apply(dtype, "mul", tuple(case.add(loops.Load(dtype, access)) for access in accesses)))
    total = case.add(loops.Reduction(dtype, "sum", product, is_scan=False))
    expected = sum(
        x[:, i::stride, j::stride][:, :down, : length.number] * w[:, i, j, None, None]
        for i, j in np.ndindex(taps, taps)
    )
    return case.store(total, target, expected[:, :, None, None], (down * row, row, 0, 0, 1))


def _attention_sizes(form, n):
    """Return the queries, the keys, the width of a head, and the strides of any bias."""
    return {
        "square": (n, n, minimum(n, 512), None),
        "causal": (2 * n, maximum(3 * n - 4, 0) if is_symbolic(n) else 3 * n, 16, None),
        "padded": (n, 3 * n, 24, (0, 1)),
        "decoding": (n % 6 if is_symbolic(n) else 9, maximum(9 * n - 9, 0) if is_symbolic(n) else n, 20, (9 * n, 1)),
    }[form]


def attention(form, is_gradient, dtype, _, length):
    """One head, whose sizes and mask depend on `form`."""
    case, scale = Case(length, (1,)), 0.25
    case.tolerance = 1e-4 if dtype is F32 else 1e-12
    queries, keys, width, bias_strides = _attention_sizes(form, length.size)

    def uniform(*shape):
        return case.rng.uniform(-1, 1, case.fixed(shape)).astype(dtype.numpy).astype(np.float64)

    q, k, v, g = (uniform(rows, width) for rows in (queries, keys, keys, queries))
    scores, biases = q @ k.T * scale, []
    if bias_strides:
        biases = [np.broadcast_to(uniform(1 if bias_strides[0] == 0 else queries, keys), scores.shape)]
        scores += biases[0]
    if form == "causal":
        scores[~np.tri(*scores.shape, dtype=bool)] = -np.inf
    top = scores.max(1, initial=np.finfo(dtype.numpy).min)
    powers = np.exp(scores - top[:, None])
    factors = 1 / powers.sum(1) if len(k) else np.full(len(q), 0 if biases else np.inf)
    weights = powers * factors[:, None]
    rows_of_q, rows_of_k, statistics = (queries, width), (keys, width), (np.stack([top, factors]), (2, queries))
    operands, results = [(q, rows_of_q), (k, rows_of_k), (v, rows_of_k)], [(weights @ v, rows_of_q), statistics]
    if is_gradient:
        delta = (g * (weights @ v)).sum(1, keepdims=True)
        g_scores = (g @ v.T - delta) * weights * scale
        operands += [(g, rows_of_q), statistics, (delta.T, (1, queries))]
        results = [(g_scores @ k, rows_of_q), (g_scores.T @ q, rows_of_k), (weights.T @ g, rows_of_k)]

    def matrix(add, values, shape, strides):
        return loops.Matrix(loops.Access(add(values.astype(dtype.numpy), strides), (0,)), shape, strides)

    operands = [matrix(case.operand, values, shape, (shape[1], 1)) for values, shape in operands]
    operands += [matrix(case.operand, bias, (queries, keys), bias_strides) for bias in biases]
    results = tuple(matrix(case.result, values, shape, (shape[1] + GAP, 1)) for values, shape in results)
    op = "attend_gradient" if is_gradient else "attend"
    case.add(loops.Attention(dtype, op, tuple(operands), results, scale, form == "causal"))
    return case


def sort(source, target, length):
    case, n = Case(length, (ROWS, length.size), reduction_axes=[1]), length.size
    x = case.numbers(source, ROWS, n)
    order = case.add(loops.Argsort(target, loops.Access(case.operand(x, (n, 1)), (n, 1)), descending=False))
    return case.store(order, target, x.argsort(1, kind="stable"), (n + GAP, 1))


def check(source, target, length):
    """Passes unless it heeds a lane beyond the end, which loads as 0."""
    case = Case(length, (length.size,))
    x = case.load(np.ones(length.number, source.numpy), (1,))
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


def _in_chunks(chunk):
    return lambda lanes: [*_short(lanes), *(chunk + tail for tail in range(lanes + 1))]


class Schedule(NamedTuple):
    """Makes a case of two types and a length. `lengths` gives every tail, for so many float32 lanes in a register.

    A symbolic length also takes the values 0 and 1.
    """

    make: Callable
    lengths: Callable = _short
    pairs: tuple = tuple(itertools.product(DTYPES.values(), repeat=2))


def _beyond_the_row_cache(lanes):
    most = row_cache._MAX_BYTES
    return [*_short(lanes), *_long(4 * lanes), *(most // itemsize + more for itemsize in (8, 4) for more in (0, 1))]


_FLOATS = ((F32, F32), (F64, F64))
_SUMS = (*_FLOATS, (I32, I64))


def _attention(*forms):
    return {
        f"{form}_attention{'_gradient' if is_gradient else ''}": Schedule(
            functools.partial(attention, form, is_gradient), lambda _: range(1, 67), _FLOATS
        )
        for form in forms
        for is_gradient in (False, True)
    }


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
    "scan": Schedule(functools.partial(scan, False)),
    "transpose": Schedule(transpose, _tails),
    "gemm": Schedule(functools.partial(gemm, False), lambda lanes: range(2, 2 * lanes + 1)),
    "transposed_gemm": Schedule(functools.partial(gemm, True), _tails),
    "dot_products": Schedule(functools.partial(gemm, True, depth=37), _tails),
    "separable_gemm": Schedule(separable_gemm, _in_chunks(separable._CHUNK), (*_FLOATS, (F32, I64))),
    "windows": Schedule(windows, _in_chunks(stencil._CHUNK), _FLOATS),
    **_attention("square"),
    "sort": Schedule(sort, _tails, tuple((dtype, I64) for dtype in DTYPES.values() if not dtype.is_narrow)),
    "check": Schedule(check, _short, tuple((dtype, I64) for dtype in DTYPES.values())),
}
# These add most where a size is symbolic.
ALL_SCHEDULES = SCHEDULES | {
    "boxes": Schedule(boxes, _tails),
    **{f"alike_stride{stride}": Schedule(functools.partial(alike_strided, stride)) for stride in (2, 3, 4)},
    "stride_of_length": Schedule(stride_of_length),
    "row_sums": Schedule(functools.partial(sums, False), lambda lanes: [*_short(lanes), *_long(4 * lanes)], _SUMS),
    "column_sums": Schedule(functools.partial(sums, True), _short, _SUMS),
    "softmax": Schedule(softmax, _beyond_the_row_cache, _FLOATS),
    "long_windows": Schedule(functools.partial(windows, lines=24, taps=11), _in_chunks(stencil._CHUNK), _FLOATS),
    "cast_windows": Schedule(windows, _tails, tuple(itertools.product((F32, F64), DTYPES.values()))),
    **{
        f"planar_windows{stride}": Schedule(
            functools.partial(planar_windows, stride), _in_chunks(stencil._CHUNK), _FLOATS
        )
        for stride in (1, 2)
    },
    "strided_separable_gemm": Schedule(functools.partial(separable_gemm, stride=3), _tails, _FLOATS),
    "scatter_maxima": Schedule(functools.partial(scatter, True, combine="maximum")),
    "scatter_products": Schedule(functools.partial(scatter, False, combine="mul")),
    "long_scan": Schedule(functools.partial(scan, True), _tails),
    **_attention("causal", "padded", "decoding"),
}
