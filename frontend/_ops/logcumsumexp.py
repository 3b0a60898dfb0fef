"""The logarithm of a running sum of exponentials."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._core.recorder import Operand, with_history
from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.dtypes import finfo
from gradkiln._ops.special import logaddexp
from gradkiln.ir.op import opaque_op, partials
from gradkiln.ir.sizes import possible

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def _running_logsumexp(x: Operand, axis: int) -> Operand:
    """Double the reach at each step. One peak for a whole row would lose the terms that lie far below it."""
    places, reach = x.indices(axis), 1
    while possible(reach < x.shape[axis]):
        x = (places < reach).where(x, logaddexp(x, x.apply("gather", places - reach, axis=axis)))
        reach *= 2
    return x


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Return `x.exp().cumsum(dim).log()`, without overflow."""
    values, axis = read(x).reshape(shape_of(x) or (1,)), wrap_dim(dim, x.ndim)

    def gradient(g: Any, x: Any, y: Any) -> Any:
        def part(weights: Any) -> Any:
            logarithms = (weights > 0).where((weights > 0).where(weights, 1).apply("log") - y, finfo(x.dtype).min)
            return (_running_logsumexp(logarithms.flip(axis), axis).flip(axis) + x).exp()

        return part(g) - part(-g)

    result = _running_logsumexp(values.detached(), axis)
    return wrap(with_history(result, opaque_op("logcumsumexp", partials("x", gradient)), values).reshape(shape_of(x)))
