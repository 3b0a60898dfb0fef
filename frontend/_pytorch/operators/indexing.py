"""Ops that address elements through index tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._ops import indexing, subscripts
from gradkiln._pytorch.operators import masks
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import BOOL, U8

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("index_select")(indexing.index_select)
translates("index_add")(indexing.index_add)
translates("index_copy")(indexing.index_copy)
translates("index_fill.int_Scalar index_fill.int_Tensor")(indexing.index_fill)
translates("scatter.src scatter.value")(indexing.scatter)
translates("scatter_add")(indexing.scatter_add)


@translates("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    return indexing.gather(x, dim, index)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Unlike a subscript, these ops let a 0-d index decide where the indexed dimensions go, as a vector does."""
    if any(index is not None and index.ndim for index in indices):
        indices = [
            index if index is None or index.ndim or index.dtype in (BOOL, U8) else index[None] for index in indices
        ]
    return tuple(slice(None) if index is None else index for index in indices)


def _has_no_mask(x: Any, indices: Sequence[Any], *rest: Any) -> bool:
    return not any(index is not None and index.dtype in (BOOL, U8) for index in indices)


@translates("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return subscripts.getitem(x, _key(indices))


def _has_no_mask_among_others(x: Any, indices: Sequence[Any], *rest: Any) -> bool:
    """Then no size comes from data, so the op also serves under `torch.compile`."""
    return _has_no_mask(x, indices) or sum(index is not None for index in indices) == 1


@translates("index_put _unsafe_index_put _index_put_impl", accepts=_has_no_mask_among_others)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool = False
) -> Tensor:
    if _has_no_mask(x, indices):
        return subscripts.index_put(x, _key(indices), values, accumulate)
    axis, mask = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    return masks.put_where(x, axis, mask, values, accumulate)


@translates("take")
def _take(x: Tensor, index: Tensor) -> Tensor:
    return subscripts.getitem(x.flatten(), index)


@translates("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return subscripts.index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).reshape(x.shape)
