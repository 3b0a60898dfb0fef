"""Distances between the rows of matrices. Compiled, the differences are never stored."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gradkiln._core.recorder import with_history
from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops import creation, reductions
from gradkiln._ops.arguments import filled
from gradkiln._pytorch.operators.masks import packed
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.op import opaque_op, partials
from gradkiln.ir.types import I64, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def _whole_to_each_tie(g: Any, x: Any, y: Any) -> Any:
    return x.apply("abs").eq(y).where(g * x.apply("sign"), 0)


def _lengths(differences: Tensor, p: float) -> Tensor:
    if not math.isinf(p):
        return reductions.norm(differences, p, -1)
    # Unlike a norm, this does not share its gradient among ties, and is 0 for no elements.
    x = read(differences)
    longest = x.detached().apply("abs").reduce("max", [-1]).zip("maximum", 0)
    op = opaque_op("longest", partials("x", _whole_to_each_tie))
    return wrap(with_history(longest, op, x).reshape(x.shape[:-1]))


@translates("_cdist_forward")
def _between(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return _lengths(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@translates("_cdist_backward")
def _between_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Any:
    if 0 in (*shape_of(grad), *shape_of(a)):
        # PyTorch then does not broadcast it.
        return creation.zeros_like(a)
    return pulled_back(lambda rows: _between(rows, b, p), grad, a.expand(*grad.shape[:-2], *a.shape[-2:]))


@translates("_pdist_forward")
def _within(x: Tensor, p: float) -> Tensor:
    rows = shape_of(x)[0]
    grid = filled(0, TensorType(I64, (rows, rows)))
    first, second = (grid.indices(axis).reshape((rows * rows,)) for axis in (0, 1))
    a, b = (x.index_select(0, wrap(packed(row, first < second, rows * (rows - 1) // 2, 0))) for row in (first, second))
    return _lengths(a - b, p)


@translates("_pdist_backward")
def _within_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Any:
    return pulled_back(lambda rows: _within(rows, p), grad, x)
