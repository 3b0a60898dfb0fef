"""Ops that rest on the order of the elements. NaN is the largest, and ties keep their order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradkiln._core.recorder import Operand, with_history
from gradkiln._core.tensors import TensorBase, read, shape_of, wrap
from gradkiln._ops import creation, indexing, reductions
from gradkiln._ops.arguments import common_dtype, wrap_dim
from gradkiln._ops.scatter_reductions import reversed_order
from gradkiln._ops.shapes import repeat_interleave
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.op import opaque_op, partials
from gradkiln.ir.sizes import upper_bound
from gradkiln.ir.types import I32, I64, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("sort sort.stable")(reductions.sort)
translates("argsort argsort.stable")(reductions.argsort)
translates("topk")(reductions.topk)


def _selected(find: Callable[[Operand, int], Operand], x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Return the values, and the indices along `dim` that `find` gives for them."""
    values, axis = read(x).reshape(shape_of(x) or (1,)), wrap_dim(dim, x.ndim)
    index = find(values.detached(), axis)
    shape = index.shape if keepdim and x.ndim else index.shape[:axis] + index.shape[axis + 1 :]
    return wrap(values.apply("gather", index, axis=axis).reshape(shape)), wrap(index.reshape(shape))


def _order(x: Operand, axis: int) -> Operand:
    if not x.shape[axis]:
        raise IndexError(f"expected dimension {axis} to have elements")
    return x.apply("argsort", axis=axis, descending=False)


@translates("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    def find(values: Operand, axis: int) -> Operand:
        return read(wrap(_order(values, axis)).narrow(axis, k - 1, 1))

    return _selected(find, x, dim, keepdim)


def _median_index(x: Operand, axis: int, *, skips_nan: bool) -> Operand:
    numbers = (~x.is_nan()).cast(I64).sum([axis])
    middle = (numbers - 1) / 2
    # The first NaN follows the numbers.
    rank = middle if skips_nan else numbers.eq(x.shape[axis]).where(middle, numbers)
    return _order(x, axis).apply("gather", rank, axis=axis)


def _shared_among_ties(g: Any, x: Any, y: Any) -> Any:
    ties = (x.eq(y) | (x.is_nan() & y.is_nan())).cast(g.dtype)
    return ties * (g / ties.sum(range(len(x.shape))))


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool) -> Any:
    find = functools.partial(_median_index, skips_nan=skips_nan)
    if dim is not None:
        return _selected(find, x, dim, keepdim)
    if not x.numel():
        return creation.full((), float("nan")).to(x.dtype)
    middle = read(_selected(find, x.detach().flatten(), 0, False)[0])
    return wrap(with_history(middle, opaque_op("median", partials("x", _shared_among_ties)), read(x)))


translates("median median.dim")(functools.partial(_median, skips_nan=False))
translates("nanmedian nanmedian.dim")(functools.partial(_median, skips_nan=True))


def _mode_index(x: Operand, axis: int) -> Operand:
    """Find the last place of the smallest among the commonest values."""
    order = _order(x, axis)
    ordered, place = x.apply("gather", order, axis=axis), x.indices(axis)
    repeats = ordered.eq(ordered.apply("gather", place - 1, axis=axis))
    length = place - repeats.where(0, place).apply("cummax", axis=axis)
    end = length.eq(length.reduce("max", [axis])).where(place, x.shape[axis]).reduce("min", [axis])
    return order.apply("gather", end, axis=axis)


translates("mode")(functools.partial(_selected, _mode_index))


def _running_index(x: Operand, axis: int) -> Operand:
    """Find the last element so far that is NaN, or else the last that is largest."""
    leads = x.eq(x.apply("cummax", axis=axis)) | x.is_nan()
    return leads.where(x.indices(axis), 0).apply("cummax", axis=axis)


@translates("cummax")
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _selected(_running_index, x, dim, keepdim=True)


@translates("cummin")
def _cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _selected(lambda values, axis: _running_index(reversed_order(values), axis), x, dim, keepdim=True)


def bisected(boundaries: Operand, values: Operand, right: bool) -> Operand:
    """Return where values would be inserted along the last axis, which alone differs between the two shapes."""
    axis, size = len(values.shape) - 1, boundaries.shape[-1]
    start, end = (values.full(place, TensorType(I64, values.shape)) for place in (0, size))
    for _ in range(upper_bound(size).bit_length()):
        middle = (start + end) / 2
        probe = boundaries.apply("gather", middle, axis=axis)
        is_beyond = ~(probe > values if right else probe >= values) & (start < end)
        start, end = is_beyond.where(middle + 1, start), is_beyond.where(end, middle)
    return start


@translates("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    boundaries: Tensor, x: Any, out_int32: bool, right: bool, side: str | None = None, sorter: Tensor | None = None
) -> Tensor:
    dtype = common_dtype((boundaries, x))
    values = read(x if isinstance(x, TensorBase) else creation.full((), x, dtype=dtype)).detached().cast(dtype)
    ordered = read(boundaries if sorter is None else indexing.gather(boundaries, -1, sorter)).detached().cast(dtype)
    rows = values if boundaries.ndim > 1 else values.reshape((values.type.numel,))
    places = bisected(ordered, rows, right or side == "right")
    return wrap(places.reshape(values.shape).cast(I32 if out_int32 else I64))


@translates("bucketize.Tensor bucketize.Scalar")
def _bucketize(x: Any, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return _searchsorted(boundaries, x, out_int32, right)


@translates("repeat_interleave.Tensor")
def _repeated_indices(counts: Tensor, output_size: int | None) -> Tensor:
    return repeat_interleave(counts, output_size=output_size)
