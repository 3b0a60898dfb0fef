"""Running products. Floats are multiplied in order and in float64, so only a running product can overflow.

In any other order a part of the factors could overflow by itself, and then make NaN of a zero among the others.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import replaced
from gradkiln.ir.op import VJP, Backward, Op, require
from gradkiln.ir.ops.reductions import accumulator, along_axis, scan
from gradkiln.ir.sizes import minimum, possible
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, F64, I64, Array, TensorType


def _cumprod_type(x: TensorType, *, axis: int) -> TensorType:
    require(x.dtype is not BOOL, "the element type is not supported")
    return along_axis(x, axis=axis)


def _cumprod(x: Array, *, axis: int) -> Any:
    return x.cumprod(axis, accumulator(x)).astype(x.dtype, copy=False)


def _gradient_type(g: TensorType, x: TensorType, *, axis: int) -> TensorType:
    require(g == x and x.dtype.is_floating_point, "expected two operands of one floating-point type")
    return along_axis(x, axis=axis)


def _gradient(g: Array, x: Array, *, axis: int) -> Any:
    """Each factor is divided out of the products that have it. The first zero is left out of them instead."""
    zeros = (x == 0).cumsum(axis)
    is_first_zero = (x == 0) & (zeros == 1)
    products = np.where(is_first_zero, 1, x).cumprod(axis, np.float64)
    terms = np.where((g == 0) & np.isinf(products), 0, g * products)
    before = np.flip(np.flip(np.where(zeros == 0, terms, 0), axis).cumsum(axis), axis) / x
    at_first_zero = np.where(zeros == 1, terms, 0).sum(axis, keepdims=True)
    return np.where(zeros == 0, before, np.where(is_first_zero, at_first_zero, 0)).astype(x.dtype)


def _gradient_parts(g: Expr, x: Expr, *, axis: int) -> Expr:
    zeros = x.eq(0).cast(I64).apply("cumsum", axis=axis)
    is_first_zero = x.eq(0) & zeros.eq(1)
    products = is_first_zero.where(1, x).cast(F64).apply("cumprod", axis=axis)
    terms = (g.eq(0) & products.apply("abs").eq(math.inf)).where(0, g.cast(F64) * products)
    before = zeros.eq(0).where(terms, 0).flip(axis).apply("cumsum", axis=axis).flip(axis) / x.cast(F64)
    at_first_zero = zeros.eq(1).where(terms, 0).sum([axis])
    return zeros.eq(0).where(before, is_first_zero.where(at_first_zero, 0)).cast(x.dtype)


def _delayed(x: Expr, axis: int, steps: int = 1, fill: int = 0) -> Expr:
    """Move the elements `steps` places along an axis, with `fill` before them."""
    filled = minimum(steps, x.shape[axis])
    front = x.full(fill, TensorType(x.dtype, replaced(x.shape, axis, filled)))
    return front.apply("concat", x.narrow(axis, 0, x.shape[axis] - filled), axis=axis)


def _recurrence(a: Expr, b: Expr, axis: int) -> Expr:
    """Solve `y[k] = a[k] * y[k - 1] + b[k]` by recursive doubling."""
    reach = 1
    while possible(reach < b.shape[axis]):
        a, b = a * _delayed(a, axis, reach, fill=1), b + a * _delayed(b, axis, reach)
        reach *= 2
    return b


def second_derivatives(h: Expr, g: Expr, x: Expr, *, axis: int) -> tuple[Expr, Expr]:
    """Send `h` back through the gradient of a `cumprod`, to `g` and to `x`.

    That gradient is `prefix * suffix`. Without a division, this and every further derivative is right at zeros.
    """
    dtype = x.dtype
    h, g, x = (value.cast(F64) for value in (h, g, x))
    prefix = _delayed(x.apply("cumprod", axis=axis), axis, fill=1)
    tangent = _recurrence(x, h * prefix, axis)
    # The sums over later products run from the end, and so are flipped.
    following = _delayed(x.flip(axis), axis)
    suffix = _recurrence(following, g.flip(axis), axis)
    suffix_tangent = _recurrence(following, _delayed(h.flip(axis) * suffix, axis), axis)
    on_x = _delayed(tangent, axis) * suffix.flip(axis) + prefix * suffix_tangent.flip(axis)
    return tangent.cast(dtype), on_x.cast(dtype)


def _gradient_rule(step: Backward) -> list[Expr | None]:
    if step.types[0].is_empty:
        return list(step.grads) * 2
    (h,), (g, x) = step.grads, step.operands
    return list(second_derivatives(h, g, x, **step.attrs))


RECORDS = (
    scan(
        "cumprod",
        "mul",
        lambda dtype: 1,
        _cumprod_type,
        _cumprod,
        lambda g, x, axis: g.apply("cumprod_gradient", x, axis=axis),
    ),
    # Its operands are the gradient of a `cumprod`, and the factors.
    Op(
        "cumprod_gradient",
        Kind.COMPOSITE,
        _gradient_type,
        _gradient,
        VJP(_gradient_rule, lambda needed: (0, 1)),
        _gradient_parts,
    ),
)
