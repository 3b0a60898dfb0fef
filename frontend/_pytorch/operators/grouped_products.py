"""Products of groups of rows, each with a matrix of its own, as in a mixture of experts.

The sizes of the groups are data. So each is cut into blocks as long as an average group, which makes at most twice as
many blocks as groups, and the blocks are multiplied as one batch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops import products
from gradkiln._ops.indexing import along, require
from gradkiln._pytorch.operators.ordering import bisected
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.sizes import Dim, maximum, minimum
from gradkiln.ir.types import I64, DType, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def _taken(x: Operand, indices: Operand) -> Operand:
    """Return `x[indices]`, with the indices clamped."""
    return x.apply("gather", along(indices, x.shape, 0), axis=0).reshape((*indices.shape, *x.shape[1:]))


class _Blocks:
    """The blocks of so many rows, whose groups end at `offsets`. Rows beyond the last group are in no block."""

    def __init__(self, offsets: Tensor, rows: Dim) -> None:
        ends = read(offsets).cast(I64)
        (self.groups,) = ends.shape
        starts = ends.indices(0).eq(0).where(0, _taken(ends, ends.indices(0) - 1))
        require(wrap((starts <= ends) & (ends <= rows)), "the offsets of the groups descend, or lie beyond the rows")
        length = maximum(-(-rows // maximum(self.groups, 1)), 1)
        needed = (ends - starts + (length - 1)) / length
        block_ends = needed.apply("cumsum", axis=0)
        # How far each group's rows move.
        shifts = (block_ends - needed) * length - starts
        slots = ends.full(0, TensorType(I64, (minimum(rows, 2 * self.groups), length)))
        self.group = bisected(block_ends, slots.narrow(1, 0, 1).indices(0).reshape(slots.shape[:1]), right=True)
        column = self.group.reshape((slots.shape[0], 1))
        self._row = slots.indices(0) * length + slots.indices(1) - _taken(shifts, column)
        self._is_filled = (self._row < _taken(ends, column)) & (column < self.groups)
        every_row = ends.create("iota", TensorType(I64, (rows,)))
        owner = bisected(ends, every_row, right=True)
        self._slot, self._is_grouped = every_row + _taken(shifts, owner), owner < self.groups

    def of(self, matrix: Operand) -> Operand:
        """Return the rows of a matrix in blocks, which are filled up with zeros."""
        return self._is_filled.reshape((*self._row.shape, 1)).where(_taken(matrix, self._row), 0)

    def rows_of(self, blocks: Operand) -> Operand:
        """Undo `of`."""
        rows = _taken(blocks.reshape((self._row.type.numel, blocks.shape[2])), self._slot)
        return self._is_grouped.reshape((rows.shape[0], 1)).where(rows, 0)


@translates("transformers.grouped_mm_fallback")
def _rows_times_matrices(x: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    blocks = _Blocks(offsets, read(x).shape[0])
    return wrap(blocks.rows_of(blocks.of(read(x)) @ _taken(read(matrices), blocks.group)))


def _sums_over_rows(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Return `a[group].T @ b[group]` for each group of rows."""
    blocks = _Blocks(offsets, read(a).shape[0])
    parts = blocks.of(read(a)).transposed() @ blocks.of(read(b))
    zeros = parts.full(0, TensorType(parts.dtype, (blocks.groups, *parts.shape[1:])))
    return wrap(zeros.scatter(along(blocks.group, parts.shape, 0), parts, 0, accumulate=True))


@translates("transformers.grouped_mm_fallback_backward")
def _gradients(x: Tensor, matrices: Tensor, offsets: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return _rows_times_matrices(grad, matrices.mT, offsets), _sums_over_rows(x, grad, offsets)


def _is_plain(a: Any, b: Any, offsets: Any, bias: Any, dtype: DType | None) -> bool:
    return bias is None and dtype in (None, a.dtype)


@translates("_grouped_mm", accepts=_is_plain)
def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor | None, bias: None, dtype: DType | None) -> Tensor:
    if offsets is None:
        return products.bmm(a, b)
    if a.ndim == 3:
        return _rows_times_matrices(b.mT, a.mT, offsets).mT
    return _rows_times_matrices(a, b, offsets) if b.ndim == 3 else _sums_over_rows(a.mT, b, offsets)
