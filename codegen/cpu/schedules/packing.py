"""Copies columns of a matrix into a panel, whose rows a tile reads one after another."""

from __future__ import annotations

from gradkiln.codegen.cpu.emitter import Function, Vec
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.cpu.schedules.microkernel import Tile
from gradkiln.ir.types import I64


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


def _write_pack_columns(fn: Function, tile: Tile, ragged: bool, prefetches: bool) -> None:
    """Pack columns that are contiguous, as a linear layer's weights are, square by square."""
    source, panel = Pointer(fn, "%a0", tile.dtype), Pointer(fn, "%a1", tile.dtype)
    depth, width, _, stride = (Vec(fn, f"%a{i}", I64) for i in range(2, 6))
    lanes = tile.lanes
    with fn.loop(0, tile.columns, lanes) as first:
        # Columns past the edge repeat the last one; their results are never stored.
        columns = [source + (first + lane).at_most(width - 1) * stride for lane in range(lanes)]
        with fn.loop(0, depth, lanes) as k:
            mask = fn.vector(range(lanes), I64) < depth - k if ragged else None
            if prefetches:
                for column in columns:
                    (column + (k + stride * lanes)).prefetch()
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


def pack(
    tile: Tile,
    source: tuple[Pointer, int, int],
    panel: Pointer,
    depth: Vec,
    width: Vec,
    ragged: bool,
    prefetches: bool = False,
) -> None:
    """Copy `depth` rows of `width` columns to `panel`, whose rows are a tile wide.

    `source` has a stride between rows and one between columns. Unless `ragged`, `depth` is a whole number of vectors;
    the panel must have room for that either way. `prefetches` is for a large source that nothing else has asked for.
    """
    fn, (pointer, step, stride), params = panel.fn, source, ("ptr", "ptr", "i64", "i64", "i64", "i64")
    shape = tile._replace(rows=0)
    if step == 1 and stride != 1:
        name = fn.module.helper("pack_columns", params, _write_pack_columns, shape, ragged, prefetches)
    else:
        name = fn.module.helper("pack_rows", params, _write_pack_rows, shape, stride == 1)
    fn.call(name, pointer, panel, depth, width, fn.constant(step), fn.constant(stride))
