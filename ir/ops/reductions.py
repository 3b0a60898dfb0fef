"""Ops that combine or order the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import dense
from gradkiln.ir.op import Op, partials, require
from gradkiln.ir.sizes import possible
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, F64, I64, Array, DType, Scalar, TensorType, dtype_of, extreme


def along_axis(x: TensorType, *, axis: int) -> TensorType:
    """The type rule of an op that keeps its operand's type and works along one axis."""
    require(0 <= axis < len(x.shape), "no such axis")
    return x


def reduced_type(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    """Return `x` with size 1 along `axes`."""
    require(list(axes) == sorted(set(axes) & set(range(len(x.shape)))), "expected ascending axes of the operand")
    return TensorType(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def reduction(
    name: str,
    combine: str,
    identity: Callable[[DType], Scalar],
    evaluate: Callable[..., Any],
    rule: Callable[..., Expr],
    **traits: Any,
) -> Op:
    """Return the op that joins the elements along axes by the elementwise op `combine`."""

    def infer(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        require(x.dtype is not BOOL or combine in ("maximum", "minimum"), "the element type is not supported")
        return reduced_type(x, axes)

    def shortcut(x: Expr, *, axes: tuple[int, ...]) -> Expr | None:
        type = reduced_type(x.type, axes)
        if x.type.is_empty:
            return x.full(identity(x.dtype), type)
        return x if x.type == type else None

    vjp = partials("x", rule)
    return Op(
        name, Kind.REDUCTION, infer, evaluate, vjp, shortcut=shortcut, combine=combine, identity=identity, **traits
    )


def scan(
    name: str,
    combine: str,
    identity: Callable[[DType], Scalar],
    infer: Callable[..., TensorType],
    evaluate: Callable[..., Any],
    rule: Callable[..., Expr] | None = None,
) -> Op:
    """Return the op that joins each element with those before it along an axis, by the elementwise op `combine`."""

    def shortcut(x: Expr, *, axis: int) -> Expr | None:
        return x if x.shape[axis] == 1 else None

    vjp = partials("x", rule) if rule else None
    return Op(name, Kind.SCAN, infer, evaluate, vjp, shortcut=shortcut, combine=combine, identity=identity)


def accumulator(x: Array) -> np.dtype[Any]:
    """Return the element type in which many elements of `x` are combined."""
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
    return x.sum(axes, accumulator(x), keepdims=True).astype(x.dtype, copy=False)


def _extremum(name: str, combine: str, highest: bool) -> Op:
    def identity(dtype: DType) -> Scalar:
        return extreme(dtype, highest=not highest)

    def evaluate(x: Array, *, axes: tuple[int, ...]) -> Any:
        return getattr(x, name)(axes, keepdims=True, initial=identity(dtype_of(x.dtype)))

    return reduction(name, combine, identity, evaluate, _extremum_gradient, is_exact=True)


def _extremum_gradient(g: Expr, x: Expr, y: Expr, axes: Sequence[int]) -> Expr:
    winners = x.eq(y).cast(g.dtype)
    return winners * (g / winners.sum(axes))


def _wide_type(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    require(x.dtype.is_floating_point, "expected floating-point elements")
    return TensorType(F64, reduced_type(x, axes).shape)


def _variance_type(x: TensorType, *, axes: tuple[int, ...], freedom: float) -> TensorType:
    return _wide_type(x, axes=axes)


def _wide_mean(x: Array, *, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, np.float64, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _variance(x: Array, *, axes: tuple[int, ...], freedom: float) -> Any:
    """The sum of squares about the mean, over `freedom`. In float64, no square of a float32 overflows or vanishes."""
    return np.square(x - _wide_mean(x, axes=axes)).sum(axes, keepdims=True) / freedom


def _may_have_no_terms(x: Expr, axes: tuple[int, ...]) -> bool:
    return any(possible(x.shape[axis] == 0) for axis in axes)


def _roughly_centred(x: Expr, axes: tuple[int, ...]) -> tuple[Expr, Expr]:
    """Return, in float64, a centre that is finite even where the sum overflows, and the distances from it."""
    mean = x.mean(axes)
    first = x.view(dense(x.shape)._replace(shape=mean.shape))
    centre = (mean.apply("abs") < math.inf).where(mean, first).cast(F64)
    return centre, x.cast(F64) - centre


def _variance_parts(x: Expr, *, axes: tuple[int, ...], freedom: float) -> Expr:
    if x.dtype is F64 or _may_have_no_terms(x, axes):
        wide = x.cast(F64)
        centred = wide - wide.mean(axes)
        return (centred * centred).sum(axes) / freedom
    # The corrected two-pass algorithm takes any centre, so only its second pass needs float64.
    _, centred = _roughly_centred(x, axes)
    squares = (centred * centred).sum(axes) - centred.sum(axes) * centred.mean(axes)
    return squares.zip("maximum", 0) / freedom


def _variance_gradient(g: Expr, x: Expr, axes: Sequence[int], freedom: float) -> Expr:
    return (x - x.apply("wide_mean", axes=axes).cast(x.dtype)) * (g * 2 / freedom).cast(x.dtype)


def _wide_mean_parts(x: Expr, *, axes: tuple[int, ...]) -> Expr:
    """These are the sums of the variance, so they cost nothing beside it."""
    if x.dtype is F64 or _may_have_no_terms(x, axes):
        return x.cast(F64).mean(axes)
    centre, centred = _roughly_centred(x, axes)
    return centre + centred.mean(axes)


def _wide_mean_gradient(g: Expr, type: TensorType, axes: Sequence[int]) -> Expr:
    return (g / math.prod(type.shape[axis] for axis in axes)).cast(type.dtype).broadcast(type.shape)


def _argsort_type(x: TensorType, *, axis: int, descending: bool) -> TensorType:
    return TensorType(I64, along_axis(x, axis=axis).shape)


def _argsort_shortcut(x: Expr, *, axis: int, descending: bool) -> Expr | None:
    return x.full(0, TensorType(I64, x.shape)) if x.shape[axis] == 1 else None


def _argsort(x: Array, *, axis: int, descending: bool) -> Any:
    """A stable order in which NaN is the largest value."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


RECORDS = (
    reduction("sum", "add", lambda dtype: 0, total, lambda g, type: g.broadcast(type.shape)),
    _extremum("max", "maximum", highest=True),
    _extremum("min", "minimum", highest=False),
    Op("wide_mean", Kind.COMPOSITE, _wide_type, _wide_mean, partials("x", _wide_mean_gradient), _wide_mean_parts),
    Op("variance", Kind.COMPOSITE, _variance_type, _variance, partials("x", _variance_gradient), _variance_parts),
    scan(
        "cumsum",
        "add",
        lambda dtype: 0,
        along_axis,
        lambda x, axis: x.cumsum(axis, accumulator(x)).astype(x.dtype, copy=False),
        lambda g, axis: g.flip(axis).apply("cumsum", axis=axis).flip(axis),
    ),
    # It finds where the running maximum stands. The values, and so their gradient, come from a gather.
    scan(
        "cummax",
        "maximum",
        lambda dtype: extreme(dtype, highest=False),
        along_axis,
        lambda x, axis: np.maximum.accumulate(x, axis),
    ),
    Op("argsort", Kind.SORT, _argsort_type, _argsort, shortcut=_argsort_shortcut),
)
