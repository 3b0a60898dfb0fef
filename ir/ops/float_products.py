"""Products of floats, whose exponents are summed apart from their mantissas so that only the result can overflow.

The factors may then be taken in any order. Else a part of them could overflow, and make NaN of a zero among the others.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import inverse_order, replaced
from gradkiln.ir.op import VJP, Backward, Op, partials, require
from gradkiln.ir.ops.reductions import reduced_type, reduction
from gradkiln.ir.ops.running_products import second_derivatives
from gradkiln.ir.sizes import Dim, exact_quotient, is_symbolic, maximum, minimum, upper_bound
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import F64, I64, Array, TensorType

# The product of this many mantissas is a normal float64.
_BLOCK = 512
# So is that of this many float32 numbers.
_FEW = 4
_BEYOND_EVERY_EXPONENT = 4096


def _product_type(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    require(x.dtype.is_floating_point, "expected floating-point elements")
    return reduced_type(x, axes)


def _wide_product(x: Array, axes: tuple[int, ...]) -> Any:
    try:
        with np.errstate(over="raise", under="raise"):
            return x.prod(axes, np.float64, keepdims=True)
    except FloatingPointError:
        mantissas, exponents = np.frexp(x.astype(np.float64))
    exponent = exponents.sum(axes, np.int64, keepdims=True)
    for axis in axes:
        while (size := mantissas.shape[axis]) > 1:
            mantissas, exponents = np.frexp(np.multiply.reduceat(mantissas, np.arange(0, size, _BLOCK), axis))
            exponent += exponents.sum(axes, np.int64, keepdims=True)
    return np.ldexp(mantissas, exponent.clip(-_BEYOND_EVERY_EXPONENT, _BEYOND_EVERY_EXPONENT).astype(np.int32))


def _factors(x: Expr, skip_zeros: bool) -> Expr:
    return x.eq(0).where(1, x) if skip_zeros else x


def _most_factors(x: Expr, axes: tuple[int, ...]) -> int:
    return math.prod(upper_bound(x.shape[axis]) for axis in axes)


def _fewer_factors(x: Expr, axis: int, skip_zeros: bool) -> Expr:
    """Multiply a few float32 factors at a time in float64, which takes less work than to split each."""
    length = exact_quotient(x.shape[axis], _FEW)
    if x.dtype is F64 or length is None:
        return _factors(x, skip_zeros)
    parts = (_factors(x.narrow(axis, part * length, length), skip_zeros).cast(F64) for part in range(_FEW))
    return functools.reduce(operator.mul, parts)


def _padded_with_ones(x: Expr, axis: int, length: Dim) -> Expr:
    """Lengthen an axis. Unlike a concatenation, a gather needs no proof that it does not get shorter."""
    if length == x.shape[axis]:
        return x
    index = x.full(1, TensorType(x.dtype, replaced(x.shape, axis, length))).indices(axis)
    return (index < x.shape[axis]).where(x.apply("gather", index, axis=axis), 1)


def _scaled_product(x: Expr, axes: tuple[int, ...], skip_zeros: bool = False) -> tuple[Expr, Expr]:
    """Return a float64 and the power of two by which it falls short of the product."""
    if _most_factors(x, axes) <= _BLOCK:
        # Zeros are skipped only in the blocks, or the mask that the gradient reads too would be stored.
        x = _fewer_factors(x, axes[-1], skip_zeros)
        return x.apply("mantissa").cast(F64).reduce("prod", axes), x.apply("exponent").sum(axes).cast(I64)
    axis = max(reversed(axes), key=lambda axis: upper_bound(x.shape[axis]))
    length = minimum(x.shape[axis], _BLOCK)
    if is_symbolic(x.shape[axis]):
        count, rest = maximum(-(-x.shape[axis] // _BLOCK), 1), 0
        x = _padded_with_ones(x, axis, count * length)
    else:
        count, rest = divmod(x.shape[axis], length)
    blocks = x.narrow(axis, 0, count * length).reshape((*x.shape[:axis], count, length, *x.shape[axis + 1 :]))
    shape = replaced(x.shape, axis, count)
    products, exponents = (part.reshape(shape) for part in _scaled_product(blocks, (axis + 1,), skip_zeros))
    if rest:
        last, last_exponent = _scaled_product(x.narrow(axis, count * length, rest), (axis,), skip_zeros)
        products = products.apply("concat", last, axis=axis)
        exponents = exponents.sum([axis]) + last_exponent
    product, exponent = _scaled_product(products, axes)
    return product, exponent + exponents.sum(axes)


def _wide_product_parts(x: Expr, axes: tuple[int, ...], skip_zeros: bool = False) -> Expr:
    if x.type.is_empty or (x.dtype is not F64 and _most_factors(x, axes) <= _FEW):
        return _factors(x, skip_zeros).cast(F64).reduce("prod", axes)
    product, exponent = _scaled_product(x, axes, skip_zeros)
    exponent += product.apply("exponent").cast(I64)
    # One power of two would reach neither the denormals nor infinity.
    half = exponent / 2
    return product.apply("mantissa") * half.apply("power_of_two") * (exponent - half).apply("power_of_two")


def _gradient_type(g: TensorType, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    require(g == _product_type(x, axes=axes), "the gradient does not have the type of the product")
    return x


def _gradient(g: Array, x: Array, *, axes: tuple[int, ...]) -> Any:
    """Each factor is divided out of the product of those that are not zero. Another zero makes its gradient 0."""
    is_zero = x == 0
    nonzero, zeros = np.where(is_zero, 1, x), is_zero.sum(axes, keepdims=True)
    product = _wide_product(nonzero, axes)
    product = np.where((g == 0) & np.isinf(product), 0, product)
    at_zero, elsewhere = (g * np.where(zeros == count, product, 0) for count in (1, 0))
    return np.where(is_zero, at_zero, elsewhere / nonzero).astype(x.dtype)


def _gradient_parts(g: Expr, x: Expr, *, axes: tuple[int, ...]) -> Expr:
    is_zero = x.eq(0)
    zeros = is_zero.cast(x.dtype).sum(axes)
    product = _wide_product_parts(x, axes, skip_zeros=True)
    product = (g.eq(0) & product.apply("abs").eq(math.inf)).where(0, product)
    at_zero, elsewhere = (g.cast(F64) * zeros.eq(count).where(product, 0) for count in (1, 0))
    return is_zero.where(at_zero.cast(x.dtype), (elsewhere / x.cast(F64)).cast(x.dtype))


def _gradient_rule(step: Backward) -> list[Expr | None]:
    """A product is the last of the running products, whose derivatives are right at any number of zeros."""
    (h,), (g, x), axes = step.grads, step.operands, step.attrs["axes"]
    if x.type.is_empty:
        return [g.full(0), h]
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    count, length = g.type.numel, math.prod(x.shape[axis] for axis in axes)
    h, rows = (value.permute(order).reshape((count, length)) for value in (h, x))
    is_last = rows.indices(1).eq(length - 1)
    on_g, on_x = second_derivatives(h, is_last.where(g.reshape((count, 1)), 0), rows, axis=1)
    on_x = on_x.reshape(tuple(x.shape[axis] for axis in order)).permute(inverse_order(order))
    return [is_last.where(on_g, 0).sum([1]).reshape(g.shape), on_x]


def _rule(g: Expr, x: Expr, axes: tuple[int, ...]) -> Expr:
    return g.apply("prod_gradient", x, axes=axes)


RECORDS = (
    # It multiplies in its own type and in any order, which suits integers and mantissas.
    reduction("prod", "mul", lambda dtype: 1, lambda x, axes: x.prod(axes, x.dtype, keepdims=True), _rule),
    Op(
        "float_prod",
        Kind.COMPOSITE,
        _product_type,
        lambda x, axes: _wide_product(x, axes).astype(x.dtype),
        partials("x", _rule),
        lambda x, axes: _wide_product_parts(x, axes).cast(x.dtype),
    ),
    # Its operands are the gradient of a product, and the factors.
    Op(
        "prod_gradient",
        Kind.COMPOSITE,
        _gradient_type,
        _gradient,
        VJP(_gradient_rule, lambda needed: (0, 1)),
        _gradient_parts,
    ),
)
