"""Scatters that reduce the values which meet at one index."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._core.recorder import Operand, with_history
from gradkiln._core.tensors import impl_of, shape_of, wrap
from gradkiln._ops import indexing, pointwise
from gradkiln.ir.op import opaque_op, partials
from gradkiln.ir.types import BOOL, I64, U8, TensorType, extreme

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def reversed_order(x: Operand) -> Operand:
    """Return values that compare the other way round. Doing so twice gives `x`."""
    return -x if x.dtype.is_floating_point else ~x


class _Destinations:
    """Where each value goes: to `index` along `axis`, within the corner of the base that the index spans."""

    def __init__(self, base: Operand, index: Operand, axis: int) -> None:
        self.index, self.axis = index, axis
        self.region = indexing.corner_reached(base, index, axis)

    def join(self, op: str, base: Operand, values: Operand) -> Operand:
        return base.apply(op, self.index, values, layout=self.region, axis=self.axis)

    def add(self, base: Operand, values: Operand) -> Operand:
        return base.scatter(self.index, values, self.axis, True, self.region)

    def fetch(self, result: Operand) -> Operand:
        return result.view(self.region).apply("gather", self.index, axis=self.axis)

    def counts(self, base: Operand) -> Operand:
        return self.add(base.full(0, TensorType(I64, base.shape)), self.index.full(1))


def _extremum(to: _Destinations, base: Operand, values: Operand, counted: Operand, highest: bool) -> Operand:
    """Ties share the gradient. As in PyTorch, an element of the base that ties takes a share even if not `counted`."""

    def shares(g: Any, a: Any, b: Any, y: Any) -> Any:
        return g / to.add(a.eq(y).cast(g.dtype), b.eq(to.fetch(y)).cast(g.dtype))

    gradients = partials(
        "a b",
        lambda g, a, b, y: counted.where(a.eq(y).cast(g.dtype) * shares(g, a, b, y), 0),
        lambda g, a, b, y: b.eq(to.fetch(y)).cast(g.dtype) * to.fetch(shares(g, a, b, y)),
    )
    start = counted.where(base.detached(), extreme(base.dtype, highest=not highest))
    if highest:
        result = to.join("scatter_max", start, values.detached())
    else:
        result = reversed_order(to.join("scatter_max", reversed_order(start), reversed_order(values.detached())))
    return with_history(result, opaque_op("scatter_extremum", gradients), base, values)


def _product(to: _Destinations, base: Operand, values: Operand) -> Operand:
    def others(own: Any, nonzero: Any, zeros: Any) -> Any:
        """Return the product of the factors but one, given that of the nonzero ones and the count of the rest."""
        return zeros.eq(own.eq(0).cast(I64)).where(nonzero / own.eq(0).where(1, own), 0)

    def totals(a: Any, b: Any) -> tuple[Any, Any]:
        nonzero = _product(to, a.eq(0).where(1, a), b.eq(0).where(1, b))
        return nonzero, to.add(a.eq(0).cast(I64), b.eq(0).cast(I64))

    gradients = partials(
        "a b",
        lambda g, a, b: g * others(a, *totals(a, b)),
        lambda g, a, b: to.fetch(g) * others(b, *map(to.fetch, totals(a, b))),
    )
    result = to.join("scatter_prod", base.detached(), values.detached())
    return with_history(result, opaque_op("scatter_product", gradients), base, values)


def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    """As PyTorch's function. `reduce` is "sum", "prod", "mean", "amax" or "amin"."""
    if x.dtype is BOOL:
        # A sum of booleans is their maximum, and a product their minimum.
        reduce = {"sum": "amax", "prod": "amin"}.get(reduce, reduce)
        return scatter_reduce(x.to(U8), dim, index, source.to(U8), reduce, include_self).to(BOOL)
    base, positions, values, axis = indexing.scatter_operands("scatter_reduce", x, dim, index, source)
    to = _Destinations(base, positions, axis)
    counted = base.full(True, TensorType(BOOL, base.shape)) if include_self else to.counts(base).eq(0)
    if reduce in ("amax", "amin", "max", "min"):
        result = _extremum(to, base, values, counted, highest=reduce.endswith("max"))
    elif reduce == "prod":
        result = _product(to, counted.where(base, 1), values)
    else:
        result = to.add(counted.where(base, 0), values)
    total = wrap(result.reshape(shape_of(x)), impl_of(x).layout)
    if reduce != "mean":
        return total
    counts = wrap((to.counts(base) + counted.cast(I64)).reshape(shape_of(x))).to(x.dtype)
    return pointwise.div(total, counts, rounding_mode=None if x.dtype.is_floating_point else "floor")
