"""Scatters that reduce the values which meet at one index."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._core.tensors import TensorBase, read, shape_of, wrap
from gradkiln._ops import creation, indexing, pointwise
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.scatter_reductions import scatter_reduce
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import I64, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


translates("scatter_reduce.two")(scatter_reduce)


@translates("scatter.reduce scatter.value_reduce")
def _scatter_joined(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    values: Any = source if isinstance(source, TensorBase) else creation.full(index.shape, source, dtype=x.dtype)
    return scatter_reduce(x, dim, index, values, "sum" if reduce == "add" else "prod", include_self=True)


@translates("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    spread = indexing.along(read(index), shape_of(source) or (1,), wrap_dim(dim, x.ndim)).reshape(shape_of(source))
    return scatter_reduce(x, dim, wrap(spread), source, reduce, include_self)


@translates("histc")
def _histc(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    values = read(x.detach().flatten())
    first, last = (values.full(end, TensorType(x.dtype, (1,))) for end in (low, high))
    if low == high and x.numel():
        first, last = values.reduce("min", [0]), values.reduce("max", [0])
    first, last = first.eq(last).where(first - 1, first), first.eq(last).where(last + 1, last)
    indexing.require(pointwise.isfinite(wrap(first.apply("concat", last, axis=0))), "histc: the range is not finite")
    # A scatter clamps its indices, which puts the upper end into the last bin.
    places = ((values - first) * bins / (last - first)).cast(I64)
    inside = ((values >= first) & (values <= last)).cast(I64)
    return wrap(inside.full(0, TensorType(I64, (bins,))).scatter(places, inside, 0, True).cast(x.dtype))
