"""Ops that combine or order the elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.op import Kind, Op, partials, require
from gradkiln.ir.types import BOOL, I64, Array, DType, Scalar, TensorType, dtype_of, extreme


def along_axis(x: TensorType, *, axis: int) -> TensorType:
    """The type rule of an op that keeps its operand's type and works along one axis."""
    require(0 <= axis < len(x.shape), "no such axis")
    return x


def reduced_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    """Return `x` with size 1 along `axes`."""
    require(list(axes) == sorted(set(axes) & set(range(len(x.shape)))), "expected ascending axes of the operand")
    return TensorType(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _reduction(
    name: str,
    combine: str,
    identity: Callable[[DType], Scalar],
    evaluate: Callable[..., Any],
    rule: Callable[..., Expr],
) -> Op:
    def infer(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        require(x.dtype is not BOOL or combine in ("maximum", "minimum"), "the element type is not supported")
        return reduced_type(x, axes)

    return Op(name, Kind.REDUCTION, infer, evaluate, partials("x", rule), combine=combine, identity=identity)


def _accumulator(x: Array) -> np.dtype[Any]:
    return np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype


def total(x: Array, *, axes: tuple[int, ...]) -> Any:
    """Sum over `axes`, which keep size 1."""
    # NumPy adds pairwise only along contiguous last axes; elsewhere float32 would drift.
    first = x.ndim
    while first - 1 in axes and x.flags.c_contiguous:
        first -= 1
    if first < x.ndim:
        x = x.sum(tuple(range(first, x.ndim)), x.dtype, keepdims=True)
        if first == axes[0]:
            return x
    return x.sum(axes, _accumulator(x), keepdims=True).astype(x.dtype, copy=False)


def _extremum(name: str, combine: str, highest: bool) -> Op:
    def identity(dtype: DType) -> Scalar:
        return extreme(dtype, highest=not highest)

    def evaluate(x: Array, *, axes: tuple[int, ...]) -> Any:
        return getattr(x, name)(axes, keepdims=True, initial=identity(dtype_of(x.dtype)))

    return _reduction(name, combine, identity, evaluate, _extremum_gradient)


def _extremum_gradient(g: Expr, x: Expr, y: Expr, axes: Sequence[int]) -> Expr:
    winners = x.eq(y).cast(g.dtype)
    return winners * (g / winners.sum(axes))


def _prod_gradient(g: Expr, x: Expr, axes: Sequence[int]) -> Expr:
    """The product of the other factors. A lone zero among them stays a factor, for the second derivative."""
    is_zero = x.eq(0)
    nonzero, zeros, count = is_zero.where(1, x), is_zero.where(x, 0), is_zero.cast(I64)
    other_zeros = count.sum(axes) - count
    zero_factor = other_zeros.eq(0).where(1, other_zeros.eq(1).where(zeros.sum(axes) - zeros, 0))
    return g * (nonzero.reduce("prod", axes) / nonzero * zero_factor)


def _argsort(x: Array, *, axis: int, descending: bool) -> Any:
    """A stable order in which NaN is the largest value."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


RECORDS = (
    _reduction("sum", "add", lambda dtype: 0, total, lambda g, type: g.broadcast(type.shape)),
    _reduction("prod", "mul", lambda dtype: 1, lambda x, axes: x.prod(axes, x.dtype, keepdims=True), _prod_gradient),
    _extremum("max", "maximum", highest=True),
    _extremum("min", "minimum", highest=False),
    Op(
        "cumsum",
        Kind.SCAN,
        along_axis,
        lambda x, axis: x.cumsum(axis, _accumulator(x)).astype(x.dtype, copy=False),
        partials("x", lambda g, axis: g.flip(axis).apply("cumsum", axis=axis).flip(axis)),
        combine="add",
        identity=lambda dtype: 0,
    ),
    Op("argsort", Kind.SORT, lambda x, axis, descending: TensorType(I64, along_axis(x, axis=axis).shape), _argsort),
)
