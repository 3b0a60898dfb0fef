"""Packing: copies some columns of a strided matrix into a panel, whose rows are contiguous and follow one another.

The microkernel then reads B as one stream of vectors, however B was laid out. There are two loop nests, each on one
thread and within one panel. A source with contiguous columns, such as a linear layer's weight, is transposed:

    for j in range(0, panel width, lanes):
        for k in range(0, rows, lanes):
            load source[k : k + lanes, j + i] for each i in range(lanes)      a vector from each column
            transpose these lanes x lanes elements in registers
            store them to panel[k : k + lanes, j : j + lanes]

Any other source is copied row by row:

    for k in range(rows):
        for j in range(0, panel width, lanes):                                unrolled
            panel[k, j : j + lanes] = source[k, j : j + lanes]                a vector load, or a gather
"""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Function, Vec
from gradkiln.codegen.cpu.pointer import Pointer, StridedMatrix
from gradkiln.ir.sizes import possible, provable
from gradkiln.ir.types import I64, DType

_PARAMS = ("ptr", "ptr", "i64", "i64", "i64", "i64")


class Panel(NamedTuple):
    """Memory for a packed matrix. A row has `width` elements, which make whole vectors of so many `lanes`.

    Panels that are `one_of_many` widths share the code that transposes, which is slow to compile.
    """

    start: Pointer
    width: int
    lanes: int
    one_of_many: bool = False


def pack(
    source: StridedMatrix, panel: Panel, rows: Vec, columns: Vec, *, has_tail: bool, prefetches: bool = False
) -> None:
    """Emit a copy of the first `rows` and `columns` of `source` to `panel`.

    `has_tail` says that `rows` may not be a multiple of the lanes. The panel must have room for the next multiple.
    Its columns beyond `columns` get values that nothing may rely on.
    `prefetches` is for a large source that nothing else has prefetched.
    """
    fn = panel.start.fn
    dtype, width, lanes = panel.start.dtype, panel.width, panel.lanes
    extra = []
    if source.row_stride == 1 and possible(source.column_stride != 1):
        extra = [fn.constant(width)] if panel.one_of_many else []
        config = dtype, None if extra else width, lanes, has_tail, prefetches
        name = fn.module.helper("pack_columns", (*_PARAMS, *["i64"] * len(extra)), _write_pack_columns, *config)
    else:
        name = fn.module.helper(
            "pack_rows", _PARAMS, _write_pack_rows, dtype, width, lanes, provable(source.column_stride == 1)
        )
    strides = fn.constant(source.row_stride), fn.constant(source.column_stride)
    fn.call(name, source.start, panel.start, rows, columns, *strides, *extra)


class _Arguments:
    """The parameters of a packing function."""

    def __init__(self, fn: Function, dtype: DType) -> None:
        self.source = Pointer(fn, "%a0", dtype)
        self.panel = Pointer(fn, "%a1", dtype)
        self.rows = Vec(fn, "%a2", I64)
        self.columns = Vec(fn, "%a3", I64)
        self.row_stride = Vec(fn, "%a4", I64)
        self.column_stride = Vec(fn, "%a5", I64)


def _transposed(vectors: list[Vec]) -> list[Vec]:
    """Transpose n vectors of n lanes in log2(n) rounds of shuffles, which swap ever larger blocks over the diagonal."""
    lanes = len(vectors)
    vectors = list(vectors)
    block = 1
    while block < lanes:
        # A shuffle numbers the lanes of its second operand from `lanes` on.
        upper = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        lower = [lanes + lane if lane & block else lane + block for lane in range(lanes)]
        for i in range(lanes):
            if not i & block:
                a, b = vectors[i], vectors[i + block]
                vectors[i] = a.shuffle(b, upper)
                vectors[i + block] = a.shuffle(b, lower)
        block *= 2
    return vectors


def _write_pack_columns(
    fn: Function, dtype: DType, fixed_width: int | None, lanes: int, has_tail: bool, prefetches: bool
) -> None:
    args = _Arguments(fn, dtype)
    width: Vec | int = fixed_width or Vec(fn, f"%a{len(_PARAMS)}", I64)
    with fn.loop(0, width, lanes) as j:
        # Columns past the edge repeat the last one.
        columns = [args.source + (j + i).at_most(args.columns - 1) * args.column_stride for i in range(lanes)]
        with fn.loop(0, args.rows, lanes) as k:
            mask = fn.vector(range(lanes), I64) < args.rows - k if has_tail else None
            if prefetches:
                # The same rows of the columns that come next.
                for column in columns:
                    (column + (k + args.column_stride * lanes)).prefetch()
            corner = args.panel + (k * width + j)
            vectors = [(column + k).load(lanes, mask) for column in columns]
            for row, vector in enumerate(_transposed(vectors)):
                (corner + row * width).store(vector)


def _write_pack_rows(fn: Function, dtype: DType, width: int, lanes: int, is_contiguous: bool) -> None:
    args = _Arguments(fn, dtype)
    columns = {j: fn.vector(range(j, j + lanes), I64) for j in range(0, width, lanes)}

    def copy_rows(*, is_masked: bool) -> None:
        masks = {j: column < args.columns if is_masked else None for j, column in columns.items()}
        with fn.loop(0, args.rows) as k:
            row = args.source + k * args.row_stride
            for j, mask in masks.items():
                if is_contiguous:
                    vector = (row + j).load(lanes, mask)
                else:
                    vector = row.load(lanes, mask, offsets=columns[j] * args.column_stride)
                (args.panel + (k * width + j)).store(vector)

    if is_contiguous:
        with fn.when(args.columns.eq(width)):
            copy_rows(is_masked=False)
        with fn.when(args.columns < width):
            copy_rows(is_masked=True)
    else:
        # A gather takes a mask anyway, so one loop serves every number of columns.
        with fn.when(args.columns < width + 1):
            copy_rows(is_masked=True)
