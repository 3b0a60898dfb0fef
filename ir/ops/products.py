"""The matrix product, and the contraction (a GEMM over strided views) that it and the convolutions become."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import broadcast_shapes, inverse_order
from gradkiln.ir.op import Op, partials, require
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, Array, TensorType


def _matmul_type(a: TensorType, b: TensorType) -> TensorType:
    require(a.dtype is b.dtype is not BOOL, "expected numbers of one element type")
    require(len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2], "the batch axes differ")
    require(a.shape[-1] == b.shape[-2], "the inner sizes differ")
    return TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))


def _matmul_parts(a: Expr, b: Expr) -> Expr:
    *batch, rows, depth = a.shape
    return a.reshape((*batch, rows, 1, depth)).contract(b.transposed().reshape((*batch, 1, b.shape[-1], depth)))


def _contract_type(a: TensorType, b: TensorType, *, depth: int) -> TensorType:
    require(a.dtype is b.dtype is not BOOL, "expected numbers of one element type")
    require(len(a.shape) == len(b.shape) >= depth > 0, "expected operands of one rank, and some axes to sum")
    require(a.shape[-depth:] == b.shape[-depth:], "the summed axes differ")
    require(all(x == y or 1 in (x, y) for x, y in zip(a.shape, b.shape, strict=True)), "the shapes do not broadcast")
    return TensorType(a.dtype, broadcast_shapes(a.shape[:-depth], b.shape[:-depth]))


def _contract_flops(a: TensorType, b: TensorType, *, depth: int) -> int:
    return 2 * _contract_type(a, b, depth=depth).numel * math.prod(a.shape[-depth:])


def _contract(a: Array, b: Array, *, depth: int) -> Any:
    shape = broadcast_shapes(a.shape[:-depth], b.shape[:-depth])
    batch = [axis for axis in range(len(shape)) if a.shape[axis] == b.shape[axis]]
    rows, columns = ([axis for axis, size in enumerate(shape) if x.shape[axis] != size] for x in (b, a))
    order, terms = [*batch, *rows, *columns], range(len(shape), a.ndim)

    def matrices(x: Array, own: list[int]) -> Array:
        sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (batch, own, terms))
        return x.transpose(*order, *terms).reshape(*sizes)

    product = matrices(a, rows) @ matrices(b, columns).mT
    return product.reshape([shape[axis] for axis in order]).transpose(inverse_order(order))


RECORDS = (
    Op(
        "matmul",
        Kind.COMPOSITE,
        _matmul_type,
        np.matmul,
        partials("a b", lambda g, b: g @ b.transposed(), lambda g, a: a.transposed() @ g),
        _matmul_parts,
    ),
    # The sum over the last `depth` axes of a product that broadcasts. It arises only after backward.
    Op("contract", Kind.CONTRACTION, _contract_type, _contract, flops=_contract_flops),
)
