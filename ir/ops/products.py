"""The matrix product, and the contraction (a GEMM over strided views) that it and the convolutions become."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import broadcast_shapes, inverse_order
from gradkiln.ir.op import Op, partials, require
from gradkiln.ir.sizes import Dim, exact_quotient, is_symbolic, possible
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BF16, BOOL, F32, I8, I32, U8, Array, DType, TensorType, dtype_of

_E = TypeVar("_E", bound=Expr)

# Every target's tiles read panels of these widths where they lie.
PANEL_WIDTHS = (64, 48, 32)
# The narrow factors that processors multiply a word of so many bytes at a time, and the type of their sums.
WORD_BYTES = 4
_ACCUMULATORS = {(U8, I8): I32, (I8, U8): I32, (BF16, BF16): F32}


def accumulator_of(a: DType, b: DType) -> DType:
    """Return the type in which a contraction multiplies and sums such factors."""
    return _ACCUMULATORS.get((a, b), a)


def is_in_words(a: DType, b: DType) -> bool:
    """Whether a contraction of such factors is wider than they are."""
    return (a, b) in _ACCUMULATORS


def panel_width(columns: Dim) -> Dim:
    """Return the width of the panels into which a right operand is best cut, or all its `columns` if none fits."""
    return next((width for width in PANEL_WIDTHS if exact_quotient(columns, width) is not None), columns)


def _matmul_type(a: TensorType, b: TensorType) -> TensorType:
    require(a.dtype is b.dtype is not BOOL, "expected numbers of one element type")
    require(len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2], "the batch axes differ")
    require(a.shape[-1] == b.shape[-2], "the inner sizes differ")
    return TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))


def as_rows(a: _E) -> _E:
    """Return the left matrices of a product as the operand of a contraction."""
    return a.reshape((*a.shape[:-1], 1, a.shape[-1]))


def as_columns(b: _E) -> _E:
    """Return the right matrices of a product as the operand of a contraction."""
    *batch, depth, columns = b.shape
    return b.transposed().reshape((*batch, 1, columns, depth))


def _contract_type(a: TensorType, b: TensorType, *, depth: int) -> TensorType:
    dtype = accumulator_of(a.dtype, b.dtype)
    is_plain = a.dtype is b.dtype is not BOOL and not dtype.is_narrow
    require(is_plain or is_in_words(a.dtype, b.dtype), "expected numbers of one element type, or u8 and i8")
    require(len(a.shape) == len(b.shape) >= depth > 0, "expected operands of one rank, and some axes to sum")
    require(a.shape[-depth:] == b.shape[-depth:], "the summed axes differ")
    require(all(x == y or 1 in (x, y) for x, y in zip(a.shape, b.shape, strict=True)), "the shapes do not broadcast")
    return TensorType(dtype, broadcast_shapes(a.shape[:-depth], b.shape[:-depth]))


def _contract_flops(a: TensorType, b: TensorType, *, depth: int) -> int:
    return 2 * _contract_type(a, b, depth=depth).numel * math.prod(a.shape[-depth:])


def _plain_contraction(a: Expr, b: Expr, *, depth: int, factor: tuple[float, ...]) -> Expr | None:
    """A GEMM's last axis must be the right operand's own. Only `contract` is rewritten until it is."""
    pairs = [(x, y) for x, y in zip(a.shape[:-depth], b.shape[:-depth], strict=True) if possible(x * y > 1)]
    return None if pairs and pairs[-1][0] == 1 else a.contract(b, depth)


def _separable_flops(a: TensorType, b: TensorType, depth: int) -> int:
    terms = math.prod(a.shape[-depth:])
    rows, columns = math.isqrt(a.numel // terms), math.isqrt(terms)
    return 2 * (b.numel // terms) * rows * columns * (rows + columns)


def contraction(a: Array, b: Array, *, depth: int) -> Any:
    """Multiply arrays, with broadcasting, and sum over the last `depth` axes."""
    shape = broadcast_shapes(a.shape[:-depth], b.shape[:-depth])
    batch = [axis for axis in range(len(shape)) if a.shape[axis] == b.shape[axis]]
    rows, columns = ([axis for axis, size in enumerate(shape) if x.shape[axis] != size] for x in (b, a))
    order, terms = [*batch, *rows, *columns], range(len(shape), a.ndim)
    accumulator = accumulator_of(dtype_of(a.dtype), dtype_of(b.dtype)).numpy

    def matrices(x: Array, own: list[int]) -> Array:
        sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (batch, own, terms))
        return x.transpose(*order, *terms).reshape(*sizes).astype(accumulator, copy=False)

    product = matrices(a, rows) @ matrices(b, columns).mT
    return product.reshape([shape[axis] for axis in order]).transpose(inverse_order(order))


def _separable_type(a: TensorType, b: TensorType, *, depth: int, factor: tuple[float, ...]) -> TensorType:
    type = _contract_type(a, b, depth=depth)
    terms = math.prod(a.shape[-depth:])
    require(type.dtype.is_floating_point and not is_symbolic(a.shape), "expected floats, and a matrix of fixed sizes")
    fits = a.numel == len(factor) ** 2 > 0 and math.isqrt(terms) ** 2 == terms and len(factor) % math.isqrt(terms) == 0
    require(fits, "the first operand is not the Kronecker square of the factor")
    return type


RECORDS = (
    Op(
        "matmul",
        Kind.COMPOSITE,
        _matmul_type,
        np.matmul,
        partials("a b", lambda g, b: g @ b.transposed(), lambda g, a: a.transposed() @ g),
        lambda a, b: as_rows(a).contract(as_columns(b)),
    ),
    # The sum over the last `depth` axes of a product that broadcasts. It arises only after backward.
    # Bytes of opposite signs are multiplied and summed in int32, and bfloat16 in float32.
    Op("contract", Kind.CONTRACTION, _contract_type, contraction, flops=_contract_flops, stores=True),
    # The same, where the first operand is the Kronecker product of a small matrix with itself, whose rows `factor`
    # lists. A back end may multiply by that along each axis in turn, and skip its zeros.
    Op(
        "separable_contract",
        Kind.CONTRACTION,
        _separable_type,
        lambda a, b, depth, factor: contraction(a, b, depth=depth),
        shortcut=_plain_contraction,
        flops=lambda a, b, depth, factor: _separable_flops(a, b, depth),
    ),
)
