"""Ops that combine the elements along dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradkiln._ops import reductions
from gradkiln._ops.arguments import Dims
from gradkiln._ops.logcumsumexp import logcumsumexp
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import DType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("sum sum.dim_IntList")(reductions.sum)
translates("mean mean.dim")(reductions.mean)
translates("prod prod.dim_int")(reductions.prod)
translates("amax")(reductions.amax)
translates("amin")(reductions.amin)
translates("max max.dim")(reductions.max)
translates("min min.dim")(reductions.min)
translates("argmax")(reductions.argmax)
translates("argmin")(reductions.argmin)
translates("any any.dim any.dims _is_any_true")(reductions.any)
translates("all all.dim all.dims _is_all_true")(reductions.all)
translates("var var.dim var.correction")(reductions.var)
translates("std std.dim std.correction")(reductions.std)
translates("logsumexp")(reductions.logsumexp)
translates("count_nonzero count_nonzero.dim_IntList")(reductions.count_nonzero)
translates("cumsum")(reductions.cumsum)
translates("cumprod")(reductions.cumprod)


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(x: Tensor, dim: Dims, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
        return spread(x, dim, keepdim=keepdim, correction=correction), reductions.mean(x, dim, keepdim)

    return both


translates("var_mean.correction")(_with_mean(reductions.var))
translates("std_mean.correction")(_with_mean(reductions.std))


@translates("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dim: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    return reductions.norm(x, order, dim, keepdim, dtype=dtype)


translates("logcumsumexp _logcumsumexp")(logcumsumexp)
