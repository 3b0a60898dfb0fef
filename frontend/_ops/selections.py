"""Functions whose results have sizes that come from data, and their kin."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from gradkiln._core.data_sizes import check, common_shape, size_from, stretched
from gradkiln._core.frames import at_users_line
from gradkiln._core.recorder import Operand, with_history
from gradkiln._core.tensors import as_dim, element_type, read, shape_of, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.indexing import along, flat, true_indices, true_positions
from gradkiln.ir.layout import inverse_order, same_shape
from gradkiln.ir.op import VJP, Backward, opaque_op
from gradkiln.ir.sizes import Dim, deciding, provable
from gradkiln.ir.types import BOOL, F32, F64, I32, I64, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = ["argwhere", "bincount", "masked_scatter", "masked_select", "nonzero", "unique", "unique_consecutive"]


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Return the indices of the nonzero elements, as rows or as a tensor for each dimension."""
    x = read(input)
    indices = true_indices(x)
    if as_tuple:
        return tuple(map(wrap, indices))
    first, *rest = (index.reshape((*index.shape, 1)) for index in indices)
    return wrap(first.apply("concat", *rest, axis=1) if x.shape else first.narrow(1, 0, 0))


def argwhere(input: Tensor) -> Tensor:
    """Return the indices of the nonzero elements, as rows."""
    rows: Tensor = nonzero(input)
    return rows


def _under_mask(name: str, input: Tensor, mask: Tensor) -> tuple[Operand, Operand]:
    """Return a tensor and a mask in the shape to which they broadcast."""
    if element_type(mask) is not BOOL:
        raise RuntimeError(f"{name} expects a bool mask, but got {mask.dtype.name}")
    shape = common_shape([shape_of(input), shape_of(mask)])
    return stretched(read(input), shape), stretched(read(mask), shape)


@at_users_line
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Return the elements where `mask` is true, as a vector."""
    x, chosen = _under_mask("masked_select", input, mask)
    return wrap(flat(x).apply("gather", true_positions(chosen), axis=0))


def places(chosen: Operand) -> Operand:
    """Return, for each true element of a vector, how many come before it."""
    return chosen.cast(I64).apply("cumsum", axis=0) - 1


@at_users_line
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Return a copy in which the elements where `mask` is true are those of `source`, in order."""
    x, chosen = _under_mask("masked_scatter", input, mask)
    if element_type(source) is not x.dtype:
        raise RuntimeError(f"masked_scatter: the source has dtype {source.dtype.name}, but the tensor {x.dtype.name}")
    values, taken = flat(read(source)), places(flat(chosen))
    check(taken < values.shape[0], "masked_scatter: the source has fewer elements than the mask selects")
    return wrap(chosen.where(values.apply("gather", taken, axis=0).reshape(x.shape), x))


def _no_gradient(step: Backward) -> list[None]:
    raise NotImplementedError("unique, unique_consecutive and bincount have no derivative; detach() their operands")


_UNDIFFERENTIABLE = opaque_op("undifferentiable", VJP(_no_gradient))


def _without_derivative(result: Operand, source: Operand) -> Tensor:
    return wrap(with_history(result, _UNDIFFERENTIABLE, source))


def _sorting_order(rows: Operand) -> Operand:
    """Return the order of a matrix's rows by their first column, then their second, and so on."""
    count = rows.shape[0]
    order = rows.create("iota", TensorType(I64, (count,)))
    with deciding("give the other dimensions fixed sizes"):
        width = operator.index(rows.shape[1])
    # Each sort keeps the order of ties.
    for column in reversed(range(width)):
        keys = flat(rows.narrow(1, column, 1))
        keys = keys if column == width - 1 else keys.apply("gather", order, axis=0)
        ranking = keys.apply("argsort", axis=0, descending=False)
        order = ranking if column == width - 1 else order.apply("gather", ranking, axis=0)
    return order


def _runs(input: Tensor, dim: int | None, return_inverse: bool, return_counts: bool, *, sorts: bool) -> Any:
    """Return one of each run of equal elements or slices, which may first be sorted."""
    source = read(input)
    x = flat(source.detached()) if dim is None else source.detached()
    if not x.shape:
        raise IndexError(f"dimension specified as {dim}, but the tensor has no dimensions")
    axis = 0 if dim is None else wrap_dim(dim, len(x.shape))
    axes = [axis, *(other for other in range(len(x.shape)) if other != axis)]
    count, *inner = (x.shape[a] for a in axes)
    if 0 in inner:
        raise RuntimeError("there are dimensions of size 0 that are not selected, so unique cannot be applied")
    rows = x.permute(axes).reshape((count, math.prod(inner)))
    order = _sorting_order(rows) if sorts else None
    if order is not None:
        rows = rows.apply("gather", along(order, rows.shape, 0), axis=0)
    index = rows.create("iota", TensorType(I64, (count,)))
    previous = rows.apply("gather", along(index - 1, rows.shape, 0), axis=0)
    is_first = flat((~rows.eq(previous)).reduce("max", [1])) | index.eq(0)
    starts = true_positions(is_first, "the number of unique elements")
    values = rows.apply("gather", along(starts, rows.shape, 0), axis=0).reshape((*starts.shape, *inner))
    results = [_without_derivative(values.permute(inverse_order(axes)), source)]
    if return_inverse:
        inverse = places(is_first)
        inverse = inverse if order is None else inverse.full(0).scatter(order, inverse, 0, accumulate=False)
        results.append(wrap(inverse.reshape(source.shape) if dim is None else inverse))
    if return_counts:
        following = starts.indices(0) + 1
        ends = (following < starts.shape[0]).where(starts.apply("gather", following, axis=0), count)
        results.append(wrap(ends - starts))
    return tuple(results) if results[1:] else results[0]


@at_users_line
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Return the distinct elements, or slices along `dim`, always in ascending order. No NaN equals another.

    Then follow, if asked for, the place of each element among them, and how often each occurs.
    """
    return _runs(input, dim, return_inverse, return_counts, sorts=True)


@at_users_line
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Return the first of each run of equal elements, or slices along `dim`. The options are those of `unique`."""
    return _runs(input, dim, return_inverse, return_counts, sorts=False)


@at_users_line
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Count how often each number from 0 up occurs in a vector, or add up the `weights` at its places."""
    x, least = read(input), as_dim(minlength)
    if least < 0:
        raise RuntimeError(f"bincount: minlength cannot be negative, but is {least}")
    if x.dtype.is_floating_point or x.dtype is BOOL:
        raise NotImplementedError(f"bincount is not implemented for {x.dtype.name}")
    if len(x.shape) != 1:
        raise RuntimeError(f"bincount takes a vector, but got shape {list(x.shape)}")
    if weights is not None and not same_shape(shape_of(weights), x.shape):
        raise RuntimeError(f"bincount: weights of shape {list(weights.shape)} do not fit shape {list(x.shape)}")
    x = x.cast(I64)
    check(x >= 0, "bincount takes no negative number, but got {}", x)
    check(x < 2**63 - 1, "bincount: the number of bins overflows, for {}", x)
    bins = size_from((x.reduce("max", [0]).zip("maximum", -1) + 1).zip("maximum", least), "the number of bins")
    if weights is None or provable(x.shape[0] == 0):
        return wrap(x.full(0, TensorType(I64, (bins,))).scatter(x, x.full(1), 0, accumulate=True))
    source = read(weights)
    terms = source.detached().cast(F32 if source.dtype is F32 else F64)
    return _without_derivative(terms.full(0, TensorType(terms.dtype, (bins,))).scatter(x, terms, 0, True), source)


def repeated_indices(counts: Operand, total: Dim | None) -> Operand:
    """Return each index of a vector as many times as its count says. The `total` of those may be given."""
    if counts.dtype not in (I32, I64):
        raise NotImplementedError(f"repeat_interleave takes counts of int64 or int32, but got {counts.dtype.name}")
    counts = counts.cast(I64)
    check(counts >= 0, "repeat_interleave: a count cannot be negative, but one is {}", counts)
    ends = counts.apply("cumsum", axis=0)
    check(ends >= 0, "repeat_interleave: the sum of the counts overflows")
    if total is None:
        total = size_from(counts.sum([0]), "the sum of the counts")
    else:
        check(counts.sum([0]).eq(total), "repeat_interleave: the counts add up to {}, not output_size", counts.sum([0]))
    # An index is the number of runs that have ended.
    ended = counts.full(0, TensorType(I64, (total + 1,)))
    ended = ended.scatter(ends, counts.full(1), 0, accumulate=True)
    return ended.narrow(0, 0, total).apply("cumsum", axis=0)
