"""The microkernel for few rows: dot products, vectorised along K, of operands whose terms are contiguous.

A linear layer's weight lies so. Packing it would cost more than a few rows' arithmetic, so here it is read in place,
and from memory only once:

    for j in range(0, columns, 4):
        for i in range(0, rows, 4):                  and then 2 rows, and 1; the columns stay in the L1 cache
            sums = 4 x 4 vectors of zeros
            for k in range(0, length, lanes):
                sums[r, c] = fma(A[i + r, k : k + lanes], B[k : k + lanes, j + c], sums[r, c])      unrolled
            C[i + r, j + c] = the sum of the lanes of sums[r, c]

If B streams from memory for fewer than 4 rows, the 4 columns lie a quarter of the panel apart, and `j` moves by 1.
Memory delivers four long runs sooner than many short ones.
"""

from __future__ import annotations

from gradkiln.codegen.cpu.dot_products import Factors, multiply_add
from gradkiln.codegen.cpu.emitter import Function, Vec
from gradkiln.codegen.cpu.pointer import Pointer, StridedMatrix
from gradkiln.ir.types import BOOL, I64, DType

_HEIGHTS = (4, 2, 1)
_WIDTH = 4
_PARAMS = ("ptr", "ptr", "ptr", "i64", "i64", "i64", "i64", "i64", "i64", "i1")


def call_dots(
    a: StridedMatrix,
    b: StridedMatrix,
    c: StridedMatrix,
    sizes: tuple[Vec, Vec, Vec],
    accumulate: Vec,
    *,
    most_rows: int,
    has_tail: bool,
    factors: Factors | None = None,
    is_streamed: bool = False,
) -> None:
    """Emit C = A B, or C += A B if `accumulate` is true, for these `sizes` of M, N and K.

    `has_tail` says that K may not be a multiple of the lanes. C's rows must have room for whole vectors.
    """
    assert a.column_stride == b.row_stride == c.column_stride == 1
    fn = c.start.fn
    heights = tuple(height for height in _HEIGHTS if height <= most_rows)
    helper = fn.module.helper("dots", _PARAMS, _write_dots, c.start.dtype, factors, heights, has_tail, is_streamed)
    strides = map(fn.integer, (a.row_stride, b.column_stride, c.row_stride))
    fn.call(helper, a.start, b.start, c.start, *sizes, *strides, accumulate)


def _sums_of_lanes(vectors: list[Vec]) -> Vec:
    """Return a vector with the sum of each of `vectors`. Each round halves the lanes that one sum is spread over."""
    count, lanes = len(vectors), vectors[0].lanes
    block = 1
    while len(vectors) > 1:
        # A shuffle numbers the lanes of its second operand from `lanes` on.
        lower = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        upper = [lane + block for lane in lower]
        vectors = [a.shuffle(b, lower) + a.shuffle(b, upper) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        block *= 2
    (total,) = vectors
    while total.lanes > count:
        half = total.lanes // 2
        total = total.shuffle(total, range(half)) + total.shuffle(total, range(half, 2 * half))
    return total


def _dot_products(
    rows: list[Pointer], columns: list[Pointer], length: Vec, ahead: Vec, factors: Factors | None, has_tail: bool
) -> list[Vec]:
    """Return a vector for each row, of its products with the columns. Prefetch what lies `ahead` of the columns."""
    fn, dtype = length.fn, rows[0].dtype
    lanes = fn.module.target.lanes(dtype)
    sums = [[fn.variable(fn.constant(0, dtype, lanes)) for _ in columns] for _ in rows]

    def update(k: Vec, mask: Vec | None) -> None:
        b_vectors = [(column + k).load(lanes, mask) for column in columns]
        for row, totals in zip(rows, sums, strict=True):
            a_vector = (row + k).load(lanes, mask)
            for b_vector, total in zip(b_vectors, totals, strict=True):
                total.set(multiply_add(total.get(), a_vector, b_vector, factors))

    end = length & -lanes
    upcoming = [column + ahead for column in columns]
    with fn.loop(0, end, lanes) as k:
        for column in upcoming:
            (column + k).prefetch()
        update(k, None)
    if has_tail:
        with fn.when(end < length):
            update(end, fn.first_lanes(length - end, lanes))
    return [_sums_of_lanes([total.get() for total in totals]) for totals in sums]


def _write_dots(
    fn: Function, dtype: DType, factors: Factors | None, heights: tuple[int, ...], has_tail: bool, is_streamed: bool
) -> None:
    a, b, c = (Pointer(fn, f"%a{number}", dtype) for number in range(3))
    rows, columns, length, a_stride, b_stride, c_stride = (Vec(fn, f"%a{number}", I64) for number in range(3, 9))
    accumulate = Vec(fn, "%a9", BOOL)
    target = fn.module.target
    width = min(_WIDTH, target.lanes(dtype))
    # Each row takes a register for each column, and so does B.
    heights = tuple(height for height in heights if (height + 1) * width < target.registers)
    steps = divmod(columns + (width - 1), width)[0]
    # More rows are bound by their arithmetic, and store their sums as vectors.
    is_spread = rows < _HEIGHTS[0] if is_streamed else fn.constant(False, BOOL)
    apart, step = is_spread.select(steps, 1), is_spread.select(1, fn.constant(width))
    with fn.loop(0, steps * step, step) as j:
        # Columns past the edge repeat the last one.
        of_b = [b + (j + apart * column).at_most(columns - 1) * b_stride for column in range(width)]
        # After the last columns come the first of the next panel.
        ahead = (is_spread & j.eq(steps - 1)).select(columns - j, step) * b_stride
        done = fn.constant(0)
        for height in heights:
            first, done = done, rows & -height
            with fn.loop(first, done, height) as i:
                of_a = [a + (i + row) * a_stride for row in range(height)]
                for row, products in enumerate(_dot_products(of_a, of_b, length, ahead, factors, has_tail)):
                    parts = map(products.lane, range(width)) if is_streamed and height < _HEIGHTS[0] else [products]
                    for column, part in enumerate(parts):
                        place = c + ((i + row) * c_stride + j + apart * column)
                        place.store(accumulate.select(part + place.load(part.lanes), part))
