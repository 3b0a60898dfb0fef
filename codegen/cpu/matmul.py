"""The schedule of a matrix product and its epilogue.

A task is one register tile. Tasks are numbered by batch, block of rows, panel of columns and tile, so a thread's
range is a few runs of tiles that share a panel. For each run it packs the panel, reads the left operand where it
lies, and evaluates the rest of the kernel on each tile while that is still in the first-level cache.
"""

from __future__ import annotations

import math

from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.microkernel import choose_tile, multiply, pack
from gradkiln.codegen.cpu.point import Frame, Point, Work
from gradkiln.codegen.loops.kernel import Product

# A panel this deep, and the partial sums of a block this tall, share the second-level cache and fit the scratch area.
_PANEL_DEPTH = 1024
_BLOCK_ROWS = 512
# Fewer rows than this do not repay packing each panel on two threads, so the threads divide the panels instead.
_SHARED_ROWS = 256


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class _Matmul:
    def __init__(self, frame: Frame, number: int, product: Product) -> None:
        self.frame, self.fn, self.number, self.product = frame, frame.fn, number, product
        *batch, self.rows, self.columns = frame.kernel.domain.sizes
        self.batch = dict(enumerate(batch))
        self.row_axis, self.column_axis = len(batch), len(batch) + 1
        tile = self.tile = choose_tile(frame.target, product.dtype, self.rows, self.columns)
        self.tiles = _ceil_div(self.rows, tile.rows)
        self.panels = _ceil_div(self.columns, tile.columns)
        # An even number of blocks gives each thread the rows that it wrote in the kernel before.
        blocks = 1 if self.rows <= _SHARED_ROWS else 2 * _ceil_div(self.rows, 2 * _BLOCK_ROWS)
        self.block_tiles = _ceil_div(self.tiles, blocks)
        slices = _ceil_div(product.depth, _PANEL_DEPTH)
        self.slice_depth = _ceil_div(product.depth, slices * tile.lanes) * tile.lanes
        self.is_sliced = product.depth > self.slice_depth
        self.panel = frame.scratch.as_type(product.dtype)
        self.sums = self.panel + self.slice_depth * tile.columns
        # A panel that few tiles use, or that is compact as it lies, is not worth copying.
        rereadable = self.tiles <= 2 or product.steps[1] == tile.columns
        contiguous = product.right.strides[self.column_axis] == 1 and self.columns % tile.columns == 0
        self.packs = not (rereadable and contiguous)

    def emit(self) -> Work:
        frame, fn = self.frame, self.fn
        outside = Point(frame, self.column_axis, self.tile.lanes)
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
        epilogue = self.rows * self.panels * self.tile.vectors * frame.instructions() / 2
        cycles = self.tile.cycles(self.rows, self.columns) * self.product.depth + epilogue
        return Work(matrices * self.tiles * self.panels, matrices * cycles)

    def run(self, matrix: Point, panel: Vec, first_tile: Vec, count: Vec) -> None:
        """Compute consecutive tiles of one panel."""
        fn, tile, product = self.fn, self.tile, self.product
        row_stride, column_stride = product.left.strides[self.row_axis], product.right.strides[self.column_axis]
        first_column = panel * tile.columns
        end_column = (first_column + tile.columns).at_most(self.columns)
        left = self.frame.params[product.left.param] + matrix.offset(product.left.strides)
        right = self.frame.params[product.right.param] + matrix.offset(product.right.strides)
        with fn.loop(0, product.depth, self.slice_depth) as k:
            depth = (-k + product.depth).at_most(self.slice_depth)
            factors = right + (k * product.steps[1] + first_column * column_stride), product.steps[1]
            if self.packs:
                ragged = product.depth % tile.lanes > 0
                pack(tile, (*factors, column_stride), self.panel, depth, end_column - first_column, ragged)
                factors = self.panel, tile.columns
            with fn.loop(0, count) as index:
                first_row = (first_tile + index) * tile.rows
                height = (-first_row + self.rows).at_most(tile.rows)
                rows = left + (first_row * row_stride + k * product.steps[0]), row_stride, product.steps[0]
                sums = self.sums + index * (tile.rows * tile.columns) if self.is_sliced else self.sums
                for size in sorted({tile.rows, self.rows % tile.rows} - {0}):
                    with fn.when(height.eq(size)):
                        multiply(
                            tile._replace(rows=size), rows, factors, sums, depth, k > 0 if self.is_sliced else None
                        )
                with fn.when((k + depth).eq(product.depth)), fn.loop(0, height) as row:
                    results = sums + (row * tile.columns - first_column)

                    def finish(point: Point) -> None:
                        point.known[self.number] = (results + point.indices[self.column_axis]).load(tile.lanes)
                        point.store(self.frame.kernel.stores)

                    line = matrix.at({self.row_axis: first_row + row})
                    line.hoist(store.value for store in self.frame.kernel.stores)
                    line.along_lanes(first_column, end_column, finish)


def emit_matmul(frame: Frame, number: int, product: Product) -> Work:
    """Write the body of a kernel whose value `number` is `product`."""
    return _Matmul(frame, number, product).emit()
