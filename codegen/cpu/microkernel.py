"""The two inner routines of a matrix product: packing a panel of columns, and multiplying a tile in registers."""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Function, Vec
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.cpu.target import Target
from gradkiln.ir.types import BOOL, I64, DType

# Recent cores start two multiply-adds and two loads a cycle, and a multiply-add takes four.
_PORTS = 2
_LATENCY = 4
_MAX_ROWS = 12


class Tile(NamedTuple):
    """A block of the result that stays in registers: `rows` by `vectors` accumulators of `lanes` elements."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        """The width of the tile, and of a panel."""
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """Estimate the time to add one term to a whole result of that size."""

        def step(height: int) -> float:
            # Loads mostly hide behind the arithmetic, but the fewer the better.
            loads = height + self.vectors
            return max(height * self.vectors / _PORTS, loads / _PORTS, _LATENCY) + loads / 16

        whole, rest = divmod(rows, self.rows)
        return (whole * step(self.rows) + (step(rest) if rest else 0)) * -(-columns // self.columns)


def choose_tile(target: Target, dtype: DType, rows: int, columns: int) -> Tile:
    """Return the quickest tile whose accumulators, one row of the panel and one broadcast fit the registers."""
    lanes = target.vector_bytes // max(dtype.itemsize, 4)
    tiles = [
        Tile(dtype, height, vectors, lanes)
        for vectors in range(1, 6)
        for height in range(1, min(rows, _MAX_ROWS) + 1)
        if (height + 1) * vectors + 2 <= target.registers
    ]
    return min(tiles, key=lambda tile: tile.cycles(rows, columns))


def _write_multiply(fn: Function, tile: Tile, row_stride: int, left_step: int, right_step: int, resumes: bool) -> None:
    left, right, result = (Pointer(fn, f"%a{i}", tile.dtype) for i in range(3))
    depth, resume = Vec(fn, "%a3", I64), Vec(fn, "%a4", BOOL)
    places = [(row, vector) for row in range(tile.rows) for vector in range(tile.vectors)]
    sums = {place: fn.variable(fn.constant(0, tile.dtype, tile.lanes)) for place in places}
    if resumes:
        with fn.when(resume):
            for (row, vector), total in sums.items():
                total.set((result + (row * tile.columns + vector * tile.lanes)).load(tile.lanes))
    with fn.loop(0, depth) as k:
        column, panel_row = left + k * left_step, right + k * right_step
        factors = [(panel_row + vector * tile.lanes).load(tile.lanes) for vector in range(tile.vectors)]
        for row in range(tile.rows):
            element = (column + row * row_stride).load().splat(tile.lanes)
            for vector, factor in enumerate(factors):
                sums[row, vector].set(element.fma(factor, sums[row, vector].get()))
    for (row, vector), total in sums.items():
        (result + (row * tile.columns + vector * tile.lanes)).store(total.get())


def multiply(
    tile: Tile,
    left: tuple[Pointer, int, int],
    right: tuple[Pointer, int],
    result: Pointer,
    depth: Vec,
    resume: Vec | None,
) -> None:
    """Write a tile's product to `result`, whose rows are a tile wide, on top of its contents if `resume` is true.

    `left` has a stride between rows and one between terms. `right` has whole rows a tile wide, and their stride.
    """
    fn, params = result.fn, ("ptr", "ptr", "ptr", "i64", "i1")
    name = fn.module.helper("multiply", params, _write_multiply, tile, *left[1:], right[1], resume is not None)
    fn.call(name, left[0], right[0], result, depth, resume or fn.constant(False, BOOL))


def _transposed(rows: list[Vec]) -> list[Vec]:
    """Transpose a square of registers by swapping ever larger blocks across the diagonal."""
    lanes, rows = len(rows), list(rows)
    for block in (1 << level for level in range(lanes.bit_length() - 1)):
        low = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        high = [lanes + lane if lane & block else lane + block for lane in range(lanes)]
        for i in (i for i in range(lanes) if not i & block):
            a, b = rows[i], rows[i + block]
            rows[i], rows[i + block] = a.shuffle(b, low), a.shuffle(b, high)
    return rows


def _write_pack_columns(fn: Function, tile: Tile, ragged: bool) -> None:
    """Pack columns that are contiguous, as a linear layer's weights are, square by square."""
    source, panel = Pointer(fn, "%a0", tile.dtype), Pointer(fn, "%a1", tile.dtype)
    depth, width, _, stride = (Vec(fn, f"%a{i}", I64) for i in range(2, 6))
    lanes = tile.lanes
    with fn.loop(0, tile.columns, lanes) as first:
        # Columns past the edge repeat the last one; their results are never stored.
        columns = [source + (first + lane).at_most(width - 1) * stride for lane in range(lanes)]
        with fn.loop(0, depth, lanes) as k:
            mask = fn.vector(range(lanes), I64) < depth - k if ragged else None
            corner = panel + (k * tile.columns + first)
            for row, vector in enumerate(_transposed([(column + k).load(lanes, mask) for column in columns])):
                (corner + row * tile.columns).store(vector)


def _write_pack_rows(fn: Function, tile: Tile, contiguous: bool) -> None:
    source, panel = Pointer(fn, "%a0", tile.dtype), Pointer(fn, "%a1", tile.dtype)
    depth, width, step, stride = (Vec(fn, f"%a{i}", I64) for i in range(2, 6))
    starts = range(0, tile.columns, tile.lanes)
    columns = {start: fn.vector(range(start, start + tile.lanes), I64) for start in starts}
    for whole in (True, False) if contiguous else (False,):
        with fn.when(width.eq(tile.columns) if whole else width < tile.columns + (not contiguous)):
            masks = {start: None if whole else column < width for start, column in columns.items()}
            with fn.loop(0, depth) as k:
                row = source + k * step
                for start, mask in masks.items():
                    if contiguous:
                        vector = (row + start).load(tile.lanes, mask)
                    else:
                        vector = row.load(tile.lanes, mask, columns[start] * stride)
                    (panel + (k * tile.columns + start)).store(vector)


def pack(tile: Tile, source: tuple[Pointer, int, int], panel: Pointer, depth: Vec, width: Vec, ragged: bool) -> None:
    """Copy `depth` rows of `width` columns to `panel`, whose rows are a tile wide.

    `source` has a stride between rows and one between columns. Unless `ragged`, `depth` is a whole number of vectors;
    the panel must have room for that either way.
    """
    fn, (pointer, step, stride), params = panel.fn, source, ("ptr", "ptr", "i64", "i64", "i64", "i64")
    shape = tile._replace(rows=0)
    if step == 1 and stride != 1:
        name = fn.module.helper("pack_columns", params, _write_pack_columns, shape, ragged)
    else:
        name = fn.module.helper("pack_rows", params, _write_pack_rows, shape, stride == 1)
    fn.call(name, pointer, panel, depth, width, fn.constant(step), fn.constant(stride))
