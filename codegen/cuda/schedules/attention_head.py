"""What FlashAttention's forward and backward schedules share: one head's matrices, and its tiles in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.cuda.context import Grid, KernelContext
from gradkiln.codegen.cuda.emitter import Reg
from gradkiln.codegen.cuda.point import Point
from gradkiln.codegen.cuda.schedules.thread_tile import ThreadTile
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Attention, Matrix
from gradkiln.codegen.loops.tiling import ceil_div, next_power_of_two

_MAX_TILE_ROWS = 32
_MAX_THREADS = 128
_ACCUMULATORS_PER_THREAD = 8
# What every device gives a block without being asked for more.
_SHARED_BYTES = 48 << 10
# What padding and the statistics of softmax may add to a row of the tiles.
_SPARE_COLUMNS = 4


def _tile_rows(attention: Attention) -> int:
    """Return how many queries, and as many keys, a tile has: the most whose tiles fit shared memory."""

    def shared_bytes(rows: int) -> int:
        # The backward pass has two tiles of each width: Q and K, V and dO, P and dS.
        columns = attention.head_dim + attention.value_dim + rows + _SPARE_COLUMNS
        return 2 * rows * columns * attention.dtype.itemsize

    rows = min(next_power_of_two(max(attention.queries, attention.keys)), _MAX_TILE_ROWS)
    while shared_bytes(rows) > _SHARED_BYTES:
        rows //= 2
    return rows


class SharedRows:
    """A tile's rows of a matrix in shared memory. An odd stride puts a column's elements in different banks."""

    def __init__(self, head: Head, width: int) -> None:
        self._head = head
        self._width = width
        self._stride = width | 1
        self._memory = head.fn.shared(head.tile_rows * self._stride, head.attention.dtype)

    def get(self, row: Reg, column: Reg) -> Reg:
        """Read an element."""
        return self._memory.load(row * self._stride + column)

    def get_transposed(self, row: Reg, column: Reg) -> Reg:
        """Read an element of the transpose."""
        return self.get(column, row)

    def put(self, row: Reg, column: Reg, value: Reg) -> None:
        """Write an element."""
        self._memory.store(row * self._stride + column, value)

    def copy_from(self, matrix: Matrix, first_row: Reg) -> None:
        """Have the block copy rows from global memory, with zeros beyond the last."""
        head = self._head
        with head.fn.loop(head.fn.thread, head.tile_rows * self._width, head.threads) as number:
            row, column = divmod(number, self._width)
            exists = first_row + row < matrix.shape[0]
            self.put(row, column, exists.select(head.read(matrix, first_row + row, column), 0))


class Score(NamedTuple):
    """An element of a tile of scores. It is not visible if it is masked, or lies beyond the queries or the keys."""

    row: Reg
    column: Reg
    is_visible: Reg
    value: Reg


class Head:
    """The head that this block works on. `part` says which of that head's blocks it is.

    A head has a block for each tile of queries, and in the backward pass then one for each tile of keys.
    """

    def __init__(self, ctx: KernelContext, attention: Attention) -> None:
        self.ctx = ctx
        self.fn = ctx.fn
        self.attention = attention
        self.q, self.k, self.v = attention.operands[:3]
        self.tile_rows = rows = _tile_rows(attention)
        largest_tile = rows * max(rows, attention.head_dim, attention.value_dim)
        self.threads = min(_MAX_THREADS, rows * rows, next_power_of_two(largest_tile / _ACCUMULATORS_PER_THREAD))
        self.query_tiles = ceil_div(attention.queries, rows)
        parts = self.query_tiles
        if attention.is_backward:
            parts += ceil_div(attention.keys, rows)
        self.grid = Grid(ctx.kernel.domain.numel * parts, self.threads)
        number, self.part = divmod(self.fn.block, parts)
        self._point = Point(ctx, unravel(number, ctx.kernel.parallel_axes))
        self.q_tile = SharedRows(self, attention.head_dim)
        self.k_tile = SharedRows(self, attention.head_dim)
        self.v_tile = SharedRows(self, attention.value_dim)
        self.p_tile = SharedRows(self, rows)

    def _offset(self, matrix: Matrix, row: Reg, column: Reg) -> Reg:
        return self._point.offset(matrix.access) + row * matrix.strides[0] + column * matrix.strides[1]

    def read(self, matrix: Matrix, row: Reg | int, column: Reg) -> Reg:
        """Load an element from global memory, or beyond an edge the nearest one."""
        row = self.fn.integer(row).at_most(matrix.shape[0] - 1)
        column = column.at_most(matrix.shape[1] - 1)
        return self.ctx.params[matrix.access.param].load(self._offset(matrix, row, column))

    def write(self, matrix: Matrix, row: Reg, column: Reg, value: Reg) -> None:
        """Store an element to global memory, unless it lies beyond an edge."""
        with self.fn.when((row < matrix.shape[0]) & (column < matrix.shape[1])):
            self.ctx.params[matrix.access.param].store(self._offset(matrix, row, column), value)

    def accumulators(self, columns: int) -> ThreadTile:
        """Return zeros for a tile of so many columns, divided so that each thread loads least from shared memory."""
        most_down = min(self.tile_rows, self.threads)
        powers_of_two = [1 << exponent for exponent in range(most_down.bit_length())]
        without_idle_threads = [down for down in powers_of_two if self.threads // down <= columns]

        def loads(threads_down: int) -> int:
            return self.tile_rows // threads_down + ceil_div(columns, self.threads // threads_down)

        down = min(without_idle_threads, key=loads, default=most_down)
        return ThreadTile(self.fn, self.attention.dtype, (self.tile_rows, columns), (down, self.threads // down))

    def scores(self, first_query: Reg, first_key: Reg) -> list[Score]:
        """Return the thread's part of scale * Q K^T + bias, for the tiles that are in shared memory."""
        attention = self.attention
        products = self.accumulators(self.tile_rows)
        products.add_product(self.q_tile.get, self.k_tile.get_transposed, attention.head_dim)
        scores = []
        for row, column, product in products:
            query = first_query + row
            key = first_key + column
            is_visible = key < attention.keys
            if attention.causal:
                is_visible &= key <= query
            value = product.get() * attention.scale
            if attention.has_bias:
                value += self.read(attention.operands[-1], query, key)
            scores.append(Score(row, column, is_visible & (query < attention.queries), value))
        return scores

    def end_of_keys(self, first_query: Reg) -> Reg | int:
        """Return the end of the keys that a tile of queries can see."""
        keys = self.attention.keys
        return (first_query + self.tile_rows).at_most(keys) if self.attention.causal else keys
