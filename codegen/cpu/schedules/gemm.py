"""The schedule of a contraction and its epilogue.

A task is one register tile. Tasks are numbered by batch, block of rows, panel of columns and tile, so a thread's
range is a few runs of tiles that share a panel. For each run it packs the panel if need be, reads the left operand
where it lies, and evaluates the rest of the kernel on each tile while that is still in the first-level cache.
Meanwhile it prefetches the next panel, and what the epilogue will touch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Frame, Point, Work
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.schedules.microkernel import Ahead, Form, Tile, choose_tile, multiply
from gradkiln.codegen.cpu.schedules.packing import pack
from gradkiln.codegen.loops.kernel import Gemm, Load
from gradkiln.ir.layout import dense

# A panel this deep, and the partial sums of a block this tall, share the second-level cache and fit the scratch area.
_PANEL_DEPTH = 1024
_BLOCK_ROWS = 512
# Fewer rows than this do not repay packing each panel on two threads, so the threads divide the panels instead.
_SHARED_ROWS = 256
# A panel whose rows are at most this many bytes apart is as good as packed.
_COMPACT_ROW = 256
# Smaller operands are in the nearer caches already.
_WORTH_PREFETCHING = 1 << 17
# A tile of fewer terms ends before its prefetches do, and would only wait for them.
_HIDES_PREFETCHES = 64


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class _Side(NamedTuple):
    """The rows or the columns. Tiles cut the `run` of axes that the operand crosses with one `stride`."""

    outer: dict[int, int]
    run: dict[int, int]
    stride: int

    @staticmethod
    def ending_at(last: int, axes: dict[int, int], strides: Sequence[int]) -> _Side:
        first = last
        while first - 1 in axes and strides[first - 1] == strides[first] * axes[first]:
            first -= 1
        run = {axis: axes[axis] for axis in range(first, last + 1)}
        return _Side({axis: size for axis, size in axes.items() if axis not in run}, run, strides[last])

    @property
    def length(self) -> int:
        return math.prod(self.run.values())

    @property
    def repeats(self) -> int:
        return math.prod(self.outer.values())


class _Contraction:
    def __init__(self, frame: Frame, number: int, product: Gemm) -> None:
        self.frame, self.fn, self.number, self.product = frame, frame.fn, number, product
        self.itemsize = product.dtype.itemsize
        self.is_large = frame.kernel.domain.numel * self.itemsize >= _WORTH_PREFETCHING
        self.choose_sides()
        rows, columns, tile = self.rows, self.columns, self.tile
        self.tiles = rows.repeats * _ceil_div(rows.length, tile.rows)
        self.panels = columns.repeats * _ceil_div(columns.length, tile.columns)
        # An even number of blocks gives each thread the rows that it wrote in the kernel before.
        height = self.tiles * tile.rows
        blocks = 1 if height <= _SHARED_ROWS + tile.rows else 2 * _ceil_div(height, 2 * _BLOCK_ROWS)
        self.block_tiles = _ceil_div(self.tiles, blocks)
        self.choose_slices()
        # A panel that few tiles use, or that is compact as it lies, is not worth copying.
        rereadable = self.tiles <= 2 or abs(product.steps[1][-1]) * self.itemsize <= _COMPACT_ROW
        whole = columns.length % tile.columns == 0 or columns.length < tile.columns
        self.packs = not (rereadable and whole and columns.stride == 1)
        self.panel = frame.scratch.as_type(product.dtype)
        self.sums = self.panel + (_PANEL_DEPTH + 2 * tile.lanes) * tile.columns
        steps = [side[self.cut :] for side in product.steps]
        if self.packs:
            steps[1] = dense((self.chunk, *self.inner, tile.columns)).strides[:-1]
        width = tile.columns if self.packs else min(tile.columns, columns.length)
        self.form = Form(tile, rows.stride, (steps[0], steps[1]), self.inner, tile.columns, width)

    def choose_sides(self) -> None:
        sizes, product = dict(enumerate(self.frame.kernel.domain.sizes)), self.product
        left, right = product.left.strides, product.right.strides
        self.column_axis = len(sizes) - 1
        own = {
            axis: size for axis, size in sizes.items() if not left[axis] and (right[axis] or axis == self.column_axis)
        }
        self.columns = _Side.ending_at(self.column_axis, own, right)
        if len(self.columns.run) > 1 and sizes[self.column_axis] % (self.frame.target.vector_bytes // 4):
            last = {self.column_axis: own.pop(self.column_axis)}
            self.columns = _Side(own, last, self.columns.stride)
        shared = {axis: size for axis, size in sizes.items() if not right[axis] and axis != self.column_axis}
        self.batch = {axis: size for axis, size in sizes.items() if left[axis] and right[axis]}

        def tile_of(rows: _Side) -> Tile:
            return choose_tile(self.frame.target, product.dtype, rows.length, self.columns.length, rows.stride)

        sides = [_Side.ending_at(axis, shared, left) for axis in reversed(shared)] or [_Side({}, {}, 0)]
        self.rows = min(sides, key=lambda rows: tile_of(rows).cycles(rows.length, self.columns.length) * rows.repeats)
        self.tile = tile_of(self.rows)

    def choose_slices(self) -> None:
        """Cut the terms along axis `cut` into slices that fit a panel. A slice holds the `inner` axes whole."""
        depth = self.product.depth
        self.cut = next(axis for axis in range(len(depth)) if math.prod(depth[axis + 1 :]) <= _PANEL_DEPTH)
        self.inner = depth[self.cut + 1 :]
        pieces = _ceil_div(depth[self.cut], _PANEL_DEPTH // math.prod(self.inner))
        unit = 1 if self.inner else self.tile.lanes
        self.chunk = _ceil_div(depth[self.cut], pieces * unit) * unit
        self.slice_counts = dict(enumerate((*depth[: self.cut], _ceil_div(depth[self.cut], self.chunk))))
        self.slices = math.prod(self.slice_counts.values())

    def emit(self) -> Work:
        frame, fn, tile = self.frame, self.fn, self.tile
        outside = Point(frame, self.column_axis, tile.lanes)
        outside.hoist(store.value for store in frame.kernel.stores)
        task = fn.variable(frame.first_task)
        with fn.repeat(lambda: task.get() < frame.end_task):
            matrix, within_matrix = divmod(task.get(), self.tiles * self.panels)
            block, within_block = divmod(within_matrix, self.block_tiles * self.panels)
            height = (-block * self.block_tiles + self.tiles).at_most(self.block_tiles)
            panel, first = divmod(within_block, height)
            count = (height - first).at_most(frame.end_task - task.get())
            self.run(outside.at(frame.unravel(matrix, self.batch)), panel, block * self.block_tiles + first, count)
            task.set(task.get() + count)
        matrices = math.prod(self.batch.values())
        terms = tile.cycles(self.rows.length, self.columns.length) * math.prod(self.product.depth)
        epilogue = frame.kernel.domain.numel / tile.lanes * frame.instructions() / 2
        return Work(
            matrices * self.tiles * self.panels, matrices * self.rows.repeats * self.columns.repeats * terms + epilogue
        )

    def locate(self, point: Point, side: _Side, number: Vec, width: int) -> tuple[Point, Vec]:
        """Return the outer indices of a tile or a panel, and where it starts in the run."""
        indices = self.frame.unravel(number, {**side.outer, -1: _ceil_div(side.length, width)})
        first = indices.pop(-1) * width
        return point.at(indices), first

    def slice_start(self, number: Vec) -> tuple[list[Vec], Vec]:
        """Return how far a slice lies into each operand, and its length along the cut axis."""
        indices = self.frame.unravel(number, self.slice_counts)
        first = indices[self.cut] = indices[self.cut] * self.chunk
        zero = self.fn.constant(0)
        offsets = [sum((index * steps[axis] for axis, index in indices.items()), zero) for steps in self.product.steps]
        return offsets, (-first + self.product.depth[self.cut]).at_most(self.chunk)

    def right(self, matrix: Point, panel: Vec, number: Vec) -> Pointer:
        """Return where a slice of a panel starts in the right operand."""
        point, first = self.locate(matrix, self.columns, panel, self.tile.columns)
        return point.address(self.product.right) + (first * self.columns.stride + self.slice_start(number)[0][1])

    def pack(self, source: Pointer, count: Vec, width: Vec) -> None:
        steps, tile, stride = self.product.steps[1][self.cut :], self.tile, self.columns.stride
        if not self.inner:
            ragged, is_cold = self.product.depth[-1] % tile.lanes > 0, self.slices > 1
            pack(tile, (source, steps[0], stride), self.panel, count, width, ragged, is_cold)
            return
        *outer, length = self.chunk, *self.inner
        with self.fn.loop(0, count * math.prod(outer[1:])) as line:
            for axis, index in self.frame.unravel(line, dict(enumerate(outer))).items():
                source += index * steps[axis]
            panel = self.panel + line * (length * tile.columns)
            pack(tile, (source, steps[-1], stride), panel, self.fn.constant(length), width, length % tile.lanes > 0)

    def upcoming(self, matrix: Point, panel: Vec, number: Vec) -> Callable[[Vec], Ahead] | None:
        """Return what gives each tile of a run its share of the right operand's next slice to prefetch."""
        columns, terms, line = self.tile.columns, self.chunk * math.prod(self.inner), CACHE_LINE // self.itemsize
        steps, stride = self.product.steps[1], self.columns.stride
        if self.panels * self.slices * terms * columns * self.itemsize < _WORTH_PREFETCHING:
            return None
        further, number = divmod(number + 1, self.slices)
        start, share = self.right(matrix, panel + further, number), _ceil_div(columns, self.block_tiles)
        lines = _ceil_div(share, line)
        if (self.slices == 1 and steps == (1,) and stride == terms) or (stride == 1 and steps[-1] == columns):
            return lambda index: Ahead(start + index * (share * terms), share, lines)
        if stride == 1 and not self.inner:

            def strip(index: Vec) -> Ahead:
                # Tiles that have no share stand still: rows that are far apart evict each other, and would miss again.
                first = index * (lines * line)
                return Ahead(
                    start + first.at_most(columns - 1), (first < columns).select(steps[-1], first.like(0)), lines
                )

            return strip
        return None

    def run(self, matrix: Point, panel: Vec, first_tile: Vec, count: Vec) -> None:
        """Compute consecutive tiles of one panel."""
        fn, tile, rows = self.fn, self.tile, self.rows
        band, first_column = self.locate(matrix, self.columns, panel, tile.columns)
        columns = first_column, (first_column + tile.columns).at_most(self.columns.length)
        with fn.loop(0, self.slices) as number:
            (into_left, _), depth = self.slice_start(number)
            right, upcoming = self.right(matrix, panel, number), self.upcoming(matrix, panel, number)
            if self.packs:
                self.pack(right, depth, columns[1] - first_column)
                right = self.panel
            with fn.loop(0, count) as index:
                point, first_row = self.locate(band, rows, first_tile + index, tile.rows)
                height = (-first_row + rows.length).at_most(tile.rows)
                left = point.address(self.product.left) + (first_row * rows.stride + into_left)
                sums = self.sums + index * (tile.rows * tile.columns) if self.slices > 1 else self.sums
                is_last = number.eq(self.slices - 1)
                if self.is_large and math.prod(self.product.depth) >= _HIDES_PREFETCHES:
                    with fn.when(is_last):
                        self.prefetch(point, first_row, height, columns)
                ahead = upcoming(index) if upcoming else None
                for size in sorted({tile.rows, rows.length % tile.rows} - {0}):
                    with fn.when(height.eq(size)):
                        form = self.form._replace(tile=tile._replace(rows=size))
                        multiply(form, (left, right), sums, depth, number > 0 if self.slices > 1 else None, ahead)
                with fn.when(is_last), fn.loop(0, height) as row:
                    line = point.at(self.frame.unravel(first_row + row, rows.run))
                    self.finish(line, sums + (row * tile.columns - first_column), columns)

    def prefetch(self, point: Point, first_row: Vec, height: Vec, columns: tuple[Vec, Vec]) -> None:
        """Ask for what a tile's epilogue will load and store."""
        kernel = self.frame.kernel
        accesses = [*(v.access for v in kernel.values if isinstance(v, Load)), *(s.access for s in kernel.stores)]
        streams = [a for a in accesses if a.strides[-1] == 1 and any(a.strides[axis] for axis in self.rows.run)]
        with self.fn.loop(0, height) as row, self.fn.loop(*columns, CACHE_LINE // self.itemsize) as column:
            indices = self.frame.unravel(first_row + row, self.rows.run) | self.frame.unravel(column, self.columns.run)
            for access in dict.fromkeys(streams):
                point.at(indices).address(access).prefetch()

    def finish(self, line: Point, results: Pointer, columns: tuple[Vec, Vec]) -> None:
        """Evaluate the epilogue on one row of a tile, whose column `c` is at `results + c`."""
        stores, lanes = self.frame.kernel.stores, self.tile.lanes
        line.hoist(store.value for store in stores)
        is_whole = self.columns.length % self.tile.columns == 0 and len(self.columns.run) == 1
        if is_whole and self.is_large:
            # Several vectors at a time overlap their chains of arithmetic.
            most = self.frame.target.registers // 8
            lanes = line.lanes = lanes * max(n for n in range(1, most + 1) if self.tile.vectors % n == 0)

        def body(point: Point, column: Vec) -> None:
            point.known[self.number] = (results + column).load(lanes)
            point.store(stores)

        if len(self.columns.run) == 1:
            line.along_lanes(*columns, lambda point: body(point, point.indices[self.column_axis]))
        else:
            with self.fn.loop(*columns, lanes) as column:
                body(line.at(self.frame.unravel(column, self.columns.run)), column)


def emit_product(frame: Frame, number: int, product: Gemm) -> Work:
    """Write the body of a kernel whose value `number` is `product`."""
    return _Contraction(frame, number, product).emit()
