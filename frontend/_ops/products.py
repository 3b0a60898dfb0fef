"""Matrix products."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import element_type, read, wrap
from gradkiln._ops.arguments import check_no_wrap
from gradkiln._ops.autocast import follows_autocast
from gradkiln.ir.layout import broadcast_shapes
from gradkiln.ir.sizes import expect
from gradkiln.ir.types import BOOL, Scalar, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = ["addmm", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "outer"]


def product(a: Operand, b: Operand) -> Operand:
    """Multiply operands by the rules of `matmul`."""
    if (
        not a.shape
        or not b.shape
        or not expect(a.shape[-1] == b.shape[-min(2, len(b.shape))], "the shapes cannot be multiplied")
    ):
        raise RuntimeError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if a.dtype is not b.dtype or a.dtype is BOOL:
        raise RuntimeError(f"a matrix product needs numbers of one dtype, but got {a.dtype.name} and {b.dtype.name}")
    depth = a.shape[-1]
    if len(b.shape) <= 2:
        # One tall product instead of a batch, whose gradient would need a sum over the batch.
        tall = a.reshape((math.prod(a.shape[:-1]), depth)) @ b.reshape((depth, math.prod(b.shape[1:])))
        return tall.reshape((*a.shape[:-1], *b.shape[1:]))
    batch, rows = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:-1]
    result = a.broadcast((*batch, math.prod(rows), depth)) @ b.broadcast((*batch, *b.shape[-2:]))
    return result.reshape((*batch, *rows, b.shape[-1]))


@follows_autocast
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Multiply vectors, matrices, or batches of matrices, which broadcast."""
    return wrap(product(read(input), read(other)))


def _exact(name: str, rank: int, a: Tensor, b: Tensor) -> Tensor:
    if a.ndim != rank or b.ndim != rank or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"{name} expects two matching {rank}-d tensors, but got {list(a.shape)} and {list(b.shape)}")
    return wrap(product(read(a), read(b)))


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """Return the inner product of two vectors."""
    return _exact("dot", 1, input, tensor)


@follows_autocast
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two matrices."""
    return _exact("mm", 2, input, mat2)


@follows_autocast
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two batches of matrices."""
    return _exact("bmm", 3, input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """Multiply a matrix and a vector."""
    if (input.ndim, vec.ndim) != (2, 1):
        raise RuntimeError(f"mv expects a matrix and a vector, but got {list(input.shape)} and {list(vec.shape)}")
    return wrap(product(read(input), read(vec)))


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Multiply each element of one vector by each of another."""
    if input.ndim != 1 or vec2.ndim != 1:
        raise RuntimeError(f"outer expects two vectors, but got {list(input.shape)} and {list(vec2.shape)}")
    return input[:, None] * vec2


def _added(name: str, input: Tensor, result: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    if element_type(input) is not result.dtype:
        raise RuntimeError(f"{name}: cannot add {input.dtype.name} to a product of {result.dtype.name}")
    for factor in (beta, alpha):
        check_no_wrap(factor, input.dtype)
    x, y = read(input.expand(result.shape)), read(result)
    scaled = y * alpha
    # With a beta of 0, NaN in `input` is ignored, but `input` still gets a gradient of zeros.
    addend = x * beta if beta else y.full(False, TensorType(BOOL, y.shape)).where(x, 0)
    return wrap(scaled + addend)


@follows_autocast
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """Return `beta * input + alpha * (mat1 @ mat2)`."""
    return _added("addmm", input, mm(mat1, mat2), beta, alpha)


@follows_autocast
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """Return `beta * input + alpha * (batch1 @ batch2)`."""
    return _added("baddbmm", input, bmm(batch1, batch2), beta, alpha)
