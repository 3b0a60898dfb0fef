"""Ops that take the true elements of a mask in order. A running count finds their places, so no size depends on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradkiln._core.data_sizes import check
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, impl_of, read, shape_of, wrap
from gradkiln._ops.arguments import as_shape
from gradkiln._ops.indexing import along, flat
from gradkiln._ops.selections import masked_scatter, places
from gradkiln._ops.subscripts import assigned
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.layout import dense, same_shape
from gradkiln.ir.sizes import Dim, holds, is_from_data, maximum
from gradkiln.ir.types import BOOL, I64, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


translates("masked_scatter")(masked_scatter)


def packed(values: Operand, chosen: Operand, length: Dim, fill: int) -> Operand:
    """Return the first `length` of the chosen elements of a vector, followed by `fill`."""
    before = places(chosen)
    # All the others go to one place beyond the end.
    room = values.full(fill, TensorType(values.dtype, (length + 1,)))
    return room.scatter((chosen & (before < length)).where(before, length), values, 0, False).narrow(0, 0, length)


def put_where(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Return a copy in which `values` are assigned, or added, where a mask over the axes from `axis` on is true."""
    shape = shape_of(x)
    before, masked, after = shape[:axis], shape[axis : axis + mask.ndim], shape[axis + mask.ndim :]
    if not same_shape(shape_of(mask), masked):
        raise IndexError(f"a mask of shape {list(mask.shape)} does not fit shape {list(x.shape)}")
    old, chosen = read(x).reshape((*before, math.prod(masked), *after)), flat(read(mask).cast(BOOL))
    count = shape_of(values)[-len(after) - 1] if values.ndim > len(after) else 1
    new = assigned(values, x.dtype, (*before, count, *after))
    if is_from_data(count) or not holds(count == 1):
        selected = chosen.cast(I64).sum([0])
        check(selected.eq(count) | selected.full(count).eq(1), "the values are not as many as the mask selects")
        new = new.apply("gather", along(places(chosen), old.shape, axis), axis=axis)
    if accumulate:
        new = old.zip("or" if x.dtype is BOOL else "add", new)
    return wrap(along(chosen, old.shape, axis).where(new, old).reshape(shape), impl_of(x).layout)


@translates("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    shape, chosen = as_shape([sizes]), flat(read(mask).broadcast(shape_of(grad)))
    return wrap(packed(flat(read(grad)), chosen, math.prod(shape), 0).reshape(shape))


@translates("nonzero_static")
def _nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    chosen, length = flat(read(x).cast(BOOL)), as_dim(size)
    found = packed(chosen.indices(0), chosen, length, -1).reshape((length, 1))
    digits = [(found / unit).zip("rem", maximum(n, 1)) for n, unit in zip(*dense(shape_of(x))[:2], strict=True)]
    return wrap((found < 0).where(fill_value, found.narrow(1, 0, 0).apply("concat", *digits, axis=1)))
