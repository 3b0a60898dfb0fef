"""The inner routine of products and attention: multiplying a tile in registers."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Function, Vec
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.target import Target
from gradkiln.ir.types import BOOL, I64, DType, Shape

# Recent cores start two multiply-adds and two loads a cycle, and a multiply-add takes four.
_PORTS = 2
_LATENCY = 4
_MAX_ROWS = 16
# The processor does not foresee steps of this many bytes through a transposed left operand.
_FAR_STEP, _TERMS_AHEAD = 256, 12
# Rows that lie a multiple of this apart compete for the few ways of one set of the first-level cache.
_CACHE_WAY_BYTES, _CACHE_WAYS = 2048, 8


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


def choose_tile(target: Target, dtype: DType, rows: int, columns: int, row_stride: int) -> Tile:
    """Return the quickest tile whose accumulators, one row of the panel and one broadcast fit the registers."""
    tallest = _CACHE_WAYS if row_stride * dtype.itemsize % _CACHE_WAY_BYTES == 0 else _MAX_ROWS
    lanes = target.vector_bytes // max(dtype.itemsize, 4)
    tiles = [
        Tile(dtype, height, vectors, lanes)
        for vectors in range(1, 6)
        for height in range(1, min(rows, tallest) + 1)
        if (height + 1) * vectors + 1 + (target.registers <= 16) <= target.registers
    ]
    return min(tiles, key=lambda tile: tile.cycles(rows, columns))


class Form(NamedTuple):
    """How a tile's operands and result lie. Along each axis of terms the operands move by their `steps`.

    The first axis has a length given at run time, and the others those of `inner`. Rows of the right operand and of
    the result are contiguous, and only their first `width` columns are touched.
    """

    tile: Tile
    row_stride: int
    steps: tuple[Shape, Shape]
    inner: Shape
    result_stride: int
    width: int


class Ahead(NamedTuple):
    """Memory to prefetch during a tile: each term asks for so many `lines`, and moves on by `step` elements."""

    start: Pointer
    step: Vec | int
    lines: int


def _write_multiply(fn: Function, form: Form, resumes: bool, ahead_lines: int) -> None:
    tile = form.tile
    left, right, result, ahead = (Pointer(fn, f"%a{i}", tile.dtype) for i in range(4))
    count, ahead_step, resume = Vec(fn, "%a4", I64), Vec(fn, "%a5", I64), Vec(fn, "%a6", BOOL)
    masks = {
        start: None
        if start + tile.lanes <= form.width
        else fn.vector([start + i < form.width for i in range(tile.lanes)], BOOL)
        for start in range(0, form.width, tile.lanes)
    }
    sums = {(row, s): fn.variable(fn.constant(0, tile.dtype, tile.lanes)) for row in range(tile.rows) for s in masks}
    sizes: tuple[Vec | int, ...] = (count, *form.inner)
    with contextlib.ExitStack() as loops:
        for axis, (size, left_step, right_step) in enumerate(zip(sizes, *form.steps, strict=True)):
            k = loops.enter_context(fn.loop(0, size))
            left, right = left + k * left_step, right + k * right_step
            if ahead_lines:
                ahead += k * (ahead_step * math.prod(form.inner[axis:]))
        for line in range(ahead_lines):
            (ahead + line * CACHE_LINE // tile.dtype.itemsize).prefetch()
        if form.steps[0][-1] * tile.dtype.itemsize >= _FAR_STEP:
            (left + (_TERMS_AHEAD * form.steps[0][-1] + tile.rows - 1)).prefetch(near=True)
        factors = {start: (right + start).load(tile.lanes, mask) for start, mask in masks.items()}
        for row in range(tile.rows):
            element = (left + row * form.row_stride).load().splat(tile.lanes)
            for start, factor in factors.items():
                sums[row, start].set(element.fma(factor, sums[row, start].get()))
    if resumes:
        # Adding the earlier terms last keeps each chain of roundings short.
        with fn.when(resume):
            for (row, start), total in sums.items():
                total.set(total.get() + (result + (row * form.result_stride + start)).load(tile.lanes, masks[start]))
    for (row, start), total in sums.items():
        (result + (row * form.result_stride + start)).store(total.get(), masks[start])


def multiply(
    form: Form,
    operands: tuple[Pointer, Pointer],
    result: Pointer,
    count: Vec,
    resume: Vec | None = None,
    ahead: Ahead | None = None,
) -> None:
    """Write a tile's product to `result`, on top of its contents if `resume` is true."""
    fn, params = result.fn, ("ptr", "ptr", "ptr", "ptr", "i64", "i64", "i1")
    upcoming, step, lines = ahead or Ahead(result, 0, 0)
    name = fn.module.helper("multiply", params, _write_multiply, form, resume is not None, lines)
    fn.call(name, *operands, result, upcoming, count, fn.integer(step), resume or fn.constant(False, BOOL))
